//! `pgchime migrate`.

use std::io::Write;

use super::database::Database;
use crate::store::migrate::{self, LATEST};

const PG_CRON_COMPAT: &str = include_str!("../../sql/pg_cron_compat.sql");

#[derive(clap::Args)]
pub(super) struct Args {
    /// Write the SQL instead of running it, for another migration tool. Needs no database
    #[arg(long)]
    print: bool,

    /// With --print: the version that is installed, from chime.migrations
    #[arg(long, requires = "print", value_name = "VERSION", default_value_t = 0, value_parser = clap::value_parser!(i32).range(0..=i64::from(LATEST)))]
    from: i32,

    /// Also install cron.schedule, cron.job and the rest, for scripts that were written for pg_cron
    #[arg(long, env = "PGCHIME_PG_CRON_COMPAT", value_parser = clap::builder::BoolishValueParser::new())]
    pg_cron_compat: bool,
}

pub(super) async fn run(args: Args, database: &Database) -> anyhow::Result<()> {
    let compat = if args.pg_cron_compat { PG_CRON_COMPAT } else { "" };
    if args.print {
        let heading =
            "-- Run this in one transaction (psql --single-transaction), as the role that nodes log in as.";
        return match write!(std::io::stdout(), "{heading}\n{}{compat}", migrate::script(args.from)) {
            Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        };
    }
    let client = database.target()?.connect().await?;
    match migrate::apply(&client).await? {
        LATEST => tracing::info!("the chime schema is up to date, at version {LATEST}"),
        _ => tracing::info!("the chime schema is now at version {LATEST}"),
    }
    if args.pg_cron_compat {
        client.batch_execute(compat).await.map_err(crate::Error::from)?;
        tracing::info!("the cron schema stands in for pg_cron");
    }
    Ok(())
}
