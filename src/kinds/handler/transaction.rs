//! The transaction that commits with a run's success.
//!
//! A handler never holds the connection itself. Every statement passes through here, so that none ends the
//! transaction early, and none is sent once the run is over.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use tokio::sync::OnceCell;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Row};

use super::Sessions;
use super::threads::lock;
use crate::job::RunStatus;
use crate::job::script::Script;
use crate::kinds::sql::{BEFORE_COMMIT, Checkout, failure};
use crate::kinds::{Failure, Run, Success};
use crate::store::{Error, Result};

/// As after a SQL job, but keeping prepared statements: the driver caches its own lookups of types.
const RESET: &str = "RESET SESSION AUTHORIZATION; RESET ALL; CLOSE ALL; UNLISTEN *; \
                     SELECT pg_catalog.pg_advisory_unlock_all(); DISCARD TEMP; DISCARD SEQUENCES";

/// A run's transaction, from [`Context::transaction`](super::Context::transaction).
///
/// It commits together with the run's success when the handler returns `Ok`, and otherwise rolls back. It is
/// READ COMMITTED, on the node's own login. Savepoints work. `BEGIN`, `COMMIT` and `ROLLBACK` are refused and
/// fail the run, and a handle that outlives its run only returns errors.
///
/// The methods are those of [`tokio_postgres::Client`].
#[derive(Clone)]
pub struct Transaction(Arc<Shared>);

struct Shared {
    sessions: Arc<Sessions>,
    run_id: i64,
    begun: OnceCell<()>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    checkout: Option<Checkout>,
    over: bool,
    /// The error that aborted the transaction, until a savepoint has cured it.
    aborted_by: Option<Failure>,
    /// The handler tried to end the transaction, so what it meant to keep is not known.
    refusal: Option<Failure>,
    /// The handler prepared or dropped statements by name, which `RESET` does not undo.
    spoiled: bool,
}

type Params<'a> = [&'a (dyn ToSql + Sync)];

impl Transaction {
    /// Runs one statement, and returns how many rows it changed.
    pub async fn execute(&self, sql: &str, params: &Params<'_>) -> Result<u64> {
        self.note(self.admit(sql)?.execute(sql, params).await)
    }

    /// Runs one statement, and returns its rows.
    pub async fn query(&self, sql: &str, params: &Params<'_>) -> Result<Vec<Row>> {
        self.note(self.admit(sql)?.query(sql, params).await)
    }

    /// Runs one statement that returns exactly one row.
    pub async fn query_one(&self, sql: &str, params: &Params<'_>) -> Result<Row> {
        self.note(self.admit(sql)?.query_one(sql, params).await)
    }

    /// Runs one statement that returns at most one row.
    pub async fn query_opt(&self, sql: &str, params: &Params<'_>) -> Result<Option<Row>> {
        self.note(self.admit(sql)?.query_opt(sql, params).await)
    }

    /// Runs any number of statements without parameters.
    pub async fn batch_execute(&self, sql: &str) -> Result<()> {
        self.note(self.admit(sql)?.batch_execute(sql).await)
    }

    pub(super) async fn begin(&self) -> Result<()> {
        self.0.begun.get_or_try_init(|| self.open()).await?;
        if lock(&self.0.state).over { Err(self.too_late()) } else { Ok(()) }
    }

    async fn open(&self) -> Result<()> {
        let Shared { sessions, run_id, state, .. } = &*self.0;
        let (class, tag) = (sessions.tag_class, run_id & i64::from(i32::MAX));
        let begin = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_catalog.pg_try_advisory_xact_lock_shared(({class})::integer, {tag})"
        );
        while !lock(state).over {
            let mut checkout = sessions.take().await;
            match tokio::time::timeout(sessions.patience, checkout.begin().client.batch_execute(&begin)).await
            {
                Ok(Ok(())) => {
                    let mut state = lock(state);
                    state.checkout = (!state.over).then_some(checkout);
                    break;
                }
                Ok(Err(error)) if failure(&error).status != RunStatus::Lost => return Err(error.into()),
                // The session died while it was idle, and its siblings likely did too.
                _ => sessions.pool.close_idle(),
            }
        }
        Ok(())
    }

    fn admit(&self, sql: &str) -> Result<Arc<Client>> {
        let statements = Script::parse(sql).statements;
        let mut state = lock(&self.0.state);
        if let Some(statement) = statements.iter().find(|statement| statement.controls_transaction()) {
            let refusal = format!(
                "a handler cannot run \"{}\" in its run's transaction. Return Ok to commit, or an error to roll back.",
                statement.text.trim()
            );
            state.refusal.get_or_insert_with(|| Failure::new(&refusal));
            return Err(Error::Refused(refusal));
        }
        state.spoiled |=
            statements.iter().any(|statement| statement.starts_with_any(&["prepare", "deallocate"]));
        let checkout = state.checkout.as_mut().ok_or_else(|| self.too_late())?;
        Ok(Arc::clone(&checkout.begin().client))
    }

    fn note<T>(&self, result: Result<T, tokio_postgres::Error>) -> Result<T> {
        let aborted_by = &mut lock(&self.0.state).aborted_by;
        match &result {
            Ok(_) => *aborted_by = None,
            Err(error) if error.as_db_error().is_some() || error.is_closed() => {
                aborted_by.get_or_insert_with(|| failure(error));
            }
            // The driver refused a value or a row count, which the server knows nothing of.
            Err(_) => {}
        }
        Ok(result?)
    }

    fn too_late(&self) -> Error {
        Error::Refused(format!("run {} has ended, and its transaction with it", self.0.run_id))
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").field("run_id", &self.0.run_id).finish()
    }
}

