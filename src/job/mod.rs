//! Definitions, policies, and what to do about due slots. No I/O.

mod context;
mod kind;
mod plan;
mod profile;
mod row;
pub(crate) mod script;
mod status;

pub use context::RunContext;
pub(crate) use context::idempotency_key;
pub use kind::JobKind;
pub(crate) use plan::{Look, Plan, Queued, Unrun, Wake, plan};
pub(crate) use profile::{Abilities, Profile};
pub(crate) use row::{CatchUp, Definition, JobRow, Occupancy, Overlap, Policy, Progress, Window};
pub use status::RunStatus;

/// An instant on the database's clock.
pub(crate) type Time = chrono::DateTime<chrono::Utc>;
