//! Moves due slots from the registry's timers into lanes, and starts from the lanes whatever has room.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::TimeDelta;
use futures::FutureExt;
use futures::future::Fuse;
use tokio::sync::mpsc::UnboundedReceiver;

use super::clock::sleep_precisely;
use super::lanes::{Lane, Source};
use super::launcher::{BATCH_WINDOW, Candidates, Place, Start};
use super::lock;
use super::term::{START_CONNECTIONS, Term};
use crate::job::{JobKind, Time};
use crate::registry::{Alarm, Entry, Handle, Registry};
use crate::store::Offer;

/// How long the node that goes first for a slot has, before others check on it.
pub(super) const HEAD_START: TimeDelta = TimeDelta::milliseconds(400);
/// The same for a node that cannot run the job, and could only queue the slot.
const BYSTANDER_PATIENCE: TimeDelta = TimeDelta::seconds(2);
/// A slot that follows a pause is asked for this early, which hides the waking of idle threads and backends.
/// The server waits for the slot on its own clock.
const LEAD: TimeDelta = TimeDelta::milliseconds(1);
/// That pause. It bounds the share of the server's time that the waiting can take.
const REST: TimeDelta = TimeDelta::milliseconds(10);
const MOST_RUNS_PER_START: usize = 512;
const LARGEST_BATCH: usize = 64;
/// Batches of this many are of jobs so quick that the server limits them, and more sessions only compete.
/// So the nodes together run only as many such batches as one node has sessions.
const QUICK_BATCH: usize = 4;
/// Slots that would wait longer than this for room are queued in the database, where people can see them.
const LONGEST_UNSEEN_WAIT_SECS: usize = 20;

pub(super) enum Message {
    Reviewed(Vec<Handle>),
    Neglected(Vec<Handle>),
    /// Everything that is on offer now.
    Offers(Vec<Offer>),
    PeersChanged,
    StartAnswered {
        source: Source,
        all_started: bool,
    },
    BatchEnded {
        runs: usize,
        took: Duration,
    },
    /// Comes with each heartbeat, which may also have corrected the clock.
    Tick,
}

struct Dispatcher {
    term: Arc<Term>,
    lanes: Vec<Lane>,
    /// Slots that a peer goes first for, with when to check on them.
    standby: VecDeque<(Time, Handle)>,
    starts_in_flight: usize,
    last_taken: Time,
    batch_limit: usize,
    stall_checked_at: Instant,
}

pub(super) async fn dispatch(term: Arc<Term>, mut messages: UnboundedReceiver<Message>) {
    let mut dispatcher = Dispatcher {
        term: Arc::clone(&term),
        lanes: Lane::all(),
        standby: VecDeque::new(),
        starts_in_flight: 0,
        last_taken: Time::default(),
        batch_limit: 16,
        stall_checked_at: Instant::now(),
    };
    let (mut timer, mut timer_at) = (pin!(Fuse::terminated()), None);
    loop {
        let next = dispatcher.take_due().map(|time| term.clock.instant_of(time));
        dispatcher.start_what_has_room();
        if next != timer_at {
            timer.set(next.map_or_else(Fuse::terminated, |at| sleep_precisely(at).fuse()));
            timer_at = next;
        }
        tokio::select! {
            biased;
            () = &mut timer => timer_at = None,
            Some(message) = messages.recv() => dispatcher.receive(message),
            () = term.wake.dispatcher.notified() => {}
        }
        while let Ok(message) = messages.try_recv() {
            dispatcher.receive(message);
        }
    }
}

