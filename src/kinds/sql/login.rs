//! Which server, database and role a run's SQL uses, when that is not simply the node's own.

use std::time::Duration;

use tokio_postgres::types::Type;

use super::Session;
use super::session::{failure, first_value};
use crate::connect::Target;
use crate::job::RunStatus;
use crate::kinds::{Failure, Run};

const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const ENDING_DEADLINE: Duration = Duration::from_secs(60);

/// Works in any database. A job that runs statement by statement can let go of its tag, hence the pid.
const END_BACKEND: &str = "
    SELECT pg_catalog.pg_terminate_backend(a.pid, 1000) FROM pg_catalog.pg_stat_activity a
    WHERE a.usename = SESSION_USER AND a.datname = pg_catalog.current_database() AND a.pid <> pg_catalog.pg_backend_pid()
      AND (a.pid = $1 OR a.pid IN (SELECT l.pid FROM pg_catalog.pg_locks l WHERE l.locktype = 'advisory'
                                   AND l.objsubid = 2 AND l.classid = $2::pg_catalog.oid AND l.objid = $3::pg_catalog.oid))";

#[derive(Clone)]
pub(crate) struct Login {
    target: Target,
    /// The node's own login can see this server's backends.
    pub(super) on_our_server: bool,
    /// The run's success can commit with its work.
    pub(super) in_our_database: bool,
}

impl Login {
    /// `None` when the run uses the node's own login and database. `database` and `connection` are the options.
    pub(crate) async fn choose(
        node: &Target,
        run: &Run,
        database: Option<&str>,
        connection: Option<&str>,
    ) -> Result<Option<Self>, Failure> {
        let database = database.map(str::trim).filter(|name| !name.is_empty());
        let on_our_server = connection.is_none();
        let in_our_database = on_our_server && database.is_none_or(|name| name == node.database());
        let target = match (&run.started.tenant, connection) {
            (Some(_), Some(_)) => {
                return Err(Failure::new("task_data key \"connection\" is for admins' jobs"));
            }
            // A real login, because a job can undo SET ROLE.
            (Some(tenant), None) => node.as_role(tenant),
            (None, Some(secret)) => {
                // Isolated, so that the node's own password never goes to another server.
                let target =
                    Target::parse_isolated(run.expand(secret).await?.trim()).map_err(Failure::new)?;
                target.password().inspect(|password| run.hide(password));
                target
            }
            (None, None) if in_our_database => return Ok(None),
            (None, None) => node.clone(),
        };
        let target =
            target.with_database(database.unwrap_or(target.database())).with_application_name("pgchime job");
        Ok(Some(Self { target, on_our_server, in_our_database }))
    }

    /// A fresh session. While the server has no connection to spare, this waits, and calls `make_room`.
    pub(crate) async fn open(&self, run: &Run, make_room: impl Fn()) -> Result<Session, Failure> {
        let opening = async {
            let session = self.connect(make_room).await?;
            self.prepare(&session, run).await.map(|()| session)
        };
        run.stop.token.run_until_cancelled(opening).await.unwrap_or_else(|| Err(Failure::new("stopped")))
    }

    async fn connect(&self, make_room: impl Fn()) -> Result<Session, Failure> {
        let mut pause = Duration::from_millis(10);
        loop {
            match Session::open(&self.target).await {
                Ok(session) => return Ok(session),
                Err(error) if error.is_busy() => make_room(),
                // Our own server's outage is not the job's fault, and spends none of its attempts.
                Err(error) if error.is_transient() && self.on_our_server => {
                    return Err(Failure::with_status(RunStatus::Lost, error));
                }
                Err(error) => return Err(Failure::new(error)),
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    async fn prepare(&self, session: &Session, run: &Run) -> Result<(), Failure> {
        // Whoever takes over from a dead node cannot end this backend, so it is to notice by itself. Servers
        // that lack the setting go without.
        let notice_death = session.client.batch_execute("SET client_connection_check_interval = '1s'");
        let (_, user) = futures::join!(notice_death, session.client.simple_query("SELECT SESSION_USER"));
        match (&run.started.tenant, first_value(&user.map_err(|error| failure(&error))?)) {
            (Some(tenant), Some(user)) if tenant != user => Err(Failure::new(format!(
                "the login as \"{tenant}\" became a session of \"{user}\". A pooler must not force its own user on it."
            ))),
            _ => Ok(()),
        }
    }

    /// Ends a stopped run's backend from a second connection, since a role may end its own. That is a task,
    /// because on a busy server the login can take longer than a stopped run is given.
    pub(crate) async fn end_backend(&self, run: &Run, tag_class: i32, pid: Option<i32>) {
        let (login, run_id, output) = (self.clone(), run.id(), run.output.clone());
        let ending = async move {
            let tag = (run_id & i64::from(i32::MAX)) as i32;
            let params = [(&pid as _, Type::INT4), (&tag_class as _, Type::INT4), (&tag as _, Type::INT4)];
            let session = login.connect(|| ()).await?;
            session.client.query_typed(END_BACKEND, &params).await.map_err(|error| failure(&error))
        };
        let task = tokio::spawn(async move {
            let ended = tokio::time::timeout(ENDING_DEADLINE, ending).await;
            if let Err(Failure { error, .. }) = ended.unwrap_or_else(|elapsed| Err(Failure::new(elapsed))) {
                tracing::warn!("cannot end the backend of run {run_id}: {}", output.redact(&error));
            }
        });
        let _ = task.await;
    }
}
