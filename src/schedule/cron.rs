//! From the local times that a cron expression names to instants, across clock changes.
//!
//! Times here are whole seconds since 1970: Unix seconds for an instant, and the same count on the
//! zone's clock for a `local` time.

use chrono::NaiveDate;

use super::calendar::Calendar;
use super::times::{DAY, Times};
use super::zone::Zone;
use super::{FIRST_SECOND, LAST_SECOND};

/// The calendar repeats after 400 years. A search gets that far only when the clocks skip every time
/// that an expression names.
const SEARCH_HORIZON: i64 = 146_097 * DAY;

/// A parsed cron expression with its zone: a small value with no heap of its own.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Cron {
    pub(super) times: Times,
    pub(super) calendar: Calendar,
    /// Neither the minute nor the hour field starts with `*`: such a job fires once for times that the
    /// clocks skip, and once for a time that they repeat.
    pub(super) fixed_time: bool,
    pub(super) zone: Zone,
}

impl Cron {
    /// The first slot at or after `from`.
    pub(super) fn first_from(&self, from: i64) -> Option<i64> {
        let mut from = from.max(FIRST_SECOND);
        let limit = LAST_SECOND.min(from + SEARCH_HORIZON);
        while from <= limit {
            let stretch = self.zone.stretch_at(from);
            let local = self.first_local_from(self.earliest_local(from, stretch.offset), limit + DAY)?;
            // A skipped time lies before the stretch, and fires at its start.
            let slot = from.max(local - stretch.offset);
            if slot < stretch.end {
                return (slot <= limit).then_some(slot);
            }
            // No clock change moves a time by two days, so those well before the match do not matter.
            from = stretch.end.max(slot - 2 * DAY);
        }
        None
    }

    /// The number of slots from the slot `first` through `through`, and the last of them.
    pub(super) fn count_from(&self, first: i64, through: i64) -> (u64, i64) {
        let through = through.min(LAST_SECOND);
        let (mut count, mut last) = (0, first);
        let mut next = Some(first);
        // After one slot, every match up to the next clock change is a slot too.
        while let Some(slot) = next.filter(|slot| *slot <= through) {
            let stretch = self.zone.stretch_at(slot);
            let (local, end) = (slot + stretch.offset, through.min(stretch.end - 1) + stretch.offset);
            let (more, last_local) = self.count_local_after(local, end);
            count += 1 + more;
            last = last_local - stretch.offset;
            next = if stretch.end <= through { self.first_from(stretch.end) } else { None };
        }
        (count, last)
    }

    /// The earliest local time that can still fire at or after the instant `from`.
    fn earliest_local(&self, from: i64, offset: i64) -> i64 {
        let now = from + offset;
        let Some(change) = self.fixed_time.then(|| self.zone.last_change(from)).flatten() else {
            return now;
        };
        // Times from here on were not shown before the change: the skipped ones are among them, and
        // the repeated ones are not.
        let unseen = change.at + change.offset_before;
        if from == change.at { unseen } else { now.max(unseen) }
    }

    fn first_local_from(&self, from: i64, limit: i64) -> Option<i64> {
        let passed = self.times.count_before(from.rem_euclid(DAY));
        let today = from.div_euclid(DAY);
        let day = self.first_day_from(today + i64::from(passed == self.times.per_day()), limit)?;
        Some(day * DAY + self.times.nth(if day == today { passed } else { 0 }))
    }

    /// The number of matches later than `after` through `through`, and the last (or else `after`).
    fn count_local_after(&self, after: i64, through: i64) -> (u64, i64) {
        let (mut count, mut last) = (0, None);
        let mut next_day = after.div_euclid(DAY);
        while let Some(day) = self.first_day_from(next_day, through) {
            let up_to = |local: i64| self.times.count_before((local + 1 - day * DAY).clamp(0, DAY));
            let (passed, reached) = (up_to(after), up_to(through));
            if reached > passed {
                count += u64::from(reached - passed);
                last = Some((day, reached - 1));
            }
            next_day = day + 1;
        }
        (count, last.map_or(after, |(day, index)| day * DAY + self.times.nth(index)))
    }

    /// The first matching day from `day` on that begins by the local time `limit`.
    fn first_day_from(&self, day: i64, limit: i64) -> Option<i64> {
        let date = |day: i64| NaiveDate::from_epoch_days(day.try_into().ok()?);
        Some(self.calendar.first_from(date(day)?, date(limit.div_euclid(DAY))?)?.to_epoch_days().into())
    }
}
