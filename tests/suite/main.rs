//! Tests against a real PostgreSQL.

mod connections;
mod lifecycle;
mod private_server;
mod schedules;
mod support;
