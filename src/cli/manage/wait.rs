//! `--wait`: staying until a queued run is over, and ending as it did.

use std::process::ExitCode;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use crate::RunStatus;
use crate::cli::print::{self, ClosedPipe, Output};
use crate::schedule::parse_interval;
use crate::store::{Answer, ErrorKind, Progress, Run, Store};

/// As `timeout` has it.
const STILL_GOING: u8 = 124;
const SECOND: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub(super) struct Wait {
    /// Wait for every shard and retry, and print the output. Exits with 0 if the run succeeded, else with 1
    #[arg(long, short)]
    wait: bool,
    /// Wait this long at most, then exit with 124. The run goes on
    #[arg(long, value_name = "INTERVAL", value_parser = parse_interval)]
    timeout: Option<chrono::TimeDelta>,
    #[command(flatten)]
    output: Output,
}

impl Wait {
    pub(super) async fn report(&self, store: &Store, queued: &Run) -> anyhow::Result<ExitCode> {
        let (id, name) = (queued.id, &queued.job_name);
        if !self.wait && self.timeout.is_none() {
            // A pipe gets the id alone.
            let sentence =
                if print::is_terminal() { format!("queued run {id} of \"{name}\"") } else { id.to_string() };
            self.output.done(queued, sentence)?;
            note_obstacle(store, queued).await?;
            return Ok(ExitCode::SUCCESS);
        }
        let limit = self.timeout.map_or(Ok(Duration::MAX), |limit| limit.to_std())?;
        let Ok(runs) = timeout(limit, last_attempts(store, queued)).await else {
            print::note(format_args!(
                "run {id} of \"{name}\" is not over yet. It goes on; `pgchime cancel` stops it."
            ));
            return Ok(ExitCode::from(STILL_GOING));
        };
        let runs = runs?;
        match runs.iter().try_for_each(|run| self.print(run)) {
            // The exit status matters even when nobody reads the output.
            Err(error) if !error.is::<ClosedPipe>() => Err(error),
            _ if runs.iter().all(|run| run.status == RunStatus::Succeeded) => Ok(ExitCode::SUCCESS),
            _ => Ok(ExitCode::FAILURE),
        }
    }

    fn print(&self, run: &Run) -> anyhow::Result<()> {
        if self.output.json {
            return print::json(run);
        }
        run.output.iter().filter(|output| !output.is_empty()).try_for_each(|output| print::text(output))?;
        let reason = run.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
        print::note(format_args!("run {} of \"{}\" {}{reason}", run.id, run.job_name, run.status));
        Ok(())
    }
}

/// Each shard's last attempt, once none is left to come.
async fn last_attempts(store: &Store, queued: &Run) -> anyhow::Result<Vec<Run>> {
    let (mut pause, mut noted) = (Duration::from_millis(2), false);
    let mut last_unfinished = Instant::now();
    loop {
        match through_outages(async || store.progress_of(queued).await).await? {
            Progress::Unfinished => last_unfinished = Instant::now(),
            // Settling adds a SQL job's notices to its output, but needs the node to be alive.
            Progress::Ended if last_unfinished.elapsed() < SECOND => {}
            Progress::Ended | Progress::Settled => break,
        }
        if pause > SECOND / 8 && !std::mem::replace(&mut noted, true) {
            note_obstacle(store, queued).await?;
        }
        sleep(pause).await;
        pause = (pause * 3 / 2).min(SECOND / 4);
    }
    let runs = store.last_attempts(queued).await?;
    anyhow::ensure!(
        !runs.is_empty(),
        "run {} was removed from the history before its end was seen",
        queued.id
    );
    Ok(runs)
}

async fn note_obstacle(store: &Store, queued: &Run) -> Answer<()> {
    let job = store.job(queued.job_id).await?;
    let capable = store.has_node_for(job.id).await?;
    if !capable {
        let problem = job.status.problem.unwrap_or_else(|| "no live node can run this job".into());
        print::note(format_args!("warning: run {} waits: {problem}", queued.id));
    }
    Ok(())
}

/// Asks again until the database is back, so that a restart or a failover does not end a long watch.
pub(super) async fn through_outages<T>(mut ask: impl AsyncFnMut() -> Answer<T>) -> Answer<T> {
    let mut said = false;
    loop {
        match ask().await {
            Err(error) if error.kind == ErrorKind::Unavailable => {
                if !std::mem::replace(&mut said, true) {
                    print::note(format_args!("warning: waiting for the database: {error}"));
                }
                sleep(SECOND / 2).await;
            }
            answer => return answer,
        }
    }
}
