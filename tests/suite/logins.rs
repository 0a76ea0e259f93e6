//! SQL jobs on another login, database or server.

use pgchime::connect::PrivateServer;

use crate::support::{Db, Sql, assert_has};

/// Outlasts any cancel request.
const STUBBORN: &str =
    "DO $$ BEGIN LOOP BEGIN PERFORM pg_sleep(0.05); EXCEPTION WHEN query_canceled THEN END; END LOOP; END $$";
const STUBBORN_BACKENDS: &str = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND query ~ '^ *DO .. BEGIN LOOP'";

/// Cancels the job `j` while it runs, and waits until `watcher` sees its backend gone.
async fn cancel_stubborn(jobs: &Sql, watcher: &Sql, task_data: &str) {
    // Or the backend would end by itself, once its connection is closed.
    jobs.define("j", "sql", &format!("SET client_connection_check_interval = 0; {STUBBORN}"), task_data)
        .await;
    let id: i64 = jobs.get("SELECT chime.run_now('j')").await;
    watcher.until_text(STUBBORN_BACKENDS, "1").await;
    jobs.exec(&format!("SELECT chime.cancel({id})")).await;
    jobs.until_text(&format!("SELECT status FROM chime.runs WHERE id = {id}"), "cancelled").await;
    watcher.until_text(STUBBORN_BACKENDS, "0").await;
}

