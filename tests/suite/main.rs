//! Tests against a real PostgreSQL.

mod cluster;
mod connections;
mod following;
mod handlers;
mod lifecycle;
mod policies;
mod operations;
mod private_server;
mod schedules;
mod sql_jobs;
mod start_and_stop;
mod support;
mod table;
