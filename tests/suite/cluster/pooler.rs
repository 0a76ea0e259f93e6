//! Nodes behind PgBouncer in transaction mode.

use std::os::unix::fs::PermissionsExt;

use nix::unistd::{Uid, User};
use pgchime::connect::Target;
use tempfile::TempDir;
use tokio::process::Command;

use super::*;
use crate::support::{Db, eventually};

/// Returns the URL through the pooler, and what keeps that running.
async fn pgbouncer(db: &Db) -> (String, NodeProcess, TempDir) {
    let mut url = url::Url::parse(&db.url).unwrap();
    let server_port = url.port().unwrap();
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    url.set_port(Some(port)).unwrap();

    let folder = tempfile::tempdir_in("/tmp").unwrap();
    let file = folder.path().join("pgbouncer.ini");
    let (user, password) = (url.username(), url.password().unwrap());
    let settings = format!(
        "[databases]\n{} = host=127.0.0.1 port={server_port} user={user} password={password}\n\
         [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n\
         pool_mode = transaction\ndefault_pool_size = 6\nserver_round_robin = 1\n",
        db.name
    );
    std::fs::write(&file, settings).unwrap();
    for path in [folder.path(), &file] {
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    }
    let mut command = Command::new("pgbouncer");
    command.env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap())).arg(file).kill_on_drop(true);
    if Uid::effective().is_root() {
        command.uid(User::from_name("nobody").unwrap().unwrap().uid.as_raw());
    }
    let process = NodeProcess::spawn(&mut command);
    let target = Target::parse(url.as_str()).unwrap();
    eventually("PgBouncer to listen", async || target.connect().await.ok()).await;
    (url.into(), process, folder)
}

#[tokio::test]
#[ignore = "needs pgbouncer"]
async fn scheduling_stays_correct_behind_a_transaction_pooler() {
    let db = Db::empty_on(crate::support::server().await).await;
    let (url, _pooler, _folder) = pgbouncer(&db).await;
    let mut a = node_at(&url, &["--node-name=a", "--lease=3s"]).await;
    a.logged("transaction pooler").await;
    run_once(&db, "retried", hanging_increment(&db).await, "").await;
    until_waiting(&db, "PgSleep", 1).await;
    let _b = node_at(&url, &["--node-name=b", "--sql-connections=2"]).await;
    add_tickers(&db, 10).await;
    assert_ticking(&db).await;

    a.kill().await;
    until_runs(&db, "retried", "lost@a succeeded@b").await;
    assert_eq!(db.text("SELECT n FROM counter").await, "1");
    assert_ticking(&db).await;

    // No server connection is left with a job's state, whether the job succeeds, fails or times out.
    let litter = "SET work_mem = '77MB'; CREATE TEMP TABLE litter (); SELECT pg_advisory_lock(7)";
    for (job, ending, columns, status) in [
        ("succeeds", "SELECT", "", "succeeded@b"),
        ("fails", "SELECT 1 / 0", "", "failed@b"),
        ("hangs", "SELECT pg_sleep(600)", ", timeout => '500 ms'", "timed_out@b"),
    ] {
        run_once(&db, job, &format!("{litter}; {ending}"), columns).await;
        until_runs(&db, job, status).await;
    }
    let this_database = "(SELECT oid FROM pg_database WHERE datname = current_database())";
    let locks =
        format!("SELECT count(*) FROM pg_locks WHERE (objid, objsubid, database) = (7, 1, {this_database})");
    db.until_text(&locks, "0").await;
    let pooled = Sql::connect(&url).await;
    for _ in 0..20 {
        assert_eq!(
            pooled.text("SELECT current_setting('work_mem'), to_regclass('pg_temp.litter')").await,
            "4MB|"
        );
    }

    db.exec("SELECT chime.schedule('manual', command => 'VACUUM counter')").await;
    assert_eq!(db.run_now("manual").await, "succeeded||");
    assert_ticking(&db).await;
}
