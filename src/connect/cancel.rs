//! Cancelling a query as libpq does: send the request, then wait for the server to hang up.
//!
//! The driver hangs up first. Behind PgBouncer 1.18 that breaks the connection instead of cancelling its
//! query, and on any server a request still in flight could hit the next query.

use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::future::{MapOk, TryFutureExt, select_ok};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio_postgres::config::SslMode;
use tokio_postgres::tls::{ChannelBinding, MakeTlsConnect, TlsConnect, TlsStream};
use tokio_postgres::{CancelToken, NoTls};

use super::error::{Failure, Kind};
use super::open::within;
use super::target::Host;
use super::{ConnectError, Target};

const DEADLINE: Duration = Duration::from_secs(5);
const MAX_PEERS: usize = 16;

/// The servers that a target has connected to, latest first. A token does not tell which one it is from,
/// so each gets the request, and the others ignore a key they never gave out.
#[derive(Default)]
pub(super) struct Peers(Mutex<Vec<Peer>>);

/// A host, and the address at which it answered unless it is a socket.
type Peer = (Host, Option<IpAddr>);

impl Peers {
    pub(super) fn record(&self, host: &Host, address: Option<IpAddr>) {
        let peer = (host.clone(), address);
        let mut peers = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        peers.retain(|known| *known != peer);
        peers.insert(0, peer);
        peers.truncate(MAX_PEERS);
    }

    fn all(&self) -> Vec<Peer> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

impl Target {
    /// Asks the server to cancel the query on a connection opened by this target, or by a clone or variant
    /// of it. Gives up after 5 seconds.
    pub async fn cancel(&self, token: &CancelToken) -> Result<(), ConnectError> {
        // Tasks, so that the first answer does not cut off the requests to other servers.
        let request = |peer| {
            let (target, token) = (self.clone(), token.clone());
            let task = tokio::spawn(async move { within(DEADLINE, target.cancel_at(peer, &token)).await });
            task.unwrap_or_else(|error| Err(Failure::permanent(error.to_string())))
        };
        let requests: Vec<_> = self.route.peers.all().into_iter().map(request).collect();
        let outcome = match requests.is_empty() {
            true => Err(Failure::permanent("the query's connection was opened by another target".into())),
            false => select_ok(requests).await.map(drop),
        };
        outcome.map_err(|failure| ConnectError::cancelling(self, failure))
    }

    async fn cancel_at(&self, (host, address): Peer, token: &CancelToken) -> Result<(), Failure> {
        let unreachable = |error| Failure::new(Kind::Unavailable, error, "check that the server is running");
        let sent = if let Some(address) = address {
            let never_tls = self.tls.attempts() == (SslMode::Disable, None);
            let mode = if never_tls { SslMode::Disable } else { SslMode::Require };
            let mut connector = self.tls.connector(mode).await.map_err(Failure::permanent)?;
            let tls = MakeTlsConnect::<Patient<TcpStream>>::make_tls_connect(&mut connector, &host.name)
                .map_err(|error| Failure::permanent(error.to_string()))?;
            let stream = TcpStream::connect((address, host.port)).await.map_err(unreachable)?;
            stream.set_nodelay(true).map_err(unreachable)?;
            token.cancel_query_raw(Patient(stream), PatientTls(tls)).await
        } else {
            let path = format!("{}/.s.PGSQL.{}", host.name, host.port);
            token
                .cancel_query_raw(Patient(UnixStream::connect(path).await.map_err(unreachable)?), NoTls)
                .await
        };
        sent.map_err(|error| Failure::explain(&error, None))
    }
}

/// A stream that, asked to shut down, waits for the other side to do so.
struct Patient<S>(S);

impl<S: AsyncRead + Unpin> AsyncRead for Patient<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Patient<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // No reply is due, and a reset is as good a goodbye as any.
        let _ = ready!(self.poll_read(cx, &mut ReadBuf::new(&mut [0])));
        Poll::Ready(Ok(()))
    }
}

impl<S: TlsStream + Unpin> TlsStream for Patient<S> {
    fn channel_binding(&self) -> ChannelBinding {
        self.0.channel_binding()
    }
}

/// TLS says its own goodbye, which has to wait as well.
struct PatientTls<T>(T);

impl<S, T: TlsConnect<S>> TlsConnect<S> for PatientTls<T> {
    type Stream = Patient<T::Stream>;
    type Error = T::Error;
    type Future = MapOk<T::Future, fn(T::Stream) -> Self::Stream>;

    fn connect(self, stream: S) -> Self::Future {
        self.0.connect(stream).map_ok(Patient)
    }
}
