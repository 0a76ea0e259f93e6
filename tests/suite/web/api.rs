//! The JSON API.

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{Site, TOKEN, column};

#[tokio::test]
async fn a_job_is_created_edited_run_paused_deleted_and_restored() {
    let site = Site::start(&[]).await;
    let body = r#"{"name": "a/b <i>", "cron_expr": "0 0 1 1 *", "command": "SELECT 1", "task_data": {"args": 12345678901234567890.10}}"#;
    let id = site.call("POST /api/jobs", body, 201).await["id"].clone();
    assert_eq!(
        site.db.text("SELECT task_data ->> 'args' FROM chime.cron_jobs").await,
        "12345678901234567890.10"
    );
    assert_eq!(site.get("/api/jobs/a%2Fb%20%3Ci%3E").await["id"], id);
    assert_eq!(site.call("POST /api/jobs", body, 409).await["kind"], "name_taken");

    let edit = r#"{"every": "1 day", "version": 1}"#;
    let job = site.call(&format!("PATCH /api/jobs/{id}"), edit, 200).await;
    assert_eq!(json!([job["cron_expr"], job["every"], job["version"]]), json!([null, "1d", 2]));
    assert_eq!(site.call(&format!("PATCH /api/jobs/{id}"), edit, 409).await["kind"], "stale_version");
    assert_eq!(
        site.get(&format!("/api/jobs/{id}/changes")).await["changes"][0]["columns"],
        json!(["cron_expr", "every"])
    );

    let run = site.call(&format!("POST /api/jobs/{id}/run"), "", 202).await["id"].clone();
    site.db.exec(&format!("CALL chime.wait({run})")).await;
    assert_eq!(site.get(&format!("/api/runs/{run}")).await["status"], "succeeded");
    assert_eq!(site.get(&format!("/api/outcomes?job_ids={id}")).await[0]["statuses"], json!(["succeeded"]));

    let steps = [
        ("POST", "/pause", "paused"),
        ("DELETE", "", "deleted"),
        ("POST", "/restore", "paused"),
        ("POST", "/resume", "scheduled"),
    ];
    for (method, action, state) in steps {
        assert_eq!(site.call(&format!("{method} /api/jobs/{id}{action}"), "", 200).await["state"], state);
    }
    assert_eq!(site.call("POST /api/pause-all", "", 200).await["paused_by"], "app");
    assert_eq!(site.call("POST /api/resume-all", "", 200).await["paused_by"], json!(null));
}

