//! Jobs of kind `http`.

use crate::support::{Db, assert_has};

mod server;

use server::WebServer;

#[tokio::test]
async fn a_request_carries_the_context_and_args() {
    let (db, web) = (Db::new().await, WebServer::start().await);
    let _node = db.node(&[]).await;
    db.define(
        "café\n1",
        "http",
        &format!(" {}/hook\n", web.url),
        r#"{"args": {"n": 12345678901234567890123, "s": "é"}}"#,
    )
    .await;
    let id: i64 = db.get("SELECT chime.run_now('café\n1', '2024-01-02 03:04+01')").await;
    db.until_text("SELECT status, output FROM chime.runs", "succeeded|HTTP 200 OK\ndone").await;

    let request = web.last();
    assert_eq!(
        (request.method.as_str(), &*request.body),
        ("POST", r#"{"n": 12345678901234567890123, "s": "é"}"#)
    );
    for (name, value) in [
        ("content-type", "application/json"),
        ("chime-job-name", "caf%C3%A9%0A1"),
        ("chime-run-id", &id.to_string()),
        ("chime-scheduled-for", "2024-01-02T02:04:00Z"),
        ("chime-last-success-slot", ""),
        ("chime-attempt", "1"),
        ("chime-shard", "0"),
        ("chime-shards", "1"),
        ("chime-args", r#"{"n": 12345678901234567890123, "s": "\u00e9"}"#),
    ] {
        assert_eq!(request.header(name), value, "{name}");
    }
    assert_eq!(request.header("idempotency-key").len(), 36);

    db.try_job("http", &web.url, r#"{"method": " put ", "headers": {"X-Count": 3}, "body": "text"}"#).await;
    let request = web.last();
    assert_eq!((request.method.as_str(), request.header("x-count"), &*request.body), ("PUT", "3", "text"));

    let large = "x".repeat(5000);
    assert_has(&db.try_job("http", &web.url, &format!(r#"{{"args": "{large}"}}"#)).await, "succeeded");
    assert_has(&web.last().body, &large);
    let as_get = format!(r#"{{"method": "GET", "args": "{large}"}}"#);
    assert_has(&db.try_job("http", &web.url, &as_get).await, "above the 4 KiB that fit a header");
}

#[tokio::test]
async fn the_status_decides_and_any_response_is_stored_safely() {
    let (db, web) = (Db::new().await, WebServer::start().await);
    let _node = db.node(&[]).await;
    let call = async |path: &str, data: &str| db.try_job("http", &format!("{}/{path}", web.url), data).await;
    assert_eq!(call("status/404", "{}").await, "failed|HTTP 404 Not Found\nas asked|HTTP 404 Not Found");
    assert_has(&call("status/404", r#"{"accepted_statuses": ["2xx", 404]}"#).await, "succeeded");
    assert_has(&call("status/200", r#"{"accepted_statuses": 201}"#).await, "failed");
    assert_has(&call("redirect/302", r#"{"accepted_statuses": "3XX"}"#).await, "succeeded|HTTP 302");
    assert_has(&call("redirect/307", "{}").await, "redirected more than 5 times");
    assert_has(&call("redirect/307", r#"{"follow_redirects": false}"#).await, "failed|HTTP 307");

    let endless = call("endless", "{}").await;
    assert!(endless.starts_with("succeeded") && endless.len() < 66_000);
    assert_has(&endless, "the rest of the response was not read");

    db.exec("UPDATE chime.cron_jobs SET timeout = '100 ms'").await;
    assert_has(&call("silent", "{}").await, "timed_out");
}

#[tokio::test]
async fn three_attempts_across_a_restart_share_one_key() {
    let (db, web) = (Db::new().await, WebServer::start().await);
    let mut node = db.node(&[]).await;
    db.exec(&format!(
        "SELECT chime.schedule('j', NULL, '{}/third-time', 'http', run_at => now(), max_attempts => 3, retry_backoff => '300 ms')",
        web.url
    ))
    .await;
    db.until("SELECT count(*) > 0 FROM chime.runs WHERE status = 'failed'").await;
    node.stop().await;
    let _node = db.node(&[]).await;
    db.until_text("SELECT status FROM chime.runs ORDER BY attempt", "failed\nfailed\nsucceeded").await;
    let requests = web.received();
    assert_eq!(
        requests.iter().map(|request| request.header("chime-attempt")).collect::<Vec<_>>(),
        ["1", "2", "3"]
    );
    assert!(
        requests
            .iter()
            .all(|request| request.header("idempotency-key") == requests[0].header("idempotency-key"))
    );
}

#[tokio::test]
async fn retry_after_delays_the_next_attempt() {
    let (db, web) = (Db::new().await, WebServer::start().await);
    let _node = db.node(&[]).await;
    db.exec(&format!(
        "SELECT chime.schedule('j', NULL, '{}/busy', 'http', max_attempts => 2, retry_backoff => '0')",
        web.url
    ))
    .await;
    assert_has(&db.run_now("j").await, "HTTP 429");
    db.until(
        "SELECT not_before - now() BETWEEN '25 min' AND '30 min' FROM chime.active_runs WHERE attempt = 2",
    )
    .await;
}

#[tokio::test]
async fn a_signature_passes_the_standard_webhooks_verifier() {
    const KEYS: [&str; 2] =
        ["whsec_bmV3IGtleSBmb3IgdGhpcyB0ZXN0IG9ubHk=", "whsec_b2xkIGtleSBmb3IgdGhpcyB0ZXN0"];
    let (db, web) = (Db::new().await, WebServer::start().await);
    let _node = db.node_with(&[], &[("PGCHIME_SECRET_KEY", &KEYS.join(" "))]).await;
    db.try_job("http", &web.url, r#"{"signing_secret": "$secret(key)", "body": {"é": [1]}}"#).await;
    let request = web.last();
    for key in KEYS {
        let verifier = standardwebhooks::Webhook::new(key).unwrap();
        verifier.verify(request.body.as_bytes(), &request.headers).unwrap();
        assert!(verifier.verify(b"another body", &request.headers).is_err());
    }
    assert_eq!(request.header("webhook-id"), request.header("idempotency-key"));
}

#[tokio::test]
async fn secrets_arrive_as_values_and_never_come_back() {
    const VALUE: &str = "zq&x=\"zq/é zq#";
    let (db, web, folder) = (Db::new().await, WebServer::start().await, tempfile::tempdir().unwrap());
    std::fs::write(folder.path().join("token"), "zqtoken1\r\n").unwrap();
    let hook = format!("{}/echo/zq-hook-token-zq", web.url);
    let variables = [("PGCHIME_SECRET_ODD", VALUE), ("PGCHIME_SECRET_HOOK", &hook)];
    let node = db.node_with(&["--secrets-dir", folder.path().to_str().unwrap()], &variables).await;

    let url = format!("http://me:$secret(ODD)@{}/echo/$secret(ODD)?k=$secret(ODD)", web.host);
    let data = r#"{"headers": {"X-Key": "$secret(TOKEN)"}, "body": {"k": "$secret(ODD)"}, "args": "$secret(TOKEN)"}"#;
    let mut seen = db.try_job("http", &url, data).await;
    let request = web.last();
    assert_eq!(request.uri.query(), Some("k=zq%26x%3D%22zq%2F%C3%A9%20zq%23"));
    assert_eq!(serde_json::from_str::<serde_json::Value>(&request.body).unwrap()["k"], VALUE);
    assert_eq!((request.header("x-key"), request.header("chime-args")), ("zqtoken1", "\"$secret(TOKEN)\""));
    assert_has(&seen, "Basic [redacted]");

    std::fs::write(folder.path().join("token"), "zqtoken2").unwrap();
    seen += &db.run_now("j").await;
    assert_eq!(web.last().header("x-key"), "zqtoken2");
    seen += &db.try_job("http", "$secret(HOOK)", "{}").await;
    assert_eq!(web.last().uri.path(), "/echo/zq-hook-token-zq");
    seen += &node.log();
    assert!(!seen.contains("zq"), "{seen}");

    assert_has(
        &db.try_job("http", "$secret(ABSENT)", "{}").await,
        "failed||the secret \"ABSENT\" is not set",
    );
}

#[tokio::test]
async fn credentials_stay_behind_when_a_redirect_leaves_the_host() {
    let (db, web, other) = (Db::new().await, WebServer::start().await, WebServer::start().await);
    let _node = db.node_with(&[], &[("PGCHIME_SECRET_KEY", "hunter2")]).await;
    let call = async |code: u16, to: &str, body: &str| {
        let data =
            format!(r#"{{"headers": {{"Authorization": "a", "X-Key": "$secret(KEY)"}}, "body": "{body}"}}"#);
        db.try_job("http", &format!("{}/redirect/{code}?{to}", web.url), &data).await
    };
    let summary = |server: &WebServer| {
        let request = server.last();
        format!(
            "{} {}|{}|{}",
            request.method,
            request.header("authorization"),
            request.header("x-key"),
            request.body
        )
    };
    assert_has(&call(301, "/moved", "work").await, "succeeded|HTTP 200 OK, after a redirect");
    assert_eq!(summary(&web), "POST a|hunter2|work");
    call(307, &other.url, "work").await;
    assert_eq!(summary(&other), "POST ||work");
    call(303, &other.url, "$secret(KEY)").await;
    assert_eq!(summary(&other), "GET ||");
    assert_has(&call(307, &other.url, "$secret(KEY)").await, "the body holds a secret");
    assert_eq!(other.received().len(), 2);
}

#[tokio::test]
async fn a_role_reaches_only_the_hosts_and_secrets_that_it_still_has() {
    let (db, web, other) = (Db::new().await, WebServer::start().await, WebServer::start().await);
    let _node =
        db.node_with(&[], &[("PGCHIME_SECRET_KEY", "hunter2"), ("PGCHIME_SECRET_URL", &other.url)]).await;
    let alice = db.granted_role("alice", &format!("'{{http}}', '{{key,url}}', '{{{}}}'", web.host)).await;
    let refused = format!("was not granted the host \"{}\"", other.host);
    assert_has(
        &alice.try_job("http", &format!("{}/redirect/307?{}", web.url, other.url), "{}").await,
        &refused,
    );
    assert_has(&alice.try_job("http", "$secret(URL)", "{}").await, &refused);
    assert!(other.received().is_empty());
    assert_has(&alice.try_job("http", &web.url, r#"{"body": "$secret(KEY)"}"#).await, "succeeded");

    for (grant, lacking) in [
        ("'{http}', hosts => '{*}'", "the secret \"KEY\""),
        ("'{http}', '{KEY}'", "the host"),
        ("'{sql}'", "the kind http"),
    ] {
        db.exec(&format!("SELECT chime.grant_access('{}', {grant})", alice.name)).await;
        assert_has(&alice.run_now("j").await, &format!("was not granted {lacking}"));
    }
    assert_eq!(web.received().len(), 2);
}

#[tokio::test]
async fn bad_options_fail_the_write_and_say_how_to_fix_it() {
    let db = Db::new().await;
    for (kind, data, message) in [
        ("http", r#"{"heders": {}}"#, r#"Did you mean "headers"?"#),
        ("http", r#"{"expected_status": 200}"#, r#"Did you mean "accepted_statuses"?"#),
        ("http", r#"{"headers": "a: b"}"#, "takes a JSON object, not the string"),
        ("http", r#"{"method": "PSOT"}"#, r#"is "PSOT", which is none of GET"#),
        ("http", r#"{"accepted_statuses": [200, 99]}"#, "has 99, which is no status"),
        ("http", r#"{"accepted_statuses": [null]}"#, "has null, which is no status"),
        ("http", r#"{"accepted_statuses": []}"#, "is empty"),
        ("http", r#"{"headers": {"A": "b\r\nC: d"}}"#, "line break"),
        ("http", r#"{"headers": {"A b": "c"}}"#, "no name for a header"),
        ("http", r#"{"headers": {"Chime-Job-Name": "c"}}"#, "pgchime sets itself"),
        ("http", r#"{"body": "$secret(../x)"}"#, "malformed reference"),
        ("http", r#"{"signing_secret": ""}"#, "neither a $secret(NAME) nor a key"),
        ("shell", r#"{"env": {"A=B": "c"}}"#, "no name for a variable"),
        ("shell", r#"{"env": {"A": null}}"#, "whose value is no string"),
        ("shell", r#"{"method": "GET"}"#, "not known for kind shell"),
        ("sql", r#"{"connection": "host=db password=x"}"#, "must be a $secret(NAME)"),
        ("sql", r#"{"settings": {"app.key": "$secret(A)"}}"#, "never expands in SQL"),
    ] {
        let write = format!(
            "SELECT chime.schedule('j', NULL, 'https://example.test', '{kind}', task_data => '{data}')"
        );
        assert_has(&db.refusal(&write).await, message);
    }
    assert_has(
        &db.refusal("SELECT chime.schedule('j', NULL, 'example.test', 'http')").await,
        "is no HTTP URL",
    );
}
