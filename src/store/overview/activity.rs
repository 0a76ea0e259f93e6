//! Runs by the minute.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Type;

use crate::store::{Answer, Store};

/// The runs that started in one minute.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Minute {
    pub at: DateTime<Utc>,
    runs: i64,
    succeeded: i64,
    /// With those that timed out or were lost.
    failed: i64,
    pub running: i64,
    /// The median and the 99th percentile, in milliseconds.
    lateness: Option<[f64; 2]>,
}

/// Slots that were recorded as missed or skipped.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Unrun {
    missed: i64,
    skipped: i64,
    /// There are more than were counted.
    capped: bool,
}

impl Store {
    /// Jitter is no lateness, so jobs that have it count only when prompt;
    /// while all are prompt, the jobs are not even read.
    pub(crate) async fn minutes(&self, starts: &[DateTime<Utc>]) -> Answer<Vec<Minute>> {
        let select = "
            SELECT * FROM unnest($1) at, LATERAL (
                SELECT count(*) AS runs, count(*) FILTER (WHERE status = 'succeeded') AS succeeded,
                       count(*) FILTER (WHERE status IN ('failed', 'timed_out', 'lost')) AS failed,
                       count(*) FILTER (WHERE status = 'running') AS running,
                       percentile_disc('{0.5,0.99}'::float8[]) WITHIN GROUP (ORDER BY date_part('epoch', started_at - scheduled_for) * 1000)
                           FILTER (WHERE origin = 'schedule' AND attempt = 1 AND (started_at - scheduled_for < '50 ms'
                                   OR job_id NOT IN (SELECT id FROM chime.cron_jobs WHERE jitter > '0'))) AS lateness
                FROM chime.runs WHERE started_at >= at AND started_at < at + interval '1 minute') minute";
        self.records(select, &[(&starts, Type::TIMESTAMPTZ_ARRAY)]).await
    }

    pub(crate) async fn unrun_since(&self, since: DateTime<Utc>) -> Answer<Unrun> {
        let select = "
            SELECT coalesce(sum(slots) FILTER (WHERE kind = 'missed'), 0)::bigint AS missed,
                   coalesce(sum(slots) FILTER (WHERE kind = 'skipped'), 0)::bigint AS skipped,
                   greatest(count(*) FILTER (WHERE kind = 'missed'), count(*) FILTER (WHERE kind = 'skipped')) = 1000 AS capped
            FROM unnest('{missed,skipped}'::text[]) kind,
                 LATERAL (SELECT slots, finished_at FROM chime.runs WHERE status = ANY (ARRAY[kind]) AND status <> 'succeeded'
                          ORDER BY status DESC, id DESC LIMIT 1000) r
            WHERE finished_at >= $1";
        self.record(select, &[(&since, Type::TIMESTAMPTZ)]).await
    }
}
