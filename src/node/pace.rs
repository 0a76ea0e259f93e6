//! The rhythm of the background work that shares the node's connections with firing.

use std::time::Duration;

use super::term::Term;
use crate::store::Result;

const SHORTEST: Duration = Duration::from_millis(20);
const LONGEST_WAIT: Duration = Duration::from_secs(1);

/// What came of one round of work.
#[derive(Clone, Copy)]
pub(super) enum Round {
    Idle,
    /// There is work, but it waits for runs to end.
    Waiting,
    Moved,
}

pub(super) struct Pace {
    duty: &'static str,
    idle: Duration,
    pause: Duration,
    failures: u32,
}

impl Pace {
    pub(super) fn new(term: &Term, duty: &'static str) -> Self {
        Self { duty, idle: Self::idle(term), pause: SHORTEST, failures: 0 }
    }

    /// How often to look for work.
    pub(super) fn idle(term: &Term) -> Duration {
        term.core.config.reconcile_interval.clamp(SHORTEST, Duration::from_secs(5))
    }

    /// How long to pause after a round.
    pub(super) fn after(&mut self, round: Result<Round>) -> Duration {
        // A lost connection is the heartbeat's to report, and one refusal may be a passing deadlock.
        match &round {
            Err(error) if error.as_db_error().is_some() && self.failures == 1 => {
                tracing::warn!("cannot {}, and will keep trying: {error}", self.duty);
            }
            Err(error) => tracing::debug!("cannot {}: {error}", self.duty),
            Ok(_) => {}
        }
        self.failures = if round.is_err() { self.failures.saturating_add(1) } else { 0 };
        self.pause = match round {
            Ok(Round::Moved) => SHORTEST,
            Ok(Round::Waiting) => (self.pause * 2).min(LONGEST_WAIT),
            Ok(Round::Idle) | Err(_) => self.idle,
        };
        self.pause
    }
}
