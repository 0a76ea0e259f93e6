use std::process::Stdio;

use super::{assert_refused, firsts, json, ok, outcome};
use crate::support::{Db, pgchime, server};

#[tokio::test]
async fn an_edit_changes_what_it_names_and_an_empty_value_unsets() {
    let db = Db::new().await;
    let added =
        ok(&db, "add|j|--cron|30 2 * * *|--timezone|europe/berlin|--timeout|1h30m|--shards|3|-c|SELECT 1")
            .await;
    assert!(added.starts_with("added \"j\": at 02:30 every day (Europe/Berlin); next run 2"), "{added}");
    let row =
        "SELECT cron_expr, every, run_at AT TIME ZONE 'UTC', timeout, shards, command FROM chime.cron_jobs";

    ok(&db, "edit|j|--every|5 Minutes|--shards|").await;
    assert_eq!(db.text(row).await, "|00:05:00||01:30:00|1|SELECT 1");
    assert!(ok(&db, "edit| j |--every|00:05:00").await.starts_with("no change"));

    ok(&db, "edit|j|--at|2999-01-31 09:00|--timeout||--rename|k").await;
    assert_eq!(db.text(row).await, "||2999-01-31 08:00:00||1|SELECT 1");
    let changes = ok(&db, "changes|k").await;
    assert!(changes.lines().next().unwrap().contains("name: \"j\" -> \"k\""), "{changes}");
    assert_eq!(changes.lines().count(), 3);
}

#[tokio::test]
async fn what_show_prints_can_be_written_back() {
    let db = Db::new().await;
    db.exec(
        r#"INSERT INTO chime.cron_jobs (name, command, every, jitter, task_data)
           VALUES ('j', 'SELECT', '8 days 1.000250 s', '0', '{"args": [12345678901234567890123, 0.1000000000000000000001]}')"#,
    )
    .await;
    assert!(ok(&db, "show|j|--json").await.contains("[12345678901234567890123, 0.1000000000000000000001]"));
    let shown = ok(&db, "show|j").await;
    let field = |name| shown.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('\t')).unwrap();
    assert_eq!(field("every"), "8d1s0.25ms");
    let edit = format!(
        "edit|j|--every|{}|--jitter|{}|--task-data|{}",
        field("every"),
        field("jitter"),
        field("task_data")
    );
    assert_eq!(json(&db, &edit).await["version"], 1);
}

#[tokio::test]
async fn a_bad_request_says_what_is_wrong_and_changes_nothing() {
    let db = Db::new().await;
    ok(&db, "add|report|-c|SELECT").await;
    ok(&db, "add|gone|-c|SELECT").await;
    ok(&db, "remove|gone").await;
    for (line, expected) in [
        ("show|reprot", "Did you mean \"report\"?"),
        ("runs|reprot", "Did you mean \"report\"?"),
        ("pause|gone", "It was deleted"),
        ("add|report|-c|SELECT", "the name \"report\" is taken"),
        ("add|gone|-c|SELECT", "A deleted job has it"),
        ("add|x|-c|SELECT|--at|2999-01-01 09:00", "does not say which time zone"),
        ("add|x|-c|SELECT|--every|1s|--cron|@daily", "more than one schedule"),
        ("edit|report|--every|90", "Give each number a unit"),
        ("edit|report|--every|1 month", "months"),
        ("edit|report|--cron|0 25 * * *", "hour 25"),
        ("edit|report|--task-data|{", "EOF while parsing"),
        ("edit|report|-c|SELECT 2|--if-version|7", "version 7 is stale"),
        ("list|--kind|sqll", "Use one of: sql, http"),
        ("runs|--limit|5000", "1 to 1000"),
        ("cancel|99", "run 99 does not exist"),
        ("adopt| ", "give a name"),
    ] {
        assert_refused(&db, line, expected).await;
    }
    assert_eq!(db.text("SELECT name, version FROM chime.cron_jobs ORDER BY id").await, "report|1\ngone|2");
}

#[tokio::test]
async fn a_database_without_the_schema_is_named_as_such() {
    assert_refused(&Db::empty_on(server().await).await, "list", "Run `pgchime migrate`").await;
}

