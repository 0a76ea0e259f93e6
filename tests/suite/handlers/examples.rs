//! The programs in `examples/`.

use serde_json::json;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::support::{Db, NodeProcess, eventually, pgchime};

#[path = "../../../examples/axum_service.rs"]
#[expect(dead_code, reason = "its `main` only adds a fixed port and Ctrl-C")]
mod axum_service;

#[tokio::test]
async fn the_axum_service_delivers_a_reminder_and_stops_cleanly() {
    let db = Db::new().await;
    let (listener, stop) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), CancellationToken::new());
    let base = format!("http://{}", listener.local_addr().unwrap());
    let user = async {
        pgchime::connect::install_crypto();
        let http = reqwest::Client::builder().no_proxy().build().unwrap();
        let reminder = json!({"user": "u1", "text": "Stand up", "in_seconds": 0});
        assert_eq!(
            http.post(format!("{base}/reminders")).json(&reminder).send().await.unwrap().status(),
            201
        );
        let inbox = eventually("the reminder", async || {
            let reply = http.get(format!("{base}/inbox/u1")).send().await.unwrap();
            Some(reply.json::<Vec<String>>().await.unwrap()).filter(|inbox| !inbox.is_empty())
        });
        assert_eq!(inbox.await, ["Stand up"]);
        stop.cancel();
        Ok(())
    };
    tokio::try_join!(axum_service::serve(&db.url, listener, stop.clone().cancelled_owned()), user).unwrap();
    assert_eq!(db.text("SELECT count(*) FROM chime.nodes").await, "0");
}

#[tokio::test]
#[ignore = "needs python3"]
async fn the_python_hook_takes_signed_requests_once_for_each_slot() {
    const KEY: (&str, &str) = ("PGCHIME_SECRET_HOOK", "whsec_YW4gZXhhbXBsZSBrZXksIG5vIHNlY3JldA==");
    let db = Db::new().await;
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/webhook.py");
    let mut python = tokio::process::Command::new("python3");
    let mut hook = NodeProcess::spawn(python.args([script, "--port", "0"]).envs([KEY]).kill_on_drop(true));
    let url = hook.logged("listening on").await.replace("listening on ", "");
    let _node =
        NodeProcess::spawn(pgchime().env("DATABASE_URL", &db.url).envs([KEY]).arg("run")).ready().await;

    // Refusing the 200 makes the node repeat a request that had its effect.
    db.exec(&format!(
        r#"SELECT chime.schedule('signed', NULL, '{url}', kind => 'http', run_at => '2020-01-02Z', max_attempts => 2, retry_backoff => '0',
                      task_data => '{{"signing_secret": "$secret(HOOK)", "accepted_statuses": 204, "args": {{"team": "sales"}}}}'),
                  chime.schedule('unsigned', NULL, '{url}', kind => 'http')"#
    ))
    .await;
    let outputs =
        "SELECT substring(output FROM 'filed.*') FROM chime.runs WHERE finished_at IS NOT NULL ORDER BY id";
    db.until_text(outputs, "filed sales for 2020-01-02T00:00:00Z\nfiled already").await;
    assert!(db.run_now("unsigned").await.contains("401"));
    hook.kill().await;
}
