//! `pgchime import`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use nix::unistd::{Uid, User};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::database::Database;
use super::print::{self, Output};
use crate::connect::Target;
use crate::import::pg_cron::{self, CronJob, SWITCH_TIME, has_slot_near};
use crate::import::{self, Action, Entry, NewJob, Step, crontab};
use crate::schedule::Zone;
use crate::store::Store;
use crate::store::import::PgCron;

const MAX_CRONTAB_BYTES: usize = 1 << 20;
const LOOK_INTERVAL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(subcommand)]
    source: Source,
}

#[derive(clap::Subcommand)]
enum Source {
    /// Move the jobs of pg_cron's cron.job here, and switch them off there
    PgCron(PgCronArgs),
    /// Make a shell job of each line of a user's or a system crontab
    Crontab(CrontabArgs),
}

#[derive(clap::Args)]
struct Common {
    /// Carry out the plan. Without this, nothing changes
    #[arg(long)]
    apply: bool,

    /// The zone of the schedules [default: pg_cron's cron.timezone; for a crontab, this machine's]
    #[arg(long, value_name = "ZONE", value_parser = Zone::parse)]
    timezone: Option<Zone>,

    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
struct PgCronArgs {
    /// The login and database for pg_cron [default: pgchime's login, wherever pg_cron is on that server]
    #[arg(long, env = "PGCHIME_IMPORT_FROM", hide_env_values = true, value_name = "URL")]
    from: Option<String>,

    /// Go ahead although this login sees only its own pg_cron jobs
    #[arg(long)]
    own_jobs: bool,

    /// How long to wait for jobs that pg_cron is running or about to run
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = humantime::parse_duration)]
    wait: Duration,

    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
struct CrontabArgs {
    /// The file, or - for standard input
    file: PathBuf,

    /// A user stands before each command [default: for /etc/crontab, cron.d, and files that name root there]
    #[arg(long)]
    system: bool,

    /// No user stands before the commands
    #[arg(long, conflicts_with = "system")]
    no_system: bool,

    /// Only nodes with this --label run the jobs [default: in a system crontab, each line's user]
    #[arg(long, value_name = "LABEL")]
    run_on: Option<String>,

    #[command(flatten)]
    common: Common,
}

pub(super) async fn run(args: Args, database: &Database) -> anyhow::Result<ExitCode> {
    match args.source {
        Source::PgCron(args) => from_pg_cron(args, database).await,
        Source::Crontab(args) => from_crontab(args, database).await,
    }
}

async fn from_pg_cron(args: PgCronArgs, database: &Database) -> anyhow::Result<ExitCode> {
    let store = database.store().await?;
    let from = args.from.as_deref().map_or_else(|| Ok(store.target().clone()), Target::parse)?;
    let source = PgCron::find(&from).await?;
    if source.sees_only_own_jobs {
        let limit =
            format!("role \"{}\" can see only its own pg_cron jobs, and there may be others", from.user());
        ensure!(
            args.own_jobs || !args.common.apply,
            "{limit}. Give a superuser's login with --from URL, or import just these with --own-jobs."
        );
        print::note(format_args!("note: {limit}"));
    }
    let jobs = source.jobs().await?;
    let zone = match args.common.timezone {
        Some(zone) => zone,
        None => {
            let advice = "cannot tell pg_cron's zone, so give it with --timezone";
            Zone::parse(source.setting("cron.timezone").await.context(advice)?.as_deref().unwrap_or("UTC"))
                .context(advice)?
        }
    };
    let both_days_must_match =
        matches!(source.setting("cron.match_dom_and_dow").await, Ok(Some(on)) if on == "on");
    let (settings, destination) =
        (pg_cron::Settings { zone, both_days_must_match }, store.destination(&jobs).await?);
    let mut steps =
        plan(&store, jobs.iter().map(|job| pg_cron::translate(job, &settings, &destination)).collect())
            .await?;
    if args.common.apply {
        move_jobs(&store, &source, jobs.iter().zip(&mut steps).collect(), args.wait).await?;
    }
    report(&steps, &args.common)
}

/// Moves each job at a moment of its own, because switching a job off makes pg_cron cancel its run.
async fn move_jobs(
    store: &Store,
    source: &PgCron,
    mut left: Vec<(&CronJob, &mut Step)>,
    wait: Duration,
) -> anyhow::Result<()> {
    let (began, mut said) = (Instant::now(), false);
    left.retain(|(_, step)| step.action != Action::Refused);
    while !left.is_empty() {
        for (old, step) in std::mem::take(&mut left) {
            match move_job(store, source, old, step).await {
                Ok(true) => {}
                Ok(false) if began.elapsed() < wait => left.push((old, step)),
                Ok(false) => step.refuse("pg_cron is running it or about to, so it stays there. Import again, or with a longer --wait."),
                Err(error) => step.refuse(error),
            }
        }
        if !left.is_empty() {
            if !std::mem::replace(&mut said, true) {
                print::note(format_args!(
                    "waiting for {} job(s) that pg_cron is running or about to run",
                    left.len()
                ));
            }
            tokio::time::sleep(LOOK_INTERVAL).await;
        }
    }
    Ok(())
}

