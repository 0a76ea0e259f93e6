//! A graphile_worker worker whose one task inserts a row into `hits`. The benchmark adds jobs by SQL.
//!
//! Arguments: the poll interval in milliseconds. The database is `DATABASE_URL`, and `FOR_BURSTS` tunes it
//! for throughput.

use std::error::Error;
use std::sync::OnceLock;
use std::time::Duration;

use deadpool_postgres::{Config, Pool, PoolConfig, tokio_postgres::NoTls};
use graphile_worker::{IntoTaskHandlerResult, LocalQueueConfig, TaskHandler, WorkerContext, WorkerOptions};
use serde::{Deserialize, Serialize};

/// As many as pgchime gives SQL jobs by default.
const CONNECTIONS: usize = 16;

static POOL: OnceLock<Pool> = OnceLock::new();

#[derive(Deserialize, Serialize)]
struct Hit {
    n: i64,
}

impl Hit {
    async fn insert(&self) -> Result<u64, Box<dyn Error + Send + Sync>> {
        let client = POOL.get().ok_or("no pool")?.get().await?;
        let insert = client.prepare_cached("INSERT INTO hits VALUES ($1, clock_timestamp())").await?;
        Ok(client.execute(&insert, &[&self.n]).await?)
    }
}

impl TaskHandler for Hit {
    const IDENTIFIER: &'static str = "hit";

    async fn run(self, _: WorkerContext) -> impl IntoTaskHandlerResult {
        self.insert().await.map(drop).map_err(|error| error.to_string())
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let url = std::env::var("DATABASE_URL")?;
    let poll = Duration::from_millis(std::env::args().nth(1).ok_or("give a poll interval")?.parse()?);
    let config = Config { url: Some(url.clone()), pool: Some(PoolConfig::new(CONNECTIONS)), ..Config::new() };
    let pool = config.create_pool(None, NoTls)?;
    POOL.get_or_init(|| pool);

    let options = WorkerOptions::default()
        .database_url(&url)
        .max_pg_conn(8)
        .poll_interval(poll)
        .complete_job_batch_delay(Duration::from_millis(5))
        .define_job::<Hit>();
    // The local queue speeds up a burst, but was seen to stop fetching for good when jobs trickle in.
    let options = match std::env::var_os("FOR_BURSTS") {
        Some(_) => {
            options.concurrency(2 * CONNECTIONS).local_queue(LocalQueueConfig::default().with_size(500))
        }
        None => options.concurrency(2),
    };
    let worker = options.init().await?;
    eprintln!("worker ready");
    Ok(worker.run().await?)
}
