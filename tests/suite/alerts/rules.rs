use super::{QUICK, with_channel};

#[tokio::test]
async fn three_failures_are_one_alert_and_one_recovery_from_all_nodes_together() {
    let (db, hook) = with_channel().await;
    db.exec("INSERT INTO chime.alert_rules (channel, failures_in_a_row) VALUES ('ops', 3)").await;
    let _nodes = tokio::join!(db.node(&QUICK), db.node(&QUICK), db.node(&QUICK));
    db.exec("SELECT chime.schedule('j', '@every 100ms', 'SELECT 1 / up FROM switch')").await;
    db.until("SELECT failures_in_a_row >= 6 FROM chime.job_status").await;
    let alert = hook.received(1).await.remove(0).body;
    assert_eq!(
        [&alert["event"], &alert["condition"], &alert["job_name"]],
        ["alert", "failures_in_a_row", "j"]
    );
    assert!(alert["detail"].as_str().unwrap().contains("division by zero"), "{alert}");

    db.exec("UPDATE switch SET up = 1").await;
    assert_eq!(hook.received(2).await[1].body["event"], "recovery");
    assert_eq!(hook.summaries(&db).await.len(), 2);
}

#[tokio::test]
async fn a_failing_shard_is_not_hidden_by_those_that_succeed() {
    let (db, hook) = with_channel().await;
    db.exec("INSERT INTO chime.alert_rules (channel, failures_in_a_row) VALUES ('ops', 3)").await;
    let _node = db.node(&QUICK).await;
    db.exec("SELECT chime.schedule('j', '@every 100ms', 'SELECT 1 / (up + chime.shard()) FROM switch', shards => 3)").await;
    db.until("SELECT failures_in_a_row >= 5 AND last_success_at IS NULL FROM chime.job_status").await;
    assert_eq!(hook.received(1).await[0].body["event"], "alert");

    db.exec("UPDATE switch SET up = 1").await;
    assert_eq!(hook.received(2).await[1].body["event"], "recovery");
    db.until("SELECT failures_in_a_row = 0 AND last_success_at IS NOT NULL FROM chime.job_status").await;
}

#[tokio::test]
async fn streaks_that_begin_and_end_between_two_looks_are_each_told() {
    let (db, hook) = with_channel().await;
    db.exec(
        "INSERT INTO chime.cron_jobs (name, command, max_attempts, retry_backoff)
         VALUES ('j', 'SELECT 1 / chime.args()::integer', 2, '0'), ('unwatched', 'SELECT 1 / 0', 1, '0');
         INSERT INTO chime.alert_rules (channel, job, failures_in_a_row) VALUES ('ops', 'j', 2);
         UPDATE chime.cron_jobs SET name = 'renamed' WHERE name = 'j'",
    )
    .await;
    let no_looks = db.session().await;
    no_looks.exec("SELECT pg_advisory_lock(chime.tag_class('alerts'), 0)").await;
    let _node = db.node(&QUICK).await;
    // The lone failure has two attempts, which count as one.
    for args in ["0", "0", "1", "0", "1", "0", "0", "0", "1"] {
        db.exec(&format!("SELECT chime.run_now('renamed', args => '{args}'), chime.run_now('unwatched')"))
            .await;
        db.until("SELECT NOT EXISTS (SELECT FROM chime.active_runs)").await;
    }
    drop(no_looks);
    hook.received(4).await;
    let streak =
        ["job \"renamed\" has failed 2 times in a row", "job \"renamed\" has succeeded again after failing"];
    assert_eq!(hook.summaries(&db).await, [streak, streak].concat());
}

#[tokio::test]
async fn a_streak_that_is_settled_together_with_its_success_is_told() {
    let (db, hook) = with_channel().await;
    db.exec(
        "SELECT chime.schedule('j', NULL, 'SELECT');
         INSERT INTO chime.alert_rules (channel, failures_in_a_row) VALUES ('ops', 2)",
    )
    .await;
    let _node = db.node(&QUICK).await;
    // What a node leaves when it dies before it has settled its runs.
    db.exec(
        "INSERT INTO chime.active_runs (job_id, job_name, scheduled_for, finished_at, status)
         SELECT 1, 'j', now() + n * interval '1 ms', now() + n * interval '1 ms', status
         FROM unnest('{failed,succeeded,failed,timed_out,failed,succeeded}'::text[]) WITH ORDINALITY r (status, n);
         SELECT chime.settle_runs(0, ARRAY(SELECT id FROM chime.active_runs), '{}')",
    )
    .await;
    hook.received(2).await;
    assert_eq!(
        hook.summaries(&db).await,
        ["job \"j\" has failed 2 times in a row", "job \"j\" has succeeded again after failing"]
    );
}

