//! The vectors through `pgchime next`, and through the table that `pgchime migrate` installs.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use super::{fresh_server, refusal};

const NEXT_TIMES: &str = include_str!("../../data/next_times.tsv");
const INVALID: &str = include_str!("../../data/invalid.tsv");

fn rows(file: &str) -> impl Iterator<Item = Vec<&str>> {
    file.lines().skip(1).map(|line| line.split('\t').collect())
}

fn pgchime(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pgchime"));
    command.args(args).env_clear().env("TZ", "Pacific/Chatham");
    command
}

/// Standard output on success, and standard error on failure.
fn next(args: &[&str]) -> Result<String, String> {
    let output = pgchime(&["next"]).args(args).output().unwrap();
    let (stdout, stderr) =
        (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap());
    if output.status.success() {
        return Ok(stdout);
    }
    assert!(stdout.is_empty() && !stderr.contains("panicked"), "{args:?}: {stdout}{stderr}");
    Err(stderr)
}

#[test]
fn next_prints_the_slots_of_every_vector() {
    for row in rows(NEXT_TIMES) {
        let printed = next(&[row[0], "--timezone", row[1], "--after", row[2], "--count", "5"]);
        assert_eq!(printed, Ok(row[3].replace(',', "\n") + "\n"), "{row:?}");
    }
}

#[test]
fn next_refuses_every_invalid_vector() {
    for row in rows(INVALID) {
        assert!(next(&[row[0]]).is_err(), "{row:?}");
    }
}

#[test]
fn next_reads_a_local_time_only_in_a_named_zone() {
    let after = ["@every 90s", "--count", "1", "--after", "2026-07-01 09:00"];
    assert!(next(&after).unwrap_err().contains("which time zone"));
    let in_berlin = next(&[&after[..], &["--timezone", "europe/berlin"]].concat());
    assert_eq!(in_berlin.unwrap(), "2026-07-01T07:01:30Z\n");
}

#[test]
fn next_ends_quietly_when_its_reader_leaves() {
    let mut command = pgchime(&["next", "* * * * * *", "--count", "1000000000"]);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[tokio::test]
async fn table_accepts_and_refuses_the_vectors() {
    let (server, client) = fresh_server().await;
    let migrated = pgchime(&["migrate", "--database-url", &server.url("postgres")]).output().unwrap();
    assert!(migrated.status.success(), "{migrated:?}");
    let write = "INSERT INTO chime.cron_jobs (name, cron_expr, timezone, command) VALUES ('j', $1, $2, 'SELECT 1')
                 ON CONFLICT (name) DO UPDATE SET cron_expr = excluded.cron_expr, timezone = excluded.timezone";
    for (expr, zone) in rows(NEXT_TIMES).map(|row| (row[0], row[1])).collect::<BTreeSet<_>>() {
        let zone = (!expr.contains("TZ=")).then_some(zone);
        assert_eq!(refusal(&client, write, expr, zone).await, None, "{expr}");
    }
    for row in rows(INVALID) {
        let is_stored = row[1] == "empty" || row[1].starts_with("never fires");
        assert_eq!(refusal(&client, write, row[0], None).await.is_none(), is_stored, "{row:?}");
    }
}
