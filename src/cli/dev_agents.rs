//! What `pgchime dev` sets up so that agents need only a model and a mail server.

use anyhow::Context;

use super::agent_args::AgentArgs;
use crate::connect::{PrivateServer, Target};
use crate::store::Error;

const READER: &str = "agent_reader";

/// With a model, gives the `sql` tool a login that reads the `public` schema, unless it has one.
pub(super) async fn prepare(
    args: &mut AgentArgs,
    server: &PrivateServer,
    database: &str,
) -> anyhow::Result<()> {
    if args.settings().model.name.trim().is_empty() {
        return Ok(());
    }
    // Only once, so that what the user allowed since stays.
    let mut sql = String::from(
        "SELECT chime.allow_tools('{sql, send_mail}') WHERE NOT EXISTS (SELECT FROM chime.tool_grants WHERE role IS NULL);",
    );
    if args.agent_sql_url.as_deref().is_none_or(|url| url.trim().is_empty()) {
        let password = format!("{:032x}", rand::random::<u128>());
        sql += &format!(
            "DO $$ BEGIN CREATE ROLE {READER}; EXCEPTION WHEN duplicate_object THEN END $$;
             ALTER ROLE {READER} LOGIN PASSWORD '{password}';
             GRANT SELECT ON ALL TABLES IN SCHEMA public TO {READER};
             ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT SELECT ON TABLES TO {READER}"
        );
        args.agent_sql_url = Some(server.url_as(READER, &password, database));
    }
    let client = Target::parse(&server.url(database))?.connect().await?;
    client.batch_execute(&sql).await.map_err(Error::from).context("cannot prepare the database for agents")
}