/// The node's side of the transaction. Dropping it closes a connection that is still in use.
pub(super) struct Owner {
    handle: Transaction,
    /// `end` has taken the connection.
    ending: AtomicBool,
}

impl Owner {
    pub(super) fn new(sessions: &Arc<Sessions>, run: &Run) -> Self {
        let (begun, state) = <_>::default();
        let shared = Shared { sessions: Arc::clone(sessions), run_id: run.id(), begun, state };
        Self { handle: Transaction(Arc::new(shared)), ending: false.into() }
    }

    pub(super) fn handle(&self) -> Transaction {
        self.handle.clone()
    }

    /// From here on, the handler's handles only return errors.
    fn close(&self) -> State {
        std::mem::replace(&mut lock(&self.handle.0.state), State { over: true, ..State::default() })
    }

    /// Commits or rolls back, as the handler's result says.
    pub(super) async fn end(&self, run: &Run, result: Result<(), Failure>) -> Result<Success, Failure> {
        let State { checkout, aborted_by, refusal, spoiled, .. } = self.close();
        let Some(mut checkout) = checkout else { return result.map(|()| Success::Done) };
        self.ending.store(true, SeqCst);
        let session = checkout.begin();
        if Arc::strong_count(&session.client) > 1 {
            drop(checkout);
            self.terminate().await;
            return result.and(Err(Failure::new(
                "the handler returned while a statement of its transaction was still running, so nothing was committed",
            )));
        }
        let ending = match (result.and(refusal.map_or(Ok(()), Err)), aborted_by) {
            (_, Some(cause)) if cause.status == RunStatus::Lost => Err(cause),
            (Err(failure), _) => Err(failure),
            (Ok(()), Some(cause)) => Err(Failure::new(format!(
                "the handler returned Ok, but an error had aborted its transaction: {}",
                cause.error
            ))),
            (Ok(()), None) => {
                // If the first fails, the server refuses the second.
                let (checked, committed) =
                    futures::join!(session.client.batch_execute(BEFORE_COMMIT), session.commit(run, RESET));
                checked.and(committed).map_err(|error| failure(&error))
            }
        };
        if (ending.is_ok() || session.roll_back(RESET).await.is_ok()) && !spoiled {
            checkout.mark_clean();
        }
        ending
    }

    /// Ends the transaction's backend, which closing the connection would leave to finish its query.
    pub(super) async fn terminate(&self) {
        let Shared { sessions, run_id, .. } = &*self.handle.0;
        if self.close().checkout.is_some() || self.ending.load(SeqCst) {
            let _ = sessions.store.end_run_backend(*run_id).await;
        }
    }

    /// Returns if the transaction's backend has gone without a word.
    pub(super) async fn silence(&self) -> Failure {
        let Shared { sessions, run_id, state, .. } = &*self.handle.0;
        // Only a statement can wait in vain, and a backend has no tag while its transaction is aborted.
        let awaits_reply = || {
            let mut state = lock(state);
            let healthy = state.aborted_by.is_none();
            let busy =
                state.checkout.as_mut().is_some_and(|place| Arc::strong_count(&place.begin().client) > 1);
            healthy && busy || self.ending.load(SeqCst)
        };
        let mut doubted = false;
        loop {
            tokio::time::sleep(sessions.patience).await;
            let absent = awaits_reply()
                && matches!(sessions.store.is_executing(*run_id, None, sessions.patience).await, Ok(false));
            // Asked twice, because the reply may have been on its way.
            if std::mem::replace(&mut doubted, absent) && absent {
                sessions.pool.close_idle();
                return Failure::with_status(RunStatus::Lost, "the connection went silent");
            }
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.close();
    }
}
