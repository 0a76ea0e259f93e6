//! Turns the tools that a job lists into toolsets, from what the node has and what the job's owner may use.

use std::collections::BTreeMap;
use std::time::Duration;

use super::http::{HttpTool, allowed_hosts};
use super::mail::{MailTool, Outbox};
use super::mcp::{McpServer, McpTools, read_servers};
use super::settings::{AgentSettings, given};
use super::sql::SqlTool;
use crate::connect::Target;
use crate::connect::http::Http;
use crate::connect::mail::Mailer;
use crate::kinds::{Failure, Run};
use crate::schedule::Zone;
use crate::store::Store;
use crate::tools::{READING, Scheduler, Scope, ToolResult, Toolset, WRITING};

pub(super) const PATIENCE: Duration = Duration::from_secs(30);

pub(super) struct Equipment {
    reader: Option<Target>,
    writer: Option<Target>,
    outbox: Option<Outbox>,
    http: Http,
    hosts: Vec<String>,
    servers: BTreeMap<String, McpServer>,
}

impl Equipment {
    pub(super) fn new(settings: &AgentSettings, http: Http, mailer: Option<Mailer>) -> Result<Self, String> {
        let login = |flag: &str, url: &Option<String>| {
            let target =
                given(url).map(Target::parse).transpose().map_err(|error| format!("{flag}: {error}"))?;
            Ok::<_, String>(target.map(|target| target.with_application_name("pgchime agent")))
        };
        Ok(Self {
            reader: login("--agent-sql-url", &settings.sql_url)?,
            writer: login("--agent-sql-write-url", &settings.sql_write_url)?,
            outbox: mailer.map(|mailer| Outbox::new(mailer, &settings.mail_to)).transpose()?,
            http,
            hosts: allowed_hosts(&settings.http_hosts)?,
            servers: settings.mcp_config.as_deref().map(read_servers).transpose()?.unwrap_or_default(),
        })
    }

    /// Fails unless the run can have every tool, so that no token is spent on a task that cannot be done.
    pub(super) async fn toolsets<'a>(
        &'a self,
        tools: &[String],
        store: &'a Store,
        run: &'a Run,
    ) -> Result<Vec<Box<dyn Toolset + 'a>>, Failure> {
        if let Some(tenant) = &run.started.tenant {
            let allowed = store.allowed_tools(Some(tenant)).await.map_err(Failure::new)?;
            if let Some(tool) = tools.iter().find(|tool| *tool != "time_now" && !allowed.contains(tool)) {
                return Err(Failure::new(format!(
                    "role \"{tenant}\" was not allowed the tool \"{tool}\". An admin allows it with chime.allow_tools()."
                )));
            }
        }
        let mut toolsets: Vec<Box<dyn Toolset>> = vec![Box::new(scheduler(tools, store, run).await?)];
        for tool in tools.iter().filter(|tool| !is_scheduling(tool)) {
            let toolset = self.open(tool, store, run).await;
            toolsets.push(
                toolset.map_err(|error| {
                    Failure::new(format!("the tool \"{tool}\" cannot be used: {}", error.0))
                })?,
            );
        }
        Ok(toolsets)
    }

    async fn open<'a>(
        &'a self,
        tool: &str,
        store: &'a Store,
        run: &'a Run,
    ) -> ToolResult<Box<dyn Toolset + 'a>> {
        let unset = |flag: &str| format!("this node has no {flag}.");
        let zone = run.started.timezone.clone();
        Ok(match tool {
            "sql" | "sql_write" if run.started.tenant.is_some() => {
                return Err("its login is the node's, which only an admin's job may use.".into());
            }
            "sql" => Box::new(
                SqlTool::open(self.reader.as_ref().ok_or(unset("--agent-sql-url"))?, false, zone).await?,
            ),
            "sql_write" => Box::new(
                SqlTool::open(self.writer.as_ref().ok_or(unset("--agent-sql-write-url"))?, true, zone)
                    .await?,
            ),
            "send_mail" => {
                Box::new(MailTool::open(self.outbox.as_ref().ok_or(unset("--smtp-url"))?, store, run).await?)
            }
            "http" if self.hosts.is_empty() => return Err(unset("--agent-http-host").into()),
            "http" => Box::new(HttpTool { http: &self.http, hosts: &self.hosts, run, changes: 0.into() }),
            _ => {
                let name = tool.strip_prefix("mcp:").ok_or("there is no such tool.")?;
                let server = self.servers.get(name).ok_or(unset("such server in --agent-mcp-config"))?;
                Box::new(McpTools::open(name, server, &self.http, run).await?)
            }
        })
    }
}

fn is_scheduling(tool: &str) -> bool {
    READING.contains(&tool) || WRITING.contains(&tool)
}

/// Any tool that sees jobs acts on the owner's own login, so that the database applies that role's grants.
async fn scheduler(tools: &[String], store: &Store, run: &Run) -> Result<Scheduler, Failure> {
    let sees_jobs =
        tools.iter().any(|tool| is_scheduling(tool) && tool != "time_now" && tool != "preview_schedule");
    let store = match &run.started.tenant {
        Some(tenant) if sees_jobs => {
            let own = Store::new(&store.target().as_role(tenant), 1, PATIENCE);
            own.time_now().await.map_err(Failure::new)?;
            own
        }
        _ => store.clone(),
    };
    let zone = run.started.timezone.as_deref().map_or(Ok(Zone::utc()), Zone::parse).map_err(Failure::new)?;
    let scope = Scope { own_tools: Some(tools.to_vec()), zone, ..Scope::default() };
    Scheduler::open(store, scope).await.map_err(Failure::new)
}
