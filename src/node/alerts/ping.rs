//! Pings an outside monitor, which raises the alarm when no node is left to.

use std::sync::Arc;
use std::time::Duration;

use reqwest::{Method, Url};
use tokio::time::sleep;

use super::web;
use crate::kinds::secrets::{Piece, pieces};
use crate::node::NodeBuilder;
use crate::node::term::Term;
use crate::store::{Endpoint, Error};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

pub(in crate::node) struct PingSettings {
    url: Option<String>,
    interval: Duration,
}

impl Default for PingSettings {
    fn default() -> Self {
        Self { url: None, interval: Duration::from_secs(60) }
    }
}

impl PingSettings {
    pub(in crate::node) fn check(&self) -> Result<(), Error> {
        let Some(url) = &self.url else { return Ok(()) };
        let has_secret =
            pieces(url).map_err(Error::Refused)?.iter().any(|piece| matches!(piece, Piece::Secret(_)));
        if !has_secret && !Url::parse(url).is_ok_and(|url| matches!(url.scheme(), "http" | "https")) {
            return Err(Error::Refused(
                "--ping-url is no HTTP URL. Start it with https://, http:// or $secret(NAME).".into(),
            ));
        }
        if self.interval < SHORTEST_INTERVAL {
            let interval = humantime::format_duration(self.interval);
            return Err(Error::Refused(format!(
                "a ping interval of {interval} is too short. Use 100ms or more."
            )));
        }
        Ok(())
    }
}

impl NodeBuilder {
    /// Sends a GET to an outside monitor at this interval, while the node is ready. The URL may hold a `$secret(NAME)`.
    pub fn ping(mut self, url: &str, interval: Duration) -> Self {
        self.config.ping =
            PingSettings { url: Some(url.trim().to_owned()).filter(|url| !url.is_empty()), interval };
        self
    }
}

pub(super) async fn ping(term: Arc<Term>) {
    let config = &term.core.config;
    let Some(url) = config.ping.url.clone() else { return };
    let endpoint = Endpoint { url, headers: <_>::default() };
    let mut last_error = None;
    loop {
        term.core.health.ready().await;
        let error = web::call(&config.kinds, &endpoint, Method::GET, None).await.err();
        if let Some(error) = error.as_ref().filter(|_| error != last_error) {
            tracing::warn!("cannot ping the monitor: {error}");
        }
        last_error = error;
        sleep(config.ping.interval).await;
    }
}
