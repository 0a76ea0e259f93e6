//! Tests against a real PostgreSQL.

mod connections;
mod private_server;
mod schedules;
