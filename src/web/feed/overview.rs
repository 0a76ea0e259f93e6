//! Keeps the overview's parts fresh, one query at a time and within a share of one core.

use std::time::Duration;

use serde::Serialize;
use tokio::sync::watch;
use tokio::time::Instant;

use super::activity::Activity;
use super::timeline::Timeline;
use super::{Part, forecast};
use crate::store::overview::{Attention, Status};
use crate::store::{Answer, Store};

/// A part rests this many times as long as it took, so a large or busy database is asked less often.
const REST: u32 = 30;
/// The same after an edit, which someone is likely waiting to see.
const REST_AFTER_EDIT: u32 = 4;

struct Paced {
    name: &'static str,
    part: Part,
    period: Duration,
    ended: Option<(Instant, Duration)>,
    /// The global version, and the one that all nodes had applied, at the last refresh.
    /// `None` while the part is known to be behind.
    versions: Option<(i64, Option<i64>)>,
}

impl Paced {
    fn new(name: &'static str, part: Part, period_ms: u64) -> Self {
        Self { name, part, period: Duration::from_millis(period_ms), ended: None, versions: None }
    }

    /// Runs `work` if its time has come.
    async fn refresh<T: Serialize>(
        &mut self,
        status: &Status,
        work: impl Future<Output = Answer<T>>,
    ) -> Option<T> {
        let versions =
            (status.global_version, status.nodes.iter().filter_map(|node| node.applied_version).min());
        let is_resting = |(at, took): (Instant, Duration)| {
            at.elapsed()
                < if Some(versions) == self.versions {
                    self.period.max(took * REST)
                } else {
                    took * REST_AFTER_EDIT
                }
        };
        if self.ended.is_some_and(is_resting) {
            return None;
        }
        let began = Instant::now();
        let result = work.await;
        // One stall must not freeze the part for minutes.
        self.ended = Some((Instant::now(), began.elapsed().min(Duration::from_secs(1))));
        self.versions = Some(versions);
        tracing::debug!(part = self.name, ms = began.elapsed().as_millis() as u64, "overview refreshed");
        let value = result
            .inspect_err(|error| tracing::warn!("cannot read the dashboard's {}: {error}", self.name))
            .ok()?;
        self.part.publish(self.name, &value);
        Some(value)
    }
}

pub(super) async fn refresh(store: Store, parts: [Part; 4], mut latest: watch::Receiver<Option<Status>>) {
    let [attention, timeline, activity, forecast] = parts;
    let mut attention_part = Paced::new("attention", attention, 700);
    let mut timeline_part = Paced::new("timeline", timeline, 700);
    let mut activity_part = Paced::new("activity", activity, 2000);
    let mut forecast_part = Paced::new("forecast", forecast, 10_000);
    let (mut attention, mut timeline, mut activity) =
        (Attention::default(), Timeline::default(), Activity::default());

    latest.mark_changed();
    while latest.changed().await.is_ok() {
        let Some(status) = latest.borrow_and_update().clone() else { continue };
        attention = attention_part.refresh(&status, store.attention()).await.unwrap_or(attention);
        timeline_part.refresh(&status, timeline.read(&store, &status, &attention)).await;
        forecast_part.refresh(&status, forecast::read(&store, status.now)).await;
        let hour = activity_part.refresh(&status, activity.read(&store, status.now)).await;
        if hour.is_some_and(|hour| !hour.complete) {
            activity_part.versions = None;
        }
    }
}
