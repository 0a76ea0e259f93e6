//! The commands that read and change jobs, runs and nodes.

use std::process::ExitCode;

use super::database::Database;

mod columns;
mod jobs;
mod nodes;
mod runs;
mod wait;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List jobs with their status
    #[command(alias = "ls", alias = "jobs", alias = "status")]
    List(jobs::List),
    /// Show a job's definition and status
    Show(jobs::Named),
    /// Add a job
    Add(jobs::Add),
    /// Change some columns of a job
    Edit(jobs::Edit),
    /// Pause a job, or all firing
    Pause(jobs::Switch),
    /// Resume a job, or all firing
    Resume(jobs::Switch),
    /// Delete a job softly. Its history stays, and `restore` brings it back
    #[command(alias = "rm", alias = "delete")]
    Remove(jobs::Named),
    /// Bring back a removed job
    Restore(jobs::Named),
    /// List who changed a job, and what
    Changes(jobs::Changes),
    /// Run a job now, outside its schedule
    RunNow(runs::RunNow),
    /// List runs, follow them, or show one
    Runs(runs::List),
    /// Stop a pending or running run, with no retry
    Cancel(runs::Cancel),
    /// Queue another attempt at a run's slot
    Retry(runs::Retry),
    /// List the live nodes
    Nodes(nodes::List),
    /// Give this database to the nodes of an environment
    Adopt(nodes::Adopt),
}

pub(super) async fn run(command: Command, database: &Database) -> anyhow::Result<ExitCode> {
    let store = &database.store().await?;
    match command {
        Command::List(args) => jobs::list(args, store).await?,
        Command::Show(args) => jobs::show(args, store).await?,
        Command::Add(args) => jobs::add(args, store).await?,
        Command::Edit(args) => jobs::edit(args, store).await?,
        Command::Pause(args) => jobs::pause(args, store).await?,
        Command::Resume(args) => jobs::resume(args, store).await?,
        Command::Remove(args) => jobs::remove(args, store).await?,
        Command::Restore(args) => jobs::restore(args, store).await?,
        Command::Changes(args) => jobs::changes(args, store).await?,
        Command::RunNow(args) => return runs::run_now(args, store).await,
        Command::Runs(args) => runs::list(args, store).await?,
        Command::Cancel(args) => runs::cancel(args, store).await?,
        Command::Retry(args) => return runs::retry(args, store).await,
        Command::Nodes(args) => nodes::list(args, store).await?,
        Command::Adopt(args) => nodes::adopt(args, store).await?,
    }
    Ok(ExitCode::SUCCESS)
}
