//! Turns backfill requests into runs, a few at a time. Their progress is in the database, so any node can go on.

use std::sync::Arc;

use chrono::TimeDelta;
use tokio::time::timeout;

use super::pace::{Pace, Round};
use super::term::Term;
use crate::job::JobRow;
use crate::store::Result;
use crate::store::repair::{BackfillPage, OpenBackfill};

/// Slots that are offered in one step. Most are needed only where they have succeeded already.
const PAGE_SLOTS: i64 = 500;

pub(super) async fn expand_backfills(term: Arc<Term>) {
    let mut pace = Pace::new(&term, "expand backfills");
    loop {
        let pause = pace.after(advance_all(&term).await);
        let _ = timeout(pause, term.wake.backfiller.notified()).await;
    }
}

async fn advance_all(term: &Term) -> Result<Round> {
    let backfills = term.store.open_backfills().await?;
    if backfills.is_empty() {
        return Ok(Round::Idle);
    }
    let job_ids: Vec<_> = backfills.iter().map(|backfill| backfill.job_id).collect();
    let jobs = term.store.read_jobs(&job_ids, false).await?;
    let mut round = Round::Waiting;
    for backfill in &backfills {
        let job = jobs.iter().find(|job| job.id == backfill.job_id);
        let page = job.map(|job| next_page(backfill, job)).unwrap_or_default();
        if term.store.advance_backfill(term.me.id, backfill, &page).await? {
            round = Round::Moved;
        }
    }
    Ok(round)
}

fn next_page<'a>(backfill: &OpenBackfill, job: &'a JobRow) -> BackfillPage<'a> {
    let mut page = BackfillPage { fingerprint: job.fingerprint, ..BackfillPage::default() };
    let Some(definition) = &job.definition else { return page };
    match &definition.schedule {
        Err(problem) => page.problem = Some(problem),
        Ok(schedule) => {
            let (from, through) = (backfill.resume_at, backfill.until - TimeDelta::microseconds(1));
            let most = (PAGE_SLOTS / definition.policy.shards.max(1)).max(2);
            page.slots = schedule.slots(from, through).take(most as usize).collect();
            page.slots_left = schedule.span(from, through).map_or(0, |span| span.count as i64);
        }
    }
    page
}
