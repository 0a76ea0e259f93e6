//! `pgchime gaps` and `pgchime backfill`.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use super::database::Database;
use super::print::{self, Output};
use crate::store::gaps::Backfill;
use crate::store::{Store, read_time};

const POLL: Duration = Duration::from_millis(100);
const REPORT_EVERY: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(super) struct GapsArgs {
    /// Only this job's
    job: Option<String>,

    /// How many to list, latest first. 1000 at most
    #[arg(long, default_value_t = 50)]
    limit: u32,

    #[command(flatten)]
    output: Output,
}

pub(super) async fn gaps(args: GapsArgs, database: &Database) -> anyhow::Result<()> {
    let store = database.store().await?;
    let job_id = match &args.job {
        Some(name) => Some(store.job(name).await?.id),
        None => None,
    };
    let gaps = store.gaps(job_id, Some(args.limit)).await?;
    args.output.list(
        &gaps,
        ["job", "slot", "through", "slots", "shard", "status", "run", "error"],
        |gap| {
            [
                gap.job_name.clone(),
                print::time(gap.scheduled_for),
                print::time(gap.scheduled_through),
                gap.slots.to_string(),
                gap.shard.to_string(),
                if gap.in_progress { format!("{}, running again", gap.status) } else { gap.status.clone() },
                gap.run_id.to_string(),
                gap.error.as_deref().and_then(|error| error.lines().next()).unwrap_or_default().into(),
            ]
        },
    )?;
    if gaps.len() == args.limit as usize {
        print::note("There may be more: raise --limit, or query chime.gaps.");
    }
    if let Some(id) = job_id
        && let Some(through) = store.pruned_through(id).await?
    {
        let through = print::time(through);
        print::note(format_args!("History through {through} was pruned in part. Pruned slots are left out."));
    }
    Ok(())
}

#[derive(clap::Args)]
pub(super) struct Args {
    /// The job's name
    #[arg(required_unless_present_any = ["follow", "cancel"], requires = "since")]
    job: Option<String>,

    /// The first slot to run. A time needs an offset, unless the job has a timezone
    #[arg(long, visible_alias = "from", value_name = "TIME", requires = "job")]
    since: Option<String>,

    /// Slots from this time on are left out [default: now]
    #[arg(long, visible_alias = "to", value_name = "TIME", requires = "job")]
    until: Option<String>,

    /// Only this shard, from 0
    #[arg(long, requires = "job")]
    shard: Option<i32>,

    /// Also run slots that succeeded or were pruned, with new idempotency keys
    #[arg(long, requires = "job")]
    rerun: bool,

    /// Print the backfill's id and return at once
    #[arg(long, requires = "job")]
    no_wait: bool,

    /// Show the progress of an earlier backfill
    #[arg(long, value_name = "ID", conflicts_with_all = ["job", "cancel"])]
    follow: Option<i64>,

    /// Stop a backfill. Its running runs finish
    #[arg(long, value_name = "ID", conflicts_with = "job")]
    cancel: Option<i64>,

    #[command(flatten)]
    output: Output,
}

pub(super) async fn run(args: Args, database: &Database) -> anyhow::Result<ExitCode> {
    let store = database.store().await?;
    if let Some(id) = args.cancel {
        let outcome = if store.cancel_backfill(id).await? { "is cancelled" } else { "had ended already" };
        args.output.done(&store.backfill(id).await?, format_args!("Backfill {id} {outcome}."))?;
        return Ok(ExitCode::SUCCESS);
    }
    let id = match args.follow {
        Some(id) => id,
        None => request(&args, &store).await?,
    };
    if args.no_wait {
        args.output.done(&store.backfill(id).await?, id)?;
        return Ok(ExitCode::SUCCESS);
    }
    let backfill = follow(&store, id).await?;
    args.output.done(&backfill, progress(&backfill))?;
    if backfill.pruned > 0 {
        print::note("Slots whose history was pruned may have succeeded. --rerun includes them.");
    }
    Ok(if backfill.failed == 0 && backfill.cancelled_because.is_none() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

async fn request(args: &Args, store: &Store) -> anyhow::Result<i64> {
    let job = store.job(args.job.as_deref().unwrap_or_default()).await?;
    let read = |flag, text| read_time(flag, text, job.definition.timezone.as_deref());
    let since = read("--since", args.since.as_deref().unwrap_or_default())?;
    let until = args.until.as_deref().map(|text| read("--until", text)).transpose()?;
    let id = store.request_backfill(&job.definition.name, (since, until), args.shard, args.rerun).await?;
    if !args.no_wait {
        print::note(format_args!(
            "Backfill {id} goes on if this command ends. `pgchime backfill --cancel {id}` stops it."
        ));
    }
    if !store.has_node_for(job.id).await? {
        print::note("No live node can run this job, so the backfill waits for one.");
    }
    Ok(id)
}

async fn follow(store: &Store, id: i64) -> anyhow::Result<Backfill> {
    let (mut reported, mut reported_at) = (None, Instant::now());
    loop {
        let backfill = store.backfill(id).await?;
        if backfill.finished_at.is_some() {
            return Ok(backfill);
        }
        if reported_at.elapsed() >= REPORT_EVERY && reported.as_ref() != Some(&backfill) {
            print::note(progress(&backfill));
            (reported, reported_at) = (Some(backfill), Instant::now());
        }
        tokio::time::sleep(POLL).await;
    }
}

fn progress(backfill: &Backfill) -> String {
    let counts = [
        (backfill.failed, "failed"),
        (backfill.in_progress, "in progress"),
        (backfill.remaining.unwrap_or(0), "not begun"),
        (backfill.already_succeeded, "had succeeded before"),
        (backfill.already_running, "were running already"),
        (backfill.pruned, "left out as pruned"),
        (backfill.left_to_schedule, "left to the schedule"),
    ];
    let others: String = counts
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, what)| format!(", {count} {what}"))
        .collect();
    let state =
        backfill.cancelled_because.as_ref().map_or(backfill.state.clone(), |why| format!("stopped ({why})"));
    let total = backfill.total.map(|total| format!(": {} of {total} succeeded{others}", backfill.succeeded));
    format!("Backfill {} is {state}{}.", backfill.id, total.unwrap_or_default())
}
