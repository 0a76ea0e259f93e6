//! The scheduling tools as an MCP server.

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool, ToolAnnotations,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};

use crate::store::{Error, Store};
use crate::tools::{GUIDE, READING, Scheduler, Scope, Toolset};

#[cfg(feature = "web")]
mod http;

#[derive(Clone)]
pub(crate) struct McpServer {
    pub store: Store,
    pub scope: Scope,
}

impl McpServer {
    /// Anew for each request, so that a change to the allowed tools holds at once.
    async fn scheduler(&self) -> Result<Scheduler, Error> {
        Scheduler::open(self.store.clone(), self.scope.clone()).await
    }
}

impl ServerHandler for McpServer {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("pgchime", env!("CARGO_PKG_VERSION")))
            .with_instructions(GUIDE)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let scheduler =
            self.scheduler().await.map_err(|error| ErrorData::internal_error(error.to_string(), None))?;
        let tools = scheduler.specs().into_iter().map(|spec| {
            let reads = READING.contains(&&*spec.name);
            let hints = ToolAnnotations::new().read_only(reads).destructive(!reads && spec.name != "add_job");
            Tool::new(spec.name, spec.description, spec.schema).with_annotations(hints)
        });
        Ok(ListToolsResult::with_all_items(tools.collect()))
    }

    /// A failure is a result, not a protocol error, so that the model gets to read it.
    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let answer = async {
            self.scheduler().await?.call(&request.name, request.arguments.unwrap_or_default()).await
        };
        Ok(CallToolResponse::Complete(match answer.await {
            Ok(text) => CallToolResult::success(vec![ContentBlock::text(text)]),
            Err(error) => CallToolResult::error(vec![ContentBlock::text(error.0)]),
        }))
    }
}
