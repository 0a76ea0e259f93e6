//! Alerts, the ping and the circuit breaker.

use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use axum::http::{HeaderMap, StatusCode, Uri};
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use crate::support::{Db, eventually};

mod breaker;
mod delivery;
mod rules;

/// Nodes then look for alerts this often too.
const QUICK: [&str; 2] = ["--reconcile-interval", "50ms"];

#[derive(Clone)]
struct Call {
    path: String,
    headers: HeaderMap,
    body: Value,
}

/// A web hook on loopback that keeps what it is sent.
struct Hook {
    url: String,
    calls: Arc<Mutex<Vec<Call>>>,
    status: Arc<AtomicU16>,
    _task: AbortOnDropHandle<()>,
}

impl Hook {
    /// It never answers at `/hang`.
    async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (calls, status) = (Arc::<Mutex<Vec<_>>>::default(), Arc::new(AtomicU16::new(200)));
        let (kept, answer) = (Arc::clone(&calls), Arc::clone(&status));
        let app = axum::Router::new().fallback(async move |uri: Uri, headers: HeaderMap, body: String| {
            let status = StatusCode::from_u16(answer.load(Relaxed)).unwrap();
            let body = serde_json::from_str(&body).unwrap_or_default();
            kept.lock().unwrap().push(Call { path: uri.path().into(), headers, body });
            if uri.path() == "/hang" {
                std::future::pending::<()>().await;
            }
            (status, [("location", "/elsewhere")])
        });
        let task = tokio::spawn(async move { axum::serve(listener, app).await.unwrap() });
        Self { url, calls, status, _task: AbortOnDropHandle::new(task) }
    }

    fn calls(&self) -> Vec<Call> {
        self.calls.lock().unwrap().clone()
    }

    async fn received(&self, count: usize) -> Vec<Call> {
        eventually("a call to the web hook", async || Some(self.calls()).filter(|calls| calls.len() >= count))
            .await
    }

    /// The summaries of all alerts so far. A test alert goes last, to show that no other is on its way.
    async fn summaries(&self, db: &Db) -> Vec<String> {
        db.until("SELECT NOT EXISTS (SELECT FROM chime.alert_failures)").await;
        db.exec("SELECT chime.test_alert('ops')").await;
        db.until("SELECT bool_and(status = 'delivered') FROM chime.alerts").await;
        let alerts = self.calls().into_iter().filter(|call| call.body["event"] != "test");
        alerts.map(|call| call.body["summary"].as_str().unwrap().into()).collect()
    }
}

/// A database with the channel `ops`, and a table `switch` whose value a job can divide by.
async fn with_channel() -> (Db, Hook) {
    let (db, hook) = (Db::new().await, Hook::start().await);
    db.exec(&format!("INSERT INTO chime.alert_channels (name, target) VALUES ('ops', '{}')", hook.url)).await;
    db.exec("CREATE TABLE switch AS SELECT 0 AS up").await;
    (db, hook)
}
