//! What an import reads and writes, here and in pg_cron's tables.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{Json, Type};

use super::{Error, Params, Result, Store};
use crate::connect::Target;
use crate::import::NewJob;
use crate::import::pg_cron::{CronJob, Destination};
use crate::job::Time;

#[derive(Deserialize)]
pub(crate) struct Surroundings {
    pub now: Time,
    /// See `import::plan`.
    pub similar_jobs: Vec<NewJob>,
    /// The kinds that live nodes fire.
    pub live_kinds: Vec<String>,
}

impl Store {
    pub(crate) async fn surroundings(&self, jobs: &[&NewJob]) -> Result<Surroundings> {
        let sql = "
            WITH new AS (SELECT * FROM jsonb_to_recordset($1) AS new (name text, description text, command text))
            SELECT jsonb_build_object(
                'now', clock_timestamp(),
                'live_kinds', ARRAY(SELECT DISTINCT unnest(kinds) FROM chime.nodes WHERE NOT manual_only),
                'similar_jobs', ARRAY(
                    SELECT to_jsonb(j) || jsonb_build_object('enabled', j.enabled AND j.deleted_at IS NULL) FROM chime.cron_jobs j
                    WHERE j.name IN (SELECT left(name, 190) FROM new)
                       OR regexp_replace(j.name, '-[0-9]+$', '') IN (SELECT left(name, 190) FROM new)
                       OR j.description IN (SELECT description FROM new) OR j.command IN (SELECT command FROM new)
                    ORDER BY j.id))";
        Ok(self.query_one(sql, &[(&Json(jobs), Type::JSONB)]).await?.try_get::<_, Json<_>>(0)?.0)
    }

    pub(crate) async fn destination(&self, jobs: &[CronJob]) -> Result<Destination> {
        let sql = "
            SELECT jsonb_build_object(
                'database', current_database(), 'databases', ARRAY(SELECT datname FROM pg_catalog.pg_database),
                'node_role', (SELECT pg_get_userbyid(nspowner) FROM pg_catalog.pg_namespace WHERE nspname = 'chime'),
                'admins', chime.admins(),
                'granted', ARRAY(SELECT role FROM (SELECT DISTINCT unnest($1)) roles (role) WHERE 'sql' = ANY ((chime.grant_of(role)).kinds)))";
        let roles: Vec<&str> = jobs.iter().map(|job| job.username.as_str()).collect();
        Ok(self.query_one(sql, &[(&roles, Type::TEXT_ARRAY)]).await?.try_get::<_, Json<_>>(0)?.0)
    }

    pub(crate) async fn insert_imported(&self, job: &NewJob) -> Result<()> {
        let sql = "
            INSERT INTO chime.cron_jobs (name, description, cron_expr, timezone, enabled, kind, command, task_data, run_on, owner)
            SELECT name, description, cron_expr, timezone, enabled, kind, command, task_data, run_on, owner
            FROM jsonb_populate_record(NULL::chime.cron_jobs, $1)";
        self.query(sql, &[(&Json(job), Type::JSONB)]).await.map(drop)
    }
}

/// A connection to the database that has `cron.job`.
pub(crate) struct PgCron {
    client: Client,
    /// Row-level security hides other roles' jobs.
    pub sees_only_own_jobs: bool,
    may_update: bool,
    has_run_details: bool,
}

/// A pg_cron job at one moment, by its server's clock.
#[derive(Deserialize)]
pub(crate) struct Sighting {
    pub now: Time,
    pub running: bool,
    pub unchanged: bool,
}

impl PgCron {
    /// Looks in the target's database, and then in those where pg_cron usually is.
    pub(crate) async fn find(target: &Target) -> Result<Self> {
        let client = target.connect().await?;
        let configured = setting(&client, "cron.database_name").await.ok().flatten();
        if let Some(found) = Self::of(client).await? {
            return Ok(found);
        }
        let usual = configured.as_deref().unwrap_or("postgres");
        let found = match target.with_database(usual).connect().await {
            Ok(client) => Self::of(client).await?,
            Err(_) => None,
        };
        found.ok_or_else(|| {
            Error::Refused(format!(
                "pg_cron's table cron.job is in neither {target} nor its database \"{usual}\". Give its database with --from URL."
            ))
        })
    }

