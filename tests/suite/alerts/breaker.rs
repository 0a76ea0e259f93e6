use super::with_channel;

/// Slots between the first and the last that have no row, or more than one.
const UNACCOUNTED: &str = "SELECT round(extract(epoch FROM max(coalesce(scheduled_through, scheduled_for)) - min(scheduled_for)) * 10)
                                  + 1 - sum(slots) FROM chime.runs WHERE origin = 'schedule'";

#[tokio::test]
async fn an_open_breaker_skips_slots_probes_and_closes_on_a_success() {
    let (db, _hook) = with_channel().await;
    let _node = db.node(&[]).await;
    db.exec(
        "INSERT INTO chime.cron_jobs (name, every, command, suspend_after, suspend_for)
         VALUES ('j', '100 ms', 'SELECT 1 / up FROM switch', 2, '700 ms')",
    )
    .await;
    db.until("SELECT state = 'suspended' AND problem LIKE '%runs as a probe' FROM chime.job_status").await;
    let probes = "SELECT scheduled_for - (SELECT max(finished_at) FROM chime.runs WHERE status = 'failed' AND id < r.id) AS pause
                  FROM (SELECT *, lag(status) OVER (ORDER BY scheduled_for) AS before FROM chime.runs WHERE status <> 'missed') r
                  WHERE status = 'failed' AND before = 'skipped'";
    db.until(&format!("SELECT count(*) >= 2 FROM ({probes}) probes")).await;
    assert_eq!(db.text(&format!("SELECT pause FROM ({probes}) probes WHERE pause < '700 ms'")).await, "");
    assert!(
        db.get::<bool>(
            "SELECT bool_or(error LIKE '%circuit breaker%') FROM chime.runs WHERE status = 'skipped'"
        )
        .await
    );

    db.exec("UPDATE switch SET up = 1").await;
    db.until("SELECT count(*) >= 3 FROM chime.runs WHERE status = 'succeeded'").await;
    assert_eq!(db.text("SELECT failures_in_a_row, problem FROM chime.job_status").await, "0|");
    db.until_text(UNACCOUNTED, "0").await;
}

#[tokio::test]
async fn a_manual_success_or_unsetting_the_limit_closes_the_breaker() {
    let (db, _hook) = with_channel().await;
    let _node = db.node(&[]).await;
    db.exec(
        "INSERT INTO chime.cron_jobs (name, every, command, suspend_after, suspend_for)
         SELECT unnest('{manual,unset}'::text[]), '100 ms', 'SELECT 1 / up FROM switch', 1, '1 hour'",
    )
    .await;
    db.until("SELECT count(DISTINCT job_id) = 2 FROM chime.runs WHERE status = 'skipped'").await;
    db.exec("UPDATE switch SET up = 1; UPDATE chime.cron_jobs SET suspend_after = NULL WHERE name = 'unset'")
        .await;
    assert!(db.run_now("manual").await.starts_with("succeeded"));
    db.until("SELECT count(DISTINCT job_id) = 2 FROM chime.runs WHERE status = 'succeeded' AND origin = 'schedule'").await;
}

#[tokio::test]
async fn slots_that_wait_behind_the_failing_run_do_not_pass_an_open_breaker() {
    let (db, _hook) = with_channel().await;
    let blocker = db.session().await;
    blocker.exec("SELECT pg_advisory_lock(1)").await;
    let _node = db.node(&[]).await;
    db.exec(
        "INSERT INTO chime.cron_jobs (every, command, suspend_after, suspend_for, catch_up)
         VALUES ('100 ms', 'SELECT 1 / up FROM pg_advisory_xact_lock(1), switch', 1, '1 hour', 'all')",
    )
    .await;
    db.until("SELECT count(*) >= 8 FROM chime.runs WHERE status = 'pending'").await;
    drop(blocker);
    db.until("SELECT state = 'suspended' AND NOT EXISTS (SELECT FROM chime.runs WHERE finished_at IS NULL) FROM chime.job_status").await;
    // A slot can start in the moment between a failure and its being counted.
    assert!(db.get::<i64>("SELECT count(*) FROM chime.runs WHERE started_at IS NOT NULL").await <= 3);
    db.until_text(UNACCOUNTED, "0").await;
}
