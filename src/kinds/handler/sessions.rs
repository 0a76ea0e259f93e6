//! The connections of handlers' transactions. Unlike a SQL job, a handler asks for one when it is already running.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, Notify, Semaphore};
use tokio_util::task::AbortOnDropHandle;

use crate::kinds::sql::{Checkout, SessionPool};
use crate::store::Store;

const RETIRE_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct Sessions {
    pub(super) store: Store,
    /// See `chime.tag_class`.
    pub(super) tag_class: i32,
    /// How long a connection may be silent before it is doubted.
    pub(super) patience: Duration,
    pub(super) pool: Arc<SessionPool>,
    changed: Arc<Notify>,
    /// Each waiting handler holds a permit, which counts them even when they are dropped.
    waiting: Semaphore,
    /// First come, first served.
    turn: Mutex<()>,
    _retirement: AbortOnDropHandle<()>,
}

impl Sessions {
    pub(crate) fn new(store: Store, limit: usize, tag_class: i32, patience: Duration) -> Self {
        let changed = Arc::new(Notify::new());
        let target = store.target().with_application_name("pgchime handler");
        let pool = SessionPool::new(target, limit, Arc::clone(&changed));
        let retiring = Arc::clone(&pool);
        let retirement = tokio::spawn(async move {
            loop {
                tokio::time::sleep(RETIRE_INTERVAL).await;
                retiring.retire_idle(0);
            }
        });
        Self {
            store,
            tag_class,
            patience,
            pool,
            changed,
            waiting: Semaphore::new(Semaphore::MAX_PERMITS),
            turn: Mutex::default(),
            _retirement: AbortOnDropHandle::new(retirement),
        }
    }

    pub(super) async fn take(&self) -> Checkout {
        let _counted = self.waiting.try_acquire();
        let _turn = self.turn.lock().await;
        loop {
            if let Some(checkout) = self.pool.take() {
                return checkout;
            }
            self.pool.prepare(Semaphore::MAX_PERMITS - self.waiting.available_permits());
            self.changed.notified().await;
        }
    }
}
