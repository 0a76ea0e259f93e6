//! A deadpool pool whose connections are opened by a [`Target`].

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use deadpool_postgres::{Connect, Hook, HookError, Manager, ManagerConfig, Pool, RecyclingMethod, Runtime};
use futures::future::BoxFuture;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::task::JoinHandle;
use tokio_postgres::{Client, Config, NoTls};

use super::open::drive;
use super::target::Wanted;
use super::{ConnectError, Target};

impl Target {
    /// A pool of up to `size` connections, opened on demand and reused without a test query.
    ///
    /// [`ConnectError::behind`] recovers a failure to connect from the pool's backend error, and
    /// [`describe`](super::describe) prints it.
    pub fn pool(&self, size: usize) -> Pool {
        let settled = Arc::new(Settled::default());
        let opener = Opener { target: self.clone(), settled: settled.clone() };
        let config = ManagerConfig { recycling_method: RecyclingMethod::Fast };
        Pool::builder(Manager::from_connect(Config::new(), opener, config))
            .max_size(size)
            // The backend that worked last has its caches warm.
            .queue_mode(deadpool::managed::QueueMode::Lifo)
            .runtime(Runtime::Tokio1)
            .pre_recycle(Hook::sync_fn(move |_, metrics| match settled.covers(metrics.created) {
                true => Err(HookError::message("opened while no host was writable")),
                false => Ok(()),
            }))
            .build()
            .expect("the pool has a runtime")
    }
}

/// When the pool last settled for a standby. Connections of that age are not reused: they would stay
/// read-only after the primary has come back.
#[derive(Default)]
struct Settled(Mutex<Option<Instant>>);

impl Settled {
    fn record(&self) {
        // The pool stamps a connection a moment after it is opened.
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) =
            Some(Instant::now() + Duration::from_secs(1));
    }

    fn covers(&self, created: Instant) -> bool {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).is_some_and(|until| created <= until)
    }
}

struct Opener {
    target: Target,
    settled: Arc<Settled>,
}

impl Connect for Opener {
    fn connect(&self, _: &Config) -> BoxFuture<'_, Result<(Client, JoinHandle<()>), tokio_postgres::Error>> {
        Box::pin(async {
            let opened = match self.target.choose_host().await {
                Ok(opened) => opened,
                Err(error) => return Err(into_driver_error(error).await),
            };
            if !opened.suits && self.target.route.wanted == Wanted::PreferWritable {
                self.settled.record();
            }
            Ok((opened.client, drive(opened.connection)))
        })
    }
}

/// deadpool wants the driver's error type, which has no constructor. The driver does pass on a stream's error.
async fn into_driver_error(error: ConnectError) -> tokio_postgres::Error {
    let stream = tokio::io::join(FailingReader(error), tokio::io::sink());
    match Config::new().user("pgchime").connect_raw(stream, NoTls).await {
        Err(error) => error,
        Ok(_) => unreachable!("no login succeeds without reading"),
    }
}

struct FailingReader(ConnectError);

impl AsyncRead for FailingReader {
    fn poll_read(self: Pin<&mut Self>, _: &mut Context<'_>, _: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Err(io::Error::other(self.0.clone())))
    }
}
