//! The recorded facts from which `why` works.

use tokio_postgres::types::Type;

use super::request_error::Answer;
use super::runs::run_columns;
use super::values::Cells;
use super::{Job, Params, Run, Store};
use crate::job::Time;
use crate::schedule::Schedule;

/// How many runs of one slot are read. Shards without a success come first.
pub(crate) const MOST_RUNS: usize = 200;

/// Who did something, and when.
pub(crate) struct Act {
    /// `None` once the record is pruned.
    pub by: Option<String>,
    pub at: Time,
}

/// What holds for a job now.
pub(crate) struct Present {
    pub now: Time,
    pub all_paused: Option<Act>,
    pub environment: Option<String>,
    pub nodes: Nodes,
    /// The job's group, if it is at its limit.
    pub full_group: Option<String>,
    pub latest_slot: Option<Time>,
}

/// The nodes that were alive at some time.
pub(crate) struct Nodes {
    pub alive: i64,
    /// Of those, how many can run the job, and how many of these fire schedules.
    pub able: i64,
    pub firing: i64,
    /// The node that was seen last before that time.
    pub last: Option<(String, Time)>,
}

/// A job as it was at some time.
pub(crate) struct Past {
    pub exists: bool,
    pub schedule: Option<Schedule>,
    pub slots_since: Time,
    pub paused: Option<Act>,
    pub deleted: Option<Act>,
    /// The runs around that time were pruned.
    pub pruned: bool,
}

impl Store {
    pub(crate) async fn present(&self, job: &Job) -> Answer<Present> {
        let select = "
            SELECT statement_timestamp(), CASE WHEN s.resumed_at IS NULL THEN s.paused_at END, s.paused_by, s.environment,
                   CASE WHEN $2 IS NOT NULL THEN (
                       SELECT g.name FROM chime.concurrency_groups g WHERE g.name = $2 AND g.max_running <= (
                           SELECT count(*) FROM chime.active_runs a
                           WHERE a.status = 'running' AND (SELECT concurrency_group FROM chime.cron_jobs WHERE id = a.job_id) = $2)) END,
                   (SELECT coalesce(r.scheduled_through, r.scheduled_for) FROM chime.runs r
                    WHERE r.job_id = $1 AND r.scheduled_for <= statement_timestamp() ORDER BY r.scheduled_for DESC LIMIT 1)
            FROM (SELECT) one LEFT JOIN chime.settings s ON true";
        let params: &Params<'_> = &[(&job.id, Type::INT8), (&job.definition.concurrency_group, Type::TEXT)];
        let row = self.query_one(select, params).await?;
        let mut cells = Cells::of(&row);
        Ok(Present {
            now: cells.take()?,
            all_paused: act(&mut cells)?,
            environment: cells.take()?,
            full_group: cells.take()?,
            latest_slot: cells.time()?,
            nodes: self.nodes_at(job, None).await?,
        })
    }

