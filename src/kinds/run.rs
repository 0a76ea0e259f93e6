//! What a kind is handed.

use std::sync::{Arc, Mutex, OnceLock};

use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

use super::sql::Checkout;
use super::{Failure, Outcome, Output, Success};
use crate::job::RunStatus;
use crate::store::{Ending, StartedRun};

pub(crate) struct Run {
    pub started: StartedRun,
    pub output: Output,
    pub stop: Arc<Stop>,
    /// For a SQL job: the session that was set aside before the run started.
    session: Mutex<Option<Checkout>>,
}

/// Asks a run to end early. The first reason given is the one recorded.
#[derive(Default)]
pub(crate) struct Stop {
    pub token: CancellationToken,
    reason: OnceLock<Failure>,
}

impl Stop {
    pub(crate) fn request(&self, reason: Failure) {
        self.reason.get_or_init(|| reason);
        self.token.cancel();
    }
}

impl Run {
    pub(crate) fn new(started: StartedRun, session: Option<Checkout>) -> Self {
        Self { started, output: Output::default(), stop: Arc::default(), session: Mutex::new(session) }
    }

    pub(crate) fn id(&self) -> i64 {
        self.started.context.run_id
    }

    pub(crate) async fn stopped(&self) {
        self.stop.token.cancelled().await;
    }

    /// `task_data`, without `args`. The table refuses bad options, unless its triggers were off.
    pub(crate) fn options<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        serde_json::from_str(self.started.options.as_deref().unwrap_or("{}"))
            .map_err(|error| Failure::new(format!("task_data is not valid: {error}")))
    }

    pub(super) fn take_session(&self) -> Option<Checkout> {
        self.session.lock().expect("no panic under this lock").take()
    }

    /// The output as it is stored.
    pub(super) fn stored_output(&self) -> Option<String> {
        self.output.text()
    }

    pub(super) fn outcome(&self, result: Result<Success, Failure>) -> Outcome {
        let recorded = matches!(result, Ok(Success::Committed));
        // Work that gives up when asked to has not succeeded, whatever it returns.
        let failure = self.stop.reason.get().filter(|_| !recorded).cloned().or(result.err());
        let ending = Ending {
            run_id: self.id(),
            token: self.started.token,
            status: failure.as_ref().map_or(RunStatus::Succeeded, |failure| failure.status),
            output: if recorded { None } else { self.stored_output() },
            retry_after: failure.as_ref().and_then(|failure| failure.retry_after),
            error: failure.and_then(|failure| Output::capped(&failure.error)),
        };
        Outcome { ending, recorded }
    }
}
