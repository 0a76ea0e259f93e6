//! The event stream, health and metrics.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{Site, column, status_of};
use crate::support::eventually;

struct Events {
    response: reqwest::Response,
    unread: String,
}

impl Events {
    async fn open(site: &Site) -> Self {
        Self {
            response: site.request("GET /api/events?overview=true").send().await.unwrap(),
            unread: String::new(),
        }
    }

    /// The first event of this name whose data passes the test.
    async fn until(&mut self, name: &str, test: impl Fn(&Value) -> bool) -> Value {
        loop {
            while let Some(end) = self.unread.find("\n\n") {
                let event: String = self.unread.drain(..end + 2).collect();
                let data = event
                    .strip_prefix(&format!("event: {name}\ndata: "))
                    .map(|data| serde_json::from_str(data).unwrap());
                if let Some(data) = data.filter(&test) {
                    return data;
                }
            }
            let chunk =
                self.response.chunk().await.unwrap_or_else(|error| panic!("waiting for {name}: {error}"));
            self.unread += std::str::from_utf8(&chunk.expect("the stream ended")).unwrap();
        }
    }
}

#[tokio::test]
async fn the_overview_follows_edits_failures_and_coming_slots() {
    let mut site = Site::start(&[]).await;
    let mut events = Events::open(&site).await;
    events.until("attention", |attention| attention["scheduled"] == 0).await;
    site.db
        .exec(
            "INSERT INTO chime.cron_jobs (name, every, command) VALUES ('broken', '1 day', 'SELECT 1 / 0');
             INSERT INTO chime.cron_jobs (name, every, jitter, command) VALUES ('spread', '20 s', '10 s', 'SELECT');
             SELECT chime.run_now('broken')",
        )
        .await;
    events
        .until("status", |status| column(&status["edits"], "job_name") == json!(["spread", "broken"]))
        .await;
    let attention = events.until("attention", |attention| attention["failing"] == 1).await;
    assert_eq!(column(&attention["jobs"], "name"), json!(["broken"]));
    assert!(attention["jobs"][0]["error"].as_str().unwrap().contains("division by zero"));
    let lanes = events.until("timeline", |lanes| lanes[0]["marks"][0]["status"] == "failed").await;
    assert!(lanes[1]["slots"].as_array().unwrap().len() >= 15, "{lanes}");

    // A second viewer is given the latest of each part.
    Events::open(&site).await.until("forecast", |forecast| forecast["slots"] == json!(vec![3; 60])).await;
    let failed = |hour: &Value| column(&hour["minutes"], "failed").as_array().unwrap().contains(&json!(1));
    events.until("activity", failed).await;

    site.db.exec("SELECT chime.pause('broken')").await;
    events.until("attention", |attention| attention["troubled"] == 0).await;
    site.node.stop().await;
}

#[tokio::test]
async fn with_no_node_an_overdue_job_asks_for_attention_and_closing_ends_the_stream() {
    let mut site = Site::start(&[]).await;
    site.db
        .exec("INSERT INTO chime.cron_jobs (name, every, command) VALUES ('late', '1 day', 'SELECT')")
        .await;
    site.db.applied().await;
    site.node.stop().await;
    site.db
        .exec(
            "ALTER TABLE chime.cron_jobs DISABLE TRIGGER USER; UPDATE chime.cron_jobs SET slots_since = '2020-01-01Z';
             UPDATE chime.progress SET slots_since = '2020-01-01Z', next_run_at = now() - interval '1 hour'",
        )
        .await;

    let web = pgchime::web::Web::builder(&site.db.url).token(super::TOKEN).build().unwrap();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    site.url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, web.router()).into_future());
    let mut events = Events::open(&site).await;
    let attention = events.until("attention", |_| true).await;
    assert_eq!(json!([attention["overdue"], attention["jobs"][0]["name"]]), json!([1, "late"]));
    web.close();
    events.response.bytes().await.expect("the stream ends in good order");
}

#[tokio::test]
async fn metrics_count_runs_without_naming_jobs_and_have_what_the_alert_rules_use() {
    let site = Site::start(&[]).await;
    site.db
        .exec("INSERT INTO chime.cron_jobs (name, run_at, command) VALUES ('private-1', now(), 'SELECT'), ('private-2', now(), 'SELECT 1 / 0')")
        .await;
    let lines = [
        "pgchime_runs_total{status=\"succeeded\"} 1",
        "pgchime_runs_total{status=\"failed\"} 1",
        "pgchime_runs_total{status=\"missed\"} 0",
        "pgchime_run_duration_seconds_count{kind=\"sql\"} 2",
        "pgchime_run_lateness_seconds_count 2",
        "pgchime_ready 1",
        "pgchime_listening 1",
    ];
    let metrics = eventually("both runs in the metrics", async || {
        let text = site.anonymous("GET /metrics").send().await.unwrap().text().await.unwrap();
        lines.iter().all(|wanted| text.lines().any(|line| line == *wanted)).then_some(text)
    })
    .await;
    assert!(!metrics.contains("private"));
    let words = include_str!("../../../deploy/prometheus-alerts.yml")
        .split(|c: char| !c.is_alphanumeric() && c != '_');
    for name in words.filter(|word| word.starts_with("pgchime_")) {
        assert!(metrics.lines().any(|line| line.split([' ', '{']).next() == Some(name)), "{name}");
    }
}

#[tokio::test]
async fn a_draining_node_is_alive_but_not_ready() {
    let site = Site::start(&[]).await;
    site.db.exec("INSERT INTO chime.cron_jobs (run_at, command) VALUES (now(), 'SELECT pg_sleep(20)')").await;
    site.db.until_text("SELECT status FROM chime.runs", "running").await;
    assert_eq!(status_of(site.anonymous("GET /readyz")).await, 200);
    site.node.signal(Signal::SIGTERM);
    eventually("not ready", async || (status_of(site.anonymous("GET /readyz")).await == 503).then_some(()))
        .await;
    assert_eq!(status_of(site.anonymous("GET /healthz")).await, 200);
}
