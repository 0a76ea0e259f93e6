//! Holds the history against the editor's record. It uses none of pgchime's code.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt::Debug;
use std::time::{Duration, Instant};

use crate::editor::{Edit, Editor, Job};
use crate::history::{History, Run};
use crate::support::DEADLINE;
use crate::workload::{GROUPS, Micros, Work};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rule {
    /// G1
    OneStart,
    /// G2, and the one rule that time can cure: a due slot is missing, or a run has not ended.
    NoSilentMiss,
    /// G3
    CommitIsTheCutOff,
    /// G4
    EffectOnce,
    /// G5
    NeverEarly,
    /// `max_instances` and groups.
    Limits,
    /// Retries, shards, and the reasons for not running a slot.
    Policies,
}

pub(crate) struct Violation {
    pub rule: Rule,
    text: String,
}

pub(crate) struct Verdict {
    pub violations: Vec<Violation>,
    due_slots: usize,
    figures: String,
}

/// Judges every slot up to now, once the nodes have caught up with those or have stopped gaining on them.
pub(crate) async fn judge(editor: &mut Editor) -> Verdict {
    editor.sql().await;
    let horizon = editor.now().await;
    let (mut fewest_owed, mut gained_at) = (usize::MAX, Instant::now());
    loop {
        let began = Instant::now();
        let history = History::read(editor.sql().await).await;
        let verdict = Verdict::of(&editor.jobs, &history, horizon, editor.now().await);
        let owed = verdict.violations.iter().filter(|found| found.rule == Rule::NoSilentMiss).count();
        if owed < fewest_owed {
            (fewest_owed, gained_at) = (owed, Instant::now());
        }
        if owed == 0 || gained_at.elapsed() > DEADLINE {
            return verdict;
        }
        // A long history is read less often, which leaves the machine to the nodes.
        tokio::time::sleep((began.elapsed() * 4).clamp(Duration::from_millis(300), DEADLINE / 6)).await;
    }
}

impl Verdict {
    pub(crate) fn assert_clean(&self) {
        println!("{} due slots; {}; {} violations", self.due_slots, self.figures, self.violations.len());
        for by_rule in self.violations.chunk_by(|a, b| a.rule == b.rule) {
            by_rule.iter().take(8).for_each(|found| println!("{:?}: {}", found.rule, found.text));
        }
        assert!(self.violations.is_empty(), "the checker found violations");
    }

    /// Slots through `horizon` must be accounted for. The history was read before `read_by`.
    fn of(jobs: &[Job], history: &History, horizon: Micros, read_by: Micros) -> Self {
        let mut verdict = Self { violations: Vec::new(), due_slots: 0, figures: figures(jobs, history) };
        let mut keys = HashSet::new();
        for job in jobs {
            let runs = history.runs_of(job.id);
            verdict.check_slots(job, runs, horizon, read_by);
            runs.iter().for_each(|run| verdict.check_run(job, run, horizon));
            for attempts in runs.chunk_by(|a, b| (a.series, a.slot, a.shard) == (b.series, b.slot, b.shard)) {
                verdict.check_attempts(job, attempts, &mut keys);
            }
            let slots = runs.chunk_by(|a, b| (a.series, a.slot) == (b.series, b.slot));
            verdict.check_limit(&job.name, job.spec.max_instances, slots);
            for id in job.manual_runs.iter().filter(|&&id| runs.iter().all(|run| run.id != id)) {
                verdict.report(Rule::NoSilentMiss, &job.name, "a manual run is missing", id);
            }
        }
        for (group, limit) in GROUPS {
            let members = jobs.iter().filter(|job| job.spec.group == Some(group));
            verdict.check_limit(group, limit, members.flat_map(|job| history.runs_of(job.id).chunks(1)));
        }
        for effect in &history.strays {
            verdict.report(Rule::EffectOnce, "effects", "an effect has no run", effect);
        }
        verdict.violations.sort_by_key(|found| found.rule);
        verdict
    }

    fn report(&mut self, rule: Rule, subject: &str, what: &str, evidence: impl Debug) {
        self.violations.push(Violation { rule, text: format!("{subject}: {what}: {evidence:?}") });
    }

