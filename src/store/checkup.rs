//! What `doctor` asks the database.

use chrono::{NaiveDateTime, TimeDelta};
use tokio_postgres::types::Type;

use super::Store;
use super::request_error::Answer;
use super::values::Cells;
use crate::job::Time;

pub(crate) struct Installation {
    pub now: Time,
    pub is_standby: bool,
    pub paused_by: Option<String>,
    pub environment: Option<String>,
    /// The share of the server's notification queue that is in use.
    pub queue_usage: f64,
    /// The versions of zone data that live nodes have.
    pub zone_data: Vec<String>,
}

/// A trigger of `chime.cron_jobs` that does not fire as installed.
pub(crate) struct BrokenTrigger {
    pub name: String,
    pub exists: bool,
    pub always: bool,
}

pub(crate) struct SlowJob {
    pub name: String,
    /// The median of its latest runs.
    pub duration: TimeDelta,
    pub period: TimeDelta,
}

pub(crate) struct HistorySize {
    pub runs: i64,
    pub size: String,
    pub pruning: bool,
    /// How long the job that has waited longest for pruning has waited.
    pub backlog: Option<TimeDelta>,
}

impl Store {
    pub(crate) async fn installation(&self) -> Answer<Installation> {
        let select = "SELECT clock_timestamp(), pg_is_in_recovery(), CASE WHEN s.resumed_at IS NULL THEN s.paused_by END, s.environment,
                             pg_notification_queue_usage(), ARRAY(SELECT DISTINCT zone_data FROM chime.nodes ORDER BY 1)
                      FROM (SELECT) one LEFT JOIN chime.settings s ON true";
        let row = self.query_one(select, &[]).await?;
        let mut cells = Cells::of(&row);
        Ok(Installation {
            now: cells.take()?,
            is_standby: cells.take()?,
            paused_by: cells.take()?,
            environment: cells.take()?,
            queue_usage: cells.take()?,
            zone_data: cells.take()?,
        })
    }

    pub(crate) async fn broken_triggers(&self) -> Answer<Vec<BrokenTrigger>> {
        let select = "
            SELECT name, t.oid IS NOT NULL, always
            FROM (SELECT unnest('{prepare_job, check_inserts, check_updates, publish_inserts, publish_updates, publish_deletes,
                                  publish_truncate}'::text[])
                  UNION SELECT tgname FROM pg_trigger JOIN pg_proc f ON f.oid = tgfoid
                        WHERE tgrelid = 'chime.cron_jobs'::regclass AND f.pronamespace = 'chime'::regnamespace) ours (name)
            CROSS JOIN starts_with(name, 'publish_') always
            LEFT JOIN pg_trigger t ON t.tgrelid = 'chime.cron_jobs'::regclass AND t.tgname = name
            WHERE (t.tgenabled = 'A' OR t.tgenabled = 'O' AND NOT always) IS NOT TRUE ORDER BY name";
        let rows = self.query(select, &[]).await?;
        let read = |row: &tokio_postgres::Row| {
            Ok(BrokenTrigger { name: row.try_get(0)?, exists: row.try_get(1)?, always: row.try_get(2)? })
        };
        rows.iter().map(read).collect()
    }

    /// The names of the live nodes that have not applied this global version.
    pub(crate) async fn nodes_behind(&self, version: i64) -> Answer<Vec<String>> {
        let select = "SELECT ARRAY(SELECT name FROM chime.nodes WHERE (applied_version >= $1) IS NOT TRUE ORDER BY name)";
        Ok(self.query_one(select, &[(&version, Type::INT8)]).await?.try_get(0)?)
    }

