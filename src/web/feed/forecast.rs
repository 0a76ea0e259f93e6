//! How many slots fall due in each minute of the coming hour.

use chrono::{DateTime, DurationRound, TimeDelta, Utc};
use serde::Serialize;

use crate::schedule::Schedule;
use crate::store::{Answer, ErrorKind, RequestError, Store};

const MINUTE: TimeDelta = TimeDelta::minutes(1);
const MINUTES: usize = 60;
const TICK: TimeDelta = TimeDelta::microseconds(1);
const MOST_GROUPS: usize = 5000;

#[derive(Serialize)]
pub(super) struct Forecast {
    /// The next whole minute.
    from: DateTime<Utc>,
    slots: Vec<u64>,
    /// False when the smallest groups of jobs were left out.
    complete: bool,
}

pub(super) async fn read(store: &Store, now: DateTime<Utc>) -> Answer<Forecast> {
    let from = now.duration_trunc(MINUTE).unwrap_or(now) + MINUTE;
    let groups = store.due_groups(from + MINUTE * MINUTES as i32, MOST_GROUPS as i64).await?;
    // Thousands of schedules would hold up a thread that also fires jobs.
    let counted = tokio::task::spawn_blocking(move || {
        let mut slots = vec![0; MINUTES];
        for group in &groups {
            if let Some(schedule) = &group.one_of_them.schedule {
                add(&mut slots, from, schedule, group.jobs as u64);
            }
        }
        Forecast { from, slots, complete: groups.len() < MOST_GROUPS }
    });
    counted.await.map_err(|error| RequestError::new(ErrorKind::Internal, error.to_string()))
}

/// Steps from one minute with slots to the next, however many slots each has.
fn add(slots: &mut [u64], from: DateTime<Utc>, schedule: &Schedule, jobs: u64) {
    let mut counted_through = from - TICK;
    while let Some(slot) = schedule.next_after(counted_through) {
        let index = (slot - from).num_minutes();
        let Some(count) = slots.get_mut(index as usize) else { break };
        counted_through = from + TimeDelta::minutes(index + 1) - TICK;
        *count += jobs * schedule.span(slot, counted_through).map_or(0, |span| span.count);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schedule::Columns;

    #[test]
    fn each_slot_is_counted_in_its_own_minute() {
        let from = "2027-01-01T00:00:00Z".parse().unwrap();
        let mut slots = [0; 6];
        for (expr, jobs) in [("*/5 * * * *", 1000), ("@every 90s", 100), ("*/20 * * * * *", 1)] {
            let schedule =
                Schedule::new(Columns { cron_expr: Some(expr), set_at: from, ..Columns::default() });
            add(&mut slots, from, &schedule.unwrap(), jobs);
        }
        assert_eq!(slots, [1103, 103, 3, 103, 103, 1003]);
    }
}
