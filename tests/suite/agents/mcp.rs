//! The scheduling tools, as an MCP client meets them.

use rmcp::model::CallToolRequestParams;
use rmcp::service::RunningService;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::transport::{StreamableHttpClientTransport, TokioChildProcess};
use rmcp::{RoleClient, ServiceExt};
use serde_json::{Value, json};

use super::{add_agent, assert_has};
use crate::support::{Db, NodeProcess, pgchime};

const TOKEN: &str = "the-token-with-full-access";
const READ_TOKEN: &str = "the-token-that-only-reads";

pub(super) struct Client(RunningService<RoleClient, ()>);

impl Client {
    pub(super) async fn stdio(url: &str, flags: &[&str]) -> Self {
        let mut command = pgchime();
        command.env("DATABASE_URL", url).env("TZ", "Europe/Berlin").arg("mcp").args(flags);
        Self(().serve(TokioChildProcess::new(command).unwrap()).await.unwrap())
    }

    async fn http(url: &str, token: &str) -> Option<Self> {
        pgchime::connect::install_crypto();
        let config = StreamableHttpClientTransportConfig::with_uri(url).auth_header(token);
        ().serve(StreamableHttpClientTransport::from_config(config)).await.ok().map(Self)
    }

    async fn tools(&self) -> Vec<String> {
        self.0.list_all_tools().await.unwrap().into_iter().map(|tool| tool.name.into()).collect()
    }

    async fn call(&self, tool: &'static str, arguments: Value, fails: bool) -> String {
        let request = CallToolRequestParams::new(tool).with_arguments(arguments.as_object().unwrap().clone());
        let result = self.0.call_tool(request).await.unwrap();
        let text = result.content[0].as_text().unwrap().text.clone();
        assert_eq!(result.is_error, Some(fails), "{tool} {arguments}: {text}");
        text
    }

    async fn answer(&self, tool: &'static str, arguments: Value) -> Value {
        serde_json::from_str(&self.call(tool, arguments, false).await).unwrap()
    }

    pub(super) async fn error(&self, tool: &'static str, arguments: Value) -> String {
        self.call(tool, arguments, true).await
    }
}

pub(super) async fn url_of(node: &NodeProcess) -> String {
    let line = node.logged("the dashboard is at").await;
    format!("http://{}/mcp", line.split("http://").nth(1).unwrap().split('/').next().unwrap())
}

#[tokio::test]
async fn the_tools_take_a_job_through_its_life() {
    let db = Db::new().await;
    let client = Client::stdio(&db.url, &[]).await;
    let name = || json!({ "name": "greet" });
    assert_eq!(client.answer("time_now", json!({})).await["timezone"], "Europe/Berlin");

    let fields = json!({ "name": "greet", "command": "Greet", "at": "2099-07-01 09:00", "timezone": "America/New_York", "cron": "" });
    let added = client.answer("add_job", fields).await;
    assert_eq!(added["next_fire_times"], json!(["2099-07-01T09:00:00-04:00"]));
    assert_has(added["problem"].as_str().unwrap(), "--model");

    let updated = client.answer("update_job", json!({ "name": "greet", "cron": "30 7 * * 1-5" })).await;
    assert_has(updated["next_fire_times"][2].as_str().unwrap(), "T07:30:00-0");
    client.answer("update_job", json!({ "name": "greet", "every": "2 hours", "command": "Wave" })).await;
    assert_eq!(
        db.text("SELECT kind, command, cron_expr, every, run_at FROM chime.cron_jobs").await,
        "agent|Wave||02:00:00|"
    );

    assert_eq!(
        client.answer("toggle_job", json!({ "name": "greet", "enabled": false })).await["state"],
        "paused"
    );
    assert_eq!(client.answer("list_jobs", json!({ "state": "Paused" })).await["jobs"][0]["name"], "greet");
    assert_has(&client.answer("why", name()).await.to_string(), "paused");
    let run = client.answer("run_now", name()).await;
    assert_eq!(client.answer("list_runs", name()).await["runs"][0]["id"], run["run_id"]);
    assert_eq!(client.answer("delete_job", name()).await["state"], "deleted");
    assert_eq!(client.answer("list_jobs", json!({})).await, json!({ "jobs": [] }));

    let preview = client.answer("preview_schedule", json!({ "cron": "0 9 * * *", "count": 2 })).await;
    assert_eq!(preview["next_fire_times"].as_array().unwrap().len(), 2);
    assert_has(preview["warning"].as_str().unwrap(), "Europe/Berlin");
}