#[tokio::test]
async fn a_roles_job_has_that_roles_rights_and_no_way_out() {
    let db = Db::new().await;
    let alice = db.granted_role("alice", "'{sql}'").await;
    let _node = db.node_for_roles(&[("PGCHIME_SECRET_KEY", "hunter2")]).await;
    db.exec("CREATE TABLE private (n int)").await;
    let report =
        "DO $$ BEGIN RAISE NOTICE '% % % $secret(KEY)', session_user, current_user, chime.job_name(); END $$";
    assert_eq!(
        alice.try_job("sql", &format!("RESET ROLE; RESET SESSION AUTHORIZATION; {report}"), "{}").await,
        format!("succeeded|NOTICE: {0} {0} j $secret(KEY)|", alice.name)
    );
    for command in [
        "RESET ROLE; SELECT FROM private",
        "SET ROLE app",
        "SELECT token FROM chime.active_runs",
        "UPDATE chime.runs SET status = 'succeeded'",
    ] {
        assert_has(&alice.try_job("sql", command, "{}").await, "failed||permission denied");
    }
    assert_has(
        &alice.try_job("sql", "SELECT chime.commit_own_run(chime.run_id(), 0, 'forged')", "{}").await,
        "failed||",
    );

    // As if it had been written with the triggers off.
    db.exec(r#"ALTER TABLE chime.cron_jobs DISABLE TRIGGER verify_updates; UPDATE chime.cron_jobs SET task_data = '{"connection": "$secret(KEY)"}'"#).await;
    assert_has(&db.run_now("j").await, "is for admins' jobs");
    db.exec(&format!("SELECT chime.revoke_access('{}')", alice.name)).await;
    assert_has(&db.run_now("j").await, "was not granted the kind sql");
}

#[tokio::test]
async fn a_roles_effect_commits_with_its_success_or_not_at_all() {
    let db = Db::new().await;
    let alice = db.granted_role("alice", "'{sql}'").await;
    let _node = db.node_for_roles(&[]).await;
    db.exec("CREATE TABLE hits (n int); GRANT ALL ON hits TO PUBLIC").await;
    alice.define("j", "sql", "INSERT INTO hits VALUES (1); SELECT pg_advisory_xact_lock(1)", "{}").await;
    assert_has(&alice.run_now("j").await, "succeeded|1 row");

    db.exec("SELECT pg_advisory_lock(1)").await;
    alice.exec("SELECT chime.run_now('j')").await;
    let backends = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'pgchime job' AND usename = current_user";
    alice.until_text(&format!("{backends} AND wait_event = 'advisory'"), "1").await;
    // What a takeover does to the token.
    db.exec("UPDATE chime.active_runs SET token = token + 1; SELECT pg_advisory_unlock(1)").await;
    alice.until_text(backends, "0").await;
    assert_eq!(db.text("SELECT count(*) FROM hits").await, "1");
}

#[tokio::test]
async fn a_role_never_borrows_the_nodes_password() {
    let db = Db::new().await;
    let alice = db.granted_role("alice", "'{sql}'").await;
    db.superuser().await.exec(&format!("ALTER ROLE {} PASSWORD 'app-password'", alice.name)).await;
    let _node = db.node_with(&[], &[("PGPASSWORD", "app-password"), ("PGPASSFILE", "/no/such/file")]).await;
    assert_has(&alice.try_job("sql", "SELECT", "{}").await, "asks for a password and there is none");
}

#[tokio::test]
async fn a_run_waits_while_its_role_has_no_connection_to_spare() {
    let db = Db::new().await;
    let (alice, superuser) = (db.granted_role("alice", "'{sql}'").await, db.superuser().await);
    let _node = db.node_for_roles(&[]).await;
    superuser.exec(&format!("ALTER ROLE {} CONNECTION LIMIT 1", alice.name)).await;
    alice.exec("SELECT chime.schedule('j', NULL, 'SELECT', run_at => now())").await;
    let refusal = format!("too many connections for role \"{}\"", alice.name);
    let log = crate::support::server().await.log_file();
    let refusals = || String::from_utf8_lossy(&std::fs::read(&log).unwrap()).matches(&refusal).count();
    crate::support::eventually("two refusals", async || (refusals() >= 2).then_some(())).await;
    drop(alice);
    db.until_text("SELECT attempt, status FROM chime.runs", "1|succeeded").await;
}

#[tokio::test]
async fn a_roles_backend_ends_with_a_cancel_and_with_the_node() {
    let db = Db::new().await;
    let alice = db.granted_role("alice", "'{sql}'").await;
    let (mut node, _passwords) = db.node_for_roles(&[]).await;
    cancel_stubborn(&alice, &alice, "{}").await;
    cancel_stubborn(&alice, &alice, r#"{"transaction": false}"#).await;

    alice.define("j", "sql", STUBBORN, "{}").await;
    alice.exec("SELECT chime.run_now('j')").await;
    alice.until_text(STUBBORN_BACKENDS, "1").await;
    node.kill().await;
    alice.until_text(STUBBORN_BACKENDS, "0").await;
}

#[tokio::test]
async fn a_job_can_use_another_database() {
    let (db, other) = (Db::new().await, Db::new().await);
    let _node = db.node(&[]).await;
    let data = format!(r#"{{"database": "{}"}}"#, other.name);
    let command = "CREATE TABLE made AS SELECT current_setting('chime.run')::jsonb ->> 'job_name' AS job";
    assert_has(&db.try_job("sql", command, &data).await, "succeeded");
    assert_eq!(other.text("SELECT job FROM made").await, "j");
    cancel_stubborn(&db, &other, &data).await;
    assert_has(
        &db.try_job("sql", "SELECT", r#"{"database": "absent"}"#).await,
        "database \"absent\" does not exist",
    );
}

#[tokio::test]
async fn a_job_can_use_another_server_without_showing_its_password() {
    let (db, server) = (Db::new().await, PrivateServer::builder().start().await.unwrap());
    let far = Db::empty_on(&server).await;
    let wrong = server.url_as("app", "zq-wrong", &far.name);
    let variables = [("PGCHIME_SECRET_FAR", &*far.url), ("PGCHIME_SECRET_WRONG", &wrong)];
    let node = db.node_with(&["--lease", "5s"], &variables).await;
    let data = r#"{"connection": "$secret(FAR)"}"#;
    // Longer than the node waits before it looks for a run's backend on its own server.
    db.define("slow", "sql", "CREATE TABLE made AS SELECT 1 FROM pg_sleep(5.5)", data).await;
    db.exec("SELECT chime.run_now('slow')").await;

    let refused = db.try_job("sql", "SELECT", r#"{"connection": "$secret(WRONG)"}"#).await;
    assert_has(&refused, "password authentication failed for user \"app\"");
    assert!(refused.starts_with("failed") && !(refused + &node.log()).contains("zq-wrong"));
    cancel_stubborn(&db, &far, data).await;

    db.until_text("SELECT attempt, status FROM chime.runs WHERE job_name = 'slow'", "1|succeeded").await;
    assert_eq!(far.text("TABLE made").await, "1");
}
