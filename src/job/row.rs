//! A job as one statement read it: its definition, its progress and its runs.

use chrono::TimeDelta;
use serde::Deserialize;

use super::{JobKind, Time};
use crate::schedule::{Columns, Schedule, ScheduleError};

#[derive(Clone, Debug, Default)]
pub(crate) struct JobRow {
    pub id: i64,
    /// Changes with every write to the row. `None` once the row is gone.
    pub fingerprint: Option<i64>,
    /// `None` for a job that is deleted, softly or not.
    pub definition: Option<Definition>,
    pub progress: Progress,
    pub occupancy: Occupancy,
    pub retired: Vec<Retired>,
    /// The last `pause_all`.
    pub pause: Option<Window>,
    pub read_at: Time,
}

#[derive(Clone, Debug)]
pub(crate) struct Definition {
    pub version: i64,
    pub enabled: bool,
    /// The schedule, or why the job is invalid.
    pub schedule: Result<Schedule, String>,
    pub ends_at: Option<Time>,
    pub slots_since: Time,
    pub kind: JobKind,
    /// The handler's name, for that kind.
    pub handler: Option<String>,
    pub run_on: Option<String>,
    /// For SQL jobs.
    pub transactional: Option<bool>,
    /// One plain statement that needs no session of its own.
    pub batchable: bool,
    pub policy: Policy,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Policy {
    pub max_instances: i64,
    pub overlap: Overlap,
    pub catch_up: CatchUp,
    pub misfire_grace: Option<TimeDelta>,
    pub jitter: TimeDelta,
    pub cancel_on_change: bool,
    pub shards: i64,
    pub in_group: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            max_instances: 1,
            overlap: Overlap::Queue,
            catch_up: CatchUp::Latest,
            misfire_grace: None,
            jitter: TimeDelta::zero(),
            cancel_on_change: false,
            shards: 1,
            in_group: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Overlap {
    Queue,
    Skip,
    Replace,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CatchUp {
    Latest,
    All,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Progress {
    /// `None` until a node has written the job's progress row.
    pub revision: Option<i64>,
    /// The progress row was written for this very definition.
    pub seen: bool,
    /// The schedule changed with triggers off, so nothing says when.
    pub edited_silently: bool,
    /// The progress row belongs to an earlier job with the same id.
    pub replaced: bool,
    pub last_slot: Option<Time>,
    pub next_slot: Option<Time>,
    /// While the circuit breaker is open.
    pub suspension: Option<Window>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Occupancy {
    /// Slots that hold an instance, other than those that are `waiting`.
    pub begun: i64,
    /// Scheduled slots that are queued, with nothing started.
    pub waiting: i64,
}

/// From `from` up to, not including, `until`; open-ended without one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    pub from: Time,
    pub until: Option<Time>,
}

/// A schedule that an edit, a pause or a delete ended before a node had seen that.
#[derive(Clone, Debug, Default, Deserialize)]
pub(crate) struct Retired {
    pub cron_expr: Option<String>,
    /// In seconds.
    pub every: Option<f64>,
    pub run_at: Option<Time>,
    pub timezone: Option<String>,
    pub starts_at: Option<Time>,
    pub ends_at: Option<Time>,
    pub set_at: Time,
    pub since: Time,
    pub until: Time,
    pub name: String,
    pub owner: String,
}

impl Retired {
    pub(super) fn schedule(&self) -> Result<Schedule, ScheduleError> {
        Schedule::new(Columns {
            cron_expr: self.cron_expr.as_deref(),
            every: self.every.map(|seconds| TimeDelta::microseconds((seconds * 1e6).round() as i64)),
            run_at: self.run_at,
            timezone: self.timezone.as_deref(),
            starts_at: self.starts_at,
            ends_at: self.ends_at,
            set_at: self.set_at,
        })
    }
}

#[cfg(test)]
impl Definition {
    pub(crate) fn sample(columns: Columns<'_>, kind: JobKind) -> Self {
        Self {
            version: 1,
            enabled: true,
            schedule: Ok(Schedule::new(columns).unwrap()),
            ends_at: columns.ends_at,
            slots_since: columns.set_at,
            kind,
            handler: None,
            run_on: None,
            transactional: None,
            batchable: false,
            policy: Policy::default(),
        }
    }
}
