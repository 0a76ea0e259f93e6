//! Registering an application's handlers with a node.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

use super::NodeBuilder;
use super::term::Capacity;
use crate::kinds::handler::{Context, Handler, HandlerKind, HandlerResult, Sessions};
use crate::kinds::sql::SqlKind;
use crate::store::{Error, Result};

pub(super) struct Handlers {
    registered: Vec<(String, Handler)>,
    concurrency: usize,
    connections: usize,
}

impl Default for Handlers {
    fn default() -> Self {
        Self { registered: Vec::new(), concurrency: 1024, connections: 16 }
    }
}

impl NodeBuilder {
    /// Registers the function that runs jobs with kind `handler` and this name as their `command`.
    ///
    /// The job's `task_data.args` are decoded into the second parameter, and args that do not fit fail the run.
    /// Use `()` for a job without any. An error or a panic fails that run only.
    ///
    /// Handlers are polled on threads of their own, within the runtime that called [`start`](Self::start),
    /// so one that blocks holds up neither other runs nor the application.
    pub fn handler<Args, Work>(
        mut self,
        name: &str,
        handler: impl Fn(Context, Args) -> Work + Send + Sync + 'static,
    ) -> Self
    where
        Args: DeserializeOwned,
        Work: Future<Output = HandlerResult> + Send + 'static,
    {
        self.config.handlers.registered.push((name.trim().to_owned(), Handler::new(handler)));
        self
    }

    /// How many handler runs the node has in progress at once. 1,024 by default.
    pub fn handler_concurrency(mut self, runs: usize) -> Self {
        self.config.handlers.concurrency = runs;
        self
    }

    /// How many connections handlers may hold through [`Context::transaction`]. They are opened on demand, and
    /// further handlers wait their turn. 16 by default.
    pub fn handler_connections(mut self, connections: usize) -> Self {
        self.config.handlers.connections = connections;
        self
    }
}

impl Handlers {
    pub(super) fn names(&self) -> Vec<String> {
        self.registered.iter().map(|(name, _)| name.clone()).collect()
    }

    pub(super) fn check(&self) -> Result<()> {
        let mut names = self.names();
        names.sort();
        let refusal = if names.first().is_some_and(String::is_empty) {
            "a handler's name is empty. Give the name that its jobs have as their command.".to_owned()
        } else if let Some([name, _]) = names.array_windows().find(|[name, next]| name == next) {
            format!("two handlers are named \"{name}\". Give each a name of its own.")
        } else if !(1..=1_000_000).contains(&self.concurrency) {
            format!(
                "a handler concurrency of {} is out of range. Use between 1 and 1000000.",
                self.concurrency
            )
        } else if !(1..=10_000).contains(&self.connections) {
            format!("{} handler connections is out of range. Use between 1 and 10000.", self.connections)
        } else {
            return Ok(());
        };
        Err(Error::Refused(refusal))
    }

    /// `None` for a node without handlers.
    pub(super) fn capacity(&self, sql: &SqlKind) -> Option<Capacity> {
        (!self.registered.is_empty()).then(|| {
            let sessions = Sessions::new(sql.store.clone(), self.connections, sql.tag_class, sql.patience);
            let kind = HandlerKind::new(BTreeMap::from_iter(self.registered.clone()), sessions);
            Capacity { kind: Arc::new(kind), places: Arc::new(Semaphore::new(self.concurrency)) }
        })
    }
}
