//! `runs`, `run-now`, `cancel` and `retry`.

use std::collections::HashSet;
use std::process::ExitCode;
use std::time::Duration;

use chrono::SubsecRound;
use serde_json::json;
use tokio::time::sleep;

use super::wait::{Wait, through_outages};
use crate::RunStatus;
use crate::cli::print::{self, Output, optional, time};
use crate::schedule::format_interval;
use crate::store::{Json, Run, RunFeed, RunFilter, Store};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(200);
const HEADINGS: [&str; 8] = ["id", "job", "scheduled for", "attempt", "status", "took", "node", "result"];

#[derive(clap::Args)]
pub(in crate::cli) struct List {
    /// Only this job's runs
    job: Option<String>,
    /// Only runs with one of these: pending, running, succeeded, failed, timed_out, cancelled, lost, skipped, missed
    #[arg(long, value_delimiter = ',', value_parser = status)]
    status: Vec<RunStatus>,
    /// How many to list, newest first. 1000 at most
    #[arg(long, short = 'n', value_name = "N", default_value_t = 20)]
    limit: u32,
    /// List the runs before this one
    #[arg(long, value_name = "ID")]
    before: Option<i64>,
    /// List the runs after this one, oldest first
    #[arg(long, value_name = "ID")]
    after: Option<i64>,
    /// Go on, with a line for each new run and each change of status
    #[arg(long, short, conflicts_with_all = ["before", "after"])]
    follow: bool,
    /// Show this run, with all its output
    #[arg(long, conflicts_with_all = ["job", "status", "limit", "before", "after", "follow"])]
    id: Option<i64>,
    #[command(flatten)]
    output: Output,
}

fn status(text: &str) -> Result<RunStatus, String> {
    RunStatus::named(&text.trim().to_lowercase().replace([' ', '-'], "_"))
        .ok_or_else(|| format!("use one of: {}", RunStatus::ALL.map(RunStatus::as_str).join(", ")))
}

pub(super) async fn list(args: List, store: &Store) -> anyhow::Result<()> {
    if let Some(id) = args.id {
        return args.output.record(&store.run(id).await?);
    }
    let filter = RunFilter {
        job: args.job.as_ref().map(Into::into),
        statuses: args.status,
        before: args.before,
        after: args.after,
        limit: Some(args.limit),
        whole: args.output.json,
    };
    if args.follow {
        return follow(store, &filter, args.output).await;
    }
    args.output.list(&store.runs(&filter).await?, HEADINGS, row)
}

async fn follow(store: &Store, filter: &RunFilter<'_>, output: Output) -> anyhow::Result<()> {
    let show = |run: &Run| if output.json { print::json(run) } else { print::line(row(run)) };
    // The feed starts first, so that nothing falls between the two. What both have is shown once.
    let mut feed = RunFeed::start(store, filter).await?;
    let recent = if filter.limit == Some(0) { Vec::new() } else { store.runs(filter).await? };
    recent.iter().rev().try_for_each(show)?;
    let mut shown: HashSet<_> = recent.iter().map(|run| (run.id, run.status)).collect();
    loop {
        let changes = through_outages(async || feed.changes().await).await?;
        changes.iter().filter(|run| !shown.contains(&(run.id, run.status))).try_for_each(show)?;
        shown.retain(|(_, status)| status.is_final());
        sleep(FOLLOW_INTERVAL).await;
    }
}

fn row(run: &Run) -> [String; 8] {
    let took =
        run.started_at.zip(run.finished_at).map(|(start, end)| end.trunc_subsecs(3) - start.trunc_subsecs(3));
    let result = print::excerpt(&optional(&run.error.as_ref().or(run.output.as_ref())));
    [
        run.id.to_string(),
        run.job_name.clone(),
        time(run.scheduled_for),
        run.attempt.to_string(),
        run.status.to_string(),
        optional(&took.map(format_interval)),
        optional(&run.node),
        if run.slots > 1 { format!("{} slots: {result}", run.slots) } else { result },
    ]
}

#[derive(clap::Args)]
pub(in crate::cli) struct RunNow {
    /// The job's name
    name: String,
    /// The slot that the run is told, with an offset or in the job's time zone [default: now]
    #[arg(long, value_name = "TIME")]
    scheduled_for: Option<String>,
    /// In place of the job's own "args"
    #[arg(long, value_name = "JSON")]
    args: Option<Json>,
    #[command(flatten)]
    wait: Wait,
}

pub(super) async fn run_now(args: RunNow, store: &Store) -> anyhow::Result<ExitCode> {
    let run = store.run_now(&args.name, args.scheduled_for.as_deref(), args.args.as_ref()).await?;
    args.wait.report(store, &run).await
}

#[derive(clap::Args)]
pub(in crate::cli) struct Retry {
    /// The id of a run that did not succeed
    id: i64,
    #[command(flatten)]
    wait: Wait,
}

pub(super) async fn retry(args: Retry, store: &Store) -> anyhow::Result<ExitCode> {
    args.wait.report(store, &store.retry_run(args.id).await?).await
}

#[derive(clap::Args)]
pub(in crate::cli) struct Cancel {
    /// The run's id
    id: i64,
    #[command(flatten)]
    output: Output,
}

pub(super) async fn cancel(Cancel { id, output }: Cancel, store: &Store) -> anyhow::Result<()> {
    let cancelled = store.cancel_run(id).await?;
    let status = store.run(id).await?.status;
    let sentence = match status {
        _ if !cancelled => format!("run {id} had ended already: {status}"),
        RunStatus::Running | RunStatus::Pending => format!("asked run {id} to stop"),
        _ => format!("run {id} {status}"),
    };
    output.done(&json!({"id": id, "cancelled": cancelled, "status": status}), sentence)
}
