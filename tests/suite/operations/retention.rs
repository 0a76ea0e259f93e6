use super::{EAGER, backfill, miss, with_job};

const PAST_DAYS: &str = "cron_expr => '@daily', ends_at => '2021-01-01'";

#[tokio::test]
async fn pruning_by_count_keeps_failures_apart_and_never_reopens_a_slot() {
    let db = with_job(PAST_DAYS).await;
    db.exec(
        "UPDATE chime.retention SET keep_runs = 3; INSERT INTO bad VALUES ('2020-01-02'), ('2020-01-04')",
    )
    .await;
    miss(&db, "'2020-01-10'", "'2020-01-29'", 20).await;
    let _node = db.node(EAGER).await;
    assert_eq!(backfill(&db, "'2020-01-01', '2020-01-20'", "succeeded, failed").await, "17|2");
    db.exec("DELETE FROM bad").await;
    assert_eq!(backfill(&db, "'2020-01-02', '2020-01-03'", "succeeded").await, "1");
    // The latest three, and the two that share their slot with a failure or the stretch.
    let kept = "SELECT string_agg(to_char(scheduled_for, 'DD'), ' ' ORDER BY scheduled_for) FROM chime.runs WHERE status = 'succeeded'";
    db.until_text(kept, "02 10 17 18 19").await;
    assert_eq!(
        db.rows("SELECT status, slots FROM chime.gaps ORDER BY scheduled_for").await,
        ["failed|1", "missed|10"]
    );

    let counts = "succeeded, already_succeeded + pruned, pruned >= 13";
    assert_eq!(backfill(&db, "'2020-01-01', '2020-01-30'", counts).await, "11|18|t");
    assert_eq!(db.text("SELECT count(*), count(DISTINCT slot) FROM hits").await, "29|29");
    db.until_text(kept, "02 04 10 27 28 29").await;
    assert_eq!(db.text("SELECT * FROM chime.gaps").await, "");
    assert_eq!(backfill(&db, "'2020-01-01', '2020-01-02', rerun => true", "succeeded").await, "1");
}

#[tokio::test]
async fn pruning_by_age_works_through_a_backlog_and_keeps_the_last_success() {
    let db = with_job(PAST_DAYS).await;
    db.exec(
        "INSERT INTO chime.runs (job_id, job_name, scheduled_for, finished_at, status)
         SELECT 1, 'j', at, at, status
         FROM (VALUES ('succeeded', 40, 7000), ('failed', 35, 5), ('failed', 100, 5)) v (status, days, runs),
              generate_series(1, runs) i, LATERAL (SELECT now() - make_interval(days => days, secs => i)) t (at)",
    )
    .await;
    let _node = db.node(EAGER).await;
    let left = "SELECT status, count(*), max(now()::date - finished_at::date) < 42 FROM chime.runs GROUP BY 1 ORDER BY 1";
    db.until_text(left, "failed|5|t\nsucceeded|1|t").await;

    db.exec("UPDATE chime.retention SET keep_failures = 2").await;
    db.until_text(left, "failed|2|t\nsucceeded|1|t").await;
}

#[tokio::test]
async fn pruning_a_busy_job_never_causes_a_second_firing() {
    let db = with_job("catch_up => 'all', repair_window => '1 hour'").await;
    db.exec("UPDATE chime.retention SET keep_runs = 1").await;
    let _nodes = (db.node(EAGER).await, db.node(EAGER).await);
    db.exec("UPDATE chime.cron_jobs SET every = '100 ms', starts_at = now(), ends_at = now() + '1 s'").await;
    db.until_text("SELECT count(*), (SELECT count(*) FROM chime.runs) FROM hits", "10|1").await;
    assert_eq!(backfill(&db, "'2020-01-01'", "pruned, already_succeeded").await, "9|1");
    assert_eq!(db.text("SELECT count(*), count(DISTINCT slot) FROM hits").await, "10|10");
}

