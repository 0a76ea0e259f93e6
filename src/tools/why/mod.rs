//! Why a job did not run, or ran twice: the cause and the fix, from recorded facts.

use chrono::{NaiveTime, TimeDelta, Timelike};
use serde::Serialize;

use crate::job::Time;
use crate::schedule::{Schedule, Zone, parse_instant};
use crate::store::evidence::{Act, Past, Present};
use crate::store::{Answer, ErrorKind, Job, JobRef, RequestError, Run, Store};

mod attempts;
mod obstacles;

const TICK: TimeDelta = TimeDelta::microseconds(1);

/// What became of a job's slot, and what to do about it.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "web", derive(utoipa::ToSchema))]
pub(crate) struct Why {
    pub job: String,
    /// The slot that this is about, if it is about one.
    pub slot: Option<chrono::DateTime<chrono::Utc>>,
    pub cause: Cause,
    pub explanation: String,
    /// Null when nothing is wrong.
    pub fix: Option<String>,
    /// The slot's runs, oldest first.
    pub runs: Vec<ExplainedRun>,
}

/// A run, and what brought it about.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "web", derive(utoipa::ToSchema))]
pub(crate) struct ExplainedRun {
    #[serde(flatten)]
    pub run: Run,
    pub because: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "web", derive(utoipa::ToSchema))]
pub(crate) enum Cause {
    Succeeded,
    /// It succeeded, and was started more than once.
    RanAgain,
    Running,
    NotDue,
    NotASlot,
    OnDemand,
    NotYetCreated,
    Paused,
    AllPaused,
    Suspended,
    Deleted,
    Invalid,
    NoNode,
    /// No node has the job's handler, kind or label.
    NoAbleNode,
    NoCapacity,
    Overlap,
    Backoff,
    Failed,
    TimedOut,
    NodeDied,
    Cancelled,
    Pruned,
    Unrecorded,
}

struct Verdict {
    cause: Cause,
    explanation: String,
    fix: Option<String>,
}

impl Cause {
    fn because(self, explanation: impl Into<String>) -> Verdict {
        Verdict { cause: self, explanation: explanation.into(), fix: None }
    }
}

impl Verdict {
    /// Adds a sentence to the fix.
    fn fix(self, step: impl Into<String>) -> Self {
        let step = step.into();
        Self { fix: Some(self.fix.map_or_else(|| step.clone(), |fix| format!("{fix} {step}"))), ..self }
    }

    fn about(self, job: &str, slot: Option<Time>, runs: Vec<ExplainedRun>) -> Why {
        Why { job: job.into(), slot, cause: self.cause, explanation: self.explanation, fix: self.fix, runs }
    }
}

/// Explains the slot at the time `at`. Without one, explains what holds the job back now, or else its latest slot.
///
/// A time without an offset is in the job's zone, and a time of day alone is the last such time.
pub(crate) async fn why<'a>(store: &Store, job: impl Into<JobRef<'a>>, at: Option<&str>) -> Answer<Why> {
    let wanted = job.into();
    let job = match (store.job(wanted).await, wanted) {
        (Err(error), JobRef::Name(name)) if error.kind == ErrorKind::NotFound => {
            let removal = store.removal(name).await?.ok_or(error)?;
            let verdict = Cause::Deleted
                .because(format!("The job's row was removed {}.", by_and_at(&removal, &Zone::utc())))
                .fix(
                    "Insert it again. Its last definition is the `old` of its last row in chime.job_changes.",
                );
            return Ok(verdict.about(name.trim(), None, Vec::new()));
        }
        (job, _) => job?,
    };
    let present = store.present(&job).await?;
    let current = store.past(&job, present.now).await?;
    let zone = current.schedule.as_ref().map_or_else(Zone::utc, |schedule| *schedule.zone());
    let case = Case { store, job, present, current, zone };
    match at.filter(|text| !text.trim().is_empty()) {
        Some(text) => case.at(case.read_time(text)?).await,
        None => case.latest().await,
    }
}

struct Case<'a> {
    store: &'a Store,
    job: Job,
    present: Present,
    current: Past,
    zone: Zone,
}

