//! Tests against a real PostgreSQL.

mod access;
#[cfg(all(feature = "agent", feature = "web"))]
mod agents;
mod alerts;
mod cluster;
mod commands;
mod connections;
#[cfg(feature = "web")]
mod dev;
mod following;
mod handlers;
mod http_jobs;
mod lifecycle;
mod logins;
mod manual;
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
