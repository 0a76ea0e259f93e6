//! What the dashboard reads. Each query is bounded by an index or makes one pass over `chime.progress`; none
//! works out `chime.job_status` for more than a page of jobs.

use serde::de::DeserializeOwned;
use tokio_postgres::types;

use super::{Answer, Params, Store};

mod activity;
mod attention;
mod lanes;
mod status;

pub(crate) use activity::{Minute, Unrun};
pub(crate) use attention::Attention;
pub(crate) use lanes::{Mark, Outcomes};
pub(crate) use status::{Choices, Status};

impl Store {
    /// The rows of a query, as values with a field for each column.
    async fn records<T: DeserializeOwned>(&self, select: &str, params: &Params<'_>) -> Answer<Vec<T>> {
        let rows = self.query(&format!("SELECT to_json(record) FROM ({select}) record"), params).await?;
        rows.iter().map(|row| Ok(row.try_get::<_, types::Json<T>>(0)?.0)).collect()
    }

    /// For a query that returns exactly one row.
    async fn record<T: DeserializeOwned>(&self, select: &str, params: &Params<'_>) -> Answer<T> {
        let row = self.query_one(&format!("SELECT to_json(record) FROM ({select}) record"), params).await?;
        Ok(row.try_get::<_, types::Json<T>>(0)?.0)
    }
}
