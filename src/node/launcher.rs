//! Asks the database to start runs, and runs those that it started.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::OwnedSemaphorePermit;

use super::dispatcher::{HEAD_START, Message};
use super::events::RunEvent;
use super::finisher::Finished;
use super::lanes::Source;
use super::lock;
use super::term::Term;
use crate::job::{JobKind, JobRow, Plan, RunStatus};
use crate::kinds::sql::{Batch, Checkout, Fate};
use crate::kinds::{self, Kind, Outcome, Run};
use crate::registry::{Alarm, Entry, Handle, Registry};
use crate::store::{Offer, Slot, StartedRun};

/// How long a run may wait behind others on its session, before it goes back to the queue.
pub(super) const BATCH_WINDOW: Duration = Duration::from_millis(50);

/// Room for one run, or for one batch.
pub(super) enum Place {
    Session(Checkout),
    Permit(OwnedSemaphorePermit),
}

impl Place {
    pub(super) fn take(term: &Term, kind: JobKind) -> Option<Self> {
        match kind {
            JobKind::Sql => term.sql.sessions.take().map(Self::Session),
            kind => Arc::clone(&term.kinds.get(&kind)?.places).try_acquire_owned().ok().map(Self::Permit),
        }
    }
}

pub(super) enum Candidates {
    Slots(Vec<Handle>, Vec<Slot>),
    Offers(Vec<Offer>),
}

impl Candidates {
    pub(super) fn slots(registry: &Registry, handles: Vec<Handle>) -> Self {
        let slot = |entry: &Entry| {
            let (job_id, at, profile) = (entry.id, entry.slot()?, entry.profile());
            Some(Slot {
                job_id,
                fingerprint: entry.fingerprint,
                at,
                due: profile.due(job_id, at),
                next: profile.slot_after(at),
            })
        };
        let (handles, slots) =
            handles.into_iter().filter_map(|handle| Some((handle, slot(registry.get(handle)?)?))).unzip();
        Self::Slots(handles, slots)
    }
}

pub(super) struct Start {
    pub kind: JobKind,
    pub source: Source,
    pub places: Vec<Place>,
    pub candidates: Candidates,
}

impl Start {
    /// Returns whether all candidates started. `edit` is the plan of the only one, when that is not stored yet.
    pub(super) async fn launch(self, term: &Arc<Term>, edit: Option<(&JobRow, &Plan)>) -> bool {
        let Self { kind, source, places, candidates } = self;
        let count = match &candidates {
            Candidates::Slots(_, slots) => slots.len(),
            Candidates::Offers(offers) => offers.len(),
        };
        if let (Candidates::Slots(_, slots), [Place::Session(session), ..]) = (&candidates, &places[..])
            && slots.first().is_some_and(|slot| slot.due > term.clock.now())
        {
            session.rouse().await;
        }
        let tokens: Vec<i64> =
            std::iter::repeat_with(|| rand::random_range(0..i64::MAX)).take(count).collect();
        let answer = match &candidates {
            _ if count == 0 => Ok(Vec::new()),
            Candidates::Slots(_, slots) => {
                // An edit stays on the backend that has just read it.
                let store = if edit.is_some() { &term.store } else { &term.start_store };
                store.start_slots(term.me.id, &term.core.config.name, slots, &tokens, edit).await
            }
            Candidates::Offers(offers) => {
                let ids: Vec<i64> = offers.iter().map(|offer| offer.run_id).collect();
                term.start_store.start_runs(term.me.id, kind, &ids, &tokens).await
            }
        };
        let runs = answer.unwrap_or_else(|error| {
            tracing::debug!("a start went unanswered: {error}");
            lock(&term.unanswered).push((Instant::now(), tokens.clone()));
            term.wake.sweeper.notify_one();
            Vec::new()
        });
        let all_started = runs.len() == count;

        let positions: HashMap<i64, usize> = tokens.into_iter().zip(0..).collect();
        let mut started = vec![false; count];
        let mut guarded = Vec::new();
        let runs = runs.into_iter().map(|run| {
            let position = positions[&run.token];
            started[position] = true;
            guarded.extend(run.cancel_on_change.then_some((run.job_id, run.fingerprint)));
            let lateness = match &candidates {
                Candidates::Slots(_, slots) => Some(run.started_at - slots[position].due),
                Candidates::Offers(offers) => (offers[position].scheduled && run.context.attempt == 1)
                    .then(|| run.started_at - run.context.scheduled_for),
            };
            (run, lateness.and_then(|lateness| lateness.to_std().ok()))
        });
        hand_out(term, runs.collect(), places);

        {
            let mut registry = lock(&term.registry);
            // An edit that was applied while the start was on its way found no run to cancel.
            guarded.retain(|&(id, fingerprint)| {
                registry.find(id).is_none_or(|entry| entry.fingerprint != fingerprint)
            });
            guarded.into_iter().for_each(|(id, _)| term.review(id, true));
            if let Candidates::Slots(handles, slots) = &candidates {
                for ((&handle, slot), started) in handles.iter().zip(slots).zip(started) {
                    match started {
                        // A second head start from now would add up, for a peer that is dead.
                        true if source == Source::Neglected
                            && let Some(next) = slot.next.filter(|&next| next < term.clock.now()) =>
                        {
                            if let Some(handle) = registry.set_slot(handle, slot.next) {
                                registry.set_timer(handle, next + HEAD_START, Alarm::Check);
                            }
                        }
                        true => registry.arm(handle, slot.next),
                        false => term.review(slot.job_id, source != Source::Reviewed),
                    }
                }
            }
        }
        all_started
    }
}

