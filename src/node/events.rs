//! What happens to runs, for the log and for subscribers.

use std::sync::Mutex;
use std::time::Duration;

use chrono::{DateTime, Utc};
use futures::Stream;
use tokio::sync::mpsc;

use super::lock;
use crate::job::{JobKind, RunStatus};
use crate::store::{StartedRun, Unreported};

const BUFFERED_EVENTS: usize = 65_536;

/// A run started (`status` is `Running`) or ended, or slots were recorded as missed or skipped.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RunEvent {
    /// The id in `chime.runs`.
    pub run_id: i64,
    /// The id in `chime.cron_jobs`.
    pub job_id: i64,
    /// The job's name.
    pub job_name: String,
    /// Known for runs that started on this node.
    pub kind: Option<JobKind>,
    /// What the run has become.
    pub status: RunStatus,
    /// The slot, or the first of several.
    pub scheduled_for: DateTime<Utc>,
    /// How many slots a missed or skipped row stands for.
    pub slots: u64,
    /// Counts from 0.
    pub shard: i32,
    /// Counts from 1.
    pub attempt: i32,
    /// For a scheduled slot's first start: how long after its jittered time that was.
    pub lateness: Option<Duration>,
    /// For a run that ended on this node.
    pub duration: Option<Duration>,
    /// Why it did not succeed.
    pub error: Option<String>,
}

impl RunEvent {
    pub(super) fn started(run: &StartedRun, lateness: Option<Duration>) -> Self {
        let context = &run.context;
        Self {
            run_id: context.run_id,
            job_id: run.job_id,
            job_name: context.job_name.clone(),
            kind: Some(run.kind),
            status: RunStatus::Running,
            scheduled_for: context.scheduled_for,
            slots: 1,
            shard: context.shard,
            attempt: context.attempt,
            lateness,
            duration: None,
            error: None,
        }
    }
}

impl From<Unreported> for RunEvent {
    fn from(run: Unreported) -> Self {
        let Unreported { run_id, job_id, job_name, scheduled_for, shard, attempt, status, slots, error } =
            run;
        Self {
            run_id,
            job_id,
            job_name,
            kind: None,
            status,
            scheduled_for,
            slots,
            shard,
            attempt,
            lateness: None,
            duration: None,
            error,
        }
    }
}

#[derive(Default)]
pub(super) struct Events {
    subscribers: Mutex<Vec<mpsc::Sender<RunEvent>>>,
}

impl Events {
    pub(super) fn subscribe(&self) -> impl Stream<Item = RunEvent> + Send + Unpin + use<> {
        let (sender, mut receiver) = mpsc::channel(BUFFERED_EVENTS);
        lock(&self.subscribers).push(sender);
        futures::stream::poll_fn(move |cx| receiver.poll_recv(cx))
    }

    /// Ends the subscribers' streams.
    pub(super) fn close(&self) {
        lock(&self.subscribers).clear();
    }

    pub(super) fn emit(&self, node: &str, event: &RunEvent) {
        log(node, event);
        // A slow reader loses events rather than holding up runs.
        lock(&self.subscribers)
            .retain(|subscriber| subscriber.try_send(event.clone()).is_ok() || !subscriber.is_closed());
    }
}

fn log(node: &str, event: &RunEvent) {
    macro_rules! at {
        ($level:ident) => {
            tracing::$level!(
                node,
                job = event.job_name,
                run_id = event.run_id,
                slot = ?event.scheduled_for,
                slots = (event.slots > 1).then_some(event.slots),
                shard = event.shard,
                attempt = event.attempt,
                ms = event.duration.map(|duration| duration.as_millis() as u64),
                error = event.error.as_deref().map(|error| &error[..error.floor_char_boundary(500)]),
                "run {}",
                event.status
            )
        };
    }
    match event.status {
        RunStatus::Running => at!(debug),
        RunStatus::Succeeded | RunStatus::Skipped | RunStatus::Cancelled => at!(info),
        _ => at!(warn),
    }
}
