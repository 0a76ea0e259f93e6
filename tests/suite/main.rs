//! Tests against a real PostgreSQL.

mod access;
mod alerts;
#[cfg(all(feature = "agent", feature = "web"))]
mod agents;
mod cluster;
mod commands;
mod connections;
mod following;
mod handlers;
mod http_jobs;
mod lifecycle;
mod logins;
mod moving;
mod operations;
mod policies;
mod private_server;
mod schedules;
mod shell_jobs;
mod sql_jobs;
mod start_and_stop;
mod support;
mod table;
#[cfg(feature = "web")]
mod web;