/// Spreads the runs evenly over the places. A place with one run needs no batch.
fn hand_out(term: &Arc<Term>, runs: Vec<(StartedRun, Option<Duration>)>, places: Vec<Place>) {
    let begin = |(started, lateness): (StartedRun, _), session| {
        term.core.events.emit(&term.core.config.name, &RunEvent::started(&started, lateness));
        let run = Run::new(started, session, Arc::clone(&term.core.config.kinds.secrets));
        term.running.add(&run);
        run
    };
    let per_place = runs.len().div_ceil(places.len());
    let mut runs = runs.into_iter();
    for place in places {
        let mut share: Vec<_> = runs.by_ref().take(per_place).collect();
        let term = Arc::clone(term);
        match (place, share.len()) {
            (_, 0) => break,
            (Place::Permit(permit), _) => {
                let run = begin(share.remove(0), None);
                Arc::clone(&term).spawn_run(async move {
                    run_alone(&term, &*term.kinds[&run.started.kind].kind, run).await;
                    drop(permit);
                    term.wake.dispatcher.notify_one();
                });
            }
            (Place::Session(session), 1) => {
                let run = begin(share.remove(0), Some(session));
                Arc::clone(&term).spawn_run(async move { run_alone(&term, &*term.sql, run).await });
            }
            (Place::Session(session), _) => {
                let runs = share.into_iter().map(|run| begin(run, None)).collect();
                Arc::clone(&term).spawn_run(async move { run_together(&term, session, runs).await });
            }
        }
    }
}

async fn run_alone(term: &Term, kind: &dyn Kind, run: Run) {
    let began = Instant::now();
    let outcome = kinds::execute(kind, &run, &term.store).await;
    if run.started.kind == JobKind::Sql {
        let troublesome = outcome.ending.status != RunStatus::Succeeded || began.elapsed() > BATCH_WINDOW;
        lock(&term.registry).set_troublesome(run.started.job_id, troublesome);
    }
    end(term, &run, outcome, None, began.elapsed());
}

async fn run_together(term: &Term, session: Checkout, runs: Vec<Run>) {
    let (began, deadline) = (Instant::now(), term.clock.now() + BATCH_WINDOW);
    let (runs, misfits): (Vec<_>, Vec<_>) = runs.into_iter().partition(|run| Batch::admits(&run.started));
    let batch = Batch { runs, deadline: (deadline, (began + BATCH_WINDOW).into()) };
    let report = |run: &Run, fate| match fate {
        Fate::Released => {
            term.running.remove(run);
            term.wake.offers.notify_one();
        }
        Fate::Ended(outcome, notices) => {
            if !outcome.recorded || began.elapsed() > BATCH_WINDOW * 3 {
                lock(&term.registry).set_troublesome(run.started.job_id, true);
            }
            end(term, run, outcome, notices, began.elapsed());
        }
    };
    term.sql.release(&misfits).await;
    for run in &misfits {
        lock(&term.registry).set_troublesome(run.started.job_id, true);
        report(run, Fate::Released);
    }
    if !batch.runs.is_empty() {
        term.sql.run_batch(session, &batch, report).await;
        let _ =
            term.send.dispatcher.send(Message::BatchEnded { runs: batch.runs.len(), took: began.elapsed() });
    }
}

fn end(term: &Term, run: &Run, outcome: Outcome, notices: Option<String>, took: Duration) {
    term.running.remove(run);
    let event = RunEvent { duration: Some(took), ..RunEvent::started(&run.started, None) };
    let _ = term.send.finish.send(Finished::Run { outcome, event, notices });
}
