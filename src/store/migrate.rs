//! Installs and upgrades the `chime` schema.

use std::fmt::Write;

use tokio_postgres::Client;

use super::{Error, Result};

macro_rules! migrations {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("../../sql/", $name, ".sql")))),*] };
}

/// The schema's version is the number of these that were applied.
const MIGRATIONS: &[(&str, &str)] = migrations![
    "0001_schedule_checks",
    "0002_jobs",
    "0003_job_checks",
    "0004_task_options",
    "0005_changes",
    "0006_runs",
    "0007_progress",
    "0008_starts",
    "0009_endings",
    "0010_leases",
    "0011_actions",
    "0012_status",
    "0013_access",
    "0014_run_notifications",
    "0015_gaps",
    "0016_backfills",
    "0017_repair",
    "0018_retention",
    "0019_alert_rules",
    "0020_alert_delivery",
    "0021_alert_detection",
    "0022_agents",
];

pub(crate) const LATEST: i32 = MIGRATIONS.len() as i32;

const BOOTSTRAP: &str = "\
-- CREATE SCHEMA IF NOT EXISTS would need the right to create schemas even where this one exists.
DO $$ BEGIN IF to_regnamespace('chime') IS NULL THEN CREATE SCHEMA chime; END IF; END $$;
COMMENT ON SCHEMA chime IS 'The pgchime scheduler. Jobs are the rows of chime.cron_jobs.';
CREATE TABLE chime.migrations (
    version    integer PRIMARY KEY,
    name       text NOT NULL,
    applied_at timestamptz NOT NULL DEFAULT now()
);
";

/// The SQL that takes the schema from version `from` (0 for none) to the latest, for one transaction.
pub(crate) fn script(from: i32) -> String {
    // Function bodies bind their names as they are created, and must never find a look-alike.
    let mut sql = String::from("SET search_path = pg_catalog, pg_temp;\n");
    if from == 0 {
        sql.push_str(BOOTSTRAP);
    }
    for (version, (name, text)) in (1..).zip(MIGRATIONS).filter(|&(version, _)| version > from) {
        let _ = write!(
            sql,
            "\n{text}\nINSERT INTO chime.migrations (version, name) VALUES ({version}, '{name}');\n"
        );
    }
    sql + "\nDO $$ BEGIN PERFORM chime.seal(); END $$;\nRESET search_path;\n"
}

/// The installed version, or 0.
pub(crate) async fn installed(client: &Client) -> Result<i32> {
    let usable = "SELECT pg_catalog.has_schema_privilege(schemaname, 'USAGE'), current_user::text
                  FROM pg_catalog.pg_tables WHERE schemaname = 'chime' AND tablename = 'migrations'";
    let Some(found) = client.query_typed(usable, &[]).await?.pop() else { return Ok(0) };
    if !found.try_get::<_, bool>(0)? {
        return Err(Error::Refused(format!(
            "role \"{}\" has no access to the chime schema. Log in as its owner, or have that role call chime.grant_access().",
            found.try_get::<_, &str>(1)?
        )));
    }
    let row = client.query_typed_one("SELECT coalesce(max(version), 0) FROM chime.migrations", &[]).await?;
    match row.try_get(0)? {
        version if version > LATEST => Err(Error::SchemaTooNew(version)),
        version => Ok(version),
    }
}

/// Fails unless the schema is the one that this build needs.
pub(crate) async fn require_latest(client: &Client) -> Result<()> {
    match installed(client).await? {
        LATEST => Ok(()),
        0 => Err(Error::Schema(
            "the chime schema is not installed in this database. Run `pgchime migrate`.".into(),
        )),
        old => Err(Error::Schema(format!(
            "the chime schema is at version {old}, and this pgchime needs {LATEST}. Run `pgchime migrate`."
        ))),
    }
}

/// Brings the schema up to date, and returns the version it was at. Of nodes that start together, one does it.
pub(crate) async fn apply(client: &Client) -> Result<i32> {
    if installed(client).await? == LATEST {
        return Ok(LATEST);
    }
    let server =
        client.query_typed_one("SELECT current_setting('server_version_num')::integer / 10000", &[]).await?;
    let major: i32 = server.try_get(0)?;
    if major < 15 {
        return Err(Error::Schema(format!(
            "the server is PostgreSQL {major}, and pgchime needs 15 or later"
        )));
    }
    client
        .batch_execute(
            "BEGIN ISOLATION LEVEL READ COMMITTED;
             SELECT pg_catalog.pg_advisory_xact_lock(pg_catalog.hashtext('pgchime migrations'), 0)",
        )
        .await?;
    let from = installed(client).await?;
    if from < LATEST {
        client.batch_execute(&script(from)).await.map_err(|error| match error.as_db_error() {
            Some(refusal) => Error::Schema(format!(
                "cannot install the chime schema: {}. It needs a role that may create a schema in this database, or owns chime.",
                refusal.message()
            )),
            None => error.into(),
        })?;
    }
    client.batch_execute("COMMIT").await?;
    Ok(from)
}
