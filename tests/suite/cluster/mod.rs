//! Several nodes, and one fault at a time. The `faults` target mixes them at random.

mod clocks;
mod outages;
mod pooler;
mod races;
mod sockets;
mod takeover;

use crate::support::scenes::*;
use crate::support::{NodeProcess, Sql, pgchime};

/// For a node that is going to die. Survivors keep the default, which a busy machine cannot make them lose.
const SHORT_LEASE: &str = "--lease=2s";
/// Blocks a job for as long as the test holds advisory lock 1.
const AT_GATE: &str = "SELECT pg_advisory_xact_lock_shared(1)";
