//! `pgchime dev`, as whoever runs the tests and, for root, also as an ordinary user.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use nix::unistd::{Uid, User};
use pgchime::connect::Target;
use tokio::process::Command;

use crate::support::process::binary;
use crate::support::{NodeProcess, Sql, assert_has};

/// Returns the URL in the printed `psql` line.
async fn start(folder: &Path, user: Option<&User>) -> (NodeProcess, String) {
    let mut dev = Command::new(folder.join("pgchime"));
    dev.env_clear().envs(std::env::vars().filter(|(name, _)| name == "PATH" || name == "PGCHIME_PG_BIN"));
    dev.args(["dev", "--listen=127.0.0.1:0", "--data-dir=data"]).current_dir(folder).kill_on_drop(true);
    if let Some(user) = user {
        dev.uid(user.uid.as_raw()).gid(user.gid.as_raw());
    }
    let dev = NodeProcess::spawn(&mut dev).ready().await;
    let url = dev.logged("psql '").await.split('\'').nth(1).unwrap().to_owned();
    (dev, url)
}

async fn fires_keeps_its_data_and_leaves_no_server(user: Option<&User>) {
    // A copy outside the checkout, which an ordinary user may not be able to enter.
    let folder = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&folder, std::fs::Permissions::from_mode(0o755)).unwrap();
    std::os::unix::fs::chown(&folder, user.map(|user| user.uid.as_raw()), None).unwrap();
    // By another process: a file that this one has open for writing when it forks cannot be executed.
    assert!(
        Command::new("cp").arg(binary()).arg(folder.path().join("pgchime")).status().await.unwrap().success()
    );

    let (mut dev, url) = start(folder.path(), user).await;
    assert_has(&dev.logged("?token=").await, "http://127.0.0.1:");
    let sql = Sql::connect(&url).await;
    sql.exec("INSERT INTO chime.cron_jobs (name, every, command) VALUES ('hello', '100 ms', 'SELECT 1')")
        .await;
    sql.until("SELECT count(*) > 1 FROM chime.runs WHERE job_name = 'hello' AND status = 'succeeded'").await;
    assert!(sql.run_now("nightly-vacuum").await.starts_with("succeeded"));
    sql.exec("DELETE FROM chime.cron_jobs WHERE name = 'tick'").await;
    dev.stop().await;
    assert!(Target::parse(&url).unwrap().connect().await.is_err(), "the server lives on");

    let (mut dev, url) = start(folder.path(), user).await;
    let names = Sql::connect(&url).await.rows("SELECT name FROM chime.job_status ORDER BY 1").await;
    assert_eq!(names, ["hello", "nightly-vacuum", "trim-ticks"]);
    dev.stop().await;
}

#[tokio::test]
async fn dev_fires_keeps_its_data_and_leaves_no_server() {
    fires_keeps_its_data_and_leaves_no_server(None).await;
    if Uid::effective().is_root() {
        fires_keeps_its_data_and_leaves_no_server(User::from_name("nobody").unwrap().as_ref()).await;
    }
}
