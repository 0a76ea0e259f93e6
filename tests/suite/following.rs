//! Nodes follow edits, whether or not they hear of them (G3, G6, G7).

use crate::support::Db;

/// A node that would not look for an hour, so that only a notification or a start can show it an edit.
const NO_POLLING: [&str; 2] = ["--reconcile-interval", "1h"];
const QUICK_POLLING: [&str; 2] = ["--reconcile-interval", "50ms"];
const TRIGGERS_OFF: &str = "ALTER TABLE chime.cron_jobs DISABLE TRIGGER USER";

fn ticker(name: &str) -> String {
    format!("INSERT INTO chime.cron_jobs (name, every, command) VALUES ('{name}', '100 ms', 'SELECT 1')")
}

/// Waits for `count` more successes.
async fn fires(db: &Db, name: &str, count: i32) {
    let now = db.text("SELECT clock_timestamp()").await;
    db.until(&format!("SELECT count(*) >= {count} FROM chime.runs WHERE job_name = '{name}' AND status = 'succeeded' AND started_at > '{now}'")).await;
}

/// Asserts that `name` starts no run from now on, while the job `witness` starts several.
async fn is_quiet(db: &Db, name: &str) {
    let now = db.text("SELECT clock_timestamp()").await;
    fires(db, "witness", 4).await;
    assert_eq!(
        db.text(&format!("SELECT id FROM chime.runs WHERE job_name = '{name}' AND started_at > '{now}'"))
            .await,
        ""
    );
}

#[tokio::test]
async fn notifications_alone_carry_every_kind_of_edit() {
    let db = Db::new().await;
    let _node = db.node(&NO_POLLING).await;
    db.until("SELECT listening FROM chime.nodes").await;
    db.exec(&format!("{}; {}", ticker("witness"), ticker("j"))).await;
    fires(&db, "j", 1).await;
    for (stop, resume) in [
        ("SELECT chime.pause('j')".to_owned(), "SELECT chime.resume('j')".to_owned()),
        ("SELECT chime.unschedule('j')".into(), "SELECT chime.restore('j')".into()),
        ("DELETE FROM chime.cron_jobs WHERE name = 'j'".into(), ticker("j")),
        (format!("TRUNCATE chime.cron_jobs RESTART IDENTITY; {}", ticker("witness")), ticker("j")),
    ] {
        db.exec(&stop).await;
        is_quiet(&db, "j").await;
        db.exec(&resume).await;
        fires(&db, "j", 1).await;
    }
    // More ids than a notification holds.
    db.exec("INSERT INTO chime.cron_jobs (cron_expr, command) SELECT '@yearly', 'SELECT 1' FROM generate_series(1, 4500)").await;
    db.applied().await;
    assert_eq!(db.text("SELECT count(*) FROM chime.job_status WHERE next_run_at IS NULL").await, "0");
}

#[tokio::test]
async fn a_start_sees_an_edit_that_nothing_announced() {
    let db = Db::new().await;
    db.exec(&format!("{}; {}; {}", ticker("witness"), ticker("paused"), ticker("edited"))).await;
    let _node = db.node(&NO_POLLING).await;
    fires(&db, "paused", 1).await;
    db.exec(TRIGGERS_OFF).await;
    db.exec("UPDATE chime.cron_jobs SET enabled = name <> 'paused', command = 'SELECT 1 WHERE false' WHERE name <> 'witness'").await;
    let edited_by = db.text("SELECT clock_timestamp()").await;
    is_quiet(&db, "paused").await;
    fires(&db, "edited", 1).await;
    let outputs = format!(
        "SELECT DISTINCT output FROM chime.runs WHERE job_name = 'edited' AND status = 'succeeded' AND started_at > '{edited_by}'"
    );
    assert_eq!(db.text(&outputs).await, "0 rows");
}

