//! What to do about a job's slots: the policies, as one pure function.

use chrono::TimeDelta;
use serde::Serialize;

use super::{CatchUp, Definition, JobRow, Overlap, Profile, RunStatus, Time, Window};
use crate::schedule::{Schedule, Span};

#[cfg(test)]
mod tests;

const TICK: TimeDelta = TimeDelta::microseconds(1);
/// How many runs `catch_up = all` queues at a time. Further slots wait behind the cursor, at no cost.
const QUEUE_LIMIT: i64 = 100;

const RETIRED: &str = "the job was rescheduled, paused or deleted before this slot started";
const TOO_LATE: &str = "could not start within misfire_grace";
const SUPERSEDED: &str = "a later slot was due before this one could start (catch_up = latest)";
const OVERLAPPED: &str = "the job was still running at max_instances (overlap = skip)";
const ALL_PAUSED: &str = "all jobs were paused (chime.pause_all)";
const SUSPENDED: &str = "the job was suspended by its circuit breaker (suspend_after)";

/// How far a node looks into a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Look {
    /// Bring the cursor in line with the definition, and leave due slots where they are.
    Definition,
    /// Also apply the policies to due slots. With `may_start`, a slot that nothing holds back stays at the
    /// cursor, since starting it from there is cheaper than queueing it.
    Slots { may_start: bool },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Plan {
    pub last_slot: Option<Time>,
    pub next_slot: Option<Time>,
    pub unrun: Vec<Unrun>,
    pub queue: Vec<Queued>,
    /// Slots that were queued earlier and have not started are missed.
    pub supersede: bool,
    /// The oldest slot in progress is cancelled.
    pub replace: bool,
    pub wake: Wake,
}

/// A stretch of slots that will not run.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Unrun {
    pub first: Time,
    pub last: Time,
    pub count: u64,
    pub status: RunStatus,
    pub reason: &'static str,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Queued {
    pub slot: Time,
    pub expires_at: Option<Time>,
}

/// When the job needs the node next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Wake {
    /// When the next slot is due, if there is one.
    #[default]
    AtSlot,
    /// The next slot is due and free to start.
    Start,
    /// Slots are due, but the job's queue is full.
    Backlog,
}

impl Plan {
    pub(crate) fn touches_slots(&self) -> bool {
        !self.unrun.is_empty() || !self.queue.is_empty()
    }

    /// Whether the progress row must be written.
    pub(crate) fn changes(&self, row: &JobRow) -> bool {
        !row.progress.seen || self.touches_slots() || self.next_slot != row.progress.next_slot
    }

    fn drop_slots(&mut self, span: Span, status: RunStatus, reason: &'static str) {
        self.unrun.push(Unrun { first: span.first, last: span.last, count: span.count, status, reason });
        self.last_slot = Some(span.last);
    }
}

pub(crate) fn plan(row: &JobRow, look: Look) -> Plan {
    let mut plan = Plan { last_slot: row.progress.last_slot, ..Plan::default() };
    let schedule = row.definition.as_ref().and_then(|job| job.schedule.as_ref().ok());
    let once = schedule.and_then(Schedule::once);
    close_earlier_schedules(row, once, &mut plan);

    let (Some(job), Some(schedule)) = (row.definition.as_ref().filter(|job| job.enabled), schedule) else {
        return plan;
    };
    let slot_after = |last: Option<Time>| match once {
        Some(slot) => (last != Some(slot)).then_some(slot),
        None => schedule.next_after(last.map_or(job.slots_since, |last| last.max(job.slots_since))),
    };
    plan.next_slot = slot_after(plan.last_slot);
    if let (Look::Slots { may_start }, Some(first)) = (look, plan.next_slot) {
        let profile = Profile::of(job);
        Slots { row, job, schedule, profile: &profile }.apply_policies(first, may_start, &mut plan);
        plan.next_slot = slot_after(plan.last_slot);
    }
    plan
}

/// Records what schedules that are no longer in force still owed.
fn close_earlier_schedules(row: &JobRow, once: Option<Time>, plan: &mut Plan) {
    // A one-shot that is merely paused, or edited elsewhere, keeps its slot.
    let owes =
        |slot: Time, until: Time, plan: &Plan| slot <= until && ![plan.last_slot, once].contains(&Some(slot));
    for retired in &row.retired {
        let owed = match (retired.run_at, retired.schedule()) {
            (Some(slot), _) => owes(slot, retired.until, plan).then(|| single(slot)),
            (None, Ok(schedule)) => {
                let after = plan.last_slot.map_or(retired.since, |last| last.max(retired.since));
                schedule.span(after + TICK, retired.until)
            }
            (None, Err(_)) => None,
        };
        if let Some(span) = owed {
            plan.drop_slots(span, RunStatus::Missed, RETIRED);
        }
    }
    if row.progress.edited_silently {
        if let Some(slot) = row.progress.next_slot.filter(|&slot| owes(slot, row.read_at, plan)) {
            plan.drop_slots(single(slot), RunStatus::Missed, RETIRED);
        }
        if once.is_none() {
            plan.last_slot = plan.last_slot.max(Some(row.read_at));
        }
    }
    if row.progress.replaced && plan.last_slot == once {
        plan.last_slot = None;
    }
}

fn single(slot: Time) -> Span {
    Span { first: slot, last: slot, count: 1 }
}

struct Slots<'a> {
    row: &'a JobRow,
    job: &'a Definition,
    schedule: &'a Schedule,
    profile: &'a Profile,
}

