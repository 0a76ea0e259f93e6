//! Opening a connection: the choice of host, the deadline, and the fallbacks of `sslmode`.

use std::net::IpAddr;
use std::sync::atomic::Ordering;
use std::time::Duration;

use rand::seq::SliceRandom;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_postgres::config::SslMode;
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres::{Client, Config, SimpleQueryMessage, Socket};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::error::{Failure, Kind};
use super::passfile::{Login, find_password};
use super::target::{Host, Wanted};
use super::{ConnectError, Target, describe};

/// The half of a connection that does the I/O. Await it, or call `poll_message` for notices and notifications.
pub type Connection =
    tokio_postgres::Connection<Socket, <MakeRustlsConnect as MakeTlsConnect<Socket>>::Stream>;

pub(super) struct Opened {
    pub(super) client: Client,
    pub(super) connection: Connection,
    /// Whether the server is of the kind that is wanted, and not a second choice.
    pub(super) suits: bool,
}

impl Target {
    /// Connects, and leaves driving the [`Connection`] to the caller.
    pub async fn open(&self) -> Result<(Client, Connection), ConnectError> {
        self.choose_host().await.map(|opened| (opened.client, opened.connection))
    }

    /// Connects, and drives the connection in a task until the client is dropped.
    pub async fn connect(&self) -> Result<Client, ConnectError> {
        let (client, connection) = self.open().await?;
        drive(connection);
        Ok(client)
    }

    pub(super) async fn choose_host(&self) -> Result<Opened, ConnectError> {
        let route = &*self.route;
        let mut hosts: Vec<_> = route.hosts.iter().enumerate().collect();
        hosts.rotate_left(route.first_host.load(Ordering::Relaxed));
        if route.shuffle {
            hosts.shuffle(&mut rand::rng());
        }
        let mut failures = Vec::new();
        let mut second_choice = None;
        for (index, host) in hosts {
            // Boxed, so that callers' futures do not each carry the handshake's buffers.
            let failure = match within(route.deadline, Box::pin(self.open_host(host))).await {
                Ok(opened) if opened.suits => {
                    if matches!(route.wanted, Wanted::PreferWritable | Wanted::ReadWrite | Wanted::Primary) {
                        route.first_host.store(index, Ordering::Relaxed);
                    }
                    return Ok(opened);
                }
                Ok(opened) => {
                    second_choice.get_or_insert(opened);
                    route.wanted.mismatch()
                }
                Err(failure) => failure,
            };
            // As in libpq, a refused login is not repeated on the other hosts.
            let refused = failure.kind == Kind::Permanent;
            failures.push((host, failure));
            if refused {
                break;
            }
        }
        // A primary that is only busy, or refuses us, is no reason to settle for a standby.
        let others_are_down = failures.iter().all(|(_, failure)| failure.kind == Kind::Unavailable);
        let may_settle = route.wanted == Wanted::PreferStandby
            || route.wanted == Wanted::PreferWritable && others_are_down;
        second_choice.filter(|_| may_settle).ok_or_else(|| ConnectError::connecting(self, &failures))
    }

    async fn open_host(&self, host: &Host) -> Result<Opened, Failure> {
        let mut config = self.route.config.clone();
        config.host(&host.name).port(host.port).user(self.user()).dbname(self.database());
        config.application_name(&*self.application_name);
        let no_password = self.password_for(host).await.map(|password| config.password(password)).err();
        let no_password = no_password.as_deref();

        let (client, mut connection) = if host.is_socket() {
            let opened = self.log_in(&mut config, SslMode::Disable, no_password).await?;
            self.route.peers.record(host, None);
            opened
        } else {
            self.open_tcp(host, &config, no_password).await?
        };
        let suits = self.route.wanted.is_met_by(&client, &mut connection).await?;
        Ok(Opened { client, connection, suits })
    }

    async fn password_for(&self, host: &Host) -> Result<String, String> {
        if let Some(password) = self.password() {
            return Ok(password.to_owned());
        }
        let path = self.passfile.as_ref().ok_or("no password file applies")?;
        let hosts = &host.passfile_names();
        find_password(path, &Login { hosts, port: host.port, database: self.database(), user: self.user() })
            .await
    }

