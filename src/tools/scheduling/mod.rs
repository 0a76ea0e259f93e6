//! The scheduling tools for one caller: which of them it has, and what it may do with them.

use futures::future::BoxFuture;
use serde_json::{Map, Value, json};

use super::{ToolResult, ToolSpec, Toolset, no_such_tool, read_arguments};
use crate::job::JobKind;
use crate::schedule::Zone;
use crate::store::{Error, Store};

mod catalog;
mod editing;
mod reading;
mod timing;

pub(crate) use catalog::{GUIDE, READING, WRITING};
pub(crate) use editing::tool_names;

/// Limits on top of the grants of the store's role.
#[derive(Clone)]
pub(crate) struct Scope {
    pub read_only: bool,
    /// The kinds of job that may be created and changed.
    pub kinds: Vec<JobKind>,
    /// When the caller is an agent job: its own tools, which are all that it may call or pass on.
    pub own_tools: Option<Vec<String>>,
    /// The user's zone, which `time_now` reports.
    pub zone: Zone,
}

impl Default for Scope {
    fn default() -> Self {
        Self { read_only: false, kinds: vec![JobKind::Agent], own_tools: None, zone: Zone::system() }
    }
}

pub(crate) struct Scheduler {
    store: Store,
    scope: Scope,
    /// The tools that a job may be given.
    givable: Vec<String>,
}

impl Scheduler {
    pub(crate) async fn open(store: Store, scope: Scope) -> Result<Self, Error> {
        let mut givable = match WRITING.iter().any(|tool| scope.offers(tool)) {
            true => store.allowed_tools(None).await?,
            false => Vec::new(),
        };
        givable.retain(|tool| scope.own_tools.as_ref().is_none_or(|own| own.contains(tool)));
        Ok(Self { store, scope, givable })
    }

    /// Shows only the choices that would be accepted.
    fn narrow(&self, spec: &mut ToolSpec) {
        let required = if spec.name == "add_job" { "command" } else { "name" };
        spec.schema.insert("required".into(), json!([required]));
        let Some(Value::Object(arguments)) = spec.schema.get_mut("properties") else { return };
        if self.givable.is_empty() {
            arguments.remove("tools");
            spec.description += " No tools may be given to a job, so its agent can only write an answer. An admin \
                                 allows some with chime.allow_tools().";
        } else {
            arguments["tools"]["items"]["enum"] = json!(self.givable);
        }
        if self.scope.kinds == [JobKind::Agent] {
            arguments.retain(|name, _| name != "kind" && name != "task_data");
        } else {
            arguments["kind"]["enum"] = self.scope.kinds.iter().map(|kind| kind.as_str()).collect();
        }
    }

    async fn dispatch(&self, name: &str, arguments: Map<String, Value>) -> ToolResult<Value> {
        match Some(name).filter(|name| self.scope.offers(name)) {
            Some("time_now") => self.time_now(read_arguments(arguments)?).await,
            Some("list_jobs") => self.list_jobs(read_arguments(arguments)?).await,
            Some("list_runs") => self.list_runs(read_arguments(arguments)?).await,
            Some("preview_schedule") => self.preview_schedule(read_arguments(arguments)?).await,
            Some("why") => self.why(read_arguments(arguments)?).await,
            Some("add_job") => self.add_job(read_arguments(arguments)?).await,
            Some("update_job") => self.update_job(read_arguments(arguments)?).await,
            Some("toggle_job") => self.toggle_job(read_arguments(arguments)?).await,
            Some("delete_job") => self.delete_job(read_arguments(arguments)?).await,
            Some("run_now") => self.run_now(read_arguments(arguments)?).await,
            _ => Err(no_such_tool(name, &self.specs())),
        }
    }
}

impl Scope {
    fn offers(&self, tool: &str) -> bool {
        let listed = self.own_tools.as_ref().is_none_or(|own| own.iter().any(|own| own == tool));
        tool == "time_now" || listed && (READING.contains(&tool) || !self.read_only)
    }
}

impl Toolset for Scheduler {
    fn specs(&self) -> Vec<ToolSpec> {
        let mut specs: Vec<_> =
            catalog::specs().into_iter().filter(|spec| self.scope.offers(&spec.name)).collect();
        let editors = specs.iter_mut().filter(|spec| spec.name == "add_job" || spec.name == "update_job");
        editors.for_each(|spec| self.narrow(spec));
        specs
    }

    fn call<'a>(&'a self, name: &'a str, arguments: Map<String, Value>) -> BoxFuture<'a, ToolResult> {
        Box::pin(async move {
            let mut answer = self.dispatch(name, arguments).await?;
            drop_nulls(&mut answer);
            Ok(answer.to_string())
        })
    }
}

/// They cost tokens and say nothing.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        _ => {}
    }
}
