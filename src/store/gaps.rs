//! Gaps and backfills, for the front ends.

use chrono::{DateTime, Utc};
use serde::Serialize;
use tokio_postgres::types::Type;

use super::job_list::page_size;
use super::request_error::{Answer, ErrorKind, RequestError};
use super::values::Cells;
use super::{Params, Store};
use crate::job::Time;

/// A row of `chime.gaps`.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "web", derive(utoipa::ToSchema))]
pub(crate) struct Gap {
    pub job_name: String,
    pub scheduled_for: DateTime<Utc>,
    pub scheduled_through: Option<DateTime<Utc>>,
    pub slots: i64,
    pub shard: i32,
    pub status: String,
    pub attempt: i32,
    pub in_progress: bool,
    pub run_id: i64,
    /// Cut to 1000 characters.
    pub error: Option<String>,
}

/// A row of `chime.backfills`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[cfg_attr(feature = "web", derive(utoipa::ToSchema))]
pub(crate) struct Backfill {
    pub id: i64,
    pub job_name: String,
    pub since: DateTime<Utc>,
    pub until: DateTime<Utc>,
    pub state: String,
    pub total: Option<i64>,
    pub succeeded: i64,
    pub failed: i64,
    pub in_progress: i64,
    pub already_succeeded: i64,
    pub already_running: i64,
    pub pruned: i64,
    pub left_to_schedule: i64,
    pub remaining: Option<i64>,
    pub cancelled_because: Option<String>,
    pub finished_at: Option<DateTime<Utc>>,
}

impl Store {
    /// One job's gaps, latest slot first, or else the gaps of all jobs that were recorded last.
    pub(crate) async fn gaps(&self, job_id: Option<i64>, limit: Option<u32>) -> Answer<Vec<Gap>> {
        let gaps = match job_id {
            Some(_) => "SELECT * FROM chime.gaps WHERE job_id = $1",
            // The index of runs without success is in order only within each status.
            None => {
                "SELECT g.* FROM unnest('{failed,timed_out,cancelled,lost,skipped,missed}'::text[]) s,
                     LATERAL (SELECT * FROM chime.gaps WHERE status = ANY (ARRAY[s]) ORDER BY status DESC, run_id DESC LIMIT $2) g
                 ORDER BY run_id DESC LIMIT $2"
            }
        };
        let select = format!(
            "SELECT job_name, scheduled_for, scheduled_through, slots, shard, status, attempt, in_progress, run_id, left(error, 1000)
             FROM ({gaps}) g ORDER BY scheduled_for DESC, shard LIMIT $2"
        );
        let read = |row| {
            let mut cells = Cells::of(row);
            Ok(Gap {
                job_name: cells.take()?,
                scheduled_for: cells.take()?,
                scheduled_through: cells.take()?,
                slots: cells.take()?,
                shard: cells.take()?,
                status: cells.take()?,
                attempt: cells.take()?,
                in_progress: cells.take()?,
                run_id: cells.take()?,
                error: cells.take()?,
            })
        };
        let rows = self.query(&select, &[(&job_id, Type::INT8), (&page_size(limit)?, Type::INT8)]).await?;
        rows.iter().map(read).collect()
    }

    /// The job's latest slot whose history was pruned.
    pub(crate) async fn pruned_through(&self, job_id: i64) -> Answer<Option<Time>> {
        let select = "SELECT (SELECT upper(slots) FROM chime.pruned_slots WHERE job_id = $1)";
        Ok(self.query_one(select, &[(&job_id, Type::INT8)]).await?.try_get(0)?)
    }

    /// Returns the backfill's id.
    pub(crate) async fn request_backfill(
        &self,
        name: &str,
        (since, until): (Time, Option<Time>),
        shard: Option<i32>,
        rerun: bool,
    ) -> Answer<i64> {
        let params: &Params<'_> = &[
            (&name, Type::TEXT),
            (&since, Type::TIMESTAMPTZ),
            (&until, Type::TIMESTAMPTZ),
            (&shard, Type::INT4),
            (&rerun, Type::BOOL),
        ];
        Ok(self.query_one("SELECT chime.backfill($1, $2, $3, $4, $5)", params).await?.try_get(0)?)
    }

    pub(crate) async fn backfill(&self, id: i64) -> Answer<Backfill> {
        let select = "SELECT id, job_name, since, until, state, total, succeeded, failed, in_progress, already_succeeded,
                             already_running, pruned, left_to_schedule, remaining, cancelled_because, finished_at
                      FROM chime.backfills WHERE id = $1";
        let rows = self.query(select, &[(&id, Type::INT8)]).await?;
        let missing = || RequestError::new(ErrorKind::NotFound, format!("backfill {id} does not exist"));
        let mut cells = Cells::of(rows.first().ok_or_else(missing)?);
        Ok(Backfill {
            id: cells.take()?,
            job_name: cells.take()?,
            since: cells.take()?,
            until: cells.take()?,
            state: cells.take()?,
            total: cells.take()?,
            succeeded: cells.take()?,
            failed: cells.take()?,
            in_progress: cells.take()?,
            already_succeeded: cells.take()?,
            already_running: cells.take()?,
            pruned: cells.take()?,
            left_to_schedule: cells.take()?,
            remaining: cells.take()?,
            cancelled_because: cells.take()?,
            finished_at: cells.take()?,
        })
    }

    /// False if it had ended already.
    pub(crate) async fn cancel_backfill(&self, id: i64) -> Answer<bool> {
        Ok(self.query_one("SELECT chime.cancel_backfill($1)", &[(&id, Type::INT8)]).await?.try_get(0)?)
    }
}