    /// With no time, the live nodes.
    pub(crate) async fn nodes_at(&self, job: &Job, at: Option<Time>) -> Answer<Nodes> {
        // A node is seen twice a second, so it may have lived half a second longer.
        let select = "
            SELECT n.*, last.* FROM (
                SELECT count(*), count(*) FILTER (WHERE able), count(*) FILTER (WHERE able AND NOT manual_only)
                FROM chime.node_history, chime.can_run(kinds, handlers, labels, $2, $3, $4) able
                WHERE CASE WHEN $1 IS NULL THEN live ELSE started_at <= $1 AND last_seen_at + interval '0.5 s' >= $1 END) n
            LEFT JOIN (SELECT name, last_seen_at FROM chime.node_history WHERE last_seen_at < coalesce($1, now())
                       ORDER BY last_seen_at DESC LIMIT 1) last ON true";
        let job = &job.definition;
        let params: &Params<'_> = &[
            (&at, Type::TIMESTAMPTZ),
            (&job.kind, Type::TEXT),
            (&job.command, Type::TEXT),
            (&job.run_on, Type::TEXT),
        ];
        let row = self.query_one(select, params).await?;
        let mut cells = Cells::of(&row);
        Ok(Nodes {
            alive: cells.take()?,
            able: cells.take()?,
            firing: cells.take()?,
            last: cells.take::<Option<String>>()?.zip(cells.time()?),
        })
    }

    pub(crate) async fn past(&self, job: &Job, at: Time) -> Answer<Past> {
        // Each row of the log holds the job as it was before that change.
        let select = "
            WITH log AS MATERIALIZED (
                SELECT change_id, operation, changed_by, changed_at, cron_expr, every, run_at, timezone, starts_at, ends_at,
                       schedule_set_at, slots_since, enabled, deleted_at
                FROM chime.job_log WHERE id = $1 AND changed_at >= $3)
            SELECT j.cron_expr, j.every, j.run_at, j.timezone, j.starts_at, j.ends_at, j.schedule_set_at, j.slots_since,
                   CASE WHEN NOT j.enabled THEN coalesce(paused.changed_at, j.slots_since) END, paused.changed_by,
                   j.deleted_at, (SELECT changed_by FROM log WHERE changed_at <= $2 AND deleted_at IS NULL ORDER BY change_id DESC LIMIT 1),
                   EXISTS (SELECT FROM chime.pruned_slots p WHERE p.job_id = $1 AND p.slots @> $2)
            FROM (SELECT change_id, cron_expr, every, run_at, timezone, starts_at, ends_at, schedule_set_at, slots_since, enabled, deleted_at
                  FROM log WHERE changed_at > $2 AND operation = 'update'
                  UNION ALL
                  SELECT NULL, cron_expr, every, run_at, timezone, starts_at, ends_at, schedule_set_at, slots_since, enabled, deleted_at
                  FROM chime.cron_jobs WHERE id = $1
                  ORDER BY change_id LIMIT 1) j
            LEFT JOIN (SELECT changed_by, changed_at FROM log WHERE changed_at <= $2 AND enabled IS NOT FALSE
                       ORDER BY change_id DESC LIMIT 1) paused ON true";
        let params: &Params<'_> =
            &[(&job.id, Type::INT8), (&at, Type::TIMESTAMPTZ), (&job.created_at, Type::TIMESTAMPTZ)];
        let row = self.query_one(select, params).await?;
        let mut cells = Cells::of(&row);
        let columns = cells.schedule_columns()?;
        Ok(Past {
            exists: at >= job.created_at,
            schedule: Schedule::new(columns).ok(),
            slots_since: cells.time()?.unwrap_or_default(),
            paused: act(&mut cells)?,
            deleted: act(&mut cells)?,
            pruned: cells.take()?,
        })
    }

    /// Who removed the job that last had this name, if its history is still there.
    pub(crate) async fn removal(&self, name: &str) -> Answer<Option<Act>> {
        let select = "
            SELECT changed_at, changed_by FROM chime.job_log
            WHERE id = ANY (ARRAY(SELECT job_id FROM chime.runs WHERE job_name = ANY (ARRAY[$1]) ORDER BY job_name DESC, id DESC LIMIT 1))
              AND operation IN ('delete', 'truncate') AND name = $1
            ORDER BY id DESC, change_id DESC LIMIT 1";
        let rows = self.query(select, &[(&name.trim(), Type::TEXT)]).await?;
        rows.first().map_or(Ok(None), |row| act(&mut Cells::of(row)))
    }

    /// The first time in `from..until` that has a run.
    pub(crate) async fn recorded_slot(&self, job_id: i64, from: Time, until: Time) -> Answer<Option<Time>> {
        let select = "SELECT min(scheduled_for) FROM chime.runs WHERE job_id = $1 AND scheduled_for >= $2 AND scheduled_for < $3";
        let params: &Params<'_> =
            &[(&job_id, Type::INT8), (&from, Type::TIMESTAMPTZ), (&until, Type::TIMESTAMPTZ)];
        Ok(self.query_one(select, params).await?.try_get(0)?)
    }

    /// A slot's runs, and the stretch that it lies in, oldest first. Each comes with its series.
    pub(crate) async fn runs_of_slot(&self, job_id: i64, slot: Time) -> Answer<Vec<(Run, i64)>> {
        let select = format!(
            "SELECT {}, r.series FROM (
                 (SELECT * FROM chime.runs WHERE job_id = $1 AND scheduled_for = $2
                  ORDER BY bool_or(status = 'succeeded') OVER (PARTITION BY shard), shard, id DESC LIMIT {MOST_RUNS})
                 UNION ALL
                 SELECT * FROM (SELECT * FROM chime.runs WHERE job_id = $1 AND scheduled_for < $2 AND origin = 'schedule' AND attempt = 1
                                ORDER BY scheduled_for DESC LIMIT 1) before
                 WHERE scheduled_through >= $2) r
             ORDER BY r.id",
            run_columns(false)
        );
        let rows = self.query(&select, &[(&job_id, Type::INT8), (&slot, Type::TIMESTAMPTZ)]).await?;
        rows.iter().map(|row| Ok((Run::read(row)?, row.try_get("series")?))).collect()
    }

    /// A run of another of the job's slots that was running at a time.
    pub(crate) async fn run_in_the_way(&self, job_id: i64, slot: Time, at: Time) -> Answer<Option<Run>> {
        let select = format!(
            "SELECT {} FROM (SELECT * FROM chime.runs WHERE job_id = $1 AND scheduled_for <= $3 ORDER BY scheduled_for DESC LIMIT 2000) r
             WHERE r.scheduled_for <> $2 AND r.started_at <= $3 AND coalesce(r.finished_at > $3, true) LIMIT 1",
            run_columns(false)
        );
        let params: &Params<'_> =
            &[(&job_id, Type::INT8), (&slot, Type::TIMESTAMPTZ), (&at, Type::TIMESTAMPTZ)];
        self.query(&select, params).await?.first().map(Run::read).transpose()
    }

    /// When a pending run may start. The year 9999 means that it waits for one of its job's instances.
    pub(crate) async fn not_before(&self, run_id: i64) -> Answer<Option<Time>> {
        let select = "SELECT (SELECT not_before FROM chime.active_runs WHERE id = $1)";
        Ok(Cells::of(&self.query_one(select, &[(&run_id, Type::INT8)]).await?).time()?)
    }
}

fn act(cells: &mut Cells<'_>) -> Answer<Option<Act>> {
    let (at, by) = (cells.time()?, cells.take()?);
    Ok(at.map(|at| Act { by, at }))
}
