//! The scheduling tools that change jobs, and the checks that keep a caller within its scope.

use serde_json::{Map, Value, json};

use super::Scheduler;
use super::catalog::{JobFields, Named, ToggleJob};
use super::timing::fire_times;
use crate::job::JobKind;
use crate::schedule::Schedule;
use crate::store::{Job, JobPatch};
use crate::tools::{ToolResult, cut};

const FIRE_TIMES: usize = 3;

/// As `chime.tool_names` reads them.
pub(crate) fn tool_names(listed: &[String]) -> Vec<String> {
    let mut names: Vec<_> = listed.iter().map(|name| name.trim().to_lowercase()).collect();
    names.sort();
    names.dedup();
    names
}

impl Scheduler {
    pub(super) async fn add_job(&self, fields: JobFields) -> ToolResult<Value> {
        if fields.command.is_none() {
            return Err(
                "`command` is missing. Give the instruction to carry out, without its time part.".into()
            );
        }
        let warning = fields.when.warning(fields.when.timezone.as_deref(), self.scope.zone);
        let job = self.store.create_job(&self.patch(fields, None).await?).await?;
        self.report(&job, warning).await
    }

    pub(super) async fn update_job(&self, fields: JobFields) -> ToolResult<Value> {
        let name = fields.name.as_ref().ok_or("`name` is missing. Say which job to change.")?;
        let job = self.job_to_direct(name).await?;
        let zone = fields.when.timezone.as_deref().or(job.definition.timezone.as_deref());
        let warning = fields.when.warning(zone, self.scope.zone);
        let job = self.store.update_job(job.id, &self.patch(fields, Some(&job)).await?).await?;
        self.report(&job, warning).await
    }

    pub(super) async fn toggle_job(&self, ToggleJob { name, enabled }: ToggleJob) -> ToolResult<Value> {
        let job = match enabled {
            true => self.store.resume_job(self.job_to_direct(&name).await?.id).await?,
            false => self.store.pause_job(self.job_to_stop(&name).await?.id).await?,
        };
        self.report(&job, None).await
    }

    pub(super) async fn delete_job(&self, Named { name }: Named) -> ToolResult<Value> {
        let job = self.store.delete_job(self.job_to_stop(&name).await?.id).await?;
        Ok(json!({ "name": job.definition.name, "state": job.status.state }))
    }

    pub(super) async fn run_now(&self, Named { name }: Named) -> ToolResult<Value> {
        let run = self.store.run_now(self.job_to_direct(&name).await?.id, None, None).await?;
        Ok(json!({ "name": run.job_name, "run_id": run.id, "status": run.status }))
    }

    async fn job_to_stop(&self, name: &str) -> ToolResult<Job> {
        let job = self.store.job(name).await?;
        self.permit_kind(&job.definition.kind)?;
        if job.deleted_at.is_some() {
            return Err(format!("job {name:?} is deleted. Add a new job under another name.").into());
        }
        Ok(job)
    }

    /// Whoever edits or starts a job has the use of its tools.
    async fn job_to_direct(&self, name: &str) -> ToolResult<Job> {
        let job = self.job_to_stop(name).await?;
        let within = self.permit_tools(&tools_of(&job)?);
        within
            .map_err(|error| format!("job {name:?} can only be paused or deleted from here: {}", error.0))?;
        Ok(job)
    }

    fn permit_kind(&self, kind: &str) -> ToolResult<JobKind> {
        let known =
            JobKind::named(&kind.trim().to_lowercase()).filter(|kind| self.scope.kinds.contains(kind));
        known.ok_or_else(|| {
            let kinds: Vec<_> = self.scope.kinds.iter().map(|kind| kind.as_str()).collect();
            let (kind, kinds) = (cut(kind, 100), kinds.join(", "));
            format!("jobs of kind {kind:?} cannot be created or changed from here, only of kind {kinds}.")
                .into()
        })
    }

