//! A job scheduler whose source of truth is a PostgreSQL table.

pub mod connect;
pub mod schedule;
#[cfg(feature = "web")]
pub mod web;

mod job;
mod kinds;
mod node;
mod registry;
mod store;
mod sync;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;

pub use job::{JobKind, RunContext, RunStatus};
pub use kinds::handler::{Context, HandlerResult, Transaction};
pub use node::{Health, Node, NodeBuilder, RunEvent};
pub use store::Error;
