//! What a slot's runs say about it.

use std::collections::BTreeMap;

use chrono::Datelike;

use super::{Case, Cause, ExplainedRun, Verdict, Why};
use crate::job::{RunStatus, Time};
use crate::store::evidence::MOST_RUNS;
use crate::store::{Answer, Run};

impl Case<'_> {
    /// `None` if the slot has no row in `chime.runs`.
    pub(super) async fn recorded(&self, slot: Time) -> Answer<Option<Why>> {
        let found = self.store.runs_of_slot(self.job.id, slot).await?;
        let runs: Vec<_> = (0..found.len())
            .map(|i| ExplainedRun { run: found[i].0.clone(), because: because(&found[i], &found[..i]) })
            .collect();
        let Some(latest) = runs.last() else { return Ok(None) };
        let mut shards = BTreeMap::<i32, Vec<&ExplainedRun>>::new();
        for explained in &runs {
            shards.entry(explained.run.shard).or_default().push(explained);
        }

        let succeeded =
            |runs: &[&ExplainedRun]| runs.iter().any(|one| one.run.status == RunStatus::Succeeded);
        let open = shards.values().find(|runs| !succeeded(runs)).and_then(|runs| runs.last().copied());
        // A missed or skipped row also stands for the shards that have no row of their own.
        let lacks_shards = runs.len() < MOST_RUNS && shards.len() < self.job.definition.shards as usize;
        let unrun = runs
            .iter()
            .find(|one| lacks_shards && matches!(one.run.status, RunStatus::Missed | RunStatus::Skipped));
        let verdict = match open.or(unrun) {
            Some(last) => self.outcome(slot, &last.run).await?,
            None => match shards.into_values().find_map(|runs| self.ran_again(slot, &runs)) {
                Some(verdict) => verdict,
                None => {
                    let success =
                        runs.iter().rfind(|one| one.run.status == RunStatus::Succeeded).unwrap_or(latest);
                    self.outcome(slot, &success.run).await?
                }
            },
        };
        Ok(Some(verdict.about(&self.job.definition.name, Some(slot), runs)))
    }

    fn ran_again(&self, slot: Time, runs: &[&ExplainedRun]) -> Option<Verdict> {
        let started: Vec<_> = runs.iter().filter(|one| one.run.started_at.is_some()).collect();
        if started.len() < 2 {
            return None;
        }
        let mut text = format!("The slot {} ran {} times.", self.time(slot), started.len());
        for ExplainedRun { run, because } in started.iter().take(10) {
            text += &format!(" Run {} ({}): {because}.", run.id, run.status);
        }
        let verdict = Cause::RanAgain.because(text);
        Some(if started.iter().any(|one| one.run.status == RunStatus::Lost) {
            verdict.fix(
                "A lost run may have had its effect, unless it was a transaction. Have the job check its idempotency \
                 key, or set on_crash to fail.",
            )
        } else {
            verdict
        })
    }

    async fn outcome(&self, slot: Time, run: &Run) -> Answer<Verdict> {
        let job = &self.job.definition;
        let shard = if job.shards > 1 { format!(", shard {},", run.shard) } else { String::new() };
        let lead = format!("Run {} of the slot {}{shard}", run.id, self.time(slot));
        let (node, error) =
            (run.node.as_deref().unwrap_or("?"), run.error.as_deref().unwrap_or("no reason given"));
        let retry = format!("To run the slot again: `SELECT chime.retry({})`.", run.id);
        Ok(match run.status {
            RunStatus::Succeeded => Cause::Succeeded.because(format!("{lead} succeeded on node \"{node}\".")),
            RunStatus::Running if self.present.nodes.alive == 0 => Cause::NodeDied
                .because(format!("{lead} was running on node \"{node}\", which has died, and no node is alive to take over."))
                .fix("Start one with `pgchime run`."),
            RunStatus::Running => Cause::Running.because(format!(
                "{lead} is running on node \"{node}\", since {}.",
                self.time(run.started_at.unwrap_or(slot))
            )),
            RunStatus::Pending => self.waiting(slot, run, &lead).await?,
            RunStatus::Failed => Cause::Failed
                .because(format!("{lead} failed in attempt {}: {error}", run.attempt))
                .fix("Cure the error. If it comes and goes, raise max_attempts or set repair_window.")
                .fix(retry),
            RunStatus::TimedOut => Cause::TimedOut
                .because(format!("{lead} timed out: {error}"))
                .fix("Raise timeout, or find what made the job slow, such as a lock.")
                .fix(retry),
            RunStatus::Lost => Cause::NodeDied
                .because(format!("{lead} was lost with its node or its connection: {error}"))
                .fix(format!("Read the log of node \"{node}\", and check whether the run had its effect."))
                .fix(retry),
            RunStatus::Cancelled if error.contains("overlap = replace") => {
                self.overlap(&format!("{lead} was replaced by a later slot"), Some(run))
            }
            RunStatus::Cancelled => Cause::Cancelled.because(format!("{lead} was cancelled: {error}")).fix(retry),
            RunStatus::Skipped | RunStatus::Missed => {
                let mut verdict = self.unrun(slot, run, error).await?;
                verdict.explanation += &match run.slots {
                    1 => format!(" It is recorded as {}: {error}.", run.status),
                    slots => format!(" It is one of {slots} slots recorded as {}: {error}.", run.status),
                };
                verdict.fix(self.backfill_through(run.scheduled_for, run.scheduled_through.unwrap_or(run.scheduled_for)))
            }
        })
    }

    async fn waiting(&self, slot: Time, run: &Run, lead: &str) -> Answer<Verdict> {
        let (nodes, now) = (&self.present.nodes, self.present.now);
        let no_node = self.no_node(nodes, None).filter(|_| nodes.able == 0 || run.origin == "schedule");
        if let Some(verdict) = no_node.or_else(|| self.all_paused().filter(|_| run.origin != "manual")) {
            return Ok(verdict);
        }
        let waits = format!("{lead} is waiting");
        Ok(match self.store.not_before(run.id).await? {
            Some(time) if time.year() == 9999 => {
                self.overlap(&waits, self.store.run_in_the_way(self.job.id, slot, now).await?.as_ref())
            }
            Some(time) if time > now => Cause::Backoff
                .because(format!(
                    "{lead} is attempt {}, and waits out retry_backoff until {}.",
                    run.attempt,
                    self.time(time)
                ))
                .fix("Cure the error of the attempt before it."),
            _ => self.no_capacity(&waits, now),
        })
    }

    async fn unrun(&self, slot: Time, run: &Run, reason: &str) -> Answer<Verdict> {
        let lead = format!("The slot {} did not run", self.time(slot));
        if reason.contains("pause_all") {
            let over = || Cause::AllPaused.because(format!("{lead}, because all jobs were paused."));
            return Ok(self.all_paused().unwrap_or_else(over));
        }
        if reason.contains("suspend_after") {
            return Ok(self.suspended());
        }
        if self.job.definition.run_at == Some(slot)
            && slot < self.job.schedule_set_at
            && reason.contains("misfire_grace")
        {
            let set = self.time(self.job.schedule_set_at);
            let verdict =
                Cause::NotYetCreated.because(format!("{lead}: it had passed when run_at was set, at {set}."));
            return Ok(verdict.fix("Check the date and the offset of run_at."));
        }
        if run.status == RunStatus::Skipped {
            return Ok(
                self.overlap(&lead, self.store.run_in_the_way(self.job.id, slot, slot).await?.as_ref())
            );
        }
        match self.no_node(&self.store.nodes_at(&self.job, Some(slot)).await?, Some(slot)) {
            Some(verdict) => Ok(verdict),
            None => self.held_up(slot, slot, "did not run").await,
        }
    }
}

/// What brought a run about, given the slot's earlier ones.
fn because((run, series): &(Run, i64), earlier: &[(Run, i64)]) -> String {
    let before =
        earlier.iter().rfind(|(other, other_series)| other.shard == run.shard && other_series == series);
    let before = before.map(|(other, _)| other);
    let what = match (run.origin.as_str(), before) {
        (origin, Some(before)) if before.origin == origin && origin != "repair" => "a retry",
        ("manual", _) => "asked for with run_now",
        ("backfill", _) if *series != 0 => "a backfill with rerun",
        ("backfill", _) => "a backfill",
        ("repair", _) => "a repair (repair_window)",
        _ => "the schedule",
    };
    let Some(before) = before else { return what.into() };
    let ended = match before.status {
        RunStatus::Failed => "failed".into(),
        RunStatus::TimedOut => "timed out".into(),
        status => format!("was {status}"),
    };
    let error = before.error.as_deref().and_then(|error| error.lines().next());
    format!(
        "{what}, after run {} {ended}{}",
        before.id,
        error.map(|line| format!(" ({line})")).unwrap_or_default()
    )
}