    /// Every due slot is there once, and no other. A slot that fell while an edit was on its way may go either way.
    fn check_slots(&mut self, job: &Job, runs: &[Run], horizon: Micros, read_by: Micros) {
        let (mut due, mut possible) = (BTreeSet::new(), HashSet::new());
        let same_slots = |a: &Edit, b: &Edit| (a.schedule, a.active) == (b.schedule, b.active);
        let changes: Vec<&Edit> = job.edits.chunk_by(same_slots).map(|alike| &alike[0]).collect();
        for (index, from) in changes.iter().enumerate().filter(|(_, edit)| edit.active) {
            let until = changes.get(index + 1);
            due.extend(from.schedule.slots(from.confirmed, until.map_or(horizon, |edit| edit.sent)));
            possible.extend(from.schedule.slots(from.sent, until.map_or(read_by, |edit| edit.confirmed)));
        }
        self.due_slots += due.len();

        let mut recorded = BTreeMap::<Micros, Vec<&Run>>::new();
        for run in runs.iter().filter(|run| run.series == 0 && run.attempt == 1) {
            run.covered_slots().for_each(|slot| recorded.entry(slot).or_default().push(run));
        }
        for slot in due.iter().filter(|slot| !recorded.contains_key(slot)) {
            let before = recorded.range(..slot).next_back();
            self.report(Rule::NoSilentMiss, &job.name, "a due slot has no row", (slot, before, &changes));
        }
        for (slot, rows) in recorded {
            if !possible.contains(&slot) {
                self.report(Rule::CommitIsTheCutOff, &job.name, "no slot was due", (slot, &rows, &changes));
            }
            let shards: BTreeSet<_> = rows.iter().map(|run| run.shard).collect();
            let superseded = rows.iter().any(|run| run.is(&["missed"]) && run.error.contains("catch_up"));
            if shards.len() < rows.len() {
                self.report(Rule::OneStart, &job.name, "a slot is recorded twice", rows);
            } else if !shards.into_iter().eq(0..job.spec.shards) && !rows[0].is(&["missed", "skipped"]) {
                self.report(Rule::Policies, &job.name, "a slot lacks shards", rows);
            } else if superseded && rows.iter().any(|run| run.started.is_some()) {
                self.report(Rule::Policies, &job.name, "a slot that had begun was superseded", rows);
            }
        }
    }

    fn check_run(&mut self, job: &Job, run: &Run, horizon: Micros) {
        let mut expect = |holds: bool, rule, what| {
            if !holds {
                self.report(rule, &job.name, what, run);
            }
        };
        let (spec, effect) = (job.spec, run.effects.first());
        expect(
            run.slot > horizon || !run.is(&["pending", "running"]),
            Rule::NoSilentMiss,
            "a run has not ended",
        );
        expect(run.effects.len() <= 1, Rule::OneStart, "one attempt was carried out twice");
        expect(effect.is_some() || !run.is(&["succeeded"]), Rule::EffectOnce, "a success has no effect");
        let may_have_effect =
            run.is(&["succeeded"]) || spec.work == Work::NotTransactional && run.started.is_some();
        expect(effect.is_none() || may_have_effect, Rule::EffectOnce, "an effect without success");
        expect(effect.is_none_or(|effect| effect.slot == run.slot), Rule::EffectOnce, "told the wrong slot");
        let mut starts = run.started.into_iter().chain(effect.map(|effect| effect.began));
        expect(starts.all(|start| start >= run.slot), Rule::NeverEarly, "a run began before its slot");

        if let Some(started) = run.started {
            let committed = job.edits.iter().rfind(|edit| edit.confirmed < started);
            let seen = committed.is_none_or(|edit| run.job_version >= Some(edit.version));
            expect(seen, Rule::CommitIsTheCutOff, "a run missed an edit committed before its start");
            let ran = job.edits.iter().find(|edit| Some(edit.version) == run.job_version);
            let allowed = ran.is_some_and(|edit| edit.active || run.series != 0);
            expect(allowed, Rule::CommitIsTheCutOff, "a paused or deleted job ran");
            let as_written = effect.zip(ran).is_none_or(|(effect, edit)| effect.edition == edit.edition);
            expect(as_written, Rule::CommitIsTheCutOff, "the command is not its version's");
        }

        let by_edit =
            ["paused", "deleted", "schedule was changed"].iter().any(|word| run.error.contains(word))
                && job.edits.iter().skip(1).any(|edit| edit.confirmed >= run.through);
        let explained = match run.status.as_str() {
            "missed" => by_edit || spec.catch_up == "latest" && run.error.contains("catch_up"),
            "skipped" => spec.overlap == "skip" && run.error.contains("overlap"),
            "cancelled" => by_edit || spec.overlap == "replace" && run.error.contains("overlap"),
            "failed" => matches!(spec.work, Work::Flaky | Work::FailsFirst) && run.error.contains("22012"),
            "timed_out" => spec.work == Work::HangsFirst,
            _ => true,
        };
        expect(explained, Rule::Policies, "neither the job nor an edit explains this ending");
    }

