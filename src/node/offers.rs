//! Fetches the pending runs that this node could start: manual runs, retries and slots that had to wait.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::dispatcher::Message;
use super::term::Term;

const PER_KIND: i32 = 5000;

pub(super) async fn fetch_offers(term: Arc<Term>) {
    loop {
        let began = Instant::now();
        let next_at = match term.store.offer_runs(term.me.id, PER_KIND).await {
            Ok((offers, next_at)) => {
                let _ = term.send.dispatcher.send(Message::Offers(offers));
                next_at.map(|time| term.clock.instant_of(time).into())
            }
            Err(error) => {
                tracing::debug!("cannot fetch pending runs: {error}");
                Some(Instant::now() + Duration::from_millis(250))
            }
        };
        // The query's cost grows with the queue, so a long queue is looked at less often.
        let took = began.elapsed().min(Duration::from_millis(250));
        if took > Duration::from_millis(2) {
            sleep(took * if term.core.health.backlog.load(Relaxed) > 0 { 4 } else { 1 }).await;
        }
        match next_at {
            Some(next_at) => drop(timeout_at(next_at, term.wake.offers.notified()).await),
            None => term.wake.offers.notified().await,
        }
    }
}
