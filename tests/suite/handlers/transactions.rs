//! A handler's writes commit exactly when its run succeeds.

use std::sync::Arc;

use futures::StreamExt;
use pgchime::{Context, HandlerResult, Node, Transaction};
use tokio::sync::{Notify, mpsc};

use super::with_jobs;
use crate::support::Db;

const INSERT: &str = "INSERT INTO effects VALUES ($1)";

/// With a table of effects, and a job for the handler `h`.
async fn database() -> Db {
    let db = with_jobs(&["h"]).await;
    db.exec("CREATE TABLE effects (run_id bigint UNIQUE DEFERRABLE INITIALLY DEFERRED); CREATE TYPE mood AS ENUM ('ok')").await;
    db
}

async fn with_effect(ctx: &Context) -> Result<Transaction, pgchime::Error> {
    let transaction = ctx.transaction().await?;
    transaction.execute(INSERT, &[&ctx.run_id]).await?;
    Ok(transaction)
}

/// Writes an effect, then follows the steps: SQL, whose errors it swallows, or a way to end.
async fn scripted(ctx: Context, steps: Vec<String>) -> HandlerResult {
    let transaction = with_effect(&ctx).await?;
    for step in steps {
        match step.as_str() {
            "fail" => return Err("gave up".into()),
            "panic" => panic!("gave up"),
            "show" => ctx.output(transaction.query_one(SESSION_STATE, &[]).await?.get::<_, String>(0)),
            sql => drop(transaction.batch_execute(sql).await),
        }
    }
    Ok(())
}

/// The enum makes the driver use the statements that it caches.
const SESSION_STATE: &str = "
    SELECT concat_ws(' ', current_setting('work_mem'), to_regclass('pg_temp.scratch'),
                     (SELECT name FROM pg_prepared_statements WHERE from_sql),
                     (SELECT 'locked' FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'advisory' AND objsubid = 1)),
           'ok'::mood";

async fn run(db: &Db, steps: &[&str]) -> String {
    let task_data = serde_json::json!({ "args": steps });
    db.exec(&format!("UPDATE chime.cron_jobs SET task_data = $j${task_data}$j$")).await;
    db.run_now("h").await
}

async fn assert_effects_match_successes(db: &Db) {
    let successes = db.rows("SELECT id FROM chime.runs WHERE status = 'succeeded' ORDER BY 1").await;
    assert_eq!(db.rows("SELECT run_id FROM effects ORDER BY 1").await, successes);
}

