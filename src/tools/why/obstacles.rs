//! What keeps a slot from starting.

use super::{Case, Cause, Verdict, by_and_at};
use crate::job::Time;
use crate::store::evidence::{Nodes, Past};
use crate::store::{Answer, JobState, Run};

const MORE_CAPACITY: &str = "Raise --sql-connections or the node's limit for this kind, add a node, or spread jobs that \
                             are due together with jitter. `pgchime doctor` checks the nodes.";

impl Case<'_> {
    /// Whether the job was deleted or paused.
    pub(super) fn switched_off(&self, then: &Past) -> Option<Verdict> {
        let (cause, what, act, undo, lasts) = match (&then.deleted, &then.paused) {
            (Some(act), _) => (Cause::Deleted, "deleted", act, "restore", self.current.deleted.is_some()),
            (None, Some(act)) => (Cause::Paused, "paused", act, "resume", self.current.paused.is_some()),
            (None, None) => return None,
        };
        let verdict = cause.because(format!(
            "The job was {what} {}, and a {what} job has no slots.",
            by_and_at(act, &self.zone)
        ));
        Some(if lasts { verdict.fix(format!("Undo that with {}.", self.call(undo))) } else { verdict })
    }

    /// What keeps all of the job's slots from starting now.
    pub(super) fn obstacle(&self) -> Option<Verdict> {
        let suspended = || (self.job.status.state == JobState::Suspended).then(|| self.suspended());
        self.invalid()
            .or_else(|| self.no_node(&self.present.nodes, None))
            .or_else(|| self.all_paused())
            .or_else(suspended)
    }

    pub(super) fn invalid(&self) -> Option<Verdict> {
        let problem =
            self.job.status.problem.as_ref().filter(|_| self.job.status.state == JobState::Invalid)?;
        let verdict = Cause::Invalid.because(format!("The job is invalid: {problem}"));
        Some(verdict.fix("Correct the row in chime.cron_jobs. It takes effect at once."))
    }

    pub(super) fn all_paused(&self) -> Option<Verdict> {
        let act = by_and_at(self.present.all_paused.as_ref()?, &self.zone);
        let verdict = Cause::AllPaused.because(format!("All jobs were paused {act}."));
        Some(verdict.fix("Undo that with `SELECT chime.resume_all()`."))
    }

    pub(super) fn suspended(&self) -> Verdict {
        let status = &self.job.status;
        let detail = status.problem.as_deref().filter(|problem| problem.starts_with("suspended"));
        Cause::Suspended
            .because(format!(
                "The job's circuit breaker opened: {}.",
                detail.unwrap_or("it had failed too often in a row")
            ))
            .fix(format!(
                "Cure the failure. Any success closes the breaker, as from {}.",
                self.call("run_now")
            ))
    }

    /// Whether no node could have started the job at the time `at`, or can now.
    pub(super) fn no_node(&self, nodes: &Nodes, at: Option<Time>) -> Option<Verdict> {
        let (is, when) = at.map_or(("is", String::new()), |at| ("was", format!(" at {}", self.time(at))));
        let job = &self.job.definition;
        if nodes.alive == 0 {
            let mut text = format!("No node {is} alive{when}.");
            let last = nodes.last.as_ref();
            text.extend(
                last.map(|(name, seen)| {
                    format!(" The last one, \"{name}\", was seen at {}.", self.time(*seen))
                }),
            );
            let verdict = Cause::NoNode.because(text);
            return Some(match (&self.present.environment, self.present.nodes.alive) {
                (_, 1..) => verdict.fix("Run two nodes, so that one can be down."),
                (None, _) => verdict.fix("Start one with `pgchime run`."),
                (Some(name), _) => verdict.fix(format!(
                    "Start one with `pgchime run --environment {name}`. A node of another environment fires nothing \
                     until chime.adopt() gives it this database."
                )),
            });
        }
        if nodes.able == 0 {
            let kind = match job.kind.as_str() {
                "handler" => Some(format!("the handler \"{}\"", job.command)),
                "shell" => Some("--allow-shell".into()),
                "agent" => Some("a --model".into()),
                _ => None,
            };
            let label = job.run_on.as_ref().map(|label| format!("--label {label}"));
            let needs = kind.into_iter().chain(label).collect::<Vec<_>>().join(" and ");
            let verdict = Cause::NoAbleNode.because(format!("There {is} no node with {needs}{when}."));
            return Some(
                verdict.fix(format!("Keep a node with {needs} running. chime.nodes shows what each has.")),
            );
        }
        (nodes.firing == 0 && self.job.status.state != JobState::Manual).then(|| {
            Cause::NoNode
                .because(format!(
                    "Every node that can run the job {is} --manual-only{when}, and so fires no schedule."
                ))
                .fix("Start a node without --manual-only.")
        })
    }

    /// A slot that is due, and that no node has taken up.
    pub(super) async fn not_started_yet(&self, slot: Time) -> Answer<Verdict> {
        if let Some(verdict) = self.obstacle() {
            return Ok(verdict);
        }
        if !self.job.status.overdue {
            let text = format!("The slot {} has just come due, or waits out its jitter.", self.time(slot));
            return Ok(Cause::NotDue.because(text));
        }
        self.held_up(slot, self.present.now, "has not started yet").await
    }

    /// A slot that found able nodes, but no room.
    pub(super) async fn held_up(&self, slot: Time, at: Time, outcome: &str) -> Answer<Verdict> {
        let lead = format!("The slot {} {outcome}", self.time(slot));
        if let Some(rival) = self.store.run_in_the_way(self.job.id, slot, at).await? {
            return Ok(self.overlap(&lead, Some(&rival)));
        }
        Ok(self.no_capacity(&lead, at))
    }

    pub(super) fn no_capacity(&self, lead: &str, at: Time) -> Verdict {
        let raise = |group| format!("Raise the limit of the group \"{group}\" with chime.set_group().");
        match (&self.present.full_group, &self.job.definition.concurrency_group) {
            (Some(group), _) if at == self.present.now => Cause::NoCapacity
                .because(format!("{lead}: its group \"{group}\" is at its limit."))
                .fix(raise(group)),
            (_, group) => {
                let text = format!(
                    "{lead}, although a node was alive: there was no free capacity, or the database stalled."
                );
                group.iter().map(raise).fold(Cause::NoCapacity.because(text).fix(MORE_CAPACITY), Verdict::fix)
            }
        }
    }

    pub(super) fn overlap(&self, lead: &str, rival: Option<&Run>) -> Verdict {
        let job = &self.job.definition;
        let rival = rival.map_or("an earlier run".into(), |run| {
            format!("run {} of the slot {}", run.id, self.time(run.scheduled_for))
        });
        Cause::Overlap
            .because(format!(
                "{lead}: {rival} was still in progress (max_instances = {}, overlap = {}).",
                job.max_instances, job.overlap
            ))
            .fix("Make the job quicker or rarer, give it a timeout, or raise max_instances.")
    }
}
