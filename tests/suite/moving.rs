//! Moving jobs in and out: crontabs, pg_cron, export, dump and removal.

use std::process::Output;

use crate::support::Db;

mod compat;
mod export;
mod pg_cron;

/// Standard output and error of a command, which must succeed or fail as said.
fn ended(output: Output, success: bool) -> (String, String) {
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.success(), success, "{stdout}{stderr}");
    (stdout, stderr)
}

#[tokio::test]
async fn a_crontab_is_planned_then_imported_once_and_its_jobs_run() {
    let db = Db::new().await;
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/user.crontab");
    let import = ["import", "crontab", file, "--timezone", "UTC", "--apply"];
    let (plan, notes) = ended(db.cli(&import[..5]).await, true);
    let first: Vec<_> = plan.lines().next().unwrap().split('\t').collect();
    assert_eq!(first[..5], ["line 5", "create", "printf", "30 2 * * 1-5", "UTC"]);
    assert!(
        first[5].ends_with("T02:30:00Z") && notes.contains("line 2: MAILTO is not carried over"),
        "{plan}{notes}"
    );
    assert_eq!(db.text("SELECT count(*) FROM chime.cron_jobs").await, "0");

    assert!(ended(db.cli(&import).await, true).1.contains("3 created, 0 imported before"));
    assert!(ended(db.cli(&import).await, true).1.contains("0 created, 3 imported before"));
    assert_eq!(
        db.rows("SELECT name, cron_expr, timezone FROM chime.cron_jobs ORDER BY id").await,
        ["printf|30 2 * * 1-5|", "echo|*/15 9-17 * * *|Europe/Berlin", "monthly|@monthly|Europe/Berlin"]
    );
    let _node = db.node(&["--allow-shell", "--manual-only"]).await;
    assert_eq!(db.run_now("printf").await, "succeeded|hello there first line\nsecond line|");
    assert_eq!(db.run_now("echo").await, "succeeded|1 2 it's|");
}

#[tokio::test]
async fn a_crontab_import_fails_when_a_line_stays_behind() {
    let db = Db::new().await;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, b"# caf\xe9\r\n@reboot warm-up\r\n@daily fine\r\n").unwrap();
    let (_, errors) =
        ended(db.cli(&["import", "crontab", file.path().to_str().unwrap(), "--apply"]).await, false);
    assert!(errors.contains("error: line 2: @reboot is no time"), "{errors}");
    assert_eq!(db.text("SELECT name, command FROM chime.cron_jobs").await, "fine|fine");
}
