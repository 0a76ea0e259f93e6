//! What the tests share: one private server, a database for each test, and nodes as real processes.

use std::time::Duration;

mod database;
pub(crate) mod process;
pub(crate) mod proxy;
mod roles;
pub(crate) mod scenes;
pub(crate) mod smtp;

pub(crate) use database::{Db, Sql, server};
pub(crate) use process::{NodeProcess, pgchime};
pub(crate) use proxy::{Mishap, Proxy};
pub(crate) use roles::Role;

/// Generous, because it only ever passes when a test is failing.
pub(crate) const DEADLINE: Duration = Duration::from_secs(60);

/// Polls until `probe` returns something, and panics with `what` at the deadline.
pub(crate) async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = tokio::time::Instant::now() + DEADLINE;
    loop {
        if let Some(found) = probe().await {
            return found;
        }
        assert!(tokio::time::Instant::now() < deadline, "timed out waiting for: {what}");
        tokio::time::sleep(Duration::from_millis(15)).await;
    }
}

#[track_caller]
pub(crate) fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in: {text}");
}
