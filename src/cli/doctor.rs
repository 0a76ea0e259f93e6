//! `pgchime doctor`.

use std::process::ExitCode;

use super::database::Database;
use super::print::{self, Output};
use crate::tools::doctor::{Level, examine};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    output: Output,
}

pub(super) async fn run(args: Args, database: &Database) -> anyhow::Result<ExitCode> {
    let findings = examine(&database.store().await?).await?;
    args.output.list(&findings, ["check", "result", "finding", "fix"], |one| {
        [one.check.into(), one.level.to_string(), one.finding.clone(), print::optional(&one.fix)]
    })?;
    Ok(if findings.iter().any(|one| one.level == Level::Problem) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}
