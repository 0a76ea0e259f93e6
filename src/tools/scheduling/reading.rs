//! The scheduling tools that change nothing.

use serde_json::{Value, json};

use super::Scheduler;
use super::catalog::{ListJobs, ListRuns, Preview, TimeNow, Why};
use super::timing::{fire_times, local_time};
use crate::job::RunStatus;
use crate::schedule::Zone;
use crate::store::{JobFilter, RunFilter};
use crate::tools::{ToolResult, cut};

const JOBS_PER_PAGE: u32 = 25;
const MAX_COUNT: usize = 100;

impl Scheduler {
    pub(super) async fn time_now(&self, arguments: TimeNow) -> ToolResult<Value> {
        let zone = arguments.timezone.as_deref().map_or(Ok(self.scope.zone), Zone::parse)?;
        let now = self.store.time_now().await?;
        Ok(json!({
            "utc": local_time(now, &Zone::utc()),
            "local": local_time(now, &zone),
            "weekday": zone.to_local(now).format("%A").to_string(),
            "timezone": zone.name(),
        }))
    }

    pub(super) async fn list_jobs(&self, arguments: ListJobs) -> ToolResult<Value> {
        let ListJobs { search, state, after } = arguments;
        let state = state.map(|state| state.parse()).transpose()?;
        let filter = JobFilter { search, state, after, limit: Some(JOBS_PER_PAGE), ..JobFilter::default() };
        let page = self.store.jobs(&filter).await?;
        let jobs = page.jobs.into_iter().map(|job| {
            json!({
                "name": job.name,
                "description": job.description,
                "kind": job.kind,
                "command": job.command,
                "schedule": job.status.schedule,
                "state": job.status.state,
                "next_run_at": job.status.next_run_at,
                "last_status": job.status.last_status,
                "problem": job.status.problem,
            })
        });
        Ok(json!({ "jobs": jobs.collect::<Value>(), "next": page.next }))
    }

    pub(super) async fn list_runs(&self, arguments: ListRuns) -> ToolResult<Value> {
        let status = arguments.status.map(|status| {
            RunStatus::named(&status.trim().to_lowercase()).ok_or(format!(
                "status: {:?} is not known. The tool's schema lists the choices.",
                cut(&status, 100)
            ))
        });
        let filter = RunFilter {
            job: arguments.name.as_ref().map(Into::into),
            statuses: status.transpose()?.into_iter().collect(),
            limit: Some(in_range("limit", arguments.limit.unwrap_or(10) as usize)? as u32),
            ..RunFilter::default()
        };
        let runs = self.store.runs(&filter).await?.into_iter().map(|run| {
            json!({
                "id": run.id,
                "job": run.job_name,
                "scheduled_for": run.scheduled_for,
                "slots": Some(run.slots).filter(|slots| *slots > 1),
                "attempt": run.attempt,
                "status": run.status,
                "finished_at": run.finished_at,
                "output": run.output,
                "error": run.error,
            })
        });
        Ok(json!({ "runs": runs.collect::<Value>() }))
    }

    pub(super) async fn preview_schedule(&self, Preview { when, count }: Preview) -> ToolResult<Value> {
        let (zone, now) = (when.timezone.as_deref(), self.store.time_now().await?);
        let schedule = when.schedule(zone, now)?;
        Ok(json!({
            "schedule": schedule.words(),
            "next_fire_times": fire_times(&schedule, now, in_range("count", count.unwrap_or(5))?),
            "warning": when.warning(zone, self.scope.zone),
        }))
    }

    pub(super) async fn why(&self, Why { name, at }: Why) -> ToolResult<Value> {
        Ok(serde_json::to_value(crate::tools::why::why(&self.store, &name, at.as_deref()).await?)?)
    }
}

fn in_range(argument: &str, count: usize) -> ToolResult<usize> {
    match count {
        1..=MAX_COUNT => Ok(count),
        _ => Err(format!("{argument}: {count} is out of range. Ask for 1 to {MAX_COUNT}.").into()),
    }
}
