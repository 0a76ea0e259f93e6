//! What is wrong and what is coming, over all jobs.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Type;

use crate::schedule::Schedule;
use crate::store::values::Cells;
use crate::store::{Answer, Store};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Attention {
    /// Those with a slot to come.
    pub scheduled: i64,
    pub running: i64,
    /// More jobs are in trouble than were counted.
    pub capped: bool,
    pub failing: i64,
    pub overdue: i64,
    /// In trouble, though neither failing nor overdue: invalid, or without a node that can run it.
    pub stuck: i64,
    pub troubled: i64,
    /// The worst first.
    pub jobs: Vec<Troubled>,
    pub next: Vec<NextUp>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Troubled {
    pub id: i64,
    name: String,
    state: String,
    overdue: bool,
    problem: Option<String>,
    failures_in_a_row: i32,
    last_success_at: Option<String>,
    next_run_at: Option<String>,
    /// The latest run that went wrong.
    run_id: Option<i64>,
    error: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct NextUp {
    pub id: i64,
    name: String,
    schedule: Option<String>,
    next_run_at: String,
}

/// A job's slots.
pub(crate) struct JobSchedule {
    pub id: i64,
    pub name: String,
    /// `None` while it is paused or invalid.
    pub schedule: Option<Schedule>,
}

/// Jobs that have the same schedule and the same next slot, to the second.
pub(crate) struct DueGroup {
    pub jobs: i64,
    pub one_of_them: JobSchedule,
}

const SCHEDULE_COLUMNS: &str =
    "j.id, j.name, j.enabled, j.cron_expr, j.every, j.run_at, j.timezone, j.starts_at,
                                j.ends_at, j.schedule_set_at";

impl JobSchedule {
    fn read(cells: &mut Cells<'_>) -> Answer<Self> {
        let (id, name, enabled) = (cells.take()?, cells.take()?, cells.take()?);
        let schedule = Schedule::new(cells.schedule_columns()?);
        Ok(Self { id, name, schedule: schedule.ok().filter(|_| enabled) })
    }
}

/// Suspects are found cheaply, and `chime.job_status` judges them. Jitter makes a job look late, so it is allowed
/// for before the cap. A job with no slot left stops asking for attention a day after it failed.
const ATTENTION: &str = "
    WITH late AS (SELECT now() - coalesce(max(lease), '10 seconds') AS before FROM chime.nodes),
    likely AS (
        SELECT p.job_id FROM (
            SELECT job_id, problem, failures_in_a_row, next_run_at FROM chime.progress
            WHERE fingerprint IS NOT NULL AND (problem IS NOT NULL OR next_run_at < (SELECT before FROM late)
                   OR failures_in_a_row > 0 AND (next_run_at IS NOT NULL OR last_failure_at > now() - interval '1 day'))
            ORDER BY problem IS NULL, next_run_at OFFSET 0) p,
            LATERAL (SELECT FROM chime.cron_jobs j
                     WHERE j.id = p.job_id AND j.enabled AND j.deleted_at IS NULL AND (
                         p.problem IS NOT NULL OR p.failures_in_a_row > 0 OR p.next_run_at + j.jitter < (SELECT before FROM late))
                     OFFSET 0) j
        LIMIT $1),
    suspects AS (
        SELECT job_id FROM likely
        UNION (SELECT job_id FROM chime.active_runs WHERE not_before < (SELECT before FROM late) LIMIT $1)
        UNION (SELECT job_id FROM chime.job_changes ORDER BY id DESC LIMIT 20)),
    troubled AS MATERIALIZED (
        SELECT s.* FROM suspects, LATERAL (SELECT * FROM chime.job_status WHERE id = suspects.job_id OFFSET 0) s
        WHERE s.enabled AND (s.overdue OR s.state = 'invalid' OR s.failures_in_a_row > 0 OR s.problem LIKE 'no live node%'))
    SELECT (SELECT count(next_run_at) FROM chime.progress) AS scheduled,
           (SELECT count(*) FROM chime.active_runs WHERE status = 'running') AS running,
           (SELECT count(*) = $1 FROM likely) OR count(*) >= $1 AS capped,
           count(*) FILTER (WHERE failures_in_a_row > 0) AS failing, count(*) FILTER (WHERE overdue) AS overdue,
           count(*) FILTER (WHERE (failures_in_a_row > 0 OR overdue) IS NOT TRUE) AS stuck, count(*) AS troubled,
           ARRAY(SELECT to_json(t) FROM (
               SELECT worst.*, r.id AS run_id, left(r.error, 300) AS error
               FROM (SELECT * FROM troubled ORDER BY state <> 'invalid', NOT overdue, failures_in_a_row DESC, name LIMIT 6) worst
               LEFT JOIN LATERAL (
                   SELECT * FROM (SELECT id, status, error FROM chime.runs WHERE job_id = worst.id
                                  ORDER BY scheduled_for DESC LIMIT 100) recent
                   WHERE worst.failures_in_a_row > 0 AND status IN ('failed', 'timed_out', 'lost') ORDER BY id DESC LIMIT 1) r ON true
               ORDER BY state <> 'invalid', NOT overdue, failures_in_a_row DESC, name) t) AS jobs,
           ARRAY(SELECT to_json(n) FROM (
               SELECT j.id, j.name, p.schedule, p.next_run_at
               FROM (SELECT job_id, schedule, next_run_at FROM chime.progress WHERE next_run_at >= (SELECT before FROM late)
                     ORDER BY next_run_at, job_id LIMIT 12) p
               JOIN chime.cron_jobs j ON j.id = p.job_id AND j.enabled AND j.deleted_at IS NULL
               ORDER BY p.next_run_at, j.id) n) AS next
    FROM troubled";

impl Store {
    pub(crate) async fn attention(&self) -> Answer<Attention> {
        self.record(ATTENTION, &[(&200i64, Type::INT8)]).await
    }

    /// Leaves out jobs that are deleted.
    pub(crate) async fn schedules(&self, ids: &[i64]) -> Answer<Vec<JobSchedule>> {
        let select = format!(
            "SELECT {SCHEDULE_COLUMNS} FROM chime.cron_jobs j WHERE id = ANY ($1) AND deleted_at IS NULL"
        );
        let rows = self.query(&select, &[(&ids, Type::INT8_ARRAY)]).await?;
        rows.iter().map(|row| JobSchedule::read(&mut Cells::of(row))).collect()
    }

    /// The largest groups of jobs with a slot before this time. The same words mean the same schedule.
    pub(crate) async fn due_groups(&self, before: DateTime<Utc>, limit: i64) -> Answer<Vec<DueGroup>> {
        let select = format!(
            "SELECT g.jobs, {SCHEDULE_COLUMNS}
             FROM (SELECT count(*) AS jobs, min(job_id) AS id FROM chime.progress WHERE next_run_at < $1
                   GROUP BY schedule, date_bin('1 second', next_run_at, 'epoch') ORDER BY 1 DESC LIMIT $2) g,
                  LATERAL (SELECT * FROM chime.cron_jobs WHERE id = g.id AND deleted_at IS NULL OFFSET 0) j"
        );
        let rows = self.query(&select, &[(&before, Type::TIMESTAMPTZ), (&limit, Type::INT8)]).await?;
        let read = |row| {
            let mut cells = Cells::of(row);
            Ok(DueGroup { jobs: cells.take()?, one_of_them: JobSchedule::read(&mut cells)? })
        };
        rows.iter().map(read).collect()
    }
}
