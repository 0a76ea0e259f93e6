//! `pgchime migrate`.

use std::io::Write;

use super::database::Database;
use crate::store::migrate::{self, LATEST};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Write the SQL instead of running it, for another migration tool. Needs no database
    #[arg(long)]
    print: bool,

    /// With --print: the version that is installed, from chime.migrations
    #[arg(long, requires = "print", value_name = "VERSION", default_value_t = 0, value_parser = clap::value_parser!(i32).range(0..=i64::from(LATEST)))]
    from: i32,
}

pub(super) async fn run(args: Args, database: &Database) -> anyhow::Result<()> {
    if args.print {
        let heading =
            "-- Run this in one transaction (psql --single-transaction), as the role that nodes log in as.";
        return match write!(std::io::stdout(), "{heading}\n{}", migrate::script(args.from)) {
            Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        };
    }
    match migrate::apply(&database.target()?.connect().await?).await? {
        LATEST => tracing::info!("the chime schema is up to date, at version {LATEST}"),
        _ => tracing::info!("the chime schema is now at version {LATEST}"),
    }
    Ok(())
}
