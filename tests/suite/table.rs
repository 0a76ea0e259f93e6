//! Writing to `chime.cron_jobs`, with no node running.

use futures::SinkExt;

use crate::support::{Db, assert_has};

#[tokio::test]
async fn a_bad_row_fails_its_statement_with_the_value_the_rule_and_the_fix() {
    let db = Db::new().await;
    let cases = [
        ("cron_expr", "'0 25 * * *'", "25", "0 to 23"),
        ("cron_expr, every", "'@daily', '1 hour'", "more than one schedule", "NULL"),
        ("every", "'99 ms'", "00:00:00.099", "100 ms"),
        ("every", "'1 month'", "months", "cron_expr"),
        ("timezone", "'UTC+8'", "UTC+8", "backwards"),
        ("cron_expr, timezone", "'CRON_TZ=Asia/Tokyo 0 9 * * *', 'Europe/Paris'", "Asia/Tokyo", ""),
        ("run_at", "'infinity'", "infinity", "years"),
        ("starts_at, ends_at", "'2030-01-02', '2030-01-01'", "not after", "NULL"),
        ("kind", "'htpp'", "htpp", "Did you mean \"http\""),
        ("overlap", "'skipp'", "skipp", "queue, skip, replace"),
        ("catch_up, overlap", "'all', 'skip'", "conflicts", "queue"),
        ("max_attempts", "0", "max_attempts 0", "1 or more"),
        ("shards", "10001", "10001", "10000"),
        ("timeout", "'0'", "timeout", "NULL"),
        ("jitter", "'-1 s'", "jitter", "between 0"),
        ("concurrency_group", "'nope'", "nope", "set_group"),
        ("task_data", "'[1]'", "no JSON object", "args"),
        ("task_data", r#"'{"setings": {}}'"#, "setings", "Did you mean \"settings\""),
        ("task_data", r#"'{"transaction": "no"}'"#, "boolean", "statement by statement"),
        ("task_data", "jsonb_build_object('args', repeat('x', 1100000))", "1 MiB", "table"),
        ("task_data", r#"'{"database": null}'"#, "leave the key out", "database"),
        ("task_data", r#"'{"settings": {"search_path": ["a"]}}'"#, "search_path", "work_mem"),
        ("task_data", r#"'{"settings": {"jit": null}}'"#, "jit", "work_mem"),
        ("delete_after", "'1 day'", "no one-shot", "NULL"),
    ];
    db.exec("INSERT INTO chime.cron_jobs (name, command) VALUES ('good', 'SELECT 1')").await;
    for (columns, values, message, hint) in cases {
        let insert = format!(
            "INSERT INTO chime.cron_jobs (name, command, {columns}) VALUES ('bad', 'SELECT 1', {values})"
        );
        for sql in [insert, format!("UPDATE chime.cron_jobs SET ({columns}) = ROW({values})")] {
            let error = db.error(&sql).await;
            assert!(
                error.message().starts_with("job \"") && error.message().contains(message),
                "{sql}: {error}"
            );
            assert!(error.hint().unwrap().contains(hint), "{sql}: {error}");
            assert!(!error.where_().unwrap().contains("check_cron"), "{sql}: {error:?}");
        }
    }
    assert!(
        db.error("INSERT INTO chime.cron_jobs (command) VALUES (E' \\n')")
            .await
            .message()
            .contains("command is empty")
    );
    assert_eq!(
        db.text("SELECT name, version, chime.global_version() FROM chime.cron_jobs").await,
        "good|1|1"
    );
}

#[tokio::test]
async fn sloppy_input_is_stored_as_clean_input_would_be() {
    let db = Db::new().await;
    db.exec(
        "INSERT INTO chime.cron_jobs (name, cron_expr, every, timezone, kind, overlap, on_crash, command, task_data, max_attempts, run_on)
         VALUES ('', '', '1 min', E' europe/BERLIN\\r\\n', ' SQL ', 'Skip ', '', 'SELECT 1', NULL, NULL, '')",
    )
    .await;
    let stored = "SELECT name, cron_expr IS NULL, timezone, kind, overlap, on_crash, task_data, max_attempts, run_on IS NULL FROM chime.cron_jobs";
    assert_eq!(db.text(stored).await, "job-1|t|Europe/Berlin|sql|skip|retry|{}|1|t");
}

#[tokio::test]
async fn copy_and_upserts_work_as_on_any_table() {
    let db = Db::new().await;
    let sink =
        db.0.copy_in("COPY chime.cron_jobs (name, cron_expr, command) FROM STDIN (FORMAT csv)")
            .await
            .unwrap();
    let mut sink = std::pin::pin!(sink);
    sink.send(bytes::Bytes::from("a,@daily,SELECT 1\r\nb,\"\",SELECT 2\r\n")).await.unwrap();
    assert_eq!(sink.finish().await.unwrap(), 2);

    db.exec(
        "INSERT INTO chime.cron_jobs (name, cron_expr, command) VALUES ('a', '@daily', 'SELECT 1'), ('b', '@hourly', 'SELECT 2'), ('c', NULL, 'SELECT 3')
         ON CONFLICT (name) DO UPDATE SET cron_expr = excluded.cron_expr, command = excluded.command",
    )
    .await;
    assert_eq!(
        db.rows("SELECT name, cron_expr, version FROM chime.cron_jobs ORDER BY name").await,
        ["a|@daily|1", "b|@hourly|2", "c||1"]
    );
}

#[tokio::test]
async fn a_whole_row_written_back_is_no_edit_and_a_stale_one_fails() {
    let db = Db::new().await;
    db.exec("INSERT INTO chime.cron_jobs (name, run_at, command) VALUES ('j', '2099-01-01 10:00:00.654321Z', 'SELECT 1')").await;
    // As a form does it: every column, with times cut to the second and NULL text as an empty string.
    let write_back: String = db
        .get(
            "SELECT 'UPDATE chime.cron_jobs SET ' || string_agg(format('%I = %s', key, CASE
                 WHEN data_type LIKE 'timestamp%' THEN quote_nullable(date_trunc('second', value::timestamptz))
                 WHEN data_type = 'text' THEN quote_literal(coalesce(value, '')) ELSE quote_nullable(value) END), ', ')
             FROM chime.cron_jobs j, jsonb_each_text(to_jsonb(j))
             JOIN information_schema.columns c ON c.table_name = 'cron_jobs' AND column_name = key",
        )
        .await;
    let state = "SELECT to_jsonb(j), chime.global_version(), (SELECT count(*) FROM chime.job_changes) FROM chime.cron_jobs j";
    let before = db.text(state).await;
    db.exec(&write_back).await;
    assert_eq!(db.text(state).await, before);

    db.exec("SELECT chime.pause('j')").await;
    assert!(db.error(&write_back).await.message().contains("version 1 is stale"));
    assert_eq!(db.text("SELECT enabled, version FROM chime.cron_jobs").await, "f|2");
}

#[tokio::test]
async fn schedule_is_an_upsert_that_keeps_the_id_the_phase_and_the_pause() {
    let db = Db::new().await;
    let schedule =
        |command: &str| format!("SELECT chime.schedule('j', '@every 1h', '{command}', max_attempts => 3)");
    let identity =
        "SELECT id, schedule_set_at, enabled, max_attempts FROM chime.cron_jobs WHERE deleted_at IS NULL";
    db.exec(&schedule("SELECT 1")).await;
    db.exec("SELECT chime.pause('j')").await;
    let before = db.text(identity).await;

    assert_eq!(db.text("SELECT chime.unschedule('j'), chime.unschedule('j', true)").await, "t|f");
    assert!(db.error("SELECT chime.resume('j')").await.hint().unwrap().contains("deleted"));
    db.exec(&schedule("SELECT 2")).await;
    assert_eq!(db.text(identity).await, before);

    db.exec("SELECT chime.schedule('nightly-report', NULL, 'SELECT 1')").await;
    for call in ["pause", "resume", "unschedule", "run_now", "restore"] {
        let error = db.error(&format!("SELECT chime.{call}('nightly-repotr')")).await;
        assert!(
            error.message().contains("does not exist")
                && error.hint().unwrap().contains("\"nightly-report\""),
            "{error}"
        );
    }
}

#[tokio::test]
async fn job_changes_tell_who_changed_what() {
    let db = Db::new().await;
    db.exec("INSERT INTO chime.cron_jobs (name, command) VALUES ('j', 'SELECT 1'), ('k', 'SELECT 9')").await;
    db.superuser().await.exec("UPDATE chime.cron_jobs SET command = 'SELECT 2' WHERE name = 'j'").await;
    db.exec("DELETE FROM chime.cron_jobs WHERE name = 'j'; TRUNCATE chime.cron_jobs").await;
    assert_eq!(
        db.rows("SELECT job_name, operation, changed_by = 'app', old ->> 'command', new ->> 'command' FROM chime.job_changes ORDER BY job_name, id").await,
        ["j|insert|t||SELECT 1", "j|update|f|SELECT 1|SELECT 2", "j|delete|t|SELECT 2|", "k|insert|t||SELECT 9", "k|truncate|t|SELECT 9|"]
    );
    assert_eq!(db.text("SELECT chime.global_version()").await, "4");
}

#[tokio::test]
async fn editors_neither_block_nor_fail_each_other() {
    let db = Db::new().await;
    db.exec("INSERT INTO chime.cron_jobs (name, command) VALUES ('a', 'SELECT 1'), ('b', 'SELECT 1')").await;
    let other = db.session().await;
    for (round, level) in ["REPEATABLE READ", "SERIALIZABLE"].into_iter().enumerate() {
        let version: i64 = db.get("SELECT chime.global_version()").await;
        for (session, name) in [(&*db, "a"), (&other, "b")] {
            session.exec(&format!("BEGIN ISOLATION LEVEL {level}; SET LOCAL lock_timeout = '5s'; SET LOCAL enable_seqscan = off")).await;
            session
                .exec(&format!("UPDATE chime.cron_jobs SET description = '{round}' WHERE name = '{name}'"))
                .await;
        }
        other.exec("COMMIT").await;
        assert_eq!(other.get::<i64>("SELECT chime.global_version()").await, version + 1);
        db.exec("COMMIT").await;
        assert_eq!(
            other.get::<i64>("SELECT chime.global_version()").await,
            version + 2,
            "a late commit raises it too"
        );
    }
}

#[tokio::test]
async fn status_needs_no_node() {
    let db = Db::new().await;
    db.exec("INSERT INTO chime.cron_jobs (name, cron_expr, command) VALUES ('j', '0 3 * * *', 'SELECT 1')")
        .await;
    let status = "SELECT schedule, state, next_run_at, overdue, problem LIKE 'no node has seen%pgchime run%' FROM chime.job_status";
    assert_eq!(db.text(status).await, "0 3 * * *|scheduled||f|t");
    db.exec("ALTER TABLE chime.cron_jobs DISABLE TRIGGER USER; UPDATE chime.cron_jobs SET updated_at = now() - interval '11 s'").await;
    assert_eq!(db.text(status).await, "0 3 * * *|scheduled||t|t");
}

#[tokio::test]
async fn every_column_has_a_comment() {
    let db = Db::new().await;
    let bare = "SELECT attname FROM pg_attribute WHERE attrelid = 'chime.cron_jobs'::regclass AND attnum > 0 AND col_description(attrelid, attnum) IS NULL";
    assert_eq!(db.text(bare).await, "");
}

#[tokio::test]
async fn retry_delays_double_up_to_an_hour() {
    let db = Db::new().await;
    let cases = [
        ("'failed', 1, 0, 1, '10 s', 'retry', 0", ""),
        ("'failed', 1, 0, 3, '10 s', 'retry', 0", "00:00:10"),
        ("'timed_out', 2, 0, 3, '10 s', 'retry', 0.5", "00:00:21"),
        ("'failed', 3, 0, 3, '10 s', 'retry', 0", ""),
        ("'failed', 5000, 0, 9999, '10 s', 'retry', 0.9", "01:00:00"),
        ("'lost', 0, 3, 1, '10 s', 'retry', 0", "00:00:00"),
        ("'lost', 0, 4, 9, '10 s', 'retry', 0", ""),
        ("'lost', 0, 1, 9, '10 s', 'fail', 0", ""),
        ("'cancelled', 0, 0, 9, '10 s', 'retry', 0", ""),
    ];
    for (arguments, expected) in cases {
        assert_eq!(db.text(&format!("SELECT chime.retry_delay({arguments})")).await, expected, "{arguments}");
    }
}

#[tokio::test]
async fn a_url_needs_a_valid_host_and_port() {
    let db = Db::new().await;
    let schedule = |url| format!("SELECT chime.schedule('j', NULL, '{url}', kind => 'http')");
    for url in ["http://a.test:65536/", "http://a.test:PORT/", "https://u:hidden@a .test", "http://[::1/"] {
        let error = db.error(&schedule(url)).await;
        assert!(error.message().contains("no valid host") && !error.message().contains("hidden"), "{error}");
    }
    for url in [
        "http://a.test:65535",
        "HTTPS://u:p@[::1]:8/a b?c=d:e@f",
        "http://bücher.test#x",
        "http://$secret(H)/",
    ] {
        db.exec(&schedule(url)).await;
    }
}

#[tokio::test]
async fn options_and_urls_that_got_past_the_triggers_show_as_invalid() {
    let db = Db::new().await;
    db.exec(
        r#"ALTER TABLE chime.cron_jobs DISABLE TRIGGER USER;
           INSERT INTO chime.cron_jobs (name, run_at, kind, command, task_data) VALUES
               ('a', now(), 'sql', 'SELECT', '{"setings": {}}'), ('b', now(), 'http', 'a.test', '{}'),
               ('c', now(), 'sql', 'SELECT', '7'), ('d', now(), 'sql', 'SELECT', '{"transaction": true}')"#,
    )
    .await;
    let _node = db.node(&[]).await;
    let states = "SELECT string_agg(state, ' ' ORDER BY name) FROM chime.job_status";
    db.until_text(states, "invalid invalid invalid done").await;
    assert!(db.text("SELECT problem FROM chime.job_status WHERE name = 'a'").await.contains("\"settings\""));
}

#[tokio::test]
async fn rows_with_their_own_or_null_ids_do_not_fail_later_inserts() {
    let db = Db::new().await;
    db.exec(
        "INSERT INTO chime.cron_jobs (id, command) VALUES (1, 'SELECT'), (3, 'SELECT'), (9223372036854775807, 'SELECT');
         INSERT INTO chime.cron_jobs (command) VALUES ('SELECT');
         INSERT INTO chime.cron_jobs (id, command) VALUES (2, 'SELECT');
         INSERT INTO chime.cron_jobs (id, command) VALUES (NULL, 'SELECT');
         INSERT INTO chime.cron_jobs (name, command) VALUES ('job-7', 'SELECT');
         INSERT INTO chime.cron_jobs (command) VALUES ('SELECT')",
    )
    .await;
    let names = db.rows("SELECT name FROM chime.cron_jobs ORDER BY id LIMIT 7").await;
    assert_eq!(names, ["job-1", "job-2", "job-3", "job-4", "job-5", "job-7", "job-7-2"]);
}

#[tokio::test]
async fn a_schedule_that_has_ended_already_gets_a_warning() {
    let db = Db::new().await;
    // A job's output has the warnings of its statements.
    let _node = db.node(&[]).await;
    let schedule = "SELECT chime.schedule('over', '@daily', 'SELECT', ends_at => '2020-01-01Z')";
    db.define("writer", "sql", schedule, "{}").await;
    assert_has(&db.run_now("writer").await, "ends_at is in the past");

    let edit = db.cli(&["edit", "over", "--every", "1h"]).await;
    assert_has(&String::from_utf8_lossy(&edit.stderr), "--ends-at is in the past");
}

#[tokio::test]
async fn schedule_has_an_argument_for_every_column_that_users_set() {
    let db = Db::new().await;
    let without = "SELECT attname FROM pg_attribute WHERE attrelid = 'chime.cron_jobs'::regclass AND attnum > 0
                     AND attname <> ALL (SELECT unnest(proargnames) FROM pg_proc WHERE oid = 'chime.schedule'::regproc) ORDER BY attnum";
    assert_eq!(
        db.rows(without).await,
        ["id", "version", "created_at", "updated_at", "deleted_at", "schedule_set_at", "slots_since"]
    );
    let role = db.granted_role("tenant", "'{sql}'").await.name;
    db.exec(&format!(
        "SELECT chime.schedule('j', NULL, 'SELECT 1', suspend_after => 3, suspend_for => '1 h', owner => '{role}');
         SELECT chime.schedule('j', NULL, 'SELECT 2')"
    ))
    .await;
    let stored = db.text("SELECT suspend_after, suspend_for, owner FROM chime.cron_jobs").await;
    assert_eq!(stored, format!("3|01:00:00|{role}"));
}

#[tokio::test]
async fn a_suggested_name_has_something_in_common_with_the_typed_one() {
    let db = Db::new().await;
    let nearest = "SELECT chime.nearest(typed, '{en,x,sql}') FROM unnest('{da,v,X,slq}'::text[]) typed";
    assert_eq!(db.rows(nearest).await, ["", "", "x", "sql"]);
}