#[tokio::test]
async fn an_open_edit_blocks_no_firing_and_a_rollback_changes_nothing() {
    let db = Db::new().await;
    db.exec(&format!("{}; {}", ticker("renamed"), ticker("deleted"))).await;
    let _node = db.node(&[]).await;
    let editor = db.session().await;
    editor
        .exec(
            "BEGIN; UPDATE chime.cron_jobs SET name = 'other', enabled = false WHERE name = 'renamed';
             SELECT chime.run_now('deleted'); DELETE FROM chime.cron_jobs WHERE name = 'deleted';
             INSERT INTO chime.cron_jobs (name, run_at, command) VALUES ('never', now(), 'SELECT 1')",
        )
        .await;
    fires(&db, "renamed", 2).await;
    fires(&db, "deleted", 2).await;
    editor.exec("ROLLBACK").await;
    fires(&db, "deleted", 2).await;
    assert_eq!(
        db.rows("SELECT DISTINCT job_name, origin FROM chime.runs ORDER BY 1").await,
        ["deleted|schedule", "renamed|schedule"]
    );
}

#[tokio::test]
async fn an_edit_that_commits_after_a_later_one_is_applied() {
    let db = Db::new().await;
    let _node = db.node(&NO_POLLING).await;
    let slow = db.session().await;
    slow.exec(&format!("BEGIN; {}", ticker("slow"))).await;
    db.exec(&ticker("quick")).await;
    fires(&db, "quick", 1).await;
    slow.exec("COMMIT").await;
    fires(&db, "slow", 1).await;
}

#[tokio::test]
async fn an_edit_made_while_the_listener_is_down_is_applied() {
    let db = Db::new().await;
    let _node = db.node(&NO_POLLING).await;
    db.until("SELECT listening FROM chime.nodes").await;
    let kill = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'pgchime listener' AND datname = current_database()";
    db.exec(&format!("{kill}; {}", ticker("j"))).await;
    fires(&db, "j", 1).await;
    db.until("SELECT listening FROM chime.nodes").await;
}

#[tokio::test]
async fn the_version_poll_finds_an_edit_whose_notification_was_lost() {
    let db = Db::new().await;
    db.exec(
        "DO $$ BEGIN EXECUTE replace(pg_get_functiondef('chime.publish_changes'::regproc), 'pg_notify(''chime''', 'pg_notify(''elsewhere'''); END $$",
    )
    .await;
    let _node = db.node(&QUICK_POLLING).await;
    db.until("SELECT listening FROM chime.nodes").await;
    db.exec(&ticker("j")).await;
    fires(&db, "j", 1).await;
    db.applied().await;
}

#[tokio::test]
async fn replica_mode_hides_no_edit_and_forged_notifications_do_no_harm() {
    let db = Db::new().await;
    let _node = db.node(&NO_POLLING).await;
    db.until("SELECT listening FROM chime.nodes").await;
    db.exec("SELECT pg_notify('chime', payload) FROM unnest(ARRAY['', 'jobs 1 99 -5 x', 'ping 1', 'cancel', repeat('9 ', 3000)]) payload").await;
    db.superuser()
        .await
        .exec(&format!(
            "SET session_replication_role = replica; {}",
            ticker("j").replace("name,", "owner, name,").replace("('j'", "('app', 'j'")
        ))
        .await;
    fires(&db, "j", 1).await;
    assert_eq!(db.text("SELECT count(*) FROM chime.progress").await, "1");
}

