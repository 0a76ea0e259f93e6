//! The recent runs of a few jobs at a time.

use chrono::{DateTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Type;
use utoipa::ToSchema;

use crate::job::RunStatus;
use crate::store::{Answer, Interval, Params, Store};

/// A job's runs within one cell of the timeline, shown as the worst of them.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Mark {
    #[serde(skip_serializing)]
    pub job_id: i64,
    id: i64,
    status: RunStatus,
    runs: i64,
    /// Unix milliseconds.
    from: i64,
    /// `None` while one of them is running.
    to: Option<i64>,
}

/// A job's latest runs.
#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub(crate) struct Outcomes {
    job_id: i64,
    /// Of 20 runs at most, the oldest first.
    statuses: Vec<RunStatus>,
}

impl Store {
    /// Jobs that are running, then those that started last.
    pub(crate) async fn busy_jobs(&self, since: DateTime<Utc>) -> Answer<Vec<i64>> {
        let select = "
            SELECT job_id FROM (
                (SELECT job_id, 'infinity'::timestamptz AS started_at FROM chime.active_runs WHERE status = 'running' LIMIT 100) UNION ALL
                (SELECT job_id, started_at FROM chime.runs WHERE started_at >= $1 ORDER BY started_at DESC LIMIT 2000)) r
            GROUP BY job_id ORDER BY max(started_at) DESC LIMIT 20";
        let rows = self.query(select, &[(&since, Type::TIMESTAMPTZ)]).await?;
        rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
    }

    /// The latest runs by name add those whose slot lies before `since`: long runs, retries and backfills.
    pub(crate) async fn marks(
        &self,
        job_ids: &[i64],
        since: DateTime<Utc>,
        cell: TimeDelta,
    ) -> Answer<Vec<Mark>> {
        let select = "
            SELECT j.id AS job_id, count(*) AS runs,
                   (array_agg(r.id ORDER BY rank, r.id DESC))[1] AS id, (array_agg(status ORDER BY rank, r.id DESC))[1] AS status,
                   (date_part('epoch', min(began)) * 1000)::bigint AS from,
                   CASE WHEN bool_and(status <> 'running') THEN (date_part('epoch', max(ended)) * 1000)::bigint END AS to
            FROM chime.cron_jobs j,
                 LATERAL ((SELECT id, status, scheduled_for, scheduled_through, started_at, finished_at FROM chime.runs
                           WHERE job_id = j.id AND scheduled_for >= $2 ORDER BY scheduled_for DESC LIMIT 1500) UNION
                          (SELECT id, status, scheduled_for, scheduled_through, started_at, finished_at FROM chime.runs
                           WHERE job_name = ANY (ARRAY[j.name]) ORDER BY job_name DESC, id DESC LIMIT 20)) r,
                 LATERAL (SELECT greatest(coalesce(started_at, scheduled_for), $2) AS began,
                                 CASE WHEN started_at IS NULL THEN coalesce(scheduled_through, scheduled_for) ELSE finished_at END AS ended,
                                 array_position('{failed,timed_out,lost,running,missed,skipped,cancelled}', status) AS rank) m
            WHERE j.id = ANY ($1) AND status <> 'pending' AND (ended IS NULL OR ended >= $2)
            GROUP BY j.id, date_bin($3, began, 'epoch'), started_at IS NULL ORDER BY min(began)";
        let params: &Params<'_> =
            &[(&job_ids, Type::INT8_ARRAY), (&since, Type::TIMESTAMPTZ), (&Interval(cell), Type::INTERVAL)];
        self.records(select, params).await
    }

    pub(crate) async fn outcomes(&self, job_ids: &[i64]) -> Answer<Vec<Outcomes>> {
        let select = "
            SELECT job AS job_id, ARRAY(
                SELECT status FROM (SELECT id, status, scheduled_for FROM chime.runs WHERE job_id = job
                                    ORDER BY scheduled_for DESC LIMIT 20) r ORDER BY scheduled_for, id) AS statuses
            FROM unnest($1) job";
        self.records(select, &[(&job_ids, Type::INT8_ARRAY)]).await
    }
}
