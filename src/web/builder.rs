use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use tokio_util::sync::CancellationToken;

use super::guard::Site;
use super::metrics::Observed;
use super::tokens::Tokens;
use super::{App, Web};
use crate::Node;
use crate::connect::Target;
use crate::store::{Error, Store};

/// Few, so that no number of viewers takes much of the server from the jobs.
const CONNECTIONS: usize = 4;
const PATIENCE: Duration = Duration::from_secs(10);

/// The settings of a [`Web`]. Each has the meaning of the `pgchime run` flag of the same name.
#[must_use]
pub struct WebBuilder {
    database_url: String,
    token: Option<String>,
    read_token: Option<String>,
    public_url: Option<String>,
    allowed_hosts: Vec<String>,
    node: Option<Observed>,
    mounted: Router,
    closing: CancellationToken,
}

impl WebBuilder {
    pub(super) fn new(database_url: String) -> Self {
        let (token, read_token, public_url, allowed_hosts, node, mounted, closing) = <_>::default();
        Self { database_url, token, read_token, public_url, allowed_hosts, node, mounted, closing }
    }

    /// The token with full access. Without one, or with a blank one, a random one is generated.
    pub fn token(mut self, token: &str) -> Self {
        self.token = unless_blank(token);
        self
    }

    /// A second token, which may look but not act.
    pub fn read_token(mut self, token: &str) -> Self {
        self.read_token = unless_blank(token);
        self
    }

    /// Where a proxy serves the dashboard, such as `https://ops.example.com/cron/`.
    pub fn public_url(mut self, url: &str) -> Self {
        self.public_url = unless_blank(url);
        self
    }

    /// Adds a name that requests may use, besides addresses, `localhost` and the machine's own name.
    pub fn allowed_host(mut self, host: &str) -> Self {
        self.allowed_hosts.extend(unless_blank(host));
        self
    }

    /// The node that `/healthz`, `/readyz` and `/metrics` speak of. Call it on a tokio runtime.
    pub fn node(mut self, node: &Node) -> Self {
        self.node = Some(Observed::start(node, self.closing.clone()));
        self
    }

    /// Adds routes behind the token. Either token gets in, so their handlers must heed the
    /// [`Access`](super::Access) in the request's extensions.
    pub fn mount(mut self, routes: Router) -> Self {
        self.mounted = self.mounted.merge(routes);
        self
    }

    /// Finds the mistakes that `build` would, before there is a node to give it.
    #[cfg(feature = "cli")]
    pub(crate) fn check(self) -> Result<Self, Error> {
        self.guards().map(|_| self)
    }

    fn guards(&self) -> Result<(Tokens, Site), Error> {
        let tokens = Tokens::new(self.token.clone(), self.read_token.clone())?;
        Ok((tokens, Site::new(self.public_url.as_deref(), &self.allowed_hosts)?))
    }

    /// Checks the settings. It does not connect yet.
    pub fn build(self) -> Result<Web, Error> {
        let target = Target::parse(&self.database_url)?.with_application_name("pgchime web");
        let (tokens, site) = self.guards()?;
        tokens.warn_if_short();
        let app = App {
            store: Store::new(&target, CONNECTIONS, PATIENCE),
            feed: <_>::default(),
            tokens,
            site,
            node: self.node,
            closing: self.closing,
        };
        Ok(Web { app: Arc::new(app), mounted: self.mounted })
    }
}

fn unless_blank(text: &str) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}
