//! Tests against a real PostgreSQL.

mod cluster;
mod connections;
mod handlers;
mod lifecycle;
mod private_server;
mod schedules;
mod support;
