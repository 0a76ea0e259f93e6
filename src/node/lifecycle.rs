//! From one term to the next: getting a lease, and giving it up.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::builder::Config;
use super::heartbeat::Heartbeat;
use super::term::Term;
use super::{Core, finisher, sweeper};
use crate::connect::Target;
use crate::store::{Error, Registration, Result, migrate};

const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// How long stopped runs get to clean up, and how long a stopping node waits for the database.
const WIND_DOWN: Duration = Duration::from_secs(5);

enum Server {
    Primary,
    Standby,
}

/// The first contact, whose failure is the caller's to see. A server that is merely full is waited for.
pub(super) async fn prepare_first(target: &Target, config: &Config) -> Result<()> {
    let mut said = false;
    loop {
        match prepare(target, config).await {
            Err(error) if error.is_busy() && !std::mem::replace(&mut said, true) => {
                tracing::warn!("waiting: {error}")
            }
            Err(error) if error.is_busy() => {}
            other => return other.map(drop),
        }
        sleep(RETRY_PAUSE).await;
    }
}

async fn prepare(target: &Target, config: &Config) -> Result<Server> {
    let client = target.connect().await?;
    let ask = async |sql| -> Result<bool> {
        let answer = timeout(WIND_DOWN * 2, client.query_typed_one(sql, &[])).await;
        Ok(answer.map_err(|_| Error::Timeout(WIND_DOWN * 2))??.try_get(0)?)
    };
    if ask("SELECT pg_catalog.current_setting('transaction_read_only') = 'on'").await? {
        return Ok(Server::Standby);
    }
    if !ask("SELECT coalesce((SELECT pg_catalog.pg_has_role(nspowner, 'USAGE') FROM pg_catalog.pg_namespace WHERE nspname = 'chime'), true)").await? {
        let role = target.user();
        return Err(Error::Schema(format!("role \"{role}\" does not own the chime schema. A node must log in as its owner.")));
    }
    if config.migrate && migrate::apply(&client).await? < migrate::LATEST {
        tracing::info!("the chime schema is now at version {}", migrate::LATEST);
    }
    migrate::require_latest(&client).await?;
    Ok(Server::Primary)
}

/// Serves one term after another, until the node is asked to stop or meets a schema that is too new, whose
/// version it returns.
pub(super) async fn live(core: Arc<Core>, target: Target) -> Option<i32> {
    let mut too_new = None;
    while !core.drain.is_cancelled() && too_new.is_none() {
        let obstacle = match serve(&core, &target).await {
            Ok(None) => continue,
            Ok(Some(obstacle)) => obstacle,
            Err(Error::SchemaTooNew(version)) => {
                too_new = Some(version);
                continue;
            }
            Err(error) => error.to_string(),
        };
        if core.health.set_not_ready(Some(&obstacle)) {
            tracing::warn!(node = core.config.name, "not firing jobs: {obstacle}");
        }
        core.drain.run_until_cancelled(sleep(RETRY_PAUSE)).await;
    }
    core.health.set_not_ready(Some("stopped"));
    core.events.close();
    tracing::info!(node = core.config.name, "node stopped");
    too_new
}

/// Returns at the end of a term, or with what keeps one from beginning.
async fn serve(core: &Arc<Core>, target: &Target) -> Result<Option<String>> {
    let config = &core.config;
    let enlist = async {
        if let Server::Standby = prepare(target, config).await? {
            return Ok(Err(format!("{target} is a read-only standby; waiting for its promotion")));
        }
        let (term, tasks) = Term::new(Arc::clone(core), target).await?;
        let mut heartbeat = Heartbeat::new(Arc::clone(&term), target);
        let environment = config.environment.as_deref();
        let registration = Registration {
            abilities: &term.me,
            name: &config.name,
            environment,
            manual_only: config.manual_only,
            lease: config.lease,
        };
        if let Some(owner) = heartbeat.store.register(&registration).await? {
            let adopt = environment.map_or("NULL".into(), postgres_protocol::escape::escape_literal);
            return Ok(Err(format!(
                "this database belongs to environment \"{owner}\", and this node has {}. If it is a copy that should \
                 run its jobs here, adopt it: SELECT chime.adopt({adopt})",
                environment.map_or("no --environment".into(), |name| format!("--environment {name}"))
            )));
        }
        heartbeat.beat().await?;
        Ok::<_, Error>(Ok((term, tasks, heartbeat)))
    };
    let Some(enlisted) = core.drain.run_until_cancelled(enlist).await else { return Ok(None) };
    let (term, tasks, mut heartbeat) = match enlisted? {
        Ok(enlisted) => enlisted,
        Err(obstacle) => return Ok(Some(obstacle)),
    };
    let _ends_tasks = term.over.clone().drop_guard();
    core.health.set_not_ready(Some("reading the jobs"));
    let draining = heartbeat.draining.clone();
    term.begin(tasks, draining.clone());

    let drain = async {
        draining.cancelled().await;
        core.health.set_not_ready(Some("stopping"));
        term.wake.heartbeat.notify_one();
        term.runs.close();
        if term.running.len() > 0 {
            tracing::info!(
                node = config.name,
                "letting {} runs finish, for up to {:?}",
                term.running.len(),
                config.shutdown_grace
            );
        }
        core.abort.run_until_cancelled(timeout(config.shutdown_grace, term.runs.wait())).await;
        wind_down(&term, "the node was stopped before the run had finished").await;
    };
    // The lease is renewed throughout the drain, so that a long run is not started a second time.
    let lost = tokio::select! {
        () = drain => false,
        () = heartbeat.run() => true,
    };
    if lost {
        tracing::warn!(
            node = config.name,
            "the lease was lost; stopping this node's runs and starting afresh"
        );
        core.health.set_not_ready(Some("the lease was lost"));
        draining.cancel();
        term.runs.close();
        wind_down(&term, "the node lost its lease during the run").await;
    }
    leave(&term).await;
    Ok(None)
}

async fn wind_down(term: &Term, reason: &str) {
    term.running.stop_all(reason);
    let _ = timeout(WIND_DOWN, term.runs.wait()).await;
    let _ = timeout(WIND_DOWN, finisher::flush(term)).await;
}

/// Endings that an outage held up are recorded first, so that work which was done is not done again.
async fn leave(term: &Term) {
    let leave = async {
        finisher::flush(term).await;
        while term.store.leave(term.me.id, &sweeper::unanswered(term)).await.is_err() {
            sleep(RETRY_PAUSE).await;
        }
    };
    let give_up = async {
        term.core.drain.cancelled().await;
        sleep(WIND_DOWN).await;
        tracing::warn!("the database does not answer; this node's lease is left to expire");
    };
    // A schema that was dropped or restored can fail these for good.
    let moved_on = async {
        sleep(WIND_DOWN).await;
        while !matches!(prepare(term.store.target(), &term.core.config).await, Ok(Server::Primary)) {
            sleep(RETRY_PAUSE).await;
        }
        sleep(RETRY_PAUSE * 2).await;
    };
    tokio::select! { () = leave => {}, () = give_up => {}, () = moved_on => {} }
}
