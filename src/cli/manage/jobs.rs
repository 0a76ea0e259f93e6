//! `list`, `show`, `add`, `edit`, `pause`, `resume`, `remove`, `restore` and `changes`.

use std::collections::HashMap;

use chrono::TimeDelta;
use serde_json::json;

use super::columns::Columns;
use crate::cli::print::{self, Output, optional, time};
use crate::job::Time;
use crate::schedule;
use crate::store::{Job, JobChange, JobFilter, JobPatch, JobState, JobSummary, Json, MAX_PAGE_SIZE, Store};

const SCREENFUL: u32 = 100;

#[derive(clap::Args)]
pub(in crate::cli) struct List {
    /// A part of the name or the description
    search: Option<String>,
    /// scheduled, running, paused, done, failed, manual, invalid, suspended or deleted
    #[arg(long)]
    state: Option<JobState>,
    /// sql, http, shell, handler or agent
    #[arg(long)]
    kind: Option<String>,
    /// Only jobs that have failed since their last success
    #[arg(long)]
    failing: bool,
    /// List the names that follow this one
    #[arg(long, value_name = "NAME")]
    after: Option<String>,
    /// How many to list [default: 100 in a table, else all]
    #[arg(long, short = 'n', value_name = "N")]
    limit: Option<u32>,
    #[command(flatten)]
    output: Output,
}

pub(super) async fn list(args: List, store: &Store) -> anyhow::Result<()> {
    let List { search, state, kind, failing, after, limit, output } = args;
    let for_a_person = print::is_terminal() && !output.json;
    let mut wanted = limit.unwrap_or(if for_a_person { SCREENFUL } else { u32::MAX });
    let mut filter = JobFilter { search, state, kind, failing, after, limit: None };
    let mut jobs = Vec::new();
    loop {
        filter.limit = Some(wanted.min(MAX_PAGE_SIZE));
        let page = store.jobs(&filter).await?;
        wanted -= page.jobs.len() as u32;
        jobs.extend(page.jobs);
        filter.after = page.next;
        if wanted == 0 || filter.after.is_none() {
            break;
        }
        if !for_a_person && !output.json {
            print_jobs(output, &std::mem::take(&mut jobs))?;
        }
    }
    print_jobs(output, &jobs)?;
    if for_a_person && filter.after.is_some() {
        print::note("There are more. Search, raise --limit, or go on with --after NAME.");
    }
    Ok(())
}

fn print_jobs(output: Output, jobs: &[JobSummary]) -> anyhow::Result<()> {
    let headings = ["name", "kind", "schedule", "state", "next run", "last status", "problem"];
    output.list(jobs, headings, |JobSummary { name, kind, status, .. }| {
        [
            name.clone(),
            kind.clone(),
            status.schedule.clone(),
            status.state.to_string(),
            time(status.next_run_at),
            optional(&status.last_status),
            optional(&status.problem.as_deref().or(status.overdue.then_some("overdue"))),
        ]
    })
}

#[derive(clap::Args)]
pub(in crate::cli) struct Named {
    /// The job's name
    name: String,
    #[command(flatten)]
    output: Output,
}

pub(super) async fn show(args: Named, store: &Store) -> anyhow::Result<()> {
    args.output.record(&store.job(&args.name).await?)
}

#[derive(clap::Args)]
#[command(
    mut_arg("command", |command| command.required(true)),
    after_help = "Example:\n  pgchime add vacuum --cron '30 2 * * *' --timezone Europe/Berlin --command 'VACUUM events'"
)]
pub(in crate::cli) struct Add {
    /// A name that no other job has
    name: String,
    /// Add it paused
    #[arg(long)]
    paused: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    columns: Columns,
}

pub(super) async fn add(args: Add, store: &Store) -> anyhow::Result<()> {
    let patch =
        JobPatch { name: Some(Some(args.name)), enabled: Some(Some(!args.paused)), ..args.columns.into() };
    let job = store.create_job(&patch).await?;
    warn_about(&job, &patch);
    report(args.output, "added", &job)
}

#[derive(clap::Args)]
#[command(after_help = "An empty value unsets a column or restores its default, as in --timeout ''.\n\
                        One of --cron, --every and --at replaces the others.")]
pub(in crate::cli) struct Edit {
    /// The job's name
    name: String,
    /// Give it another name
    #[arg(long, value_name = "NAME")]
    rename: Option<String>,
    /// Refuse unless the job is still at this version
    #[arg(long, value_name = "VERSION")]
    if_version: Option<i64>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    columns: Columns,
}

