//! `pgchime mcp`, and the flags of a node's `/mcp`.

use clap::builder::BoolishValueParser;
use rmcp::ServiceExt;

use super::database::Database;
use crate::job::JobKind;
use crate::mcp::McpServer;
use crate::tools::Scope;

/// What `mcp` and `ask` share.
#[derive(clap::Args)]
pub(super) struct ScopeArgs {
    /// Offer only the tools that change nothing
    #[arg(long, env = "PGCHIME_MCP_READ_ONLY", value_parser = BoolishValueParser::new())]
    read_only: bool,

    /// The kinds of job that may be created and changed, separated by commas
    #[arg(long, env = "PGCHIME_MCP_KINDS", value_name = "KINDS", default_value = "agent", value_delimiter = ',', value_parser = kind)]
    kinds: Vec<JobKind>,
}

impl ScopeArgs {
    pub(super) fn scope(self) -> Scope {
        Scope { read_only: self.read_only, kinds: self.kinds, ..Scope::default() }
    }
}

fn kind(text: &str) -> Result<JobKind, String> {
    JobKind::named(&text.trim().to_lowercase())
        .ok_or_else(|| format!("use one of: {}", JobKind::ALL.map(JobKind::as_str).join(", ")))
}

pub(super) async fn run(args: ScopeArgs, database: &Database) -> anyhow::Result<()> {
    let server = McpServer { store: database.store().await?, scope: args.scope() };
    server.serve(rmcp::transport::stdio()).await?.waiting().await?;
    Ok(())
}

#[cfg(feature = "web")]
#[derive(clap::Args)]
pub(super) struct HttpArgs {
    /// At /mcp, offer only the tools that change nothing
    #[arg(long, env = "PGCHIME_MCP_READ_ONLY", value_parser = BoolishValueParser::new())]
    mcp_read_only: bool,

    /// The kinds of job that may be created and changed at /mcp, separated by commas
    #[arg(long, env = "PGCHIME_MCP_KINDS", value_name = "KINDS", default_value = "agent", value_delimiter = ',', value_parser = kind)]
    mcp_kinds: Vec<JobKind>,
}

#[cfg(feature = "web")]
impl HttpArgs {
    pub(super) fn routes(&self, database_url: &str) -> anyhow::Result<axum::Router> {
        let target = crate::connect::Target::parse(database_url)?.with_application_name("pgchime mcp");
        let store = crate::store::Store::new(&target, 2, std::time::Duration::from_secs(30));
        let scope = ScopeArgs { read_only: self.mcp_read_only, kinds: self.mcp_kinds.clone() }.scope();
        Ok(McpServer { store, scope }.routes())
    }
}
