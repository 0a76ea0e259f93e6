//! What an agent job can do with SQL, mail, HTTP and MCP servers.

use axum::response::Redirect;
use axum::routing::{get, post};
use serde_json::json;

use super::model::{Api, Model, Reply, call, serve, text};
use super::{add_agent, assert_has, login};
use crate::support::smtp::SmtpServer;
use crate::support::{Db, NodeProcess, pgchime};

fn queries(tool: &'static str, queries: &[&str]) -> Reply {
    Reply::Calls(queries.iter().map(|query| (tool, json!({ "query": query }))).collect())
}

#[tokio::test]
async fn sql_reads_a_bounded_result_and_only_sql_write_changes_data() {
    let (db, model) = (Db::new().await, Model::start(Api::OpenAi).await);
    db.exec("CREATE TYPE mood AS ENUM ('glad'); CREATE TABLE notes AS SELECT 1 n, 'glad'::mood mood, NULL::date due").await;
    assert!(db.cli(&["migrate", "--pg-cron-compat"]).await.status.success());
    let (_, reader) = login(&db, "reader", "GRANT SELECT ON notes TO {role}").await;
    let (_, writer) = login(&db, "writer", "GRANT ALL ON notes TO {role}").await;
    let _node = db
        .node(&[model.flags(), vec!["--agent-sql-url", &reader, "--agent-sql-write-url", &writer]].concat())
        .await;
    add_agent(&db, "job", json!({ "tools": [" SQL", "sql_write"] })).await;

    let reads = [
        ("SELECT * FROM notes;", r#"[["1","glad",null]]"#),
        ("SELECT generate_series(1, 1000000000)", "More rows were left out"),
        ("DELETE FROM notes", "Error: "),
        ("COMMIT; DELETE FROM notes", "multiple commands"),
        ("SELECT * FROM chime.cron_jobs", "permission denied for schema chime"),
        ("SELECT * FROM cron.job", "permission denied"),
    ];
    let writes = [
        "INSERT INTO notes SELECT generate_series(2, 300) RETURNING n",
        "SELECT chime.pause('job')",
        "DELETE FROM cron.job",
    ];
    model.will([
        queries("sql", &reads.map(|(query, _)| query)),
        queries("sql_write", &writes),
        text("Done."),
    ]);
    assert_eq!(db.run_now("job").await, "succeeded|Done.|");
    let expected = reads.map(|(_, part)| part).into_iter().chain([
        r#""row_count":299"#,
        "permission denied",
        "permission denied",
    ]);
    expected.enumerate().for_each(|(position, part)| assert_has(&model.results()[position], part));
    assert_has(&model.requests()[0].to_string(), "public.notes(n integer, mood public.mood, due date)");
    assert_eq!(db.text("SELECT count(*) FROM notes").await, "300");

    model.will([queries("sql", &["SELECT pg_sleep(25)"])]);
    let sleeping = "FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";
    let (run, superuser) = (db.get::<i64>("SELECT chime.run_now('job')").await, db.superuser().await);
    let pid = crate::support::eventually("the query", async || {
        superuser.rows(&format!("SELECT pid {sleeping}")).await.pop()
    })
    .await;
    db.exec(&format!("SELECT chime.cancel({run})")).await;
    superuser.until(&format!("SELECT NOT EXISTS (SELECT {sleeping} AND pid = {pid})")).await;
    assert!(
        db.get::<bool>(&format!("SELECT now() < started_at + '24 s' FROM chime.runs WHERE id = {run}")).await
    );
}

#[tokio::test]
async fn a_login_that_could_write_or_reach_chime_is_refused_before_the_model_is_asked() {
    let (db, model) = (Db::new().await, Model::start(Api::OpenAi).await);
    db.exec("CREATE TABLE notes (n serial)").await;
    let (role, url) = login(&db, "reader", "ALTER ROLE {role} NOINHERIT").await;
    let _node = db
        .node(&[model.flags(), vec!["--agent-sql-url", &url, "--agent-sql-write-url", &db.url]].concat())
        .await;
    add_agent(&db, "read", json!({ "tools": ["sql"] })).await;
    let superuser = db.superuser().await;
    for (grant, finding) in [
        ("UPDATE (n) ON notes", "can write to public.notes"),
        ("USAGE ON notes_n_seq", "can write to public.notes_n_seq"),
        ("CREATE ON SCHEMA public", "can create objects"),
        ("USAGE ON SCHEMA chime", "the schema chime"),
        ("pg_read_all_data", "the schema chime"),
        ("app", "the schema chime"),
        ("pg_write_server_files", "over the server"),
    ] {
        superuser.exec(&format!("GRANT {grant} TO {role}")).await;
        assert_has(&db.run_now("read").await, finding);
        superuser.exec(&format!("REVOKE {grant} FROM {role}")).await;
    }
    db.exec("CREATE FUNCTION wipe() RETURNS void LANGUAGE sql SECURITY DEFINER AS 'DELETE FROM notes'").await;
    assert_has(&db.run_now("read").await, "it can call public.wipe()");

    for (tool, error) in
        [("sql_write", "the schema chime"), ("send_mail", "--smtp-url"), ("mcp:files", "--agent-mcp-config")]
    {
        add_agent(&db, "other", json!({ "tools": [tool] })).await;
        assert_has(&db.run_now("other").await, error);
    }
    assert_eq!(model.requests().len(), 0);
}

#[tokio::test]
async fn a_retry_does_not_repeat_a_mail_even_in_other_words() {
    let (db, model, smtp) = (Db::new().await, Model::start(Api::Anthropic).await, SmtpServer::start().await);
    let flags =
        [&model.flags()[..], &smtp.flags(), &["--agent-mail-to", "@example.com,nobody@refused.example"]]
            .concat();
    let mut node = db.node(&flags).await;
    add_agent(&db, "job", json!({ "tools": ["send_mail"] })).await;
    let mail = |to: &str, subject: &str| {
        ("send_mail", json!({ "to": to, "subject": subject, "body": ".\r.\nHello" }))
    };

    let first = vec![
        mail("A@example.com", "Users"),
        mail("x@other.example", "Users"),
        mail("nobody@refused.example", "Users"),
    ];
    model.will([Reply::Calls(first), Reply::Status(400, "0")]);
    assert_has(&db.run_now("job").await, "failed");
    assert_has(&model.results()[1], "Error: mail to x@other.example is not allowed");
    assert_has(&model.results()[2], "no such user");
    node.stop().await;

    let _node = db.node(&flags).await;
    model.will([Reply::Calls(vec![mail("a@example.com, b@example.com", "New users")]), text("Done.")]);
    db.exec("SELECT chime.retry(id) FROM chime.runs").await;
    db.until_text("SELECT status FROM chime.runs WHERE attempt = 2", "succeeded").await;
    assert_has(&model.results()[0], "an earlier attempt");

    // Another slot is another matter.
    model.will([
        Reply::Calls(vec![mail("a@example.com", "Users"), mail("a@example.com", "Users")]),
        text("Done."),
    ]);
    db.run_now("job").await;
    let recipients: Vec<_> = smtp.mails().into_iter().map(|mail| mail.to.join(",")).collect();
    assert_eq!(recipients, ["a@example.com", "b@example.com", "a@example.com"]);
    assert_has(&smtp.mails()[0].text, "\n.\n.\nHello");
}

#[tokio::test]
async fn http_reaches_only_allowed_hosts_even_by_a_redirect() {
    let (db, model) = (Db::new().await, Model::start(Api::OpenAi).await);
    let (other, _other) = serve(axum::Router::new().route("/", get(async || "private"))).await;
    let away = Redirect::temporary(&other);
    let routes = axum::Router::new()
        .route(
            "/echo",
            post(async |axum::Json(body): axum::Json<serde_json::Value>| body["word"].to_string()),
        )
        .route("/large", get(async || "x".repeat(1 << 20)))
        .route("/away", get(async move || away));
    let (allowed, _allowed) = serve(routes).await;
    let _node =
        db.node(&[model.flags(), vec!["--agent-http-host", &allowed["http://".len()..]]].concat()).await;
    add_agent(&db, "job", json!({ "tools": ["http"] })).await;

    let calls = [
        (
            json!({ "url": format!("{allowed}/echo"), "method": "post", "body": { "word": "hi" } }),
            "HTTP 200 OK\n\n\"hi\"",
        ),
        (json!({ "url": format!("{allowed}/large") }), "x[cut"),
        (json!({ "url": format!("{allowed}/missing") }), "Error: HTTP 404"),
        (json!({ "url": format!("{allowed}/away") }), "is not allowed"),
        (json!({ "url": other }), "is not allowed"),
    ];
    model.will([
        Reply::Calls(calls.iter().map(|(arguments, _)| ("http", arguments.clone())).collect()),
        text("Done."),
    ]);
    assert_has(&db.run_now("job").await, "succeeded");
    calls.iter().enumerate().for_each(|(position, (_, part))| assert_has(&model.results()[position], part));
}

#[tokio::test]
async fn a_job_gets_the_tools_of_the_mcp_servers_that_it_lists() {
    const TOKEN: &str = "a-token-for-the-remote-server";
    let (db, elsewhere, model) = (Db::new().await, Db::new().await, Model::start(Api::OpenAi).await);
    elsewhere.exec("SELECT chime.schedule('over-there', command => 'SELECT')").await;
    let remote = elsewhere.node(&["--listen", "127.0.0.1:0", "--token", TOKEN]).await;
    let servers = json!({ "mcpServers": {
        "Local": { "command": env!("CARGO_BIN_EXE_pgchime"), "args": ["mcp"], "env": { "DATABASE_URL": "$secret(OTHER)" } },
        "remote": { "url": super::mcp::url_of(&remote).await, "headers": { "Authorization": format!("Bearer {TOKEN}") } },
        "unused": { "command": "false" },
    }});
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, servers.to_string()).unwrap();
    let mut command = pgchime();
    command
        .env("DATABASE_URL", &db.url)
        .env("PGCHIME_SECRET_OTHER", &elsewhere.url)
        .arg("run")
        .args(model.flags());
    let _node = NodeProcess::spawn(command.arg("--agent-mcp-config").arg(config.path())).ready().await;
    add_agent(&db, "job", json!({ "tools": ["mcp:local", "mcp:remote"] })).await;

    model.will([
        call("local__list_jobs", json!({})),
        call("remote__why", json!({ "name": "over-here" })),
        text("Done."),
    ]);
    assert_eq!(db.run_now("job").await, "succeeded|Done.|");
    assert_has(&model.results()[0], "over-there");
    assert_has(&model.results()[1], "Error: job \"over-here\" does not exist");
    assert_eq!(model.tools().len(), 21);
}
