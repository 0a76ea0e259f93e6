use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{Core, Node, lifecycle};
use crate::connect::Target;
use crate::connect::mail::{MailSettings, Mailer};
use crate::store::Error;

/// The settings of a node. Each has the default and the meaning of the `pgchime run` flag of the same name.
#[must_use]
pub struct NodeBuilder {
    database_url: String,
    pub(super) config: Config,
}

pub(super) struct Config {
    pub name: String,
    pub labels: Vec<String>,
    pub environment: Option<String>,
    pub handlers: super::handlers::Handlers,
    pub migrate: bool,
    pub manual_only: bool,
    pub kinds: super::kind_settings::KindSettings,
    pub lease: Duration,
    pub reconcile_interval: Duration,
    pub shutdown_grace: Duration,
    pub sql_connections: usize,
    pub mail: MailSettings,
    pub ping: super::alerts::PingSettings,
    #[cfg(feature = "agent")]
    pub agents: crate::AgentSettings,
}

impl NodeBuilder {
    pub(super) fn new(database_url: String) -> Self {
        let host = nix::unistd::gethostname().unwrap_or_default();
        let config = Config {
            name: format!("{}-{}", host.to_string_lossy(), std::process::id()),
            labels: Vec::new(),
            environment: None,
            handlers: <_>::default(),
            migrate: true,
            manual_only: false,
            kinds: <_>::default(),
            lease: Duration::from_secs(10),
            reconcile_interval: Duration::from_secs(5),
            shutdown_grace: Duration::from_secs(30),
            sql_connections: 16,
            mail: MailSettings::default(),
            ping: <_>::default(),
            #[cfg(feature = "agent")]
            agents: <_>::default(),
        };
        Self { database_url, config }
    }

    /// The name in `chime.nodes` and `chime.runs`. It need not be unique. By default, host and process id.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.config.name = name.into();
        self
    }

    /// Adds a label, for jobs with `run_on`.
    pub fn label(mut self, label: &str) -> Self {
        self.config.labels.push(label.trim().to_lowercase());
        self
    }

    /// The first named node gives the database its environment. After that, a node with another name or none
    /// fires nothing, so a restored copy stays quiet until someone calls `chime.adopt`.
    pub fn environment(mut self, name: &str) -> Self {
        self.config.environment = Some(name.trim().to_lowercase()).filter(|name| !name.is_empty());
        self
    }

    /// Whether to install or upgrade the schema first. True by default.
    pub fn migrate(mut self, migrate: bool) -> Self {
        self.config.migrate = migrate;
        self
    }

    /// Run only what `run_now` and `backfill` ask for, and no scheduled slot: for tests.
    pub fn manual_only(mut self, manual_only: bool) -> Self {
        self.config.manual_only = manual_only;
        self
    }

    /// How long the node may be silent before its runs are taken over. 10 seconds by default.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.config.lease = lease;
        self
    }

    /// How often to check for edits that no notification announced. 5 seconds by default.
    pub fn reconcile_interval(mut self, interval: Duration) -> Self {
        self.config.reconcile_interval = interval;
        self
    }

    /// How long a stopping node lets its runs finish. 30 seconds by default.
    pub fn shutdown_grace(mut self, grace: Duration) -> Self {
        self.config.shutdown_grace = grace;
        self
    }

    /// How many connections SQL jobs may use. They are opened on demand. 16 by default.
    pub fn sql_connections(mut self, connections: usize) -> Self {
        self.config.sql_connections = connections;
        self
    }

    /// The server through which alerts and agents send mail, such as `smtps://user:password@host`, and the sender.
    pub fn smtp(mut self, url: &str, from: &str) -> Self {
        self.config.mail = MailSettings { smtp_url: Some(url.into()), from: Some(from.into()) };
        self
    }

    /// Connects, brings the schema up to date, and starts the node on the current tokio runtime.
    ///
    /// A database that cannot be reached is an error here. Once started, the node rides out any outage.
    /// Pointed at a standby, it starts and waits for the promotion.
    pub async fn start(self) -> Result<Node, Error> {
        self.config.check()?;
        self.config.handlers.check()?;
        let target = Target::parse(&self.database_url)?.with_application_name("pgchime");
        #[cfg(feature = "agent")]
        self.config.agent_capacity(&target)?;
        lifecycle::prepare_first(&target, &self.config).await?;

        let (drain, abort) = (CancellationToken::new(), CancellationToken::new());
        let core = Arc::new(Core {
            config: self.config,
            events: <_>::default(),
            health: <_>::default(),
            drain,
            abort,
        });
        let (end, ended) = watch::channel(None);
        let life = lifecycle::live(Arc::clone(&core), target);
        tokio::spawn(async move { end.send(Some(life.await)) });
        Ok(Node { _drain_on_drop: core.drain.clone().drop_guard(), core, ended })
    }
}

impl Config {
    /// `None` without `--smtp-url`.
    pub(super) fn mailer(&self) -> Result<Option<Mailer>, Error> {
        self.mail.mailer().map_err(|error| Error::Refused(error.to_string()))
    }

    fn check(&self) -> Result<(), Error> {
        self.mailer()?;
        self.ping.check()?;
        const DAY: Duration = Duration::from_secs(86_400);
        self.kinds.check()?;
        let durations = [
            ("lease", self.lease, Duration::from_millis(500)),
            ("reconcile interval", self.reconcile_interval, Duration::from_millis(10)),
            ("shutdown grace", self.shutdown_grace, Duration::ZERO),
        ];
        if let Some((name, value, least)) =
            durations.into_iter().find(|&(_, value, least)| value < least || value > 30 * DAY)
        {
            let (value, least) = (humantime::format_duration(value), humantime::format_duration(least));
            return Err(Error::Refused(format!(
                "a {name} of {value} is out of range. Use between {least} and 30 days."
            )));
        }
        if !(1..=10_000).contains(&self.sql_connections) {
            let count = self.sql_connections;
            return Err(Error::Refused(format!(
                "{count} SQL connections is out of range. Use between 1 and 10000."
            )));
        }
        Ok(())
    }
}
