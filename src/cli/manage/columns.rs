//! The flags of `add` and `edit`: one for each column of `chime.cron_jobs`.

use crate::store::{JobPatch, Json};

/// An empty value unsets a column, or restores its default.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub(super) struct Columns {
    /// The SQL, URL, command line, handler name or instruction
    #[arg(long, short, allow_hyphen_values = true)]
    pub command: Option<String>,
    /// sql, http, shell, handler or agent [default: sql]
    #[arg(long)]
    kind: Option<String>,
    /// The kind's options. The "args" key holds the job's own parameters
    #[arg(long, value_name = "JSON", value_parser = or_unset::<Json>)]
    task_data: Option<OrUnset<Json>>,
    /// Free text
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
    /// The role whose rights the job has
    #[arg(long, value_name = "ROLE")]
    owner: Option<String>,

    /// A cron expression, in quotes: '30 2 * * *', @daily
    #[arg(long = "cron", alias = "cron-expr", value_name = "EXPR", help_heading = "Schedule")]
    cron_expr: Option<String>,
    /// A fixed rate: 90s, '5 minutes', 1h30m
    #[arg(long, value_name = "INTERVAL", help_heading = "Schedule")]
    every: Option<String>,
    /// Once, at a time with an offset, or in the job's time zone
    #[arg(long = "at", alias = "run-at", value_name = "TIME", help_heading = "Schedule")]
    run_at: Option<String>,
    /// An IANA time zone, such as Europe/Berlin [default: UTC]
    #[arg(long, value_name = "ZONE", help_heading = "Schedule")]
    timezone: Option<String>,
    /// No slot lies before this time
    #[arg(long, value_name = "TIME", help_heading = "Schedule")]
    starts_at: Option<String>,
    /// No slot lies at or after this time
    #[arg(long, value_name = "TIME", help_heading = "Schedule")]
    ends_at: Option<String>,
    /// Delay each slot by less than this
    #[arg(long, value_name = "INTERVAL", help_heading = "Schedule")]
    jitter: Option<String>,

    /// End a run that takes longer
    #[arg(long, value_name = "INTERVAL", help_heading = "Failures")]
    timeout: Option<String>,
    /// How many attempts at a slot may fail [default: 1]
    #[arg(long, value_name = "N", value_parser = or_unset::<i32>, help_heading = "Failures")]
    max_attempts: Option<OrUnset<i32>>,
    /// The wait before the second attempt. It doubles [default: 10s]
    #[arg(long, value_name = "INTERVAL", help_heading = "Failures")]
    retry_backoff: Option<String>,
    /// For a run lost with its node: retry or fail [default: retry]
    #[arg(long, value_name = "POLICY", help_heading = "Failures")]
    on_crash: Option<String>,
    /// Run failed, skipped and missed slots this recent again
    #[arg(long, value_name = "INTERVAL", help_heading = "Failures")]
    repair_window: Option<String>,
    /// Suspend the job after this many failures in a row
    #[arg(long, value_name = "N", value_parser = or_unset::<i32>, help_heading = "Failures")]
    suspend_after: Option<OrUnset<i32>>,
    /// How long a suspended job skips slots before a probe [default: 5m]
    #[arg(long, value_name = "INTERVAL", help_heading = "Failures")]
    suspend_for: Option<String>,

    /// Slots in progress at once, over all nodes [default: 1]
    #[arg(long, value_name = "N", value_parser = or_unset::<i32>, help_heading = "Policies")]
    max_instances: Option<OrUnset<i32>>,
    /// At that limit: queue, skip or replace [default: queue]
    #[arg(long, value_name = "POLICY", help_heading = "Policies")]
    overlap: Option<String>,
    /// Of several waiting slots, run the latest or all [default: latest]
    #[arg(long, value_name = "POLICY", help_heading = "Policies")]
    catch_up: Option<String>,
    /// A slot that cannot start within this is missed
    #[arg(long, value_name = "INTERVAL", help_heading = "Policies")]
    misfire_grace: Option<String>,
    /// What an edit does to a run in progress: finish or cancel [default: finish]
    #[arg(long, value_name = "POLICY", help_heading = "Policies")]
    on_change: Option<String>,
    /// Runs for each slot [default: 1]
    #[arg(long, value_name = "N", value_parser = or_unset::<i32>, help_heading = "Policies")]
    shards: Option<OrUnset<i32>>,
    /// A group whose limit the job shares
    #[arg(long, value_name = "NAME", help_heading = "Policies")]
    concurrency_group: Option<String>,
    /// Only nodes with this --label run the job
    #[arg(long, value_name = "LABEL", help_heading = "Policies")]
    run_on: Option<String>,
    /// Remove a one-shot and its history this long after it finished
    #[arg(long, value_name = "INTERVAL", help_heading = "Policies")]
    delete_after: Option<String>,
}

/// A name of its own, because clap reads `Option<Option<T>>` as a flag whose value may be left out.
type OrUnset<T> = Option<T>;

fn or_unset<T: std::str::FromStr>(text: &str) -> Result<OrUnset<T>, T::Err> {
    Some(text.trim()).filter(|text| !text.is_empty()).map(str::parse).transpose()
}

impl From<Columns> for JobPatch {
    fn from(flags: Columns) -> Self {
        // The table reads empty text as NULL.
        Self {
            command: flags.command.map(Some),
            kind: flags.kind.map(Some),
            task_data: flags.task_data,
            description: flags.description.map(Some),
            owner: flags.owner.map(Some),
            cron_expr: flags.cron_expr.map(Some),
            every: flags.every.map(Some),
            run_at: flags.run_at.map(Some),
            timezone: flags.timezone.map(Some),
            starts_at: flags.starts_at.map(Some),
            ends_at: flags.ends_at.map(Some),
            jitter: flags.jitter.map(Some),
            timeout: flags.timeout.map(Some),
            max_attempts: flags.max_attempts,
            retry_backoff: flags.retry_backoff.map(Some),
            on_crash: flags.on_crash.map(Some),
            repair_window: flags.repair_window.map(Some),
            suspend_after: flags.suspend_after,
            suspend_for: flags.suspend_for.map(Some),
            max_instances: flags.max_instances,
            overlap: flags.overlap.map(Some),
            catch_up: flags.catch_up.map(Some),
            misfire_grace: flags.misfire_grace.map(Some),
            on_change: flags.on_change.map(Some),
            shards: flags.shards,
            concurrency_group: flags.concurrency_group.map(Some),
            run_on: flags.run_on.map(Some),
            delete_after: flags.delete_after.map(Some),
            name: None,
            enabled: None,
            version: None,
        }
    }
}
