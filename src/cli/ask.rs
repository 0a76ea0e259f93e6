//! `pgchime ask`: scheduling in plain language.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, anyhow, ensure};
use futures::future::BoxFuture;
use serde_json::{Map, Value};

use super::agent_args::ModelArgs;
use super::database::Database;
use super::mcp::ScopeArgs;
use super::print;
use crate::connect::http::Http;
use crate::kinds::agent::{Conversation, Model};
use crate::schedule::Zone;
use crate::tools::{GUIDE, Scheduler, Scope, ToolResult, ToolSpec, Toolset};

#[derive(clap::Args)]
pub(super) struct Args {
    /// What you want, such as "every weekday at 9, mail the team the number of new users"
    #[arg(required = true)]
    request: Vec<String>,

    /// The zone that your times are in [default: this machine's]
    #[arg(long, value_name = "ZONE", value_parser = Zone::parse)]
    timezone: Option<Zone>,

    #[command(flatten)]
    scope: ScopeArgs,

    #[command(flatten)]
    model: ModelArgs,
}

pub(super) async fn run(args: Args, database: &Database) -> anyhow::Result<()> {
    let request = args.request.join(" ");
    ensure!(!request.trim().is_empty(), "the request is empty. Say what to schedule, in quotes.");
    let model = Model::new(&args.model.settings(), Http::default()).map_err(anyhow::Error::msg)?.context(
        "no model is set. Set --model (PGCHIME_MODEL), with --model-key (PGCHIME_MODEL_KEY) for OpenAI or \
         Anthropic, or --model-url (PGCHIME_MODEL_URL) for another server.",
    )?;
    let zone = args.timezone.unwrap_or_else(Zone::system);
    let scheduler = Scheduler::open(database.store().await?, Scope { zone, ..args.scope.scope() }).await?;
    let changed = AtomicBool::new(false);
    let toolsets: [Box<dyn Toolset>; 1] = [Box::new(Reporting { scheduler, changed: &changed })];
    let system = format!(
        "{GUIDE} The user's time zone is {}. The user cannot reply: if the request is unclear, change nothing and \
         say what is missing. End with one or two sentences on what you did.",
        zone.name()
    );
    let mut conversation = Conversation::new(&model, &toolsets, &str::to_owned, &system, &request);
    let answer = loop {
        if let Some(answer) = conversation.step().await.map_err(|failure| anyhow!(failure.error))? {
            break answer;
        }
    };
    print::text(&answer)?;
    // Whatever the model claims.
    if !changed.load(Relaxed) {
        print::note("No job was changed.");
    }
    Ok(())
}

/// Prints each change as the database stored it, and at once, so that a later failure hides none.
struct Reporting<'a> {
    scheduler: Scheduler,
    changed: &'a AtomicBool,
}

impl Toolset for Reporting<'_> {
    fn specs(&self) -> Vec<ToolSpec> {
        self.scheduler.specs()
    }

    fn call<'a>(&'a self, name: &'a str, arguments: Map<String, Value>) -> BoxFuture<'a, ToolResult> {
        Box::pin(async move {
            let answer = self.scheduler.call(name, arguments).await?;
            let verb = match name {
                "add_job" => "Added",
                "update_job" | "toggle_job" => "Changed",
                "delete_job" => "Deleted",
                "run_now" => "Queued a run of",
                _ => return Ok(answer),
            };
            self.changed.store(true, Relaxed);
            // A closed pipe is no reason to tell the model that the change failed.
            let _ = print::text(&describe(verb, &serde_json::from_str(&answer)?));
            Ok(answer)
        })
    }
}

fn describe(verb: &str, job: &Value) -> String {
    let words = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
    let mut text = format!("{verb} {}\n", job["name"]);
    for field in ["command", "schedule", "next_fire_times", "tools", "state", "run_id", "warning", "problem"]
    {
        let value = match &job[field] {
            Value::Null => continue,
            Value::Array(items) => items.iter().map(words).collect::<Vec<_>>().join(", "),
            other => words(other),
        };
        text += &format!("  {:<16} {value}\n", field.replace('_', " "));
    }
    text + "\n"
}
