//! SQL jobs: transactions, context, output and isolation (G4, G8).

use crate::support::{Db, NodeProcess};

/// One session for all jobs, so that anything left behind would reach the next.
async fn one_session() -> (Db, NodeProcess) {
    let db = Db::new().await;
    db.exec("CREATE TABLE t (n int); CREATE TABLE seen (what text)").await;
    let node = db.node(&["--sql-connections", "1"]).await;
    (db, node)
}

async fn run_with(db: &Db, command: &str, task_data: &str) -> String {
    db.exec(&format!(
        "SELECT chime.schedule('j', NULL, $job${command}$job$, task_data => $job${task_data}$job$)"
    ))
    .await;
    db.run_now("j").await
}

async fn run(db: &Db, command: &str) -> String {
    run_with(db, command, "{}").await
}

async fn take_rows(db: &Db) -> String {
    db.rows("DELETE FROM t RETURNING n").await.join(",")
}

const LEAVE_STATE: &str = "CREATE TEMP TABLE leftover (); PREPARE leftover AS SELECT 1; SELECT pg_advisory_lock(42); LISTEN leftover;
                           DECLARE leftover CURSOR WITH HOLD FOR SELECT 1; SET work_mem = '77MB'; SET default_transaction_read_only = on";
const FIND_STATE: &str = "INSERT INTO seen SELECT concat(to_regclass('pg_temp.leftover'), (SELECT min(name) FROM pg_prepared_statements),
                              (SELECT min(objid::int) FROM pg_locks WHERE objid = 42 AND objsubid = 1 AND pid = pg_backend_pid()), (SELECT min(c) FROM pg_listening_channels() c),
                              (SELECT min(name) FROM pg_cursors WHERE is_holdable), nullif(current_setting('work_mem'), '4MB'))";

#[tokio::test]
async fn a_command_is_one_transaction_and_reports_notices_counts_and_errors() {
    let (db, _node) = one_session().await;
    let notice = "DO $$ BEGIN RAISE NOTICE 'héllo'; END $$; INSERT INTO t VALUES (1), (2) -- done";
    assert_eq!(run(&db, notice).await, "succeeded|NOTICE: héllo\n2 rows|");
    assert_eq!(take_rows(&db).await, "1,2");

    let failed = run(&db, "INSERT INTO t VALUES (1); DO $$ BEGIN RAISE 'boom' USING DETAIL = 'the detail', ERRCODE = 'P0099'; END $$").await;
    assert!(failed.starts_with("failed||boom (SQLSTATE P0099)\nDETAIL: the detail"), "{failed}");
    assert_eq!(take_rows(&db).await, "");
    db.until_text("SELECT transactional, last_status, failures_in_a_row FROM chime.job_status", "t|failed|1")
        .await;

    db.exec("CREATE TABLE deferred (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)").await;
    assert!(run(&db, "INSERT INTO deferred VALUES (1), (1)").await.contains("23505"));
}

#[tokio::test]
async fn what_cannot_be_a_transaction_runs_statement_by_statement() {
    let (db, _node) = one_session().await;
    let upkeep = "SET maintenance_work_mem = '66MB'; VACUUM t; CREATE INDEX CONCURRENTLY ON t (n);
                  INSERT INTO seen VALUES (current_setting('maintenance_work_mem'))";
    assert_eq!(run(&db, upkeep).await, "succeeded|1 row|");
    assert_eq!(db.text("TABLE seen").await, "66MB");
    db.until_text("SELECT transactional FROM chime.job_status", "f").await;

    assert!(
        run(&db, "INSERT INTO t VALUES (1); SELECT 1/0; DELETE FROM t; VACUUM t")
            .await
            .starts_with("failed|1 row|division by zero")
    );
    assert_eq!(take_rows(&db).await, "1");

    db.exec("CREATE PROCEDURE p() LANGUAGE plpgsql AS $$ BEGIN INSERT INTO t VALUES (chime.attempt()); COMMIT; END $$").await;
    assert_eq!(run(&db, "SET work_mem = '8MB'; CALL p()").await, "succeeded||");
    assert!(
        run(&db, "BEGIN; INSERT INTO t VALUES (2); COMMIT; BEGIN; INSERT INTO t VALUES (3)")
            .await
            .contains("left a transaction open")
    );
    assert_eq!(take_rows(&db).await, "1,2");
}

