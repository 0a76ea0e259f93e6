use chrono::{DateTime, Utc};
use serde::Serialize;
use serde_json::value::RawValue;

use super::Time;

/// What a run is told about itself, whatever its kind.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RunContext {
    /// The job's name.
    pub job_name: String,
    /// The id in `chime.runs`.
    pub run_id: i64,
    /// The slot, without jitter.
    pub scheduled_for: DateTime<Utc>,
    /// The latest earlier slot at which this shard succeeded.
    pub last_success_slot: Option<DateTime<Utc>>,
    /// Counts from 1.
    pub attempt: i32,
    /// This run's share of the slot, from 0.
    pub shard: i32,
    /// How many shards the slot has.
    pub shards: i32,
    /// `task_data.args`, or what `run_now` was given; `{}` when there are none. Kept as JSON text, so that
    /// large numbers arrive unrounded.
    pub args: Box<RawValue>,
    /// The same for every retry, repair and backfill of this slot and shard.
    pub idempotency_key: String,
}

/// A UUID that depends on the job, slot and shard alone, and on `series` for a manual run or a rerun.
/// The job's creation time keeps apart jobs that share an id: in two databases, or after a `TRUNCATE`.
pub(crate) fn idempotency_key(job_id: i64, created_at: Time, slot: Time, shard: i32, series: i64) -> String {
    let parts = [job_id, created_at.timestamp_micros(), slot.timestamp_micros(), shard.into(), series];
    let digest = ring::digest::digest(&ring::digest::SHA256, parts.map(i64::to_be_bytes).as_flattened());
    let bytes = *digest.as_ref().first_chunk().expect("SHA-256 has 32 bytes");
    uuid::Builder::from_custom_bytes(bytes).into_uuid().to_string()
}