/// Returns false if this is no safe moment.
async fn move_job(store: &Store, source: &PgCron, old: &CronJob, step: &mut Step) -> anyhow::Result<bool> {
    let new = step.job.clone().expect("only a refused step has no job");
    if !old.active {
        create(store, step).await?;
        return Ok(true);
    }
    let before = source.look_at(old).await?;
    ensure!(before.unchanged, "it was changed in pg_cron meanwhile. Import again.");
    if before.running || has_slot_near(&new, before.now, before.now + SWITCH_TIME) {
        return Ok(false);
    }
    source.hand_over(old.jobid, create(store, step)).await?;
    let after = source.look_at(old).await?.now;
    if has_slot_near(&new, before.now, after) {
        step.notes.push(format!(
            "the switch stalled until {}, so check whether the slot before that ran once",
            print::time(after)
        ));
    }
    step.set_next_run(after);
    Ok(true)
}

async fn from_crontab(args: CrontabArgs, database: &Database) -> anyhow::Result<ExitCode> {
    let file = &args.file;
    let text = read(file).await.with_context(|| format!("cannot read {}", file.display()))?;
    let is_system_path =
        file == Path::new("/etc/crontab") || file.parent().is_some_and(|folder| folder.ends_with("cron.d"));
    let zone = args.common.timezone.unwrap_or_else(Zone::system);
    let options = crontab::Options {
        file_name: file.file_name().unwrap_or_default().to_string_lossy().into_owned(),
        system: if args.no_system { Some(false) } else { (args.system || is_system_path).then_some(true) },
        zone,
        run_on: args.run_on.filter(|label| !label.trim().is_empty()),
        home_of,
    };
    let crontab = crontab::parse(&text, &options);
    let store = database.store().await?;
    crontab.notes.iter().for_each(|note| print::note(format_args!("note: {note}")));
    if args.common.timezone.is_none() {
        print::note(format_args!(
            "note: without CRON_TZ or --timezone, times are in this machine's zone, {}",
            zone.name()
        ));
    }
    let mut steps = plan(&store, crontab.entries).await?;
    let labels: std::collections::BTreeSet<_> =
        steps.iter().filter_map(|step| step.job.as_ref()?.run_on.as_ref()).collect();
    for label in labels {
        print::note(format_args!(
            "note: some jobs need a node with --allow-shell --label {label}, started as the user they ran as"
        ));
    }
    if args.common.apply {
        for step in &mut steps {
            create(&store, step).await.unwrap_or_else(|error| step.refuse(error));
        }
        if let Some(first) = steps.iter().filter_map(|step| step.next_run_at).min() {
            print::note(format_args!(
                "note: remove the imported lines from cron before {}, or both run them",
                print::time(first)
            ));
        }
    }
    report(&steps, &args.common)
}

async fn read(file: &Path) -> anyhow::Result<String> {
    let reader: Box<dyn AsyncRead + Unpin> = if file == Path::new("-") {
        Box::new(tokio::io::stdin())
    } else {
        Box::new(tokio::fs::File::open(file).await?)
    };
    let mut bytes = Vec::new();
    if reader.take(MAX_CRONTAB_BYTES as u64 + 1).read_to_end(&mut bytes).await? > MAX_CRONTAB_BYTES {
        bail!("it is above the limit of 1 MiB for a crontab. Split it.");
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn home_of(user: Option<&str>) -> Option<String> {
    let account = user.map_or_else(|| User::from_uid(Uid::effective()), User::from_name).ok()??;
    account.dir.is_dir().then(|| account.dir.to_string_lossy().into_owned())
}

async fn plan(store: &Store, entries: Vec<Entry>) -> anyhow::Result<Vec<Step>> {
    let jobs: Vec<&NewJob> = entries.iter().flat_map(|entry| &entry.job).collect();
    let found = store.surroundings(&jobs).await?;
    if let Some(job) = jobs.iter().find(|job| !found.live_kinds.contains(&job.kind)) {
        let flag = if job.kind == "shell" { " --allow-shell" } else { "" };
        print::note(format_args!(
            "note: no node that runs {} jobs is live. Start one with `pgchime run{flag}`",
            job.kind
        ));
    }
    Ok(import::plan(entries, found.similar_jobs, found.now))
}

async fn create(store: &Store, step: &mut Step) -> crate::store::Result<()> {
    if let (Action::Create, Some(job)) = (step.action, &step.job) {
        store.insert_imported(job).await?;
        step.action = Action::Created;
    }
    Ok(())
}

/// Fails if anything is left behind, so that `pgchime import crontab … --apply && crontab -r` is safe.
fn report(steps: &[Step], common: &Common) -> anyhow::Result<ExitCode> {
    common.output.list(
        steps,
        ["from", "action", "name", "schedule", "zone", "next run", "command"],
        |step| {
            let job = step.job.clone().unwrap_or_default();
            let is_job = step.problem.is_none();
            [
                step.source.to_string(),
                format!("{:?}", step.action).to_lowercase(),
                job.name,
                print::optional(&job.cron_expr),
                job.timezone.unwrap_or_else(|| if is_job { "UTC" } else { "" }.into()),
                if is_job && !job.enabled { "paused".into() } else { print::time(step.next_run_at) },
                job.command,
            ]
        },
    )?;
    for Step { source, notes, problem, .. } in steps {
        match problem {
            Some(problem) => print::note(format_args!("error: {source}: {problem}")),
            None => notes.iter().for_each(|note| print::note(format_args!("warning: {source}: {note}"))),
        }
    }
    let count = |action| steps.iter().filter(|step| step.action == action).count();
    let rest = format!("{} imported before, {} refused", count(Action::Exists), count(Action::Refused));
    print::note(match common.apply {
        true => format!("{} created, {rest}.", count(Action::Created)),
        false => {
            format!("{} to create, {rest}. Nothing was changed: add --apply for that.", count(Action::Create))
        }
    });
    Ok(if count(Action::Refused) == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
