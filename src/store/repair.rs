//! The steps by which nodes expand backfills and sweep each job's `repair_window`.

use tokio_postgres::types::Type;

use super::values::Cells;
use super::{Params, Result, Store};
use crate::job::Time;
use crate::schedule::Span;

pub(crate) struct OpenBackfill {
    pub id: i64,
    pub job_id: i64,
    pub resume_at: Time,
    pub until: Time,
}

/// A backfill's next slots under one definition of its job.
#[derive(Default)]
pub(crate) struct BackfillPage<'a> {
    pub fingerprint: Option<i64>,
    pub slots: Vec<Time>,
    /// Including those of this page.
    pub slots_left: i64,
    /// Why the job is invalid.
    pub problem: Option<&'a str>,
}

pub(crate) struct Sweep {
    pub job_id: i64,
    pub resume_at: Time,
}

impl Store {
    /// The oldest few of each job, since they share its instances.
    pub(crate) async fn open_backfills(&self) -> Result<Vec<OpenBackfill>> {
        let select = "SELECT id, job_id, resume_at, until FROM (
                          SELECT *, row_number() OVER (PARTITION BY job_id ORDER BY id) AS place
                          FROM chime.backfill_requests WHERE finished_at IS NULL) b
                      WHERE place <= 10 OR cancelled_because IS NOT NULL ORDER BY id LIMIT 1000";
        let read = |row| {
            let mut cells = Cells::of(row);
            let (id, job_id) = (cells.take()?, cells.take()?);
            Ok(OpenBackfill { id, job_id, resume_at: cells.take()?, until: cells.take()? })
        };
        let rows = self.query(select, &[]).await?;
        rows.iter().map(read).collect()
    }

    /// Returns whether anything changed.
    pub(crate) async fn advance_backfill(
        &self,
        node: i64,
        backfill: &OpenBackfill,
        page: &BackfillPage<'_>,
    ) -> Result<bool> {
        let params: &Params<'_> = &[
            (&node, Type::INT8),
            (&backfill.id, Type::INT8),
            (&page.fingerprint, Type::INT8),
            (&backfill.resume_at, Type::TIMESTAMPTZ),
            (&page.slots, Type::TIMESTAMPTZ_ARRAY),
            (&page.slots_left, Type::INT8),
            (&page.problem, Type::TEXT),
        ];
        Ok(self
            .query_one("SELECT chime.advance_backfill($1, $2, $3, $4, $5, $6, $7)", params)
            .await?
            .try_get(0)?)
    }

    /// Looks at a page of the jobs that have a `repair_window`, and returns where the next one begins.
    pub(crate) async fn begin_repair_sweeps(&self, node: i64, after: Option<i64>) -> Result<Option<i64>> {
        let params: &Params<'_> = &[(&node, Type::INT8), (&after.unwrap_or(i64::MIN), Type::INT8)];
        Ok(self.query_one("SELECT chime.begin_repair_sweeps($1, $2)", params).await?.try_get(0)?)
    }

    pub(crate) async fn repair_sweeps(&self) -> Result<Vec<Sweep>> {
        let select =
            "SELECT job_id, resume_at FROM chime.repair_sweeps WHERE resume_at IS NOT NULL LIMIT 1000";
        let rows = self.query(select, &[]).await?;
        rows.iter().map(|row| Ok(Sweep { job_id: row.try_get(0)?, resume_at: row.try_get(1)? })).collect()
    }

    /// The sweep's next slots and stretches in which something went wrong. The first may begin before it.
    pub(crate) async fn slots_to_repair(&self, sweep: &Sweep, most: i32) -> Result<Vec<Span>> {
        let params: &Params<'_> =
            &[(&sweep.job_id, Type::INT8), (&sweep.resume_at, Type::TIMESTAMPTZ), (&most, Type::INT4)];
        let read = |row| {
            let mut cells = Cells::of(row);
            Ok(Span { first: cells.take()?, last: cells.take()?, count: cells.take::<i64>()?.unsigned_abs() })
        };
        let rows = self.query("SELECT * FROM chime.slots_to_repair($1, $2, $3)", params).await?;
        rows.iter().map(read).collect()
    }

    /// Returns whether the sweep moved. It ends unless there is a `next_page`.
    pub(crate) async fn advance_repair(
        &self,
        node: i64,
        sweep: &Sweep,
        slots: &[Time],
        next_page: Option<Time>,
    ) -> Result<bool> {
        let params: &Params<'_> = &[
            (&node, Type::INT8),
            (&sweep.job_id, Type::INT8),
            (&sweep.resume_at, Type::TIMESTAMPTZ),
            (&slots, Type::TIMESTAMPTZ_ARRAY),
            (&next_page, Type::TIMESTAMPTZ),
        ];
        Ok(self.query_one("SELECT chime.advance_repair($1, $2, $3, $4, $5)", params).await?.try_get(0)?)
    }
}
