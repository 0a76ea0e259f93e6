//! Scheduling by plain language, and instructions on a schedule.

use serde_json::{Value, json};

use crate::support::smtp::SmtpServer;
use crate::support::{Db, NodeProcess, Sql, pgchime, server};
use model::{Api, Model, Reply, call, text};

mod conversation;
mod mcp;
mod model;
mod rights;
mod tools;

/// Adds an agent job that runs on demand.
async fn add_agent(sql: &Sql, name: &str, options: Value) {
    sql.exec(&format!(
        "SELECT chime.schedule('{name}', command => 'Do it', kind => 'agent', task_data => '{options}')"
    ))
    .await;
}

/// A new role with the password `secret`, and its URL. `{role}` in `grants` is its name.
async fn login(db: &Db, suffix: &str, grants: &str) -> (String, String) {
    let role = format!("{}_{suffix}", db.name);
    let create = format!("CREATE ROLE {role} LOGIN PASSWORD 'secret'; {}", grants.replace("{role}", &role));
    db.superuser().await.exec(&create).await;
    let url = server().await.url_as(&role, "secret", &db.name);
    (role, url)
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in: {text}");
}

#[tokio::test]
async fn a_request_in_plain_language_is_carried_out_after_a_restart() {
    let (model, smtp, folder) =
        (Model::start(Api::OpenAi).await, SmtpServer::start().await, tempfile::tempdir().unwrap());
    std::fs::set_permissions(folder.path(), std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let dev = || {
        let mut command = pgchime();
        command.args(["dev", "--listen", "127.0.0.1:0", "--data-dir"]).arg(folder.path().join("dev"));
        NodeProcess::spawn(command.args(model.flags()).args(smtp.flags()))
    };
    let mut node = dev();
    let url = node.logged("'postgres").await.split('\'').nth(1).unwrap().to_owned();
    Sql::connect(&url)
        .await
        .exec("CREATE TABLE users AS SELECT generate_series(1, 42) id, now() created_at")
        .await;

    model.will([
        call("time_now", json!({})),
        Reply::Given(|results| {
            let now: Value = serde_json::from_str(&results[0]).unwrap();
            let now: chrono::DateTime<chrono::FixedOffset> = now["local"].as_str().unwrap().parse().unwrap();
            let (at, command) =
                (now + chrono::TimeDelta::minutes(1), "Mail the team the number of new users");
            call(
                "add_job",
                json!({ "name": "new-users", "at": at, "command": command, "tools": ["sql", "send_mail"] }),
            )
        }),
        text("It is scheduled."),
    ]);
    let request = "in one minute, mail the team the number of new users";
    let asked =
        pgchime().args(["ask", request, "--database-url", &url]).args(model.flags()).output().await.unwrap();
    let shown = String::from_utf8_lossy(&[asked.stdout, asked.stderr].concat()).into_owned();
    for part in
        ["Added \"new-users\"", "Mail the team", "next fire times", "send_mail, sql", "It is scheduled."]
    {
        assert_has(&shown, part);
    }
    node.stop().await;

    model.will([
        call(
            "sql",
            json!({ "query": "SELECT count(*) FROM users WHERE created_at > now() - interval '1 day'" }),
        ),
        Reply::Given(|results| {
            let count = &serde_json::from_str::<Value>(&results[0]).unwrap()["rows"][0][0];
            let body = format!("There are {} new users.", count.as_str().unwrap());
            call("send_mail", json!({ "to": ["pgchime@example.com"], "subject": "New users", "body": body }))
        }),
        text("I mailed the count."),
    ]);
    let mut node = dev();
    node.logged("'postgres").await;
    let sql = Sql::connect(&url).await;
    // The test does not wait the minute out.
    let sooner = "UPDATE chime.cron_jobs SET run_at = now() + '200 ms'
                  WHERE name = 'new-users' AND run_at BETWEEN created_at + '30 s' AND created_at + '60 s' RETURNING kind";
    assert_eq!(sql.text(sooner).await, "agent");
    sql.until_text("SELECT state FROM chime.job_status WHERE name = 'new-users'", "done").await;
    assert_has(&smtp.received(1).await[0].text, "There are 42 new users.");
    let stored =
        "SELECT output, turns, input_tokens, output_tokens, jsonb_path_query_array(entries, '$[*].role')
                  FROM chime.transcripts JOIN chime.runs ON id = run_id";
    let roles = r#"["instruction", "call", "result", "call", "result", "assistant"]"#;
    assert_eq!(sql.text(stored).await, format!("I mailed the count.|3|300|30|{roles}"));
    node.stop().await;
}

#[tokio::test]
async fn without_a_model_the_problem_says_what_to_set_and_other_jobs_run() {
    let db = Db::new().await;
    let _node = db.node(&[]).await;
    db.exec("SELECT chime.schedule('agent', run_at => now(), command => 'Do it', kind => 'agent')").await;
    db.exec("SELECT chime.schedule('plain', command => 'SELECT')").await;
    db.until(
        "SELECT problem LIKE '%--model %--model-key%--model-url%' FROM chime.job_status WHERE name = 'agent'",
    )
    .await;
    assert_has(&db.run_now("plain").await, "succeeded");
    assert_has(&String::from_utf8_lossy(&db.cli(&["ask", "anything"]).await.stderr), "PGCHIME_MODEL");
}

#[tokio::test]
async fn ask_says_when_nothing_was_scheduled_whatever_the_model_claims() {
    let (db, model) = (Db::new().await, Model::start(Api::Anthropic).await);
    model
        .will([call("add_job", json!({ "at": "2099-01-01 09:00", "command": "Greet" })), text("Scheduled!")]);
    let asked = db.cli(&[vec!["ask", "greet me"], model.flags()].concat()).await;
    assert_has(&String::from_utf8_lossy(&asked.stderr), "No job was changed.");
    assert_has(&model.results()[0], "which time zone");
}

#[tokio::test]
async fn the_models_name_is_sent_as_given() {
    let db = Db::new().await;
    for (api, name) in
        [(Api::OpenAi, "qwen-max"), (Api::OpenAi, "mistral-medium"), (Api::Anthropic, "claude-high")]
    {
        let model = Model::start(api).await;
        model.will([text("Hello.")]);
        db.cli(&[&["ask", "greet me", "--model", name], &model.flags()[2..]].concat()).await;
        let request = &model.requests()[0];
        assert_eq!(request["model"], name);
        assert!(request.get("reasoning_effort").or(request.get("thinking")).is_none(), "{request}");
    }
}

#[tokio::test]
async fn bad_options_fail_the_write() {
    let db = Db::new().await;
    for (options, message) in [
        (r#"{"tools": ["send_email"]}"#, "Did you mean \"send_mail\""),
        (r#"{"tools": [null]}"#, "is not known"),
        (r#"{"tools": "sql"}"#, "takes a JSON array"),
        (r#"{"max_turns": 0}"#, "out of range"),
        (r#"{"max_tokens": 1.5}"#, "whole number"),
    ] {
        let insert = format!(
            "INSERT INTO chime.cron_jobs (kind, command, task_data) VALUES ('agent', 'x', '{options}')"
        );
        assert_has(&db.error(&insert).await.to_string(), message);
    }
}
