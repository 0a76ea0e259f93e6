//! Export, dump and restore, and removal.

use tokio::process::Command;

use super::ended;
use crate::support::{Db, server};

const DEFINITIONS: &str = "
    SELECT to_jsonb(j) - '{id, version, created_at, updated_at, schedule_set_at, slots_since}'::text[]
    FROM chime.cron_jobs j WHERE name NOT IN ('spent', 'deleted') ORDER BY name";

async fn tool(name: &str, args: &[&str]) -> String {
    ended(Command::new(server().await.bin_dir().join(name)).args(args).output().await.unwrap(), true).0
}

#[tokio::test]
async fn an_export_recreates_the_jobs_undoes_edits_and_can_be_repeated() {
    let (db, copy) = (Db::new().await, Db::new().await);
    db.exec(
        r#"SELECT chime.set_group('it''s', 2);
           INSERT INTO chime.cron_jobs (name, description, command) VALUES
               (E'odd\'; --\n', E'a\\b $job$ \r\n\x1b[2J \u202e é 😀', 'SELECT ''a\b'', $$:x$$, 1$'), ('deleted', NULL, 'SELECT');
           INSERT INTO chime.cron_jobs (name, every, starts_at, enabled, command, task_data, timeout, shards, concurrency_group, suspend_after, owner)
           VALUES ('full', '1 day 0.5 s', '2040-01-02 03:04:05.678901Z', false, 'SELECT', '{"args": [12345678901234567890.10, "\n"]}',
                   '90 s', 3, 'it''s', 4, 'postgres');
           SELECT chime.schedule('zoned', '0 9 * * 1', 'h', kind => 'handler', timezone => 'Asia/Tokyo'), chime.unschedule('deleted'),
                  chime.schedule('spent', NULL, 'SELECT', run_at => now()), chime.schedule('coming', NULL, 'SELECT', run_at => '2040-01-01Z')"#,
    )
    .await;
    let _node = db.node(&[]).await;
    db.until("SELECT state = 'done' FROM chime.job_status WHERE name = 'spent'").await;
    let (sql, note) = ended(db.cli(&["export"]).await, true);
    assert!(note.contains("left out 1 one-shot"), "{note}");
    assert!(sql.contains("(name, cron_expr, timezone, kind, command)\nVALUES ('zoned', '0 9 * * 1', 'Asia/Tokyo', 'handler', 'h')"), "{sql}");

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, &sql).unwrap();
    for _ in 0..2 {
        tool("psql", &["-X", "-v", "ON_ERROR_STOP=1", "-f", file.path().to_str().unwrap(), &copy.url]).await;
        assert_eq!(copy.rows(DEFINITIONS).await, db.rows(DEFINITIONS).await);
        assert_eq!(copy.text("SELECT count(*), max(version) FROM chime.cron_jobs").await, "4|1");
    }
    copy.exec("UPDATE chime.cron_jobs SET jitter = '1 s', cron_expr = NULL, run_at = NULL, every = '1 hour', deleted_at = now()").await;
    copy.exec(&sql).await;
    assert_eq!(copy.rows(DEFINITIONS).await, db.rows(DEFINITIONS).await);

    assert_eq!(ended(db.cli(&["export", "spent"]).await, true).0.matches("INSERT").count(), 1);
    assert!(ended(db.cli(&["export", "zonde"]).await, false).1.contains(r#"Did you mean "zoned"?"#));
}

#[tokio::test]
async fn a_restored_dump_carries_on_without_repeating_a_slot() {
    let (db, copy) = (Db::new().await, Db::empty_on(server().await).await);
    let mut node = db.node(&[]).await;
    db.exec("SELECT chime.schedule('once', NULL, 'SELECT', run_at => now()), chime.schedule('often', '@every 100ms', 'SELECT')").await;
    db.until("SELECT count(DISTINCT job_name) = 2 FROM chime.runs WHERE status = 'succeeded'").await;
    node.stop().await;
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().to_str().unwrap();
    tool("pg_dump", &["--format=custom", "--schema=chime", "--file", path, &db.url]).await;
    tool("pg_restore", &["--exit-on-error", "--dbname", &copy.url, path]).await;
    for table in ["chime.cron_jobs", "chime.runs", "chime.job_changes"] {
        let rows = format!("SELECT t::text FROM {table} t ORDER BY 1");
        assert_eq!(copy.rows(&rows).await, db.rows(&rows).await);
    }

    let _node = copy.node(&["--no-migrate", "--node-name", "restored"]).await;
    assert_eq!(
        copy.error("SELECT chime.schedule('bad', '0 25 * * *', 'SELECT')").await.code().code(),
        "22023"
    );
    copy.exec("SELECT chime.schedule('new', NULL, 'SELECT', run_at => now())").await;
    copy.until_text(
        "SELECT DISTINCT job_name FROM chime.runs WHERE node = 'restored' ORDER BY 1",
        "new\noften",
    )
    .await;
    assert_eq!(
        copy.text("SELECT job_name FROM chime.runs GROUP BY job_name, scheduled_for HAVING count(*) > 1")
            .await,
        ""
    );
}

#[tokio::test]
async fn dropping_the_schemas_leaves_nothing_behind() {
    let db = Db::empty_on(server().await).await;
    let dump = async || {
        let dump = tool("pg_dump", &[&db.url]).await;
        // Recent versions guard a dump with a random key.
        dump.lines().filter(|line| !line.contains("restrict ")).collect::<Vec<_>>().join("\n")
    };
    let before = dump().await;
    ended(db.cli(&["migrate", "--pg-cron-compat"]).await, true);
    db.exec(
        "SELECT cron.schedule('@daily', 'SELECT'), chime.notify_runs(true); DROP SCHEMA chime, cron CASCADE",
    )
    .await;
    assert_eq!(dump().await, before);
}
