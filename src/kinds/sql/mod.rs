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
mod pool;
mod session;

pub(crate) use batch::{Batch, Fate};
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
}

impl Kind for SqlKind {
    fn run<'a>(&'a self, run: &'a Run) -> BoxFuture<'a, Result<Success, Failure>> {
        Box::pin(async move {
            let mut place = run.take_session().expect("SQL runs start with a session");
            let options: Options = run.options()?;
            if run.started.tenant.is_some() {
                return Err(Failure::new("the job's owner is no admin"));
            }
            if let Some(database) =
                options.database.as_deref().filter(|&name| name != self.store.target().database())
            {
                place.vacate();
                let target = self.store.target().with_database(database).with_application_name("pgchime job");
                let session = Session::open(&target).await.map_err(Failure::new)?;
                return self.run_on(&session, run, &options, false).await.0;
            }
            let (result, clean) = self.run_on(place.begin(), run, &options, true).await;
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
    /// Also returns whether the session is fit for another job. `fenced` says that it reaches our schema.
    async fn run_on(
        &self,
        session: &Session,
        run: &Run,
        options: &Options,
        fenced: bool,
    ) -> (Result<Success, Failure>, bool) {
        let command = command::Command::new(session, run, options, self.tag_class, fenced);
        let finished = self.supervise(session, run, || command.backend(), command.run()).await;
        finished.unwrap_or_else(|failure| (Err(failure), false))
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