#[tokio::test]
async fn writes_commit_exactly_when_the_run_succeeds_whatever_the_handler_does() {
    let db = database().await;
    let _node = Node::builder(&db.url).handler("h", scripted).handler_connections(1).start().await.unwrap();
    let litter = "SET work_mem = '77MB'; CREATE TEMP TABLE scratch (); SELECT pg_advisory_lock(1)";
    let cases: [(&[&str], &str); 11] = [
        (&[litter], "succeeded||"),
        (&[litter, "fail"], "failed||gave up"),
        (&["panic"], "failed||the job panicked: gave up"),
        (&["/* now */ commit"], r#"failed||a handler cannot run "/* now */ commit""#),
        (
            &["SELECT 1; ROLLBACK", "INSERT INTO effects VALUES (0)"],
            r#"failed||a handler cannot run "ROLLBACK""#,
        ),
        (
            &["SELECT 1 / 0", "SELECT"],
            "failed||the handler returned Ok, but an error had aborted its transaction: division",
        ),
        (&["SAVEPOINT s", "SELECT 1 / 0", "ROLLBACK TO s"], "succeeded||"),
        (&["INSERT INTO effects VALUES (0), (0)"], "failed||duplicate key value"),
        (&["SET TRANSACTION READ ONLY"], "failed||the job wrote and then made its transaction read-only"),
        (&["PREPARE mine AS SELECT"], "succeeded||"),
        (&["DEALLOCATE ALL"], "succeeded||"),
    ];
    for (steps, expected) in cases {
        let ending = run(&db, steps).await;
        assert!(ending.starts_with(expected), "{steps:?}: {ending}");
        assert_eq!(run(&db, &["show"]).await, "succeeded|4MB|", "after {steps:?}");
    }
    assert_effects_match_successes(&db).await;
}

#[tokio::test]
async fn a_handle_that_outlives_its_run_can_write_nothing() {
    let db = database().await;
    let (leak, mut leaked) = mpsc::unbounded_channel();
    let leaky = move |ctx: Context, (): ()| {
        let leak = leak.clone();
        async move { Ok(leak.send((with_effect(&ctx).await?, ctx))?) }
    };
    let _node = Node::builder(&db.url).handler("h", leaky).handler_connections(1).start().await.unwrap();
    assert_eq!(db.run_now("h").await, "succeeded||");
    let (transaction, ctx) = leaked.recv().await.unwrap();
    let error = transaction.execute(INSERT, &[&0_i64]).await.unwrap_err().to_string();
    assert_eq!(error, format!("run {} has ended, and its transaction with it", ctx.run_id));
    assert!(ctx.transaction().await.is_err());
    assert_eq!(db.run_now("h").await, "succeeded||");
    assert_effects_match_successes(&db).await;
}

const SLEEPERS: &str = "FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep' AND application_name = 'pgchime handler'";

#[tokio::test]
async fn returning_during_a_statement_commits_nothing() {
    let db = database().await;
    let go_on = Arc::new(Notify::new());
    let signal = Arc::clone(&go_on);
    let hasty = move |ctx: Context, (): ()| {
        let go_on = Arc::clone(&go_on);
        async move {
            let transaction = with_effect(&ctx).await?;
            tokio::spawn(async move { transaction.batch_execute("SELECT pg_sleep(600)").await });
            go_on.notified().await;
            Ok(())
        }
    };
    let _node = Node::builder(&db.url).handler("h", hasty).start().await.unwrap();
    db.exec("SELECT chime.run_now('h')").await;
    db.until(&format!("SELECT count(*) = 1 {SLEEPERS}")).await;
    signal.notify_one();
    db.until("SELECT status = 'failed' AND error LIKE '%still running%' FROM chime.runs").await;
    db.until(&format!("SELECT count(*) = 0 {SLEEPERS}")).await;
    assert_effects_match_successes(&db).await;
}

#[tokio::test]
async fn a_cancel_ends_the_query_and_a_lost_connection_is_retried() {
    let db = database().await;
    let slow_at_first = |ctx: Context, (): ()| async move {
        let transaction = with_effect(&ctx).await?;
        transaction.execute("SELECT pg_sleep(600) WHERE $1", &[&(ctx.attempt == 1)]).await?;
        Ok(())
    };
    let _node = Node::builder(&db.url).handler("h", slow_at_first).start().await.unwrap();
    for end in [
        "SELECT chime.cancel(id) FROM chime.runs".to_owned(),
        format!("SELECT pg_terminate_backend(pid) {SLEEPERS}"),
    ] {
        db.exec("SELECT chime.run_now('h')").await;
        db.until(&format!("SELECT count(*) = 1 {SLEEPERS}")).await;
        db.exec(&end).await;
        db.until(&format!("SELECT count(*) = 0 {SLEEPERS}")).await;
    }
    db.until_text("SELECT status FROM chime.runs ORDER BY id", "cancelled\nlost\nsucceeded").await;
    assert_effects_match_successes(&db).await;
}

#[tokio::test]
async fn a_run_that_was_taken_over_cannot_commit() {
    let db = database().await;
    let node = Node::builder(&db.url).handler("h", scripted).start().await.unwrap();
    let mut events = node.events().skip(1);
    db.exec(
        r#"SELECT pg_advisory_lock(1), chime.run_now('h', args => '["SELECT pg_advisory_xact_lock(1)"]')"#,
    )
    .await;
    db.until("SELECT status = 'running' FROM chime.runs").await;
    db.exec("UPDATE chime.active_runs SET status = 'lost', finished_at = now()").await;
    db.exec("SELECT pg_advisory_unlock(1)").await;
    let ending = events.next().await.unwrap();
    assert_eq!(ending.status, pgchime::RunStatus::Lost);
    assert_effects_match_successes(&db).await;
}

#[tokio::test]
async fn many_runs_take_turns_on_few_connections() {
    let db = database().await;
    let report_backend = |ctx: Context, (): ()| async move {
        ctx.output(
            with_effect(&ctx).await?.query_one("SELECT pg_backend_pid()", &[]).await?.get::<_, i32>(0),
        );
        Ok(())
    };
    let _node =
        Node::builder(&db.url).handler("h", report_backend).handler_connections(3).start().await.unwrap();
    db.exec("UPDATE chime.cron_jobs SET shards = 200; SELECT chime.run_now('h')").await;
    db.until("SELECT count(*) = 200 FROM chime.runs WHERE status = 'succeeded'").await;
    assert!(db.get::<i64>("SELECT count(DISTINCT output) FROM chime.runs").await <= 3);
    assert_effects_match_successes(&db).await;
}
