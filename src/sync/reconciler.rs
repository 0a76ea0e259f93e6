//! Keeps a mirror in step with `chime.cron_jobs`, whether or not notifications arrive.
//!
//! Three nets, each finer and dearer than the last: the version log names the jobs of every statement since
//! the last look; the global version shows a log that was restored or merged; a checksum of the rows shows
//! edits made with triggers off.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};

use crate::job::JobRow;
use crate::store::{Position, Result, Store};

const PAGE: usize = 2000;
const MOST_HINTS: usize = 500;
const INTERVALS_PER_CONTENT_CHECK: u32 = 12;
/// How often to poll, at the least, while notifications do not arrive.
const DEAF_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) trait Mirror: Sync {
    /// Diffs the rows against the mirror.
    fn apply(&self, rows: Vec<JobRow>) -> impl Future<Output = Result<()>> + Send;
    /// The exclusive or of the fingerprints of all other jobs. The ids are distinct.
    fn checksum_without(&self, ids: &[i64]) -> i64;
    fn begin_scan(&self);
    /// The mirrored jobs that were not applied since `begin_scan`.
    fn unscanned(&self) -> Vec<i64>;
    /// Every edit up to this global version is applied.
    fn caught_up(&self, version: i64);
    /// A reconciliation found something that no notification had brought.
    fn drifted(&self);
}

/// How the listener reaches the reconciler, without ever waiting for it.
#[derive(Default)]
pub(crate) struct Wakeups {
    wake: Notify,
    hinted: Mutex<Vec<i64>>,
    reconnected: AtomicBool,
    hearing: AtomicBool,
}

impl Wakeups {
    pub(crate) fn jobs_changed(&self, ids: &[i64]) {
        let mut hinted = self.hinted.lock().expect("no panic under this lock");
        let room = MOST_HINTS.saturating_sub(hinted.len());
        hinted.extend(ids.iter().take(room));
        self.wake.notify_one();
    }

    pub(crate) fn reconnected(&self) {
        self.reconnected.store(true, Relaxed);
        self.wake.notify_one();
    }

    pub(crate) fn set_hearing(&self, hearing: bool) {
        if self.hearing.swap(hearing, Relaxed) && !hearing {
            self.wake.notify_one();
        }
    }

    pub(crate) fn is_hearing(&self) -> bool {
        self.hearing.load(Relaxed)
    }
}

pub(crate) struct Reconciler<'a, M> {
    store: &'a Store,
    mirror: &'a M,
    wakeups: &'a Wakeups,
    interval: Duration,
    /// `None` calls for a full scan.
    position: Option<Position>,
    /// Jobs to read again.
    backlog: VecDeque<i64>,
    /// During a full scan, the last id that it has listed.
    scan: Option<i64>,
    next_audit: Instant,
    next_content_check: Instant,
}

impl<'a, M: Mirror> Reconciler<'a, M> {
    pub(crate) fn new(store: &'a Store, mirror: &'a M, wakeups: &'a Wakeups, interval: Duration) -> Self {
        let now = Instant::now();
        let (next_audit, next_content_check) = (now + interval, now + interval * INTERVALS_PER_CONTENT_CHECK);
        Self {
            store,
            mirror,
            wakeups,
            interval,
            position: None,
            backlog: VecDeque::new(),
            scan: None,
            next_audit,
            next_content_check,
        }
    }

    pub(crate) async fn run(mut self) {
        let mut failing = false;
        loop {
            match self.step().await {
                Ok(()) => failing = false,
                Err(error) => {
                    if !std::mem::replace(&mut failing, true) {
                        tracing::warn!("cannot read the jobs, and will keep trying: {error}");
                    }
                    // The server may be another one, or a restored one, by the time it answers.
                    self.wakeups.reconnected();
                    sleep(Duration::from_millis(250)).await;
                }
            }
        }
    }

    /// One bounded piece of work, so that a small edit never waits for all of a large one.
    async fn step(&mut self) -> Result<()> {
        if self.position.is_none() {
            return self.begin_scan().await;
        }
        if self.is_behind() {
            if self.wakeups.wake.notified().now_or_never().is_some() {
                self.follow().await?;
            }
            self.read_backlog().await?;
        } else {
            let poll_at = match self.wakeups.is_hearing() {
                true => self.next_audit,
                false => self.next_audit.min(Instant::now() + DEAF_INTERVAL),
            };
            let reconnected = self.wakeups.reconnected.load(Relaxed);
            let woken = !reconnected && timeout_at(poll_at, self.wakeups.wake.notified()).await.is_ok();
            if woken {
                self.follow().await?;
            }
            if !self.is_behind() && (!woken || Instant::now() >= self.next_audit) {
                self.audit().await?;
            }
        }
        if let Some(position) = self.position.as_ref().filter(|_| !self.is_behind()) {
            self.mirror.caught_up(position.version);
        }
        Ok(())
    }

