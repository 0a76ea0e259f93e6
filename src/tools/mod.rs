//! What agents, MCP, the dashboard and the command line share.

pub(crate) mod doctor;
pub(crate) mod why;
