//! A connection on which jobs' SQL runs, and what it takes to leave it clean.

use std::sync::{Arc, Mutex};

use futures::{StreamExt, stream};
use postgres_protocol::escape::escape_literal;
use tokio_postgres::error::{DbError, Severity, SqlState};
use tokio_postgres::types::Type;
use tokio_postgres::{AsyncMessage, Client, SimpleQueryMessage};
use tokio_util::task::AbortOnDropHandle;

use crate::connect::{ConnectError, Target, describe};
use crate::job::RunStatus;
use crate::kinds::{Failure, Run, Success};

/// `DISCARD ALL` without dropping cached plans, which would cost a quarter of the rate. Unlike it, this can
/// share a message with the COMMIT, and so reaches the same backend behind a pooler.
pub(crate) const RESET: &str = "RESET SESSION AUTHORIZATION; RESET ALL; CLOSE ALL; DEALLOCATE ALL; UNLISTEN *; \
                                SELECT pg_catalog.pg_advisory_unlock_all(); DISCARD TEMP; DISCARD SEQUENCES";

/// Runs deferred triggers under the job's role and settings, and then takes those off for our own record.
pub(crate) const BEFORE_COMMIT: &str =
    "SET CONSTRAINTS ALL IMMEDIATE; RESET SESSION AUTHORIZATION; RESET ALL";

type NoticeSink = Box<dyn FnMut(DbError) + Send>;

pub(crate) struct Session {
    pub client: Arc<Client>,
    pub target: Target,
    notices: Arc<Mutex<Option<NoticeSink>>>,
    /// Dropping the session closes the socket even while a query is outstanding.
    _driver: AbortOnDropHandle<()>,
}

impl Session {
    pub(crate) async fn open(target: &Target) -> Result<Self, ConnectError> {
        let (client, mut connection) = target.open().await?;
        let notices = Arc::new(Mutex::new(None::<NoticeSink>));
        let sink = Arc::clone(&notices);
        let driver = tokio::spawn(async move {
            let mut messages = stream::poll_fn(|cx| connection.poll_message(cx));
            while let Some(Ok(message)) = messages.next().await {
                if let (AsyncMessage::Notice(notice), Ok(mut sink)) = (message, sink.lock())
                    && let Some(sink) = sink.as_mut()
                {
                    sink(notice);
                }
            }
        });
        Ok(Self {
            client: Arc::new(client),
            target: target.clone(),
            notices,
            _driver: AbortOnDropHandle::new(driver),
        })
    }

    pub(crate) fn send_notices_to(&self, sink: Option<NoticeSink>) {
        *self.notices.lock().expect("no panic under this lock") = sink;
    }

    /// Commits the open transaction together with the run's success, then runs `reset`.
    pub(crate) async fn commit(&self, run: &Run, reset: &str) -> Result<Success, tokio_postgres::Error> {
        let output = run.stored_output().map_or("NULL".into(), |output| escape_literal(&output));
        let sql = format!(
            "SELECT chime.commit_run({}, {}, {output}); COMMIT; {reset}",
            run.id(),
            run.started.token
        );
        let fenced = first_value(&self.client.simple_query(&sql).await?) == Some("t");
        Ok(if fenced { Success::Committed } else { Success::Done })
    }

    /// As `commit`, with the token as a parameter, because a role can read the text of its own queries.
    pub(super) async fn commit_as_tenant(&self, run: &Run) -> Result<Success, tokio_postgres::Error> {
        let (id, output) = (run.id(), run.stored_output());
        let params =
            [(&id as _, Type::INT8), (&run.started.token as _, Type::INT8), (&output as _, Type::TEXT)];
        // Both are sent at once. If the first fails, the COMMIT rolls back.
        let fence = self.client.query_typed_one("SELECT chime.commit_own_run($1, $2, $3)", &params);
        let (fenced, committed) = futures::join!(fence, self.client.batch_execute("COMMIT"));
        let fenced = fenced?.try_get(0)?;
        committed.map(|()| if fenced { Success::Committed } else { Success::Done })
    }

    /// Ends any transaction and runs `reset`.
    pub(crate) async fn roll_back(&self, reset: &str) -> Result<(), tokio_postgres::Error> {
        self.send_notices_to(None);
        self.client.batch_execute(&format!("ROLLBACK; {reset}")).await
    }
}

pub(super) fn first_value(messages: &[SimpleQueryMessage]) -> Option<&str> {
    messages.iter().find_map(|message| match message {
        SimpleQueryMessage::Row(row) => row.get(0),
        _ => None,
    })
}

pub(super) fn notice_line(notice: &DbError) -> String {
    let mut line = format!("{}: {}", notice.severity(), notice.message());
    line.extend(notice.detail().map(|detail| format!("\nDETAIL: {detail}")));
    line
}

/// The server's message, SQLSTATE and detail. A run whose connection died is lost, not failed.
pub(crate) fn failure(error: &tokio_postgres::Error) -> Failure {
    let Some(refusal) = error.as_db_error() else {
        return Failure::with_status(
            RunStatus::Lost,
            format!("the connection was lost: {}", describe(error)),
        );
    };
    let mut text = format!("{} (SQLSTATE {})", refusal.message(), refusal.code().code());
    let context = refusal.where_().and_then(own_context);
    let switch = match *refusal.code() {
        SqlState::ACTIVE_SQL_TRANSACTION | SqlState::INVALID_TRANSACTION_TERMINATION => {
            Some(r#"To run the command statement by statement, set "transaction": false in task_data."#)
        }
        SqlState::NO_ACTIVE_SQL_TRANSACTION => {
            Some(r#"To run the command as one transaction, set "transaction": true in task_data."#)
        }
        _ => None,
    };
    for (label, part) in
        [("DETAIL", refusal.detail()), ("HINT", refusal.hint()), ("CONTEXT", context), ("HINT", switch)]
    {
        text.extend(part.map(|part| format!("\n{label}: {part}")));
    }
    let ended_by_server = matches!(refusal.parsed_severity(), Some(Severity::Fatal | Severity::Panic))
        && ["57", "08"].iter().any(|class| refusal.code().code().starts_with(class));
    Failure::with_status(if ended_by_server { RunStatus::Lost } else { RunStatus::Failed }, text)
}

/// The innermost line of an error's context, unless that is only how a batch ran the job's statement.
fn own_context(stack: &str) -> Option<&str> {
    let innermost = stack.lines().next()?;
    let routine = match innermost.starts_with("SQL statement") {
        true => stack.lines().find(|line| line.starts_with("PL/pgSQL function")).unwrap_or(innermost),
        false => innermost,
    };
    let is_ours =
        ["/* pgchime run ", "chime.run_script", "chime.run_batch"].iter().any(|ours| routine.contains(ours));
    (!is_ours).then_some(innermost)
}
