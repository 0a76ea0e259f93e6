//! Reading jobs, and storing what was planned for them.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio_postgres::Row;
use tokio_postgres::types::{Json, Type};

use super::values::{Cells, column};
use super::{Params, Result, Store};
use crate::job::script::Script;
use crate::job::{
    CatchUp, Definition, JobKind, JobRow, Occupancy, Overlap, Plan, Policy, Progress, Queued, Time, Unrun,
    Window,
};
use crate::schedule::Schedule;

pub(super) const READ_JOBS: &str = "SELECT * FROM chime.read_jobs($1, $2)";
pub(super) const RECORD_PLANS: &str = "chime.record_plans($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)";

/// Where a job's cursor stands, and for which definition.
pub(crate) struct Cursor {
    pub fingerprint: Option<i64>,
    pub next_slot: Option<Time>,
}

#[derive(Debug, Serialize)]
struct SlotPlan<'a> {
    job_id: i64,
    /// For a job that is gone.
    name: Option<&'a str>,
    owner: Option<&'a str>,
    unrun: &'a [Unrun],
    queue: &'a [Queued],
    supersede: bool,
    replace: bool,
}

impl Store {
    pub(crate) async fn read_jobs(&self, ids: &[i64], with_runs: bool) -> Result<Vec<JobRow>> {
        job_rows(&self.query(READ_JOBS, &[(&ids, Type::INT8_ARRAY), (&with_runs, Type::BOOL)]).await?)
    }

    /// One for each id, in order.
    pub(crate) async fn read_cursors(&self, ids: &[i64]) -> Result<Vec<Cursor>> {
        let sql = "SELECT p.* FROM unnest($1) WITH ORDINALITY i (id, place)
                   LEFT JOIN LATERAL (SELECT fingerprint, next_run_at FROM chime.progress WHERE job_id = i.id OFFSET 0) p ON true
                   ORDER BY i.place";
        let rows = self.query(sql, &[(&ids, Type::INT8_ARRAY)]).await?;
        rows.iter()
            .map(|row| Ok(Cursor { fingerprint: row.try_get(0)?, next_slot: row.try_get(1)? }))
            .collect()
    }

    /// The jobs that fire next: name, schedule in words, and slot.
    pub(crate) async fn next_slots(&self, count: i64) -> Result<Vec<(String, String, Time)>> {
        let sql = "SELECT j.name, p.schedule, p.next_run_at
                   FROM (SELECT * FROM chime.progress WHERE next_run_at IS NOT NULL ORDER BY next_run_at LIMIT $1) p
                   JOIN chime.cron_jobs j ON j.id = p.job_id ORDER BY p.next_run_at";
        let rows = self.query(sql, &[(&count, Type::INT8)]).await?;
        rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?, row.try_get(2)?))).collect()
    }

    /// Returns the jobs whose plan was stored. The others changed after they were read.
    pub(crate) async fn record_plans(&self, node: i64, plans: &[(&JobRow, &Plan)]) -> Result<Vec<i64>> {
        let rows = self.query_with_plans(&format!("SELECT {RECORD_PLANS}"), node, plans, &[]).await?;
        Ok(rows[0].try_get(0)?)
    }

    /// For a query that holds `RECORD_PLANS`. Its further parameters are `more`.
    pub(super) async fn query_with_plans(
        &self,
        sql: &str,
        node: i64,
        plans: &[(&JobRow, &Plan)],
        more: &Params<'_>,
    ) -> Result<Vec<Row>> {
        let schedules = column(plans, |(row, _)| row.definition.as_ref().map(|job| job.schedule.as_ref()));
        let slot_plans: Vec<_> = plans
            .iter()
            .filter(|(_, plan)| plan.touches_slots())
            .map(|(row, plan)| SlotPlan {
                job_id: row.id,
                name: row.retired.last().map(|retired| retired.name.as_str()),
                owner: row.retired.last().map(|retired| retired.owner.as_str()),
                unrun: &plan.unrun,
                queue: &plan.queue,
                supersede: plan.supersede,
                replace: plan.replace,
            })
            .collect();
        let params: &Params<'_> = &[
            (&node, Type::INT8),
            (&column(plans, |(row, _)| row.id), Type::INT8_ARRAY),
            (&column(plans, |(row, _)| row.fingerprint), Type::INT8_ARRAY),
            (&column(plans, |(row, _)| row.progress.revision), Type::INT8_ARRAY),
            (&column(plans, |(_, plan)| plan.last_slot), Type::TIMESTAMPTZ_ARRAY),
            (&column(plans, |(_, plan)| plan.next_slot), Type::TIMESTAMPTZ_ARRAY),
            (&column(&schedules, |schedule| Some((*schedule)?.ok()?.words())), Type::TEXT_ARRAY),
            (&column(plans, |(row, _)| row.definition.as_ref()?.transactional), Type::BOOL_ARRAY),
            (&column(&schedules, |schedule| (*schedule)?.err()), Type::TEXT_ARRAY),
            (&Json(slot_plans), Type::JSONB),
        ];
        self.query(sql, &[params, more].concat()).await
    }
}

