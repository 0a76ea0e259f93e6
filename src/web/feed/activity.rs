//! Throughput and lateness over the last hour. A minute whose runs have all ended is read only once.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use chrono::{DateTime, DurationRound, TimeDelta, Utc};
use serde::Serialize;

use crate::store::overview::{Minute, Unrun};
use crate::store::{Answer, Store};

const MINUTE: TimeDelta = TimeDelta::minutes(1);
const MINUTES: i32 = 60;
/// An hour of millions of runs fills in over several refreshes, the latest minutes first.
const TIME_FOR_ONE_REFRESH: Duration = Duration::from_millis(60);
/// A start is visible a moment after its `started_at`.
const COMMIT_DELAY: TimeDelta = TimeDelta::seconds(5);

#[derive(Default)]
pub(super) struct Activity {
    /// With the time of reading.
    minutes: BTreeMap<DateTime<Utc>, (Minute, DateTime<Utc>)>,
}

#[derive(Serialize)]
pub(super) struct Hour {
    minutes: Vec<Minute>,
    pub complete: bool,
    #[serde(flatten)]
    unrun: Unrun,
}

impl Activity {
    pub(super) async fn read(&mut self, store: &Store, now: DateTime<Utc>) -> Answer<Hour> {
        let latest = now.duration_trunc(MINUTE).unwrap_or(now);
        let earliest = latest - MINUTE * (MINUTES - 1);
        self.minutes.retain(|at, _| (earliest..=latest).contains(at));

        let is_settled = |at: &DateTime<Utc>| {
            self.minutes
                .get(at)
                .is_some_and(|(minute, read)| minute.running == 0 && *read > *at + MINUTE + COMMIT_DELAY)
        };
        let mut open: Vec<_> =
            (0..MINUTES).map(|back| latest - MINUTE * back).filter(|at| !is_settled(at)).collect();
        // After the present minute, those that were read longest ago or never.
        open.sort_by_key(|at| (*at != latest, self.minutes.get(at).map(|&(_, read)| read)));

        // Batches double, so a quiet hour takes few round trips and a busy one stops early.
        let (began, mut size) = (Instant::now(), 2);
        while !open.is_empty() && began.elapsed() < TIME_FOR_ONE_REFRESH {
            let batch: Vec<_> = open.drain(..size.min(open.len())).collect();
            self.minutes
                .extend(store.minutes(&batch).await?.into_iter().map(|minute| (minute.at, (minute, now))));
            size *= 2;
        }
        Ok(Hour {
            minutes: self.minutes.values().map(|(minute, _)| minute.clone()).collect(),
            complete: self.minutes.len() == MINUTES as usize,
            unrun: store.unrun_since(earliest).await?,
        })
    }
}
