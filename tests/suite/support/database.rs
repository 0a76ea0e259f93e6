use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pgchime::connect::{PrivateServer, Target, describe};
use tokio::sync::OnceCell;
use tokio_postgres::error::DbError;
use tokio_postgres::types::FromSqlOwned;
use tokio_postgres::{Client, SimpleQueryMessage};

use super::{DEADLINE, NodeProcess, pgchime};

/// The ordinary role that owns every test's schema, and that nodes log in as.
const OWNER: &str = "app";
const PASSWORD: &str = "app-password";
const TEMPLATE: &str = "migrated";

/// The server that all tests share. A test that stops or reconfigures a server starts its own.
pub(crate) async fn server() -> &'static PrivateServer {
    static SERVER: OnceCell<PrivateServer> = OnceCell::const_new();
    let start = async || {
        let builder =
            PrivateServer::builder().tcp(true).setting("fsync", "off").setting("max_connections", 400);
        let server = builder.start().await.unwrap();
        Db::create(&server, TEMPLATE, "template0").await.migrate().await;
        server
    };
    SERVER.get_or_init(start).await
}

/// A connection, with short ways to ask it things. Each panics with the SQL when that fails.
pub(crate) struct Sql(pub Client);

impl Sql {
    pub(crate) async fn connect(url: &str) -> Self {
        Self(Target::parse(url).unwrap().connect().await.unwrap())
    }

    pub(crate) async fn exec(&self, sql: &str) {
        self.rows(sql).await;
    }

    /// The one value that a query returns.
    pub(crate) async fn get<T: FromSqlOwned>(&self, sql: &str) -> T {
        self.0
            .query_typed_one(sql, &[])
            .await
            .unwrap_or_else(|error| panic!("{sql}: {}", describe(&error)))
            .get(0)
    }

    /// Each row as `psql -At` prints it: columns joined by `|`, and NULL as nothing.
    pub(crate) async fn rows(&self, sql: &str) -> Vec<String> {
        let messages =
            self.0.simple_query(sql).await.unwrap_or_else(|error| panic!("{sql}: {}", describe(&error)));
        let line = |message| match message {
            SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|i| row.get(i).unwrap_or("")).collect::<Vec<_>>().join("|"))
            }
            _ => None,
        };
        messages.into_iter().filter_map(line).collect()
    }

    /// `rows`, one to a line.
    pub(crate) async fn text(&self, sql: &str) -> String {
        self.rows(sql).await.join("\n")
    }

    /// The error of a statement that must fail.
    pub(crate) async fn error(&self, sql: &str) -> DbError {
        let error = self.0.batch_execute(sql).await.err().unwrap_or_else(|| panic!("{sql}: did not fail"));
        error.as_db_error().unwrap_or_else(|| panic!("{sql}: {error}")).clone()
    }

    /// Waits until a query's `text` is `expected`.
    pub(crate) async fn until_text(&self, sql: &str, expected: &str) {
        let deadline = tokio::time::Instant::now() + DEADLINE;
        loop {
            let found = self.text(sql).await;
            if found == expected {
                return;
            }
            if tokio::time::Instant::now() > deadline {
                let runs = "SELECT id, job_name, scheduled_for, shard, attempt, status, slots, error FROM chime.runs ORDER BY id DESC LIMIT 20";
                panic!(
                    "timed out waiting for: {sql}\nexpected: {expected}\nfound: {found}\nlatest runs:\n{}",
                    self.text(runs).await
                );
            }
            tokio::time::sleep(std::time::Duration::from_millis(15)).await;
        }
    }

    /// Waits until a query returns true.
    pub(crate) async fn until(&self, sql: &str) {
        self.until_text(sql, "t").await;
    }

    /// Runs a job now, waits for it, and returns `status|output|error`.
    pub(crate) async fn run_now(&self, job: &str) -> String {
        let id: i64 = self.get(&format!("SELECT chime.run_now('{job}')")).await;
        self.exec(&format!("CALL chime.wait({id})")).await;
        self.text(&format!("SELECT status, output, error FROM chime.runs WHERE id = {id}")).await
    }
}

/// A test's own database. It dereferences to a connection as the schema's owner, an ordinary role.
pub(crate) struct Db {
    pub name: String,
    /// As the schema's owner.
    pub url: String,
    pub superuser_url: String,
    sql: Sql,
}

impl std::ops::Deref for Db {
    type Target = Sql;

    fn deref(&self) -> &Sql {
        &self.sql
    }
}

impl Db {
    /// With the schema installed, on the shared server.
    pub(crate) async fn new() -> Self {
        Self::create(server().await, &unique_name(), TEMPLATE).await
    }

    /// Without the schema, on any server.
    pub(crate) async fn empty_on(server: &PrivateServer) -> Self {
        Self::create(server, &unique_name(), "template0").await
    }

    async fn create(server: &PrivateServer, name: &str, template: &str) -> Self {
        let admin = Sql::connect(&server.url("postgres")).await;
        let role = format!("CREATE ROLE {OWNER} LOGIN PASSWORD '{PASSWORD}'");
        admin.exec(&format!("DO $$ BEGIN {role}; EXCEPTION WHEN duplicate_object THEN END $$")).await;
        admin.exec(&format!("CREATE DATABASE {name} OWNER {OWNER} TEMPLATE {template}")).await;
        let url = server.url_as(OWNER, PASSWORD, name);
        Self { name: name.into(), sql: Sql::connect(&url).await, url, superuser_url: server.url(name) }
    }

    pub(crate) async fn migrate(self) -> Self {
        let output = self.cli(&["migrate"]).await;
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        self
    }

    /// Another connection as the schema's owner.
    pub(crate) async fn session(&self) -> Sql {
        Sql::connect(&self.url).await
    }

    pub(crate) async fn superuser(&self) -> Sql {
        Sql::connect(&self.superuser_url).await
    }

    /// Runs a `pgchime` command on this database to its end.
    pub(crate) async fn cli(&self, args: &[&str]) -> std::process::Output {
        let output = pgchime().env("DATABASE_URL", &self.url).args(args).output();
        tokio::time::timeout(DEADLINE, output).await.expect("the command did not end").unwrap()
    }

    /// Starts `pgchime run` with these flags, and waits until it has read the jobs.
    pub(crate) async fn node(&self, args: &[&str]) -> NodeProcess {
        NodeProcess::spawn(pgchime().env("DATABASE_URL", &self.url).arg("run").args(args)).ready().await
    }

    /// Waits until every live node has applied every edit.
    pub(crate) async fn applied(&self) {
        self.until(
            "SELECT bool_and(coalesce(applied_version = chime.global_version(), false)) FROM chime.nodes",
        )
        .await;
    }
}

fn unique_name() -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    format!("test_{}", NEXT.fetch_add(1, Relaxed))
}