pub(super) fn job_rows(rows: &[Row]) -> Result<Vec<JobRow>> {
    Ok(rows.iter().map(job_row).collect::<Result<_, _>>()?)
}

/// Follows the column order of `chime.read_jobs`.
fn job_row(row: &Row) -> Result<JobRow, tokio_postgres::Error> {
    let mut cells = Cells::of(row);
    let (id, fingerprint) = (cells.take()?, cells.take()?);
    let definition = definition(&mut cells)?;
    let window = |from: Option<Time>, until| Some(Window { from: from?, until });
    let progress = Progress {
        revision: cells.take()?,
        seen: cells.take()?,
        edited_silently: cells.take()?,
        replaced: cells.take()?,
        last_slot: cells.time()?,
        next_slot: cells.time()?,
        suspension: window(cells.time()?, cells.time()?).filter(|window| window.until.is_some()),
    };
    let occupancy = Occupancy { begun: cells.or_default()?, waiting: cells.or_default()? };
    // A schedule that got in with triggers off may not parse, and then owes nothing.
    let retired: Option<Json<Vec<&RawValue>>> = cells.take()?;
    let retired = retired
        .iter()
        .flat_map(|list| &list.0)
        .filter_map(|one| serde_json::from_str(one.get()).ok())
        .collect();
    let pause = window(cells.time()?, cells.time()?);
    Ok(JobRow { id, fingerprint, definition, progress, occupancy, retired, pause, read_at: cells.take()? })
}

#[derive(Deserialize)]
struct Transaction {
    transaction: Option<bool>,
}

fn definition(cells: &mut Cells<'_>) -> Result<Option<Definition>, tokio_postgres::Error> {
    let (version, deleted, enabled): (i64, bool, bool) =
        (cells.or_default()?, cells.take()?, cells.or_default()?);
    let broken_rule: Option<String> = cells.take()?;
    let columns = cells.schedule_columns()?;
    let slots_since = cells.time()?.unwrap_or_default();
    let kind = JobKind::named(cells.or_default()?).unwrap_or(JobKind::Sql);
    let command: &str = cells.or_default()?;
    let options: Option<&str> = cells.take()?;
    let plain: bool = cells.or_default()?;
    let policy = Policy {
        max_instances: cells.or_default::<i32>()?.into(),
        overlap: match cells.or_default()? {
            "skip" => Overlap::Skip,
            "replace" => Overlap::Replace,
            _ => Overlap::Queue,
        },
        catch_up: if cells.or_default::<&str>()? == "all" { CatchUp::All } else { CatchUp::Latest },
        misfire_grace: cells.interval()?,
        jitter: cells.interval()?.unwrap_or_default(),
        cancel_on_change: cells.or_default::<&str>()? == "cancel",
        shards: cells.or_default::<i32>()?.into(),
        in_group: cells.or_default()?,
    };
    let run_on = cells.take()?;
    if deleted {
        return Ok(None);
    }

    let script = (kind == JobKind::Sql).then(|| Script::parse(command));
    let switch = options.and_then(|options| serde_json::from_str::<Transaction>(options).ok()?.transaction);
    Ok(Some(Definition {
        version,
        enabled,
        schedule: broken_rule.map_or_else(|| Schedule::new(columns).map_err(|error| error.to_string()), Err),
        ends_at: columns.ends_at,
        slots_since,
        kind,
        handler: (kind == JobKind::Handler).then(|| command.to_owned()),
        run_on,
        transactional: script.as_ref().map(|script| switch.unwrap_or_else(|| script.is_transactional())),
        batchable: plain && options.is_none() && script.is_some_and(|script| script.is_batchable()),
        policy,
    }))
}
