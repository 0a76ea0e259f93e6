//! What changed in `chime.cron_jobs`, and whether a registry still matches it.

use tokio_postgres::types::Type;

use super::progress::{READ_JOBS, job_rows};
use super::{Result, Store};
use crate::job::JobRow;

/// A place in the stream of edits: a snapshot, and the global version that it sees.
#[derive(Clone, Debug)]
pub(crate) struct Position {
    snapshot: String,
    pub version: i64,
}

pub(crate) struct Changes {
    pub position: Position,
    /// `None` when the log no longer says.
    pub job_ids: Option<Vec<i64>>,
}

/// The table's own account of itself, in the snapshot of the `Changes` that came with it.
pub(crate) struct Audit {
    pub version: i64,
    pub content: Option<Content>,
}

pub(crate) struct Content {
    /// Over the jobs that are neither deleted nor among the changes.
    pub checksum: i64,
    pub jobs_lack_progress: bool,
}

fn changes(row: &tokio_postgres::Row, from: &Position) -> Result<Changes> {
    let position = Position { snapshot: row.try_get(0)?, version: from.version + row.try_get::<_, i64>(1)? };
    Ok(Changes { position, job_ids: row.try_get(2)? })
}

impl Store {
    pub(crate) async fn position(&self) -> Result<Position> {
        let row = self
            .query_one("SELECT pg_catalog.pg_current_snapshot()::text, chime.global_version()", &[])
            .await?;
        Ok(Position { snapshot: row.try_get(0)?, version: row.try_get(1)? })
    }

    /// The edits since `from`, and in the same round trip the rows that a notification named.
    pub(crate) async fn changes_since(
        &self,
        from: &Position,
        hinted: &[i64],
    ) -> Result<(Changes, Vec<JobRow>)> {
        let client = self.checkout().await?;
        // The order matters: the rows must be at least as new as the snapshot.
        let (row, rows) = client
            .finish(futures::future::try_join(
                client.query_typed_one(
                    "SELECT * FROM chime.changes_since($1)",
                    &[(&from.snapshot, Type::TEXT)],
                ),
                client.query_typed(READ_JOBS, &[(&hinted, Type::INT8_ARRAY), (&false, Type::BOOL)]),
            ))
            .await?;
        Ok((changes(&row, from)?, job_rows(&rows)?))
    }

    pub(crate) async fn audit(&self, from: &Position, with_content: bool) -> Result<(Changes, Audit)> {
        let sql = if with_content {
            "SELECT c.*, chime.global_version(), j.checksum, j.jobs > (SELECT count(fingerprint) FROM chime.progress)
             FROM chime.changes_since($1) c, LATERAL (
                 SELECT count(*) FILTER (WHERE updated_at < (SELECT now() - interval '3 seconds')) AS jobs,
                        coalesce(bit_xor(chime.fingerprint(id, version, xmin)) FILTER (WHERE deleted_at IS NULL), 0) AS checksum
                 FROM chime.cron_jobs WHERE id NOT IN (SELECT unnest(c.job_ids))) j"
        } else {
            "SELECT c.*, chime.global_version() FROM chime.changes_since($1) c"
        };
        let row = self.query_one(sql, &[(&from.snapshot, Type::TEXT)]).await?;
        let content = match with_content {
            true => Some(Content { checksum: row.try_get(4)?, jobs_lack_progress: row.try_get(5)? }),
            false => None,
        };
        Ok((changes(&row, from)?, Audit { version: row.try_get(3)?, content }))
    }

    pub(crate) async fn job_ids_after(&self, after: i64, page_size: i32) -> Result<Vec<i64>> {
        let row = self
            .query_one(
                "SELECT chime.job_ids_after($1, $2)",
                &[(&after, Type::INT8), (&page_size, Type::INT4)],
            )
            .await?;
        Ok(row.try_get(0)?)
    }

    /// The jobs to load first, so that a large table does not delay their slots.
    pub(crate) async fn job_ids_due_soon(&self) -> Result<Vec<i64>> {
        let sql = "SELECT ARRAY(SELECT job_id FROM chime.progress WHERE next_run_at < (SELECT now() + interval '15 seconds')
                                ORDER BY next_run_at LIMIT 100000)";
        Ok(self.query_one(sql, &[]).await?.try_get(0)?)
    }

    pub(crate) async fn notify(&self, payload: &str) -> Result<()> {
        self.query("SELECT pg_catalog.pg_notify('chime', $1)", &[(&payload, Type::TEXT)]).await.map(drop)
    }
}
