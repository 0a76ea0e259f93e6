//! `--listen`: the dashboard, the API, and the health and metrics endpoints.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Context;
use axum::serve::ListenerExt;
use tokio::net::TcpListener;

use crate::Node;
use crate::web::{Web, WebBuilder};

const DEV_PORT: u16 = 7411;

#[derive(clap::Args)]
#[command(next_help_heading = "Dashboard and API")]
pub(super) struct ListenArgs {
    /// Serve the dashboard, the API, health and metrics at HOST:PORT. A port alone means loopback
    #[arg(long, env = "PGCHIME_LISTEN", value_name = "ADDR")]
    listen: Option<String>,

    /// The token with full access [default: a random one, printed at the start]
    #[arg(long, env = "PGCHIME_TOKEN", hide_env_values = true)]
    token: Option<String>,

    /// A second token, which may look but not act
    #[arg(long, env = "PGCHIME_READ_TOKEN", hide_env_values = true, value_name = "TOKEN")]
    read_token: Option<String>,

    /// Where a proxy serves the dashboard, such as `https://ops.example.com/cron/`
    #[arg(long, env = "PGCHIME_PUBLIC_URL", value_name = "URL")]
    public_url: Option<String>,

    /// Another name that requests may use. Repeat it, or separate names with commas
    #[arg(long = "allowed-host", env = "PGCHIME_ALLOWED_HOST", value_name = "NAME", value_delimiter = ',')]
    allowed_hosts: Vec<String>,

    #[cfg(feature = "agent")]
    #[command(flatten)]
    mcp: super::mcp::HttpArgs,
}

/// An open port that is not served yet. It is opened before the node starts, so that a mistake costs no run.
pub(super) struct Port {
    listener: TcpListener,
    web: WebBuilder,
    generates_token: bool,
}

impl ListenArgs {
    /// `None` without `--listen`.
    pub(super) async fn open(&self, database_url: &str) -> anyhow::Result<Option<Port>> {
        let Some(given) = self.listen.as_deref().map(str::trim).filter(|address| !address.is_empty()) else {
            return Ok(None);
        };
        let listener = match given.trim_start_matches(':').parse::<u16>() {
            Ok(port) => TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await,
            Err(_) => TcpListener::bind(given).await,
        };
        let listener = listener.with_context(|| {
            format!(
                "cannot listen on {given:?} (give a free port of this machine, as in 127.0.0.1:{DEV_PORT})"
            )
        })?;
        self.port(listener, database_url).map(Some)
    }

    /// Without `--listen`, on loopback: the usual port, or any free one.
    pub(super) async fn open_always(&self, database_url: &str) -> anyhow::Result<Port> {
        if let Some(port) = self.open(database_url).await? {
            return Ok(port);
        }
        let listener = match TcpListener::bind((Ipv4Addr::LOCALHOST, DEV_PORT)).await {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {
                TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await
            }
            other => other,
        };
        self.port(listener.context("cannot open a port for the dashboard")?, database_url)
    }

    fn port(&self, listener: TcpListener, database_url: &str) -> anyhow::Result<Port> {
        let token = self.token.as_deref().unwrap_or_default();
        let web = Web::builder(database_url)
            .token(token)
            .read_token(self.read_token.as_deref().unwrap_or_default())
            .public_url(self.public_url.as_deref().unwrap_or_default());
        let web = self.allowed_hosts.iter().fold(web, |web, host| web.allowed_host(host)).check()?;
        #[cfg(feature = "agent")]
        let web = web.mount(self.mcp.routes(database_url)?);
        Ok(Port { listener, web, generates_token: token.trim().is_empty() })
    }
}

impl Port {
    /// Serves until the process ends, so that probes are answered while the node drains.
    /// Returns the dashboard's link. It signs in if the token was generated, which nobody would know otherwise.
    pub(super) fn serve(self, node: &Node) -> anyhow::Result<String> {
        let web = self.web.node(node).build()?;
        let mut address = self.listener.local_addr()?;
        tracing::info!(%address, "serving HTTP");
        if address.ip().is_unspecified() {
            address = SocketAddr::new(Ipv4Addr::LOCALHOST.into(), address.port());
        }
        let listener = self.listener.tap_io(|socket| drop(socket.set_nodelay(true)));
        tokio::spawn(axum::serve(listener, web.router()).into_future());
        let query = if self.generates_token { format!("?token={}", web.token()) } else { String::new() };
        Ok(format!("http://{address}/{query}"))
    }
}