    /// The attempts at one shard of one slot. `keys` collects the idempotency keys in use.
    fn check_attempts<'a>(&mut self, job: &Job, attempts: &'a [Run], keys: &mut HashSet<&'a str>) {
        let mut expect = |holds: bool, rule, what| {
            if !holds {
                self.report(rule, &job.name, what, attempts);
            }
        };
        let numbered = attempts.iter().zip(1..).all(|(run, number)| run.attempt == number);
        expect(numbered, Rule::OneStart, "attempts do not count up from 1");
        let used: HashSet<&str> =
            attempts.iter().flat_map(|run| &run.effects).map(|effect| &*effect.key).collect();
        let own_key = used.len() <= 1 && used.into_iter().all(|key| keys.insert(key));
        expect(own_key, Rule::EffectOnce, "the idempotency key changed, or is another slot's");

        for (index, run) in attempts.iter().enumerate() {
            let count = |statuses| attempts[..=index].iter().filter(|run| run.is(statuses)).count();
            let earns_retry = match run.status.as_str() {
                "lost" => job.spec.on_crash == "retry" && count(&["lost"]) <= 3,
                "failed" | "timed_out" => count(&["failed", "timed_out"]) < job.spec.max_attempts,
                _ => false,
            };
            let (retried, may_be_dropped) =
                (index + 1 < attempts.len(), job.removed || job.spec.overlap == "replace");
            expect(earns_retry || !retried, Rule::EffectOnce, "an attempt follows a final one");
            expect(retried || !earns_retry || may_be_dropped, Rule::Policies, "a retry is missing");
        }
    }

    /// Each holder occupies one place, from the first to the last moment at which its successful runs were at work.
    fn check_limit<'a>(&mut self, subject: &str, limit: usize, holders: impl Iterator<Item = &'a [Run]>) {
        let mut spans: Vec<(Micros, Micros, i64)> = holders
            .filter_map(|runs| {
                let effects =
                    || runs.iter().filter(|run| run.is(&["succeeded"])).flat_map(|run| &run.effects);
                let began = effects().map(|effect| effect.began).min()?;
                Some((began, effects().map(|effect| effect.ended).max()?, runs[0].id))
            })
            .collect();
        spans.sort_unstable();
        let mut at_work: Vec<(Micros, Micros, i64)> = Vec::new();
        for span in spans {
            at_work.retain(|earlier| earlier.1 > span.0);
            at_work.push(span);
            if at_work.len() > limit {
                self.report(Rule::Limits, subject, "too many at once (began, ended, run)", &at_work);
            }
        }
    }
}

fn figures(jobs: &[Job], history: &History) -> String {
    let mut statuses = BTreeMap::<&str, i64>::new();
    history.runs.iter().for_each(|run| *statuses.entry(&run.status).or_default() += run.slots);
    let effects = || history.runs.iter().flat_map(|run| &run.effects);
    format!(
        "{} jobs; {} committed edits; {statuses:?}; {} effects, {} of them in batches",
        jobs.len(),
        jobs.iter().map(|job| job.edits.len()).sum::<usize>(),
        effects().count(),
        effects().filter(|effect| effect.batched).count()
    )
}
