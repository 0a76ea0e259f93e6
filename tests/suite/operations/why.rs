use serde_json::Value;

use super::{backfill, json, kill, with_job};
use crate::support::Db;

/// Asserts the cause, and a phrase of the explanation or the fix.
async fn expect(db: &Db, args: &[&str], cause: &str, phrase: &str) -> Value {
    let (why, _) = json(db, &[&["why"], args].concat()).await;
    let text = format!("{} {}", why["explanation"].as_str().unwrap(), why["fix"].as_str().unwrap_or(""));
    assert!(why["cause"] == cause && text.contains(phrase), "{args:?}: {why:#}");
    why
}

#[tokio::test]
async fn why_names_what_holds_a_job_back_now() {
    let db = with_job("cron_expr => '0 9 1 1 *', timezone => 'Europe/Berlin'").await;
    expect(&db, &["j"], "no_node", "pgchime run").await;
    let _node = db.node(&[]).await;
    db.exec(
        "SELECT chime.schedule('mail', '@yearly', 'send', kind => 'handler'), chime.schedule('manual', command => 'SELECT'),
                chime.schedule('never', '@yearly', 'SELECT');
         ALTER TABLE chime.cron_jobs DISABLE TRIGGER check_updates;
         UPDATE chime.cron_jobs SET cron_expr = '0 25 * * *' WHERE name = 'never'",
    )
    .await;
    db.until("SELECT count(*) = 4 AND count(problem) = 1 FROM chime.progress").await;
    expect(&db, &["j"], "not_due", "-01-01 09:00:00 CET").await;
    expect(&db, &["mail"], "no_able_node", "the handler \"send\"").await;
    expect(&db, &["manual"], "on_demand", "chime.run_now('manual')").await;
    expect(&db, &["never"], "invalid", "25").await;
    expect(
        &db,
        &["j", "--at", "2026-01-01 09:00Z"],
        "not_a_slot",
        "In Europe/Berlin that time is 2026-01-01 10:00",
    )
    .await;
    expect(&db, &["j", "--at", "2026-01-01 09:00"], "not_yet_created", "--since 2026-01-01T08:00:00Z").await;

    db.exec("SELECT chime.pause_all()").await;
    expect(&db, &["j"], "all_paused", "by \"app\"").await;
    db.superuser().await.exec("SELECT chime.pause('j')").await;
    db.exec("UPDATE chime.cron_jobs SET description = 'a later edit by someone else'").await;
    expect(&db, &["j"], "paused", "by \"postgres\"").await;
    db.run_now("j").await;
    db.exec("SELECT chime.unschedule('j')").await;
    expect(&db, &["j"], "deleted", "chime.restore('j')").await;
    db.exec("DELETE FROM chime.cron_jobs").await;
    expect(&db, &["j"], "deleted", "removed by \"app\"").await;
    assert!(!db.cli(&["why", "unknown"]).await.status.success());
}

#[tokio::test]
async fn why_remembers_that_no_node_was_alive_and_that_the_job_was_paused() {
    let db = with_job("every => '100 ms'").await;
    let next_slot =
        "SELECT date_bin('100 ms', now(), schedule_set_at) + interval '100 ms' FROM chime.cron_jobs";
    let pass = async |slot: &str| db.until(&format!("SELECT now() > '{slot}'::timestamptz + '100 ms'")).await;
    let unattended = db.text(next_slot).await;
    pass(&unattended).await;
    let _node = db.node(&[]).await;
    db.until("SELECT count(*) > 0 FROM hits").await;
    db.exec("SELECT chime.pause('j')").await;
    let paused = db.text(next_slot).await;
    pass(&paused).await;
    db.exec("SELECT chime.resume('j')").await;

    expect(&db, &["j", "--at", &unattended], "no_node", "pgchime backfill j --since").await;
    expect(&db, &["j", "--at", &paused], "paused", "by \"app\"").await;
}

#[tokio::test]
async fn why_explains_failures_timeouts_overlap_and_full_groups() {
    let db = with_job("run_at => now()").await;
    db.exec(
        "INSERT INTO bad DEFAULT VALUES; SELECT chime.set_group('g', 1);
         SELECT chime.schedule('slow', run_at => now(), command => 'SELECT pg_sleep(60)', timeout => '50 ms'),
                chime.schedule('again', run_at => now(), command => 'SELECT 1/0', max_attempts => 2, retry_backoff => '1 hour'),
                chime.schedule('busy', every => '100 ms', command => 'SELECT pg_sleep(60)', overlap => 'skip', concurrency_group => 'g')",
    )
    .await;
    let _node = db.node(&[]).await;
    db.until("SELECT array_agg(status) @> '{skipped,running,timed_out}' AND count(*) FILTER (WHERE status = 'failed') = 2 FROM chime.runs").await;
    db.exec(
        "SELECT chime.schedule('grouped', run_at => now(), command => 'SELECT', concurrency_group => 'g')",
    )
    .await;
    db.until("SELECT not_before < now() FROM chime.active_runs WHERE job_name = 'grouped'").await;

    expect(&db, &["j"], "failed", "bad slot").await;
    expect(&db, &["slow"], "timed_out", "Raise timeout").await;
    expect(&db, &["again"], "backoff", "attempt 2").await;
    expect(&db, &["busy"], "overlap", "max_instances = 1").await;
    expect(&db, &["grouped"], "no_capacity", "group \"g\" is at its limit").await;
}

#[tokio::test]
async fn why_says_what_caused_each_run_of_a_slot_whose_node_died() {
    let db = Db::new().await;
    db.exec(
        "INSERT INTO chime.cron_jobs (name, run_at, on_crash, command)
         SELECT name, now(), name, 'SELECT pg_sleep(60) WHERE chime.attempt() = 1' FROM unnest('{retry,fail}'::text[]) name",
    )
    .await;
    let doomed = db.node(&["--node-name", "doomed"]).await;
    db.until_text("SELECT count(*) FROM chime.runs WHERE status = 'running'", "2").await;
    kill(&db, doomed).await;
    let _node = db.node(&[]).await;
    db.until("SELECT count(*) = 2 FROM chime.job_status WHERE state IN ('done', 'failed')").await;

    expect(&db, &["fail"], "node_died", "node \"doomed\"").await;
    let why = expect(&db, &["retry"], "ran_again", "ran 2 times").await;
    assert_eq!(why["runs"][0]["because"], "the schedule");
    assert!(why["runs"][1]["because"].as_str().unwrap().contains("was lost (node \"doomed\""));
}

#[tokio::test]
async fn why_says_when_a_slots_history_was_pruned() {
    let db = with_job("cron_expr => '@daily', ends_at => '2021-01-01'").await;
    db.exec("UPDATE chime.retention SET keep_runs = 1").await;
    let _node = db.node(super::EAGER).await;
    backfill(&db, "'2020-01-01', '2020-01-04'", "state").await;
    db.until("SELECT count(*) = 1 FROM chime.runs").await;
    expect(&db, &["j", "--at", "2020-01-02"], "pruned", "--rerun").await;
    expect(&db, &["j", "--at", "2020-01-03"], "succeeded", "succeeded on node").await;
}

#[tokio::test]
async fn why_blames_no_node_for_a_one_shot_that_was_set_too_late() {
    let db = with_job("run_at => now() - interval '1 h', misfire_grace => '1 min'").await;
    let _node = db.node(&[]).await;
    db.until_text("SELECT status FROM chime.runs", "missed").await;
    expect(&db, &["j"], "not_yet_created", "had passed when run_at was set").await;
}
