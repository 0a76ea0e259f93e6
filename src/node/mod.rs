//! A node: wiring, dispatch, leases and shutdown.
//!
//! A node lives through one *term* for each lease that it holds. Everything that it believes about the
//! database belongs to the term, so losing a lease means starting afresh.

use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::store::Error;

#[cfg(feature = "agent")]
mod agents;
mod alerts;
mod backfiller;
mod builder;
mod clock;
mod dispatcher;
mod events;
mod finisher;
mod handlers;
mod health;
mod heartbeat;
mod kind_settings;
mod lanes;
mod launcher;
mod lifecycle;
mod offers;
mod pace;
mod planner;
mod pruner;
mod repairer;
mod running;
mod standby;
mod sweeper;
mod term;

pub use builder::NodeBuilder;
pub use events::RunEvent;
pub use health::Health;

/// A running node. Dropping it begins a graceful stop; [`shutdown`](Self::shutdown) also waits for that.
pub struct Node {
    core: Arc<Core>,
    /// Set when the node has stopped, to the schema version that made it stop, if one did.
    ended: watch::Receiver<Option<Option<i32>>>,
    _drain_on_drop: DropGuard,
}

/// What outlasts a term.
struct Core {
    config: builder::Config,
    events: events::Events,
    health: health::Gauges,
    /// Start no more runs.
    drain: CancellationToken,
    /// End the runs in progress too.
    abort: CancellationToken,
}

impl Node {
    /// Begins to describe a node. The connection string is a URL or `key=value` pairs; `PG*` variables and
    /// `.pgpass` fill in what it leaves out.
    pub fn builder(database_url: impl Into<String>) -> NodeBuilder {
        NodeBuilder::new(database_url.into())
    }

    /// Returns once the node holds a lease and has read every job.
    pub async fn ready(&self) {
        self.core.health.ready().await;
    }

    /// How the node is doing at this moment.
    pub fn health(&self) -> Health {
        self.core.health.snapshot()
    }

    /// [`health`](Self::health), for a task that does not own the node.
    #[cfg(feature = "web")]
    pub(crate) fn health_reader(&self) -> impl Fn() -> Health + Send + Sync + use<> {
        let core = Arc::clone(&self.core);
        move || core.health.snapshot()
    }

    /// The runs that start or end on this node from now on, and the slots that it records as missed or skipped.
    /// A reader that falls more than 65,536 events behind misses some.
    pub fn events(&self) -> impl futures::Stream<Item = RunEvent> + Send + Unpin + use<> {
        self.core.events.subscribe()
    }

    /// Starts no more runs, and hands the node's slots to the others. Runs in progress get the shutdown grace.
    pub fn drain(&self) {
        self.core.drain.cancel();
    }

    /// Ends the runs in progress now. They are recorded `lost`, and retried as their `on_crash` says.
    pub fn abort(&self) {
        self.core.drain.cancel();
        self.core.abort.cancel();
    }

    /// Returns when the node has stopped: after [`drain`](Self::drain), or with an error that waiting cannot
    /// cure, such as a schema that has become too new.
    pub async fn stopped(&self) -> Result<(), Error> {
        match self.ended.clone().wait_for(Option::is_some).await.as_deref() {
            Ok(&Some(Some(version))) => Err(Error::SchemaTooNew(version)),
            Ok(_) => Ok(()),
            Err(_) => Err(Error::Refused("the node's task ended unexpectedly".into())),
        }
    }

    /// [`drain`](Self::drain), then [`stopped`](Self::stopped).
    pub async fn shutdown(self) -> Result<(), Error> {
        self.drain();
        self.stopped().await
    }
}

/// No code panics while it holds one of the node's locks.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().expect("no panic under this lock")
}
