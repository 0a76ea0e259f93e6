//! Renews the lease, on a connection that nothing else uses.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::dispatcher::Message;
use super::lock;
use super::term::Term;
use crate::connect::Target;
use crate::store::{Beat, Pulse, Result, Store, migrate};

/// Short enough that a takeover follows a lease's end within a second.
const LONGEST_INTERVAL: Duration = Duration::from_millis(500);
/// An extra beat waits this long, so that it does not compete with the start that an edit has just caused.
const EXTRA_BEAT_DELAY: Duration = Duration::from_millis(10);

pub(super) struct Heartbeat {
    term: Arc<Term>,
    pub store: Store,
    /// The node is stopping, or must not go on with this database.
    pub draining: CancellationToken,
    /// By our clock, no later than when others may take over.
    expires_at: Instant,
}

impl Heartbeat {
    pub(super) fn new(term: Arc<Term>, target: &Target) -> Self {
        let lease = term.core.config.lease;
        // Leaves time to find a silent socket out and renew on another.
        let store = Store::new(&target.with_application_name("pgchime heartbeat"), 1, lease / 2);
        Self { store, draining: term.core.drain.child_token(), expires_at: Instant::now() + lease, term }
    }

    /// Returns when the lease is lost.
    pub(super) async fn run(&mut self) {
        let interval = LONGEST_INTERVAL.min(self.term.core.config.lease / 5);
        let mut failing = false;
        loop {
            if timeout(interval, self.term.wake.heartbeat.notified()).await.is_ok()
                && !self.draining.is_cancelled()
            {
                sleep(EXTRA_BEAT_DELAY).await;
            }
            match timeout_at(self.expires_at, self.beat()).await {
                Ok(Ok(true)) => failing = false,
                Ok(Err(error)) if Instant::now() < self.expires_at => {
                    if !std::mem::replace(&mut failing, true) {
                        tracing::warn!("cannot renew the lease, and will keep trying: {error}");
                    }
                    self.term.core.health.set_not_ready(Some("the database does not answer"));
                }
                _ => return,
            }
        }
    }

    /// Returns whether the lease was renewed.
    pub(super) async fn beat(&mut self) -> Result<bool> {
        let term = &self.term;
        let pulse = Pulse {
            applied_version: term.applied_version(),
            listening: term.wake.reconciler.is_hearing(),
            draining: self.draining.is_cancelled(),
            running: term.running.len(),
        };
        term.core.health.running.store(pulse.running, Relaxed);
        let beat = self.store.heartbeat(term.me.id, &pulse).await?;
        term.clock.observe(beat.sent_at, beat.read_at, std::time::Instant::now());
        if !beat.renewed {
            return Ok(false);
        }
        self.expires_at = Instant::from_std(beat.sent_at) + term.core.config.lease;
        if pulse.applied_version.is_some() && !self.draining.is_cancelled() {
            term.core.health.set_not_ready(None);
        }
        self.act_on(beat);
        Ok(true)
    }

    fn act_on(&self, beat: Beat) {
        let term = &self.term;
        if beat.disowned || beat.schema_version > migrate::LATEST {
            self.draining.cancel();
        }
        for (run_id, reason) in &beat.cancels {
            term.running.cancel(*run_id, reason);
        }
        if beat.takeover_due {
            term.wake.sweeper.notify_one();
        }
        if beat.runs_pending {
            term.wake.offers.notify_one();
        }
        let mut peers = lock(&term.peers);
        if **peers != beat.peers {
            *peers = Arc::new(beat.peers);
            let _ = term.send.dispatcher.send(Message::PeersChanged);
        }
        let _ = term.send.dispatcher.send(Message::Tick);
    }
}
