//! One file per job kind, behind one trait. Grants, timeouts, cancellation, panics and output caps are handled here.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use serde_json::value::RawValue;

use crate::job::RunStatus;
use crate::store::{Ending, Store};

#[cfg(feature = "agent")]
pub(crate) mod agent;
pub(crate) mod handler;
pub(crate) mod http;
mod output;
mod redactor;
mod run;
pub(crate) mod secrets;
pub(crate) mod shell;
pub(crate) mod sql;

pub(crate) use output::Output;
pub(crate) use run::{Run, Stop};

pub(crate) trait Kind: Send + Sync {
    fn run<'a>(&'a self, run: &'a Run) -> BoxFuture<'a, Result<Success, Failure>>;

    /// For jobs that set no `timeout`.
    fn default_timeout(&self) -> Option<Duration> {
        None
    }

    /// How long `run` may take to clean up after `Run::stopped`, before it is dropped.
    fn stop_grace(&self) -> Duration {
        Duration::ZERO
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Success {
    /// The node still has to record it.
    Done,
    /// Recorded in the same transaction as the work.
    Committed,
}

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub status: RunStatus,
    pub error: String,
    /// The least wait before a retry.
    pub retry_after: Option<Duration>,
}

impl Failure {
    pub(crate) fn new(error: impl ToString) -> Self {
        Self::with_status(RunStatus::Failed, error)
    }

    pub(crate) fn with_status(status: RunStatus, error: impl ToString) -> Self {
        Self { status, error: error.to_string(), retry_after: None }
    }
}

/// How a run ended, and whether the database knows already.
pub(crate) struct Outcome {
    pub ending: Ending,
    pub recorded: bool,
}

pub(crate) async fn execute(kind: &dyn Kind, run: &Run, store: &Store) -> Outcome {
    let work = async {
        run.authorize(store).await?;
        kind.run(run).await
    };
    let work = AssertUnwindSafe(work).catch_unwind().map(|result| {
        result.unwrap_or_else(|panic| {
            let message =
                panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Err(Failure::new(format!("the job panicked: {}", message.unwrap_or("no message"))))
        })
    });
    let deadline = async {
        let Some(timeout) = run.started.timeout.or(kind.default_timeout()) else {
            return std::future::pending().await;
        };
        tokio::time::sleep(timeout).await;
        let error = format!("stopped at its timeout of {}", humantime::format_duration(timeout));
        run.stop.request(Failure::with_status(RunStatus::TimedOut, error));
    };
    let interrupted = async {
        tokio::select! { () = run.stopped() => {}, () = deadline => {} }
        if !kind.stop_grace().is_zero() {
            tokio::time::sleep(kind.stop_grace()).await;
        }
    };
    let result = tokio::select! {
        biased;
        result = work => result,
        () = interrupted => Err(Failure::new("stopped")),
    };
    run.outcome(result)
}

/// An option's value as text: a string's content, and anything else as its JSON.
fn plain_text(value: &RawValue) -> String {
    serde_json::from_str(value.get()).unwrap_or_else(|_| value.get().to_owned())
}
