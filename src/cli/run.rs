//! `pgchime run`.

use std::time::Duration;

use clap::builder::BoolishValueParser;
use humantime::parse_duration;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::database::Database;
use crate::{Node, NodeBuilder};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Do not install or upgrade the schema first
    #[arg(long, env = "PGCHIME_NO_MIGRATE", value_parser = BoolishValueParser::new())]
    no_migrate: bool,

    #[command(flatten)]
    node: NodeArgs,

    #[cfg(feature = "web")]
    #[command(flatten)]
    listen: super::listen::ListenArgs,
}

/// What `run` and `dev` share.
#[derive(clap::Args)]
pub(super) struct NodeArgs {
    /// The name in chime.nodes and chime.runs [default: host and process id]
    #[arg(long, env = "PGCHIME_NODE_NAME", value_name = "NAME")]
    node_name: Option<String>,

    /// A label, for jobs with run_on. Repeat it, or separate labels with commas
    #[arg(long = "label", env = "PGCHIME_LABEL", value_name = "LABEL", value_delimiter = ',')]
    labels: Vec<String>,

    /// The database remembers this name. A node with another name, or none, then fires nothing
    #[arg(long, env = "PGCHIME_ENVIRONMENT", value_name = "NAME")]
    environment: Option<String>,

    /// Run only what run_now and backfill ask for, and no scheduled slot: for tests
    #[arg(long, env = "PGCHIME_MANUAL_ONLY", value_parser = BoolishValueParser::new())]
    manual_only: bool,

    #[command(flatten)]
    kinds: super::kind_args::KindArgs,

    /// How often to check for edits that no notification announced
    #[arg(long, env = "PGCHIME_RECONCILE_INTERVAL", value_name = "DURATION", default_value = "5s", value_parser = parse_duration)]
    reconcile_interval: Duration,

    /// How long this node may be silent before others take over its runs
    #[arg(long, env = "PGCHIME_LEASE", value_name = "DURATION", default_value = "10s", value_parser = parse_duration)]
    lease: Duration,

    /// How long runs may finish after SIGTERM. A second signal ends them
    #[arg(long, env = "PGCHIME_SHUTDOWN_GRACE", value_name = "DURATION", default_value = "30s", value_parser = parse_duration)]
    shutdown_grace: Duration,

    /// How many connections SQL jobs may use. They are opened on demand
    #[arg(long, env = "PGCHIME_SQL_CONNECTIONS", value_name = "N", default_value_t = 16)]
    sql_connections: usize,

    #[command(flatten)]
    mail: super::mail::MailArgs,

    #[command(flatten)]
    ping: super::ping::PingArgs,
    #[cfg(feature = "agent")]
    #[command(flatten)]
    pub(super) agents: super::agent_args::AgentArgs,
}

impl NodeArgs {
    pub(super) fn builder(&self, database_url: &str) -> anyhow::Result<NodeBuilder> {
        let mut builder = Node::builder(database_url)
            .environment(self.environment.as_deref().unwrap_or_default())
            .manual_only(self.manual_only)
            .reconcile_interval(self.reconcile_interval)
            .lease(self.lease)
            .shutdown_grace(self.shutdown_grace)
            .sql_connections(self.sql_connections);
        builder = self.mail.apply(builder);
        builder = self.ping.apply(builder);
        #[cfg(feature = "agent")]
        {
            builder = builder.agents(self.agents.settings());
        }
        builder = self.kinds.apply(builder);
        if let Some(name) = &self.node_name {
            builder = builder.name(name);
        }
        Ok(self.labels.iter().fold(builder, |builder, label| builder.label(label)))
    }
}

pub(super) async fn run(args: Args, database: &Database) -> anyhow::Result<()> {
    let mut signals = Signals::new()?;
    let builder = args.node.builder(&database.url())?.migrate(!args.no_migrate);
    #[cfg(feature = "web")]
    let port = args.listen.open(&database.url()).await?;
    let node = tokio::select! {
        node = builder.start() => node?,
        () = signals.next() => return Ok(()),
    };
    #[cfg(feature = "web")]
    if let Some(port) = port {
        tracing::info!("the dashboard is at {}", port.serve(&node)?);
    }
    signals.supervise(&node).await
}

pub(super) struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    pub(super) fn new() -> std::io::Result<Self> {
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    pub(super) async fn next(&mut self) {
        tokio::select! { _ = self.terminate.recv() => {}, _ = self.interrupt.recv() => {} }
    }

    /// The first signal drains the node, and the second ends its runs.
    pub(super) async fn supervise(&mut self, node: &Node) -> anyhow::Result<()> {
        let stop = async {
            self.next().await;
            tracing::info!("stopping; a second signal ends the runs in progress");
            node.drain();
            self.next().await;
            node.abort();
            std::future::pending().await
        };
        tokio::select! {
            stopped = node.stopped() => Ok(stopped?),
            never = stop => never,
        }
    }
}
