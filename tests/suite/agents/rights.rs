//! No job gets more through an agent than its maker has.

use serde_json::json;

use super::mcp::Client;
use super::model::{Api, Model, Reply, call, text};
use super::{add_agent, assert_has, login};
use crate::support::{Db, NodeProcess, Sql, pgchime};

#[tokio::test]
async fn an_agent_passes_on_only_tools_that_it_has_and_that_are_allowed() {
    let (db, model) = (Db::new().await, Model::start(Api::OpenAi).await);
    let _node = db.node(&model.flags()).await;
    db.exec("SELECT chime.allow_tools('{send_mail, list_jobs}')").await;
    add_agent(&db, "maker", json!({ "tools": ["add_job", "update_job", "run_now", "list_jobs"] })).await;
    add_agent(&db, "mighty", json!({ "tools": ["send_mail"] })).await;

    let add =
        |tool: &str| ("add_job", json!({ "name": tool, "every": "1h", "command": "Do it", "tools": [tool] }));
    let calls = vec![
        add("send_mail"),
        add("add_job"),
        ("add_job", json!({ "kind": "sql", "every": "1h", "command": "SELECT" })),
        ("update_job", json!({ "name": "mighty", "command": "Do something else" })),
        ("run_now", json!({ "name": "mighty" })),
        ("delete_job", json!({ "name": "mighty" })),
        add("list_jobs"),
    ];
    model.will([Reply::Calls(calls), text("Done.")]);
    assert_has(&db.run_now("maker").await, "succeeded");
    let refused: Vec<_> = model.results().iter().map(|result| result.starts_with("Error: ")).collect();
    assert_eq!(refused, [true, true, true, true, true, true, false]);
    assert_eq!(
        db.rows("SELECT name, version FROM chime.cron_jobs ORDER BY id").await,
        ["maker|1", "mighty|1", "list_jobs|1"]
    );
}

#[tokio::test]
async fn a_tenants_agent_has_only_the_tenants_rights() {
    let (db, model) = (Db::new().await, Model::start(Api::OpenAi).await);
    let (role, url) = login(&db, "tenant", "").await;
    db.exec(&format!(
        "SELECT chime.grant_access('{role}', '{{agent}}'), chime.allow_tools('{{sql, send_mail}}')"
    ))
    .await;
    add_agent(&db, "admins", json!({})).await;
    let tenant = Sql::connect(&url).await;
    let insert = r#"INSERT INTO chime.cron_jobs (kind, command, task_data) VALUES ('agent', 'x', '{"tools": ["send_mail"]}')"#;
    assert_has(tenant.error(insert).await.message(), "was not allowed the tool \"send_mail\"");
    assert_has(
        tenant.error(&format!("SELECT chime.allow_tools('{{http}}', '{role}')")).await.message(),
        "permission denied",
    );
    assert_has(
        db.error(&format!("SELECT chime.allow_tools('{{sql}}', '{role}')")).await.message(),
        "for admins",
    );
    db.exec(&format!("SELECT chime.allow_tools('{{list_jobs, add_job, delete_job, http}}', '{role}')")).await;
    add_agent(&tenant, "own", json!({ "tools": ["list_jobs", "add_job", "delete_job", "http"] })).await;

    let passfile = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&passfile, format!("*:*:*:{role}:secret")).unwrap();
    let (host, mut command) = (model.flags()[3], pgchime());
    command.env("DATABASE_URL", &db.url).env("PGPASSFILE", passfile.path()).arg("run").args(model.flags());
    let _node = NodeProcess::spawn(command.args(["--agent-http-host", "127.0.0.1"])).ready().await;
    model.will([
        text("The admin's."),
        call("list_jobs", json!({})),
        call("delete_job", json!({ "name": "admins" })),
        call("http", json!({ "url": host })),
        call("add_job", json!({ "name": "child", "every": "1h", "command": "Do it" })),
        text("Done."),
    ]);
    db.run_now("admins").await;
    assert_eq!(tenant.run_now("own").await, "succeeded|Done.|");
    let results = model.results();
    assert!(results[0].contains("own") && !results[0].contains("admins"), "{}", results[0]);
    assert_has(&results[1], "does not exist");
    assert_has(&results[2], "was not granted the host");
    assert_eq!(db.text("SELECT owner FROM chime.cron_jobs WHERE name = 'child'").await, role);
    assert_eq!(tenant.text("SELECT turns FROM chime.transcripts").await, "5");

    let client = Client::stdio(&url, &["--kinds", "agent,sql"]).await;
    assert_has(
        &client.error("add_job", json!({ "kind": "sql", "every": "1h", "command": "SELECT" })).await,
        "not granted the kind sql",
    );

    db.exec(&format!("SELECT chime.allow_tools('{{}}', '{role}')")).await;
    assert_has(&tenant.run_now("own").await, "was not allowed the tool");
}
