//! The runs in progress on this node, and how to stop them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::lock;
use crate::job::{JobRow, RunStatus};
use crate::kinds::{Failure, Run, Stop};

#[derive(Default)]
pub(super) struct Running(Mutex<State>);

#[derive(Default)]
struct State {
    runs: HashMap<i64, Control>,
    /// Set once all runs were stopped, for those whose start was still on its way.
    closed: Option<Failure>,
}

struct Control {
    job_id: i64,
    job_version: i64,
    cancel_on_change: bool,
    stop: Arc<Stop>,
}

impl Running {
    pub(super) fn add(&self, run: &Run) {
        let (started, mut state) = (&run.started, lock(&self.0));
        if let Some(reason) = &state.closed {
            run.stop.request(reason.clone());
        }
        let control = Control {
            job_id: started.job_id,
            job_version: started.job_version,
            cancel_on_change: started.cancel_on_change,
            stop: Arc::clone(&run.stop),
        };
        state.runs.insert(run.id(), control);
    }

    /// A released run can be started again before its first start has been forgotten, hence the comparison.
    pub(super) fn remove(&self, run: &Run) {
        let mut state = lock(&self.0);
        if state.runs.get(&run.id()).is_some_and(|control| Arc::ptr_eq(&control.stop, &run.stop)) {
            state.runs.remove(&run.id());
        }
    }

    pub(super) fn len(&self) -> usize {
        lock(&self.0).runs.len()
    }

    pub(super) fn cancel(&self, run_id: i64, reason: &str) {
        if let Some(control) = lock(&self.0).runs.get(&run_id) {
            control.stop.request(Failure::with_status(RunStatus::Cancelled, reason));
        }
    }

    /// Applies `on_change` to the runs of these jobs, which are sorted by id.
    pub(super) fn cancel_changed(&self, rows: &[JobRow]) {
        for control in lock(&self.0).runs.values() {
            let Ok(found) = rows.binary_search_by_key(&control.job_id, |row| row.id) else { continue };
            let change = match &rows[found].definition {
                None if control.cancel_on_change => "deleted",
                Some(job) if job.version > control.job_version && job.policy.cancel_on_change => {
                    if job.enabled { "edited" } else { "paused" }
                }
                _ => continue,
            };
            control.stop.request(Failure::with_status(
                RunStatus::Cancelled,
                format!("the job was {change} (on_change = cancel)"),
            ));
        }
    }

    pub(super) fn stop_all(&self, reason: &str) {
        let (reason, mut state) = (Failure::with_status(RunStatus::Lost, reason), lock(&self.0));
        state.runs.values().for_each(|control| control.stop.request(reason.clone()));
        state.closed = Some(reason);
    }
}