#[tokio::test]
async fn an_error_says_how_to_correct_the_call() {
    let db = Db::new().await;
    add_agent(&db, "taken", json!({})).await;
    let client = Client::stdio(&db.url, &[]).await;
    for (mut arguments, fix) in [
        (json!({ "at": "2099-01-01T09:00:00" }), "Add an offset"),
        (json!({ "at": "2020-01-01T09:00:00Z" }), "It is now"),
        (json!({ "at": "tomorrow" }), "Write the year"),
        (json!({}), "exactly one of"),
        (json!({ "every": "1h", "cron": "@daily" }), "exactly one of"),
        (json!({ "cron": "0 25 * * *" }), "0 to 23"),
        (json!({ "cron": "0 0 30 2 *" }), "never"),
        (json!({ "cron": "@daily", "timezone": "Europe/Berlim" }), "Europe/Berlin"),
        (json!({ "every": "1h", "schedule": "x" }), "unknown field `schedule`"),
        (json!({ "every": "1h", "name": "taken" }), "pick another name"),
        (json!({ "every": "1h", "tools": ["sql"] }), "chime.allow_tools()"),
    ] {
        arguments["command"] = "Greet".into();
        assert_has(&client.error("add_job", arguments).await, fix);
    }
    assert_has(&client.error("run_now", json!({ "name": "token" })).await, "Did you mean \"taken\"");
    assert_eq!(db.text("SELECT count(*) FROM chime.cron_jobs").await, "1");
}

#[tokio::test]
async fn only_agent_jobs_change_unless_more_kinds_are_allowed() {
    let db = Db::new().await;
    db.exec("SELECT chime.schedule('vacuum', '@daily', 'VACUUM')").await;
    let client = Client::stdio(&db.url, &[]).await;
    let sql_job = || json!({ "kind": "sql", "every": "1h", "command": "SELECT" });
    for (tool, arguments) in [
        ("add_job", sql_job()),
        ("update_job", json!({ "name": "vacuum", "kind": "agent", "command": "x" })),
        ("toggle_job", json!({ "name": "vacuum", "enabled": false })),
        ("delete_job", json!({ "name": "vacuum" })),
        ("run_now", json!({ "name": "vacuum" })),
    ] {
        assert_has(&client.error(tool, arguments).await, "only of kind agent");
    }
    Client::stdio(&db.url, &["--kinds", "sql"]).await.answer("add_job", sql_job()).await;

    let reader = Client::stdio(&db.url, &["--read-only", "--kinds", "sql"]).await;
    assert_eq!(reader.tools().await, ["time_now", "list_jobs", "list_runs", "preview_schedule", "why"]);
    assert_has(&reader.error("add_job", sql_job()).await, "not available");
}

#[tokio::test]
async fn a_node_serves_the_tools_behind_its_tokens() {
    let db = Db::new().await;
    let node = db.node(&["--listen", "127.0.0.1:0", "--token", TOKEN, "--read-token", READ_TOKEN]).await;
    let (url, job) = (url_of(&node).await, || json!({ "every": "1h", "command": "Greet" }));
    assert!(Client::http(&url, "a-wrong-token").await.is_none());
    assert_has(&Client::http(&url, READ_TOKEN).await.unwrap().error("add_job", job()).await, "not available");
    let client = Client::http(&url, TOKEN).await.unwrap();
    assert_eq!(client.tools().await.len(), 10);
    assert_eq!(client.answer("add_job", job()).await["kind"], "agent");
}

#[tokio::test]
#[ignore = "needs the Python MCP client"]
async fn the_official_python_client_schedules_over_both_transports() {
    let python =
        std::env::var("PGCHIME_TEST_PYTHON").expect("set PGCHIME_TEST_PYTHON to a Python that has `mcp`");
    let db = Db::new().await;
    let node = db.node(&["--listen", "127.0.0.1:0", "--token", TOKEN]).await;
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/suite/agents/mcp_client.py");
    let arguments = [script, env!("CARGO_BIN_EXE_pgchime"), &db.url, &url_of(&node).await, TOKEN];
    let output = tokio::process::Command::new(python).args(arguments).kill_on_drop(true).output();
    let output = tokio::time::timeout(crate::support::DEADLINE, output).await.unwrap().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let names = db.rows("SELECT name FROM chime.cron_jobs ORDER BY id").await;
    assert_eq!(names, ["stdio-auto", "http-auto", "stdio-legacy", "http-legacy"]);
}
