//! MCP at `/mcp`, for mounting behind the dashboard's token.

use std::sync::Arc;

use axum::extract::Request;
use axum::{Extension, Router, routing::any};
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};

use super::McpServer;
use crate::web::Access;

impl McpServer {
    /// It keeps no sessions, so any node behind a load balancer can answer any request.
    pub(crate) fn routes(self) -> Router {
        let answer = move |Extension(access): Extension<Access>, request: Request| async move {
            let mut server = self;
            server.scope.read_only |= access != Access::Full;
            // The guard in front has checked the host and the origin.
            let config = StreamableHttpServerConfig::default()
                .with_legacy_session_mode(false)
                .with_json_response(true)
                .disable_allowed_hosts();
            let sessions = Arc::new(NeverSessionManager::default());
            StreamableHttpService::new(move || Ok(server.clone()), sessions, config).handle(request).await
        };
        Router::new().route("/mcp", any(answer))
    }
}
