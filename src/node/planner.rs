//! Takes freshly read jobs through their policies, stores the result, and diffs them into the registry.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use chrono::TimeDelta;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::sleep;

use super::dispatcher::Message;
use super::lanes::Source;
use super::launcher::{Candidates, Place, Start};
use super::lock;
use super::term::Term;
use crate::job::{JobRow, Look, Plan, Profile, Wake, plan};
use crate::registry::{Alarm, Diff, Handle, Registry};
use crate::store::Result;
use crate::sync::Mirror;

const PAGE: usize = 1000;
/// How long the node that goes first for a job has to store an edit, before others do.
const PEER_PATIENCE: TimeDelta = TimeDelta::seconds(2);
const BACKLOG_PAUSE: TimeDelta = TimeDelta::milliseconds(250);
const JOBS_LISTED_AT_START: i64 = 20;

/// A request to apply a job's policies to its due slots.
pub(super) struct Review {
    pub job_id: i64,
    /// False once starting from the cursor was tried in vain, so that a slot cannot go round for ever.
    pub may_start: bool,
}

struct Planned<'a> {
    row: &'a JobRow,
    profile: Option<Profile>,
    plan: Plan,
    write: Write,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Write {
    Needless,
    Ours,
    LeftToPeer,
}

impl Mirror for Arc<Term> {
    async fn apply(&self, rows: Vec<JobRow>) -> Result<()> {
        self.catching_up.fetch_or(rows.len() >= PAGE, Relaxed);
        apply(self, rows, None).await
    }

    fn checksum_without(&self, ids: &[i64]) -> i64 {
        let registry = lock(&self.registry);
        ids.iter()
            .filter_map(|&id| registry.find(id))
            .fold(registry.checksum(), |sum, entry| sum ^ entry.fingerprint)
    }

    fn begin_scan(&self) {
        lock(&self.registry).begin_scan();
    }

    fn unscanned(&self) -> Vec<i64> {
        lock(&self.registry).unscanned()
    }

    fn caught_up(&self, version: i64) {
        self.catching_up.store(false, Relaxed);
        let before = self.set_applied_version(version);
        if before != Some(version) {
            self.wake.heartbeat.notify_one();
        }
        if before.is_none() {
            self.spawn(log_next_slots(Self::clone(self)));
        }
    }

    fn drifted(&self) {
        self.core.health.drifts.fetch_add(1, Relaxed);
    }
}

async fn log_next_slots(term: Arc<Term>) {
    let jobs = lock(&term.registry).len();
    let coming = term
        .store
        .next_slots(if jobs as i64 > JOBS_LISTED_AT_START { 3 } else { JOBS_LISTED_AT_START })
        .await;
    tracing::info!(node = term.core.config.name, jobs, "node ready");
    for (job, schedule, slot) in coming.unwrap_or_default() {
        tracing::info!(job, schedule, "next run at {slot:?}");
    }
}

/// For each job under review: whether it may start, and its entry's fingerprint before it was read.
type Reviews = BTreeMap<i64, (bool, Option<i64>)>;

pub(super) async fn review_jobs(term: Arc<Term>, mut requests: UnboundedReceiver<Review>) {
    let mut page = Vec::new();
    while requests.recv_many(&mut page, PAGE).await > 0 {
        let mut reviews = Reviews::new();
        for Review { job_id, may_start } in page.drain(..) {
            let known = lock(&term.registry).find(job_id).map(|entry| entry.fingerprint);
            reviews.entry(job_id).or_insert((true, known)).0 &= may_start;
        }
        let ids: Vec<i64> = reviews.keys().copied().collect();
        while let Err(error) =
            async { apply(&term, term.store.read_jobs(&ids, true).await?, Some(&reviews)).await }.await
        {
            tracing::debug!("cannot review jobs yet: {error}");
            sleep(Duration::from_millis(250)).await;
        }
    }
}

