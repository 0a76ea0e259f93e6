//! Which database a command works on.

use std::time::Duration;

use crate::connect::Target;
use crate::store::Store;

#[derive(clap::Args)]
pub(super) struct Database {
    /// A URL or key=value pairs. Falls back to DATABASE_URL, then to the PG* variables
    #[arg(
        long,
        global = true,
        env = "PGCHIME_DATABASE_URL",
        hide_env_values = true,
        value_name = "URL",
        help_heading = "Global options"
    )]
    database_url: Option<String>,
}

impl Database {
    /// Empty when the `PG*` variables alone are to be used.
    pub(super) fn url(&self) -> String {
        self.database_url.clone().or_else(|| std::env::var("DATABASE_URL").ok()).unwrap_or_default()
    }

    pub(super) fn target(&self) -> anyhow::Result<Target> {
        Ok(Target::parse(&self.url())?)
    }

    /// Connects, and checks that the schema is installed.
    pub(super) async fn store(&self) -> anyhow::Result<Store> {
        let store = Store::new(&self.target()?, 4, Duration::from_secs(60));
        store.require_schema().await?;
        Ok(store)
    }
}
