//! Arguments and printing.

use std::process::ExitCode;

use clap::{Parser, Subcommand};

#[cfg(feature = "agent")]
mod agent_args;
#[cfg(feature = "agent")]
mod ask;
mod backfill;
mod completions;
mod database;
mod dev;
#[cfg(feature = "agent")]
mod dev_agents;
mod doctor;
mod export;
mod import;
mod kind_args;
#[cfg(feature = "web")]
mod listen;
mod logging;
mod mail;
mod manage;
#[cfg(feature = "agent")]
mod mcp;
mod migrate;
mod next;
mod ping;
mod print;
mod run;
mod why;

/// A job scheduler whose source of truth is a PostgreSQL table.
#[derive(Parser)]
#[command(name = "pgchime", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    #[command(flatten)]
    database: database::Database,

    #[command(flatten)]
    logging: logging::Logging,
}

#[derive(Subcommand)]
enum Command {
    /// Try it: a private PostgreSQL, sample jobs and a node
    Dev(dev::Args),
    /// Run a node
    Run(run::Args),
    /// Install or upgrade the chime schema
    Migrate(migrate::Args),
    #[command(flatten)]
    Manage(Box<manage::Command>),
    /// Say why a job did not run, or ran twice, and what to do about it
    Why(why::Args),
    /// Check the database, the nodes and the jobs. Exits with 1 on a problem
    Doctor(doctor::Args),
    /// List the slots that have no success
    Gaps(backfill::GapsArgs),
    /// Run a job's past slots that have no success, and show the progress
    Backfill(backfill::Args),
    /// Bring jobs over from pg_cron or a crontab
    Import(import::Args),
    /// Print the jobs as SQL that can be run again and again
    Export(export::Args),
    /// List the coming slots of an expression. Needs no database
    Next(next::Args),
    /// Schedule in plain language, through a model
    #[cfg(feature = "agent")]
    Ask(ask::Args),
    /// Serve the scheduling tools to an MCP client, over standard input and output
    #[cfg(feature = "agent")]
    Mcp(mcp::ScopeArgs),
    /// Print the completion script for a shell
    Completions(completions::Args),
}

/// Runs the command line that the process was started with.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let outcome = cli.logging.start().and_then(|_logs| {
        let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
        let outcome = runtime.block_on(dispatch(cli.command, cli.database));
        // A job that blocks a thread must not keep the process alive.
        runtime.shutdown_background();
        outcome
    });
    outcome.unwrap_or_else(|error| {
        if error.is::<print::ClosedPipe>() {
            return ExitCode::SUCCESS;
        }
        print::note(format_args!("error: {error:#}"));
        ExitCode::FAILURE
    })
}

async fn dispatch(command: Command, database: database::Database) -> anyhow::Result<ExitCode> {
    match command {
        Command::Dev(args) => dev::run(args).await?,
        Command::Run(args) => run::run(args, &database).await?,
        Command::Migrate(args) => migrate::run(args, &database).await?,
        Command::Manage(command) => return manage::run(*command, &database).await,
        Command::Why(args) => why::run(args, &database).await?,
        Command::Doctor(args) => return doctor::run(args, &database).await,
        Command::Gaps(args) => backfill::gaps(args, &database).await?,
        Command::Backfill(args) => return backfill::run(args, &database).await,
        Command::Completions(args) => completions::run(args)?,
        Command::Import(args) => return import::run(args, &database).await,
        Command::Export(args) => export::run(args, &database).await?,
        #[cfg(feature = "agent")]
        Command::Ask(args) => ask::run(args, &database).await?,
        #[cfg(feature = "agent")]
        Command::Mcp(args) => mcp::run(args, &database).await?,
        Command::Next(args) => next::run(args)?,
    }
    Ok(ExitCode::SUCCESS)
}
