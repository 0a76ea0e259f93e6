//! Finding what did not run, explaining it, running it again, and keeping history small.

use serde_json::Value;

use crate::support::{Db, NodeProcess};

mod backfill;
mod doctor;
mod environment;
mod repair;
mod retention;
mod why;

/// Has a node look for repairs and pruning often.
const EAGER: &[&str] = &["--reconcile-interval", "50ms"];

/// A database with the job `j`, which notes each success in `hits` and fails for the slots and shards in `bad`.
async fn with_job(arguments: &str) -> Db {
    let db = Db::new().await;
    db.exec(&format!(
        "ALTER DATABASE {} SET timezone = 'UTC'; SET timezone = 'UTC';
         CREATE TABLE bad (slot timestamptz, shard integer);
         CREATE TABLE hits (id serial, slot timestamptz, shard integer, key text);
         CREATE FUNCTION work() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
             ASSERT NOT EXISTS (SELECT FROM bad WHERE (slot <> chime.scheduled_for() OR shard <> chime.shard()) IS NOT TRUE), 'bad slot';
             INSERT INTO hits (slot, shard, key) VALUES (chime.scheduled_for(), chime.shard(), chime.idempotency_key());
         END $$;
         SELECT chime.schedule('j', command => 'SELECT work()', {arguments})",
        db.name
    ))
    .await;
    db
}

/// Records a stretch of `j`'s slots as a node does after an outage.
async fn miss(db: &Db, first: &str, last: &str, slots: i64) {
    db.exec(&format!(
        "INSERT INTO chime.runs (job_id, job_name, scheduled_for, scheduled_through, slots, status, finished_at)
         SELECT id, name, {first}, {last}, {slots}, 'missed', now() FROM chime.cron_jobs WHERE name = 'j'"
    ))
    .await;
}

/// Backfills `j`, waits for the end, and returns these columns of `chime.backfills`.
async fn backfill(db: &Db, arguments: &str, columns: &str) -> String {
    let id: i64 = db.get(&format!("SELECT chime.backfill('j', {arguments})")).await;
    db.until(&format!("SELECT finished_at IS NOT NULL FROM chime.backfills WHERE id = {id}")).await;
    db.text(&format!("SELECT {columns} FROM chime.backfills WHERE id = {id}")).await
}

/// Kills the only node, and spares the test the wait for its lease to end.
async fn kill(db: &Db, mut node: NodeProcess) {
    node.kill().await;
    db.until("SELECT count(*) = 0 FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'pgchime heartbeat'").await;
    db.exec("UPDATE chime.leases SET lease = '0'").await;
}

async fn assert_attempts_are_unique(db: &Db) {
    let twins = "SELECT scheduled_for FROM chime.runs GROUP BY job_id, scheduled_for, shard, series, attempt HAVING count(*) > 1";
    assert_eq!(db.text(twins).await, "");
}

/// What a command prints with `--json`, and whether it exited with 0.
async fn json(db: &Db, args: &[&str]) -> (Value, bool) {
    let output = db.cli(&[args, &["--json"]].concat()).await;
    let value = serde_json::from_slice(&output.stdout);
    (
        value.unwrap_or_else(|_| panic!("{args:?}: {}", String::from_utf8_lossy(&output.stderr))),
        output.status.success(),
    )
}