#[tokio::test]
async fn edits_with_triggers_off_converge_and_a_bad_row_harms_no_other() {
    let db = Db::new().await;
    db.exec("INSERT INTO chime.cron_jobs (name, cron_expr, command) VALUES ('yearly', '@yearly', 'SELECT 1'), ('gone', '@yearly', 'SELECT 1')").await;
    let _node = db.node(&QUICK_POLLING).await;
    db.exec(&format!(
        "{TRIGGERS_OFF}; {}; DELETE FROM chime.cron_jobs WHERE name = 'gone';
         UPDATE chime.cron_jobs SET cron_expr = '@every 100ms' WHERE name = 'yearly';
         INSERT INTO chime.cron_jobs (name, cron_expr, command) VALUES ('bad-cron', '99 * * * *', 'SELECT 1'), ('never', '0 0 30 2 *', 'SELECT 1');
         INSERT INTO chime.cron_jobs (name, every, kind, shards, run_at, task_data, command) VALUES
             ('bad-kind', '1 s', 'cobol', 1, NULL, '{{}}', 'x'), ('bad-shards', '1 s', 'sql', 0, NULL, '{{}}', 'x'),
             ('bad-time', NULL, 'sql', 1, 'infinity', '{{}}', 'x'), ('bad-data', '1 s', 'sql', 1, NULL, '7', 'x')",
        ticker("new")
    ))
    .await;
    fires(&db, "new", 1).await;
    fires(&db, "yearly", 1).await;
    db.until_text("SELECT count(*) FROM chime.job_status WHERE state = 'invalid' AND problem <> ''", "6")
        .await;
    assert!(db.text("SELECT problem FROM chime.job_status WHERE name = 'bad-cron'").await.contains("99"));
    db.until_text("SELECT fingerprint FROM chime.progress WHERE job_id = 2", "").await;

    db.exec("ALTER TABLE chime.cron_jobs ENABLE TRIGGER USER; SELECT chime.pause('bad-kind'), chime.unschedule('bad-cron')").await;
    db.exec("UPDATE chime.cron_jobs SET shards = 1, every = '100 ms', command = 'SELECT 1' WHERE name = 'bad-shards'").await;
    fires(&db, "bad-shards", 1).await;
}

#[tokio::test]
async fn a_restore_that_moves_the_version_back_is_followed() {
    let db = Db::new().await;
    db.exec(&format!(
        "{}; CREATE TABLE backup AS TABLE chime.cron_jobs; CREATE TABLE versions AS TABLE chime.version_log",
        ticker("witness")
    ))
    .await;
    let _node = db.node(&QUICK_POLLING).await;
    db.exec("SELECT chime.pause('witness')").await;
    db.exec(&ticker("later")).await;
    db.applied().await;
    db.exec(&format!(
        "{TRIGGERS_OFF}; TRUNCATE chime.cron_jobs, chime.version_log; INSERT INTO chime.cron_jobs TABLE backup;
         INSERT INTO chime.version_log OVERRIDING SYSTEM VALUE TABLE versions"
    ))
    .await;
    is_quiet(&db, "later").await;
    db.until_text("SELECT applied_version FROM chime.nodes", "1").await;
    assert_eq!(
        db.text(
            "SELECT scheduled_for FROM chime.runs WHERE job_name = 'witness' GROUP BY 1 HAVING count(*) > 1"
        )
        .await,
        ""
    );
}

#[tokio::test]
async fn compaction_keeps_the_version() {
    let db = Db::new().await;
    for name in ["a", "b", "c"] {
        db.exec(&format!("SELECT chime.schedule('{name}', '@yearly', 'SELECT 1')")).await;
    }
    db.exec("UPDATE chime.version_log SET logged_at = now() - interval '1 hour'").await;
    let _node = db.node(&QUICK_POLLING).await;
    db.until_text("SELECT count(*), chime.global_version() FROM chime.version_log", "1|3").await;
    db.applied().await;
}

#[tokio::test]
async fn look_alike_objects_are_never_used() {
    let db = Db::new().await;
    db.exec(&format!(
        "CREATE TABLE public.cron_jobs (); CREATE TABLE public.runs (); CREATE TABLE public.progress ();
         CREATE TEMP TABLE version_log (); CREATE TEMP TABLE job_log (); CREATE TEMP TABLE new_rows (); CREATE TEMP TABLE pg_namespace ();
         CREATE FUNCTION public.clock_timestamp() RETURNS timestamptz RETURN '2000-01-01'::timestamptz;
         CREATE FUNCTION public.pg_notify(text, text) RETURNS int RETURN 1 / (random() * 0)::int;
         ALTER DATABASE {} SET search_path = public, pg_catalog; SET search_path = pg_temp, public, pg_catalog",
        db.name
    ))
    .await;
    let _node = db.node(&[]).await;
    db.exec("SELECT chime.schedule('j', NULL, 'CREATE TEMP TABLE active_runs (); SELECT 1')").await;
    assert_eq!(db.run_now("j").await, "succeeded|1 row|");
    assert!(
        db.get::<bool>(
            "SELECT least(r.finished_at, j.updated_at) > '2020-01-01' FROM chime.runs r, chime.cron_jobs j"
        )
        .await
    );
}