    async fn of(client: Client) -> Result<Option<Self>> {
        // A view of that name is our own stand-in.
        let sql = "
            SELECT row_security_active(c.oid), has_table_privilege(c.oid, 'UPDATE'),
                   EXISTS (SELECT FROM pg_catalog.pg_class WHERE relnamespace = n.oid AND relname = 'job_run_details')
            FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
            WHERE (n.nspname, c.relname, c.relkind) = ('cron', 'job', 'r')";
        let Some(row) = client.query_typed(sql, &[]).await?.pop() else { return Ok(None) };
        let (sees_only_own_jobs, may_update, has_run_details) =
            (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
        Ok(Some(Self { client, sees_only_own_jobs, may_update, has_run_details }))
    }

    /// `None` for one that this version of pg_cron lacks.
    pub(crate) async fn setting(&self, name: &str) -> Result<Option<String>> {
        setting(&self.client, name).await
    }

    pub(crate) async fn jobs(&self) -> Result<Vec<CronJob>> {
        // Through JSON, because older versions have fewer columns.
        let sql = "
            SELECT coalesce(jsonb_agg('{\"active\": true}' || to_jsonb(j) || jsonb_build_object(
                'elsewhere', CASE WHEN j.nodeport <> current_setting('port')::integer
                                    OR j.nodename !~ '^(localhost|127[.]0[.]0[.]1|::1|/.*|)$' AND j.nodename IS DISTINCT FROM $1
                                  THEN j.nodename || ':' || j.nodeport END,
                'session_zone', coalesce((
                    SELECT substr(config, 10) FROM pg_catalog.pg_db_role_setting s, unnest(s.setconfig) config
                    WHERE config ILIKE 'TimeZone=%' AND s.setrole IN (0, to_regrole(quote_ident(j.username)))
                      AND s.setdatabase IN (0, (SELECT oid FROM pg_catalog.pg_database WHERE datname = j.database))
                    ORDER BY s.setrole DESC, s.setdatabase DESC LIMIT 1), current_setting('TimeZone'))) ORDER BY j.jobid), '[]')
            FROM cron.job j";
        self.json(sql, &[(&self.setting("cron.host").await.ok().flatten(), Type::TEXT)]).await
    }

    pub(crate) async fn look_at(&self, job: &CronJob) -> Result<Sighting> {
        // The run log can be switched off, and background workers have no application name, so both are asked.
        let logged = match self.has_run_details {
            true => {
                "(SELECT status NOT IN ('succeeded', 'failed') FROM cron.job_run_details WHERE jobid = $1 ORDER BY runid DESC LIMIT 1)"
            }
            false => "false",
        };
        let sql = format!(
            "SELECT jsonb_build_object(
                 'now', clock_timestamp(),
                 'unchanged', EXISTS (SELECT FROM cron.job WHERE (jobid, schedule, command, database, username) = ($1, $2, $3, $4, $5) AND active),
                 'running', coalesce({logged}, false) OR EXISTS (
                     SELECT FROM pg_catalog.pg_stat_activity
                     WHERE 'pg_cron' IN (application_name, backend_type) AND (datname, usename) = ($4, $5) AND starts_with($3, query)))"
        );
        let texts =
            [&job.schedule, &job.command, &job.database, &job.username].map(|text| (text as _, Type::TEXT));
        self.json(&sql, &[&[(&job.jobid as _, Type::INT8)], &texts[..]].concat()).await
    }

    /// Switches a job off if `replace` succeeds. That commits first, so a crash in between leaves the job in
    /// both schedulers, which importing again puts right, and never in neither.
    pub(crate) async fn hand_over(
        &self,
        jobid: i64,
        replace: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let switch_off = match self.may_update {
            true => format!("UPDATE cron.job SET active = false WHERE jobid = {jobid}"),
            false => format!("SELECT cron.alter_job({jobid}, active => false)"),
        };
        let begun =
            self.client.batch_execute(&format!("BEGIN; SET LOCAL lock_timeout = '1s'; {switch_off}")).await;
        let outcome = match begun {
            Ok(()) => replace.await,
            Err(error) if error.code() == Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {
                Err(Error::Refused(format!(
                    "cannot switch it off in pg_cron: {}. Give a superuser's login with --from URL.",
                    Error::from(error)
                )))
            }
            Err(error) => Err(error.into()),
        };
        self.client.batch_execute(if outcome.is_ok() { "COMMIT" } else { "ROLLBACK" }).await?;
        outcome
    }

    async fn json<T: DeserializeOwned>(&self, sql: &str, params: &Params<'_>) -> Result<T> {
        Ok(self.client.query_typed_one(sql, params).await?.try_get::<_, Json<_>>(0)?.0)
    }
}

async fn setting(client: &Client, name: &str) -> Result<Option<String>> {
    let sql = "SELECT nullif(current_setting($1, true), '')";
    Ok(client.query_typed_one(sql, &[(&name, Type::TEXT)]).await?.try_get(0)?)
}
