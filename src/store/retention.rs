//! Pruning history. Each call is one short round, and returns whether more is due.

use tokio_postgres::types::Type;

use super::{Result, Store};

impl Store {
    pub(crate) async fn prune(&self, node: i64) -> Result<bool> {
        Ok(self.query_one("SELECT chime.prune($1)", &[(&node, Type::INT8)]).await?.try_get(0)?)
    }

    pub(crate) async fn delete_finished_jobs(&self, node: i64) -> Result<bool> {
        Ok(self
            .query_one("SELECT chime.delete_finished_jobs($1)", &[(&node, Type::INT8)])
            .await?
            .try_get(0)?)
    }
}
