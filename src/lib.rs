//! A job scheduler whose source of truth is a PostgreSQL table.

pub mod connect;

pub mod schedule;
