//! A test database in a container.

use std::time::{Duration, Instant};

use testcontainers::core::IntoContainerPort;
use testcontainers::runners::AsyncRunner;
use testcontainers::{GenericImage, ImageExt, TestcontainersError};

use super::{TestDatabase, connect};
use crate::store::{Error, Result, migrate};

const DEFAULT_IMAGE: &str = "postgres:17-alpine";
const PORT: u16 = 5432;
const START_LIMIT: Duration = Duration::from_secs(60);

impl TestDatabase {
    /// Starts PostgreSQL in a container of its own, which is removed on drop.
    ///
    /// The image is `PGCHIME_TEST_IMAGE`, or `postgres:17-alpine`. Another image must do as that one does:
    /// listen on port 5432, and give the role `postgres` the password in `POSTGRES_PASSWORD`.
    pub async fn in_container() -> Result<Self> {
        let image = std::env::var("PGCHIME_TEST_IMAGE").ok().filter(|image| !image.trim().is_empty());
        let image = image.as_deref().map_or(DEFAULT_IMAGE, str::trim);
        let refused = |error: TestcontainersError| {
            Error::Refused(format!(
                "cannot start a container from {image}: {error}. Set PGCHIME_TEST_IMAGE, or use TestDatabase::start, which needs no Docker."
            ))
        };
        // A colon before a slash belongs to a registry's port.
        let (name, tag) =
            image.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((image, "latest"));
        let password = format!("{:032x}", rand::random::<u128>());
        let request = GenericImage::new(name, tag)
            .with_exposed_port(PORT.tcp())
            .with_env_var("POSTGRES_PASSWORD", &password);
        let container = request.start().await.map_err(refused)?;
        let host = container.get_host().await.map_err(refused)?;
        let port = container.get_host_port_ipv4(PORT).await.map_err(refused)?;
        let url = format!("postgresql://postgres:{password}@{host}:{port}/postgres?sslmode=disable");

        // The log says "ready" twice, first for a server that does not listen on TCP. A login is unambiguous.
        let deadline = Instant::now() + START_LIMIT;
        let client = loop {
            match connect(&url).await {
                Err(_) if Instant::now() < deadline && container.is_running().await.map_err(refused)? => {
                    tokio::time::sleep(Duration::from_millis(100)).await
                }
                connected => break connected?,
            }
        };
        migrate::apply(&client).await?;
        Ok(Self { url, client, _home: Box::new(container) })
    }
}
