//! A node's HTTP side, as a script or a browser sees it.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::process::Command;
use tokio::task::JoinSet;

use crate::lab::clock::wait_for;

pub(super) struct Web {
    address: SocketAddr,
    token: String,
    client: reqwest::Client,
}

/// Each follows the event stream that an overview page lives on.
pub(super) struct Viewers(JoinSet<Result<()>>);

impl Web {
    pub(super) fn new() -> Result<Self> {
        pgchime::connect::install_crypto();
        Ok(Self {
            address: TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?,
            token: format!("{:032x}", rand::random::<u128>()),
            client: reqwest::Client::builder().no_proxy().read_timeout(Duration::from_secs(60)).build()?,
        })
    }

    pub(super) fn serve_from<'a>(&self, node: &'a mut Command) -> &'a mut Command {
        node.arg(format!("--listen={}", self.address)).env("PGCHIME_TOKEN", &self.token)
    }

    pub(super) async fn wait_until_up(&self) -> Result<()> {
        wait_for("the node to listen", Duration::from_millis(20), async || {
            Ok(self.get("/readyz").await.is_ok())
        })
        .await
    }

    pub(super) async fn get(&self, path: &str) -> Result<reqwest::Response> {
        let request = self.client.get(format!("http://{}{path}", self.address)).bearer_auth(&self.token);
        Ok(request.send().await?.error_for_status()?)
    }

    pub(super) async fn open_dashboards(&self, count: usize) -> Result<Viewers> {
        let mut viewers = JoinSet::new();
        for _ in 0..count {
            let mut events = self.get("/api/events?overview=true").await?;
            events.chunk().await?.context("a dashboard got no event")?;
            viewers.spawn(async move {
                while events.chunk().await?.is_some() {}
                Ok(())
            });
        }
        Ok(Viewers(viewers))
    }
}

impl Viewers {
    /// Fails if any of them was cut off, since it then put no load on the node.
    pub(super) async fn close(mut self) -> Result<()> {
        if let Some(ending) = self.0.try_join_next() {
            bail!("a dashboard's stream ended: {ending:?}");
        }
        self.0.shutdown().await;
        Ok(())
    }
}
