//! `pgchime import pg-cron`, on a stand-in for recent versions' tables and on the real extension.

use pgchime::connect::PrivateServer;

use super::ended;
use crate::support::{Db, Sql};

const FIXTURE: &str = "
    CREATE SCHEMA cron;
    CREATE TABLE cron.job (
        jobid bigserial PRIMARY KEY, jobname text, schedule text NOT NULL, command text NOT NULL DEFAULT 'SELECT 1',
        nodename text NOT NULL DEFAULT 'localhost', nodeport integer NOT NULL DEFAULT current_setting('port')::integer,
        database text NOT NULL DEFAULT current_database(), username text NOT NULL DEFAULT 'app', active boolean NOT NULL DEFAULT true);
    CREATE TABLE cron.job_run_details (runid bigserial PRIMARY KEY, jobid bigint, status text);
    ALTER TABLE cron.job ENABLE ROW LEVEL SECURITY;
    CREATE POLICY own ON cron.job USING (username = current_user);
    GRANT USAGE ON SCHEMA cron TO PUBLIC;
    GRANT SELECT ON ALL TABLES IN SCHEMA cron TO PUBLIC";

/// Returns a superuser's connection.
async fn with_fixture(db: &Db) -> Sql {
    let superuser = db.superuser().await;
    superuser.exec(FIXTURE).await;
    superuser
}