impl Case<'_> {
    async fn latest(&self) -> Answer<Why> {
        let (status, latest) = (&self.job.status, self.present.latest_slot);
        let has_slots_left = status.next_run_at.is_some() || status.problem.is_some();
        let obstacle =
            self.switched_off(&self.current).or_else(|| self.obstacle().filter(|_| has_slots_left));
        if let Some(verdict) = obstacle {
            return Ok(self.answer(verdict, None));
        }
        if let Some(slot) = status.next_run_at.filter(|&slot| status.overdue && slot < self.present.now) {
            return Ok(self.answer(self.not_started_yet(slot).await?, Some(slot)));
        }
        if let Some(slot) = latest
            && let Some(why) = self.recorded(slot).await?
        {
            return Ok(why);
        }
        let next = || self.current.schedule.as_ref()?.next_after(self.job.slots_since);
        let verdict = match status.next_run_at.or_else(next) {
            Some(slot) => {
                Cause::NotDue.because(format!("It has no run yet. Its next slot is {}.", self.time(slot)))
            }
            None => self.without_slots(),
        };
        Ok(self.answer(verdict, None))
    }

    async fn at(&self, at: Time) -> Answer<Why> {
        // People give a time to the minute or the second, and an interval's slots fall anywhere within one.
        let until = at
            + match (at.second(), at.nanosecond()) {
                (0, 0) => TimeDelta::minutes(1),
                (_, 0) => TimeDelta::seconds(1),
                _ => TimeDelta::milliseconds(1),
            };
        let then = self.store.past(&self.job, at).await?;
        let due = then.schedule.as_ref().and_then(|schedule| schedule.next_after(at - TICK));
        let due = due.filter(|&slot| slot < until);
        for slot in due.into_iter().chain(self.store.recorded_slot(self.job.id, at, until).await?) {
            if let Some(why) = self.recorded(slot).await? {
                return Ok(why);
            }
        }
        let verdict = match due {
            Some(slot) => self.unrecorded(slot, &self.store.past(&self.job, slot).await?).await?,
            None => self.not_a_slot(at, then.schedule.as_ref()),
        };
        Ok(self.answer(verdict, due))
    }

    /// A slot that has no row in `chime.runs`.
    async fn unrecorded(&self, slot: Time, then: &Past) -> Answer<Verdict> {
        let time = self.time(slot);
        let is_once = self.job.definition.run_at == Some(slot);
        if let Some(verdict) = self.switched_off(if is_once { &self.current } else { then }) {
            return Ok(if is_once || slot > self.present.now {
                verdict
            } else {
                verdict.fix(self.backfill(slot))
            });
        }
        Ok(if slot > self.present.now {
            self.obstacle()
                .unwrap_or_else(|| Cause::NotDue.because(format!("The slot {time} is still to come.")))
        } else if then.pruned {
            Cause::Pruned
                .because(format!(
                    "The history of {time} was pruned, so what became of the slot is not known."
                ))
                .fix("chime.retention sets how much is kept.")
                .fix(format!("{} Add --rerun, since it may have succeeded.", self.backfill(slot)))
        } else if !is_once && (!then.exists || slot <= then.slots_since) {
            let since = self.time(if then.exists { then.slots_since } else { self.job.created_at });
            Cause::NotYetCreated
                .because(format!(
                    "The slot {time} lies before the job had this schedule, which was at {since}."
                ))
                .fix(self.backfill(slot))
        } else if self.job.status.next_run_at.map_or(self.job.status.problem.is_some(), |next| next <= slot) {
            self.not_started_yet(slot).await?
        } else {
            Cause::Unrecorded
                .because(format!(
                    "The slot {time} has no row in chime.runs. The job was invalid then, or was edited with triggers \
                     off, or the row was deleted by hand."
                ))
                .fix(self.backfill(slot))
        })
    }

    fn not_a_slot(&self, at: Time, schedule: Option<&Schedule>) -> Verdict {
        let Some(schedule) = schedule.filter(|schedule| schedule.words() != "on demand") else {
            return self.invalid().unwrap_or_else(|| self.without_slots());
        };
        let zone = schedule.zone();
        let mut text =
            format!("{} is not a slot. The schedule is: {}.", Zone::utc().format(at), schedule.words());
        if *zone != Zone::utc() {
            text += &format!(" In {zone} that time is {}.", zone.format(at));
        }
        // Counting slots takes time for each day, so the search widens in steps.
        let before = [1, 40, 3000].into_iter().find_map(|days| schedule.span(at - TimeDelta::days(days), at));
        for (which, slot) in [("before", before.map(|span| span.last)), ("after", schedule.next_after(at))] {
            text.extend(slot.map(|slot| format!(" The slot {which} it is {}.", zone.format(slot))));
        }
        Cause::NotASlot.because(text).fix(format!(
            "The schedule is read in {zone}. If it should be read in another zone, set the job's timezone."
        ))
    }

    fn without_slots(&self) -> Verdict {
        let job = &self.job.definition;
        if job.cron_expr.is_none() && job.every.is_none() && job.run_at.is_none() {
            let fix = format!("Set cron_expr, every or run_at, or run it with {}.", self.call("run_now"));
            return Cause::OnDemand.because("The job has no schedule, so it runs only on demand.").fix(fix);
        }
        Cause::NotASlot
            .because(format!("The job has no slot left. The schedule is: {}.", self.job.status.schedule))
            .fix("Give it a new run_at, or a later ends_at.")
    }

    fn read_time(&self, text: &str) -> Answer<Time> {
        let Ok(clock) = text.trim().parse::<NaiveTime>() else {
            return parse_instant(text, Some(&self.zone)).map_err(|error| RequestError::invalid("at", error));
        };
        let now = self.zone.to_local(self.present.now);
        let local = now.date().and_time(clock) - TimeDelta::days((clock > now.time()).into());
        self.zone.to_instant(local).map_err(|error| RequestError::invalid("at", error))
    }

    fn answer(&self, verdict: Verdict, slot: Option<Time>) -> Why {
        verdict.about(&self.job.definition.name, slot, Vec::new())
    }

    fn time(&self, time: Time) -> String {
        self.zone.format(time)
    }

    /// SQL that applies a function to the job.
    fn call(&self, function: &str) -> String {
        let name = postgres_protocol::escape::escape_literal(&self.job.definition.name);
        format!("`SELECT chime.{function}({})`", name.trim_start())
    }

    fn backfill(&self, slot: Time) -> String {
        self.backfill_through(slot, slot)
    }

    fn backfill_through(&self, first: Time, last: Time) -> String {
        let name = &self.job.definition.name;
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/".contains(c));
        let name = if is_plain { name.clone() } else { format!("'{}'", name.replace('\'', "'\\''")) };
        let [since, until] =
            [first, last + TICK].map(|time| time.to_rfc3339_opts(chrono::SecondsFormat::AutoSi, true));
        format!("To run what was left out: `pgchime backfill {name} --since {since} --until {until}`.")
    }
}

fn by_and_at(act: &Act, zone: &Zone) -> String {
    let by = act.by.as_ref().map(|role| format!("by \"{role}\" ")).unwrap_or_default();
    format!("{by}at {}", zone.format(act.at))
}
