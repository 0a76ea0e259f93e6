//! Who gets in.

use super::{READ_TOKEN, Site, TOKEN, client, header, link_of, status_of};
use crate::support::Db;

#[tokio::test]
async fn everything_but_health_and_metrics_needs_a_token_and_the_read_only_one_cannot_act() {
    let site = Site::start(&[]).await;
    site.db.exec("INSERT INTO chime.cron_jobs (name, command) VALUES ('j', 'SELECT')").await;
    let operations = site.operations().await;
    let others = ["GET /", "GET /assets/main.js", "GET /api/openapi.json", "POST /mcp", "GET /nothing"];
    for line in operations.iter().map(String::as_str).chain(others) {
        assert_eq!(status_of(site.anonymous(line)).await, 401, "{line}");
        assert_eq!(status_of(site.anonymous(line).bearer_auth(&TOKEN[1..])).await, 401, "{line}");
    }
    for line in &operations {
        let status = status_of(site.anonymous(line).bearer_auth(READ_TOKEN)).await;
        assert_eq!(status == 403, !line.starts_with("GET"), "{line}: {status}");
    }
    assert_eq!(
        site.db.text("SELECT version, (SELECT count(*) FROM chime.runs) FROM chime.cron_jobs").await,
        "1|0"
    );
    assert_eq!(status_of(site.anonymous(&format!("GET /api/jobs?token={TOKEN}"))).await, 401);
    for line in ["GET /healthz", "GET /readyz", "GET /metrics"] {
        assert_eq!(status_of(site.anonymous(line).header("host", "some-service")).await, 200, "{line}");
    }
    assert!(!site.node.log().contains(TOKEN));
}

#[tokio::test]
async fn a_generated_token_is_printed_in_a_link_that_signs_in() {
    let db = Db::new().await;
    let node = db.node(&["--listen", "127.0.0.1:0", "--token", " "]).await;
    let link = link_of(&node).await;
    let (url, token) = link.split_once("?token=").unwrap();
    assert_eq!(status_of(client().get(format!("{url}?token="))).await, 401);

    let response = client().get(&link).send().await.unwrap();
    assert_eq!((response.status().as_u16(), header(&response, "location")), (303, "./"));
    let (cookie, attributes) = header(&response, "set-cookie").split_once(';').unwrap();
    assert!(attributes.contains("HttpOnly; SameSite=Lax") && !cookie.contains(token), "{cookie}{attributes}");
    let page = client().get(url).header("cookie", format!("other=1; {cookie}")).send().await.unwrap();
    assert_eq!(page.status(), 200);
    let policy = header(&page, "content-security-policy");
    assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe"), "{policy}");
}

#[tokio::test]
async fn signing_in_with_the_read_only_token_stays_read_only() {
    let site = Site::start(&[]).await;
    let sign_in = site.anonymous("POST /").header("content-type", "application/x-www-form-urlencoded");
    let response = sign_in.body(format!("token=+{READ_TOKEN}%0A")).send().await.unwrap();
    let (cookie, _) = header(&response, "set-cookie").split_once(';').unwrap();
    assert_eq!(status_of(site.anonymous("GET /api/jobs").header("cookie", cookie)).await, 200);
    assert_eq!(status_of(site.anonymous("POST /api/pause-all").header("cookie", cookie)).await, 403);
}

#[tokio::test]
async fn other_sites_and_foreign_hosts_are_refused_even_with_a_token() {
    let site = Site::start(&["--allowed-host", "Cron.Example"]).await;
    let cases = [
        ("host", "evil.example", 403),
        ("host", "localhost.evil.example", 403),
        ("host", "evil.example@localhost", 403),
        ("host", "LOCALHOST:80", 200),
        ("host", "[::1]:80", 200),
        ("host", "cron.example", 200),
        ("origin", "https://evil.example", 403),
        ("origin", "http://127.0.0.1:1", 403),
        ("origin", "null", 403),
        ("origin", &site.url, 200),
        ("sec-fetch-site", "cross-site", 403),
        ("sec-fetch-site", "same-site", 403),
        ("sec-fetch-site", "same-origin", 200),
    ];
    for (name, value, status) in cases {
        for line in ["GET /api/jobs", "POST /api/resume-all"] {
            assert_eq!(
                status_of(site.request(line).header(name, value)).await,
                status,
                "{line} with {name}: {value}"
            );
        }
    }
    for (destination, status) in [("document", 200), ("iframe", 403)] {
        let link = site
            .request("GET /")
            .header("sec-fetch-site", "cross-site")
            .header("sec-fetch-dest", destination);
        assert_eq!(status_of(link).await, status, "{destination}");
    }
}

#[tokio::test]
async fn a_public_url_works_whether_or_not_the_proxy_strips_its_prefix() {
    let site = Site::start(&["--public-url", "https://ops.example/cron/"]).await;
    for line in
        ["GET /cron/", "GET /cron/assets/main.js", "GET /cron/api/jobs", "GET /api/jobs", "GET /cron/readyz"]
    {
        let proxied =
            site.request(line).header("host", "ops.example").header("origin", "https://ops.example");
        assert_eq!(status_of(proxied).await, 200, "{line}");
    }
    assert_eq!(header(&site.request("GET /cron").send().await.unwrap(), "location"), "./cron/");
    assert_eq!(status_of(site.anonymous("GET /cron/api/jobs")).await, 401);
    let page = site.request("GET /cron/").header("host", "ops.example").send().await.unwrap();
    assert!(header(&page, "set-cookie").ends_with("; Secure"));
}

#[tokio::test]
async fn an_application_mounts_the_router_with_routes_of_its_own_behind_the_token() {
    use axum::{Extension, Router, routing::get};
    use pgchime::web::{Access, Web};

    let db = Db::new().await;
    let own =
        Router::new().route("/own", get(async |Extension(access): Extension<Access>| format!("{access:?}")));
    let web = Web::builder(&db.url).read_token(READ_TOKEN).mount(own).build().unwrap();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/cron", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, Router::new().nest_service("/cron", web.router())).into_future());

    let get = |path: &str, token: &str| client().get(format!("{url}{path}")).bearer_auth(token);
    for (token, access) in [(web.token(), "Full"), (READ_TOKEN, "ReadOnly")] {
        assert_eq!(get("/own", token).send().await.unwrap().text().await.unwrap(), access);
    }
    assert_eq!(status_of(get("/own", "wrong")).await, 401);
    for path in ["/", "/api/jobs", "/readyz"] {
        assert_eq!(status_of(get(path, web.token())).await, 200, "{path}");
    }
}

#[tokio::test]
async fn a_wrong_setting_is_refused_before_any_job_runs() {
    let db = Db::new().await;
    db.exec("INSERT INTO chime.cron_jobs (run_at, command) VALUES (now(), 'SELECT')").await;
    let cases: [(&[&str], &str); 4] = [
        (&["127.0.0.1"], "cannot listen on \"127.0.0.1\""),
        (&["0", "--token", TOKEN, "--read-token", TOKEN], "same as the full one"),
        (&["0", "--public-url", "ops.example/cron"], "is not valid"),
        (&["0", "--allowed-host", "https://ops.example"], "is not a host name"),
    ];
    for (args, message) in cases {
        let output = db.cli(&[&["run", "--listen"], args].concat()).await;
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && log.contains(message), "{log}");
    }
    assert_eq!(db.text("SELECT count(*) FROM chime.runs").await, "0");
}
