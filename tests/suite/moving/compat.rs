//! The `cron` schema that stands in for pg_cron.

use super::ended;
use super::pg_cron::server_with_pg_cron;
use crate::support::{Db, Sql};

const JOBS: &str = "SELECT jobname, schedule, command, nullif(database, current_database()), username, active FROM cron.job ORDER BY jobid";

/// Statements for a superuser, and what pg_cron answers.
const SCRIPT: &[(&str, &str)] = &[
    ("SELECT cron.schedule('0 3 29 2 *', 'SELECT 1')", "1"),
    ("SELECT cron.schedule(job_name => 'a', schedule => '0 4 29 2 *', command => 'VACUUM')", "2"),
    ("SELECT cron.schedule_in_database('b', '@yearly', 'SELECT 2', 'template1', username => 'app', active => false)", "3"),
    ("SELECT cron.alter_job(job_id := 2, active := false)", ""),
    ("SELECT cron.schedule('a', '0 5 29 2 *', 'ANALYZE')", "2"),
    (JOBS, "|0 3 29 2 *|SELECT 1||postgres|t\na|0 5 29 2 *|ANALYZE||postgres|f\nb|@yearly|SELECT 2|template1|app|f"),
    ("SELECT cron.alter_job(1, '0 6 29 2 *', 'SELECT 3', 'template1', 'app')", ""),
    ("UPDATE cron.job SET command = 'SELECT 4' WHERE jobname = 'b' RETURNING jobid", "3"),
    ("SELECT cron.unschedule('a')", "t"),
    (JOBS, "|0 6 29 2 *|SELECT 3|template1|app|t\nb|@yearly|SELECT 4|template1|app|f"),
    ("SELECT cron.unschedule('a')", "error: XX000 could not find valid entry for job 'a'"),
    ("SELECT cron.unschedule('b')", "error: XX000 could not find valid entry for job 'b'"),
    ("SELECT cron.unschedule(99)", "error: XX000 could not find valid entry for job 99"),
    ("SELECT cron.alter_job(99, active => true)", "error: Job 99 does not exist or you don't own it"),
    ("SELECT cron.alter_job(1)", "error: no updates specified"),
    ("SELECT cron.schedule('c', '61 * * * *', 'SELECT')", "error: 22023"),
    ("SELECT cron.schedule('c', NULL, 'SELECT')", "error: schedule can not be NULL"),
    ("SELECT cron.schedule_in_database('c', '@daily', 'SELECT', 'gone')", "error: 3D000"),
    ("UPDATE cron.job SET nodename = ''", ""),
    ("UPDATE cron.job SET database = current_database(), jobname = 'd' WHERE jobid = 3", ""),
    (JOBS, "|0 6 29 2 *|SELECT 3|template1|app|t\nd|@yearly|SELECT 4||app|f"),
    ("SELECT cron.unschedule(jobid) FROM cron.job", "t\nt"),
    ("DELETE FROM cron.job_run_details WHERE end_time < now() - interval '7 days'", ""),
    (
        "SELECT string_agg(attname, ' ' ORDER BY attnum) FROM pg_attribute
         WHERE attrelid IN ('cron.job'::regclass, 'cron.job_run_details'::regclass) AND attnum > 0 GROUP BY attrelid ORDER BY 1",
        "jobid runid job_pid database username command status return_message start_time end_time\n\
         jobid schedule command nodename nodeport database username active jobname",
    ),
];

async fn follow_script(superuser: &Sql) {
    for &(sql, expected) in SCRIPT {
        if let Some(expected) = expected.strip_prefix("error: ") {
            let error = superuser.error(sql).await;
            let found = format!("{} {}", error.code().code(), error.message());
            assert!(found.contains(expected), "{sql}: {found}");
        } else {
            assert_eq!(superuser.text(sql).await, expected, "{sql}");
        }
    }
}

#[tokio::test]
async fn a_pg_cron_script_runs_unchanged() {
    let db = Db::new().await;
    for _ in 0..2 {
        ended(db.cli(&["migrate", "--pg-cron-compat"]).await, true);
    }
    follow_script(&db.superuser().await).await;
}

#[tokio::test]
#[ignore = "needs pg_cron"]
async fn pg_cron_answers_that_script_the_same_and_is_never_replaced() {
    let (server, cron) = server_with_pg_cron().await;
    let db = Db::empty_on(&server).await;
    follow_script(&cron).await;
    let migrate = ["migrate", "--pg-cron-compat", "--database-url", &server.url("postgres")];
    assert!(ended(db.cli(&migrate).await, false).1.contains("the pg_cron extension is installed"));
}

#[tokio::test]
async fn jobs_made_through_it_run_and_other_roles_gain_nothing() {
    let db = Db::new().await;
    ended(db.cli(&["migrate", "--pg-cron-compat"]).await, true);
    let _node = db.node(&[]).await;
    db.exec(
        "SELECT cron.schedule('six', '0 3 29 2 * *', 'SELECT 1 / 0'), cron.schedule('1 second', 'SELECT 1')",
    )
    .await;
    assert_eq!(db.text("SELECT schedule FROM cron.job WHERE jobname = 'six'").await, "0 3 29 2 *");
    db.run_now("six").await;
    assert_eq!(db.error("UPDATE cron.job SET nodename = 'elsewhere'").await.code().code(), "0A000");
    db.until_text(
        "SELECT DISTINCT jobid, username, command, status, left(return_message, 24) FROM cron.job_run_details
         WHERE end_time >= start_time ORDER BY 1",
        "1|app|SELECT 1 / 0|failed|ERROR:  division by zero\n2|app|SELECT 1|succeeded|1 row",
    )
    .await;

    let (other, role) = (db.superuser().await, format!("{}_cron_user", db.name));
    other.exec(&format!("CREATE ROLE {role} LOGIN; SET SESSION AUTHORIZATION {role}")).await;
    for sql in [
        JOBS,
        "TABLE cron.job_run_details",
        "SELECT cron.schedule('@daily', 'SELECT')",
        "SELECT cron.unschedule(1)",
    ] {
        assert_eq!(other.error(sql).await.code().code(), "42501", "{sql}");
    }
    db.exec(&format!("SELECT chime.grant_access('{role}')")).await;
    other.exec("SELECT cron.alter_job(cron.schedule('mine', '@yearly', 'SELECT'), active => false)").await;
    assert_eq!(other.text(JOBS).await, format!("mine|@yearly|SELECT||{role}|f"));
    assert_eq!(
        other.text("SELECT cron.unschedule('mine'), (SELECT count(*) FROM cron.job_run_details)").await,
        "t|0"
    );
    other.error("SELECT cron.schedule('six', '@daily', 'SELECT')").await;
    other.error("SELECT cron.schedule_in_database('new', '@daily', 'SELECT', NULL, 'app')").await;
    other.error("SELECT cron.unschedule(1)").await;
}
