//! What agents, MCP, the dashboard and the command line share.

pub(crate) mod doctor;
#[cfg(feature = "agent")]
mod scheduling;
#[cfg(feature = "agent")]
mod toolset;
pub(crate) mod why;

#[cfg(feature = "agent")]
pub(crate) use {scheduling::*, toolset::*};
