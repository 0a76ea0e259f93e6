//! Jobs of kind `shell`.

use std::path::Path;

use crate::support::{Db, assert_has, eventually};

const ALLOW: &[&str] = &["--allow-shell"];

/// Starts a child that outlives its shell, and writes both their ids to the file `pids`.
const FAMILY: &str = "sleep 100 & echo $$ $! > new; mv new pids; wait";

async fn family(folder: &Path) -> Vec<String> {
    let path = folder.join("pids");
    let text = eventually("the command to begin", async || std::fs::read_to_string(&path).ok()).await;
    std::fs::remove_file(path).unwrap();
    text.split_whitespace().map(str::to_owned).collect()
}

/// A zombie counts as ended, since in a container nobody may ever reap it.
async fn ended(pids: &[String]) {
    for pid in pids {
        let is_gone = || {
            std::fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z "))
        };
        eventually("the process to end", async || is_gone().then_some(())).await;
    }
}

#[tokio::test]
async fn a_shell_job_waits_for_a_node_that_allows_it() {
    let db = Db::new().await;
    let _plain = db.node(&[]).await;
    db.exec("SELECT chime.schedule('j', NULL, 'echo hello', 'shell', run_at => now())").await;
    db.until_text("SELECT problem FROM chime.job_status", "no live node was started with --allow-shell")
        .await;
    let _allowing = db.node(&["--allow-shell", "--node-name", "allowing"]).await;
    db.until_text("SELECT node, status, output FROM chime.runs", "allowing|succeeded|hello").await;
}

#[tokio::test]
async fn a_command_gets_its_options_and_its_exit_status_decides() {
    let db = Db::new().await;
    let _node = db.node(ALLOW).await;
    let data = r#"{"env": {"A": "x y", "N": 1}, "cwd": "/", "stdin": "in\n", "args": [1]}"#;
    let command = "echo $A $N $PWD\r\ncat >&2\r\necho $CHIME_JOB_NAME $CHIME_ARGS $CHIME_ATTEMPT $CHIME_SHARD/$CHIME_SHARDS";
    assert_eq!(db.try_job("shell", command, data).await, "succeeded|x y 1 /\nin\nj [1] 1 0/1|");
    assert_eq!(
        db.try_job("shell", "cat; echo no disk; exit 3", "{}").await,
        "failed|no disk|exit status 3: no disk"
    );
    assert_eq!(db.try_job("shell", "kill -s KILL $$", "{}").await, "failed||ended by SIGKILL");
    assert_has(
        &db.try_job("shell", "true", r#"{"cwd": "/no/such"}"#).await,
        "cwd \"/no/such\" is no directory",
    );

    let unread = format!(r#"{{"stdin": "{}"}}"#, "x".repeat(500_000));
    let flood = db.try_job("shell", "echo first; head -c 3000000 /dev/urandom; echo last", &unread).await;
    assert!(flood.starts_with("succeeded|first") && flood.ends_with("last|") && flood.len() < 66_000);
}

#[tokio::test]
async fn a_command_sees_only_the_secrets_that_it_asks_for_and_never_as_code() {
    const VALUE: &str = "zq'; touch spliced #$(touch spliced)";
    let (db, folder) = (Db::new().await, tempfile::tempdir().unwrap());
    let variables = [
        ("PGCHIME_SECRET_ASKED", VALUE),
        ("PGCHIME_SECRET_OTHER", "other"),
        ("PGPASSWORD", "password"),
        ("SOME_API_KEY", "key"),
        ("PASSED", "on"),
    ];
    let node = db.node_with(&["--allow-shell", "--shell-env", "PASSED"], &variables).await;
    let environment = db.try_job("shell", "env", "{}").await;
    assert_has(&environment, "PASSED=on");
    for absent in ["DATABASE_URL", "PGCHIME_", "PGPASSWORD", "SOME_API_KEY"] {
        assert!(!environment.contains(absent), "{environment}");
    }

    let data = format!(
        r#"{{"cwd": {:?}, "env": {{"E": "$secret(ASKED)"}}, "stdin": "$secret(ASKED)"}}"#,
        folder.path()
    );
    let command = r#"printf '%s\n' $secret(ASKED) '$secret(ASKED)' "$E" "$(cat)" | tee seen; exit 1"#;
    let result = db.try_job("shell", command, &data).await;
    assert_eq!(result, "failed|[redacted]\n[redacted]\n[redacted]\n[redacted]|exit status 1: [redacted]");
    assert_eq!(std::fs::read_to_string(folder.path().join("seen")).unwrap(), format!("{VALUE}\n").repeat(4));
    assert!(!folder.path().join("spliced").exists() && !node.log().contains("zq"));
}

#[tokio::test]
async fn a_cancel_a_timeout_or_the_nodes_death_ends_the_whole_group() {
    let (db, folder) = (Db::new().await, tempfile::tempdir().unwrap());
    let mut node = db.node(ALLOW).await;
    let data = format!(r#"{{"cwd": {:?}}}"#, folder.path());

    db.define("j", "shell", &format!("trap 'echo tidied' TERM; {FAMILY}"), &data).await;
    let id: i64 = db.get("SELECT chime.run_now('j')").await;
    let pids = family(folder.path()).await;
    db.exec(&format!("SELECT chime.cancel({id})")).await;
    db.until_text("SELECT status, output FROM chime.runs", "cancelled|tidied").await;
    ended(&pids).await;

    db.exec("UPDATE chime.cron_jobs SET timeout = '1 s'").await;
    assert_has(&db.try_job("shell", &format!("trap '' TERM; {FAMILY}"), &data).await, "timed_out");
    ended(&family(folder.path()).await).await;

    db.exec("UPDATE chime.cron_jobs SET timeout = NULL; SELECT chime.run_now('j')").await;
    let pids = family(folder.path()).await;
    node.kill().await;
    ended(&pids).await;
}

#[tokio::test]
async fn a_background_process_cannot_hold_a_run_open() {
    let db = Db::new().await;
    let _node = db.node(ALLOW).await;
    let result = db.try_job("shell", "sleep 100 & echo $!", "{}").await;
    assert_has(&result, "ended the background processes");
    ended(&[result.strip_prefix("succeeded|").unwrap().lines().next().unwrap().to_owned()]).await;
}
