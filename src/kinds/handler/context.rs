//! What a handler is handed.

use std::fmt;
use std::ops::Deref;

use tokio_util::sync::CancellationToken;

use super::Transaction;
use crate::job::RunContext;
use crate::kinds::{Output, Run};
use crate::store::Error;

/// A handler's view of its run. It dereferences to [`RunContext`], so `ctx.scheduled_for` is the slot.
#[derive(Clone)]
pub struct Context {
    run: RunContext,
    output: Output,
    stop: CancellationToken,
    transaction: Transaction,
}

impl Context {
    pub(super) fn new(run: &Run, transaction: Transaction) -> Self {
        Self {
            run: run.started.context.clone(),
            output: run.output.clone(),
            stop: run.stop.token.clone(),
            transaction,
        }
    }

    /// A token that is cancelled when the run must stop: at its timeout, on `chime.cancel`, or when the node
    /// loses its lease or runs out of shutdown grace. The handler then has three seconds to clean up before its
    /// future is dropped. The run has not succeeded, whatever the handler returns.
    pub fn cancellation_token(&self) -> CancellationToken {
        self.stop.child_token()
    }

    /// Adds a line to the run's `output`, which keeps its first and last 32 KiB.
    pub fn output(&self, line: impl fmt::Display) {
        self.output.line(&line.to_string());
    }

    /// The run's transaction in the scheduler's database. Its writes commit exactly when the run becomes
    /// `succeeded`. The first call waits for a connection and begins it; later calls return the same one.
    pub async fn transaction(&self) -> Result<Transaction, Error> {
        self.transaction.begin().await?;
        Ok(self.transaction.clone())
    }
}

impl Deref for Context {
    type Target = RunContext;

    fn deref(&self) -> &RunContext {
        &self.run
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.run.fmt(f)
    }
}
