//! Takes over from dead nodes, and picks up what no node is looking after.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::lock;
use super::term::Term;

const INTERVAL: Duration = Duration::from_secs(2);
const LEAST_PAUSE: Duration = Duration::from_millis(100);
/// A start that is stuck in a socket could arrive much later. TCP gives up long before this.
const REMEMBER_UNANSWERED: Duration = Duration::from_secs(1800);

pub(super) async fn sweep(term: Arc<Term>) {
    loop {
        let again = match term.store.sweep(term.me.id, &unanswered(&term)).await {
            Ok(swept) => {
                swept.ended.into_iter().for_each(|run_id| drop(term.send.settle.send((run_id, None))));
                swept.again
            }
            Err(error) => {
                tracing::debug!("cannot sweep: {error}");
                sleep(LEAST_PAUSE).await;
                true
            }
        };
        sleep(LEAST_PAUSE).await;
        if !again {
            let _ = timeout(INTERVAL, term.wake.sweeper.notified()).await;
        }
    }
}

pub(super) fn unanswered(term: &Term) -> Vec<i64> {
    let mut starts = lock(&term.unanswered);
    starts.retain(|(sent_at, _)| sent_at.elapsed() < REMEMBER_UNANSWERED);
    starts.iter().flat_map(|(_, tokens)| tokens).copied().collect()
}
