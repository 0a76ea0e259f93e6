//! The live nodes, and which environment's they are, for the front ends.

use chrono::{DateTime, Utc};
use serde::Serialize;
use tokio_postgres::types::Type;

use super::Store;
use super::request_error::Answer;
use super::values::{Cells, Interval};

/// A row of `chime.nodes`.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "web", derive(utoipa::ToSchema))]
pub(crate) struct LiveNode {
    pub id: i64,
    pub name: String,
    pub version: String,
    pub environment: Option<String>,
    pub applied_version: Option<i64>,
    /// Whether it has applied every committed edit.
    pub up_to_date: bool,
    pub listening: bool,
    pub draining: bool,
    pub manual_only: bool,
    pub running: i32,
    pub kinds: Vec<String>,
    pub handlers: Vec<String>,
    pub labels: Vec<String>,
    pub clock_skew: Option<Interval>,
    pub started_at: DateTime<Utc>,
    pub last_seen_at: DateTime<Utc>,
}

impl Store {
    pub(crate) async fn live_nodes(&self) -> Answer<Vec<LiveNode>> {
        let select = "SELECT id, name, version, environment, applied_version, applied_version = chime.global_version(), listening,
                             draining, manual_only, running, kinds, handlers, labels, clock_skew, started_at, last_seen_at
                      FROM chime.nodes ORDER BY name, started_at";
        let read = |row| {
            let mut cells = Cells::of(row);
            Ok(LiveNode {
                id: cells.take()?,
                name: cells.take()?,
                version: cells.take()?,
                environment: cells.take()?,
                applied_version: cells.take()?,
                up_to_date: cells.or_default()?,
                listening: cells.take()?,
                draining: cells.take()?,
                manual_only: cells.take()?,
                running: cells.take()?,
                kinds: cells.take()?,
                handlers: cells.take()?,
                labels: cells.take()?,
                clock_skew: cells.take()?,
                started_at: cells.take()?,
                last_seen_at: cells.take()?,
            })
        };
        let rows = self.query(select, &[]).await?;
        rows.iter().map(read).collect()
    }

    pub(crate) async fn has_node_for(&self, job_id: i64) -> Answer<bool> {
        let select = "SELECT EXISTS (SELECT FROM chime.cron_jobs j, chime.nodes n
                                     WHERE j.id = $1 AND chime.can_run(n.kinds, n.handlers, n.labels, j.kind, j.command, j.run_on))";
        Ok(self.query_one(select, &[(&job_id, Type::INT8)]).await?.try_get(0)?)
    }

    /// Gives the database to the nodes of an environment, or to any node.
    pub(crate) async fn adopt(&self, environment: Option<&str>) -> Answer<()> {
        self.query("SELECT chime.adopt($1)", &[(&environment, Type::TEXT)]).await?;
        Ok(())
    }
}
