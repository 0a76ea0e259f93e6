use std::time::Duration;

use anyhow::{Result, anyhow};
use pgchime::connect::{PrivateServer, Target, describe};
use tokio_postgres::types::FromSqlOwned;
use tokio_postgres::{Client, Row};

use super::clock::wait_for;

/// The ordinary role that pgchime, pgbench and every peer log in as.
pub(super) struct Login {
    pub password: String,
}

impl Login {
    pub(super) async fn create(admin: &Db) -> Result<Self> {
        let password = format!("{:032x}", rand::random::<u128>());
        admin
            .run(&format!("CREATE ROLE {} LOGIN PASSWORD '{password}' IN ROLE pg_checkpoint", Db::ROLE))
            .await?;
        Ok(Self { password })
    }

    pub(super) async fn create_database(&self, server: &PrivateServer, admin: &Db, name: &str) -> Result<Db> {
        admin.run(&format!("CREATE DATABASE {name} OWNER {}", Db::ROLE)).await?;
        let db = Db::connect(name, server.url_as(Db::ROLE, &self.password, name)).await?;
        db.run(
            "CREATE TABLE hits (n bigint, at timestamptz);
             CREATE TABLE ticks (n bigint, at timestamptz, slot timestamptz)",
        )
        .await?;
        Ok(db)
    }
}

/// A database, and the benchmark's own connection to it.
pub(crate) struct Db {
    pub name: String,
    pub url: String,
    /// The server process behind this connection, whose work is not the scheduler's.
    pub backend: i32,
    client: Client,
}

impl Db {
    pub(crate) const ROLE: &str = "bench";

    pub(crate) async fn connect(name: &str, url: String) -> Result<Self> {
        let client = Target::parse_isolated(&url)?.connect().await?;
        let backend = client.query_typed_one("SELECT pg_backend_pid()", &[]).await?.get(0);
        Ok(Self { name: name.into(), url, backend, client })
    }

    pub(crate) async fn run(&self, sql: &str) -> Result<()> {
        self.client.batch_execute(sql).await.map_err(|error| anyhow!("{}, in: {sql}", describe(&error)))
    }

    pub(crate) async fn rows(&self, sql: &str) -> Result<Vec<Row>> {
        self.client.query_typed(sql, &[]).await.map_err(|error| anyhow!("{}, in: {sql}", describe(&error)))
    }

    pub(crate) async fn row(&self, sql: &str) -> Result<Row> {
        self.rows(sql).await?.pop().ok_or_else(|| anyhow!("no row from: {sql}"))
    }

    pub(crate) async fn get<T: FromSqlOwned>(&self, sql: &str) -> Result<T> {
        Ok(self.row(sql).await?.try_get(0)?)
    }

    pub(crate) async fn column<T: FromSqlOwned>(&self, sql: &str) -> Result<Vec<T>> {
        Ok(self.rows(sql).await?.iter().map(|row| row.try_get(0)).collect::<Result<_, _>>()?)
    }

    /// Waits until a cheap query returns true.
    pub(crate) async fn until(&self, sql: &str) -> Result<()> {
        wait_for(sql, Duration::from_millis(20), async || self.get(sql).await).await
    }

    /// Waits until every live node has applied every edit.
    pub(crate) async fn applied(&self) -> Result<()> {
        self.until("SELECT count(*) = 0 FROM chime.nodes WHERE applied_version IS DISTINCT FROM chime.global_version()")
            .await
    }

    /// After a bulk load, does at once what the server would otherwise do during a measurement.
    pub(crate) async fn settle(&self) -> Result<()> {
        self.run("VACUUM ANALYZE").await?;
        self.run("CHECKPOINT").await
    }
}
