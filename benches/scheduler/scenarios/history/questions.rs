//! What an operator asks, by SQL, by command and over HTTP. `idle-1` has a million runs, and `idle-77` about 90.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::web::Web;
use crate::lab::{Db, Lab};
use crate::report::Limit::{AtMost, Unset};
use crate::report::{Sample, Table, number};

const REPEATS: usize = 5;

const QUERIES: &[&str] = &[
    "SELECT * FROM chime.job_status WHERE name = 'idle-77'",
    "SELECT * FROM chime.job_status ORDER BY name LIMIT 50",
    "SELECT name FROM chime.job_status WHERE last_status = 'failed'",
    "SELECT name FROM chime.job_status WHERE overdue",
    "SELECT state, count(*) FROM chime.job_status GROUP BY state",
    "SELECT * FROM chime.runs ORDER BY id DESC LIMIT 50",
    "SELECT * FROM chime.runs WHERE job_name = 'idle-77' ORDER BY id DESC LIMIT 50",
    "SELECT * FROM chime.runs WHERE job_name = 'idle-1' ORDER BY id DESC LIMIT 50",
    "SELECT * FROM chime.runs WHERE status = 'failed' ORDER BY id DESC LIMIT 50",
    "SELECT status, count(*) FROM chime.runs WHERE started_at > now() - interval '1 hour' GROUP BY status",
    "SELECT * FROM chime.gaps WHERE job_name = 'idle-77'",
    "SELECT * FROM chime.gaps WHERE job_name = 'idle-1' LIMIT 50",
    "SELECT * FROM chime.job_changes WHERE job_name = 'idle-77'",
    "SELECT * FROM chime.nodes",
];

const COMMANDS: &[&str] = &[
    "list --limit 100",
    "list idle-77",
    "list --failing",
    "list --state paused",
    "show idle-77",
    "show idle-1",
    "runs",
    "runs idle-1",
    "runs idle-77 --status failed",
    "runs --status lost",
    "changes idle-77",
    "nodes",
    "why idle-77",
    "why idle-1",
    "gaps idle-77",
    "gaps idle-1",
    "doctor",
];

const PATHS: &[&str] = &[
    "/",
    "/metrics",
    "/api/status",
    "/api/jobs",
    "/api/jobs?search=idle-77",
    "/api/jobs?failing=true",
    "/api/jobs?state=paused",
    "/api/jobs/idle-1",
    "/api/jobs/idle-77/changes",
    "/api/jobs/idle-1/why",
    "/api/jobs/idle-1/gaps",
    "/api/outcomes?job_ids=1,2,3,4,5,6,7,8,9,10",
    "/api/runs",
    "/api/runs?job=idle-1",
    "/api/runs?status=failed",
];

struct Answers {
    table: Table,
    slowest: f64,
    failures: Vec<String>,
}

impl Answers {
    /// A question that fails does not stop the others, since their database takes minutes to build.
    async fn time(&mut self, question: String, mut ask: impl AsyncFnMut() -> Result<()>) {
        let mut millis = Vec::new();
        for _ in 0..REPEATS {
            let began = Instant::now();
            if let Err(error) = ask().await {
                self.table.row(format!("`{question}`"), ["**failed**".into()]);
                self.failures.push(format!("{question}: {error:#}"));
                return;
            }
            millis.push(began.elapsed().as_secs_f64() * 1e3);
        }
        let (first, median) = (millis[0], Sample::from_iter(millis).median());
        self.table.row(format!("`{question}`"), [first, median].map(number));
        self.slowest = self.slowest.max(median);
    }
}

/// Returns the questions that failed, each with its error.
pub(super) async fn ask(lab: &mut Lab, db: &Db, web: &Web, size: &str) -> Vec<String> {
    let table = Table::new(format!("Answers in ms, with {size}"), &["Question", "First", "Median"]);
    let mut answers = Answers { table, slowest: 0.0, failures: Vec::new() };
    for query in QUERIES {
        answers.time(query.to_string(), async || db.run(query).await).await;
    }
    for command in COMMANDS {
        answers.time(format!("pgchime {command}"), async || run(lab, db, command).await).await;
    }
    for path in PATHS {
        answers.time(format!("GET {path}"), async || Ok(web.get(path).await?.bytes().await.map(drop)?)).await;
    }
    // Into a pipe it prints every job, so it gets a verdict of its own.
    let slowest = std::mem::take(&mut answers.slowest);
    answers.time("pgchime list".into(), async || run(lab, db, "list").await).await;
    answers.table.print();
    lab.targets.judge(&format!("Slowest answer with {size}, ms"), slowest, AtMost(100.0), Unset);
    lab.targets.judge("Listing all of those jobs into a pipe, ms", answers.slowest, AtMost(100.0), Unset);
    answers.failures
}

async fn run(lab: &Lab, db: &Db, command: &str) -> Result<()> {
    let output = lab.pgchime(&db.url).args(command.split(' ')).output().await?;
    // It exits non-zero when it has findings, which is an answer too.
    let has_findings = command == "doctor" && !output.stdout.is_empty();
    ensure!(output.status.success() || has_findings, "{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
