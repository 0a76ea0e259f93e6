//! Migrations and the scheduler's queries.
//!
//! Every query is one unnamed statement in a transaction of its own. So it works through a transaction
//! pooler, and a node that freezes between two of them holds no lock.

use std::time::Duration;

use deadpool_postgres::{Object, Pool, PoolError};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Row};

use crate::connect::Target;

#[cfg(feature = "agent")]
mod agents;
mod alerts;
mod changes;
pub(crate) mod checkup;
mod definition;
mod endings;
mod error;
pub(crate) mod evidence;
#[cfg(feature = "cli")]
pub(crate) mod export;
pub(crate) mod gaps;
mod grants;
#[cfg(feature = "cli")]
pub(crate) mod import;
mod job_list;
mod jobs;
mod json;
mod leases;
pub(crate) mod migrate;
mod nodes;
#[cfg(feature = "web")]
pub(crate) mod overview;
mod progress;
pub(crate) mod repair;
mod request_error;
mod retention;
mod run_feed;
mod runs;
mod starts;
pub(crate) mod transcripts;
mod values;

#[cfg(feature = "agent")]
pub(crate) use agents::SentMail;
pub(crate) use alerts::{Alert, Delivery, Destination, Endpoint};
pub(crate) use changes::Position;
pub(crate) use definition::{JobPatch, read_time};
pub(crate) use endings::{Ending, Unreported};
pub use error::Error;
pub(crate) use grants::Grant;
pub(crate) use job_list::{DEFAULT_PAGE_SIZE, JobFilter, JobPage, JobState, JobSummary, MAX_PAGE_SIZE};
pub(crate) use jobs::{Job, JobChange, JobRef};
pub(crate) use json::Json;
pub(crate) use leases::{Beat, Pulse, Registration};
pub(crate) use nodes::LiveNode;
pub(crate) use progress::Cursor;
pub(crate) use request_error::{Answer, ErrorKind, RequestError};
pub(crate) use run_feed::RunFeed;
pub(crate) use runs::{Progress, Run, RunFilter};
pub(crate) use starts::{Offer, Slot, StartedRun};
pub(crate) use values::Interval;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;
pub(crate) type Params<'a> = [(&'a (dyn ToSql + Sync), Type)];

/// A pool of connections for our own queries. Jobs never get one of them.
#[derive(Clone)]
pub(crate) struct Store {
    target: Target,
    pool: Pool,
    /// How long a query may take before its connection counts as dead. A silent socket never says so.
    patience: Duration,
}

impl Store {
    pub(crate) fn new(target: &Target, connections: usize, patience: Duration) -> Self {
        Self { target: target.clone(), pool: target.pool(connections), patience }
    }

    pub(crate) fn target(&self) -> &Target {
        &self.target
    }

    pub(crate) async fn query(&self, sql: &str, params: &Params<'_>) -> Result<Vec<Row>> {
        let checkout = self.checkout().await?;
        checkout.finish(checkout.query_typed(sql, params)).await
    }

    /// For a query that returns exactly one row.
    pub(crate) async fn query_one(&self, sql: &str, params: &Params<'_>) -> Result<Row> {
        let checkout = self.checkout().await?;
        checkout.finish(checkout.query_typed_one(sql, params)).await
    }

    /// Fails, saying what to do, unless the schema is the one that this build needs.
    pub(crate) async fn require_schema(&self) -> Result<()> {
        let checkout = self.checkout().await?;
        checkout.finish(async { Ok(migrate::require_latest(&checkout).await) }).await?
    }

    async fn checkout(&self) -> Result<Checkout<'_>> {
        let deadline = tokio::time::Instant::now() + self.patience;
        let client = loop {
            let error = match self.pool.get().await {
                Ok(client) => break client,
                Err(PoolError::Backend(error)) => Error::from(error),
                Err(other) => Error::Refused(other.to_string()),
            };
            // At max_connections, one of our own connections may come free sooner than the server has room.
            if !error.is_busy() || self.pool.status().size == 0 || tokio::time::Instant::now() > deadline {
                return Err(error);
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        };
        let is_new = Object::metrics(&client).recycle_count == 0;
        let checkout = Checkout { store: self, client: Some(client), reusable: false.into() };
        if is_new {
            checkout.finish(checkout.batch_execute(USE_READ_COMMITTED)).await?;
        }
        Ok(checkout)
    }
}

/// Our functions lock and then count, which needs a fresh snapshot for each statement. The setting is left
/// alone where it is right already, because behind a pooler it would reach other clients.
const USE_READ_COMMITTED: &str = "SELECT pg_catalog.set_config('default_transaction_isolation', 'read committed', false)
                                  WHERE pg_catalog.current_setting('default_transaction_isolation') <> 'read committed'";

/// Closes a connection whose query was abandoned, so that the next query does not queue behind it.
struct Checkout<'a> {
    store: &'a Store,
    client: Option<Object>,
    reusable: std::sync::atomic::AtomicBool,
}

impl Checkout<'_> {
    async fn finish<T>(&self, query: impl Future<Output = Result<T, tokio_postgres::Error>>) -> Result<T> {
        use std::sync::atomic::Ordering::Relaxed;
        self.reusable.store(false, Relaxed);
        let Ok(result) = tokio::time::timeout(self.store.patience, query).await else {
            let (target, token) = (self.store.target.clone(), self.cancel_token());
            tokio::spawn(async move { target.cancel(&token).await });
            // Whatever silenced this socket has likely silenced its idle siblings.
            self.store.pool.retain(|_, _| false);
            return Err(Error::Timeout(self.store.patience));
        };
        // A server that has become a standby is not the one to ask again.
        let broken = |error: &tokio_postgres::Error| {
            error.code().is_none_or(|code| *code == SqlState::READ_ONLY_SQL_TRANSACTION)
        };
        self.reusable.store(!result.as_ref().is_err_and(broken), Relaxed);
        Ok(result?)
    }
}

impl std::ops::Deref for Checkout<'_> {
    type Target = Client;

    fn deref(&self) -> &Client {
        self.client.as_ref().expect("taken only on drop")
    }
}

impl Drop for Checkout<'_> {
    fn drop(&mut self) {
        if let Some(client) = self.client.take().filter(|_| !*self.reusable.get_mut()) {
            drop(Object::take(client));
        }
    }
}
