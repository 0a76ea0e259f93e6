//! The queries of agent jobs and the scheduling tools.

use tokio_postgres::types::Type;

use super::{Result, Store};
use crate::job::Time;

/// A mail that one recipient was sent.
#[derive(Clone)]
pub(crate) struct SentMail {
    pub recipient: String,
    /// Of the subject and the text.
    pub digest: String,
    pub subject: String,
}

impl Store {
    pub(crate) async fn time_now(&self) -> Result<Time> {
        Ok(self.query_one("SELECT pg_catalog.clock_timestamp()", &[]).await?.try_get(0)?)
    }

    /// What `chime.allow_tools` gave a role, by default the store's own.
    pub(crate) async fn allowed_tools(&self, role: Option<&str>) -> Result<Vec<String>> {
        Ok(self.query_one("SELECT chime.allowed_tools($1)", &[(&role, Type::TEXT)]).await?.try_get(0)?)
    }

    pub(crate) async fn has_agent_node(&self) -> Result<bool> {
        let sql = "SELECT EXISTS (SELECT FROM chime.nodes WHERE 'agent' = ANY (kinds))";
        Ok(self.query_one(sql, &[]).await?.try_get(0)?)
    }

    /// From all attempts at a slot, oldest first.
    pub(crate) async fn sent_mails(&self, idempotency_key: &str) -> Result<Vec<SentMail>> {
        let sql = "SELECT recipient, digest, subject FROM chime.sent_mails WHERE idempotency_key = $1 ORDER BY sent_at";
        let rows = self.query(sql, &[(&idempotency_key, Type::TEXT)]).await?;
        let read = |row: &tokio_postgres::Row| {
            Ok(SentMail { recipient: row.try_get(0)?, digest: row.try_get(1)?, subject: row.try_get(2)? })
        };
        rows.iter().map(read).collect()
    }

    pub(crate) async fn record_mails(
        &self,
        run_id: i64,
        idempotency_key: &str,
        mails: &[SentMail],
    ) -> Result<()> {
        let sql = "INSERT INTO chime.sent_mails (run_id, idempotency_key, recipient, digest, subject)
                   SELECT $1, $2, * FROM unnest($3, $4, $5) ON CONFLICT DO NOTHING";
        let column = |field: fn(&SentMail) -> &str| super::values::column(mails, field);
        let params: &super::Params<'_> = &[
            (&run_id, Type::INT8),
            (&idempotency_key, Type::TEXT),
            (&column(|mail| &mail.recipient), Type::TEXT_ARRAY),
            (&column(|mail| &mail.digest), Type::TEXT_ARRAY),
            (&column(|mail| &mail.subject), Type::TEXT_ARRAY),
        ];
        self.query(sql, params).await.map(drop)
    }
}
