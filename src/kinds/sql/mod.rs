//! The `sql` kind.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use serde::Deserialize;

use super::{Failure, Kind, Run, Success};
use crate::job::RunStatus;
use crate::store::Store;

mod batch;
mod command;
mod login;
mod pool;
mod session;

pub(crate) use batch::{Batch, Fate};
pub(crate) use login::Login;
pub(crate) use pool::{Checkout, SessionPool};
pub(crate) use session::{BEFORE_COMMIT, Session, failure};

pub(crate) struct SqlKind {
    pub store: Store,
    pub sessions: Arc<SessionPool>,
    pub node_id: i64,
    /// See `chime.tag_class`.
    pub tag_class: i32,
    /// How often to ask whether a long run's backend is still there.
    pub patience: Duration,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    transaction: Option<bool>,
    settings: BTreeMap<String, serde_json::Value>,
    database: Option<String>,
    connection: Option<String>,
}

impl Kind for SqlKind {
    fn run<'a>(&'a self, run: &'a Run) -> BoxFuture<'a, Result<Success, Failure>> {
        Box::pin(async move {
            let mut place = run.take_session().expect("SQL runs start with a session");
            let options: Options = run.options()?;
            let (database, connection) = (options.database.as_deref(), options.connection.as_deref());
            if let Some(login) = Login::choose(self.store.target(), run, database, connection).await? {
                place.vacate();
                return self.run_apart(&login, run, &options).await;
            }
            let session = place.begin();
            let command = command::Command::new(session, run, &options, self.tag_class, true);
            let finished = self.supervise(session, run, || command.backend(), command.run()).await;
            let (result, clean) = finished.unwrap_or_else(|failure| (Err(failure), false));
            if clean {
                place.mark_clean();
            }
            result
        })
    }

    fn stop_grace(&self) -> Duration {
        Duration::from_secs(3)
    }
}

impl SqlKind {
    /// Runs on a session of its own, which no other job gets afterwards.
    async fn run_apart(&self, login: &Login, run: &Run, options: &Options) -> Result<Success, Failure> {
        let session = login.open(run, || self.sessions.close_idle()).await?;
        let command = command::Command::new(&session, run, options, self.tag_class, login.in_our_database);
        let finished = if login.on_our_server {
            self.supervise(&session, run, || command.backend(), command.run()).await
        } else {
            // Our server knows nothing of that backend, so noticing silence is left to TCP keepalives.
            run.stop.token.run_until_cancelled(command.run()).await.ok_or_else(|| Failure::new("stopped"))
        };
        if finished.is_err() {
            let (backend, cancel) = (command.backend(), session.client.cancel_token());
            // Closed first: a role or server at its limit has no room for the second connection until then.
            let target = session.target.clone();
            drop(command);
            drop(session);
            let ending = futures::future::join(
                target.cancel(&cancel),
                login.end_backend(run, self.tag_class, backend),
            );
            let _ = tokio::time::timeout(self.stop_grace(), ending).await;
        }
        finished?.0
    }

    /// Awaits `work`, unless the run is stopped, and its backend with it, or its connection dies in silence.
    async fn supervise<T>(
        &self,
        session: &Session,
        run: &Run,
        backend: impl Fn() -> Option<i32>,
        work: impl Future<Output = T>,
    ) -> Result<T, Failure> {
        let silence = async {
            loop {
                tokio::time::sleep(self.patience).await;
                if let Ok(false) = self.store.is_executing(run.id(), backend(), self.patience).await {
                    self.sessions.close_idle();
                    return Failure::with_status(RunStatus::Lost, "the connection went silent");
                }
            }
        };
        tokio::select! {
            biased;
            () = run.stopped() => {}
            finished = work => return Ok(finished),
            failure = silence => return Err(failure),
        }
        // Dropping the connection would not stop the query, and a job can catch a cancel.
        let _ = session.target.cancel(&session.client.cancel_token()).await;
        let _ = self.store.end_run_backend(run.id()).await;
        Err(Failure::new("stopped"))
    }
}
