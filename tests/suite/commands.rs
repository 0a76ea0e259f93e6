//! The commands that read and change jobs, runs and nodes.

use serde_json::Value;

use crate::support::Db;

mod jobs;
mod runs;

/// Arguments are separated by `|`.
async fn outcome(db: &Db, line: &str) -> (Option<i32>, String, String) {
    let output = db.cli(&line.split('|').collect::<Vec<_>>()).await;
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code(), out, err)
}

/// The standard output of a command that must succeed.
async fn ok(db: &Db, line: &str) -> String {
    let (code, out, err) = outcome(db, line).await;
    assert_eq!(code, Some(0), "{line}: {err}");
    out
}

async fn json(db: &Db, line: &str) -> Value {
    serde_json::from_str(&ok(db, &format!("{line}|--json")).await).unwrap()
}

/// The first column of each line, joined by spaces.
async fn firsts(db: &Db, line: &str) -> String {
    ok(db, line).await.lines().map(|line| line.split('\t').next().unwrap()).collect::<Vec<_>>().join(" ")
}

async fn assert_refused(db: &Db, line: &str, expected: &str) {
    let (code, out, err) = outcome(db, line).await;
    assert!(code != Some(0) && out.is_empty() && err.contains(expected), "{line}: {code:?} {out} {err}");
}