#[tokio::test]
async fn no_success_covers_a_job_that_hangs_and_one_that_no_node_can_run() {
    let (db, hook) = with_channel().await;
    let blocker = db.session().await;
    blocker.exec("SELECT pg_advisory_lock(1)").await;
    let _node = db.node(&QUICK).await;
    db.exec(
        "INSERT INTO chime.cron_jobs (name, every, command, overlap, run_on, enabled) VALUES
             ('hung', '300 ms', 'SELECT pg_advisory_xact_lock(1)', 'skip', NULL, true),
             ('homeless', '300 ms', 'SELECT', 'queue', 'gpu', true),
             ('paused', '300 ms', 'SELECT', 'queue', NULL, false),
             ('daily', '1 day', 'SELECT', 'queue', NULL, true);
         INSERT INTO chime.alert_rules (channel, periods_without_success) VALUES ('ops', 3)",
    )
    .await;
    hook.received(2).await;
    let told = "SELECT job_name, summary, a.created_at >= j.created_at + 4 * j.every, detail LIKE '%\"gpu\"%'
                FROM chime.alerts a JOIN chime.cron_jobs j ON j.id = a.job_id ORDER BY job_name";
    assert_eq!(
        db.rows(told).await,
        ["homeless|has had no success for 3 periods|t|t", "hung|has had no success for 3 periods|t|f"]
    );
    drop(blocker);
    let recovery = hook.received(3).await.remove(2).body;
    assert_eq!([&recovery["event"], &recovery["job_name"]], ["recovery", "hung"]);
}

#[tokio::test]
async fn a_long_run_is_told_once_and_recovers_when_it_succeeds() {
    let (db, hook) = with_channel().await;
    let blocker = db.session().await;
    blocker.exec("SELECT pg_advisory_lock(1)").await;
    db.exec(
        "SELECT chime.schedule('j', NULL, 'SELECT pg_advisory_xact_lock(chime.args()::integer)', max_instances => 2);
         INSERT INTO chime.alert_rules (channel, job, running_longer_than) VALUES ('ops', 'j', '1 second');
         SELECT chime.run_now('j', args => '1')",
    )
    .await;
    let _node = db.node(&QUICK).await;
    assert_eq!(hook.received(1).await[0].body["run_id"], 1);
    db.exec("SELECT chime.run_now('j', args => '2')").await;
    db.until("SELECT last_success_at IS NOT NULL FROM chime.progress").await;
    assert_eq!(hook.summaries(&db).await, ["job \"j\" has been running for more than 00:00:01"]);
    drop(blocker);
    db.until_text("SELECT event FROM chime.alerts WHERE event <> 'test' ORDER BY id", "alert\nrecovery")
        .await;
}

#[tokio::test]
async fn a_bad_rule_or_channel_fails_its_write_without_repeating_a_url() {
    let (db, _hook) = with_channel().await;
    db.exec("SELECT chime.schedule('report', NULL, 'SELECT')").await;
    let channel = "alert_channels (name, kind, target, headers) VALUES";
    let rule = "alert_rules (channel, job, failures_in_a_row, running_longer_than) VALUES";
    for (table, row, expected) in [
        (channel, "'c', 'slak', 'https://x', NULL", "Did you mean \"slack\"?"),
        (channel, "'c', '', 'hooks.example/hunter2', NULL", "no HTTP URL"),
        (channel, "'c', 'email', 'https://x/hunter2', NULL", "no mail address"),
        (channel, "'c', 'email', 'a@example.com, b.example.com', NULL", "\"b.example.com\" in target"),
        (channel, "'c', 'slack', '$secret(a/hunter2)', NULL", "Write $secret(NAME)"),
        (channel, "'c', NULL, 'https://x', '{\"A\": \"hunter2\\nB: c\"}'", "header \"A\""),
        (rule, "'opps', NULL, 1, NULL", "Did you mean \"ops\"?"),
        (rule, "'ops', 'reprot', 1, NULL", "Did you mean \"report\"?"),
        (rule, "'ops', NULL, NULL, NULL", "no condition"),
        (rule, "'ops', NULL, 0, NULL", "1 or more"),
        (rule, "'ops', NULL, NULL, '-1 hour'", "out of range"),
    ] {
        let error = db.error(&format!("INSERT INTO chime.{table} ({row})")).await.to_string();
        assert!(error.contains(expected) && !error.contains("hunter2"), "{row}: {error}");
    }
    db.exec(&format!(
        "INSERT INTO chime.{channel} (' c ', ' Email', 'a@example.com; b@example.com\n', NULL)"
    ))
    .await;
    db.exec(&format!("INSERT INTO chime.{rule} ('c ', '', 1, NULL)")).await;
}

#[tokio::test]
async fn failures_leave_no_trace_while_no_rule_asks_for_them() {
    let (db, _hook) = with_channel().await;
    let _node = db.node(&["--reconcile-interval", "1h"]).await;
    db.exec("SELECT chime.schedule('j', NULL, 'SELECT 1 / 0')").await;
    db.run_now("j").await;
    db.until("SELECT failures_in_a_row = 1 FROM chime.job_status").await;
    assert_eq!(db.text("SELECT count(*), chime.detect_alerts(0) FROM chime.alert_failures").await, "0|f");
}
