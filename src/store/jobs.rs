//! Reading and editing one job, for the front ends.

use chrono::{DateTime, Utc};
use serde::Serialize;
use tokio_postgres::types::Type;

use super::Store;
use super::definition::{COLUMNS, Definition, JobPatch};
use super::job_list::{JobStatus, STATUS_COLUMNS, STATUS_OF_J, page_size};
use super::json::Json;
use super::request_error::{Answer, ErrorKind, RequestError};
use super::values::Cells;
use crate::schedule::{Columns, Schedule, ScheduleError};

/// Which job is meant. Methods take an `i64`, a `&str` or a `&String`.
#[derive(Clone, Copy, Debug)]
pub(crate) enum JobRef<'a> {
    Id(i64),
    Name(&'a str),
}

impl From<i64> for JobRef<'_> {
    fn from(id: i64) -> Self {
        Self::Id(id)
    }
}

impl<'a> From<&'a str> for JobRef<'a> {
    fn from(name: &'a str) -> Self {
        Self::Name(name)
    }
}

impl<'a> From<&'a String> for JobRef<'a> {
    fn from(name: &'a String) -> Self {
        Self::Name(name)
    }
}

/// A job's row, and where it stands.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "web", derive(utoipa::ToSchema))]
pub(crate) struct Job {
    pub id: i64,
    #[serde(flatten)]
    pub definition: Definition,
    #[serde(flatten)]
    pub status: JobStatus,
    pub version: i64,
    pub created_at: DateTime<Utc>,
    pub updated_at: DateTime<Utc>,
    pub deleted_at: Option<DateTime<Utc>>,
    /// The phase of an interval.
    pub schedule_set_at: DateTime<Utc>,
    /// The job's slots lie after this.
    pub slots_since: DateTime<Utc>,
}

impl Job {
    pub(crate) fn schedule(&self) -> Result<Schedule, ScheduleError> {
        let row = &self.definition;
        Schedule::new(Columns {
            cron_expr: row.cron_expr.as_deref(),
            every: row.every.map(|every| every.0),
            run_at: row.run_at,
            timezone: row.timezone.as_deref(),
            starts_at: row.starts_at,
            ends_at: row.ends_at,
            set_at: self.schedule_set_at,
        })
    }
}

/// A row of `chime.job_changes`.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "web", derive(utoipa::ToSchema))]
pub(crate) struct JobChange {
    pub id: i64,
    /// `insert`, `update`, `delete` or `truncate`.
    pub operation: String,
    pub changed_by: String,
    pub changed_at: DateTime<Utc>,
    /// The columns that an update changed, leaving out those that pgchime keeps.
    pub columns: Vec<String>,
    pub old: Option<Json>,
    pub new: Option<Json>,
}

