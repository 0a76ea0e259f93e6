//! Reading, queueing, cancelling and retrying runs, for the front ends.

use chrono::{DateTime, Utc};
use serde::Serialize;
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::definition::read_time;
use super::job_list::{UNTIL_ENOUGH, page_size};
use super::jobs::JobRef;
use super::json::Json;
use super::request_error::{Answer, ErrorKind, RequestError};
use super::values::Cells;
use super::{Params, Store};
use crate::job::RunStatus;

/// A row of `chime.runs`: one attempt at a slot.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "web", derive(utoipa::ToSchema))]
pub(crate) struct Run {
    pub id: i64,
    pub job_id: i64,
    pub job_name: String,
    pub job_version: Option<i64>,
    pub scheduled_for: DateTime<Utc>,
    pub shard: i32,
    pub attempt: i32,
    /// `schedule`, `manual`, `backfill` or `repair`.
    pub origin: String,
    pub status: RunStatus,
    /// How many slots a missed or skipped row stands for.
    pub slots: i64,
    pub scheduled_through: Option<DateTime<Utc>>,
    pub node: Option<String>,
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
    pub output: Option<String>,
    pub error: Option<String>,
    pub args: Option<Json>,
}

/// What `Run::read` reads from `r`. Unless `whole`, texts are cut and `args` is left out.
pub(super) fn run_columns(whole: bool) -> String {
    let texts = if whole {
        "r.output, r.error, r.args"
    } else {
        "left(r.output, 1000), left(r.error, 1000), NULL::jsonb"
    };
    format!(
        "r.id, r.job_id, r.job_name, r.job_version, r.scheduled_for, r.shard, r.attempt, r.origin, r.status, r.slots,
         r.scheduled_through, r.node, r.started_at, r.finished_at, {texts}"
    )
}

impl Run {
    pub(super) fn read(row: &Row) -> Answer<Self> {
        let unknown =
            || RequestError::new(ErrorKind::Internal, "a run has a status that this pgchime does not know");
        let mut cells = Cells::of(row);
        Ok(Self {
            id: cells.take()?,
            job_id: cells.take()?,
            job_name: cells.take()?,
            job_version: cells.take()?,
            scheduled_for: cells.time()?.unwrap_or_default(),
            shard: cells.take()?,
            attempt: cells.take()?,
            origin: cells.take()?,
            status: RunStatus::named(cells.take()?).ok_or_else(unknown)?,
            slots: cells.take()?,
            scheduled_through: cells.time()?,
            node: cells.take()?,
            started_at: cells.time()?,
            finished_at: cells.time()?,
            output: cells.take()?,
            error: cells.take()?,
            args: cells.take()?,
        })
    }
}

/// Which runs to list.
#[derive(Clone, Debug, Default)]
pub(crate) struct RunFilter<'a> {
    /// A name also finds the runs of a job that had it and is gone.
    pub job: Option<JobRef<'a>>,
    /// Any of these. Empty means all.
    pub statuses: Vec<RunStatus>,
    pub before: Option<i64>,
    /// Lists the runs that follow this id, oldest first. Otherwise the newest come first.
    pub after: Option<i64>,
    /// 50 unless given, and 1000 at most.
    pub limit: Option<u32>,
    /// Otherwise `output` and `error` are cut to 1000 characters, and `args` is left out.
    pub whole: bool,
}

/// How far a queued run has got, with its retries and the shards that were queued with it.
pub(crate) enum Progress {
    Unfinished,
    Ended,
    /// In the history, with all its output.
    Settled,
}

/// The runs `r` that came of queueing run `$1`. Only `run_now` queues several shards, and its id is their series.
const CAME_OF_IT: &str = "FROM chime.runs q JOIN chime.runs r USING (job_id, scheduled_for, series)
                          WHERE q.id = $1 AND r.id + 0 >= $1 AND (q.series = q.id OR r.shard = q.shard)";

/// The runs of one job: those with its id, and those with the name that it was asked for by.
#[derive(Default)]
pub(super) struct History {
    pub id: Option<i64>,
    pub name: Option<String>,
}

/// The names that the runs of job `$5` may be recorded under.
const NAMES: &str = "SELECT $6 UNION SELECT name FROM chime.cron_jobs WHERE id = $5
                     UNION SELECT job_name FROM chime.job_changes WHERE job_id = $5
                     UNION (SELECT job_name FROM chime.runs WHERE job_id = $5 ORDER BY scheduled_for LIMIT 1)";

