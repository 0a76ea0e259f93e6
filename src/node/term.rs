//! What a node's tasks share while it holds one lease.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::{Notify, Semaphore, mpsc};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::clock::Clock;
use super::dispatcher::{self, Message};
use super::finisher::{self, Finished};
use super::planner::{self, Review};
use super::running::Running;
use super::{Core, backfiller, lock, offers, pruner, repairer, standby, sweeper};
use crate::connect::Target;
use crate::job::{Abilities, JobKind, Profile};
use crate::kinds::Kind;
use crate::kinds::sql::{SessionPool, SqlKind};
use crate::registry::{Handle, Registry};
use crate::store::{Result, Store};
use crate::sync::{self, Hint, Reconciler, Wakeups};

/// How many starts may be on their way to the database at once.
pub(super) const START_CONNECTIONS: usize = 2;
const OTHER_CONNECTIONS: usize = 4;
/// A backlog of more than this is a burst. Its last runs, here and on other nodes, outlast the backlog a little.
const BURST: usize = 100;
const BURST_TAIL: Duration = Duration::from_millis(150);
const NOT_APPLIED: i64 = i64::MIN;

pub(super) struct Term {
    pub core: Arc<Core>,
    pub me: Abilities,
    pub peers: Mutex<Arc<Vec<Abilities>>>,
    pub store: Store,
    /// Connections that nothing else can keep a start waiting for.
    pub start_store: Store,
    pub clock: Clock,
    pub registry: Mutex<Registry>,
    applied_version: AtomicI64,
    /// A large edit is being read.
    pub catching_up: AtomicBool,
    burst_ends: Mutex<Instant>,
    pub running: Running,
    pub sql: Arc<SqlKind>,
    /// The other kinds that this node can run.
    pub kinds: HashMap<JobKind, Capacity>,
    /// The tokens of starts whose reply never came, with when they were sent. They may have committed.
    pub unanswered: Mutex<Vec<(Instant, Vec<i64>)>>,
    pub wake: Wakes,
    pub send: Senders,
    /// Starts and runs, which a stopping node waits for.
    pub runs: TaskTracker,
    /// Ends every task of the term.
    pub over: CancellationToken,
}

pub(super) struct Capacity {
    pub kind: Arc<dyn Kind>,
    pub places: Arc<Semaphore>,
}

#[derive(Default)]
pub(super) struct Wakes {
    pub dispatcher: Arc<Notify>,
    pub reconciler: Wakeups,
    pub heartbeat: Notify,
    pub offers: Notify,
    pub sweeper: Notify,
    pub backfiller: Notify,
}

pub(super) struct Senders {
    pub dispatcher: mpsc::UnboundedSender<Message>,
    pub review: mpsc::UnboundedSender<Review>,
    pub check: mpsc::UnboundedSender<Handle>,
    pub finish: mpsc::UnboundedSender<Finished>,
    pub settle: mpsc::UnboundedSender<(i64, Option<String>)>,
}

/// The tasks of a term that has not begun.
pub(super) struct Tasks {
    messages: mpsc::UnboundedReceiver<Message>,
    reviews: mpsc::UnboundedReceiver<Review>,
    checks: mpsc::UnboundedReceiver<Handle>,
    finishes: mpsc::UnboundedReceiver<Finished>,
    settles: mpsc::UnboundedReceiver<(i64, Option<String>)>,
}

impl Term {
    pub(super) async fn new(core: Arc<Core>, target: &Target) -> Result<(Arc<Self>, Tasks)> {
        let config = &core.config;
        let patience = config.lease.clamp(Duration::from_secs(5), Duration::from_secs(30));
        let (store, start_store) = (
            Store::new(target, OTHER_CONNECTIONS, patience),
            Store::new(target, START_CONNECTIONS, patience),
        );
        let (id, wake) = (rand::random_range(1..1 << 53), Wakes::default());

        // Both pools get a connection before any job can take the server's last one.
        let tag_class = store.run_tag_class().await?;
        start_store.start_slots(id, "", &[], &[], None).await?;
        let job_target = target.with_application_name("pgchime job");
        let sessions = SessionPool::new(job_target, config.sql_connections, Arc::clone(&wake.dispatcher));
        let sql = Arc::new(SqlKind { store: store.clone(), sessions, node_id: id, tag_class, patience });
        let mut kinds: HashMap<JobKind, Capacity> = config.kinds.capacities().collect();
        kinds.extend(config.handlers.capacity(&sql).map(|capacity| (JobKind::Handler, capacity)));
        #[cfg(feature = "agent")]
        kinds.extend(config.agent_capacity(target)?.map(|capacity| (JobKind::Agent, capacity)));

        let runnable =
            JobKind::ALL.into_iter().filter(|kind| *kind == JobKind::Sql || kinds.contains_key(kind));
        let me = Abilities {
            id,
            kinds: runnable.map(|kind| kind.to_string()).collect(),
            handlers: config.handlers.names(),
            labels: config.labels.clone(),
        };

        let (dispatcher, messages) = mpsc::unbounded_channel();
        let (review, reviews) = mpsc::unbounded_channel();
        let (check, checks) = mpsc::unbounded_channel();
        let (finish, finishes) = mpsc::unbounded_channel();
        let (settle, settles) = mpsc::unbounded_channel();
        let term = Self {
            core,
            me,
            peers: Mutex::default(),
            store,
            start_store,
            clock: Clock::new(),
            registry: Mutex::default(),
            applied_version: NOT_APPLIED.into(),
            catching_up: false.into(),
            burst_ends: Instant::now().into(),
            running: Running::default(),
            sql,
            kinds,
            unanswered: Mutex::default(),
            wake,
            send: Senders { dispatcher, review, check, finish, settle },
            runs: TaskTracker::new(),
            over: CancellationToken::new(),
        };
        Ok((Arc::new(term), Tasks { messages, reviews, checks, finishes, settles }))
    }