    /// Each zone that jobs use, with instants over the coming year and the server's local times for them.
    pub(crate) async fn server_local_times(&self) -> Answer<Vec<(String, Time, NaiveDateTime)>> {
        // A zone that got in with triggers off would fail the conversion, and shows as an invalid job.
        let select = "SELECT z.timezone, at, at AT TIME ZONE z.timezone
                      FROM (SELECT DISTINCT j.timezone FROM chime.cron_jobs j JOIN chime.progress p ON p.job_id = j.id
                            WHERE j.timezone LIKE '%/%' AND j.deleted_at IS NULL AND p.problem IS NULL AND p.seen_version = j.version) z,
                           generate_series(now(), now() + interval '1 year', interval '1 month') at";
        let rows = self.query(select, &[]).await?;
        rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?, row.try_get(2)?))).collect()
    }

    /// The names of some jobs that are invalid, and of some whose slot is over a minute late.
    pub(crate) async fn stuck_jobs(&self) -> Answer<(Vec<String>, Vec<String>)> {
        let select = "
            SELECT coalesce(array_agg(name) FILTER (WHERE invalid), '{}'), coalesce(array_agg(name) FILTER (WHERE NOT invalid), '{}')
            FROM (SELECT j.name, p.problem IS NOT NULL AS invalid
                  FROM chime.progress p, LATERAL (SELECT * FROM chime.cron_jobs WHERE id = p.job_id OFFSET 0) j
                  WHERE (p.problem IS NOT NULL OR p.next_run_at < (SELECT now() - interval '1 minute')) AND j.deleted_at IS NULL
                    AND (p.problem IS NOT NULL OR greatest(p.next_run_at + j.jitter, j.slots_since) < now() - interval '1 minute')
                  LIMIT 1000) stuck";
        let row = self.query_one(select, &[]).await?;
        Ok((row.try_get(0)?, row.try_get(1)?))
    }

    /// The names of some jobs that have a waiting run which none of the live nodes can take.
    pub(crate) async fn jobs_without_a_node(&self) -> Answer<Vec<String>> {
        let select = "
            SELECT ARRAY(
                SELECT j.name FROM chime.cron_jobs j
                WHERE j.id IN (SELECT job_id FROM chime.active_runs WHERE status = 'pending') AND EXISTS (SELECT FROM chime.nodes)
                  AND NOT EXISTS (SELECT FROM chime.nodes n WHERE chime.can_run(n.kinds, n.handlers, n.labels, j.kind, j.command, j.run_on))
                LIMIT 1000)";
        Ok(self.query_one(select, &[]).await?.try_get(0)?)
    }

    /// Jobs whose runs take at least `share` of the time that their instances have for each slot.
    pub(crate) async fn slow_jobs(&self, share: f64) -> Answer<Vec<SlowJob>> {
        // The summary picks the suspects, so that only their runs are read.
        let select = "
            SELECT j.name, r.duration, p.period
            FROM (SELECT job_id, next_run_at - last_slot AS period FROM chime.progress
                  WHERE last_finished_at - last_run_at >= (next_run_at - last_slot) * ($1 / 2) LIMIT 200) p,
                 LATERAL (SELECT name, max_instances FROM chime.cron_jobs WHERE id = p.job_id OFFSET 0) j,
                 LATERAL (SELECT percentile_disc(0.5) WITHIN GROUP (ORDER BY duration) AS duration
                          FROM (SELECT finished_at - started_at AS duration FROM chime.runs
                                WHERE job_id = p.job_id ORDER BY scheduled_for DESC LIMIT 30) latest) r
            WHERE r.duration >= p.period * j.max_instances * $1 ORDER BY j.name";
        let read = |row| {
            let mut cells = Cells::of(row);
            let (name, duration) = (cells.take()?, cells.interval()?.unwrap_or_default());
            Ok(SlowJob { name, duration, period: cells.interval()?.unwrap_or_default() })
        };
        let rows = self.query(select, &[(&share, Type::FLOAT8)]).await?;
        rows.iter().map(read).collect()
    }

    pub(crate) async fn history_size(&self) -> Answer<HistorySize> {
        let select = "SELECT greatest(reltuples::bigint, (SELECT count(*) FROM (SELECT FROM chime.runs LIMIT 10000) few)),
                             pg_size_pretty(pg_total_relation_size(oid) + pg_total_relation_size('chime.job_log')),
                             coalesce((SELECT enabled FROM chime.retention), true), now() - (SELECT min(due_at) FROM chime.prune_queue)
                      FROM pg_class WHERE oid = 'chime.runs'::regclass";
        let row = self.query_one(select, &[]).await?;
        let mut cells = Cells::of(&row);
        Ok(HistorySize {
            runs: cells.take()?,
            size: cells.take()?,
            pruning: cells.take()?,
            backlog: cells.interval()?,
        })
    }

    /// Whether two connections of ours were served by one backend, which only a transaction pooler does.
    pub(crate) async fn shares_backends(&self) -> Answer<bool> {
        let clients = [self.checkout().await?, self.checkout().await?];
        let mut seen = [Vec::new(), Vec::new()];
        for turn in (0..2).cycle().take(6) {
            let row =
                clients[turn].finish(clients[turn].query_typed_one("SELECT pg_backend_pid()", &[])).await?;
            seen[turn].push(row.try_get::<_, i32>(0)?);
        }
        Ok(seen[0].iter().any(|pid| seen[1].contains(pid) || *pid != seen[0][0]))
    }
}