    /// Tries the host's addresses until one answers. The driver would go on after a refused login,
    /// and report only the last address's error.
    async fn open_tcp(
        &self,
        host: &Host,
        config: &Config,
        no_password: Option<&str>,
    ) -> Result<(Client, Connection), Failure> {
        let addresses = resolve(host).await?;
        let mut outcome = Err(unresolved("it has no address"));
        for &address in &addresses {
            let mut config = config.clone();
            config.hostaddr(address);
            if addresses.len() > 1 {
                config.connect_timeout(self.route.deadline / addresses.len().min(4) as u32);
            }
            outcome = self.negotiate(&mut config, no_password).await;
            if outcome.is_ok() {
                self.route.peers.record(host, Some(address));
            }
            if !matches!(outcome, Err(Failure { kind: Kind::Unavailable, .. })) {
                break;
            }
        }
        outcome
    }

    async fn negotiate(
        &self,
        config: &mut Config,
        no_password: Option<&str>,
    ) -> Result<(Client, Connection), Failure> {
        let (first, second) = self.tls.attempts();
        let declined = match self.log_in(config, first, no_password).await {
            Err(failure) if failure.kind == Kind::Declined => failure,
            outcome => return outcome,
        };
        if let Some(second) = second {
            match self.log_in(config, second, no_password).await {
                Err(failure) if failure.kind == Kind::Declined => {}
                outcome => return outcome,
            }
        }
        self.tls.forget().await;
        Err(declined)
    }

    async fn log_in(
        &self,
        config: &mut Config,
        mode: SslMode,
        no_password: Option<&str>,
    ) -> Result<(Client, Connection), Failure> {
        let connector = self.tls.connector(mode).await.map_err(Failure::permanent)?;
        config.ssl_mode(mode).connect(connector).await.map_err(|error| Failure::explain(&error, no_password))
    }
}

impl Wanted {
    /// Asks the server, because a pooler replays start-up parameters from before a failover.
    async fn is_met_by(self, client: &Client, connection: &mut Connection) -> Result<bool, Failure> {
        const READ_ONLY: &str = "SELECT pg_catalog.current_setting('transaction_read_only')::boolean";
        const STANDBY: &str = "SELECT pg_catalog.pg_is_in_recovery()";
        let (question, answer) = match self {
            Self::Any => return Ok(true),
            Self::ReadWrite | Self::PreferWritable => (READ_ONLY, "f"),
            Self::ReadOnly => (READ_ONLY, "t"),
            Self::Primary => (STANDBY, "f"),
            Self::Standby | Self::PreferStandby => (STANDBY, "t"),
        };
        let messages = tokio::select! {
            messages = client.simple_query(question) => messages.map_err(|error| Failure::explain(&error, None))?,
            _ = connection => return Err(Failure::new(Kind::Unavailable, "the connection was lost", "try again shortly")),
        };
        Ok(messages
            .iter()
            .any(|message| matches!(message, SimpleQueryMessage::Row(row) if row.get(0) == Some(answer))))
    }

    fn mismatch(self) -> Failure {
        let cause = match self {
            Self::Any | Self::ReadWrite | Self::PreferWritable => "the server is read-only",
            Self::ReadOnly => "the server is not read-only",
            Self::Primary => "the server is a standby",
            Self::Standby | Self::PreferStandby => "the server is not a standby",
        };
        Failure::new(Kind::Unavailable, cause, "list another host, or change target_session_attrs")
    }
}

async fn resolve(host: &Host) -> Result<Vec<IpAddr>, Failure> {
    if let Some(address) = host.address {
        return Ok(vec![address]);
    }
    let found = tokio::net::lookup_host((host.name.as_str(), host.port)).await.map_err(unresolved)?;
    Ok(found.map(|address| address.ip()).collect())
}

fn unresolved(cause: impl std::fmt::Display) -> Failure {
    Failure::new(Kind::Unavailable, format!("the host's name is not known ({cause})"), "check its spelling")
}

pub(super) async fn within<T>(
    deadline: Duration,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    timeout(deadline, work).await.unwrap_or_else(|_| Err(Failure::timed_out(deadline)))
}

/// The client's next call reports a broken connection, so here it is only worth a debug line.
pub(super) fn drive(connection: Connection) -> JoinHandle<()> {
    tokio::spawn(async move {
        if let Err(error) = connection.await {
            tracing::debug!("connection ended: {}", describe(&error));
        }
    })
}