#[tokio::test]
async fn the_transaction_switch_overrides_and_errors_name_it() {
    let (db, _node) = one_session().await;
    let commits = "DO $$ BEGIN INSERT INTO t VALUES (1); COMMIT; END $$";
    assert!(run(&db, commits).await.contains(r#""transaction": false"#));
    assert_eq!(run_with(&db, commits, r#"{"transaction": false}"#).await, "succeeded||");
    for command in ["VACUUM t", "INSERT INTO t VALUES (2); END"] {
        let failed = run_with(&db, command, r#"{"transaction": true}"#).await;
        assert!(failed.starts_with("failed") && failed.contains(r#""transaction": false"#), "{failed}");
    }
    assert!(run(&db, "LOCK TABLE t; VACUUM t").await.contains(r#""transaction": true"#));
    assert_eq!(take_rows(&db).await, "1");
}

#[tokio::test]
async fn a_vacuum_that_skips_a_named_table_has_failed() {
    let (db, _node) = one_session().await;
    for command in [
        "VACUUM t, pg_database",
        "ANALYZE pg_database",
        "SET client_min_messages = error; VACUUM pg_database",
        "SET client_min_messages = error; ANALYZE pg_database",
    ] {
        let failed = run(&db, command).await;
        assert!(failed.starts_with("failed") && failed.contains("lack of permission"), "{failed}");
    }
    assert!(run(&db, "ANALYZE").await.starts_with("succeeded"));
}

#[tokio::test]
async fn a_run_is_told_its_context_and_gets_its_settings() {
    let (db, _node) = one_session().await;
    let command = "INSERT INTO seen SELECT concat_ws('|', current_setting('TimeZone'), current_setting('work_mem'), current_setting('search_path'));
                   RESET ALL;
                   INSERT INTO seen SELECT concat_ws('|', chime.job_name(), chime.run_id(), chime.scheduled_for() AT TIME ZONE 'UTC',
                       chime.last_success_slot() AT TIME ZONE 'UTC', chime.attempt(), chime.shard(), chime.shards(), chime.args(), length(chime.idempotency_key()))";
    let data = r#"{"args": {"n": 12345678901234567890.5, "s": "it's \\ fine"}, "settings": {"work_mem": "9MB", "search_path": "a, public"}}"#;
    db.exec(&format!("SELECT chime.schedule('o''brien', NULL, $${command}$$, timezone => 'Asia/Tokyo', task_data => $${data}$$)")).await;
    db.exec("CALL chime.wait(chime.run_now('o''brien', '2020-01-01Z'))").await;
    db.exec("CALL chime.wait(chime.run_now('o''brien', '2020-01-02Z', '[1]'))").await;
    assert_eq!(
        db.rows("TABLE seen").await,
        [
            "Asia/Tokyo|9MB|a, public",
            r#"o'brien|1|2020-01-01 00:00:00|1|0|1|{"n": 12345678901234567890.5, "s": "it's \\ fine"}|36"#,
            "Asia/Tokyo|9MB|a, public",
            "o'brien|2|2020-01-02 00:00:00|2020-01-01 00:00:00|1|0|1|[1]|36"
        ]
    );
    assert!(run_with(&db, "SELECT 1", r#"{"settings": {"work_mem": "lots"}}"#).await.contains("work_mem"));
}

#[tokio::test]
async fn a_job_may_choose_its_role_and_its_transaction_mode() {
    let (db, _node) = one_session().await;
    let role = format!("{}_writer", db.name);
    db.superuser().await.exec(&format!("CREATE ROLE {role} ROLE app; GRANT INSERT ON seen TO {role}")).await;
    let isolation = "INSERT INTO seen VALUES (current_setting('transaction_isolation'))";
    for (command, task_data) in [
        (format!("SET ROLE {role}; INSERT INTO seen VALUES (current_user)"), "{}"),
        (format!("SET work_mem = '8MB'; SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; {isolation}"), "{}"),
        (isolation.into(), r#"{"settings": {"default_transaction_isolation": "serializable"}}"#),
        ("SET TRANSACTION READ ONLY; SELECT 1".into(), "{}"),
    ] {
        assert_eq!(run_with(&db, &command, task_data).await, "succeeded|1 row|", "{command}");
    }
    assert_eq!(db.rows("TABLE seen").await, [&role, "repeatable read", "serializable"]);
    assert!(run(&db, "INSERT INTO t VALUES (1); SET TRANSACTION READ ONLY").await.starts_with("failed"));
    assert_eq!(take_rows(&db).await, "");
}

#[tokio::test]
async fn a_job_inherits_nothing_from_the_one_before() {
    let (db, _node) = one_session().await;
    for ending in [
        "",
        "; SELECT 1/0",
        "; COMMIT",
        "; COMMIT; BEGIN; SELECT 1/0",
        "; BEGIN",
        "; SELECT pg_terminate_backend(pg_backend_pid())",
    ] {
        db.exec(&format!(
            "SELECT chime.schedule('messy', NULL, $${LEAVE_STATE}{ending}$$, on_crash => 'fail')"
        ))
        .await;
        db.run_now("messy").await;
        assert_eq!(run(&db, FIND_STATE).await, "succeeded|1 row|", "{ending}");
        assert_eq!(db.rows("DELETE FROM seen RETURNING what").await, [""], "{ending}");
    }
}

#[tokio::test]
async fn floods_are_capped_and_a_copy_without_a_client_is_refused() {
    let (db, _node) = one_session().await;
    let flood = "DO $$ BEGIN FOR i IN 1..3000 LOOP RAISE NOTICE '%', repeat('x', 100); END LOOP; RAISE '%', repeat('y', 200000); END $$";
    run(&db, flood).await;
    assert!(db.get::<bool>("SELECT octet_length(output) BETWEEN 60000 AND 65536 AND octet_length(error) BETWEEN 60000 AND 65536 FROM chime.runs").await);
    assert_eq!(run(&db, "SELECT generate_series(1, 50000)").await, "succeeded|50000 rows|");
    assert!(run(&db, "COPY t FROM STDIN").await.contains("needs a client"));
}

#[tokio::test]
async fn a_timeout_ends_even_a_job_that_catches_the_cancel() {
    let (db, _node) = one_session().await;
    let stubborn = "INSERT INTO t VALUES (1); DO $$ BEGIN LOOP BEGIN PERFORM pg_sleep(999); EXCEPTION WHEN query_canceled THEN END; END LOOP; END $$";
    db.exec(&format!("SELECT chime.schedule('stubborn', NULL, $j${stubborn}$j$, timeout => '300 ms')")).await;
    assert_eq!(db.run_now("stubborn").await, "timed_out||stopped at its timeout of 300ms");
    db.until_text(
        "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'",
        "",
    )
    .await;
    assert_eq!(run(&db, "TABLE t").await, "succeeded|0 rows|");
}

#[tokio::test]
async fn a_burst_runs_each_job_once_whatever_its_neighbours_do() {
    let db = Db::new().await;
    db.exec(&format!(
        "CREATE TABLE t (n int); CREATE TABLE seen (what text); SELECT pg_advisory_lock(1);
         CREATE FUNCTION messy() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
             RAISE NOTICE 'from %', chime.job_name(); EXECUTE $x${LEAVE_STATE}$x$; END $$;
         INSERT INTO chime.cron_jobs (name, run_at, timezone, command)
         SELECT i, now(), 'Asia/Tokyo', CASE WHEN i = 5 THEN 'SELECT pg_advisory_xact_lock(1)' WHEN i % 50 = 0 THEN 'INSERT INTO t VALUES (1/0)'
                               WHEN i % 10 = 1 THEN 'SELECT messy()' WHEN i % 10 = 2 THEN $x${FIND_STATE}$x$
                               ELSE $$INSERT INTO t SELECT chime.job_name()::int WHERE current_setting('TimeZone') = 'Asia/Tokyo' --$$ END
         FROM generate_series(1, 400) i"
    ))
    .await;
    let _node = db.node(&["--sql-connections", "3"]).await;
    let tally = "SELECT status, count(*), count(DISTINCT job_id) FROM chime.runs GROUP BY 1 ORDER BY 1";
    db.until_text(tally, "failed|8|8\nrunning|1|1\nsucceeded|391|391").await;
    assert_eq!(db.text("SELECT job_name FROM chime.runs WHERE status = 'running'").await, "5");
    assert_eq!(db.text("SELECT count(*), count(DISTINCT n) FROM t").await, "311|311");
    assert_eq!(db.text("SELECT count(*), string_agg(what, '') FROM seen").await, "40|");
    assert_eq!(
        db.text("SELECT DISTINCT job_name::int % 50, error FROM chime.runs WHERE status = 'failed'").await,
        "0|division by zero (SQLSTATE 22012)"
    );
    db.until_text(
        "SELECT count(*) FROM chime.runs WHERE output = format(E'NOTICE: from %s\\n1 row', job_name)",
        "40",
    )
    .await;

    db.exec("SELECT chime.cancel(id) FROM chime.runs WHERE status = 'running'").await;
    db.until_text("SELECT status FROM chime.runs WHERE job_name = '5'", "cancelled").await;
}

#[tokio::test]
async fn a_job_ends_the_same_in_a_burst_as_alone() {
    let db = Db::new().await;
    db.exec(
        "CREATE TABLE t (n int);
         INSERT INTO chime.cron_jobs (run_at, timeout, description, command)
         SELECT now(), timeout, place, command FROM generate_series(1, 10), unnest('{NULL, 1h}'::interval[]) timeout, unnest(ARRAY[
             'WITH two AS (VALUES (1), (2)) INSERT INTO t TABLE two',
             'INSERT INTO t VALUES (1) RETURNING n',
             'SELECT generate_series(1, 3); DELETE FROM t WHERE n < 0; DO $d$ BEGIN END $d$',
             'DO $d$ BEGIN RAISE NOTICE ''hello''; END $d$',
             'INSERT INTO t VALUES (100); SELECT 1 / 0',
             'DO $d$ BEGIN INSERT INTO t VALUES (100); COMMIT; END $d$']) WITH ORDINALITY c (command, place)",
    )
    .await;
    let _node = db.node(&["--sql-connections", "2"]).await;
    let endings = "SELECT j.description, r.output, split_part(r.error, E'\\n', 1), count(*), count(DISTINCT r.error) < 2
                   FROM ONLY chime.runs r JOIN chime.cron_jobs j ON j.id = r.job_id GROUP BY 1, 2, 3 ORDER BY 1";
    let expected = "1|2 rows||20|t\n2|1 row||20|t\n3|3 rows\n0 rows||20|t\n4|NOTICE: hello||20|t\n\
                    5||division by zero (SQLSTATE 22012)|20|t\n6||invalid transaction termination (SQLSTATE 2D000)|20|t";
    db.until_text(endings, expected).await;
    assert_eq!(db.text("SELECT count(*), max(n) FROM t").await, "60|2");
}

#[tokio::test]
async fn a_pause_reaches_jobs_that_wait_behind_another_on_its_session() {
    let db = Db::new().await;
    db.exec("INSERT INTO chime.cron_jobs (run_at, command) SELECT now(), 'UPDATE chime.cron_jobs SET enabled = false' FROM generate_series(1, 10)").await;
    let _node = db.node(&["--sql-connections", "1"]).await;
    db.until_text("SELECT status, count(*) FROM chime.runs GROUP BY 1 ORDER BY 1", "missed|9\nsucceeded|1")
        .await;
}

#[tokio::test]
async fn jobs_wait_while_the_server_has_no_connection_for_them() {
    let db = Db::new().await;
    let _node = db.node(&[]).await;
    db.until("SELECT listening FROM chime.nodes").await;
    let superuser = db.superuser().await;
    superuser.exec(&format!("ALTER DATABASE {} CONNECTION LIMIT 1", db.name)).await;
    superuser.exec("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'pgchime job'").await;
    db.exec(
        "INSERT INTO chime.cron_jobs (run_at, command) SELECT now(), 'SELECT 1' FROM generate_series(1, 5)",
    )
    .await;
    db.until_text("SELECT status, count(*) FROM chime.runs GROUP BY 1", "pending|5").await;
    superuser.exec(&format!("ALTER DATABASE {} CONNECTION LIMIT -1", db.name)).await;
    db.until_text("SELECT status, attempt, count(*) FROM chime.runs GROUP BY 1, 2", "succeeded|1|5").await;
}