impl Dispatcher {
    /// Returns when something is due next.
    fn take_due(&mut self) -> Option<Time> {
        let term = Arc::clone(&self.term);
        let (now, precedence, mut registry) = (term.clock.now(), term.precedence(), lock(&term.registry));
        let horizon =
            self.early_slot(&mut registry).filter(|&at| at - LEAD <= now).map_or(now, |at| at.max(now));
        while let Some((handle, alarm)) = registry.pop_due(horizon) {
            self.last_taken = horizon;
            let Some(entry) = registry.get(handle) else { continue };
            match alarm {
                Alarm::Review => term.review(entry.id, true),
                Alarm::Check => term.check(handle),
                Alarm::Slot if precedence.is_mine(entry.id, entry.profile()) => {
                    self.queue(entry, handle, Source::Own)
                }
                Alarm::Slot if term.me.cover(entry.profile()) => {
                    self.standby.push_back((now + HEAD_START, handle))
                }
                Alarm::Slot => registry.set_timer(handle, now + BYSTANDER_PATIENCE, Alarm::Check),
            }
        }
        while let Some((_, handle)) = self.standby.pop_front_if(|(at, _)| *at <= now) {
            term.check(handle);
        }
        let next = self.early_slot(&mut registry).map(|at| at - LEAD).or(registry.next_timer());
        next.into_iter().chain(self.standby.front().map(|&(at, _)| at)).min()
    }

    /// The next slot, if it is to be asked for early.
    fn early_slot(&self, registry: &mut Registry) -> Option<Time> {
        registry.next_direct_slot().filter(|&at| at >= self.last_taken + REST)
    }

    fn lane(&mut self, kind: JobKind, batched: bool) -> &mut Lane {
        self.lanes
            .iter_mut()
            .find(|lane| lane.kind == kind && lane.batched == batched)
            .expect("every kind has a lane")
    }

    fn queue(&mut self, entry: &Entry, handle: Handle, source: Source) {
        let profile = entry.profile();
        if !profile.starts_directly || !self.term.me.cover(profile) {
            return self.term.review(entry.id, false);
        }
        let lane = self.lane(profile.kind, batchable(entry));
        match source {
            Source::Reviewed => lane.reviewed.push_back(handle),
            Source::Neglected => lane.neglected.push_back(handle),
            _ => lane.own.push_back(handle),
        }
    }

    fn queue_all(&mut self, handles: Vec<Handle>, source: Source) {
        let term = Arc::clone(&self.term);
        let registry = lock(&term.registry);
        for handle in handles {
            if let Some(entry) = registry.get(handle) {
                self.queue(entry, handle, source);
            }
        }
    }

    fn receive(&mut self, message: Message) {
        let term = Arc::clone(&self.term);
        let check = |handle| term.check(handle);
        match message {
            Message::Reviewed(handles) => self.queue_all(handles, Source::Reviewed),
            Message::Neglected(handles) => self.queue_all(handles, Source::Neglected),
            Message::PeersChanged => self.standby.drain(..).for_each(|(_, handle)| check(handle)),
            Message::Offers(offers) => {
                self.lanes.iter_mut().for_each(|lane| lane.offered.clear());
                let registry = lock(&term.registry);
                for offer in offers {
                    let batched = offer.kind == JobKind::Sql
                        && offer.scheduled
                        && registry.find(offer.job_id).is_some_and(batchable);
                    self.lane(offer.kind, batched).offered.push_back(offer);
                }
            }
            Message::StartAnswered { source, all_started } => {
                self.starts_in_flight -= 1;
                // The peer was only busy, and has likely reached the other slots too.
                if source == Source::Neglected && !all_started {
                    self.lanes.iter_mut().flat_map(|lane| lane.neglected.drain(..)).for_each(check);
                }
            }
            // Batches should end well within their window, since what is left over has to start again.
            Message::BatchEnded { took, .. } if took > BATCH_WINDOW * 2 / 3 => {
                self.batch_limit = (self.batch_limit * 7 / 8).max(2)
            }
            Message::BatchEnded { runs, took } if runs >= self.batch_limit && took < BATCH_WINDOW / 3 => {
                self.batch_limit = (self.batch_limit + 2).min(LARGEST_BATCH);
            }
            Message::BatchEnded { .. } => {}
            Message::Tick => {
                self.prepare_sessions();
                self.queue_stalled_slots();
            }
        }
    }

