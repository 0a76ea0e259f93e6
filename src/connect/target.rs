//! Where to connect and as whom.

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use tokio_postgres::Config;
use tokio_postgres::config::{ChannelBinding, SslNegotiation};

use super::cancel::Peers;
use super::parameters::{Credentials, Parameters};
use super::tls::Tls;
use super::{ConnectError, Environment};

/// Where builds of libpq look for a socket when no host is given.
const SOCKET_FOLDERS: [&str; 3] = ["/var/run/postgresql", "/run/postgresql", "/tmp"];

/// A parsed connection string. Cheap to clone, and never shows its password.
///
/// ```
/// let target = pgchime::connect::Target::parse("postgres://app:secret@db.example.com:5432/shop")?;
/// assert_eq!(target.to_string(), "app@db.example.com:5432/shop");
/// # Ok::<(), pgchime::connect::ConnectError>(())
/// ```
#[derive(Clone)]
pub struct Target {
    pub(super) route: Arc<Route>,
    pub(super) tls: Arc<Tls>,
    pub(super) passfile: Option<Arc<Path>>,
    pub(super) application_name: Arc<str>,
    user: Arc<str>,
    password: Option<Arc<str>>,
    database: Arc<str>,
}

/// What every target derived from one connection string shares.
pub(super) struct Route {
    pub(super) hosts: Vec<Host>,
    pub(super) wanted: Wanted,
    pub(super) shuffle: bool,
    /// The host that was last writable is tried first, so a dead one costs its deadline only once.
    pub(super) first_host: AtomicUsize,
    pub(super) peers: Peers,
    pub(super) deadline: Duration,
    /// Socket and start-up options, without host or login.
    pub(super) config: Config,
}

#[derive(Clone, PartialEq)]
pub(super) struct Host {
    /// A host name, an address or a socket's folder.
    pub(super) name: String,
    pub(super) address: Option<IpAddr>,
    pub(super) port: u16,
}

/// The kind of server to settle on: `target_session_attrs`, or the default for several hosts.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Wanted {
    Any,
    ReadWrite,
    ReadOnly,
    Primary,
    Standby,
    PreferStandby,
    PreferWritable,
}

impl Target {
    /// Reads a URL or `key=value` pairs. The `PG*` variables and `.pgpass` fill in what is absent,
    /// so an empty string means the variables alone.
    pub fn parse(text: &str) -> Result<Self, ConnectError> {
        Self::parse_in(text, &Environment::current())
    }

    /// As [`parse`](Self::parse), but a password or client certificate comes from `text` alone.
    pub fn parse_isolated(text: &str) -> Result<Self, ConnectError> {
        Self::parse_isolated_in(text, &Environment::current())
    }

    /// As [`parse`](Self::parse), with other variables than the process's.
    pub fn parse_in(text: &str, environment: &Environment) -> Result<Self, ConnectError> {
        Self::build(text, environment, Credentials::Inherited).map_err(ConnectError::invalid)
    }

    /// As [`parse_isolated`](Self::parse_isolated), with other variables than the process's.
    pub fn parse_isolated_in(text: &str, environment: &Environment) -> Result<Self, ConnectError> {
        Self::build(text, environment, Credentials::Isolated).map_err(ConnectError::invalid)
    }

    fn build(text: &str, environment: &Environment, credentials: Credentials) -> Result<Self, String> {
        let parameters = Parameters::read(text, environment, credentials)?;
        let user = parameters.text("user").map(str::to_owned).or_else(|| environment.user_name());
        let user = user.ok_or("it names no user; add one, or set PGUSER")?;
        let passfile = parameters.path("passfile").or_else(|| parameters.default_credential(".pgpass"));
        Ok(Self {
            route: Arc::new(Route::new(&parameters)?),
            tls: Arc::new(Tls::new(&parameters)?),
            passfile: passfile.map(PathBuf::into),
            application_name: parameters.text("application_name").unwrap_or("pgchime").into(),
            password: parameters.password().map(Arc::from),
            database: parameters.text("dbname").unwrap_or(&user).into(),
            user: user.into(),
        })
    }

    /// The same login, in another database of the server.
    #[must_use]
    pub fn with_database(&self, database: &str) -> Self {
        Self { database: database.into(), ..self.clone() }
    }

    /// The same login, under another name in `pg_stat_activity`.
    #[must_use]
    pub fn with_application_name(&self, name: &str) -> Self {
        Self { application_name: name.into(), ..self.clone() }
    }

    /// A login as `role`, without this target's password or client certificate. The password is looked up
    /// in `.pgpass` at each connection.
    #[must_use]
    pub fn as_role(&self, role: &str) -> Self {
        Self { user: role.into(), password: None, tls: self.tls.without_identity(), ..self.clone() }
    }

    /// The role that logs in.
    pub fn user(&self) -> &str {
        &self.user
    }

    /// The database's name.
    pub fn database(&self) -> &str {
        &self.database
    }

    /// The password from the string or `PGPASSWORD`, for redaction. One in `.pgpass` is never kept.
    pub fn password(&self) -> Option<&str> {
        self.password.as_deref()
    }
}

