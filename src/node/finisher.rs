//! Records how runs ended, and then settles them into history. Both are done in batches, and tried until they work.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::events::RunEvent;
use super::term::Term;
use crate::job::RunStatus;
use crate::kinds::Outcome;
use crate::store::{Ending, Error};

const PAGE: usize = 2000;
/// Bounds a statement's size when many runs have full outputs.
const PAGE_BYTES: usize = 4 << 20;
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// Settling changes nothing that users see, so it gives way to a burst for this long.
const LONGEST_DEFERRAL: Duration = Duration::from_secs(2);

#[expect(clippy::large_enum_variant, reason = "nearly every message is the large one")]
pub(super) enum Finished {
    Run {
        outcome: Outcome,
        event: RunEvent,
        notices: Option<String>,
    },
    /// Answered when everything sent before it is recorded.
    Flush(oneshot::Sender<()>),
}

pub(super) async fn flush(term: &Term) {
    let (done, flushed) = oneshot::channel();
    let _ = term.send.finish.send(Finished::Flush(done));
    let _ = flushed.await;
}

pub(super) async fn finish_runs(term: Arc<Term>, mut finished: UnboundedReceiver<Finished>) {
    let (mut received, mut flushes) = (Vec::new(), Vec::new());
    let mut unrecorded: Vec<(Ending, RunEvent)> = Vec::new();
    loop {
        if unrecorded.is_empty() || !finished.is_empty() {
            finished.recv_many(&mut received, PAGE).await;
        }
        for message in received.drain(..) {
            match message {
                Finished::Flush(done) => flushes.push(done),
                Finished::Run { outcome, event, notices } if outcome.recorded => {
                    report(&term, outcome.ending, event, notices)
                }
                Finished::Run { outcome, event, .. } => unrecorded.push((outcome.ending, event)),
            }
        }
        if !unrecorded.is_empty() && !record(&term, &mut unrecorded).await {
            sleep(RETRY_PAUSE).await;
        }
        if unrecorded.is_empty() {
            flushes.drain(..).for_each(|done| done.send(()).unwrap_or_default());
        }
    }
}

/// Records a page of endings, and keeps those that must be tried again. Returns whether any was recorded.
async fn record(term: &Term, unrecorded: &mut Vec<(Ending, RunEvent)>) -> bool {
    let mut bytes = 0;
    let fits = |ending: &&Ending| {
        bytes += [&ending.output, &ending.error].into_iter().flatten().map(String::len).sum::<usize>();
        bytes <= PAGE_BYTES
    };
    let page: Vec<&Ending> =
        unrecorded.iter().map(|(ending, _)| ending).take(PAGE).take_while(fits).collect();
    let statuses = match term.store.finish_runs(term.me.id, &page).await {
        Ok(statuses) => statuses,
        Err(error) => {
            tracing::debug!("cannot record {} endings yet: {error}", unrecorded.len());
            if is_untranslatable(&error) {
                let texts = unrecorded
                    .iter_mut()
                    .flat_map(|(ending, _)| [&mut ending.output, &mut ending.error])
                    .flatten();
                texts.for_each(|text| *text = text.replace(|letter: char| !letter.is_ascii(), "?"));
            }
            return false;
        }
    };
    let before = unrecorded.len();
    let answered: Vec<_> = unrecorded.drain(..statuses.len()).zip(statuses).collect();
    for ((mut ending, event), status) in answered {
        if status == RunStatus::Running {
            unrecorded.push((ending, event));
            continue;
        }
        // The run had ended otherwise: its COMMIT did go through, or it was taken over.
        if status != ending.status {
            (ending.status, ending.error) = (status, None);
        }
        report(term, ending, event, None);
    }
    unrecorded.len() < before
}

/// The database's encoding lacks a character of some run's output.
fn is_untranslatable(error: &Error) -> bool {
    error
        .as_db_error()
        .is_some_and(|error| *error.code() == tokio_postgres::error::SqlState::UNTRANSLATABLE_CHARACTER)
}

fn report(term: &Term, ending: Ending, event: RunEvent, notices: Option<String>) {
    term.core
        .events
        .emit(&term.core.config.name, &RunEvent { status: ending.status, error: ending.error, ..event });
    let _ = term.send.settle.send((ending.run_id, notices));
}

pub(super) async fn settle_runs(term: Arc<Term>, mut ended: UnboundedReceiver<(i64, Option<String>)>) {
    let mut page = Vec::new();
    let mut quiet_at = Instant::now();
    loop {
        let was_idle = ended.is_empty();
        ended.recv_many(&mut page, PAGE).await;
        if was_idle {
            quiet_at = Instant::now();
        }
        while term.is_in_burst()
            && quiet_at.elapsed() < LONGEST_DEFERRAL
            && page.iter().all(|(_, notices)| notices.is_none())
        {
            sleep(Duration::from_millis(20)).await;
        }
        while page.len() < PAGE
            && let Ok(run) = ended.try_recv()
        {
            page.push(run);
        }
        // What cannot be settled now is found by the sweeper.
        if let Ok(settled) = term.store.settle_runs(term.me.id, &page).await {
            if settled.runs_pending {
                term.wake.offers.notify_one();
            }
            settled
                .unreported
                .into_iter()
                .for_each(|run| term.core.events.emit(&term.core.config.name, &run.into()));
        }
        page.clear();
    }
}
