//! The tools of an MCP server that is configured on the node. Each run has a connection of its own.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use futures::future::BoxFuture;
use rmcp::model::CallToolRequestParams;
use rmcp::service::RunningService;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::transport::{StreamableHttpClientTransport, TokioChildProcess};
use rmcp::{RoleClient, ServiceExt};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::connect::http::Http;
use crate::kinds::Run;
use crate::tools::{ToolResult, ToolSpec, Toolset};

const START_TIMEOUT: Duration = Duration::from_secs(60);
const CALL_TIMEOUT: Duration = Duration::from_secs(120);
/// The longest tool name that providers take.
const MAX_NAME: usize = 64;
/// All that a server's process gets of the node's environment, which holds its passwords.
const INHERITED: [&str; 5] = ["PATH", "HOME", "LANG", "TMPDIR", "TZ"];

#[derive(Deserialize)]
#[serde(untagged, expecting = "a server with a \"command\" or a \"url\"")]
pub(super) enum McpServer {
    Process {
        command: String,
        #[serde(default)]
        args: Vec<String>,
        #[serde(default)]
        env: BTreeMap<String, String>,
    },
    Remote {
        url: String,
        #[serde(default)]
        headers: BTreeMap<String, String>,
    },
}

/// Reads the format that MCP clients share. Names are in lower case.
pub(super) fn read_servers(path: &Path) -> Result<BTreeMap<String, McpServer>, String> {
    #[derive(Deserialize)]
    struct File {
        #[serde(rename = "mcpServers")]
        servers: BTreeMap<String, McpServer>,
    }
    let unusable =
        |why: &dyn std::fmt::Display| format!("--agent-mcp-config {} cannot be used: {why}", path.display());
    let text = std::fs::read_to_string(path).map_err(|error| unusable(&error))?;
    let file: File =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| unusable(&error))?;
    if let Some(name) = file.servers.keys().find(|name| name.len() > 30 || !name.chars().all(is_name_char)) {
        return Err(unusable(&format!("the name {name:?} must be at most 30 letters, digits, _ and -")));
    }
    Ok(file.servers.into_iter().map(|(name, server)| (name.to_lowercase(), server)).collect())
}

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '-'
}

pub(super) struct McpTools {
    /// Dropping it ends the connection and the process.
    service: RunningService<RoleClient, ()>,
    /// As the model sees each tool, and its name on the server.
    tools: Vec<(ToolSpec, String)>,
}

impl McpTools {
    pub(super) async fn open(name: &str, server: &McpServer, http: &Http, run: &Run) -> ToolResult<Self> {
        let start = async {
            let service = connect(server, http, run).await?;
            ToolResult::Ok((service.list_all_tools().await?, service))
        };
        let (listed, service) = (tokio::time::timeout(START_TIMEOUT, start).await)
            .map_err(|_| format!("the server did not answer within {START_TIMEOUT:?}"))??;
        let mut tools: Vec<(ToolSpec, String)> = Vec::new();
        for tool in listed {
            let mut shown = format!("{name}__{}", tool.name).replace(|c| !is_name_char(c), "_");
            if shown.len() > MAX_NAME || tools.iter().any(|(spec, _)| spec.name == shown) {
                shown = format!("{shown:.*}_{}", MAX_NAME - 8, tools.len());
            }
            let (description, schema) =
                (tool.description.unwrap_or_default().into(), (*tool.input_schema).clone());
            tools.push((ToolSpec { name: shown, description, schema }, tool.name.into()));
        }
        Ok(Self { service, tools })
    }
}

async fn connect(server: &McpServer, http: &Http, run: &Run) -> ToolResult<RunningService<RoleClient, ()>> {
    match server {
        McpServer::Process { command, args, env } => {
            let mut process = tokio::process::Command::new(command);
            process.args(args).env_clear().kill_on_drop(true);
            process.envs(INHERITED.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
            for (name, value) in env {
                process.env(name, expand(run, value).await?);
            }
            let spawned =
                TokioChildProcess::builder(process).stderr(Stdio::null()).process_tree_cleanup(true).spawn();
            Ok(().serve(spawned.map_err(|error| format!("cannot start {command}: {error}"))?.0).await?)
        }
        McpServer::Remote { url, headers } => {
            let mut expanded = HashMap::new();
            for (name, value) in headers {
                expanded.insert(name.parse()?, expand(run, value).await?.parse()?);
            }
            let config = StreamableHttpClientTransportConfig::with_uri(expand(run, url).await?)
                .custom_headers(expanded);
            Ok(
                ().serve(StreamableHttpClientTransport::with_client(http.client().await?.clone(), config))
                    .await?,
            )
        }
    }
}

async fn expand(run: &Run, text: &str) -> ToolResult {
    Ok(run.expand(text).await.map_err(|failure| failure.error)?)
}

impl Toolset for McpTools {
    fn specs(&self) -> Vec<ToolSpec> {
        self.tools.iter().map(|(spec, _)| spec.clone()).collect()
    }

    fn call<'a>(&'a self, name: &'a str, arguments: Map<String, Value>) -> BoxFuture<'a, ToolResult> {
        Box::pin(async move {
            let (_, own_name) =
                self.tools.iter().find(|(spec, _)| spec.name == name).ok_or("no such tool")?;
            let call = self
                .service
                .call_tool(CallToolRequestParams::new(own_name.clone()).with_arguments(arguments));
            let result = (tokio::time::timeout(CALL_TIMEOUT, call).await)
                .map_err(|_| format!("the server did not answer within {CALL_TIMEOUT:?}"))??;
            let texts =
                result.content.iter().map(|block| block.as_text().map_or("[not text]", |block| &block.text));
            let text = match result.structured_content.as_ref().filter(|_| result.content.is_empty()) {
                Some(structured) => structured.to_string(),
                None => texts.collect::<Vec<_>>().join("\n"),
            };
            if result.is_error == Some(true) { Err(text.into()) } else { Ok(text) }
        })
    }
}
