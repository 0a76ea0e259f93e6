use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

use tokio::sync::watch;

/// How a node is doing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Health {
    /// Why the node is not firing jobs, or `None` when it is ready.
    pub not_ready: Option<String>,
    /// Whether notifications arrive. Without them, edits are found by polling.
    pub listening: bool,
    /// Jobs in the registry.
    pub jobs: usize,
    /// Runs in progress here.
    pub running: usize,
    /// Due slots and pending runs that wait for room here.
    pub backlog: usize,
    /// Reconciliations that found an edit which no notification had brought.
    pub drifts: u64,
}

pub(super) struct Gauges {
    not_ready: watch::Sender<Option<String>>,
    pub listening: AtomicBool,
    pub jobs: AtomicUsize,
    pub running: AtomicUsize,
    pub backlog: AtomicUsize,
    pub drifts: AtomicU64,
}

impl Default for Gauges {
    fn default() -> Self {
        let (listening, jobs, running, backlog, drifts) = <_>::default();
        Self {
            not_ready: watch::Sender::new(Some("starting".into())),
            listening,
            jobs,
            running,
            backlog,
            drifts,
        }
    }
}

impl Gauges {
    /// Returns whether that is news.
    pub(super) fn set_not_ready(&self, reason: Option<&str>) -> bool {
        self.not_ready.send_if_modified(|current| {
            let news = current.as_deref() != reason;
            *current = reason.map(str::to_owned);
            news
        })
    }

    pub(super) async fn ready(&self) {
        let _ = self.not_ready.subscribe().wait_for(Option::is_none).await;
    }

    pub(super) fn snapshot(&self) -> Health {
        Health {
            not_ready: self.not_ready.borrow().clone(),
            listening: self.listening.load(Relaxed),
            jobs: self.jobs.load(Relaxed),
            running: self.running.load(Relaxed),
            backlog: self.backlog.load(Relaxed),
            drifts: self.drifts.load(Relaxed),
        }
    }
}
