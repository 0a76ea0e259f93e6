//! Starting runs: from a job's cursor, or from the queue of pending runs.

use std::time::Duration;

use serde_json::value::RawValue;
use tokio_postgres::Row;
use tokio_postgres::types::{Json, Type};

use super::progress::RECORD_PLANS;
use super::values::{Cells, column};
use super::{Params, Result, Store};
use crate::job::{JobKind, JobRow, Plan, RunContext, Time, idempotency_key};

/// A job's next slot, as the node believes it to be.
#[derive(Clone, Debug)]
pub(crate) struct Slot {
    pub job_id: i64,
    pub fingerprint: i64,
    pub at: Time,
    /// With jitter.
    pub due: Time,
    pub next: Option<Time>,
}

/// A pending run that this node could start.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Offer {
    pub run_id: i64,
    pub job_id: i64,
    pub kind: JobKind,
    pub scheduled: bool,
}

/// A run that is committed as `running`, with the definition that its start saw.
#[derive(Debug)]
pub(crate) struct StartedRun {
    pub context: RunContext,
    /// Presented with the run's ending.
    pub token: i64,
    pub job_id: i64,
    pub job_version: i64,
    pub fingerprint: i64,
    pub started_at: Time,
    pub kind: JobKind,
    pub command: String,
    /// `task_data` as JSON text, without `args`.
    pub options: Option<String>,
    pub timezone: Option<String>,
    pub timeout: Option<Duration>,
    pub cancel_on_change: bool,
    /// The job's owner, unless that is an admin.
    pub tenant: Option<String>,
}

impl Store {
    /// Returns the runs in no particular order, and none for a slot that could not simply start.
    /// With `edit`, the same transaction first stores that plan, which is for the only slot's job.
    pub(crate) async fn start_slots(
        &self,
        node: i64,
        name: &str,
        slots: &[Slot],
        tokens: &[i64],
        edit: Option<(&JobRow, &Plan)>,
    ) -> Result<Vec<StartedRun>> {
        let params: &Params<'_> = &[
            (&node, Type::INT8),
            (&name, Type::TEXT),
            (&column(slots, |slot| slot.job_id), Type::INT8_ARRAY),
            (&column(slots, |slot| slot.fingerprint), Type::INT8_ARRAY),
            (&column(slots, |slot| slot.at), Type::TIMESTAMPTZ_ARRAY),
            (&column(slots, |slot| slot.due), Type::TIMESTAMPTZ_ARRAY),
            (&column(slots, |slot| slot.next), Type::TIMESTAMPTZ_ARRAY),
            (&tokens, Type::INT8_ARRAY),
            (&slots.iter().map(|slot| slot.due).max(), Type::TIMESTAMPTZ),
        ];
        let rows = match edit {
            None => {
                self.query("SELECT * FROM chime.start_slots($1, $2, $3, $4, $5, $6, $7, $8, $9)", params)
                    .await?
            }
            Some(edit) => {
                let sql = format!(
                    "SELECT s.* FROM {RECORD_PLANS} stored, chime.start_slots($11, $12, stored, $14, $15, $16, $17, $18, $19) s"
                );
                self.query_with_plans(&sql, node, &[edit], params).await?
            }
        };
        Ok(rows.iter().map(started_run).collect::<Result<_, _>>()?)
    }

    pub(crate) async fn start_runs(
        &self,
        node: i64,
        kind: JobKind,
        run_ids: &[i64],
        tokens: &[i64],
    ) -> Result<Vec<StartedRun>> {
        let rows = self
            .query(
                "SELECT * FROM chime.start_runs($1, $2, $3, $4)",
                &[
                    (&node, Type::INT8),
                    (&kind.as_str(), Type::TEXT),
                    (&run_ids, Type::INT8_ARRAY),
                    (&tokens, Type::INT8_ARRAY),
                ],
            )
            .await?;
        Ok(rows.iter().map(started_run).collect::<Result<_, _>>()?)
    }

    /// The runs on offer, oldest first, and when the next one comes due.
    pub(crate) async fn offer_runs(&self, node: i64, per_kind: i32) -> Result<(Vec<Offer>, Option<Time>)> {
        let row = self
            .query_one(
                "SELECT * FROM chime.offer_runs($1, $2)",
                &[(&node, Type::INT8), (&per_kind, Type::INT4)],
            )
            .await?;
        let mut cells = Cells::of(&row);
        let (run_ids, job_ids): (Vec<i64>, Vec<i64>) = (cells.or_default()?, cells.or_default()?);
        let (kinds, scheduled): (Vec<&str>, Vec<bool>) = (cells.or_default()?, cells.or_default()?);
        let offers = (0..run_ids.len()).filter_map(|i| {
            Some(Offer {
                run_id: run_ids[i],
                job_id: job_ids[i],
                kind: JobKind::named(kinds[i])?,
                scheduled: scheduled[i],
            })
        });
        Ok((offers.collect(), cells.time()?))
    }

    /// Returns runs that were never begun to the queue.
    pub(crate) async fn release_runs(&self, node: i64, run_ids: &[i64], tokens: &[i64]) -> Result<()> {
        let params =
            [(&node as _, Type::INT8), (&run_ids as _, Type::INT8_ARRAY), (&tokens as _, Type::INT8_ARRAY)];
        self.query("SELECT chime.release_runs($1, $2, $3)", &params).await.map(drop)
    }

    /// See `chime.cut_batch`. Returns how many of the runs have succeeded.
    pub(crate) async fn cut_batch(&self, node: i64, run_ids: &[i64], tokens: &[i64]) -> Result<usize> {
        let params =
            [(&node as _, Type::INT8), (&run_ids as _, Type::INT8_ARRAY), (&tokens as _, Type::INT8_ARRAY)];
        let first_open: Option<i32> =
            self.query_one("SELECT chime.cut_batch($1, $2, $3)", &params).await?.try_get(0)?;
        Ok(first_open.map_or(run_ids.len(), |place| place as usize - 1))
    }
}

/// Follows the column order of `chime.started_run`.
fn started_run(row: &Row) -> Result<StartedRun, tokio_postgres::Error> {
    let mut cells = Cells::of(row);
    let (run_id, token, job_id, job_name) = (cells.take()?, cells.take()?, cells.take()?, cells.take()?);
    let (job_version, fingerprint, created_at) =
        (cells.take()?, cells.take()?, cells.time()?.unwrap_or_default());
    let (scheduled_for, shard, shards, attempt) =
        (cells.take()?, cells.take()?, cells.take()?, cells.take()?);
    let idempotency_key = idempotency_key(job_id, created_at, scheduled_for, shard, cells.take()?);
    let (last_success_slot, started_at) = (cells.take()?, cells.take()?);
    let (kind, command) = (JobKind::named(cells.take()?).unwrap_or(JobKind::Sql), cells.take()?);
    let options = cells.take()?;
    let args = match cells.take::<Option<Json<Box<RawValue>>>>()? {
        Some(args) => args.0,
        None => RawValue::from_string("{}".into()).expect("valid JSON"),
    };
    Ok(StartedRun {
        context: RunContext {
            job_name,
            run_id,
            scheduled_for,
            last_success_slot,
            attempt,
            shard,
            shards,
            args,
            idempotency_key,
        },
        token,
        job_id,
        job_version,
        fingerprint,
        started_at,
        kind,
        command,
        options,
        timezone: cells.take()?,
        timeout: cells.interval()?.and_then(|timeout| timeout.to_std().ok()),
        cancel_on_change: cells.take()?,
        tenant: cells.take()?,
    })
}
