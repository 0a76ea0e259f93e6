//! Nodes that die, freeze or stop.

use nix::sys::signal::Signal::{self, SIGCONT, SIGKILL, SIGSTOP, SIGTERM};

use super::*;
use crate::support::{Db, Mishap, Proxy};

/// Signals node `a` during two runs, while node `b` is in a long one. Returns both nodes.
async fn take_over_after(db: &Db, signal: Signal) -> [NodeProcess; 2] {
    let (a, b) = tokio::join!(
        db.node(&["--node-name=a", "--label=a", SHORT_LEASE]),
        db.node(&["--node-name=b", "--label=b"])
    );
    db.exec("SELECT pg_advisory_lock(1)").await;
    run_once(db, "healthy", AT_GATE, ", run_on => 'b'").await;
    run_once(db, "retried", hanging_increment(db).await, ", run_on => 'a', retry_backoff => '1 hour'").await;
    let at_most_once = ", run_on => 'a', on_crash => 'fail', max_attempts => 5, retry_backoff => '0'";
    run_once(db, "dropped", "SELECT pg_sleep(600)", at_most_once).await;
    until_waiting(db, "PgSleep", 2).await;
    until_waiting(db, "advisory", 1).await;
    db.exec("UPDATE chime.cron_jobs SET run_on = 'b'").await;
    let lease_until = db.text("SELECT lease_until FROM chime.nodes WHERE name = 'a'").await;
    a.signal(signal);

    // The retry needs the row that the first attempt's backend has locked.
    until_runs(db, "retried", "lost@a succeeded@b").await;
    until_waiting(db, "PgSleep", 0).await;
    until_runs(db, "dropped", "lost@a").await;
    assert_eq!(db.text("SELECT n FROM counter").await, "1");
    assert_eq!(db.text("SELECT name FROM chime.nodes").await, "b");
    let lost =
        format!("SELECT DISTINCT finished_at > '{lease_until}', error FROM chime.runs WHERE status = 'lost'");
    assert_eq!(db.text(&lost).await, r#"t|node "a" stopped or lost its lease during the run"#);

    db.exec("SELECT pg_advisory_unlock(1)").await;
    until_runs(db, "healthy", "succeeded@b").await;
    [a, b]
}

#[tokio::test]
async fn a_killed_nodes_runs_are_taken_over_and_their_locks_freed() {
    take_over_after(&Db::new().await, SIGKILL).await;
}

#[tokio::test]
async fn a_frozen_node_is_taken_over_and_rejoins_when_it_wakes() {
    let db = Db::new().await;
    let [a, _b] = take_over_after(&db, SIGSTOP).await;
    a.signal(SIGCONT);
    run_once(&db, "afterwards", "SELECT", ", run_on => 'a'").await;
    until_runs(&db, "afterwards", "succeeded@a").await;
    until_runs(&db, "retried", "lost@a succeeded@b").await;
    assert_eq!(db.text("SELECT n FROM counter").await, "1");
}

#[tokio::test]
async fn results_that_arrive_after_a_takeover_are_refused() {
    let db = Db::new().await;
    // As for a backend that the owner may not end, such as another role's: only the fence is left.
    db.exec("CREATE OR REPLACE FUNCTION chime.end_backend(pid integer) RETURNS void LANGUAGE sql AS ''")
        .await;
    db.exec("CREATE TABLE hits (attempt int DEFAULT chime.attempt())").await;
    let proxy = Proxy::to(&db.url).await;
    let mut a = node_at(&proxy.url, &["--node-name=a", SHORT_LEASE]).await;
    let traps = ["chime.commit_run", "chime.finish_runs"].map(|text| proxy.trap(text, Mishap::Held));
    run_once(&db, "fenced", "INSERT INTO hits DEFAULT VALUES", "").await;
    run_once(&db, "unfenced", "SELECT", r#", task_data => '{"transaction": false}'"#).await;
    for trap in traps {
        trap.sprung().await;
    }
    a.kill().await;
    let _b = db.node(&["--node-name=b"]).await;
    let taken_over = async || {
        for job in ["fenced", "unfenced"] {
            until_runs(&db, job, "lost@a succeeded@b").await;
        }
    };
    taken_over().await;

    proxy.resume();
    let late =
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND state LIKE 'idle in%'";
    db.until_text(late, "0").await;
    taken_over().await;
    assert_eq!(db.text("SELECT attempt FROM hits").await, "2");
}

#[tokio::test]
async fn a_run_that_is_always_lost_is_retried_three_times() {
    let db = Db::new().await;
    let _node = db.node(&["--node-name=a"]).await;
    run_once(&db, "doomed", "SELECT pg_terminate_backend(pg_backend_pid())", ", max_attempts => 9").await;
    db.until_text("SELECT state FROM chime.job_status", "failed").await;
    until_runs(&db, "doomed", "lost@a lost@a lost@a lost@a").await;
}

#[tokio::test]
async fn a_stopping_node_hands_over_without_waiting_for_its_lease() {
    let db = Db::new().await;
    let mut a = db.node(&["--node-name=a", "--lease=1h", "--shutdown-grace=1s"]).await;
    run_once(&db, "too-long", hanging_increment(&db).await, "").await;
    until_waiting(&db, "PgSleep", 1).await;
    add_tickers(&db, 8).await;
    let _b = db.node(&["--node-name=b"]).await;
    assert_ticking(&db).await;

    a.stop().await;
    assert_eq!(db.text("SELECT name FROM chime.nodes").await, "b");
    until_runs(&db, "too-long", "lost@a succeeded@b").await;
    assert_ticking(&db).await;
    assert_eq!(db.text("SELECT job_name FROM chime.runs WHERE status = 'lost'").await, "too-long");
}

#[tokio::test]
async fn a_draining_node_keeps_its_lease_through_a_longer_run() {
    let db = Db::new().await;
    let mut a = db.node(&["--node-name=a", SHORT_LEASE, "--shutdown-grace=5m"]).await;
    db.exec("SELECT pg_advisory_lock(1)").await;
    run_once(&db, "long", AT_GATE, "").await;
    until_waiting(&db, "advisory", 1).await;
    a.signal(SIGTERM);
    db.until("SELECT draining FROM chime.nodes").await;
    let lease_until = db.text("SELECT lease_until FROM chime.nodes").await;

    run_once(&db, "new", "SELECT", "").await;
    let _b = db.node(&["--node-name=b"]).await;
    db.until(&format!("SELECT last_seen_at > '{lease_until}' FROM chime.nodes WHERE name = 'a'")).await;
    db.exec("SELECT pg_advisory_unlock(1)").await;
    assert!(a.exited().await.success());
    until_runs(&db, "long", "succeeded@a").await;
    until_runs(&db, "new", "succeeded@b").await;
}

#[tokio::test]
async fn nodes_with_one_name_leave_each_other_alone() {
    let db = Db::new().await;
    let _first = db.node(&["--node-name=twin"]).await;
    db.exec("SELECT pg_advisory_lock(1)").await;
    run_once(&db, "long", AT_GATE, "").await;
    until_waiting(&db, "advisory", 1).await;
    let mut second = db.node(&["--node-name=twin"]).await;
    add_tickers(&db, 8).await;
    assert_ticking(&db).await;
    assert_eq!(db.rows("SELECT name FROM chime.nodes").await, ["twin", "twin"]);

    second.stop().await;
    assert_ticking(&db).await;
    db.exec("SELECT pg_advisory_unlock(1)").await;
    until_runs(&db, "long", "succeeded@twin").await;
}