#[tokio::test]
async fn changes_are_pruned_oldest_first_but_not_before_a_node_has_used_them() {
    let db = with_job("every => '100 ms'").await;
    db.until("SELECT now() > slots_since + interval '100 ms' FROM chime.cron_jobs").await;
    db.exec("UPDATE chime.retention SET keep_changes = 2; SELECT chime.pause('j')").await;
    for i in 1..=4 {
        db.exec(&format!("UPDATE chime.cron_jobs SET description = '{i}'")).await;
    }
    db.exec("SELECT chime.register_node(1, 'n', '', '', NULL, '{}', '{}', '{}', true, '1 hour'); SELECT chime.prune(1); SELECT chime.leave(1, '{}')").await;
    assert_eq!(db.text("SELECT count(*) FROM chime.job_changes").await, "6");

    let _node = db.node(EAGER).await;
    db.until_text("SELECT status FROM chime.runs", "missed").await;
    db.until_text("SELECT new ->> 'description' FROM chime.job_changes ORDER BY id", "3\n4").await;
}

#[tokio::test]
async fn a_removed_job_leaves_nothing_once_its_history_has_aged() {
    let db = with_job(PAST_DAYS).await;
    let _node = db.node(EAGER).await;
    backfill(&db, "'2020-01-01', '2020-01-03'", "state").await;
    db.exec(
        "DELETE FROM chime.cron_jobs;
         UPDATE chime.retention SET keep_runs_for = '1 s', keep_failures_for = '1 s', keep_changes_for = '1 s'",
    )
    .await;
    let tables = ["runs", "job_log", "progress", "pruned_slots", "prune_queue", "backfills"];
    let rows = tables.map(|table| format!("SELECT '{table}' FROM chime.{table}")).join(" UNION ");
    db.until_text(&rows, "").await;
}

#[tokio::test]
async fn delete_after_removes_only_finished_one_shots_that_asked_for_it() {
    let db = with_job("run_at => now(), delete_after => '0'").await;
    db.exec(
        "INSERT INTO chime.cron_jobs (name, run_at, delete_after, enabled, command) VALUES
             ('default', now(), NULL, true, 'SELECT'), ('later', now() - interval '2 h', '1 h', true, 'SELECT'),
             ('paused', now(), '0', false, 'SELECT'), ('running', now(), '0', true, 'SELECT pg_sleep(60)')",
    )
    .await;
    let _node = db.node(EAGER).await;
    db.until_text("SELECT count(*) FROM hits", "1").await;
    db.until_text("SELECT count(*) FROM chime.progress", "4").await;
    let names = "SELECT string_agg(name, ' ' ORDER BY name) FROM chime.cron_jobs";
    assert_eq!(db.text(names).await, "default later paused running");
    let traces = "SELECT job_id FROM chime.runs WHERE job_name = 'j' UNION SELECT job_id FROM chime.job_changes WHERE job_name = 'j'";
    assert_eq!(db.text(traces).await, "");
}

#[tokio::test]
async fn a_one_shot_with_a_failed_shard_has_failed_and_stays_for_its_repair() {
    let db = with_job(
        "run_at => now(), shards => 2, delete_after => '0', repair_window => '1 day', retry_backoff => '1 h'",
    )
    .await;
    // The shard that succeeds ends last.
    db.exec(
        "INSERT INTO bad (shard) VALUES (0);
         UPDATE chime.cron_jobs SET command = 'SELECT work(); SELECT pg_advisory_xact_lock(1)';
         SELECT pg_advisory_lock(1)",
    )
    .await;
    let _node = db.node(EAGER).await;
    db.until("SELECT count(*) = 1 FROM chime.gaps").await;
    db.exec("SELECT pg_advisory_unlock(1)").await;
    db.until_text("SELECT state, last_status FROM chime.job_status", "failed|succeeded").await;

    db.until("SELECT count(*) = 0 FROM chime.active_runs").await;
    db.exec("SELECT chime.schedule('witness', command => 'SELECT', run_at => now(), delete_after => '0')")
        .await;
    db.until_text("SELECT name FROM chime.cron_jobs", "j").await;
}