#[tokio::test]
async fn a_run_is_cancelled_and_retried() {
    let site = Site::start(&[]).await;
    site.call("POST /api/jobs", r#"{"name": "j", "command": "SELECT pg_sleep(600)"}"#, 201).await;
    let run = site.call("POST /api/jobs/j/run", r#"{"args": [1]}"#, 202).await["id"].clone();
    site.call(&format!("POST /api/runs/{run}/retry"), "", 409).await;
    assert_eq!(site.call(&format!("POST /api/runs/{run}/cancel"), "", 200).await["cancelled"], true);
    site.db.until_text("SELECT status FROM chime.runs", "cancelled").await;
    site.call("PATCH /api/jobs/j", r#"{"command": "SELECT"}"#, 200).await;
    let retry = site.call(&format!("POST /api/runs/{run}/retry"), "", 202).await;
    assert_eq!(json!([retry["attempt"], retry["args"]]), json!([2, [1]]));
    assert_eq!(
        column(&site.get("/api/runs?job=j&status=Cancelled,+failed").await["runs"], "id"),
        json!([run])
    );
}

#[tokio::test]
async fn a_gap_is_explained_and_backfilled() {
    let site = Site::start(&[]).await;
    let slot = "2020-01-01T00:00:00Z";
    site.call("POST /api/jobs", r#"{"name": "j", "cron_expr": "@yearly", "command": "SELECT 1 / 0"}"#, 201)
        .await;
    let range = format!(r#"{{"since": "{slot}", "until": "2020-01-02T00:00Z"}}"#);
    site.call("POST /api/jobs/j/backfills", &range, 202).await;
    site.db.until("SELECT state = 'done' FROM chime.backfills").await;
    assert_eq!(column(&site.get("/api/jobs/j/gaps").await["gaps"], "scheduled_for"), json!([slot]));
    let why = site.get("/api/jobs/j/why?at=2020-01-01T01:00:00+01:00").await;
    assert!(why["explanation"].as_str().unwrap().contains("division by zero"), "{why}");

    site.call("PATCH /api/jobs/j", r#"{"command": "SELECT"}"#, 200).await;
    site.call("POST /api/jobs/j/backfills", &range, 202).await;
    site.db.until("SELECT bool_and(state = 'done') FROM chime.backfills").await;
    assert_eq!(column(&site.get("/api/jobs/j/backfills").await["backfills"], "succeeded"), json!([1, 0]));
    assert_eq!(site.get("/api/jobs/j/gaps").await["gaps"], json!([]));
}

#[tokio::test]
async fn pages_follow_each_other_to_the_end() {
    let site = Site::start(&[]).await;
    site.db.exec("INSERT INTO chime.cron_jobs (name, command) SELECT 'j' || n, 'SELECT' FROM generate_series(1, 3) n").await;
    site.db.exec("SELECT chime.run_now(name) FROM chime.cron_jobs").await;
    for (list, cursor, first, second) in [("jobs", "after", [1, 2], [3]), ("runs", "before", [3, 2], [1])] {
        let page = site.get(&format!("/api/{list}?limit=2")).await;
        assert_eq!(column(&page[list], "id"), json!(first));
        let page = site
            .get(&format!("/api/{list}?limit=2&{cursor}={}", page["next"].to_string().trim_matches('"')))
            .await;
        assert_eq!((column(&page[list], "id"), &page["next"]), (json!(second), &json!(null)));
    }
}

#[tokio::test]
async fn a_number_that_is_a_name_and_an_id_is_not_guessed_at() {
    let site = Site::start(&[]).await;
    site.db
        .exec("INSERT INTO chime.cron_jobs (name, command) VALUES ('2', 'SELECT'), ('2024', 'SELECT')")
        .await;
    assert_eq!(site.call("DELETE /api/jobs/2", "", 409).await["hint"], "Write name:2 or id:2.");
    for (key, id) in [("name:2", 1), ("id:2", 2), ("2024", 2), ("1", 1)] {
        assert_eq!(site.get(&format!("/api/jobs/{key}")).await["id"], id, "{key}");
    }
}

#[tokio::test]
async fn bad_input_is_refused_in_json_that_names_the_fault() {
    let site = Site::start(&[]).await;
    site.call("POST /api/jobs", r#"{"name": "report", "command": "SELECT"}"#, 201).await;
    let (huge, deep) = (" ".repeat((4 << 20) + 1), format!(r#"{{"args": {}"#, "[".repeat(100_000)));
    let cases = [
        ("POST /api/jobs", "", 422, "command is empty"),
        ("POST /api/jobs", "{", 400, "EOF"),
        ("POST /api/jobs", &huge, 413, "4 MiB"),
        ("POST /api/jobs/report/run", &deep, 400, "EOF"),
        ("POST /api/jobs", r#"{"comand": "x"}"#, 422, "unknown field `comand`"),
        ("PATCH /api/jobs/report", r#"{"shards": "two"}"#, 422, "shards"),
        ("PATCH /api/jobs/report", r#"{"cron_expr": "0 25 * * *"}"#, 422, r#""column":"cron_expr""#),
        ("PATCH /api/jobs/report", r#"{"run_at": "2030-01-01 09:00"}"#, 422, "Add an offset"),
        ("PATCH /api/jobs/report", r#"{"command": "a\u0000"}"#, 422, "invalid"),
        ("GET /api/jobs/reprot", "", 404, "Did you mean"),
        ("GET /api/jobs?limit=0", "", 422, "1 to 1000"),
        ("GET /api/jobs?serach=x", "", 400, "serach"),
        ("GET /api/runs?limit=0", "", 422, "1 to 1000"),
        ("GET /api/runs?status=broken", "", 422, "timed_out"),
        ("GET /api/runs/7", "", 404, "run 7 does not exist"),
        ("GET /api/runs/seven", "", 400, "seven"),
        ("GET /api/preview?every=soon", "", 422, r#""column":"every""#),
        ("GET /api/preview?cron_expr=@daily&timezone=Mars", "", 422, r#""column":"timezone""#),
        ("GET /api/preview?cron_expr=CRON_TZ=Asia/Tokyo+@daily&timezone=UTC", "", 422, "conflicts"),
        ("GET /api/jobs?state=PAUSD", "", 400, "`pausd`"),
        ("PUT /api/jobs/report", "", 405, "method"),
        ("GET /api/nothing", "", 404, "openapi.json"),
    ];
    for (line, body, status, said) in cases {
        let problem = site.call(line, body, status).await;
        assert!(problem["error"].is_string() && problem.to_string().contains(said), "{line}: {problem}");
    }
    assert_eq!(site.db.text("SELECT name, version FROM chime.cron_jobs").await, "report|1");
}

#[tokio::test]
async fn a_client_that_sends_a_large_body_before_it_reads_gets_the_refusal() {
    let site = Site::start(&[]).await;
    // More than the sockets' buffers hold.
    let body = " ".repeat(32 << 20);
    let sized = format!("Content-Length: {}\r\n\r\n{body}", body.len());
    let chunked = format!("Transfer-Encoding: chunked\r\n\r\n{:x}\r\n{body}\r\n0\r\n\r\n", body.len());
    for (token, rest, status) in [(TOKEN, &sized, 413), (TOKEN, &chunked, 413), ("wrong", &chunked, 401)] {
        let mut socket = TcpStream::connect(site.url.trim_start_matches("http://")).await.unwrap();
        let head = "POST /api/jobs HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nAuthorization: Bearer";
        socket.write_all(format!("{head} {token}\r\n{rest}").as_bytes()).await.unwrap();
        let mut answer = String::new();
        socket.read_to_string(&mut answer).await.unwrap();
        assert!(answer.starts_with(&format!("HTTP/1.1 {status}")), "{answer}");
    }
}

#[tokio::test]
async fn a_preview_gives_five_slots_in_the_zone_of_the_job() {
    let site = Site::start(&[]).await;
    let preview =
        site.get("/api/preview?cron_expr=30+2+*+*+*&timezone=asia/tokyo&starts_at=2100-01-01T00:00Z").await;
    assert_eq!(preview["slots"].as_array().unwrap().len(), 5);
    assert_eq!(
        preview["slots"][0],
        json!({"at": "2100-01-01T17:30:00Z", "local": "Sat 2100-01-02 02:30:00 JST"})
    );
}

#[tokio::test]
async fn the_openapi_document_names_only_routes_and_schemas_that_exist() {
    let site = Site::start(&[]).await;
    for line in site.operations().await.iter().filter(|line| !line.ends_with("/events")) {
        let response = site.request(line).send().await.unwrap();
        let (status, text) = (response.status(), response.text().await.unwrap());
        assert!(
            status != 405 && !status.is_server_error() && !text.contains("there is nothing at"),
            "{line}: {text}"
        );
    }
    let document = site.get("/api/openapi.json").await;
    for reference in document.to_string().split("\"$ref\":\"#").skip(1) {
        let (pointer, _) = reference.split_once('"').unwrap();
        assert!(document.pointer(pointer).is_some(), "{pointer}");
    }
}

#[tokio::test]
async fn every_asset_is_in_the_binary() {
    let site = Site::start(&[]).await;
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/web/assets")).unwrap();
    let names = files.map(|file| file.unwrap().file_name().into_string().unwrap());
    for name in names.filter(|name| !name.ends_with(".html") && !name.ends_with(".d.ts")) {
        assert_eq!(super::status_of(site.request(&format!("GET /assets/{name}"))).await, 200, "{name}");
    }
}
