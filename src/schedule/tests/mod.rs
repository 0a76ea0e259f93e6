//! Tables grouped by hazard, and a comparison with a brute-force search.

mod brute_force;
mod parsing;
mod slots;
mod words;

use chrono::{DateTime, Utc};

use super::{Columns, Schedule};

fn at(rfc3339: &str) -> DateTime<Utc> {
    rfc3339.parse().unwrap()
}

fn schedule(expr: &str, zone: &str) -> Schedule {
    Schedule::new(Columns { cron_expr: Some(expr), timezone: Some(zone), ..Columns::default() }).unwrap()
}

fn slots_after(schedule: &Schedule, after: DateTime<Utc>) -> impl Iterator<Item = DateTime<Utc>> {
    std::iter::successors(schedule.next_after(after), |slot| schedule.next_after(*slot))
}
