//! `nodes` and `adopt`.

use serde_json::json;

use crate::cli::print::{self, Output, time};
use crate::store::{LiveNode, Store};

#[derive(clap::Args)]
pub(in crate::cli) struct List {
    #[command(flatten)]
    output: Output,
}

pub(super) async fn list(args: List, store: &Store) -> anyhow::Result<()> {
    let nodes = store.live_nodes().await?;
    if nodes.is_empty() {
        print::note("No node is running. Start one with `pgchime run`.");
    }
    args.output.list(&nodes, ["name", "state", "running", "kinds", "labels", "version", "started"], |node| {
        [
            node.name.clone(),
            state(node).into(),
            node.running.to_string(),
            node.kinds.join(","),
            node.labels.join(","),
            node.version.clone(),
            time(node.started_at),
        ]
    })
}

fn state(node: &LiveNode) -> &'static str {
    match node {
        LiveNode { draining: true, .. } => "stopping",
        LiveNode { applied_version: None, .. } => "starting",
        LiveNode { up_to_date: false, .. } => "behind",
        LiveNode { manual_only: true, .. } => "manual-only",
        LiveNode { listening: false, .. } => "polling",
        _ => "ready",
    }
}

#[derive(clap::Args)]
pub(in crate::cli) struct Adopt {
    /// The --environment of the nodes that are to fire this database's jobs. All others stop
    #[arg(required_unless_present = "none", value_parser = environment)]
    environment: Option<String>,
    /// Forget the environment, so that a node without one may fire
    #[arg(long, conflicts_with = "environment")]
    none: bool,
    #[command(flatten)]
    output: Output,
}

/// An unset shell variable must not open a restored copy to every node.
fn environment(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_lowercase()).filter(|name| !name.is_empty()).ok_or("give a name, or --none")
}

pub(super) async fn adopt(args: Adopt, store: &Store) -> anyhow::Result<()> {
    store.adopt(args.environment.as_deref()).await?;
    let sentence = match &args.environment {
        Some(name) => format!("this database now belongs to the environment \"{name}\""),
        None => "this database now belongs to no environment".into(),
    };
    args.output.done(&json!({"environment": args.environment}), sentence)
}
