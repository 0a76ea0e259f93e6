//! What the scenarios share: one server, loaded databases and the verdicts so far.

mod bare;
pub(crate) mod clock;
mod database;
mod delay;
mod process;
mod usage;

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use pgchime::connect::PrivateServer;
use tokio::process::Command;

pub(crate) use self::bare::Bare;
pub(crate) use self::database::Db;
use self::database::Login;
pub(crate) use self::delay::DelayProxy;
pub(crate) use self::process::{Process, isolated_command};
pub(crate) use self::usage::{Cpu, Meter};
use crate::contender::System;
use crate::options::Options;
use crate::report::plot::Series;
use crate::report::{Targets, number};

/// The rest are PostgreSQL's defaults, so commits are durable. The WAL sizes keep checkpoints out of a burst.
const SETTINGS: [(&str, &str); 4] = [
    ("max_connections", "200"),
    ("shared_buffers", "512MB"),
    ("min_wal_size", "2GB"),
    ("max_wal_size", "8GB"),
];

pub(crate) struct Lab {
    pub options: Options,
    pub targets: Targets,
    /// For the plot.
    pub lateness: Vec<Series>,
    /// For each system, a database with the idle jobs, which are slow to load.
    pub crowds: HashMap<System, Rc<Db>>,
    /// As the superuser.
    pub admin: Db,
    login: Login,
    databases: usize,
    pub server: PrivateServer,
}

impl Lab {
    pub(crate) async fn start(options: Options) -> Result<Self> {
        let settings = SETTINGS.map(|(name, value)| (name.to_owned(), value.to_owned()));
        let server = (settings.into_iter().chain(options.settings.clone()))
            .fold(PrivateServer::builder().tcp(true), |builder, (name, value)| builder.setting(name, value))
            .start()
            .await?;
        let admin = Db::connect("postgres", server.url("postgres")).await?;
        let login = Login::create(&admin).await?;
        let (targets, lateness, crowds) = Default::default();
        Ok(Self { options, targets, lateness, crowds, admin, login, databases: 0, server })
    }

    pub(crate) async fn print_conditions(&self) -> Result<()> {
        let Options { binary, scale, duration, node_flags, settings, .. } = &self.options;
        let version: String = self.admin.get("SHOW server_version").await?;
        let processors = std::fs::read_to_string("/proc/cpuinfo").context("the benchmark needs Linux")?;
        let model = processors.lines().find_map(|line| line.strip_prefix("model name")?.split(": ").nth(1));
        println!("# pgchime benchmark\n");
        println!(
            "{} cores ({}), {} MB, load {} at the start. PostgreSQL {version} over loopback TCP, durable commits.",
            std::thread::available_parallelism()?,
            model.unwrap_or(std::env::consts::ARCH),
            number(usage::megabytes("/proc/meminfo", "MemTotal:")?),
            std::fs::read_to_string("/proc/loadavg")?.split(' ').next().unwrap_or_default(),
        );
        println!("Binary: `{}`.", binary.display());
        if *scale != 1.0
            || duration.is_some()
            || !node_flags.is_empty()
            || !settings.is_empty()
            || cfg!(debug_assertions)
        {
            println!(
                "\n**Not the standard conditions, so the verdicts are only hints.** Scale: {scale}. \
                 Duration: {duration:?}. Node flags: {node_flags:?}. Settings: {settings:?}. Optimised: {}.",
                !cfg!(debug_assertions)
            );
        }
        Ok(())
    }

    /// A new database with the tables that jobs write to.
    pub(crate) async fn database(&mut self) -> Result<Db> {
        self.databases += 1;
        self.login.create_database(&self.server, &self.admin, &format!("bench_{}", self.databases)).await
    }

    /// A new database with the chime schema too.
    pub(crate) async fn migrated_database(&mut self) -> Result<Db> {
        let db = self.database().await?;
        let output = self.pgchime(&db.url).arg("migrate").output().await.context("cannot run pgchime")?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(db)
    }

    /// Drops it, or autovacuum would work on it during a later scenario.
    pub(crate) async fn discard(&self, db: &Db) -> Result<()> {
        self.admin.run(&format!("DROP DATABASE {} WITH (FORCE)", db.name)).await
    }

    pub(crate) fn pgchime(&self, url: &str) -> Command {
        let mut command = isolated_command(&self.options.binary);
        command.env("DATABASE_URL", url);
        command
    }

    pub(crate) fn node_command(&self, url: &str) -> Command {
        let mut command = self.pgchime(url);
        command.arg("run").args(&self.options.node_flags);
        command
    }

    /// Starts `pgchime run` with these flags, and waits until it has read the jobs.
    pub(crate) async fn node(&self, url: &str, flags: &[&str]) -> Result<Process> {
        Process::spawn(self.node_command(url).args(flags))?.ready().await
    }

    /// A meter for the server, less the work that it does for the benchmark's own connection to `db`.
    pub(crate) fn meter(&self, db: &Db) -> Result<Meter> {
        Ok(Meter::new(self.server.pid().context("the server is not running")?.cast_signed(), db.backend))
    }

    /// Measured anew for each scenario, because a shared machine's speed drifts.
    pub(crate) async fn bare(&mut self) -> Result<Bare> {
        Bare::measure(self, self.server.port()).await
    }
}
