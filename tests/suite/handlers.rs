//! Handlers in an embedded node. The tests' runtimes have one thread, which is the hardest case.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures::StreamExt;
use pgchime::{Context, HandlerResult, Node, RunStatus};
use serde::Deserialize;
use tokio::sync::{Semaphore, mpsc};

use crate::support::{DEADLINE, Db, eventually};

mod examples;
mod notifications;
mod testing;
mod transactions;

/// An on-demand job for each handler, named as it is.
async fn with_jobs(handlers: &[&str]) -> Db {
    let db = Db::new().await;
    for name in handlers {
        db.exec(&format!("SELECT chime.schedule('{name}', NULL, '{name}', kind => 'handler')")).await;
    }
    db
}

async fn nothing(_: Context, (): ()) -> HandlerResult {
    Ok(())
}

#[derive(Deserialize)]
struct Order {
    id: u64,
    sizes: Vec<u8>,
}

#[tokio::test]
async fn a_scheduled_handler_gets_its_context_and_typed_args() {
    let db = Db::new().await;
    let ship = |ctx: Context, order: Order| async move {
        ctx.output(format!("{} {} {}/{}", ctx.job_name, ctx.scheduled_for, ctx.shard, ctx.shards));
        ctx.output(format!("{} {:?}", order.id, order.sizes));
        Ok(())
    };
    let node = Node::builder(&db.url).handler("ship", ship).start().await.unwrap();
    let events = node.events();
    db.exec(
        r#"SELECT chime.schedule('j', NULL, 'ship', kind => 'handler', run_at => '2020-01-02 03:04Z',
                                 task_data => '{"args": {"id": 18446744073709551615, "sizes": [1, 2]}}')"#,
    )
    .await;
    let expected = "succeeded|j 2020-01-02 03:04:00 UTC 0/1\n18446744073709551615 [1, 2]";
    db.until_text("SELECT status, output FROM chime.runs", expected).await;
    node.shutdown().await.unwrap();
    let statuses: Vec<_> = events.map(|event| event.status).collect().await;
    assert_eq!(statuses, [RunStatus::Running, RunStatus::Succeeded]);
}

