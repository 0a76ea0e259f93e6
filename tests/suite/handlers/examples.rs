//! The programs in `examples/`.

use serde_json::json;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::support::{Db, eventually};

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
