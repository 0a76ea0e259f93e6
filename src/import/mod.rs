//! Other schedulers' jobs as rows of ours, and what an import would do with each. No I/O.

use serde::Serialize;
use serde_json::{Map, Value};

pub(crate) mod crontab;
pub(crate) mod pg_cron;
mod plan;
#[cfg(test)]
mod tests;
mod vixie;

pub(crate) use plan::{Action, Step, plan};

/// The columns of `chime.cron_jobs` that an import sets.
#[derive(Clone, Debug, Default, PartialEq, Serialize, serde::Deserialize)]
pub(crate) struct NewJob {
    pub name: String,
    /// Says where the job came from, by which a repeated import knows it.
    pub description: Option<String>,
    pub cron_expr: Option<String>,
    pub timezone: Option<String>,
    pub enabled: bool,
    pub kind: String,
    pub command: String,
    pub task_data: Map<String, Value>,
    pub run_on: Option<String>,
    /// `None` for the role that imports.
    pub owner: Option<String>,
}

/// Where an entry stands in its source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Source {
    Line(usize),
    /// pg_cron's `jobid`.
    Job(i64),
}

impl std::fmt::Display for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Line(number) => write!(f, "line {number}"),
            Self::Job(id) => write!(f, "job {id}"),
        }
    }
}

/// One job of the other scheduler, or why it cannot be carried over.
#[derive(Debug)]
pub(crate) struct Entry {
    pub source: Source,
    pub job: Result<NewJob, String>,
    /// What will differ from before, or from what its author may have meant.
    pub notes: Vec<String>,
}

/// The zone as the `timezone` column, where unset means UTC.
fn timezone_column(zone: &crate::schedule::Zone) -> Option<String> {
    (!zone.is_utc()).then(|| zone.name().to_owned())
}
