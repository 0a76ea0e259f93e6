//! The `sql` and `sql_write` tools. The boundary is the login, which is checked at the start of each run.

use std::pin::pin;
use std::time::Duration;

use futures::TryStreamExt;
use futures::future::BoxFuture;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio_postgres::SimpleQueryMessage;
use tokio_postgres::types::Type;

use super::conversation::MAX_TEXT_BYTES;
use crate::connect::{Target, describe};
use crate::kinds::sql::Session;
use crate::tools::{ToolError, ToolResult, ToolSpec, Toolset, cut, read_arguments};

const MAX_ROWS: usize = 200;
const MAX_VALUE_BYTES: usize = 2000;
const TIMEOUT: Duration = Duration::from_secs(30);

/// A statement can catch a cancel, but not the server's noticing that we have hung up. Servers on Windows
/// refuse that setting.
const HANG_UP_ENDS_IT: &str = "DO $$ BEGIN SET LOCAL client_connection_check_interval = '1s'; EXCEPTION WHEN invalid_parameter_value THEN END $$";

const READABLE_TABLES: &str = "
    SELECT coalesce(string_agg(line, '; '), 'none') FROM (
        SELECT format('%I.%I(%s)', n.nspname, c.relname,
                      (SELECT string_agg(format('%I %s', attname, atttypid::regtype), ', ' ORDER BY attnum) FROM pg_attribute
                       WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND has_column_privilege(c.oid, attnum, 'SELECT'))) AS line
        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT c.relispartition AND n.nspname !~ '^(pg_|information_schema$)'
          AND has_schema_privilege(n.oid, 'USAGE') AND has_any_column_privilege(c.oid, 'SELECT')
        ORDER BY n.nspname, c.relname LIMIT 100) tables";

pub(super) struct SqlTool {
    login: Target,
    writes: bool,
    timezone: Option<String>,
    tables: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Arguments {
    /// One PostgreSQL statement.
    query: String,
}

fn refusal(error: tokio_postgres::Error) -> ToolError {
    describe(&error).into()
}

impl SqlTool {
    /// Fails if the login can do more than the tool promises.
    pub(super) async fn open(login: &Target, writes: bool, timezone: Option<String>) -> ToolResult<Self> {
        let session = Session::open(login).await?;
        let client = &session.client;
        client
            .batch_execute("BEGIN; SET LOCAL search_path = pg_catalog, pg_temp; SET LOCAL jit = off")
            .await
            .map_err(refusal)?;
        let findings = client.query_typed(include_str!("login_check.sql"), &[(&writes, Type::BOOL)]).await;
        let findings: Vec<String> = findings.map_err(refusal)?.iter().map(|row| row.get(0)).collect();
        if !findings.is_empty() {
            let wanted = if writes { "rights to your own tables" } else { "SELECT" };
            let (role, findings) = (login.user(), findings.join("; "));
            return Err(format!(
                "the login \"{role}\" is refused: {findings}. Use a role with nothing but {wanted}."
            )
            .into());
        }
        let tables = client.query_typed_one(READABLE_TABLES, &[]).await.map_err(refusal)?;
        client.batch_execute("ROLLBACK").await.map_err(refusal)?;
        Ok(Self { login: login.clone(), writes, timezone, tables: cut(tables.get(0), 6000) })
    }

    /// Each statement has a connection of its own, so nothing that it leaves behind outlives it.
    async fn execute(&self, query: &str) -> ToolResult {
        let session = Session::open(&self.login).await?;
        let client = &session.client;
        let access = if self.writes { "READ WRITE" } else { "READ ONLY" };
        let zone = self.timezone.as_deref().map(postgres_protocol::escape::escape_literal);
        let zone = zone.map(|zone| format!("SET LOCAL TimeZone = {zone}")).unwrap_or_default();
        let begin = format!(
            "BEGIN {access}; SET LOCAL statement_timeout = {}; {HANG_UP_ENDS_IT}; {zone}",
            TIMEOUT.as_millis()
        );
        client.batch_execute(&begin).await.map_err(refusal)?;
        // Preparing refuses several statements. The simple protocol then gives values of any type as text.
        let statement = client.prepare(query).await.map_err(refusal)?;
        let columns: Vec<_> = statement.columns().iter().map(|column| column.name()).collect();
        let mut messages = pin!(client.simple_query_raw(query).await.map_err(refusal)?);

        let (mut rows, mut bytes, mut count, mut more) = (Vec::new(), 0, None, false);
        while let Some(message) = messages.try_next().await.map_err(refusal)? {
            match message {
                SimpleQueryMessage::Row(row) if !more => {
                    let value = |at| row.try_get(at).ok().flatten().map(|text| cut(text, MAX_VALUE_BYTES));
                    let row: Value = (0..row.len()).map(value).collect();
                    bytes += row.to_string().len();
                    more = rows.len() == MAX_ROWS || bytes > MAX_TEXT_BYTES / 2;
                    rows.extend((!more).then_some(row));
                }
                SimpleQueryMessage::CommandComplete(rows) => count = Some(rows),
                _ => {}
            }
            if more && !self.writes {
                break;
            }
        }
        if self.writes {
            client.batch_execute("COMMIT").await.map_err(refusal)?;
        }
        let mut answer = json!({ "columns": columns, "rows": rows });
        if let Some(count) = count {
            answer["row_count"] = count.into();
        }
        if more {
            answer["note"] = "More rows were left out. Aggregate, filter, or select fewer columns.".into();
        }
        Ok(answer.to_string())
    }
}

impl Toolset for SqlTool {
    fn specs(&self) -> Vec<ToolSpec> {
        let (name, what) = match self.writes {
            true => ("sql_write", "Runs one PostgreSQL statement that changes data, and commits it."),
            false => ("sql", "Runs one read-only PostgreSQL query."),
        };
        let description = format!(
            "{what} It returns {MAX_ROWS} rows at most, so count and sum in SQL. information_schema has every table; \
             these are among them: {}",
            self.tables
        );
        vec![ToolSpec::of::<Arguments>(name, description)]
    }

    fn call<'a>(&'a self, _: &'a str, arguments: Map<String, Value>) -> BoxFuture<'a, ToolResult> {
        Box::pin(async move {
            let Arguments { query } = read_arguments(arguments)?;
            // A little longer than the server's own timeout, whose error says for sure that nothing was committed.
            let result = tokio::time::timeout(TIMEOUT + Duration::from_secs(5), self.execute(&query)).await;
            result.map_err(|_| format!("the database did not answer within {TIMEOUT:?}"))?
        })
    }
}
