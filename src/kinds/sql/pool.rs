//! The sessions that jobs run on. A session is set aside before its run starts, so that with none to be had
//! the run waits instead of failing.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::Session;
use crate::connect::Target;

const IDLE_LIFE: Duration = Duration::from_secs(30);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(250);

pub(crate) struct SessionPool {
    target: Target,
    limit: usize,
    state: Mutex<State>,
    /// Told whenever a session comes free, or another may be opened.
    changed: Arc<Notify>,
}

#[derive(Default)]
struct State {
    /// Oldest first, so that a few sessions stay warm and the rest expire.
    idle: Vec<(Session, Instant)>,
    in_use: usize,
    opening: usize,
    /// When each session that is out for a batch was taken.
    batches: Vec<Instant>,
    /// The last attempt to connect failed, so only one is made at a time.
    refused: bool,
}

impl SessionPool {
    pub(crate) fn new(target: Target, limit: usize, changed: Arc<Notify>) -> Arc<Self> {
        Arc::new(Self { target, limit, state: Mutex::default(), changed })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no panic under this lock")
    }

    pub(crate) fn take(self: &Arc<Self>) -> Option<Checkout> {
        let mut state = self.state();
        state.idle.retain(|(session, _)| !session.client.is_closed());
        let (session, _) = state.idle.pop()?;
        state.in_use += 1;
        Some(Checkout { pool: Arc::clone(self), session: Some(session), clean: true, batch: None })
    }

    /// Sessions for batches, of which `most` may be in progress. None is given until as many can be as are in
    /// progress, because each start has a cost of its own. A batch past its `window` is a slow job, and does not count.
    pub(crate) fn take_for_batches(
        self: &Arc<Self>,
        wanted: usize,
        most: usize,
        window: Duration,
    ) -> Vec<Checkout> {
        let state = self.state();
        let in_progress = state.batches.iter().filter(|taken| taken.elapsed() < window).count();
        let free = wanted.min(state.idle.len()).min(most.saturating_sub(in_progress));
        drop(state);
        let take = || {
            let mut checkout = self.take()?;
            self.state().batches.push(*checkout.batch.insert(Instant::now()));
            Some(checkout)
        };
        std::iter::from_fn(take).take(if free < wanted.min(in_progress) { 0 } else { free }).collect()
    }

    /// Opens sessions until this many are idle or on their way, as far as the limit allows.
    pub(crate) fn prepare(self: &Arc<Self>, wanted: usize) {
        let mut state = self.state();
        while state.idle.len() + state.opening < wanted.min(self.limit - state.in_use)
            && !(state.refused && state.opening > 0)
        {
            state.opening += 1;
            tokio::spawn(Arc::clone(self).open_one());
        }
    }

    async fn open_one(self: Arc<Self>) {
        let opened = Session::open(&self.target).await;
        if let Err(error) = &opened {
            if !std::mem::replace(&mut self.state().refused, true) {
                tracing::warn!("SQL jobs wait for a connection: {error}");
            }
            tokio::time::sleep(PAUSE_AFTER_REFUSAL).await;
        }
        let mut state = self.state();
        state.opening -= 1;
        if let Ok(session) = opened {
            state.refused = false;
            state.idle.push((session, Instant::now()));
        }
        self.changed.notify_one();
    }

    /// Closes sessions that have long been idle, beyond the `keep` that are about to be needed.
    pub(crate) fn retire_idle(&self, keep: usize) {
        let mut state = self.state();
        state.idle.retain(|(session, _)| !session.client.is_closed());
        let spare = state.idle.len().saturating_sub(keep);
        let expired = state.idle[..spare].iter().take_while(|(_, since)| since.elapsed() > IDLE_LIFE).count();
        state.idle.drain(..expired);
    }

    /// For when one session died in silence, as its idle siblings then likely have.
    pub(crate) fn close_idle(&self) {
        self.state().idle.clear();
    }
}

/// One of the pool's places. Its session goes back on drop only if it is known to be clean.
pub(crate) struct Checkout {
    pool: Arc<SessionPool>,
    session: Option<Session>,
    clean: bool,
    batch: Option<Instant>,
}

impl Checkout {
    /// The session, which from now on counts as dirty.
    pub(crate) fn begin(&mut self) -> &Session {
        self.clean = false;
        self.session.as_ref().expect("only `vacate` takes it")
    }

    /// Wakes the backend for a run that is about to start. The reply is not awaited.
    pub(crate) async fn rouse(&self) {
        if let Some(session) = &self.session {
            let _ =
                session.client.simple_query_raw("SELECT pg_catalog.set_config('chime.run', '', true)").await;
        }
    }

    pub(crate) fn mark_clean(&mut self) {
        self.clean = true;
    }

    /// Closes the session and keeps the place, for a job that needs another login or database.
    pub(super) fn vacate(&mut self) {
        self.session = None;
    }
}

impl Drop for Checkout {
    fn drop(&mut self) {
        let mut state = self.pool.state();
        state.in_use -= 1;
        if let Some(place) = state.batches.iter().position(|&taken| Some(taken) == self.batch) {
            state.batches.swap_remove(place);
        }
        if let Some(session) = self.session.take().filter(|_| self.clean) {
            session.send_notices_to(None);
            state.idle.push((session, Instant::now()));
        }
        self.pool.changed.notify_one();
    }
}
