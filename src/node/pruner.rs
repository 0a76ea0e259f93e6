//! Keeps history small. Every node asks, and the database lets one at a time do a round.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::sleep;

use super::pace::{Pace, Round};
use super::term::Term;

/// How long pruning gives way to bursts and large edits, in all, before it has caught up again.
const PATIENCE: Duration = Duration::from_secs(5);
const STEP: Duration = Duration::from_millis(50);

pub(super) async fn prune(term: Arc<Term>) {
    let (mut pace, mut waited) = (Pace::new(&term, "prune history"), Duration::ZERO);
    loop {
        while (term.is_in_burst() || term.catching_up.load(Relaxed)) && waited < PATIENCE {
            sleep(STEP).await;
            waited += STEP;
        }
        let more = term.store.prune(term.me.id).await;
        if matches!(more, Ok(false)) {
            waited = Duration::ZERO;
        }
        sleep(pace.after(more.map(round))).await;
    }
}

/// Apart from pruning, because a user's trigger or foreign key on `chime.cron_jobs` can make it fail.
pub(super) async fn delete_finished_jobs(term: Arc<Term>) {
    let mut pace = Pace::new(&term, "apply delete_after");
    loop {
        sleep(pace.after(term.store.delete_finished_jobs(term.me.id).await.map(round))).await;
    }
}

fn round(more: bool) -> Round {
    if more { Round::Moved } else { Round::Idle }
}