impl Slots<'_> {
    /// In the contract's order: jitter, `misfire_grace`, `catch_up`, `overlap`.
    fn apply_policies(&self, first: Time, may_start: bool, plan: &mut Plan) {
        let now = self.row.read_at;
        let (last_before, unrun_before) = (plan.last_slot, plan.unrun.len());
        let Some(due) = self.due_by(first, now, now) else { return };
        let stretches = self.split_by_windows(due);
        let latest = stretches.iter().rfind(|(_, skipped)| skipped.is_none()).map(|(span, _)| span.last);

        for (span, skipped) in stretches {
            if let Some(reason) = skipped {
                plan.drop_slots(span, RunStatus::Skipped, reason);
                continue;
            }
            let Some(span) = self.drop_expired(span, plan) else { continue };
            match self.job.policy.catch_up {
                CatchUp::All if self.queue_oldest(span, plan) => {}
                CatchUp::All => {
                    plan.wake = Wake::Backlog;
                    return;
                }
                CatchUp::Latest if Some(span.last) == latest => self.admit_latest(span, plan),
                CatchUp::Latest => plan.drop_slots(span, RunStatus::Missed, SUPERSEDED),
            }
        }

        let idle = self.row.occupancy.begun + self.row.occupancy.waiting == 0;
        let paused = self.row.pause.is_some_and(|pause| pause.until.is_none_or(|until| until > due.last));
        let only_the_last = matches!(&plan.queue[..], [queued] if queued.slot == due.last);
        if may_start && idle && !paused && only_the_last && self.profile.starts_directly {
            plan.queue.clear();
            plan.last_slot = plan.unrun[unrun_before..].last().map(|unrun| unrun.last).or(last_before);
            plan.wake = Wake::Start;
        }
    }

    /// The slots in `from..=through` whose jittered time is no later than `deadline`.
    fn due_by(&self, from: Time, through: Time, deadline: Time) -> Option<Span> {
        let span = self.schedule.span(from, through.min(deadline))?;
        // Jitter stays below the gap to the next slot, so it can hold back only the last one.
        if self.profile.due(self.row.id, span.last) <= deadline {
            Some(span)
        } else {
            self.schedule.span(from, span.last - TICK)
        }
    }

    /// Cuts `due` into stretches, each with the reason to skip it, if any. A one-shot waits instead.
    fn split_by_windows(&self, due: Span) -> Vec<(Span, Option<&'static str>)> {
        let mut windows: Vec<(Window, &str)> =
            [(self.row.pause, ALL_PAUSED), (self.row.progress.suspension, SUSPENDED)]
                .into_iter()
                .filter_map(|(window, reason)| Some((window?, reason)))
                .filter(|(window, _)| {
                    self.schedule.once().is_none() && window.until.is_none_or(|until| until > due.first)
                })
                .collect();
        if windows.is_empty() {
            return vec![(due, None)];
        }
        windows.sort_by_key(|(window, _)| window.from);

        let mut stretches = Vec::new();
        let mut from = due.first;
        let mut cut_before = |end: Option<Time>, reason| {
            let through = end.map_or(due.last, |end| due.last.min(end - TICK));
            stretches.extend(self.schedule.span(from, through).map(|span| (span, reason)));
            from = from.max(through + TICK);
        };
        for (window, reason) in windows {
            cut_before(Some(window.from), None);
            cut_before(window.until, Some(reason));
        }
        cut_before(None, None);
        stretches
    }

    /// Records the slots that are past `misfire_grace`, and returns the rest.
    fn drop_expired(&self, span: Span, plan: &mut Plan) -> Option<Span> {
        let deadline =
            self.job.policy.misfire_grace.and_then(|grace| self.row.read_at.checked_sub_signed(grace + TICK));
        let Some(expired) = deadline.and_then(|deadline| self.due_by(span.first, span.last, deadline)) else {
            return Some(span);
        };
        plan.drop_slots(expired, RunStatus::Missed, TOO_LATE);
        self.schedule.span(expired.last + TICK, span.last)
    }

    /// Queues as much of `span` as there is room for. Returns whether that was all of it.
    fn queue_oldest(&self, span: Span, plan: &mut Plan) -> bool {
        let room = (QUEUE_LIMIT / self.job.policy.shards).max(1) - self.row.occupancy.waiting;
        let slots = std::iter::successors(Some(span.first), |&slot| self.schedule.next_after(slot));
        for slot in slots.take_while(|&slot| slot <= span.last) {
            if plan.queue.len() as i64 >= room {
                return false;
            }
            self.queue(slot, plan);
        }
        true
    }

    fn admit_latest(&self, span: Span, plan: &mut Plan) {
        if let Some(earlier) = self.schedule.span(span.first, span.last - TICK) {
            plan.drop_slots(earlier, RunStatus::Missed, SUPERSEDED);
        }
        plan.supersede = self.row.occupancy.waiting > 0;
        let at_limit = self.row.occupancy.begun >= self.job.policy.max_instances;
        match self.job.policy.overlap {
            Overlap::Skip if at_limit => plan.drop_slots(single(span.last), RunStatus::Skipped, OVERLAPPED),
            overlap => {
                plan.replace = at_limit && overlap == Overlap::Replace;
                self.queue(span.last, plan);
            }
        }
    }

    fn queue(&self, slot: Time, plan: &mut Plan) {
        let expires_at =
            self.job.policy.misfire_grace.map(|grace| self.profile.due(self.row.id, slot) + grace);
        plan.queue.push(Queued { slot, expires_at });
        plan.last_slot = Some(slot);
    }
}
