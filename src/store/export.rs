//! Jobs' definitions as text, for `pgchime export`.

use serde::Deserialize;
use tokio_postgres::types::{Json, Type};

use super::{Result, Store};

/// The catalog says which columns there are, and their defaults, so a new column cannot be forgotten.
const COLUMNS: &str = "
    SELECT attname::text, format('CASE WHEN j.%1$I IS DISTINCT FROM (%2$s) THEN to_jsonb(j.%1$I)%3$s END', attname,
               CASE attname WHEN 'owner' THEN format('%L', pg_get_userbyid(relowner)) ELSE coalesce(pg_get_expr(adbin, adrelid), 'NULL') END,
               CASE WHEN atttypid IN ('boolean'::regtype, 'integer'::regtype) THEN '' ELSE ' #>> ''{}''' END)
    FROM pg_catalog.pg_class c JOIN pg_catalog.pg_attribute ON attrelid = c.oid
    LEFT JOIN pg_catalog.pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    WHERE c.oid = 'chime.cron_jobs'::regclass AND attnum > 0 AND NOT attisdropped
      AND attname NOT IN ('id', 'version', 'created_at', 'updated_at', 'deleted_at', 'schedule_set_at', 'slots_since')
    ORDER BY attnum";

#[derive(Deserialize)]
pub(crate) struct Export {
    /// Every column that people set.
    pub columns: Vec<String>,
    /// Names and limits of the concurrency groups, for those who may set them.
    pub groups: Vec<(String, i32)>,
    pub jobs: Vec<ExportedJob>,
}

#[derive(Deserialize)]
pub(crate) struct ExportedJob {
    pub name: String,
    /// A one-shot that has had its run.
    pub spent: bool,
    /// For each column a string, number or boolean, or null where it has its default.
    pub values: Vec<serde_json::Value>,
}

impl Store {
    /// The jobs with these names, or all that are not deleted.
    pub(crate) async fn export(&self, names: &[String]) -> Result<Export> {
        let (mut columns, mut values) = (Vec::new(), Vec::new());
        for row in self.query(COLUMNS, &[]).await? {
            columns.push(row.try_get::<_, String>(0)?);
            values.push(row.try_get::<_, String>(1)?);
        }
        let sql = format!(
            "SELECT json_build_object(
                 'columns', $2,
                 'groups', ARRAY(SELECT json_build_array(name, max_running) FROM chime.concurrency_groups
                                 WHERE chime.is_admin(current_user) ORDER BY name COLLATE \"C\"),
                 'jobs', ARRAY(
                     SELECT json_build_object('name', j.name, 'values', json_build_array({}),
                                              'spent', coalesce(j.run_at <= p.last_slot AND p.next_run_at IS NULL, false))
                     FROM chime.cron_jobs j LEFT JOIN chime.progress p ON p.job_id = j.id AND p.slots_since = j.slots_since
                     WHERE j.deleted_at IS NULL AND ($1 = '{{}}' OR j.id IN (SELECT (chime.job(name)).id FROM unnest($1) name))
                     ORDER BY j.name COLLATE \"C\"))",
            values.join(", ")
        );
        let row = self.query_one(&sql, &[(&names, Type::TEXT_ARRAY), (&columns, Type::TEXT_ARRAY)]).await?;
        Ok(row.try_get::<_, Json<_>>(0)?.0)
    }
}
