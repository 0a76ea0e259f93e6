//! Pages of jobs with their status, for the front ends.

use std::fmt;
use std::str::FromStr;

use chrono::{DateTime, Utc};
use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Type;

use super::request_error::{Answer, RequestError};
use super::values::Cells;
use super::{Params, Store};
use crate::job::JobKind;

pub(crate) const MAX_PAGE_SIZE: u32 = 1000;
pub(crate) const DEFAULT_PAGE_SIZE: u32 = 50;

/// No limit, but one that the planner cannot know. So it reads in index order, for as long as the outer query
/// asks for rows, where it would otherwise fetch and sort them all.
pub(super) const UNTIL_ENOUGH: &str = "(SELECT NULL::bigint)";

/// `OFFSET 0` has the status worked out for each job `j` on its own, never for the whole table.
pub(super) const STATUS_OF_J: &str =
    "LEFT JOIN LATERAL (SELECT * FROM chime.job_status WHERE id = j.id OFFSET 0) s ON true";
pub(super) const STATUS_COLUMNS: &str = "
    coalesce(s.schedule, j.cron_expr, 'every ' || j.every::text, 'once at ' || j.run_at::text, 'on demand'),
    coalesce(s.state, 'deleted'), s.next_run_at, s.last_run_at, s.last_status, s.last_success_at, s.overdue, s.problem,
    s.transactional, s.failures_in_a_row";

/// `chime.job_status.state`, or `deleted`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "web", derive(utoipa::ToSchema))]
pub(crate) enum JobState {
    Scheduled,
    Running,
    Paused,
    Done,
    Failed,
    Manual,
    Invalid,
    Suspended,
    Deleted,
}

impl JobState {
    /// A cheap test that every job `j` in this state passes, so that few others have their status worked out.
    fn candidates(self) -> &'static str {
        match self {
            Self::Scheduled => {
                "j.enabled AND num_nonnulls(j.cron_expr, j.every, j.run_at) > 0 AND NOT EXISTS (
                     SELECT FROM chime.progress p
                     WHERE p.job_id = j.id AND p.next_run_at IS NULL AND p.slots_since = j.slots_since
                       AND p.job_id NOT IN (SELECT job_id FROM chime.active_runs))"
            }
            Self::Running => "j.id = ANY (ARRAY(SELECT job_id FROM chime.active_runs WHERE status = 'running'))",
            Self::Paused => "NOT j.enabled",
            Self::Done => {
                "j.enabled AND (j.cron_expr IS NOT NULL OR j.every IS NOT NULL OR j.run_at IS NOT NULL)
                 AND j.id IN (SELECT job_id FROM chime.progress WHERE next_run_at IS NULL)"
            }
            Self::Failed => {
                "j.id = ANY (ARRAY(SELECT job_id FROM chime.progress WHERE next_run_at IS NULL AND last_status <> 'succeeded'
                                   UNION ALL SELECT job_id FROM chime.active_runs WHERE finished_at IS NOT NULL))"
            }
            Self::Manual => "j.cron_expr IS NULL AND j.every IS NULL AND j.run_at IS NULL",
            Self::Invalid => "j.id IN (SELECT job_id FROM chime.progress WHERE problem IS NOT NULL)",
            Self::Suspended => {
                "EXISTS (SELECT FROM chime.progress p
                         WHERE p.job_id = j.id AND p.failures_in_a_row > 0 AND p.failures_in_a_row >= j.suspend_after)"
            }
            Self::Deleted => "j.deleted_at IS NOT NULL",
        }
    }
}

impl FromStr for JobState {
    type Err = serde::de::value::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::deserialize(text.trim().to_lowercase().into_deserializer())
    }
}

fn state_as_typed<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<JobState>, D::Error> {
    let text = Option::<String>::deserialize(input)?.filter(|text| !text.trim().is_empty());
    text.map(|text| text.parse().map_err(serde::de::Error::custom)).transpose()
}

impl fmt::Display for JobState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Where a job stands: its row of `chime.job_status`.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "web", derive(utoipa::ToSchema))]
pub(crate) struct JobStatus {
    /// In words.
    pub schedule: String,
    pub state: JobState,
    pub next_run_at: Option<DateTime<Utc>>,
    pub last_run_at: Option<DateTime<Utc>>,
    pub last_status: Option<String>,
    pub last_success_at: Option<DateTime<Utc>>,
    pub overdue: bool,
    pub problem: Option<String>,
    pub transactional: Option<bool>,
    pub failures_in_a_row: i32,
}

impl JobStatus {
    /// Reads `STATUS_COLUMNS`.
    pub(super) fn read(cells: &mut Cells<'_>) -> Answer<Self> {
        Ok(Self {
            schedule: cells.take()?,
            state: cells.take::<&str>()?.parse().map_err(|error| RequestError::invalid("state", error))?,
            next_run_at: cells.time()?,
            last_run_at: cells.time()?,
            last_status: cells.take()?,
            last_success_at: cells.time()?,
            overdue: cells.or_default()?,
            problem: cells.take()?,
            transactional: cells.take()?,
            failures_in_a_row: cells.or_default()?,
        })
    }
}

