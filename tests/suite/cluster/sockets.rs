//! Connections that drop or go silent while the node and the server are well.

use futures::future::join_all;

use super::*;
use crate::support::{Db, Mishap, Proxy};

#[tokio::test]
async fn a_silent_socket_of_any_kind_is_replaced() {
    let silence = async |application: &str| {
        let db = Db::new().await;
        let proxy = Proxy::to(&db.url).await;
        let node = node_at(&proxy.url, &["--lease=6s", "--reconcile-interval=500ms"]).await;
        add_tickers(&db, 1).await;
        assert_ticking(&db).await;
        db.until("SELECT listening FROM chime.nodes").await;
        let lease = db.text("SELECT id FROM chime.nodes").await;

        assert!(proxy.silence(application) > 0, "no connection is named {application}");
        let since = db.text("SELECT clock_timestamp()").await;
        run_once(&db, "edit", "SELECT", "").await;
        db.until_text("SELECT state FROM chime.job_status WHERE name = 'edit'", "done").await;
        if application == "pgchime listener" {
            node.logged("went silent").await;
            db.until(&format!(
                "SELECT count(*) > 0 FROM pg_stat_activity
                 WHERE datname = current_database() AND application_name = '{application}' AND backend_start > '{since}'"
            ))
            .await;
        }
        db.until(&format!(
            "SELECT listening AND last_seen_at > '{since}'::timestamptz + '1 s' FROM chime.nodes"
        ))
        .await;
        assert_ticking(&db).await;
        assert_eq!(db.text("SELECT id FROM chime.nodes").await, lease, "{application}");

        // What was stuck in the sockets arrives after all.
        proxy.resume();
        assert_ticking(&db).await;
    };
    join_all(["pgchime", "pgchime heartbeat", "pgchime job", "pgchime listener"].map(silence)).await;
}

#[tokio::test]
async fn every_run_ends_when_the_connection_drops_at_each_change_of_its_state() {
    let drop_with = async |mishap| {
        let db = Db::new().await;
        let proxy = Proxy::to(&db.url).await;
        let _node = node_at(&proxy.url, &["--sql-connections=2"]).await;
        let statements = [
            "chime.record_plans",
            "chime.offer_runs",
            "chime.start_slots",
            "chime.start_runs",
            "BEGIN",
            "chime.commit_run",
            "chime.run_batch",
            "chime.cut_batch",
            "chime.finish_runs",
            "chime.settle_runs",
        ];
        let traps = statements.map(|text| proxy.trap(text, mishap));
        add_tickers(&db, 8).await;
        db.exec("UPDATE chime.cron_jobs SET timeout = '1 hour' WHERE name = 'tick-1'").await;
        for trap in traps {
            trap.sprung().await;
        }
        assert_ticking(&db).await;
        let now = db.text("SELECT clock_timestamp()").await;
        db.until_text(
            &format!("SELECT * FROM chime.runs WHERE scheduled_for < '{now}' AND finished_at IS NULL"),
            "",
        )
        .await;
    };
    join_all([Mishap::RequestLost, Mishap::ReplyLost].map(drop_with)).await;
}

#[tokio::test]
async fn a_lost_reply_to_commit_or_to_a_start_costs_no_attempt() {
    let db = Db::new().await;
    db.exec("CREATE TABLE hits (job text DEFAULT chime.job_name())").await;
    let proxy = Proxy::to(&db.url).await;
    let _node = node_at(&proxy.url, &["--node-name=a"]).await;
    for (job, statement) in [("ending", "COMMIT"), ("start", "chime.start_slots")] {
        let trap = proxy.trap(statement, Mishap::ReplyLost);
        run_once(&db, job, "INSERT INTO hits DEFAULT VALUES", ", on_crash => 'fail'").await;
        trap.sprung().await;
        // Once the run is settled, the node has had its say.
        db.until(&format!("SELECT count(*) > 0 FROM ONLY chime.runs WHERE job_name = '{job}'")).await;
        until_runs(&db, job, "succeeded@a").await;
    }
    assert_eq!(db.text("SELECT count(*) FROM hits").await, "2");
}

#[tokio::test]
async fn a_run_that_timed_out_while_cut_off_does_not_keep_its_locks() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db.url).await;
    let _node = node_at(&proxy.url, &["--node-name=a"]).await;
    // A job can catch a cancel, so everything hangs on the request to end its backend.
    let trap = proxy.trap("chime.end_run_backend", Mishap::RequestLost);
    let stubborn =
        "DO $$ BEGIN PERFORM pg_sleep(600); EXCEPTION WHEN query_canceled THEN PERFORM pg_sleep(600); END $$";
    run_once(&db, "stubborn", stubborn, ", timeout => '1 s'").await;
    trap.sprung().await;
    until_runs(&db, "stubborn", "timed_out@a").await;
    until_waiting(&db, "PgSleep", 0).await;
}

#[tokio::test]
async fn a_command_that_arrives_after_its_takeover_does_not_keep_its_locks() {
    let db = Db::new().await;
    db.exec("CREATE TABLE counter AS SELECT 0 AS n").await;
    let proxy = Proxy::to(&db.url).await;
    let a = node_at(&proxy.url, &["--node-name=a", SHORT_LEASE]).await;
    let trap = proxy.trap("BEGIN", Mishap::Held);
    run_once(&db, "late", "UPDATE counter SET n = n + 1", "").await;
    trap.sprung().await;
    a.signal(nix::sys::signal::Signal::SIGSTOP);
    let sessions =
        "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'pgchime job'";
    let pids = db.rows(&format!("SELECT pid {sessions}")).await;
    let _b = db.node(&["--node-name=b"]).await;
    until_runs(&db, "late", "lost@a succeeded@b").await;

    // The command now opens a transaction that its frozen node will never end.
    proxy.resume();
    db.until(&format!("SELECT count(*) < {} {sessions} AND pid IN ({})", pids.len(), pids.join(", "))).await;
    assert_eq!(db.text("UPDATE counter SET n = n RETURNING n").await, "1");
}
