//! Run events by NOTIFY.

use std::future::poll_fn;

use pgchime::connect::Target;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_postgres::AsyncMessage;

use crate::support::{DEADLINE, Db};

#[tokio::test]
async fn runs_are_announced_only_while_that_is_switched_on() {
    let db = Db::new().await;
    let (listener, mut connection) = Target::parse(&db.url).unwrap().open().await.unwrap();
    let (send, mut payloads) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        while let Some(Ok(AsyncMessage::Notification(heard))) =
            poll_fn(|cx| connection.poll_message(cx)).await
        {
            send.send(serde_json::from_str::<Value>(heard.payload()).unwrap()).unwrap();
        }
    });
    listener.batch_execute("LISTEN chime_runs").await.unwrap();
    let mut next = async || tokio::time::timeout(DEADLINE, payloads.recv()).await.unwrap().unwrap();
    let _node = db.node(&[]).await;
    db.exec("SELECT chime.schedule('unheard', NULL, 'SELECT'), chime.schedule('bad', NULL, 'SELECT 1 / 0')")
        .await;
    db.run_now("unheard").await;

    let switch = async |on| {
        // The switch gives way to a transaction that holds the table, as a busy machine's may.
        while db.0.batch_execute(&format!("SELECT chime.notify_runs({on})")).await.is_err_and(|error| {
            assert_eq!(error.code().unwrap().code(), "55P03", "{error:?}");
            true
        }) {}
    };
    switch(true).await;
    switch(true).await;
    db.exec("SELECT chime.schedule('good', NULL, 'SELECT', run_at => '2020-01-02 03:04Z')").await;
    for status in ["running", "succeeded"] {
        let expected = json!({"run_id": 2, "job_id": 3, "job_name": "good", "status": status,
                              "scheduled_for": "2020-01-02T03:04:00+00:00", "slots": 1, "shard": 0, "attempt": 1});
        assert_eq!(next().await, expected);
    }
    db.run_now("bad").await;
    db.exec("SELECT chime.schedule('late', NULL, 'SELECT', run_at => '2020-01-02Z', misfire_grace => '1 s')")
        .await;
    for status in ["running", "failed", "missed"] {
        assert_eq!(next().await["status"], status);
    }

    switch(false).await;
    db.run_now("unheard").await;
    db.exec(r#"NOTIFY chime_runs, '"the end"'"#).await;
    assert_eq!(next().await, "the end");
}
