//! The limit: pgbench doing the jobs' insert with 8 clients, one commit each, and no scheduler.

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use super::{Db, Lab, isolated_command};

const SCRIPT: &str = "INSERT INTO hits VALUES (:client_id, clock_timestamp());\n";
const ROUNDS: usize = 3;
const SECONDS: u32 = 2;

#[derive(Clone, Copy)]
pub(crate) struct Bare {
    /// Inserts a second.
    pub rate: f64,
    /// Processor time for each insert.
    pub server_micros: f64,
}

impl Bare {
    /// The median of a few rounds, through `port`: the server's own or a proxy's.
    pub(crate) async fn measure(lab: &mut Lab, port: u16) -> Result<Self> {
        let db = lab.database().await?;
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            rounds.push(Self::round(lab, &db, port).await?);
        }
        lab.discard(&db).await?;
        rounds.sort_by(|a, b| a.rate.total_cmp(&b.rate));
        Ok(rounds[ROUNDS / 2])
    }

    async fn round(lab: &Lab, db: &Db, port: u16) -> Result<Self> {
        let script = NamedTempFile::new()?;
        std::fs::write(&script, SCRIPT)?;
        db.run("TRUNCATE hits").await?;
        let meter = lab.meter(db)?.start()?;
        let output = isolated_command(lab.server.bin_dir().join("pgbench"))
            .args(["--no-vacuum", "--client=8", "--jobs=2", "--host=127.0.0.1"])
            .args([format!("--time={SECONDS}"), format!("--port={port}"), format!("--username={}", Db::ROLE)])
            .arg("--file")
            .arg(script.path())
            .arg(&db.name)
            .env("PGPASSWORD", &lab.login.password)
            .env("LC_ALL", "C")
            .output()
            .await
            .context("cannot run pgbench, which comes with the PostgreSQL server")?;
        ensure!(output.status.success(), "pgbench: {}", String::from_utf8_lossy(&output.stderr));
        let server = meter.read()?.server;
        let text = String::from_utf8_lossy(&output.stdout);
        let rate = text.lines().find_map(|line| line.strip_prefix("tps = ")?.split(' ').next());
        let inserts: i64 = db.get("SELECT count(*) FROM hits").await?;
        Ok(Self {
            rate: rate.context("pgbench printed no rate")?.parse()?,
            server_micros: server.as_secs_f64() * 1e6 / inserts as f64,
        })
    }
}
