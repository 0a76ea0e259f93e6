//! The launcher's promises.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::signal::kill;
use nix::unistd::{Pid, getpgid, getpgrp};
use pgchime::connect::{PrivateServer, Target};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::{sleep, timeout};

/// A folder that the server's user can pass through when the tests run as root.
fn open_folder() -> TempDir {
    let folder = tempfile::tempdir_in("/tmp").unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    folder
}

/// Runs SQL as a user would, with the URL pasted into psql.
fn psql(server: &PrivateServer, sql: &str) -> String {
    let mut psql = Command::new(server.bin_dir().join("psql"));
    let output = psql.arg(server.url("postgres")).args(["-XAtqc", sql]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

fn pid_of(server: &PrivateServer) -> Pid {
    Pid::from_raw(server.pid().unwrap().cast_signed())
}

async fn refusal(folder: &Path) -> String {
    PrivateServer::builder().data_dir(folder).start().await.unwrap_err().to_string()
}

#[test]
fn temporary_server_is_private_outlives_its_runtime_and_leaves_nothing() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let starter = std::thread::spawn(move || runtime().block_on(PrivateServer::builder().start()));
    let server = starter.join().unwrap().unwrap();

    let settings = "SHOW server_encoding; SHOW fsync; SHOW listen_addresses; SELECT upper('é')";
    assert_eq!(psql(&server, settings), "UTF8\non\n\nÉ");
    for folder in [server.socket_dir(), server.data_dir()] {
        assert_eq!(folder.metadata().unwrap().mode() & 0o077, 0, "{folder:?}");
    }
    assert_ne!(getpgid(Some(pid_of(&server))).unwrap(), getpgrp(), "Ctrl-C would reach the server");

    psql(&server, "CREATE ROLE guest LOGIN PASSWORD 'own/pass word'");
    let log_in = |role, password| {
        let target = Target::parse(&server.url_as(role, password, "postgres")).unwrap();
        runtime().block_on(target.connect()).map(drop)
    };
    log_in("guest", "own/pass word").unwrap();
    assert!(log_in("postgres", "guess").unwrap_err().to_string().contains("password authentication failed"));

    let (pid, folder) = (pid_of(&server), server.data_dir().parent().unwrap().to_owned());
    drop(server);
    assert!(kill(pid, None).is_err() && !folder.exists());
}

#[tokio::test]
async fn kept_server_comes_back_with_its_data_and_url() {
    let parent = open_folder();
    let folder = parent.path().join("with space, comma").join("too long for a socket ".repeat(5).trim());
    let start = || PrivateServer::builder().data_dir(&folder).tcp(true).setting("fsync", "off").start();
    let server = start().await.unwrap();
    psql(&server, "CREATE TABLE kept AS SELECT 42");
    assert!(refusal(&folder).await.contains("in use by another pgchime"));

    server.crash().await.unwrap();
    assert_eq!(server.pid(), None);
    let error = Target::parse(&server.url("postgres")).unwrap().connect().await.unwrap_err();
    assert!(error.is_transient(), "{error}");
    server.restart().await.unwrap();
    assert_eq!(psql(&server, "TABLE kept"), "42");

    // After a power cut the pid file remains, and its number may be a live process's.
    let (url, data, socket) =
        (server.url("postgres"), server.data_dir().to_owned(), server.socket_dir().to_owned());
    let pid_file = fs::read_to_string(data.join("postmaster.pid")).unwrap();
    drop(server);
    assert!(!socket.exists());
    let mut bystander = tokio::process::Command::new("sleep");
    let mut bystander =
        bystander.arg("60").uid(data.metadata().unwrap().uid()).kill_on_drop(true).spawn().unwrap();
    let stale = format!("{}\n{}", bystander.id().unwrap(), pid_file.split_once('\n').unwrap().1);
    fs::write(data.join("postmaster.pid"), stale).unwrap();

    let server = start().await.unwrap();
    assert_eq!((server.url("postgres"), psql(&server, "TABLE kept")), (url, "42".into()));
    assert!(bystander.try_wait().unwrap().is_none());
    drop(server);

    let error =
        PrivateServer::builder().data_dir(&folder).setting("work_mem", "lots").start().await.unwrap_err();
    assert!(error.to_string().contains("invalid value for parameter \"work_mem\""), "{error}");

    fs::write(data.join("PG_VERSION"), "12\n").unwrap();
    let error = refusal(&folder).await;
    assert!(error.contains("is from PostgreSQL 12") && error.contains("start afresh"), "{error}");
}

#[tokio::test]
async fn folder_with_other_files_is_left_alone() {
    let folder = open_folder();
    fs::write(folder.path().join("thesis.txt"), "mine").unwrap();
    assert!(refusal(folder.path()).await.contains("holds other files"));
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

/// The test runs itself again as the process to be killed, which this variable tells apart.
#[tokio::test]
async fn killed_process_leaves_no_server_and_no_folder() {
    const VICTIM: &str = "PGCHIME_TEST_VICTIM";
    const DEADLINE: Duration = Duration::from_secs(60);
    if std::env::var_os(VICTIM).is_some() {
        let server = PrivateServer::builder().start().await.unwrap();
        eprintln!("{} {}", server.url("postgres"), server.data_dir().parent().unwrap().display());
        sleep(DEADLINE).await;
        panic!("nobody killed this process");
    }
    let mut victim = tokio::process::Command::new(std::env::current_exe().unwrap());
    victim.args(["killed_process_leaves_no_server_and_no_folder", "--nocapture"]).env(VICTIM, "1");
    let mut victim = victim.stdout(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let line = BufReader::new(victim.stderr.take().unwrap()).lines().next_line().await.unwrap().unwrap();
    let (url, folder) = line.split_once(' ').unwrap();
    let (_client, connection) = Target::parse(url).unwrap().open().await.unwrap();

    victim.kill().await.unwrap();
    timeout(DEADLINE, connection).await.expect("the server lives on").unwrap_err();
    let removal = async {
        while Path::new(folder).exists() {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(DEADLINE, removal).await.expect("the folder is still there");
}