    fn permit_tools(&self, tools: &[String]) -> ToolResult<()> {
        let Some(tool) = tools.iter().find(|tool| *tool != "time_now" && !self.givable.contains(tool)) else {
            return Ok(());
        };
        let others = if self.givable.is_empty() { "none".into() } else { self.givable.join(", ") };
        let own =
            if self.scope.own_tools.is_some() { ", and a job passes on only tools that it has" } else { "" };
        Err(format!(
            "the tool {:?} may not be given to a job. Those that may: {others}. An admin allows tools with \
             chime.allow_tools(){own}.",
            cut(tool, 100)
        )
        .into())
    }

    /// For a new job, or for `job` at the version that was checked.
    async fn patch(&self, fields: JobFields, job: Option<&Job>) -> ToolResult<JobPatch> {
        let JobFields { name, command, when, tools, description, kind, task_data } = fields;
        let stored = job.map(|job| &job.definition);
        let kind = self.permit_kind(kind.as_deref().or(stored.map(|job| &*job.kind)).unwrap_or("agent"))?;
        if stored.is_some_and(|job| job.kind != kind.as_str()) {
            return Err("a job's kind cannot be changed from here. Add a new job.".into());
        }
        let mut patch = JobPatch {
            name: job.is_none().then_some(name),
            kind: Some(Some(kind.to_string())),
            command: command.map(Some),
            description: description.map(Some),
            timezone: when.timezone.clone().map(Some),
            version: job.map(|job| job.version),
            ..JobPatch::default()
        };
        if job.is_none() || when.is_given() {
            let zone = when.timezone.as_deref().or(stored.and_then(|job| job.timezone.as_deref()));
            let once = when.schedule(zone, self.store.time_now().await?)?.once();
            patch.run_at = Some(once.map(|time| time.to_rfc3339()));
            (patch.cron_expr, patch.every) = (Some(when.cron), Some(when.every));
        }
        let task_data = match (kind, tools, task_data.filter(|data| !data.is_empty())) {
            (JobKind::Agent, _, Some(_)) => {
                return Err("an agent job takes `tools`, and no `task_data`.".into());
            }
            (JobKind::Agent, Some(tools), None) => {
                let tools = tool_names(&tools);
                self.permit_tools(&tools)?;
                let mut options = job.map(options_of).transpose()?.unwrap_or_default();
                options.insert("tools".into(), serde_json::value::to_raw_value(&tools)?);
                Some(serde_json::to_string(&options)?)
            }
            (_, Some(tools), _) if !tools.is_empty() => return Err("only an agent job has `tools`.".into()),
            (_, _, task_data) => task_data.as_ref().map(serde_json::to_string::<Map<_, _>>).transpose()?,
        };
        patch.task_data = task_data.map(|text| text.parse()).transpose()?.map(Some);
        Ok(patch)
    }

    async fn report(&self, job: &Job, warning: Option<String>) -> ToolResult<Value> {
        let row = &job.definition;
        let schedule = job.schedule();
        // The change is made, so from here on nothing may look like a failure that invites a second call.
        let now = self.store.time_now().await.unwrap_or(job.updated_at);
        let unrunnable = row.kind == "agent" && self.store.has_agent_node().await.is_ok_and(|has| !has);
        let schedule = schedule.ok();
        Ok(json!({
            "name": row.name,
            "kind": row.kind,
            "command": cut(&row.command, 2000),
            "tools": tools_of(job).ok().filter(|tools| !tools.is_empty()),
            "schedule": schedule.as_ref().map_or(job.status.schedule.clone(), Schedule::words),
            "state": job.status.state,
            "next_fire_times": schedule.filter(|_| row.enabled).map(|schedule| fire_times(&schedule, now, FIRE_TIMES)),
            "warning": warning,
            "problem": unrunnable.then_some("no live node has a model, so the job waits for one: `pgchime run --model NAME`"),
        }))
    }
}

/// Values stay as text, so that an edit of the tools rounds no number in `args`.
type Options = std::collections::BTreeMap<String, Box<serde_json::value::RawValue>>;

fn options_of(job: &Job) -> ToolResult<Options> {
    Ok(serde_json::from_str(job.definition.task_data.as_str())?)
}

fn tools_of(job: &Job) -> ToolResult<Vec<String>> {
    let listed =
        options_of(job)?.remove("tools").map(|tools| serde_json::from_str::<Vec<String>>(tools.get()));
    Ok(tool_names(&listed.transpose()?.unwrap_or_default()))
}
