//! The scheduling tools as a model sees them. The comments on fields are part of what it reads.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::ToolSpec;

pub(crate) const READING: [&str; 5] = ["time_now", "list_jobs", "list_runs", "preview_schedule", "why"];
pub(crate) const WRITING: [&str; 5] = ["add_job", "update_job", "toggle_job", "delete_job", "run_now"];

/// How to use the tools together: the MCP server's instructions, and the start of `ask`'s prompt.
pub(crate) const GUIDE: &str = "You manage the jobs of pgchime, a scheduler. To have something done later or \
    repeatedly, store it with add_job; do not do it now. You do not know the date or time: call time_now before \
    you work out any time. When a tool answers with an error, correct the arguments and call it again.";

pub(super) fn specs() -> [ToolSpec; 10] {
    [
        ToolSpec::of::<TimeNow>(
            "time_now",
            "The current date, time and weekday, in UTC and in a time zone. Call it before you work out a time \
             such as \"in ten minutes\" or \"tomorrow at 9\".",
        ),
        ToolSpec::of::<ListJobs>("list_jobs", "Lists jobs by name, with their schedule, state and next run."),
        ToolSpec::of::<JobFields>(
            "add_job",
            "Stores a job, and returns its next fire times. Give exactly one of `at` (once), `cron` (by the \
             calendar) and `every` (a fixed rate). The `command` must not say when: for \"in one minute, mail the \
             team the number of new users\", it is \"Mail the team the number of new users\".",
        ),
        ToolSpec::of::<JobFields>(
            "update_job",
            "Changes the job with this `name`, and returns its next fire times. Give only what changes. A new \
             `at`, `cron` or `every` replaces the schedule.",
        ),
        ToolSpec::of::<ToggleJob>("toggle_job", "Pauses or resumes a job."),
        ToolSpec::of::<Named>(
            "delete_job",
            "Deletes a job. Its history is kept. To stop it for a while, use toggle_job.",
        ),
        ToolSpec::of::<Named>(
            "run_now",
            "Queues one run of a job at once, leaving its schedule alone. See list_runs for how it ended.",
        ),
        ToolSpec::of::<ListRuns>(
            "list_runs",
            "Lists runs, newest first, with their status, output and error.",
        ),
        ToolSpec::of::<Preview>(
            "preview_schedule",
            "Says in words what a schedule means, and lists its next fire times. It stores nothing. Give exactly \
             one of `at`, `cron` and `every`.",
        ),
        ToolSpec::of::<Why>("why", "Explains why a job did or did not run."),
    ]
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct TimeNow {
    /// An IANA zone, such as Europe/Berlin. By default the user's.
    pub timezone: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Named {
    /// The job's name, as list_jobs shows it.
    pub name: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Why {
    /// The job's name, as list_jobs shows it.
    pub name: String,
    /// The time at which it was expected to run, with its offset. Leave it out to ask about the present.
    pub at: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ToggleJob {
    /// The job's name, as list_jobs shows it.
    pub name: String,
    /// False pauses the job, and true resumes it.
    pub enabled: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ListJobs {
    /// A part of the name or description.
    pub search: Option<String>,
    /// One of scheduled, running, paused, done, failed, manual, invalid, suspended and deleted.
    pub state: Option<String>,
    /// The `next` of the previous answer, for more jobs.
    pub after: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ListRuns {
    /// A job's name. Leave it out for the runs of all jobs.
    pub name: Option<String>,
    /// One of pending, running, succeeded, failed, timed_out, cancelled, lost, skipped and missed.
    pub status: Option<String>,
    /// How many runs: 10 by default, and 100 at most.
    pub limit: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct When {
    /// Run once. A time with its offset, such as 2027-03-01T09:00:00+01:00, or a delay, such as "in 10 minutes".
    pub at: Option<String>,
    /// Five fields: minute hour day month weekday. "0 9 * * 1-5" is 09:00 from Monday to Friday. Give `timezone` too.
    pub cron: Option<String>,
    /// A fixed rate, counted from now, such as "90s", "15 minutes" or "2h".
    pub every: Option<String>,
    /// The IANA zone of `cron`, or of an `at` without an offset, such as Europe/Berlin.
    pub timezone: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Preview {
    #[serde(flatten)]
    pub when: When,
    /// How many fire times: 5 by default, and 100 at most.
    pub count: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct JobFields {
    /// Short and unique, such as weekly-signup-report.
    pub name: Option<String>,
    /// The instruction that an agent carries out at each fire time, without the time part. That agent sees nothing of this conversation, so include every detail.
    pub command: Option<String>,
    #[serde(flatten)]
    pub when: When,
    /// What that agent needs: sql reads the database, sql_write changes it, send_mail sends mail, http calls a URL. Without tools it can only write an answer.
    pub tools: Option<Vec<String>>,
    /// A note for people.
    pub description: Option<String>,
    /// What `command` is: agent (an instruction, the default), sql (statements), http (a URL), shell (a command line) or handler (its name).
    pub kind: Option<String>,
    /// The options of a kind other than agent, such as {"method": "POST"} for http.
    pub task_data: Option<Map<String, Value>>,
}