impl Store {
    pub(crate) async fn runs(&self, filter: &RunFilter<'_>) -> Answer<Vec<Run>> {
        let order = if filter.after.is_some() { "ASC" } else { "DESC" };
        // Walks an index on (column, id) for each key, and stops at a full page. With `column = key` the planner may
        // walk the primary key instead, which for a rare key reads the whole history.
        let walk = |column: &str, keys: &str, indexed: &str, wanted: &str| {
            format!(
                "SELECT r.* FROM ({keys}) keys (key), LATERAL (
                     SELECT * FROM (SELECT * FROM chime.runs WHERE {column} = ANY (ARRAY[key]) AND id > $1 AND id < $2 AND {indexed}
                                    ORDER BY {column} {order}, id {order} LIMIT {UNTIL_ENOUGH}) walked
                     WHERE {wanted} LIMIT $3) r"
            )
        };
        let wanted = "($4 = '{}' OR status = ANY ($4))";
        let source = if filter.job.is_some() {
            walk("job_name", NAMES, "true", &format!("(job_id = $5 OR key = $6) AND {wanted}"))
        } else if !filter.statuses.is_empty() && !filter.statuses.contains(&RunStatus::Succeeded) {
            walk("status", "SELECT DISTINCT unnest($4)", "status <> 'succeeded'", "true")
        } else {
            format!("SELECT * FROM chime.runs WHERE id > $1 AND id < $2 AND {wanted}")
        };
        let select =
            format!("SELECT {} FROM ({source}) r ORDER BY r.id {order} LIMIT $3", run_columns(filter.whole));

        let history = self.history_of(filter.job).await?;
        let statuses: Vec<_> = filter.statuses.iter().map(|status| status.as_str()).collect();
        let params: &Params<'_> = &[
            (&filter.after.unwrap_or(0), Type::INT8),
            (&filter.before.unwrap_or(i64::MAX), Type::INT8),
            (&page_size(filter.limit)?, Type::INT8),
            (&statuses, Type::TEXT_ARRAY),
            (&history.id, Type::INT8),
            (&history.name, Type::TEXT),
        ];
        self.query(&select, params).await?.iter().map(Run::read).collect()
    }

    pub(super) async fn history_of(&self, job: Option<JobRef<'_>>) -> Answer<History> {
        let name = match job {
            None => return Ok(History::default()),
            Some(JobRef::Id(id)) => return Ok(History { id: Some(id), name: None }),
            Some(JobRef::Name(name)) => name.trim(),
        };
        let select = "SELECT coalesce((SELECT id FROM chime.cron_jobs WHERE name = $1),
                                      (SELECT job_id FROM chime.runs WHERE job_name = ANY (ARRAY[$1]) ORDER BY job_name, id LIMIT 1))";
        match self.query_one(select, &[(&name, Type::TEXT)]).await?.try_get(0)? {
            None => Err(self.no_such_job(name.into()).await),
            id => Ok(History { id, name: Some(name.into()) }),
        }
    }

    pub(crate) async fn run(&self, id: i64) -> Answer<Run> {
        let select = format!("SELECT {} FROM chime.run($1) r", run_columns(true));
        Run::read(&self.query_one(&select, &[(&id, Type::INT8)]).await?)
    }

    /// Queues a run outside the schedule, and returns its shard 0. `scheduled_for` needs an offset, unless
    /// the job has a `timezone`.
    pub(crate) async fn run_now<'a>(
        &self,
        job: impl Into<JobRef<'a>>,
        scheduled_for: Option<&str>,
        args: Option<&Json>,
    ) -> Answer<Run> {
        let job = self.job(job).await?.definition;
        let slot = scheduled_for
            .map(|text| read_time("scheduled_for", text, job.timezone.as_deref()))
            .transpose()?;
        let params: &Params<'_> =
            &[(&job.name, Type::TEXT), (&slot, Type::TIMESTAMPTZ), (&args.map(Json::as_str), Type::TEXT)];
        let queued = self.query_one("SELECT chime.run_now($1, $2, $3::jsonb)", params).await?;
        self.run(queued.try_get(0)?).await
    }

    pub(crate) async fn progress_of(&self, queued: &Run) -> Answer<Progress> {
        let select = format!(
            "SELECT bool_or(r.finished_at IS NULL), bool_or(r.tableoid <> 'chime.runs'::regclass) {CAME_OF_IT}"
        );
        let row = self.query_one(&select, &[(&queued.id, Type::INT8)]).await?;
        Ok(match (row.try_get(0)?, row.try_get(1)?) {
            (Some(true), _) => Progress::Unfinished,
            (_, Some(true)) => Progress::Ended,
            _ => Progress::Settled,
        })
    }

    /// The latest attempt so far, for each shard that was queued.
    pub(crate) async fn last_attempts(&self, queued: &Run) -> Answer<Vec<Run>> {
        let select = format!(
            "SELECT DISTINCT ON (r.shard) {} {CAME_OF_IT} ORDER BY r.shard, r.id DESC",
            run_columns(true)
        );
        self.query(&select, &[(&queued.id, Type::INT8)]).await?.iter().map(Run::read).collect()
    }

    /// False if the run had ended already. A running run ends a moment later, when its node has stopped it.
    pub(crate) async fn cancel_run(&self, id: i64) -> Answer<bool> {
        Ok(self.query_one("SELECT chime.cancel($1)", &[(&id, Type::INT8)]).await?.try_get(0)?)
    }

    /// Queues the next attempt at a run's slot, and returns it.
    pub(crate) async fn retry_run(&self, id: i64) -> Answer<Run> {
        let queued = self.query_one("SELECT chime.retry($1)", &[(&id, Type::INT8)]).await?;
        self.run(queued.try_get(0)?).await
    }
}
