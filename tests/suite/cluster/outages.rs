//! A database that stalls, restarts, crashes or fails over.

use pgchime::connect::PrivateServer;

use super::*;
use crate::support::{Db, Proxy};

/// Without fsync, a commit still survives the server's crash, though not the machine's.
async fn own_server() -> (PrivateServer, Db) {
    let server = PrivateServer::builder().tcp(true).setting("fsync", "off").start().await.unwrap();
    let db = Db::empty_on(&server).await.migrate().await;
    (server, db)
}

#[tokio::test]
async fn nodes_ride_out_a_restart_and_a_crash() {
    let (server, db) = own_server().await;
    let _nodes = tokio::join!(db.node(&["--node-name=n"]), db.node(&["--node-name=n"]));
    add_tickers(&db, 4).await;
    let command = hanging_increment(&db).await;

    for (job, count) in [("restart", "1"), ("crash", "2")] {
        let sql = db.session().await;
        run_once(&sql, job, command, "").await;
        until_waiting(&sql, "PgSleep", 1).await;
        if job == "crash" {
            server.crash().await.unwrap();
        }
        server.restart().await.unwrap();

        let sql = db.session().await;
        until_runs(&sql, job, "lost@n succeeded@n").await;
        assert_eq!(sql.text("SELECT n FROM counter").await, count);
        assert_ticking(&sql).await;
    }
}

#[tokio::test]
async fn a_slot_during_a_stall_is_late_and_not_lost() {
    let stall_with = async |lease: &str, stall_is_over: &str| {
        let db = Db::new().await;
        let proxy = Proxy::to(&db.url).await;
        let _node = node_at(&proxy.url, &[lease]).await;
        add_tickers(&db, 2).await;
        assert_ticking(&db).await;
        proxy.stall();
        run_once(&db, "once", "SELECT", "").await;
        db.until(stall_is_over).await;
        proxy.resume();
        db.until_text("SELECT state FROM chime.job_status WHERE name = 'once'", "done").await;
        assert_ticking(&db).await;
    };
    tokio::join!(
        stall_with("--lease=1m", "SELECT now() - max(slot) > '1.5 s' FROM ticks"),
        stall_with(SHORT_LEASE, "SELECT count(*) = 0 FROM chime.nodes"),
    );
}

#[tokio::test]
async fn nodes_follow_a_promotion_during_a_run() {
    let (primary, db) = own_server().await;
    let standby = PrivateServer::builder().tcp(true).standby_of(&primary).start().await.unwrap();
    let [old, new] = [&primary, &standby].map(|server| format!("127.0.0.1:{}", server.port()));
    let standby_url = db.url.replace(&old, &new);

    let waiting = spawn_node(&standby_url, &["--node-name=waiting", "--label=waiting"]);
    let _following =
        node_at(&db.url.replace(&old, &format!("{new},{old}")), &["--node-name=n", "--label=following"])
            .await;
    waiting.logged("read-only standby").await;
    add_tickers(&db, 4).await;
    run_once(&db, "long", hanging_increment(&db).await, ", run_on => 'following'").await;
    until_waiting(&db, "PgSleep", 1).await;
    assert_ticking(&db).await;
    assert_eq!(waiting.log().lines().count(), 1, "a waiting node says so once");

    // A clean stop sends the standby everything first.
    primary.stop().await.unwrap();
    standby.promote().await.unwrap();
    let sql = Sql::connect(&standby_url).await;
    until_runs(&sql, "long", "lost@n succeeded@n").await;
    run_once(&sql, "afterwards", "SELECT", ", run_on => 'waiting'").await;
    until_runs(&sql, "afterwards", "succeeded@waiting").await;
    assert_ticking(&sql).await;
    assert_eq!(sql.text("SELECT n FROM counter").await, "1");
}