impl Route {
    fn new(parameters: &Parameters<'_>) -> Result<Self, String> {
        let hosts = read_hosts(parameters)?;
        let wanted = parameters.choice(
            "target_session_attrs",
            &[
                ("any", Wanted::Any),
                ("read-write", Wanted::ReadWrite),
                ("read-only", Wanted::ReadOnly),
                ("primary", Wanted::Primary),
                ("standby", Wanted::Standby),
                ("prefer-standby", Wanted::PreferStandby),
            ],
        )?;
        let shuffle = parameters.choice("load_balance_hosts", &[("disable", false), ("random", true)])?;
        let seconds = match parameters.number("connect_timeout", 10)? {
            0 => u32::MAX,
            seconds => seconds,
        };
        Ok(Self {
            wanted: wanted.unwrap_or(if hosts.len() > 1 { Wanted::PreferWritable } else { Wanted::Any }),
            hosts,
            shuffle: shuffle.unwrap_or(false),
            first_host: AtomicUsize::new(0),
            peers: Peers::default(),
            deadline: Duration::from_secs(seconds.into()),
            config: read_config(parameters)?,
        })
    }
}

fn read_hosts(parameters: &Parameters<'_>) -> Result<Vec<Host>, String> {
    let (names, addresses, ports) =
        (parameters.list("host"), parameters.list("hostaddr"), parameters.list("port"));
    let count = names.len().max(addresses.len()).max(1);
    if !names.is_empty() && !addresses.is_empty() && names.len() != addresses.len() {
        return Err(format!(
            "it has {} hosts and {} hostaddr values; give one for each",
            names.len(),
            addresses.len()
        ));
    }
    if ports.len() > 1 && ports.len() != count {
        return Err(format!(
            "it has {} ports for {count} hosts; give one port, or one for each",
            ports.len()
        ));
    }
    let read_host = |index: usize| {
        let [name, address, port] =
            [names.get(index), addresses.get(index), ports.get(index).or(ports.first())]
                .map(|value| value.copied().filter(|value| !value.is_empty()));
        // The value is not quoted: in a URL that lacks its host, the password stands where the port would.
        let port = port.map_or(Some(5432), |port| port.parse().ok().filter(|&port| port != 0));
        let port = port.ok_or("the port is not a number from 1 to 65535; write user:password@host:port")?;
        let name = name.or(address).map_or_else(|| default_host(port), str::to_owned);
        let address =
            address.map(|text| text.parse().map_err(|_| format!("hostaddr {text:?} is not an IP address")));
        Ok(Host { name, address: address.transpose()?, port })
    };
    (0..count).map(read_host).collect()
}

fn default_host(port: u16) -> String {
    let has_socket = |folder: &&str| Path::new(folder).join(format!(".s.PGSQL.{port}")).exists();
    let usual = if cfg!(target_os = "linux") { SOCKET_FOLDERS[0] } else { "/tmp" };
    SOCKET_FOLDERS.into_iter().find(has_socket).unwrap_or(usual).to_owned()
}

fn read_config(parameters: &Parameters<'_>) -> Result<Config, String> {
    let mut config = Config::new();
    // The system's defaults take two hours to notice a peer that is gone; these take about 25 seconds.
    let or_default =
        |key, default: u32| parameters.number(key, default).map(|n| if n == 0 { default } else { n });
    config
        .keepalives(parameters.number("keepalives", 1u32)? != 0)
        .keepalives_idle(Duration::from_secs(or_default("keepalives_idle", 10)?.into()))
        .keepalives_interval(Duration::from_secs(or_default("keepalives_interval", 5)?.into()))
        .keepalives_retries(or_default("keepalives_count", 3)?)
        .tcp_user_timeout(Duration::from_millis(parameters.number("tcp_user_timeout", 25_000u32)?.into()));
    if let Some(options) = parameters.text("options") {
        config.options(options);
    }
    let bindings = [
        ("disable", ChannelBinding::Disable),
        ("prefer", ChannelBinding::Prefer),
        ("require", ChannelBinding::Require),
    ];
    config
        .channel_binding(parameters.choice("channel_binding", &bindings)?.unwrap_or(ChannelBinding::Prefer));
    let negotiations = [("postgres", SslNegotiation::Postgres), ("direct", SslNegotiation::Direct)];
    config.ssl_negotiation(parameters.choice("sslnegotiation", &negotiations)?.unwrap_or_default());
    parameters.choice("gssencmode", &[("disable", ()), ("prefer", ())])?;
    Ok(config)
}

impl Host {
    pub(super) fn is_socket(&self) -> bool {
        self.address.is_none() && self.name.starts_with('/')
    }

    /// The names under which `.pgpass` may list this host.
    pub(super) fn passfile_names(&self) -> Vec<&str> {
        let is_default_socket = SOCKET_FOLDERS.contains(&self.name.as_str());
        std::iter::once(self.name.as_str()).chain(is_default_socket.then_some("localhost")).collect()
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, port, .. } = self;
        if name.contains(':') && !self.is_socket() {
            write!(f, "[{name}]:{port}")
        } else {
            write!(f, "{name}:{port}")
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts: Vec<_> = self.route.hosts.iter().map(Host::to_string).collect();
        write!(f, "{}@{}/{}", self.user, hosts.join(","), self.database)
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Target({self})")
    }
}
