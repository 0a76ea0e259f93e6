//! `pgchime why`.

use super::database::Database;
use super::print::{self, Output};
use crate::tools::why::{ExplainedRun, why};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The job's name
    job: String,

    /// The slot, such as "2027-01-31 09:00" or 09:00. Without an offset, it is in the job's zone [default: the latest]
    #[arg(long, value_name = "TIME")]
    at: Option<String>,

    #[command(flatten)]
    output: Output,
}

pub(super) async fn run(args: Args, database: &Database) -> anyhow::Result<()> {
    let why = why(&database.store().await?, &args.job, args.at.as_deref()).await?;
    if args.output.json {
        return print::json(&why);
    }
    print::text(&why.explanation)?;
    if let Some(fix) = &why.fix {
        print::text(&format!("Fix: {fix}"))?;
    }
    if why.runs.len() > 1 {
        print::text("")?;
        let row = |ExplainedRun { run, because }: &ExplainedRun| {
            let (status, started) = (run.status.to_string(), print::time(run.started_at));
            [
                run.id.to_string(),
                run.shard.to_string(),
                status,
                started,
                print::optional(&run.node),
                because.clone(),
            ]
        };
        print::table(["run", "shard", "status", "started", "node", "caused by"], why.runs.iter().map(row))?;
    }
    Ok(())
}