    /// Starts the term's tasks. The node starts runs until `draining`.
    pub(super) fn begin(self: &Arc<Self>, tasks: Tasks, draining: CancellationToken) {
        let term = || Arc::clone(self);
        self.spawn_run(
            draining.clone().run_until_cancelled_owned(dispatcher::dispatch(term(), tasks.messages)),
        );
        self.spawn(draining.clone().run_until_cancelled_owned(standby::check_cursors(term(), tasks.checks)));
        self.spawn(draining.run_until_cancelled_owned(offers::fetch_offers(term())));
        self.spawn(planner::review_jobs(term(), tasks.reviews));
        self.spawn(finisher::finish_runs(term(), tasks.finishes));
        self.spawn(finisher::settle_runs(term(), tasks.settles));
        self.spawn(sweeper::sweep(term()));
        self.spawn(backfiller::expand_backfills(term()));
        self.spawn(repairer::repair(term()));
        self.spawn(pruner::prune(term()));
        self.spawn(pruner::delete_finished_jobs(term()));
        super::alerts::begin(self);
        self.spawn(term().follow_changes());
    }

    pub(super) fn spawn(&self, task: impl Future<Output: Send> + Send + 'static) {
        tokio::spawn(self.over.clone().run_until_cancelled_owned(task));
    }

    pub(super) fn spawn_run(&self, task: impl Future<Output: Send> + Send + 'static) {
        self.runs.spawn(self.over.clone().run_until_cancelled_owned(task));
    }

    async fn follow_changes(self: Arc<Self>) {
        let (interval, wake) = (self.core.config.reconcile_interval, &self.wake);
        let listen = sync::listen(
            &self.store,
            interval.clamp(Duration::from_millis(250), Duration::from_secs(5)),
            |hint| match hint {
                Hint::Jobs(ids) => wake.reconciler.jobs_changed(&ids),
                Hint::Runs => wake.offers.notify_one(),
                Hint::Cancel => {
                    [&wake.heartbeat, &wake.offers, &wake.sweeper].into_iter().for_each(Notify::notify_one)
                }
                Hint::Backfills => wake.backfiller.notify_one(),
                Hint::Nodes => wake.heartbeat.notify_one(),
                Hint::Connected => wake.reconciler.reconnected(),
                Hint::Hearing(hearing) => {
                    wake.reconciler.set_hearing(hearing);
                    self.core.health.listening.store(hearing, Relaxed);
                    wake.heartbeat.notify_one();
                }
            },
        );
        // The reconciler need not wait for the listener: it looks again once that is connected.
        let term = Arc::clone(&self);
        self.spawn(async move {
            Reconciler::new(&term.store, &term, &term.wake.reconciler, interval).run().await
        });
        listen.await;
    }

    pub(super) fn applied_version(&self) -> Option<i64> {
        Some(self.applied_version.load(Relaxed)).filter(|&version| version != NOT_APPLIED)
    }

    /// Returns the version that was applied before.
    pub(super) fn set_applied_version(&self, version: i64) -> Option<i64> {
        Some(self.applied_version.swap(version, Relaxed)).filter(|&version| version != NOT_APPLIED)
    }

    pub(super) fn set_backlog(&self, waiting: usize) {
        if self.core.health.backlog.swap(waiting, Relaxed) > BURST {
            *lock(&self.burst_ends) = Instant::now() + BURST_TAIL;
        }
    }

    /// Housekeeping gives way to a burst.
    pub(super) fn is_in_burst(&self) -> bool {
        self.core.health.backlog.load(Relaxed) > BURST || Instant::now() < *lock(&self.burst_ends)
    }

    /// Says which node goes first for a job. That only avoids racing: any node may fire any job.
    pub(super) fn precedence(&self) -> Precedence<'_> {
        Precedence { me: &self.me, peers: Arc::clone(&lock(&self.peers)) }
    }

    pub(super) fn check(&self, handle: Handle) {
        let _ = self.send.check.send(handle);
    }

    pub(super) fn review(&self, job_id: i64, may_start: bool) {
        let _ = self.send.review.send(Review { job_id, may_start });
    }
}

pub(super) struct Precedence<'a> {
    me: &'a Abilities,
    peers: Arc<Vec<Abilities>>,
}

impl Precedence<'_> {
    pub(super) fn is_mine(&self, job_id: i64, profile: &Profile) -> bool {
        self.peers.iter().all(|peer| peer.claim_on(job_id, profile) < self.me.claim_on(job_id, profile))
    }
}