#[tokio::test]
async fn bad_args_errors_and_panics_fail_only_their_run_and_say_why() {
    let db = with_jobs(&["ship", "query", "text", "panic", "nothing"]).await;
    db.exec(r#"UPDATE chime.cron_jobs SET task_data = '{"args": {"id": 1, "sizes": [1, "XL"]}}' WHERE name = 'ship'"#)
        .await;
    let client = Arc::new(db.session().await.0);
    let _node = Node::builder(&db.url)
        .handler("ship", |_, _: Order| async { Ok(()) })
        .handler("query", move |_, (): ()| {
            let client = Arc::clone(&client);
            async move { Ok(client.batch_execute("SELECT 1 / 0").await?) }
        })
        .handler("text", |_, _: Option<Order>| async { Err("out of stock")? })
        .handler("panic", |_, (): ()| async { panic!("on purpose") })
        .handler("nothing", nothing)
        .start()
        .await
        .unwrap();
    let bad_args = db.run_now("ship").await;
    assert!(bad_args.starts_with("failed||the args do not fit"), "{bad_args}");
    assert!(bad_args.contains(r#"sizes[1]: invalid type: string "XL", expected u8"#), "{bad_args}");
    assert_eq!(db.run_now("query").await, "failed||db error: ERROR: division by zero");
    assert_eq!(db.run_now("text").await, "failed||out of stock");
    assert_eq!(db.run_now("panic").await, "failed||the job panicked: on purpose");
    assert_eq!(db.run_now("nothing").await, "succeeded||");
}

#[tokio::test]
async fn handlers_that_block_their_threads_harm_no_other_run_and_no_heartbeat() {
    const BLOCKERS: usize = 40;
    let db = with_jobs(&["block", "nap"]).await;
    db.exec(&format!("UPDATE chime.cron_jobs SET shards = {BLOCKERS} WHERE name = 'block'")).await;
    let gate = Arc::new(std::sync::Barrier::new(BLOCKERS + 1));
    let (blocked, opener) = (Arc::new(AtomicUsize::new(0)), Arc::clone(&gate));
    let count = Arc::clone(&blocked);
    let _node = Node::builder(&db.url)
        .handler("block", move |_, (): ()| {
            let (gate, count) = (Arc::clone(&gate), Arc::clone(&count));
            async move {
                count.fetch_add(1, SeqCst);
                gate.wait();
                Ok(())
            }
        })
        .handler("nap", |_, (): ()| async {
            Ok(tokio::spawn(tokio::time::sleep(Duration::from_millis(1))).await?)
        })
        .start()
        .await
        .unwrap();
    db.exec("SELECT chime.run_now('block')").await;
    eventually("every shard to block", async || (blocked.load(SeqCst) == BLOCKERS).then_some(())).await;

    let since = db.text("SELECT clock_timestamp()").await;
    assert_eq!(db.run_now("nap").await, "succeeded||");
    db.until(&format!("SELECT last_seen_at > '{since}' FROM chime.leases")).await;
    opener.wait();
    let ended = "SELECT status, count(*) FROM chime.runs WHERE job_name = 'block' GROUP BY 1";
    db.until_text(ended, &format!("succeeded|{BLOCKERS}")).await;
}

#[tokio::test]
async fn a_timeout_cancels_the_token_and_drops_a_handler_that_ignores_it() {
    let db = with_jobs(&["polite", "deaf"]).await;
    db.exec("UPDATE chime.cron_jobs SET timeout = '50 ms'").await;
    let (alive, mut dropped) = mpsc::channel::<()>(1);
    let alive = std::sync::Mutex::new(Some(alive));
    let _node = Node::builder(&db.url)
        .handler("polite", |ctx: Context, (): ()| async move {
            ctx.cancellation_token().cancelled().await;
            ctx.output("cleaned up");
            Ok(())
        })
        .handler("deaf", move |_, (): ()| {
            let alive = alive.lock().unwrap().take();
            async move {
                let _alive = alive;
                std::future::pending().await
            }
        })
        .start()
        .await
        .unwrap();
    assert_eq!(db.run_now("polite").await, "timed_out|cleaned up|stopped at its timeout of 50ms");
    assert_eq!(db.run_now("deaf").await, "timed_out||stopped at its timeout of 50ms");
    assert_eq!(tokio::time::timeout(DEADLINE, dropped.recv()).await, Ok(None));
}

#[tokio::test]
async fn only_a_node_that_has_the_handler_runs_its_jobs() {
    let db = with_jobs(&["absent"]).await;
    let _plain = Node::builder(&db.url).name("plain").start().await.unwrap();
    let _other = Node::builder(&db.url).name("other").handler("other", nothing).start().await.unwrap();
    let _able = Node::builder(&db.url).name("able").handler("rare", nothing).start().await.unwrap();
    db.until_text("SELECT name, node FROM chime.handlers ORDER BY 1", "other|other\nrare|able").await;
    db.exec("INSERT INTO chime.cron_jobs (kind, command, run_at) SELECT 'handler', 'rare', now() FROM generate_series(1, 20)")
        .await;
    db.until_text("SELECT node, status, count(*) FROM chime.runs GROUP BY 1, 2", "able|succeeded|20").await;
    let problem = "SELECT problem FROM chime.job_status WHERE name = 'absent'";
    db.until_text(problem, r#"no live node has the handler "absent""#).await;
}

#[tokio::test]
async fn runs_beyond_the_concurrency_stay_pending() {
    let db = with_jobs(&["held"]).await;
    let gate = Arc::new(Semaphore::new(0));
    let opener = Arc::clone(&gate);
    let held = move |_, (): ()| {
        let gate = Arc::clone(&gate);
        async move {
            gate.acquire().await?.forget();
            Ok(())
        }
    };
    let _node = Node::builder(&db.url).handler("held", held).handler_concurrency(2).start().await.unwrap();
    db.exec("UPDATE chime.cron_jobs SET shards = 5; SELECT chime.run_now('held')").await;
    let counts = "SELECT status, count(*) FROM chime.runs GROUP BY 1 ORDER BY 1";
    db.until_text(counts, "pending|3\nrunning|2").await;
    opener.add_permits(1);
    db.until_text(counts, "pending|2\nrunning|2\nsucceeded|1").await;
    opener.add_permits(4);
    db.until_text(counts, "succeeded|5").await;
}

#[tokio::test]
async fn bad_registrations_are_refused_before_connecting() {
    let builder = || Node::builder("").handler("a", nothing);
    for (builder, expected) in [
        (builder().handler(" a ", nothing), r#"two handlers are named "a""#),
        (builder().handler(" ", nothing), "a handler's name is empty"),
        (builder().handler_concurrency(0), "a handler concurrency of 0 is out of range"),
        (builder().handler_connections(0), "0 handler connections is out of range"),
    ] {
        let error = builder.start().await.err().unwrap().to_string();
        assert!(error.starts_with(expected), "{error}");
    }
}
