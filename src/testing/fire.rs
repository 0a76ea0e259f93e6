//! Running a job for a chosen slot, without waiting on the clock.

use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use tokio_postgres::types::{Json, Type};

use super::TestDatabase;
use crate::job::RunStatus;
use crate::store::{Error, Result};

const RUN_LIMIT: Duration = Duration::from_secs(120);
/// A node that was only just started is not in `chime.nodes` yet.
const NODE_LIMIT: Duration = Duration::from_secs(10);

/// A manual run's attempts and shards have its id as their series.
const END_BACKOFFS: &str = "
    WITH hurried AS (
        UPDATE chime.active_runs SET not_before = clock_timestamp()
        WHERE series = $1 AND not_before > clock_timestamp() AND not_before < 'infinity' RETURNING id)
    SELECT pg_notify('chime', 'runs') FROM hurried";

const OUTCOME: &str = "
    SELECT to_jsonb(last), (SELECT s.problem FROM chime.job_status s WHERE s.id = last.job_id AND s.problem LIKE 'no %node %')
    FROM (SELECT DISTINCT ON (shard) * FROM chime.runs WHERE series = $1 ORDER BY shard, attempt DESC) last
    ORDER BY finished_at IS NOT NULL, status = 'succeeded', shard LIMIT 1";

/// How a slot ended: the last attempt of its first shard that did not succeed, or else of shard 0.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct FinishedRun {
    /// The id in `chime.runs`.
    pub id: i64,
    /// A final status.
    pub status: RunStatus,
    /// Counts from 1.
    pub attempt: i32,
    /// Counts from 0.
    pub shard: i32,
    /// What the run wrote.
    pub output: Option<String>,
    /// Why it did not succeed.
    pub error: Option<String>,
}

impl TestDatabase {
    /// Runs a job as if `slot` were due, and waits for every shard and retry. Retries skip their backoff.
    ///
    /// A run that fails is an `Ok` with that status. It is an error if the job does not exist, if no node can
    /// run it, or if it takes more than two minutes.
    pub async fn fire(&self, job: &str, slot: DateTime<Utc>) -> Result<FinishedRun> {
        self.run_to_end(job, slot, None).await
    }

    /// As [`fire`](Self::fire), with these args in place of the job's own.
    pub async fn fire_with(
        &self,
        job: &str,
        slot: DateTime<Utc>,
        args: impl Serialize,
    ) -> Result<FinishedRun> {
        let args = serde_json::to_string(&args)
            .map_err(|error| Error::Refused(format!("the args cannot be written as JSON: {error}")))?;
        self.run_to_end(job, slot, Some(args)).await
    }

    async fn run_to_end(&self, job: &str, slot: DateTime<Utc>, args: Option<String>) -> Result<FinishedRun> {
        let request = [(&job as _, Type::TEXT), (&slot as _, Type::TIMESTAMPTZ), (&args as _, Type::TEXT)];
        let queued = self.client.query_typed_one("SELECT chime.run_now($1, $2, $3::jsonb)", &request).await?;
        let (series, began): (i64, _) = (queued.try_get(0)?, Instant::now());
        loop {
            let row = self.client.query_typed_one(OUTCOME, &[(&series, Type::INT8)]).await?;
            let (Json(run), problem): (Json<FinishedRun>, Option<String>) =
                (row.try_get(0)?, row.try_get(1)?);
            if run.status.is_final() {
                return Ok(run);
            }
            let limit =
                if problem.is_some() && run.status == RunStatus::Pending { NODE_LIMIT } else { RUN_LIMIT };
            if began.elapsed() > limit {
                let cause = problem.map(|problem| format!(": {problem}")).unwrap_or_default();
                return Err(Error::Refused(format!(
                    "job \"{job}\" is still {} after {limit:?}{cause}",
                    run.status
                )));
            }
            self.client.query_typed(END_BACKOFFS, &[(&series, Type::INT8)]).await?;
            tokio::time::sleep(
                (began.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(100)),
            )
            .await;
        }
    }
}
