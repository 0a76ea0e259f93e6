//! A PostgreSQL server that belongs to this process.

mod account;
mod binaries;
mod cluster;
mod download;
mod error;
mod folder;
mod watchdog;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::unistd::Uid;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use self::cluster::{AT_ONCE, CLEANLY, Cluster};
pub use self::error::PrivateServerError;
use self::error::{Attempting, Result};
use super::Environment;

const SUPERUSER: &str = "postgres";

/// A PostgreSQL server for development and tests, which admits no other local user.
///
/// It belongs to no runtime or thread, so it can live in a `static`. It stops when dropped, or when the
/// process ends in any way, and a temporary one then removes its folder.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use pgchime::connect::{PrivateServer, Target};
///
/// let server = PrivateServer::builder().setting("fsync", "off").start().await?;
/// let client = Target::parse(&server.url("postgres"))?.connect().await?;
/// client.batch_execute("CREATE TABLE notes (body text)").await?;
/// # Ok(()) }
/// ```
pub struct PrivateServer(Arc<Cluster>);

/// How to start a [`PrivateServer`].
#[derive(Default)]
#[must_use]
pub struct PrivateServerBuilder {
    folder: Option<PathBuf>,
    settings: Vec<(String, String)>,
    tcp: bool,
    primary: Option<Arc<Cluster>>,
}

impl PrivateServerBuilder {
    /// Keeps the server in this folder between starts, in place of a temporary one. The folder must be
    /// new, empty, or from an earlier start.
    pub fn data_dir(mut self, path: impl Into<PathBuf>) -> Self {
        self.folder = Some(path.into());
        self
    }

    /// Sets a server setting, such as `max_connections`.
    pub fn setting(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.settings.push((name.into(), value.to_string()));
        self
    }

    /// Also listens on a free port of 127.0.0.1, which the URLs then use. The port is kept across restarts.
    pub fn tcp(mut self, tcp: bool) -> Self {
        self.tcp = tcp;
        self
    }

    /// Makes this server a streaming standby of a running one, with that one's settings and passwords.
    pub fn standby_of(mut self, primary: &PrivateServer) -> Self {
        self.primary = Some(primary.0.clone());
        self
    }

    /// Starts the server, and returns once it accepts connections.
    pub async fn start(self) -> Result<PrivateServer> {
        blocking(|| Cluster::launch(self)).await.map(|cluster| PrivateServer(Arc::new(cluster)))
    }
}

impl PrivateServer {
    /// By default: a temporary folder, a Unix socket only, and PostgreSQL's own, durable, settings.
    pub fn builder() -> PrivateServerBuilder {
        PrivateServerBuilder::default()
    }

    /// Where `pgchime dev` keeps its server: `~/.local/share/pgchime/dev`, or for root, whose home the
    /// server's user cannot reach, `/var/lib/pgchime/dev`.
    pub fn default_data_dir() -> PathBuf {
        let environment = Environment::current();
        let of_user = environment
            .get("XDG_DATA_HOME")
            .map(PathBuf::from)
            .or_else(|| environment.in_home(".local/share"));
        of_user
            .filter(|_| !Uid::effective().is_root())
            .unwrap_or_else(|| "/var/lib".into())
            .join("pgchime/dev")
    }

    /// The superuser's URL for a database, for psql or [`Target::parse`](super::Target::parse).
    /// It has no query, so parameters can be added after a `?`.
    pub fn url(&self, database: &str) -> String {
        self.url_as(SUPERUSER, &self.0.password, database)
    }

    /// The URL for another role.
    pub fn url_as(&self, role: &str, password: &str, database: &str) -> String {
        const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
        let host = if self.0.tcp { "127.0.0.1".into() } else { self.0.socket_folder.to_string_lossy() };
        let [role, password, host, database] =
            [role, password, &host, database].map(|part| utf8_percent_encode(part, RESERVED));
        format!("postgresql://{role}:{password}@{host}:{}/{database}", self.0.port)
    }

    /// The TCP port, which is also the number in the socket's name.
    pub fn port(&self) -> u16 {
        self.0.port
    }

    /// PostgreSQL's data folder, with `pg_hba.conf`: `data` inside the server's folder.
    pub fn data_dir(&self) -> &Path {
        &self.0.folder.data
    }

    /// The folder of the Unix socket.
    pub fn socket_dir(&self) -> &Path {
        &self.0.socket_folder
    }

    /// The folder with this server's `psql`, `pg_dump` and other programs.
    pub fn bin_dir(&self) -> &Path {
        &self.0.bin
    }

    /// The server's log.
    pub fn log_file(&self) -> PathBuf {
        self.0.folder.log_path()
    }

    /// The process id of the server, unless it is stopped.
    pub fn pid(&self) -> Option<u32> {
        self.0.pid()
    }

    /// Ends all sessions and shuts down cleanly.
    pub async fn stop(&self) -> Result<()> {
        self.act(|cluster| cluster.stop(CLEANLY)).await
    }

    /// Stops at once, with no checkpoint, so that [`restart`](Self::restart) goes through crash recovery.
    pub async fn crash(&self) -> Result<()> {
        self.act(|cluster| cluster.stop(AT_ONCE)).await
    }

    /// Stops the server if it is running, and starts it at the same URL.
    pub async fn restart(&self) -> Result<()> {
        self.act(Cluster::restart).await
    }

    /// Makes a standby writable.
    pub async fn promote(&self) -> Result<()> {
        self.act(|cluster| cluster.control(&["promote"], "promote the server")).await
    }

    async fn act(&self, action: fn(&Cluster) -> Result<()>) -> Result<()> {
        let cluster = self.0.clone();
        blocking(move || action(&cluster)).await
    }
}

impl fmt::Debug for PrivateServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PrivateServer").field("data_dir", &self.data_dir()).field("pid", &self.pid()).finish()
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.attempting("control the private server")?
}