/// A job in a list.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "web", derive(utoipa::ToSchema))]
pub(crate) struct JobSummary {
    pub id: i64,
    pub name: String,
    /// The first 200 characters.
    pub description: Option<String>,
    pub kind: String,
    /// The first 200 characters.
    pub command: String,
    pub enabled: bool,
    pub owner: String,
    pub version: i64,
    #[serde(flatten)]
    pub status: JobStatus,
}

/// Which jobs to list, in name order.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[cfg_attr(feature = "web", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
pub(crate) struct JobFilter {
    /// A part of the name or the description, in any letter case.
    pub search: Option<String>,
    /// Deleted jobs are listed only under the state `deleted`.
    #[serde(deserialize_with = "state_as_typed")]
    pub state: Option<JobState>,
    pub kind: Option<String>,
    /// Only jobs that have failed since their last success.
    pub failing: bool,
    /// The `next` of the page before.
    pub after: Option<String>,
    /// 50 unless given, and 1000 at most.
    pub limit: Option<u32>,
}

#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "web", derive(utoipa::ToSchema))]
pub(crate) struct JobPage {
    pub jobs: Vec<JobSummary>,
    /// Pass it as `after` for the next page. Null on the last.
    pub next: Option<String>,
}

pub(super) fn page_size(limit: Option<u32>) -> Answer<i64> {
    match limit.unwrap_or(DEFAULT_PAGE_SIZE) {
        size @ 1..=MAX_PAGE_SIZE => Ok(size.into()),
        size => Err(RequestError::invalid("limit", format!("{size} is out of range"))
            .hint(format!("Ask for 1 to {MAX_PAGE_SIZE} at a time."))),
    }
}

fn known_kind(text: &str) -> Answer<&'static str> {
    JobKind::named(&text.trim().to_lowercase()).map(JobKind::as_str).ok_or_else(|| {
        RequestError::invalid("kind", format!("{text:?} is not known"))
            .hint(format!("Use one of: {}.", JobKind::ALL.map(JobKind::as_str).join(", ")))
    })
}

impl Store {
    pub(crate) async fn jobs(&self, filter: &JobFilter) -> Answer<JobPage> {
        let size = page_size(filter.limit)?;
        let kind = filter.kind.as_deref().filter(|kind| !kind.is_empty()).map(known_kind).transpose()?;
        let search = filter.search.as_deref().map(str::trim).filter(|search| !search.is_empty());
        let state = filter.state.filter(|state| *state != JobState::Deleted).map(|state| state.to_string());
        let candidates = filter.state.map_or("true", JobState::candidates);
        let deleted = filter.state == Some(JobState::Deleted);
        let failing = match filter.failing {
            true => "j.id IN (SELECT job_id FROM chime.progress WHERE failures_in_a_row > 0)",
            false => "true",
        };
        // Folding case is most of what a search costs, and far cheaper for ASCII alone.
        let ascii = if search.is_some_and(str::is_ascii) { "COLLATE \"C\"" } else { "" };
        let found = ["name", "description"]
            .map(|column| format!("strpos(lower(j.{column} {ascii}), lower($3 {ascii})) > 0"));
        let found = found.join(" OR ");
        // The inner LIMIT is a page, unless a state must still be checked. The outer one then stops the search.
        let page = match (&state, search) {
            (Some(_), _) => format!("j.name LIMIT {UNTIL_ENOUGH}"),
            // A search may have to read every job, which in the order of the index takes several times as long.
            (None, Some(_)) => "j.name || '' LIMIT $5 + 1".into(),
            (None, None) => "j.name LIMIT $5 + 1".into(),
        };
        let select = format!(
            "SELECT j.id, j.name, left(j.description, 200), j.kind, left(j.command, 200), j.enabled, j.owner, j.version,
                    {STATUS_COLUMNS}
             FROM (SELECT * FROM chime.cron_jobs j
                   WHERE ($1 IS NULL OR j.name > $1) AND ($2 IS NULL OR j.kind = $2)
                     AND ($3 IS NULL OR {found})
                     AND ({deleted} OR j.deleted_at IS NULL) AND {candidates} AND {failing}
                   ORDER BY {page}) j {STATUS_OF_J}
             WHERE $4 IS NULL OR s.state = $4
             ORDER BY j.name LIMIT $5 + 1"
        );
        let params: &Params<'_> = &[
            (&filter.after, Type::TEXT),
            (&kind, Type::TEXT),
            (&search, Type::TEXT),
            (&state, Type::TEXT),
            (&size, Type::INT8),
        ];
        let rows = self.query(&select, params).await?;
        let read = |row| {
            let mut cells = Cells::of(row);
            Ok(JobSummary {
                id: cells.take()?,
                name: cells.take()?,
                description: cells.take()?,
                kind: cells.take()?,
                command: cells.take()?,
                enabled: cells.take()?,
                owner: cells.take()?,
                version: cells.take()?,
                status: JobStatus::read(&mut cells)?,
            })
        };
        let jobs = rows.iter().take(size as usize).map(read).collect::<Answer<Vec<_>>>()?;
        let next = jobs.last().filter(|_| rows.len() > jobs.len()).map(|last| last.name.clone());
        Ok(JobPage { jobs, next })
    }
}