    /// Connects ahead of the slots that are about to come due, so that they do not wait for a login.
    fn prepare_sessions(&self) {
        let (term, limit) = (&self.term, self.term.core.config.sql_connections);
        let registry = lock(&term.registry);
        let coming = registry.due_soon(term.clock.now() + TimeDelta::seconds(2), limit * 4);
        let wanted = coming.iter().filter(|entry| entry.profile().kind == JobKind::Sql).count().max(1);
        term.sql.sessions.retire_idle(wanted);
        term.sql.sessions.prepare(wanted);
    }

    fn queue_stalled_slots(&mut self) {
        if self.stall_checked_at.elapsed() < Duration::from_millis(900) {
            return;
        }
        self.stall_checked_at = Instant::now();
        let registry = lock(&self.term.registry);
        for lane in &mut self.lanes {
            if lane.taken.replace(0).is_some_and(|taken| taken * LONGEST_UNSEEN_WAIT_SECS < lane.slots()) {
                lane.drain_slots()
                    .filter_map(|handle| registry.get(handle))
                    .for_each(|entry| self.term.review(entry.id, false));
            }
        }
    }

    fn start_what_has_room(&mut self) {
        while self.starts_in_flight < START_CONNECTIONS {
            let Some((position, start)) = self.lanes.iter_mut().enumerate().find_map(|(position, lane)| {
                Some((position, next_start(&self.term, lane, self.batch_limit)?))
            }) else {
                break;
            };
            // The lane goes to the back, so that a busy one cannot starve the others.
            self.lanes[position..].rotate_left(1);
            self.starts_in_flight += 1;
            let (term, source) = (Arc::clone(&self.term), start.source);
            self.term.spawn_run(async move {
                let all_started = start.launch(&term, None).await;
                let _ = term.send.dispatcher.send(Message::StartAnswered { source, all_started });
                if source == Source::Offered && !all_started {
                    tokio::time::sleep(Duration::from_millis(5)).await;
                    term.wake.offers.notify_one();
                }
            });
        }
        for lane in self.lanes.iter_mut().filter(|lane| lane.len() == 0) {
            (lane.batch_size, lane.taken) = (1, None);
        }
        let waiting = |sql_only: bool| {
            self.lanes.iter().filter(|lane| !sql_only || lane.kind == JobKind::Sql).map(Lane::len).sum()
        };
        self.term.sql.sessions.prepare(waiting(true));
        self.term.set_backlog(waiting(false));
    }
}

fn batchable(entry: &Entry) -> bool {
    entry.profile().batchable && !entry.troublesome
}

/// Sets places aside first: a run is started only when it can begin at once.
fn next_start(term: &Term, lane: &mut Lane, batch_limit: usize) -> Option<Start> {
    let (source, waiting) = lane.next_source()?;
    if lane.batched {
        lane.batch_size = lane.batch_size.max(lane.len() / term.core.config.sql_connections).min(batch_limit);
    }
    let wanted = waiting.min(MOST_RUNS_PER_START).div_ceil(lane.batch_size);
    let places: Vec<Place> = if lane.batch_size >= QUICK_BATCH {
        let share = term.core.config.sql_connections.div_ceil(lock(&term.peers).len() + 1).max(4);
        term.sql
            .sessions
            .take_for_batches(wanted, share, BATCH_WINDOW)
            .into_iter()
            .map(Place::Session)
            .collect()
    } else {
        std::iter::from_fn(|| Place::take(term, lane.kind)).take(wanted).collect()
    };
    let count = places.len() * lane.batch_size;
    let candidates = match source {
        _ if count == 0 => return None,
        Source::Offered => Candidates::Offers(lane.take_offers(count)),
        _ => Candidates::slots(&lock(&term.registry), lane.take_slots(source, count)),
    };
    Some(Start { kind: lane.kind, source, places, candidates })
}
