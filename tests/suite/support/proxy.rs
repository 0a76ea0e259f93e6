//! A loopback TCP proxy that does to connections what a bad network does. It cannot read through TLS.
#![allow(dead_code, reason = "parts serve only the fault suite")]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::eventually;

/// How the server's ReadyForQuery message begins. One byte of status follows.
const READY: &[u8] = b"Z\0\0\0\x05";

/// What befalls a statement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mishap {
    /// The connection is cut before the server gets it.
    RequestLost,
    /// The server carries it out, and the connection is cut in place of the reply.
    ReplyLost,
    /// Its connection goes silent just before it, until `resume`.
    Held,
}

pub(crate) struct Proxy {
    /// The given URL, through this proxy.
    pub url: String,
    network: Arc<Network>,
    _acceptor: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Network {
    stalled: watch::Sender<bool>,
    delay: Mutex<Duration>,
    links: Mutex<Vec<Weak<Link>>>,
    traps: Mutex<Vec<Trap>>,
}

#[derive(Default)]
struct Link {
    application: OnceLock<String>,
    silent: watch::Sender<bool>,
    losing_reply: AtomicBool,
    cut: CancellationToken,
}

/// A mishap that waits for its statement.
#[derive(Clone)]
pub(crate) struct Trap {
    text: &'static str,
    mishap: Mishap,
    sprung: Arc<AtomicBool>,
}

impl Trap {
    pub(crate) fn has_sprung(&self) -> bool {
        self.sprung.load(Relaxed)
    }

    pub(crate) async fn sprung(&self) {
        let what = format!("a statement with {:?}", self.text);
        eventually(&what, async || self.has_sprung().then_some(())).await;
    }
}

impl Proxy {
    /// `url` must name a server on 127.0.0.1.
    pub(crate) async fn to(url: &str) -> Self {
        let mut url = url::Url::parse(url).unwrap();
        let server_port = url.port().expect("the URL has a port");
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();

        let network = Arc::new(Network::default());
        let shared = Arc::clone(&network);
        let acceptor = tokio::spawn(async move {
            let mut relays = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                relays.spawn(Arc::clone(&shared).relay(client, server_port));
                while relays.try_join_next().is_some() {}
            }
        });
        Self { url: url.into(), network, _acceptor: AbortOnDropHandle::new(acceptor) }
    }

    /// Closes every connection.
    pub(crate) fn cut(&self) {
        self.links().iter().for_each(|link| link.cut.cancel());
    }

    /// Holds back all bytes and hang-ups, on new connections too, until `resume`.
    pub(crate) fn stall(&self) {
        self.network.stalled.send_replace(true);
    }

    /// Stalls the open connections with this `application_name`, and returns how many there are.
    pub(crate) fn silence(&self, application: &str) -> usize {
        let mut links = self.links();
        links.retain(|link| link.application.get().is_some_and(|name| name == application));
        links.iter().for_each(|link| _ = link.silent.send_replace(true));
        links.len()
    }

    /// Delays everything, each way, until `resume`.
    pub(crate) fn delay(&self, delay: Duration) {
        *self.network.delay.lock().unwrap() = delay;
    }

    /// Delivers what was held back.
    pub(crate) fn resume(&self) {
        self.delay(Duration::ZERO);
        self.network.stalled.send_replace(false);
        self.links().iter().for_each(|link| _ = link.silent.send_replace(false));
    }

    /// Springs once, on the next request that contains `text`.
    pub(crate) fn trap(&self, text: &'static str, mishap: Mishap) -> Trap {
        let trap = Trap { text, mishap, sprung: Arc::default() };
        self.network.traps.lock().unwrap().push(trap.clone());
        trap
    }

    /// Removes the traps that have not sprung.
    pub(crate) fn disarm(&self) {
        self.network.traps.lock().unwrap().clear();
    }

    fn links(&self) -> Vec<Arc<Link>> {
        let mut links = self.network.links.lock().unwrap();
        links.retain(|link| link.strong_count() > 0);
        links.iter().filter_map(Weak::upgrade).collect()
    }
}

impl Network {
    async fn relay(self: Arc<Self>, mut client: TcpStream, server_port: u16) -> std::io::Result<()> {
        let link = Arc::new(Link::default());
        self.links.lock().unwrap().push(Arc::downgrade(&link));
        let mut server = TcpStream::connect(("127.0.0.1", server_port)).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
        tokio::select! {
            () = link.cut.cancelled() => Ok(()),
            end = self.pump(&link, from_client, to_server, |bytes| self.admit_request(&link, bytes)) => end,
            end = self.pump(&link, from_server, to_client, |bytes| link.admit_reply(bytes)) => end,
        }
    }

    async fn pump(
        &self,
        link: &Link,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
        admit: impl Fn(&[u8]) -> bool,
    ) -> std::io::Result<()> {
        let mut buffer = vec![0; 1 << 16];
        loop {
            let length = from.read(&mut buffer).await.unwrap_or(0);
            if length > 0 && !admit(&buffer[..length]) {
                continue;
            }
            let delay = *self.delay.lock().unwrap();
            if !delay.is_zero() {
                tokio::time::sleep(delay).await;
            }
            for gate in [&self.stalled, &link.silent] {
                let _ = gate.subscribe().wait_for(|closed| !closed).await;
            }
            if length == 0 {
                return Ok(());
            }
            to.write_all(&buffer[..length]).await?;
        }
    }

    fn admit_request(&self, link: &Link, bytes: &[u8]) -> bool {
        let mut traps = self.traps.lock().unwrap();
        if link.application.get().is_some() && traps.is_empty() {
            return !link.cut.is_cancelled();
        }
        let request = String::from_utf8_lossy(bytes);
        if let Some((_, rest)) = request.split_once("application_name\0") {
            link.application.get_or_init(|| rest.split('\0').take(1).collect());
        }
        if let Some(position) = traps.iter().position(|trap| request.contains(trap.text)) {
            let trap = traps.remove(position);
            trap.sprung.store(true, Relaxed);
            match trap.mishap {
                Mishap::RequestLost => link.cut.cancel(),
                Mishap::ReplyLost => link.losing_reply.store(true, Relaxed),
                Mishap::Held => _ = link.silent.send_replace(true),
            }
        }
        !link.cut.is_cancelled()
    }
}

impl Link {
    fn admit_reply(&self, bytes: &[u8]) -> bool {
        let losing = self.losing_reply.load(Relaxed);
        if losing && bytes[..bytes.len() - 1].ends_with(READY) {
            self.cut.cancel();
        }
        !losing
    }
}
