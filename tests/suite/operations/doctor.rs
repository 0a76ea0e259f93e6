use super::{json, with_job};
use crate::support::Db;

/// The checks that did not pass, each with its level, and all the findings.
async fn complaints(db: &Db) -> (Vec<String>, Vec<serde_json::Value>) {
    let (findings, succeeded) = json(db, &["doctor"]).await;
    let findings = findings.as_array().unwrap().clone();
    assert_eq!(succeeded, findings.iter().all(|one| one["level"] != "problem"));
    let name = |one: &serde_json::Value| {
        format!("{} {}", one["check"].as_str().unwrap(), one["level"].as_str().unwrap())
    };
    (findings.iter().filter(|one| one["level"] != "ok").map(name).collect(), findings)
}

#[tokio::test]
async fn doctor_passes_a_healthy_installation_and_its_fix_mends_the_triggers() {
    let db = with_job("cron_expr => '@daily', timezone => 'Asia/Tokyo'").await;
    assert_eq!(complaints(&db).await.0, ["nodes problem"]);
    let _node = db.node(&[]).await;
    db.exec("ALTER TABLE chime.cron_jobs ENABLE TRIGGER publish_updates, DISABLE TRIGGER prepare_job").await;
    let (found, findings) = complaints(&db).await;
    assert_eq!(found, ["triggers problem"]);
    db.exec(findings[1]["fix"].as_str().unwrap()).await;
    assert_eq!(complaints(&db).await.0, [""; 0]);
}

#[tokio::test]
async fn doctor_finds_sick_nodes_slow_jobs_and_unpruned_history() {
    let db = Db::new().await;
    db.exec(
        "SELECT chime.schedule('slow', '* * * * *', 'SELECT');
         INSERT INTO chime.leases (node_id, name, version, zone_data, kinds, handlers, labels, manual_only, lease, started_at, clock_skew)
         SELECT i, 'node-' || i, '1', '202' || i || 'a', '{sql}', '{}', '{}', false, '1 hour', now() - interval '1 h', '5 minutes'
         FROM generate_series(1, 2) i;
         INSERT INTO chime.progress (job_id, last_slot, next_run_at, last_run_at, last_finished_at, problem)
         VALUES (1, now() - interval '55 s', now() + interval '5 s', now() - interval '55 s', now(), 'broken');
         INSERT INTO chime.runs (job_id, job_name, scheduled_for, status, started_at, finished_at)
         SELECT 1, 'slow', last_slot, 'succeeded', last_run_at, last_finished_at FROM chime.progress;
         INSERT INTO chime.prune_queue VALUES (1, 0, 0, 0, now() - interval '1 day')",
    )
    .await;
    let checks = ["notifications", "clocks", "zone data", "global version", "jobs", "durations", "history"];
    assert_eq!(complaints(&db).await.0, checks.map(|check| format!("{check} problem")));
}

#[tokio::test]
async fn doctor_serves_a_read_only_role_and_tells_others_how_to_get_access() {
    let db = with_job("cron_expr => '@daily'").await;
    let _node = db.node(&[]).await;
    let monitor = db.granted_role("monitor", "read_only => true").await;
    let output = db.cli(&["doctor", "--database-url", &monitor.url]).await;
    assert!(output.status.success(), "{output:?}");

    let output = db.cli(&["doctor", "--database-url", &db.role("stranger").await.url]).await;
    assert!(String::from_utf8_lossy(&output.stderr).contains("chime.grant_access()"), "{output:?}");
}

#[tokio::test]
async fn doctor_finds_a_due_job_that_no_node_can_run() {
    let db = with_job("run_at => now(), run_on => 'gpu'").await;
    let _node = db.node(&[]).await;
    db.until_text("SELECT status FROM chime.runs", "pending").await;
    assert_eq!(complaints(&db).await.0, ["jobs problem"]);
}
