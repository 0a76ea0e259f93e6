//! Which entries are new, and what to call them. An import never changes a job that exists.

use std::collections::{HashMap, HashSet};

use serde::Serialize;

use super::{Entry, NewJob, Source};
use crate::job::Time;
use crate::schedule::{Columns, Schedule};

/// Leaves room for a number within the limit on names.
const LONGEST_NAME: usize = 190;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Action {
    Create,
    Created,
    /// An earlier import made it.
    Exists,
    Refused,
}

#[derive(Debug, Serialize)]
pub(crate) struct Step {
    pub source: Source,
    pub action: Action,
    /// For `Exists`, the job as it is now.
    pub job: Option<NewJob>,
    pub next_run_at: Option<Time>,
    pub problem: Option<String>,
    pub notes: Vec<String>,
}

impl Step {
    pub(crate) fn refuse(&mut self, problem: impl ToString) {
        (self.action, self.problem, self.next_run_at) = (Action::Refused, Some(problem.to_string()), None);
    }

    pub(crate) fn set_next_run(&mut self, now: Time) {
        self.next_run_at =
            self.job.as_ref().filter(|job| job.enabled && self.problem.is_none()).and_then(|job| {
                let (cron_expr, timezone) = (job.cron_expr.as_deref(), job.timezone.as_deref());
                Schedule::new(Columns { cron_expr, timezone, set_at: now, ..Columns::default() })
                    .ok()?
                    .next_after(now)
            });
    }
}

/// `existing` holds at least the jobs that share an entry's command or description, or the start of its name.
/// Deleted ones count, as not enabled.
pub(crate) fn plan(entries: Vec<Entry>, existing: Vec<NewJob>, now: Time) -> Vec<Step> {
    let mut taken: HashSet<String> = existing.iter().map(|job| job.name.clone()).collect();
    let twins = find_twins(&entries, existing);
    // An entry keeps its own name rather than lose it to another's numbered one.
    let wanted: HashSet<String> =
        entries.iter().flat_map(|entry| &entry.job).map(|job| job.name.clone()).collect();
    let mut last_numbers = HashMap::new();
    let step = |(Entry { source, job, notes }, twin): (Entry, Option<NewJob>)| {
        let mut step =
            Step { source, action: Action::Create, job: None, next_run_at: None, problem: None, notes };
        match (job, twin) {
            (Err(problem), _) => step.refuse(problem),
            (Ok(job), Some(twin)) => {
                step.notes.clear();
                step.action = Action::Exists;
                // Success tells the user that the other scheduler is no longer needed for this job.
                if job.enabled && !(twin.enabled && does_the_same(&job, &twin)) {
                    let difference = if twin.enabled { "differs from it" } else { "is paused or deleted" };
                    let other_source = match source {
                        Source::Line(_) => " If this is another crontab, import it under another file name.",
                        Source::Job(_) => "",
                    };
                    step.refuse(format!(
                        "the job \"{}\", from an earlier import, {difference}. Edit that job, or DELETE its row and import again.{other_source}",
                        twin.name
                    ));
                }
                step.job = Some(twin);
            }
            (Ok(mut job), None) => {
                let base: String = job.name.chars().take(LONGEST_NAME).collect();
                if job.name != base || !taken.insert(base.clone()) {
                    let number = last_numbers.entry(base.clone()).or_insert(1);
                    job.name = loop {
                        *number += 1;
                        let name = format!("{base}-{number}");
                        if !wanted.contains(&name) && taken.insert(name.clone()) {
                            break name;
                        }
                    };
                    if let Source::Job(_) = source {
                        step.notes
                            .push(format!("its name is taken or too long, so it becomes \"{}\"", job.name));
                    }
                }
                step.job = Some(job);
            }
        }
        step.set_next_run(now);
        step
    };
    entries.into_iter().zip(twins).map(step).collect()
}

/// Pairs entries with the jobs that earlier imports made of them, the surest likeness first.
fn find_twins(entries: &[Entry], mut existing: Vec<NewJob>) -> Vec<Option<NewJob>> {
    let likenesses: [fn(&NewJob, &NewJob) -> bool; 4] = [
        |new, old| new.description == old.description && does_the_same(new, old),
        |new, old| new.description == old.description && new.command == old.command,
        |new, old| new.description == old.description && is_named_after(old, new),
        does_the_same,
    ];
    let mut twins = vec![None; entries.len()];
    for alike in likenesses {
        for (entry, twin) in entries.iter().zip(&mut twins).filter(|(_, twin)| twin.is_none()) {
            let position =
                entry.job.as_ref().ok().and_then(|new| existing.iter().position(|old| alike(new, old)));
            *twin = position.map(|position| existing.remove(position));
        }
    }
    twins
}

fn is_named_after(old: &NewJob, new: &NewJob) -> bool {
    let suffix = old.name.strip_prefix(&new.name);
    suffix.is_some_and(|suffix| {
        suffix.is_empty() || suffix.strip_prefix('-').is_some_and(|n| n.parse::<u32>().is_ok())
    })
}

fn does_the_same(new: &NewJob, old: &NewJob) -> bool {
    (&new.command, &new.kind, &new.cron_expr, &new.timezone, &new.task_data, &new.run_on)
        == (&old.command, &old.kind, &old.cron_expr, &old.timezone, &old.task_data, &old.run_on)
        && (new.owner.is_none() || new.owner == old.owner)
}
