//! Holds jobs against the rules. Every node does; the database makes one alert of it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use chrono::TimeDelta;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::job::Time;
use crate::node::term::Term;
use crate::schedule::Schedule;
use crate::store::Result;

const INTERVAL: Duration = Duration::from_secs(1);
const PAGE: usize = 2000;
/// A review reads every job's summary and every open incident. Pausing in proportion keeps its share of a core
/// the same at any size.
const PAUSE_FOR_A_JOB: Duration = Duration::from_micros(200);
const PAUSE_FOR_A_TROUBLED_JOB: Duration = Duration::from_millis(2);

/// Failures and long runs, which cost little to look for.
pub(super) async fn detect(term: Arc<Term>, looked: watch::Sender<()>) {
    let idle = term.core.config.reconcile_interval;
    term.core.health.ready().await;
    loop {
        let watching = term.store.detect_alerts(term.me.id).await.unwrap_or_else(|error| {
            super::complain("look for alerts", &error);
            false
        });
        if watching {
            looked.send_replace(());
        }
        // Nodes that started together would otherwise ask for their turn at the same moment for ever.
        sleep(if watching { INTERVAL.min(idle) } else { idle }.mul_f64(rand::random_range(0.9..1.0))).await;
    }
}

/// Recoveries, and jobs without a success.
pub(super) async fn review(term: Arc<Term>, mut looks: watch::Receiver<()>) {
    while looks.changed().await.is_ok() {
        let troubled = match review_once(&term).await {
            Ok(Some(troubled)) => troubled,
            Ok(None) => continue,
            Err(error) => {
                super::complain("review alerts", &error);
                0
            }
        };
        let jobs = term.core.health.jobs.load(Relaxed);
        sleep(PAUSE_FOR_A_JOB * jobs as u32 + PAUSE_FOR_A_TROUBLED_JOB * troubled as u32).await;
    }
}

/// Returns how many troubled jobs it read, or `None` when it was another node's turn.
async fn review_once(term: &Term) -> Result<Option<usize>> {
    let Some(open) = term.store.review_incidents(term.me.id).await? else { return Ok(None) };
    let (mut troubled, mut after) = (open as usize, i64::MIN);
    // A node that fires no slots has no reason to expect a success.
    if term.core.config.manual_only {
        return Ok(Some(troubled));
    }
    loop {
        let mut jobs = term.store.jobs_without_success(after, PAGE).await?;
        let is_last_page = jobs.len() < PAGE;
        troubled += jobs.len();
        after = jobs.last().map_or(after, |job| job.job_id);
        jobs.retain(|job| {
            let passed =
                job.schedule.as_ref().map(|schedule| periods_between(schedule, job.since, job.read_at));
            passed.is_some_and(|passed| passed >= job.periods as u64)
        });
        if !jobs.is_empty() && !term.store.alert_no_success(term.me.id, &jobs).await? {
            return Ok(None);
        }
        if is_last_page {
            break;
        }
    }
    Ok(Some(troubled))
}

/// A period runs from one slot to the next, so the latest slot's is not over.
fn periods_between(schedule: &Schedule, since: Time, now: Time) -> u64 {
    schedule.span(since + TimeDelta::microseconds(1), now).map_or(0, |span| span.count - 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schedule::Columns;

    #[test]
    fn a_weekend_is_part_of_fridays_period() {
        let weekdays =
            Schedule::new(Columns { cron_expr: Some("0 9 * * 1-5"), ..Columns::default() }).unwrap();
        let thursday = "2027-01-07T09:00:05Z".parse().unwrap();
        for (now, periods) in
            [("08T08:00", 0), ("08T09:00", 0), ("11T08:59", 0), ("11T09:00", 1), ("12T09:00", 2)]
        {
            let now = format!("2027-01-{now}:00Z").parse().unwrap();
            assert_eq!(periods_between(&weekdays, thursday, now), periods, "{now}");
        }
    }
}