/// With `reviews`, due slots go through the policies. Without, the rows come from the reconciler.
async fn apply(term: &Arc<Term>, mut rows: Vec<JobRow>, reviews: Option<&Reviews>) -> Result<()> {
    rows.sort_unstable_by_key(|row| row.id);
    let precedence = term.precedence();
    let planned: Vec<Planned<'_>> = rows
        .iter()
        .map(|row| {
            let profile = row.definition.as_ref().map(Profile::of);
            let review = reviews.filter(|_| !term.core.config.manual_only).map(|reviews| reviews[&row.id].0);
            let runnable = || profile.as_ref().is_some_and(|profile| term.me.cover(profile));
            let plan = plan(
                row,
                review
                    .map_or(Look::Definition, |may_start| Look::Slots { may_start: may_start && runnable() }),
            );
            let write = match &profile {
                _ if !plan.changes(row) => Write::Needless,
                Some(profile) if reviews.is_none() && !precedence.is_mine(row.id, profile) => {
                    Write::LeftToPeer
                }
                _ => Write::Ours,
            };
            Planned { row, profile, plan, write }
        })
        .collect();

    if let ([job], None) = (&planned[..], reviews)
        && store_and_start(term, job).await.is_some()
    {
        return Ok(());
    }

    let writes: Vec<_> =
        planned.iter().filter(|job| job.write == Write::Ours).map(|job| (job.row, &job.plan)).collect();
    let stored: HashSet<i64> = match writes.is_empty() {
        true => HashSet::new(),
        false => term.store.record_plans(term.me.id, &writes).await?.into_iter().collect(),
    };
    if writes.iter().any(|(row, plan)| plan.touches_slots() || row.occupancy.waiting > 0) {
        term.wake.offers.notify_one();
        term.wake.sweeper.notify_one();
    }

    let (mut startable, mut again) = (Vec::new(), Vec::new());
    let mut registry = lock(&term.registry);
    for job in &planned {
        let id = job.row.id;
        // The reconciler may have brought a later definition meanwhile, which this must not undo.
        let known = registry.find(id).map(|entry| entry.fingerprint);
        if reviews.is_some_and(|reviews| known != reviews[&id].1 && known != job.row.fingerprint) {
            again.push(id);
            continue;
        }
        let outdated = job.write == Write::Ours && !stored.contains(&id);
        if outdated {
            again.push(id);
        }
        let (Some(profile), Some(fingerprint)) = (&job.profile, job.row.fingerprint) else {
            registry.remove(id);
            continue;
        };
        let (handle, diff) = registry.put(id, fingerprint, profile);
        if let Some(Err(problem)) =
            job.row.definition.as_ref().map(|job| &job.schedule).filter(|_| stored.contains(&id))
        {
            tracing::warn!(job_id = id, "the job is invalid: {problem}");
        }
        // A cursor that is ahead of ours was moved by a peer, and our timer will find that out.
        let in_step = || {
            job.plan.next_slot.is_none_or(|next| {
                registry.get(handle).and_then(|entry| entry.slot()).is_some_and(|ours| ours <= next)
            })
        };
        let untouched =
            reviews.is_none() && diff == Diff::Unchanged && job.write == Write::Needless && in_step();
        if !outdated && !untouched {
            startable.extend(arm(term, &mut registry, handle, job));
        }
    }
    term.core.health.jobs.store(registry.len(), Relaxed);
    drop(registry);

    term.running.cancel_changed(&rows);
    let _ = term.send.dispatcher.send(Message::Reviewed(startable));
    if !again.is_empty() {
        let later = Arc::clone(term);
        term.spawn(async move {
            sleep(Duration::from_millis(10)).await;
            again.into_iter().for_each(|id| later.review(id, true));
        });
    }
    Ok(())
}

/// Stores the edit of a job that is due at once in the same statement as its start, which saves a round trip and
/// a commit. `None` if the job must go the usual way. A start that fails leads to a review, which stores the edit.
async fn store_and_start(term: &Arc<Term>, job: &Planned<'_>) -> Option<()> {
    let (row, profile, slot) = (job.row, job.profile.as_ref()?, job.plan.next_slot?);
    // Taken first, so that a stopping node either waits for this start or has prevented it.
    let _starting = term.runs.token();
    let is_simple = job.write == Write::Ours && !job.plan.touches_slots() && profile.starts_directly;
    let is_free = !term.runs.is_closed()
        && !term.core.config.manual_only
        && term.core.health.backlog.load(Relaxed) == 0;
    if !(is_simple && is_free && term.me.cover(profile) && profile.due(row.id, slot) <= row.read_at) {
        return None;
    }
    let places = vec![Place::take(term, profile.kind)?];
    let candidates = {
        let mut registry = lock(&term.registry);
        let (handle, _) = registry.put(row.id, row.fingerprint?, profile);
        let handle = registry.set_slot(handle, Some(slot))?;
        term.core.health.jobs.store(registry.len(), Relaxed);
        Candidates::slots(&registry, vec![handle])
    };
    term.running.cancel_changed(std::slice::from_ref(row));
    let start = Start { kind: profile.kind, source: Source::Own, places, candidates };
    start.launch(term, Some((row, &job.plan))).await;
    Some(())
}

/// Sets the entry's timer, or returns it for starting now.
fn arm(term: &Term, registry: &mut Registry, handle: Handle, job: &Planned<'_>) -> Option<Handle> {
    let handle = registry.set_slot(handle, job.plan.next_slot.filter(|_| !term.core.config.manual_only))?;
    let slot = registry.get(handle)?.due().map(|due| (due, Alarm::Slot));
    let (at, alarm) = match job.plan.wake {
        Wake::Start => return Some(handle),
        Wake::Backlog => (job.row.read_at + BACKLOG_PAUSE, Alarm::Review),
        Wake::AtSlot if job.write == Write::LeftToPeer => {
            let check_at = job.row.read_at + PEER_PATIENCE;
            slot.filter(|&(due, _)| due <= check_at).unwrap_or((check_at, Alarm::Check))
        }
        Wake::AtSlot => slot?,
    };
    registry.set_timer(handle, at, alarm);
    None
}
