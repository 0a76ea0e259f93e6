//! The `testing` feature, as an application would use it.

use chrono::{DateTime, Utc};
use pgchime::testing::TestDatabase;
use pgchime::{Context, RunStatus};

#[tokio::test]
async fn fire_runs_a_chosen_slot_through_its_shards_and_retries_without_the_backoff() {
    let db = TestDatabase::start().await.unwrap();
    let job =
        "SELECT chime.schedule('j', '* * * * * *', 'flaky', kind => 'handler', task_data => '{\"args\": 3}',
                                     shards => 2, max_attempts => 3, retry_backoff => '1 hour')";
    db.client().batch_execute(job).await.unwrap();
    let flaky = |ctx: Context, good_attempt: i32| async move {
        ctx.output(ctx.scheduled_for);
        if ctx.shard == 1 && ctx.attempt != good_attempt { Err("not yet".into()) } else { Ok(()) }
    };
    let _node = db.node().handler("flaky", flaky).start().await.unwrap();
    let slot: DateTime<Utc> = "2040-02-29T12:00:00Z".parse().unwrap();

    let run = db.fire("j", slot).await.unwrap();
    assert_eq!((run.status, run.shard, run.output), (RunStatus::Succeeded, 0, Some(slot.to_string())));
    let run = db.fire_with("j", slot, 4).await.unwrap();
    assert_eq!((run.status, run.shard, run.attempt), (RunStatus::Failed, 1, 3));
    assert_eq!(run.error.as_deref(), Some("not yet"));

    let runs = db.client().query_one("SELECT count(*) FROM chime.runs", &[]).await.unwrap();
    assert_eq!(runs.get::<_, i64>(0), 8);
    let other = TestDatabase::start().await.unwrap();
    assert!(other.fire("j", slot).await.unwrap_err().to_string().contains(r#"job "j" does not exist"#));
}
