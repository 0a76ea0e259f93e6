//! Runs again the slots within a job's `repair_window` that failed, timed out, or were skipped or missed.

use std::collections::BTreeSet;
use std::sync::Arc;

use chrono::TimeDelta;
use tokio::time::{Instant, sleep};

use super::pace::{Pace, Round};
use super::term::Term;
use crate::job::{Definition, Time};
use crate::schedule::Span;
use crate::store::Result;

const PAGE_SLOTS: i64 = 200;

pub(super) async fn repair(term: Arc<Term>) {
    if term.core.config.manual_only {
        return;
    }
    let mut pace = Pace::new(&term, "repair slots");
    let mut search = Search { after: None, next_at: Instant::now() };
    loop {
        sleep(pace.after(advance_all(&term, &mut search).await)).await;
    }
}

/// The walk over the jobs that have a `repair_window`. It keeps its own pace while sweeps hurry.
struct Search {
    after: Option<i64>,
    next_at: Instant,
}

async fn advance_all(term: &Term, search: &mut Search) -> Result<Round> {
    if Instant::now() >= search.next_at {
        search.next_at = Instant::now() + Pace::idle(term);
        search.after = term.store.begin_repair_sweeps(term.me.id, search.after).await?;
    }
    let sweeps = term.store.repair_sweeps().await?;
    if sweeps.is_empty() {
        return Ok(Round::Idle);
    }
    let job_ids: Vec<_> = sweeps.iter().map(|sweep| sweep.job_id).collect();
    let jobs = term.store.read_jobs(&job_ids, false).await?;
    let mut round = Round::Waiting;
    for sweep in &sweeps {
        let (slots, next_page) =
            match jobs.iter().find(|job| job.id == sweep.job_id).and_then(|job| job.definition.as_ref()) {
                Some(job) => {
                    let most = (PAGE_SLOTS / job.policy.shards.max(1)).max(2);
                    let spans = term.store.slots_to_repair(sweep, most as i32).await?;
                    next_page(job, &spans, sweep.resume_at, most as usize)
                }
                None => (Vec::new(), None),
            };
        if term.store.advance_repair(term.me.id, sweep, &slots, next_page).await? {
            round = Round::Moved;
        }
    }
    Ok(round)
}

/// The first slots of `spans` from `from` on, and where the next page begins if there may be one.
fn next_page(job: &Definition, spans: &[Span], from: Time, most: usize) -> (Vec<Time>, Option<Time>) {
    // A set, because a slot of a stretch comes a second time if it has failed since.
    let mut slots = BTreeSet::new();
    for span in spans {
        match &job.schedule {
            _ if span.count == 1 => slots.extend([span.first]),
            // The slots of a stretch that another schedule left cannot be listed, and are not guessed.
            Ok(schedule) if schedule.span(span.first, span.last) == Some(*span) => {
                slots.extend(schedule.slots(from.max(span.first), span.last).take(most));
            }
            _ => {}
        }
        if slots.len() >= most {
            break;
        }
    }
    let mut slots: Vec<_> = slots.into_iter().take(most).collect();
    let reached = match slots.len() == most {
        true => slots.last().copied(),
        false => spans.last().filter(|_| spans.len() >= most).map(|span| span.first),
    };
    slots.retain(|&slot| reached.is_none_or(|reached| slot <= reached));
    (slots, reached.map(|slot| slot + TimeDelta::microseconds(1)))
}
