//! The rows of pg_cron's `cron.job` as SQL jobs.

use chrono::TimeDelta;
use serde::Deserialize;
use serde_json::{Map, json};

use super::{Entry, NewJob, Source, timezone_column, vixie};
use crate::job::Time;
use crate::job::script::Script;
use crate::schedule::{Recurrence, Zone};

/// pg_cron starts a slot within a second or so, and notices an edit as quickly.
const START_DELAY: TimeDelta = TimeDelta::seconds(4);
/// The time that switching a job over may take.
pub(crate) const SWITCH_TIME: TimeDelta = TimeDelta::seconds(6);

/// A row of `cron.job`.
#[derive(Clone, Debug, Default, Deserialize)]
pub(crate) struct CronJob {
    pub jobid: i64,
    pub jobname: Option<String>,
    pub schedule: String,
    pub command: String,
    pub database: String,
    pub username: String,
    pub active: bool,
    /// The host and port, if they are not the server's own.
    pub elsewhere: Option<String>,
    /// The `TimeZone` that its sessions had.
    pub session_zone: String,
}

/// pg_cron's settings.
pub(crate) struct Settings {
    pub zone: Zone,
    /// `cron.match_dom_and_dow`.
    pub both_days_must_match: bool,
}

/// What the server with the `chime` schema has, of the roles and databases that the jobs name.
#[derive(Debug, Default, Deserialize)]
pub(crate) struct Destination {
    pub database: String,
    pub databases: Vec<String>,
    /// The role that nodes log in as.
    pub node_role: String,
    pub admins: Vec<String>,
    /// The other roles that may have SQL jobs.
    pub granted: Vec<String>,
}

pub(crate) fn translate(job: &CronJob, settings: &Settings, destination: &Destination) -> Entry {
    let mut notes = Vec::new();
    Entry { source: Source::Job(job.jobid), job: row(job, settings, destination, &mut notes), notes }
}

fn row(
    job: &CronJob,
    settings: &Settings,
    destination: &Destination,
    notes: &mut Vec<String>,
) -> Result<NewJob, String> {
    let cron_expr = schedule(&job.schedule, settings, notes)?;
    if let Some(server) = &job.elsewhere {
        return Err(format!(
            "it runs on another server, {server}. Create it by hand, with \"connection\" in task_data."
        ));
    }
    if !destination.databases.contains(&job.database) {
        return Err(format!("its database \"{}\" does not exist on pgchime's server", job.database));
    }
    notes.extend(login(&job.username, destination)?);
    let script = Script::parse(&job.command);
    if script.statements.is_empty() {
        return Err("its command is empty".into());
    }
    if script.statements.iter().any(|statement| statement.has("cron")) {
        notes.push("its command uses the cron schema, which goes with the extension".into());
    }

    let timezone = timezone_column(&settings.zone);
    let mut task_data = Map::new();
    if job.database != destination.database {
        task_data.insert("database".into(), json!(job.database));
    }
    // Our `timezone` is also the session's, and pg_cron's is not.
    if timezone.as_ref().is_some_and(|zone| *zone != job.session_zone) {
        task_data.insert("settings".into(), json!({"TimeZone": job.session_zone}));
    }
    // pg_cron sends a command as one message, which makes several statements one transaction.
    if let [.., _, last] = &script.statements[..]
        && !script.is_transactional()
    {
        if !script.statements.iter().any(|statement| statement.controls_transaction()) {
            task_data.insert("transaction".into(), json!(true));
            notes.push(
                "it stays one transaction, in which VACUUM, CONCURRENTLY and a procedure's COMMIT fail, as they did in \
                 pg_cron. \"transaction\": false in task_data makes them work."
                    .into(),
            );
        } else if !(script.statements[0].controls_transaction() && last.controls_transaction()) {
            notes.push("its statements outside BEGIN and COMMIT now commit one by one".into());
        }
    }
    let name = job.jobname.as_deref().map(str::trim).filter(|name| !name.is_empty());
    Ok(NewJob {
        name: name.map_or_else(|| format!("pg-cron-{}", job.jobid), str::to_owned),
        description: Some(format!("Imported from pg_cron job {}", job.jobid)),
        cron_expr: Some(cron_expr),
        timezone,
        enabled: job.active,
        kind: "sql".into(),
        command: job.command.clone(),
        task_data,
        run_on: None,
        owner: Some(job.username.clone()),
    })
}

/// Returns a note on how the job will log in.
fn login(role: &String, destination: &Destination) -> Result<Option<String>, String> {
    let node_role = &destination.node_role;
    if role == node_role {
        Ok(None)
    } else if destination.admins.contains(role) {
        Ok(Some(format!(
            "\"{role}\" is an admin, so the job runs on the nodes' login, with the rights of \"{node_role}\""
        )))
    } else if destination.granted.contains(role) {
        Ok(Some(format!("nodes log in as \"{role}\" for it, with the password from their .pgpass")))
    } else {
        let literal = postgres_protocol::escape::escape_literal(role);
        Err(format!(
            "its role \"{role}\" may not have SQL jobs here. First run: SELECT chime.grant_access({literal}, '{{sql}}')"
        ))
    }
}

fn schedule(text: &str, settings: &Settings, notes: &mut Vec<String>) -> Result<String, String> {
    let words: Vec<&str> = text.split_whitespace().collect();
    if let [_, unit] = words[..]
        && ["second", "seconds"].contains(&unit.to_lowercase().as_str())
    {
        return vixie::checked(words.join(" ").to_lowercase());
    }
    // pg_cron reads five fields or a macro, each as far as it makes sense, and ignores the rest.
    let count = if text.trim_start().starts_with('@') { 1 } else { 5 };
    let is_foreign = |c: char| !c.is_ascii_alphanumeric() && !"*/,-$@".contains(c);
    let fields: Vec<&str> = words
        .iter()
        .take(count)
        .map(|word| word.split(is_foreign).next().filter(|read| !read.is_empty()).unwrap_or(word))
        .collect();
    let expr = vixie::translate(&fields, notes)?;
    if fields != words {
        notes.push(format!(
            "pg_cron reads \"{}\" as \"{}\", and that is kept",
            words.join(" "),
            fields.join(" ")
        ));
    }
    if let [_, _, day, _, weekday] = fields[..]
        && settings.both_days_must_match
        && !day.starts_with('*')
        && !weekday.starts_with('*')
    {
        return Err(format!(
            "with cron.match_dom_and_dow, day {day} and weekday {weekday} must both match, and here either would. \
             Create it by hand: 1#1 is a month's first Monday."
        ));
    }
    Ok(expr)
}

/// Whether a slot lies so near that pg_cron may have yet to start it, or may start it before it sees the job
/// switched off. An interval has no fixed slots to double or to miss.
pub(crate) fn has_slot_near(job: &NewJob, from: Time, until: Time) -> bool {
    let recurrence =
        job.cron_expr.as_deref().and_then(|expr| Recurrence::parse(expr, job.timezone.as_deref()).ok());
    let recurrence = recurrence.filter(|recurrence| matches!(recurrence, Recurrence::Cron(_)));
    recurrence
        .and_then(|recurrence| recurrence.after_slot(from - START_DELAY))
        .is_some_and(|slot| slot <= until)
}
