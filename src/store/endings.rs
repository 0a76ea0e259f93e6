//! Ending runs, and moving them into history.

use std::time::Duration;

use serde::Deserialize;
use tokio_postgres::types::{Json, Type};

use super::values::{Interval, column};
use super::{Result, Store};
use crate::job::{RunStatus, Time};

#[derive(Clone, Debug)]
pub(crate) struct Ending {
    pub run_id: i64,
    pub token: i64,
    pub status: RunStatus,
    pub output: Option<String>,
    pub error: Option<String>,
    /// The least wait before a retry, when the job's target asked for one.
    pub retry_after: Option<Duration>,
}

/// A run that ended without a node to report it: missed, skipped, cancelled while pending, or lost.
#[derive(Debug, Deserialize)]
pub(crate) struct Unreported {
    pub run_id: i64,
    pub job_id: i64,
    pub job_name: String,
    pub scheduled_for: Time,
    pub shard: i32,
    pub attempt: i32,
    pub status: RunStatus,
    pub slots: u64,
    pub error: Option<String>,
}

pub(crate) struct Settled {
    pub runs_pending: bool,
    pub unreported: Vec<Unreported>,
}

impl Store {
    /// Returns each run's status afterwards. `Running` means that its row was locked.
    pub(crate) async fn finish_runs(&self, node: i64, endings: &[&Ending]) -> Result<Vec<RunStatus>> {
        let row = self
            .query_one(
                "SELECT chime.finish_runs($1, $2, $3, $4, $5, $6, $7)",
                &[
                    (&node, Type::INT8),
                    (&column(endings, |ending| ending.run_id), Type::INT8_ARRAY),
                    (&column(endings, |ending| ending.token), Type::INT8_ARRAY),
                    (&column(endings, |ending| ending.status.as_str()), Type::TEXT_ARRAY),
                    (&column(endings, |ending| ending.output.as_deref()), Type::TEXT_ARRAY),
                    (&column(endings, |ending| ending.error.as_deref()), Type::TEXT_ARRAY),
                    (&column(endings, |ending| ending.retry_after.map(Interval::from)), Type::INTERVAL_ARRAY),
                ],
            )
            .await?;
        let statuses: Vec<&str> = row.try_get(0)?;
        Ok(statuses.into_iter().map(|status| RunStatus::named(status).unwrap_or(RunStatus::Lost)).collect())
    }

    /// Takes each run's id, with any notices that its output still lacks.
    pub(crate) async fn settle_runs(&self, node: i64, runs: &[(i64, Option<String>)]) -> Result<Settled> {
        let row = self
            .query_one(
                "SELECT * FROM chime.settle_runs($1, $2, $3)",
                &[
                    (&node, Type::INT8),
                    (&column(runs, |(id, _)| *id), Type::INT8_ARRAY),
                    (&column(runs, |(_, notices)| notices.as_deref()), Type::TEXT_ARRAY),
                ],
            )
            .await?;
        let unreported: Option<Json<Vec<Unreported>>> = row.try_get(1)?;
        Ok(Settled {
            runs_pending: row.try_get(0)?,
            unreported: unreported.map(|list| list.0).unwrap_or_default(),
        })
    }

    pub(crate) async fn end_run_backend(&self, run_id: i64) -> Result<()> {
        self.query("SELECT chime.end_run_backends(ARRAY[$1])", &[(&run_id, Type::INT8)]).await.map(drop)
    }

    /// See `chime.is_executing`.
    pub(crate) async fn is_executing(
        &self,
        run_id: i64,
        backend: Option<i32>,
        patience: Duration,
    ) -> Result<bool> {
        let params = [
            (&run_id as _, Type::INT8),
            (&backend as _, Type::INT4),
            (&Interval::from(patience) as _, Type::INTERVAL),
        ];
        Ok(self.query_one("SELECT chime.is_executing($1, $2, $3)", &params).await?.try_get(0)?)
    }
}
