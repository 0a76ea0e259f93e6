//! Keeps history small. Every node asks, and the database lets one at a time do a round.

use std::sync::Arc;

use tokio::time::sleep;

use super::pace::{Pace, Round};
use super::term::Term;

pub(super) async fn prune(term: Arc<Term>) {
    let mut pace = Pace::new(&term, "prune history");
    loop {
        sleep(pace.after(term.store.prune(term.me.id).await.map(round))).await;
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
