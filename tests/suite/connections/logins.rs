//! Passwords, refusals, deadlines and cancelling.

use std::process::Stdio;
use std::time::Duration;

use deadpool_postgres::PoolError;
use pgchime::connect::describe;
use tokio::net::TcpListener;
use tokio::time::timeout;
use tokio_postgres::error::SqlState;

use super::*;

const DEADLINE: Duration = Duration::from_secs(30);

#[tokio::test]
async fn awkward_password_works_in_every_spelling() {
    let server = secure_server().await;
    for text in [
        server.url_as("awkward", r"a@b:c#d?e f\%", "postgres"),
        format!(r"postgres://awkward:a@b:c#d?e f\%@localhost:{}/postgres?sslmode=require", server.port()),
        pairs(server, r"user=awkward password='a@b:c#d?e f\\%'"),
    ] {
        assert_eq!(ask(&connect(&text).await.unwrap(), "current_user").await, "awkward");
    }
}

#[tokio::test]
async fn options_and_application_name_reach_the_server() {
    let url = secure_server().await.url("postgres");
    let target = parse(&format!("{url}?options=-c%20work_mem%3D7MB")).unwrap();
    let client = target.with_database("template1").with_application_name("probe").connect().await.unwrap();
    let seen = "current_setting('work_mem'), current_setting('application_name'), current_database()";
    assert_eq!(ask(&client, seen).await, "(7MB,probe,template1)");
}

#[tokio::test]
async fn role_gets_its_password_from_the_password_file_alone() {
    let port = secure_server().await.port();
    let home = tempfile::tempdir().unwrap();
    let environment = environment(&[("HOME", home.path().to_str().unwrap()), ("PGPASSWORD", PASSWORD)]);
    let text = format!("postgres://app@localhost:{port}/postgres");
    let node = Target::parse_in(&text, &environment).unwrap();
    node.connect().await.unwrap();
    expect_error(node.as_role("only_tls").connect().await, ".pgpass does not exist");

    let file = home.path().join(".pgpass");
    let lines = format!(
        "# a\r\nother:*:*:*:wrong\r\nlocalhost:{port}:*:awkward:a@b\\:c#d?e f\\\\%\r\n*:*:*:app:{PASSWORD}"
    );
    write_private(&file, &lines);
    assert_eq!(ask(&node.as_role("awkward").connect().await.unwrap(), "current_user").await, "awkward");
    expect_error(node.as_role("only_tls").connect().await, "no matching line");
    expect_error(
        Target::parse_isolated_in(&text, &environment).unwrap().connect().await,
        "asks for a password",
    );
    let named = super::environment(&[("PGPASSFILE", file.to_str().unwrap())]);
    Target::parse_in(&text, &named).unwrap().connect().await.unwrap();

    fs::set_permissions(&file, Permissions::from_mode(0o644)).unwrap();
    expect_error(node.as_role("awkward").connect().await, "mode 0600");
}

#[tokio::test]
async fn refusal_gives_the_target_the_cause_and_the_fix() {
    let server = secure_server().await;
    let wrong = expect_error(connect(&pairs(server, "password=hunter22")).await, "password");
    let cause = "password authentication failed for user \"app\"; check the user and the password";
    assert_eq!(
        wrong.to_string(),
        format!("cannot connect to app@localhost:{}/postgres: {cause}", server.port())
    );
    assert!(!wrong.is_transient());
    let absent = expect_error(connect(&pairs(server, "dbname=absent")).await, "\"absent\" does not exist");
    assert!(!absent.is_transient());
    let busy = expect_error(connect(&pairs(server, "user=crowded")).await, "too many connections");
    assert!(busy.is_busy() && busy.is_transient());
}

#[tokio::test]
async fn silent_server_meets_the_deadline() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("postgres://app:{PASSWORD}@{}/shop?connect_timeout=1", silent.local_addr().unwrap());
    let error = expect_error(timeout(DEADLINE, connect(&url)).await.unwrap(), "no answer within 1 s");
    assert!(error.is_transient() && !error.is_busy());
}

#[tokio::test]
async fn pool_reuses_connections_and_keeps_the_reason_for_a_failure() {
    let server = secure_server().await;
    let pool = parse(&pairs(server, "sslmode=require")).unwrap().pool(2);
    assert_eq!(pool.status().size, 0);
    let first = ask(&pool.get().await.unwrap(), "pg_backend_pid()").await;
    assert_eq!(ask(&pool.get().await.unwrap(), "pg_backend_pid()").await, first);
    let failure = pool.get().await.unwrap().batch_execute("SELECT 1/0").await.unwrap_err();
    assert_eq!(describe(&failure), "division by zero");

    let crowded = parse(&pairs(server, "user=crowded")).unwrap().pool(1);
    let Err(PoolError::Backend(error)) = crowded.get().await else { panic!("the limit let us in") };
    assert!(ConnectError::behind(&error).unwrap().is_busy());
    assert!(describe(&error).starts_with("cannot connect to crowded@localhost"), "{}", describe(&error));
}

/// A cancel that overtakes its query does nothing, so it is repeated.
async fn assert_cancel_ends_a_query(target: &Target) {
    let client = target.connect().await.unwrap();
    let cancel = async {
        loop {
            target.cancel(&client.cancel_token()).await.unwrap();
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::select! {
        outcome = client.batch_execute("SELECT pg_sleep(30)") => {
            assert_eq!(outcome.unwrap_err().code(), Some(&SqlState::QUERY_CANCELED));
        }
        () = cancel => {}
    }
}

#[tokio::test]
async fn cancel_ends_a_query_over_any_transport() {
    let server = secure_server().await;
    let socket = format!("host={}", server.socket_dir().display());
    for more in
        ["sslmode=verify-full sslrootcert={dir}/ca.crt", "sslmode=disable", "user=only_plain", &socket]
    {
        assert_cancel_ends_a_query(&parse(&pairs(server, more)).unwrap()).await;
    }
}

#[tokio::test]
#[ignore = "needs pgbouncer"]
async fn pgbouncer_takes_our_start_up_and_our_cancel() {
    let server = secure_server().await;
    let (folder, port) = (server.socket_dir(), server.port());
    let settings = format!(
        "[databases]\npostgres = host=127.0.0.1 port={port}\n[pgbouncer]\npool_mode = transaction\n\
         unix_socket_dir = {}\nlisten_port = 1\nauth_type = scram-sha-256\nauth_file = users\n",
        folder.display()
    );
    fs::write(folder.join("pgbouncer.ini"), settings).unwrap();
    fs::write(folder.join("users"), format!("\"app\" \"{PASSWORD}\"\n")).unwrap();
    let mut pooler = tokio::process::Command::new("pgbouncer");
    pooler.arg("pgbouncer.ini").current_dir(folder).uid(folder.metadata().unwrap().uid());
    let _pooler = pooler.stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap();

    let text = pairs(server, &format!("host={} port=1", folder.display()));
    let listening = async {
        while connect(&text).await.is_err_and(|error| error.is_transient()) {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(DEADLINE, listening).await.unwrap();
    assert!(!expect_error(connect(&format!("{text} password=wrong")).await, "check the user").is_transient());
    assert!(!expect_error(connect(&format!("{text} dbname=absent")).await, "database's name").is_transient());
    assert_cancel_ends_a_query(&parse(&text).unwrap()).await;
}