#[tokio::test]
async fn jobs_move_once_with_their_zone_database_role_and_state() {
    let db = Db::new().await;
    let cron = with_fixture(&db).await;
    cron.exec(&format!(
        "ALTER DATABASE {0} SET cron.timezone = 'Asia/Tokyo'; ALTER DATABASE {0} SET TimeZone = 'America/Lima';
         INSERT INTO cron.job (jobname, schedule, database, username, active) VALUES
             ('tidy', '7 3 29 2 * 2030', DEFAULT, DEFAULT, true), ('tidy', '30 seconds', 'postgres', 'postgres', true),
             (NULL, '@weekly', DEFAULT, DEFAULT, false)",
        db.name
    ))
    .await;
    let import = ["import", "pg-cron", "--from", &db.superuser_url, "--apply"];
    let (plan, notes) = ended(db.cli(&import[..4]).await, true);
    assert!(plan.contains("-02-28T18:07:00Z"), "{plan}");
    assert!(notes.contains(r#"job 1: pg_cron reads "7 3 29 2 * 2030" as "7 3 29 2 *""#), "{notes}");
    let counts =
        "SELECT (SELECT count(*) FROM cron.job WHERE active), (SELECT count(*) FROM chime.cron_jobs)";
    assert_eq!(cron.text(counts).await, "2|0");

    for expected in ["3 created", "0 created, 3 imported before"] {
        assert!(ended(db.cli(&import).await, true).1.contains(expected));
        assert_eq!(cron.text(counts).await, "0|3");
        assert_eq!(
            db.rows("SELECT name, cron_expr, timezone, task_data ->> 'database', owner, enabled FROM chime.cron_jobs ORDER BY id").await,
            ["tidy|7 3 29 2 *|Asia/Tokyo||app|t", "tidy-2|30 seconds|Asia/Tokyo|postgres|postgres|t", "pg-cron-3|@weekly|Asia/Tokyo||app|f"]
        );
        // As after a crash between the two commits.
        cron.exec("UPDATE cron.job SET active = true WHERE jobid = 1").await;
    }
    db.exec(
        "UPDATE chime.cron_jobs SET command = $$DO 'BEGIN RAISE ''%'', current_setting(''TimeZone''); END'$$",
    )
    .await;
    let _node = db.node(&["--manual-only"]).await;
    assert!(db.run_now("tidy").await.starts_with("failed||America/Lima"));
}

#[tokio::test]
async fn a_job_that_cannot_move_stays_active_in_pg_cron() {
    let db = Db::new().await;
    let cron = with_fixture(&db).await;
    cron.exec(
        "INSERT INTO cron.job (schedule, nodename, database, username, command) VALUES
             ('5 seconds', DEFAULT, DEFAULT, DEFAULT, DEFAULT), ('5 seconds', 'worker', DEFAULT, DEFAULT, DEFAULT),
             ('5 seconds', DEFAULT, 'gone', DEFAULT, DEFAULT), ('5 seconds', DEFAULT, DEFAULT, 'pg_monitor', DEFAULT),
             ('5 seconds', DEFAULT, DEFAULT, DEFAULT, 'SELECT 1 --' || repeat('x', 1 << 20));
         INSERT INTO cron.job_run_details (jobid, status) VALUES (1, 'succeeded'), (1, 'running')",
    )
    .await;
    let import = ["import", "pg-cron", "--from", &db.superuser_url, "--apply", "--wait", "0s"];
    let (_, errors) = ended(db.cli(&import).await, false);
    for expected in [
        "job 1: pg_cron is running it",
        "job 2: it runs on another server, worker:",
        "job 3: its database \"gone\" does not exist",
        "SELECT chime.grant_access('pg_monitor'",
        "above the limit of 1 MiB",
    ] {
        assert!(errors.contains(expected), "{errors}");
    }
    assert_eq!(
        cron.text("SELECT bool_and(active), (SELECT count(*) FROM chime.cron_jobs) FROM cron.job").await,
        "t|0"
    );
}

#[tokio::test]
async fn a_login_that_sees_only_its_own_jobs_says_so() {
    let db = Db::new().await;
    let cron = with_fixture(&db).await;
    cron.exec(
        "INSERT INTO cron.job (schedule, username) VALUES ('5 seconds', 'app'), ('5 seconds', 'postgres')",
    )
    .await;
    let warning = "role \"app\" can see only its own pg_cron jobs";
    assert!(ended(db.cli(&["import", "pg-cron"]).await, true).1.contains(warning));
    assert!(ended(db.cli(&["import", "pg-cron", "--apply"]).await, false).1.contains(warning));
    assert_eq!(db.text("SELECT count(*) FROM chime.cron_jobs").await, "0");

    cron.exec("GRANT UPDATE ON cron.job TO app").await;
    ended(db.cli(&["import", "pg-cron", "--apply", "--own-jobs"]).await, true);
    assert_eq!(cron.text("SELECT username FROM cron.job WHERE active").await, "postgres");
    assert_eq!(db.text("SELECT name FROM chime.cron_jobs").await, "pg-cron-1");
}

/// A server with the extension in its `postgres` database, and a superuser's connection to that.
pub(super) async fn server_with_pg_cron() -> (PrivateServer, Sql) {
    let builder = PrivateServer::builder().tcp(true).setting("fsync", "off");
    let builder =
        builder.setting("shared_preload_libraries", "pg_cron").setting("cron.use_background_workers", "on");
    let server = builder.start().await.unwrap();
    let cron = Sql::connect(&server.url("postgres")).await;
    cron.exec("CREATE EXTENSION pg_cron").await;
    (server, cron)
}

/// It spans two of pg_cron's minutes.
#[tokio::test]
#[ignore = "needs pg_cron"]
async fn the_cut_over_during_a_run_leaves_every_slot_run_once() {
    let (server, cron) = server_with_pg_cron().await;
    let db = Db::empty_on(&server).await.migrate().await;
    db.exec("CREATE TABLE hits (slot timestamptz DEFAULT date_trunc('minute', now()), by_pgchime boolean)")
        .await;
    let command = "INSERT INTO hits (by_pgchime) SELECT chime.run_id() IS NOT NULL FROM pg_sleep(7)";
    // Read with seconds first, this would be due every hour.
    cron.exec(&format!(
        "SELECT cron.schedule_in_database('hit', '* * * * * 1', '{command}', '{}', 'app')",
        db.name
    ))
    .await;
    let _node = db.node(&[]).await;
    cron.exec("SELECT pg_sleep_until(date_trunc('minute', now()) + '1 minute')").await;
    cron.until("SELECT bool_or(status = 'running') FROM cron.job_run_details").await;

    let (_, notes) =
        ended(db.cli(&["import", "pg-cron", "--from", &db.superuser_url, "--apply"]).await, true);
    assert!(notes.contains("waiting for 1 job"), "{notes}");
    cron.exec("SELECT pg_sleep_until(date_trunc('minute', now()) + '1 minute')").await;
    db.until("SELECT bool_or(by_pgchime) FROM hits").await;
    assert_eq!(cron.text("SELECT status FROM cron.job_run_details").await, "succeeded");
    assert_eq!(
        db.rows("SELECT slot - min(slot) OVER (), by_pgchime FROM hits ORDER BY 1").await,
        ["00:00:00|f", "00:01:00|t"]
    );
}
