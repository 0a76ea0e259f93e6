//! A node's capacity for `agent` jobs.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::NodeBuilder;
use super::builder::Config;
use super::term::Capacity;
use crate::connect::Target;
use crate::kinds::agent::{AgentKind, AgentSettings};
use crate::store::Error;

impl NodeBuilder {
    /// The model and the tools for `agent` jobs. Without a model the node runs none.
    pub fn agents(mut self, settings: AgentSettings) -> Self {
        self.config.agents = settings;
        self
    }
}

impl Config {
    /// `None` without a model.
    pub(super) fn agent_capacity(&self, target: &Target) -> Result<Option<Capacity>, Error> {
        let places = self.agents.concurrency.unwrap_or(8);
        if !(1..=10_000).contains(&places) {
            return Err(Error::Refused(format!(
                "an agent concurrency of {places} is out of range. Use between 1 and 10000."
            )));
        }
        let kind =
            AgentKind::new(&self.agents, target, &self.kinds.http, self.mailer()?).map_err(Error::Refused)?;
        Ok(kind.map(|kind| Capacity { kind: Arc::new(kind), places: Arc::new(Semaphore::new(places)) }))
    }
}
