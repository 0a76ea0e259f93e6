//! For an application's own tests: a migrated database, and jobs that fire when the test says so.
//!
//! ```
//! # #[tokio::main] async fn main() -> pgchime::HandlerResult {
//! use pgchime::testing::TestDatabase;
//! use pgchime::{Context, RunStatus};
//!
//! let db = TestDatabase::start().await?;
//! db.client().batch_execute("SELECT chime.schedule('daily', '@daily', 'report', kind => 'handler')").await?;
//! let report = |ctx: Context, (): ()| async move {
//!     ctx.output(ctx.scheduled_for.date_naive());
//!     Ok(())
//! };
//! let _node = db.node().handler("report", report).start().await?;
//!
//! let run = db.fire("daily", "2028-02-29T00:00:00Z".parse()?).await?;
//! assert_eq!((run.status, run.output.as_deref()), (RunStatus::Succeeded, Some("2028-02-29")));
//! # Ok(()) }
//! ```

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::OnceCell;
use tokio_postgres::Client;

use crate::connect::{Environment, PrivateServer, Target};
use crate::store::{Error, Result, migrate};
use crate::{Node, NodeBuilder};

#[cfg(feature = "testcontainers")]
mod container;
mod fire;

pub use fire::FinishedRun;

const TEMPLATE: &str = "pgchime_template";

/// A database of one test's own, with the `chime` schema installed. It is removed when dropped.
pub struct TestDatabase {
    url: String,
    client: Client,
    /// Removes the database when dropped.
    _home: Box<dyn Send + Sync>,
}

impl TestDatabase {
    /// Creates a database on a [`PrivateServer`], which the process's tests share and which ends with the process.
    /// It needs no Docker.
    pub async fn start() -> Result<Self> {
        static SERVER: OnceCell<PrivateServer> = OnceCell::const_new();
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let server = SERVER.get_or_try_init(start_server).await?;
        let name = format!("test_{}", NEXT.fetch_add(1, Relaxed));
        administer(server, &format!("CREATE DATABASE {name} TEMPLATE {TEMPLATE}")).await?;
        let url = server.url(&name) + "?sslmode=disable";
        Ok(Self { _home: Box::new(Removal { server, name }), client: connect(&url).await?, url })
    }

    /// The superuser's URL, for the application under test.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// A connection, for setting up and for assertions.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// A node for this database that starts no scheduled slot, so that only [`fire`](Self::fire) runs jobs.
    pub fn node(&self) -> NodeBuilder {
        Node::builder(&self.url).manual_only(true)
    }
}

impl fmt::Debug for TestDatabase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TestDatabase").finish_non_exhaustive()
    }
}

async fn start_server() -> Result<PrivateServer> {
    let builder = PrivateServer::builder().tcp(true).setting("fsync", "off").setting("max_connections", 500);
    let server = builder.start().await.map_err(|error| Error::Refused(error.to_string()))?;
    administer(&server, &format!("CREATE DATABASE {TEMPLATE}")).await?;
    migrate::apply(&connect(&server.url(TEMPLATE)).await?).await?;
    Ok(server)
}

/// A developer's `PG*` variables are meant for another server.
async fn connect(url: &str) -> Result<Client> {
    Ok(Target::parse_in(url, &Environment::default())?.connect().await?)
}

async fn administer(server: &PrivateServer, sql: &str) -> Result<()> {
    Ok(connect(&server.url("postgres")).await?.batch_execute(sql).await?)
}

struct Removal {
    server: &'static PrivateServer,
    name: String,
}

impl Drop for Removal {
    fn drop(&mut self) {
        let (server, sql) = (self.server, format!("DROP DATABASE {} WITH (FORCE)", self.name));
        // The test's runtime is about to end. What this misses goes with the server.
        std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.map(|runtime| runtime.block_on(administer(server, &sql)))
        });
    }
}