#[tokio::test]
async fn each_state_lists_the_jobs_that_the_status_view_has_in_it() {
    let db = Db::new().await;
    db.exec(
        "INSERT INTO chime.cron_jobs (name, command, cron_expr, run_at, enabled, suspend_after, deleted_at) VALUES
             ('scheduled', 'SELECT', '@yearly', NULL, true, NULL, NULL),
             ('running', 'SELECT pg_sleep(600)', NULL, now(), true, NULL, NULL),
             ('paused', 'SELECT', '@yearly', NULL, false, NULL, NULL),
             ('done', 'SELECT', NULL, now(), true, NULL, NULL),
             ('failed', 'SELECT 1/0', NULL, now(), true, NULL, NULL),
             ('manual', 'SELECT', NULL, NULL, true, NULL, NULL),
             ('invalid', 'SELECT', '@yearly', NULL, true, NULL, NULL),
             ('suspended', 'SELECT 1/0', '@every 200ms', NULL, true, 1, NULL),
             ('deleted', 'SELECT', '@yearly', NULL, true, NULL, now());
         ALTER TABLE chime.cron_jobs DISABLE TRIGGER check_updates;
         UPDATE chime.cron_jobs SET cron_expr = 'nonsense' WHERE name = 'invalid'",
    )
    .await;
    let _node = db.node(&[]).await;
    db.until("SELECT bool_and(state = name) FROM chime.job_status").await;
    for state in "scheduled running paused done failed manual invalid suspended deleted".split(' ') {
        assert_eq!(firsts(&db, &format!("list|--state|{state}")).await, state);
    }
    db.until("SELECT count(*) = 2 FROM chime.job_status WHERE failures_in_a_row > 0").await;
    assert_eq!(firsts(&db, "list|--failing").await, "failed suspended");
    assert_eq!(firsts(&db, "list|NN|--kind|SQL").await, "running");
    assert_eq!(firsts(&db, "list|%").await, "");
    assert_eq!(firsts(&db, "list|--after|invalid|-n|2").await, "manual paused");
    db.run_now("done").await;
    ok(&db, &format!("cancel|{}", firsts(&db, "runs|running").await)).await;
    db.until_text("SELECT status FROM chime.runs WHERE job_name = 'running'", "cancelled").await;
}

#[tokio::test]
async fn a_pipe_gets_every_job_and_may_close_early() {
    let db = Db::new().await;
    db.exec("INSERT INTO chime.cron_jobs (name, command) SELECT md5(n::text), 'SELECT' FROM generate_series(1, 2100) n").await;
    let names = db.text("SELECT string_agg(name, ' ' ORDER BY name) FROM chime.cron_jobs").await;
    assert_eq!(firsts(&db, "list").await, names);
    assert_eq!(json(&db, "list|-n|1500").await.as_array().unwrap().len(), 1500);

    for args in [&["list"][..], &["completions", "zsh"]] {
        let mut command = pgchime();
        command.env("DATABASE_URL", &db.url).args(args).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        drop(child.stdout.take());
        let output = child.wait_with_output().await.unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
    assert!(ok(&db, "completions|bash").await.contains("--suspend-after"));
}

#[tokio::test]
async fn control_characters_in_a_job_never_reach_the_terminal() {
    let db = Db::new().await;
    let name = "a\x1b[2J\u{9b}\u{202e}\tb\nc";
    let mut printed = String::new();
    for line in [
        "add|@|-c|@",
        "list",
        "show|@",
        "show|@|--json",
        "run-now|@",
        "runs",
        "pause|@",
        "show|@x",
        "add|@|-c|x",
    ] {
        let (_, out, err) = outcome(&db, &line.replace('@', name)).await;
        printed += &(out + &err);
    }
    assert!(!printed.contains(['\x1b', '\u{9b}', '\u{202e}']), "{printed:?}");
    assert_eq!(ok(&db, "list").await.matches(['\t', '\n']).count(), 7);
    assert_eq!(json(&db, "list").await[0]["name"], name);
}

#[tokio::test]
async fn pausing_removing_and_adopting_are_undone_by_their_opposites() {
    let db = Db::new().await;
    ok(&db, "add|j|--every|1h|-c|-- a comment").await;
    for (line, state) in
        [("pause", "paused"), ("resume", "scheduled"), ("remove", "deleted"), ("restore", "scheduled")]
    {
        assert_eq!(json(&db, &format!("{line}|j")).await["state"], state);
    }
    for (line, settings) in
        [("pause|--all", "t|"), ("adopt|Prod", "t|prod"), ("resume|--all", "f|prod"), ("adopt|--none", "f|")]
    {
        ok(&db, line).await;
        assert_eq!(db.text("SELECT chime.all_paused(), environment FROM chime.settings").await, settings);
    }
}
