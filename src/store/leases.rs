//! A node's lease, and the takeover of others'.

use std::time::{Duration, Instant};

use tokio_postgres::types::{Json, Type};

use super::values::{Cells, Interval};
use super::{Result, Store};
use crate::job::{Abilities, Time};

pub(crate) struct Registration<'a> {
    pub abilities: &'a Abilities,
    pub name: &'a str,
    pub environment: Option<&'a str>,
    pub manual_only: bool,
    pub lease: Duration,
}

/// What a node says of itself with each heartbeat.
pub(crate) struct Pulse {
    pub applied_version: Option<i64>,
    pub listening: bool,
    pub draining: bool,
    pub running: usize,
}

/// What it hears back.
pub(crate) struct Beat {
    /// When the request left, and the database's time as it arrived.
    pub sent_at: Instant,
    pub read_at: Time,
    pub renewed: bool,
    pub peers: Vec<Abilities>,
    pub takeover_due: bool,
    pub runs_pending: bool,
    /// Runs of this node to stop, with the reason.
    pub cancels: Vec<(i64, String)>,
    /// The database was adopted by another environment.
    pub disowned: bool,
    pub schema_version: i32,
}

pub(crate) struct Swept {
    /// Ended runs that nobody has settled.
    pub ended: Vec<i64>,
    pub again: bool,
}

impl Store {
    /// Returns the environment that the database belongs to, if that keeps this node out.
    pub(crate) async fn register(&self, node: &Registration<'_>) -> Result<Option<String>> {
        let row = self
            .query_one(
                "SELECT chime.register_node($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)",
                &[
                    (&node.abilities.id, Type::INT8),
                    (&node.name, Type::TEXT),
                    (&env!("CARGO_PKG_VERSION"), Type::TEXT),
                    (&crate::schedule::zone_data_version(), Type::TEXT),
                    (&node.environment, Type::TEXT),
                    (&node.abilities.kinds, Type::TEXT_ARRAY),
                    (&node.abilities.handlers, Type::TEXT_ARRAY),
                    (&node.abilities.labels, Type::TEXT_ARRAY),
                    (&node.manual_only, Type::BOOL),
                    (&Interval::from(node.lease), Type::INTERVAL),
                ],
            )
            .await?;
        Ok(row.try_get(0)?)
    }

    pub(crate) async fn heartbeat(&self, node: i64, pulse: &Pulse) -> Result<Beat> {
        let client = self.checkout().await?;
        let params = [
            (&node as _, Type::INT8),
            (&pulse.applied_version as _, Type::INT8),
            (&pulse.listening as _, Type::BOOL),
            (&pulse.draining as _, Type::BOOL),
            (&(pulse.running as i32) as _, Type::INT4),
            (&chrono::Utc::now() as _, Type::TIMESTAMPTZ),
        ];
        let sent_at = Instant::now();
        let row = client
            .finish(client.query_typed_one("SELECT * FROM chime.heartbeat($1, $2, $3, $4, $5, $6)", &params))
            .await?;
        let mut cells = Cells::of(&row);
        Ok(Beat {
            sent_at,
            renewed: cells.take()?,
            read_at: cells.take()?,
            peers: cells.take::<Option<Json<_>>>()?.map(|peers| peers.0).unwrap_or_default(),
            takeover_due: cells.take()?,
            runs_pending: cells.take()?,
            cancels: cells.take::<Option<Json<_>>>()?.map(|cancels| cancels.0).unwrap_or_default(),
            disowned: cells.take()?,
            schema_version: cells.or_default()?,
        })
    }

    /// See `chime.sweep`.
    pub(crate) async fn sweep(&self, node: i64, unanswered: &[i64]) -> Result<Swept> {
        let row = self
            .query_one(
                "SELECT * FROM chime.sweep($1, $2)",
                &[(&node, Type::INT8), (&unanswered, Type::INT8_ARRAY)],
            )
            .await?;
        Ok(Swept { ended: row.try_get(0)?, again: row.try_get(1)? })
    }

    pub(crate) async fn leave(&self, node: i64, unanswered: &[i64]) -> Result<()> {
        self.query("SELECT chime.leave($1, $2)", &[(&node, Type::INT8), (&unanswered, Type::INT8_ARRAY)])
            .await
            .map(drop)
    }

    /// The first key of the advisory lock by which a backend shows which run it is executing.
    pub(crate) async fn run_tag_class(&self) -> Result<i32> {
        Ok(self.query_one("SELECT chime.tag_class('run')", &[]).await?.try_get(0)?)
    }
}
