//! The threads that poll handlers.
//!
//! On a runtime's own workers, a handler that blocks would hold up other runs and the heartbeat, and a few such
//! handlers would stop any fixed number of workers. These threads grow in number while work is kept waiting.
//! They have the application's runtime as their context, so timers, sockets and `tokio::spawn` work as usual.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{BoxFuture, RemoteHandle};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

/// How long a handler may wait for a thread before more are started.
const LONGEST_WAIT: Duration = Duration::from_millis(10);
const IDLE_LIFE: Duration = Duration::from_secs(10);

pub(super) struct Threads {
    pool: Arc<Pool>,
    _growth: AbortOnDropHandle<()>,
}

struct Pool {
    runtime: Handle,
    /// This many threads start without waiting.
    cores: usize,
    queue: Mutex<Queue>,
    work_came: Condvar,
    work_waits: Notify,
}

#[derive(Default)]
struct Queue {
    tasks: VecDeque<(Arc<Task>, Instant)>,
    threads: usize,
    /// The threads that are inside a handler.
    busy: usize,
}

struct Task {
    pool: Arc<Pool>,
    state: Mutex<TaskState>,
}

struct TaskState {
    /// Absent while it is being polled, and once it has ended.
    future: Option<BoxFuture<'static, ()>>,
    woken: bool,
}

impl Threads {
    pub(super) fn new() -> Self {
        let pool = Arc::new(Pool {
            runtime: Handle::current(),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            queue: Mutex::default(),
            work_came: Condvar::new(),
            work_waits: Notify::new(),
        });
        Self { _growth: AbortOnDropHandle::new(tokio::spawn(Arc::clone(&pool).grow_when_stuck())), pool }
    }

    /// Dropping the handle drops the future, on one of these threads. A panic resumes where the handle is awaited.
    pub(super) fn spawn<T: Send>(&self, future: impl Future<Output = T> + Send + 'static) -> RemoteHandle<T> {
        let (remote, handle) = future.remote_handle();
        let state = Mutex::new(TaskState { future: Some(remote.boxed()), woken: true });
        self.pool.push(Arc::new(Task { pool: Arc::clone(&self.pool), state }));
        handle
    }
}

impl Pool {
    fn push(self: &Arc<Self>, task: Arc<Task>) {
        let mut queue = lock(&self.queue);
        queue.tasks.push_back((task, Instant::now()));
        if queue.tasks.len() <= queue.threads - queue.busy {
            drop(queue);
            self.work_came.notify_one();
        } else if queue.threads >= self.cores || !self.add_thread(&mut queue) {
            self.work_waits.notify_one();
        }
    }

    async fn grow_when_stuck(self: Arc<Self>) {
        loop {
            if lock(&self.queue).tasks.is_empty() {
                self.work_waits.notified().await;
            }
            tokio::time::sleep(LONGEST_WAIT).await;
            let mut queue = lock(&self.queue);
            let overdue = queue.tasks.iter().take_while(|(_, since)| since.elapsed() >= LONGEST_WAIT).count();
            // Doubles while every thread is held, and adds none when they merely lack a core.
            if queue.busy == queue.threads {
                for _ in 0..overdue.min(queue.threads.max(1)) {
                    self.add_thread(&mut queue);
                }
            }
        }
    }

    fn add_thread(self: &Arc<Self>, queue: &mut Queue) -> bool {
        let pool = Arc::clone(self);
        let spawned = std::thread::Builder::new().name("pgchime-handler".into()).spawn(move || pool.work());
        let started =
            spawned.inspect_err(|error| tracing::debug!("handlers wait for a thread: {error}")).is_ok();
        queue.threads += usize::from(started);
        started
    }

    fn work(&self) {
        let _context = self.runtime.enter();
        let mut queue = lock(&self.queue);
        loop {
            let waited = self.work_came.wait_timeout_while(queue, IDLE_LIFE, |queue| queue.tasks.is_empty());
            queue = waited.unwrap_or_else(PoisonError::into_inner).0;
            let Some((task, _)) = queue.tasks.pop_front() else { break };
            queue.busy += 1;
            drop(queue);
            // The handle reports a panic in the handler. This is for one in the drop of an abandoned handler.
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| task.poll()));
            queue = lock(&self.queue);
            queue.busy -= 1;
        }
        queue.threads -= 1;
    }
}

impl Task {
    fn poll(self: Arc<Self>) {
        let future = {
            let mut state = lock(&self.state);
            state.woken = false;
            state.future.take()
        };
        let Some(mut future) = future else { return };
        if future.poll_unpin(&mut Context::from_waker(&Waker::from(Arc::clone(&self)))).is_ready() {
            return;
        }
        let mut state = lock(&self.state);
        state.future = Some(future);
        if state.woken {
            drop(state);
            self.pool.push(Arc::clone(&self));
        }
    }
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        let mut state = lock(&self.state);
        // A task that is woken while it is polled is queued afterwards, so it never holds two threads.
        if !std::mem::replace(&mut state.woken, true) && state.future.is_some() {
            drop(state);
            self.pool.push(Arc::clone(&self));
        }
    }
}

/// No handler runs under these locks.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no panic under this lock")
}