    fn is_behind(&self) -> bool {
        self.scan.is_some() || !self.backlog.is_empty()
    }

    async fn begin_scan(&mut self) -> Result<()> {
        // The position comes first: an edit during the scan is then read again, rather than never.
        let position = self.store.position().await?;
        self.backlog = self.store.job_ids_due_soon().await?.into();
        self.mirror.begin_scan();
        (self.position, self.scan) = (Some(position), Some(i64::MIN));
        Ok(())
    }

    async fn follow(&mut self) -> Result<()> {
        let Some(from) = &self.position else { return Ok(()) };
        let hinted =
            distinct(std::mem::take(&mut *self.wakeups.hinted.lock().expect("no panic under this lock")));
        let (changes, mut rows) = self.store.changes_since(from, &hinted).await?;
        let changed = changes.job_ids.map(distinct);
        // An id that was only ever in a notification is no job of ours.
        rows.retain(|row| changed.as_ref().is_some_and(|ids| ids.binary_search(&row.id).is_ok()));
        self.mirror.apply(rows).await?;
        let unread =
            changed.map(|ids| ids.into_iter().filter(|id| hinted.binary_search(id).is_err()).collect());
        self.advance(changes.position, unread);
        Ok(())
    }

    fn advance(&mut self, position: Position, unread: Option<Vec<i64>>) {
        self.position = unread.is_some().then_some(position);
        match unread.unwrap_or_default() {
            few if few.len() < PAGE => few.into_iter().for_each(|id| self.backlog.push_front(id)),
            many => self.backlog.extend(many),
        }
    }

    async fn audit(&mut self) -> Result<()> {
        let Some(from) = &self.position else { return Ok(()) };
        let now = Instant::now();
        let with_content = self.wakeups.reconnected.swap(false, Relaxed) || now >= self.next_content_check;
        let (changes, audit) = self.store.audit(from, with_content).await?;
        self.next_audit = now + self.interval;

        let changed = distinct(changes.job_ids.unwrap_or_default());
        let mut drift =
            (audit.version != changes.position.version).then_some("the global version moved unexplained");
        if let Some(content) = audit.content {
            self.next_content_check = now + self.interval * INTERVALS_PER_CONTENT_CHECK;
            if content.checksum != self.mirror.checksum_without(&changed) {
                drift = drift.or(Some("rows changed while the triggers were off"));
            } else if content.jobs_lack_progress {
                drift = drift.or(Some("progress rows are missing"));
            }
        }
        // An edit that came moments ago has its notification waiting.
        if drift.is_some()
            || !changed.is_empty() && self.wakeups.hinted.lock().is_ok_and(|hinted| hinted.is_empty())
        {
            self.mirror.drifted();
        }
        if let Some(cause) = drift {
            tracing::warn!("reading all jobs again: {cause}");
        }
        self.advance(changes.position, drift.is_none().then_some(changed));
        Ok(())
    }

    /// Reads two pages at once, which keeps both the server and the node busy.
    async fn read_backlog(&mut self) -> Result<()> {
        if let Some(after) = self.scan.filter(|_| self.backlog.is_empty()) {
            let ids = self.store.job_ids_after(after, 10 * PAGE as i32).await?;
            self.scan = ids.last().copied();
            self.backlog.extend(if ids.is_empty() { self.mirror.unscanned() } else { ids });
        }
        let ids: Vec<i64> = self.backlog.iter().take(2 * PAGE).copied().collect();
        let batch = distinct(ids.clone());
        let pages = batch
            .chunks(PAGE)
            .map(|page| async { self.mirror.apply(self.store.read_jobs(page, false).await?).await });
        futures::future::join_all(pages).await.into_iter().collect::<Result<()>>()?;
        self.backlog.drain(..ids.len());
        if self.backlog.is_empty() {
            self.backlog.shrink_to_fit();
        }
        Ok(())
    }
}

fn distinct(mut ids: Vec<i64>) -> Vec<i64> {
    ids.sort_unstable();
    ids.dedup();
    ids
}