impl Store {
    /// A job, even if it is softly deleted.
    pub(crate) async fn job<'a>(&self, job: impl Into<JobRef<'a>>) -> Answer<Job> {
        let job = job.into();
        let select = format!(
            "SELECT j.id, j.{}, {STATUS_COLUMNS}, j.version, j.created_at, j.updated_at, j.deleted_at,
                    j.schedule_set_at, j.slots_since
             FROM chime.cron_jobs j {STATUS_OF_J}",
            COLUMNS.join(", j.")
        );
        let rows = match job {
            JobRef::Id(id) => self.query(&format!("{select} WHERE j.id = $1"), &[(&id, Type::INT8)]).await?,
            JobRef::Name(name) => {
                self.query(&format!("{select} WHERE j.name = chime.trimmed($1)"), &[(&name, Type::TEXT)])
                    .await?
            }
        };
        let Some(row) = rows.first() else { return Err(self.no_such_job(job).await) };
        let mut cells = Cells::of(row);
        Ok(Job {
            id: cells.take()?,
            definition: Definition::read(&mut cells)?,
            status: JobStatus::read(&mut cells)?,
            version: cells.take()?,
            created_at: cells.time()?.unwrap_or_default(),
            updated_at: cells.time()?.unwrap_or_default(),
            deleted_at: cells.time()?,
            schedule_set_at: cells.time()?.unwrap_or_default(),
            slots_since: cells.time()?.unwrap_or_default(),
        })
    }

    pub(super) async fn no_such_job(&self, job: JobRef<'_>) -> RequestError {
        let missing = |job| RequestError::new(ErrorKind::NotFound, format!("job {job} does not exist"));
        match job {
            JobRef::Id(id) => missing(id.to_string()),
            // The server's error has the nearest name.
            JobRef::Name(name) => match self.query("SELECT chime.job($1)", &[(&name, Type::TEXT)]).await {
                Err(error) => error.into(),
                Ok(_) => missing(format!("{name:?}")),
            },
        }
    }

    /// Adds a job. Unlike `chime.schedule`, it never replaces one.
    pub(crate) async fn create_job(&self, patch: &JobPatch) -> Answer<Job> {
        let patch = JobPatch { command: Some(patch.command.clone().flatten()), ..patch.clone() };
        let assignments = patch.assignments(None)?;
        let (columns, values): (Vec<_>, Vec<_>) = assignments.columns.iter().cloned().unzip();
        let insert = format!(
            "INSERT INTO chime.cron_jobs ({}) VALUES ({}) RETURNING id",
            columns.join(", "),
            values.join(", ")
        );
        match self.query_one(&insert, &assignments.params()).await {
            Ok(row) => self.job(row.try_get::<_, i64>(0)?).await,
            Err(error) => Err(self.explain_taken_name(error.into(), &patch).await),
        }
    }

    /// Writes the columns that the patch has, and no others.
    pub(crate) async fn update_job<'a>(&self, job: impl Into<JobRef<'a>>, patch: &JobPatch) -> Answer<Job> {
        let job = self.job(job).await?;
        let assignments = patch.assignments(job.definition.timezone.as_deref())?;
        if assignments.columns.is_empty() {
            return job.require_version(patch.version).map(|()| job);
        }
        let set: Vec<_> =
            assignments.columns.iter().map(|(column, value)| format!("{column} = {value}")).collect();
        let mut params = assignments.params();
        params.push((&job.id, Type::INT8));
        params.push((&patch.version, Type::INT8));
        let update = format!(
            "UPDATE chime.cron_jobs SET {} WHERE id = ${} AND version = coalesce(${}, version) RETURNING id",
            set.join(", "),
            params.len() - 1,
            params.len()
        );
        let written = match self.query(&update, &params).await {
            Ok(rows) => !rows.is_empty(),
            Err(error) => return Err(self.explain_taken_name(error.into(), patch).await),
        };
        let job = self.job(job.id).await?;
        if written {
            return Ok(job);
        }
        job.require_version(patch.version)?;
        // Row-level security hides a row from an update without saying so.
        let message = format!("this role may not edit job \"{}\"", job.definition.name);
        Err(RequestError::new(ErrorKind::Denied, message))
    }

    async fn explain_taken_name(&self, error: RequestError, patch: &JobPatch) -> RequestError {
        let (ErrorKind::NameTaken, Some(Some(name))) = (error.kind, &patch.name) else { return error };
        let deleted = self.job(name).await.is_ok_and(|job| job.deleted_at.is_some());
        let taken = RequestError::new(error.kind, format!("the name \"{}\" is taken", name.trim()));
        taken.column("name").hint(if deleted {
            "A deleted job has it. Restore or rename that job, or pick another name."
        } else {
            "Edit that job, or pick another name."
        })
    }

    pub(crate) async fn pause_job<'a>(&self, job: impl Into<JobRef<'a>>) -> Answer<Job> {
        self.act_on("SELECT chime.pause($1)", job.into()).await
    }

    pub(crate) async fn resume_job<'a>(&self, job: impl Into<JobRef<'a>>) -> Answer<Job> {
        self.act_on("SELECT chime.resume($1)", job.into()).await
    }

    /// Deletes softly.
    pub(crate) async fn delete_job<'a>(&self, job: impl Into<JobRef<'a>>) -> Answer<Job> {
        self.act_on("SELECT chime.unschedule($1)", job.into()).await
    }

    pub(crate) async fn restore_job<'a>(&self, job: impl Into<JobRef<'a>>) -> Answer<Job> {
        self.act_on("SELECT chime.restore($1)", job.into()).await
    }

    async fn act_on(&self, action: &str, job: JobRef<'_>) -> Answer<Job> {
        let job = self.job(job).await?;
        self.query(action, &[(&job.definition.name, Type::TEXT)]).await?;
        self.job(job.id).await
    }

    /// Stops all firing, or with `false` lets it go on.
    pub(crate) async fn set_all_paused(&self, paused: bool) -> Answer<()> {
        self.query(if paused { "SELECT chime.pause_all()" } else { "SELECT chime.resume_all()" }, &[])
            .await?;
        Ok(())
    }

    /// A job's changes, newest first, from before the change `before`.
    pub(crate) async fn job_changes(
        &self,
        job_id: i64,
        before: Option<i64>,
        limit: Option<u32>,
    ) -> Answer<Vec<JobChange>> {
        // Ordering by job_id too keeps the plan on the job's own index entries.
        let select = "SELECT id, operation, changed_by, changed_at,
                             ARRAY(SELECT key FROM unnest($4) key WHERE operation = 'update' AND old -> key <> new -> key),
                             old, new
                      FROM (SELECT * FROM chime.job_changes WHERE job_id >= $1 AND (job_id, id) < ($1, $2)
                            ORDER BY job_id DESC, id DESC LIMIT $3) page
                      ORDER BY id DESC";
        let (before, limit) = (before.unwrap_or(i64::MAX), page_size(limit)?);
        let columns = [COLUMNS, &["deleted_at"]].concat();
        let params: &super::Params<'_> = &[
            (&job_id, Type::INT8),
            (&before, Type::INT8),
            (&limit, Type::INT8),
            (&columns, Type::TEXT_ARRAY),
        ];
        let read = |row| {
            let mut cells = Cells::of(row);
            Ok(JobChange {
                id: cells.take()?,
                operation: cells.take()?,
                changed_by: cells.take()?,
                changed_at: cells.time()?.unwrap_or_default(),
                columns: cells.take()?,
                old: cells.take()?,
                new: cells.take()?,
            })
        };
        let rows = self.query(select, params).await?;
        rows.iter().map(read).collect()
    }
}

impl Job {
    fn require_version(&self, expected: Option<i64>) -> Answer<()> {
        let Some(expected) = expected.filter(|expected| *expected != self.version) else { return Ok(()) };
        let (name, version) = (&self.definition.name, self.version);
        let message = format!("job \"{name}\": version {expected} is stale, the job is at version {version}");
        Err(RequestError::new(ErrorKind::StaleVersion, message)
            .column("version")
            .hint("The job was changed after you read it. Read it again and repeat your edit."))
    }
}