pub(super) async fn edit(args: Edit, store: &Store) -> anyhow::Result<()> {
    let patch = JobPatch { name: args.rename.map(Some), version: args.if_version, ..args.columns.into() };
    let before = store.job(&args.name).await?;
    let job = store.update_job(before.id, &patch).await?;
    warn_about(&job, &patch);
    report(args.output, if job.version == before.version { "no change to" } else { "changed" }, &job)
}

/// What is valid, but seldom meant.
fn warn_about(job: &Job, patch: &JobPatch) {
    let is_long_past =
        |time: Option<Time>| time.is_some_and(|at| at < job.updated_at - TimeDelta::minutes(1));
    if is_long_past(job.definition.run_at) && patch.run_at.is_some() {
        print::note("warning: --at is more than a minute in the past, so the job runs now.");
    }
    if job.definition.run_at.is_none() && is_long_past(job.definition.ends_at) {
        print::note("warning: --ends-at is in the past, so the job has no slot left.");
    }
    if let Some(warning) = patch.cron_expr.iter().flatten().find_map(|expr| schedule::warning(expr)) {
        print::note(format_args!("warning: {warning}"));
    }
    if job.deleted_at.is_some() {
        print::note("warning: the job is deleted, so it does not run. `pgchime restore` brings it back.");
    }
}

/// Says the schedule in words, which the table has only once a node has seen it.
fn report(output: Output, verb: &str, job: &Job) -> anyhow::Result<()> {
    let row = &job.definition;
    let schedule = job.schedule();
    let when = match schedule {
        _ if job.deleted_at.is_some() => "deleted".into(),
        Err(error) => error.to_string(),
        Ok(schedule) if !row.enabled => format!("{}; paused", schedule.words()),
        Ok(schedule) => match schedule.next_after(job.updated_at.max(chrono::Utc::now())) {
            Some(next) => format!("{}; next run {}", schedule.words(), time(next)),
            None => schedule.words(),
        },
    };
    output.done(job, format_args!("{verb} \"{}\": {when}", row.name))
}

#[derive(clap::Args)]
#[group(skip)]
pub(in crate::cli) struct Switch {
    /// The job's name
    #[arg(required_unless_present = "all")]
    name: Option<String>,
    /// The one switch for all firing. Each job stays paused or not, as it is
    #[arg(long, conflicts_with = "name")]
    all: bool,
    #[command(flatten)]
    output: Output,
}

pub(super) async fn pause(args: Switch, store: &Store) -> anyhow::Result<()> {
    let Some(name) = &args.name else {
        store.set_all_paused(true).await?;
        return args
            .output
            .done(&json!({"all_paused": true}), "paused all firing, until `pgchime resume --all`");
    };
    let job = store.pause_job(name).await?;
    args.output.done(&job, format_args!("paused \"{}\"", job.definition.name))
}

pub(super) async fn resume(args: Switch, store: &Store) -> anyhow::Result<()> {
    let Some(name) = &args.name else {
        store.set_all_paused(false).await?;
        return args.output.done(&json!({"all_paused": false}), "resumed firing");
    };
    report(args.output, "resumed", &store.resume_job(name).await?)
}

pub(super) async fn remove(args: Named, store: &Store) -> anyhow::Result<()> {
    let job = store.delete_job(&args.name).await?;
    args.output
        .done(&job, format_args!("removed \"{}\"; `pgchime restore` brings it back", job.definition.name))
}

pub(super) async fn restore(args: Named, store: &Store) -> anyhow::Result<()> {
    report(args.output, "restored", &store.restore_job(&args.name).await?)
}

#[derive(clap::Args)]
pub(in crate::cli) struct Changes {
    /// The job's name
    name: String,
    /// How many to list, newest first
    #[arg(long, short = 'n', value_name = "N", default_value_t = 20)]
    limit: u32,
    #[command(flatten)]
    output: Output,
}

pub(super) async fn changes(args: Changes, store: &Store) -> anyhow::Result<()> {
    let changes = store.job_changes(store.job(&args.name).await?.id, None, Some(args.limit)).await?;
    args.output.list(&changes, ["when", "by", "operation", "what"], |change| {
        [time(change.changed_at), change.changed_by.clone(), change.operation.clone(), differences(change)]
    })
}

fn differences(change: &JobChange) -> String {
    let [old, new] = [&change.old, &change.new].map(|row| {
        let columns =
            row.as_ref().and_then(|row| serde_json::from_str::<HashMap<String, Json>>(row.as_str()).ok());
        columns.unwrap_or_default()
    });
    let difference = |column: &String| {
        let [old, new] = [&old, &new].map(|row| print::excerpt(&optional(&row.get(column))));
        format!("{column}: {old} -> {new}")
    };
    change.columns.iter().map(difference).collect::<Vec<_>>().join(", ")
}
