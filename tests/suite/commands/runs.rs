use super::{assert_refused, firsts, json, ok, outcome};
use crate::support::{Db, NodeProcess, pgchime};

#[tokio::test]
async fn waiting_ends_as_the_last_attempt_of_every_shard_does() {
    let db = Db::new().await;
    let _node = db.node(&["--node-name", "n1"]).await;
    assert_eq!(firsts(&db, "nodes").await, "n1");
    ok(&db, "add|flaky|--max-attempts|2|--retry-backoff|0|-c|DO $$ BEGIN RAISE NOTICE 'got %', chime.args(); PERFORM 1 / (chime.attempt() - 1); END $$").await;
    let (code, out, _) = outcome(&db, "run-now|flaky|--wait|--args|12345678901234567890123").await;
    assert!(code == Some(0) && out.contains("got 12345678901234567890123"), "{code:?} {out}");

    ok(&db, "add|sharded|--shards|3|-c|SELECT 1 / (chime.shard() + chime.attempt() - 3)").await;
    let (code, _, err) = outcome(&db, "run-now|sharded|--wait").await;
    assert!(
        code == Some(1) && err.contains("division by zero") && err.lines().count() == 3,
        "{code:?} {err}"
    );

    let failed = firsts(&db, "runs|sharded|--status|failed").await;
    assert_eq!(json(&db, &format!("retry|{failed}|--wait")).await["attempt"], 2);
    assert_refused(&db, &format!("retry|{failed}"), "of the same slot succeeded").await;
    assert!(ok(&db, &format!("runs|--id|{failed}")).await.contains("error\tdivision by zero"));
}

#[tokio::test]
async fn waiting_without_a_node_says_so_and_can_time_out() {
    let db = Db::new().await;
    ok(&db, "add|j|-c|SELECT").await;
    let (code, out, err) = outcome(&db, "run-now|j").await;
    assert!(code == Some(0) && out == "1\n" && err.contains("pgchime run"), "{out} {err}");
    assert_eq!(outcome(&db, "run-now|j|--timeout|50ms").await.0, Some(124));
    assert_eq!(ok(&db, "cancel|1").await, "run 1 cancelled\n");
    assert_eq!(json(&db, "cancel|1").await["cancelled"], false);
}

#[tokio::test]
async fn a_jobs_runs_are_found_after_a_rename_and_after_a_hard_delete() {
    let db = Db::new().await;
    db.exec(
        "INSERT INTO chime.cron_jobs (name, command) VALUES ('old', 'SELECT'), ('other', 'SELECT');
         SELECT chime.run_now('old'), chime.run_now('other');
         UPDATE chime.cron_jobs SET name = 'new' WHERE name = 'old';
         SELECT chime.run_now('new'), chime.run_now('new'), chime.cancel(3), chime.cancel(2)",
    )
    .await;
    for (line, ids) in [
        ("runs", "4 3 2 1"),
        ("runs|new", "4 3 1"),
        ("runs|new|--before|4|-n|1", "3"),
        ("runs|new|--after|1", "3 4"),
        ("runs|new|--status|pending", "4 1"),
        ("runs|--status|Cancelled,timed-out,cancelled", "3 2"),
        ("runs|--status|succeeded,pending", "4 1"),
    ] {
        assert_eq!(firsts(&db, line).await, ids, "{line}");
    }
    db.exec("DELETE FROM chime.cron_jobs").await;
    assert_eq!(firsts(&db, "runs|other").await, "2");
}

#[tokio::test]
async fn following_misses_neither_a_late_commit_nor_a_change_of_status() {
    let db = Db::new().await;
    db.exec("INSERT INTO chime.cron_jobs (name, command) VALUES ('j', 'SELECT'), ('other', 'SELECT')").await;
    let (early, late) = (db.session().await, db.session().await);
    early.exec("BEGIN; SELECT chime.run_now('j')").await;
    db.exec("SELECT chime.run_now('j')").await;
    let follower = NodeProcess::spawn(pgchime().env("DATABASE_URL", &db.url).args(["runs", "j", "--follow"]));
    follower.logged("2\tj").await;

    late.exec("BEGIN; SELECT chime.run_now('j')").await;
    db.exec("SELECT chime.run_now('other'), chime.run_now('j')").await;
    follower.logged("5\tj").await;
    // Past the time for which an absent id is watched whatever transactions are open.
    late.exec("SELECT pg_sleep(2.6); COMMIT").await;
    follower.logged("3\tj").await;
    early.exec("COMMIT").await;
    follower.logged("1\tj").await;
    db.exec("SELECT chime.cancel(2)").await;
    follower.logged("cancelled").await;

    let log = follower.log();
    let cells = log.lines().map(|line| line.split('\t').collect::<Vec<_>>());
    let seen: Vec<_> = cells.map(|cells| format!("{} {}", cells[0], cells[4])).collect();
    assert_eq!(seen, ["2 pending", "5 pending", "3 pending", "1 pending", "2 cancelled"]);
}
