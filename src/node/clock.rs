//! The database's clock, as seen through the monotonic one. The node's own wall clock is never used.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use chrono::TimeDelta;

use super::lock;
use crate::job::Time;

const SAMPLES: usize = 8;

/// Tells the time that a request sent now will find on its arrival, which is the time to aim a start by.
pub(super) struct Clock {
    origin: Instant,
    /// The database's time at `origin`, by each recent sample. Each is too late by its request's journey.
    samples: Mutex<VecDeque<Time>>,
}

impl Clock {
    pub(super) fn new() -> Self {
        Self { origin: Instant::now(), samples: Mutex::default() }
    }

    /// Takes in a request that left at `sent_at`, arrived at `database_time`, and was answered by `now`.
    pub(super) fn observe(&self, sent_at: Instant, database_time: Time, now: Instant) {
        let at_origin = |instant: Instant| database_time - instant.duration_since(self.origin);
        let mut samples = lock(&self.samples);
        // Samples that this one proves too early are from before the clock stepped forward.
        samples.retain(|&sample| sample >= at_origin(now));
        samples.truncate(SAMPLES - 1);
        samples.push_front(at_origin(sent_at));
    }

    fn at_origin(&self) -> Time {
        lock(&self.samples).iter().min().copied().unwrap_or_default()
    }

    pub(super) fn now(&self) -> Time {
        self.at_origin() + self.origin.elapsed()
    }

    /// Clamped to the next hour, since a far time may not fit an `Instant`.
    pub(super) fn instant_of(&self, time: Time) -> Instant {
        let since_origin = (time - self.at_origin()).max(TimeDelta::zero()).to_std().unwrap_or_default();
        self.origin + since_origin.min(Duration::from_secs(self.origin.elapsed().as_secs() + 3600))
    }
}

/// tokio's timers tick in milliseconds, which would double our lateness. A thread sleeps out the last stretch.
pub(super) async fn sleep_precisely(deadline: Instant) {
    const LAST_STRETCH: Duration = Duration::from_millis(2);
    if deadline > Instant::now() + LAST_STRETCH {
        tokio::time::sleep_until((deadline - LAST_STRETCH).into()).await;
    }
    if deadline > Instant::now() {
        let sleep = move || std::thread::sleep(deadline.saturating_duration_since(Instant::now()));
        let _ = tokio::task::spawn_blocking(sleep).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_the_quickest_sample_and_steps_either_way() {
        let clock = Clock::new();
        let ms = Duration::from_millis;
        let noon = Time::from_timestamp(1_800_000_000, 0).unwrap();
        let observe = |sent, database_time, answered| {
            clock.observe(clock.origin + ms(sent), database_time, clock.origin + ms(answered))
        };

        observe(0, noon + ms(1), 2);
        observe(100, noon + ms(140), 150);
        assert_eq!(clock.at_origin(), noon + ms(1), "a slow request does not move the clock");
        observe(200, noon + ms(3_600_201), 202);
        assert_eq!(clock.at_origin(), noon + ms(3_600_001));
        observe(300, noon - ms(3_599_699), 302);
        assert_eq!(clock.at_origin(), noon - ms(3_599_999));
    }
}
