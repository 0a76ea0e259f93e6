//! `pgchime dev`: everything needed to try pgchime, in one command.

use std::path::PathBuf;

use anyhow::Context;

use super::run::{NodeArgs, Signals};
use crate::connect::{PrivateServer, Target};
use crate::store::{Error, migrate};

const DATABASE: &str = "postgres";

#[derive(clap::Args)]
pub(super) struct Args {
    /// Where the server keeps its data between starts [default: in your data folder]
    #[arg(long, env = "PGCHIME_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,

    #[command(flatten)]
    node: NodeArgs,

    #[cfg(feature = "web")]
    #[command(flatten)]
    listen: super::listen::ListenArgs,
}

pub(super) async fn run(args: Args) -> anyhow::Result<()> {
    let mut signals = Signals::new()?;
    let data_dir = args.data_dir.clone().unwrap_or_else(PrivateServer::default_data_dir);
    let server = tokio::select! {
        server = PrivateServer::builder().data_dir(&data_dir).start() => server?,
        () = signals.next() => return Ok(()),
    };
    let url = server.url(DATABASE);

    let client = Target::parse(&url)?.connect().await?;
    // Only once, so that samples which were deleted stay so.
    if migrate::apply(&client).await? == 0 {
        client
            .batch_execute(include_str!("samples.sql"))
            .await
            .map_err(Error::from)
            .context("cannot add the sample jobs")?;
    }
    drop(client);
    #[cfg(feature = "agent")]
    let args = {
        let mut args = args;
        super::dev_agents::prepare(&mut args.node.agents, &server, DATABASE).await?;
        args
    };

    #[cfg(feature = "web")]
    let port = args.listen.open_always(&url).await?;
    let node = args.node.builder(&url)?.start().await?;
    tokio::select! { () = node.ready() => {}, () = tokio::time::sleep(std::time::Duration::from_secs(5)) => {} }
    let on_path = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
        .any(|dir| dir.join("psql").is_file());
    let psql = if on_path { "psql".into() } else { server.bin_dir().join("psql") };
    println!(
        "\npgchime is running, with its data in {}. Ctrl-C stops it.\n\n  {} '{url}'\n\nThere, try:\n\n  \
         SELECT name, schedule, state, next_run_at FROM chime.job_status;\n  \
         INSERT INTO chime.cron_jobs (name, every, command) VALUES ('hello', '2 seconds', 'SELECT 1');\n  \
         SELECT job_name, scheduled_for, status, output FROM chime.runs ORDER BY id DESC LIMIT 10;\n",
        data_dir.display(),
        psql.display()
    );
    #[cfg(feature = "web")]
    println!("The dashboard:\n\n  {}\n", port.serve(&node)?);

    let outcome = signals.supervise(&node).await;
    server.stop().await?;
    outcome
}
