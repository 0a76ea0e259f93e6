//! The days on which a cron expression fires.
//!
//! The `cron` crate searches the calendar. It lacks `L`, `W`, `#` and the rule that one day field
//! is enough, so it is asked for a slightly wider set of days, and [`Calendar::includes`] picks from them.

use std::collections::HashMap;
use std::sync::{LazyLock, PoisonError, RwLock};

use chrono::{Datelike, NaiveDate, NaiveTime, TimeDelta};

use super::times::{has, members};

pub(super) const ALL_DAYS: u32 = !1;
pub(super) const ALL_MONTHS: u16 = 0x1ffe;
pub(super) const ALL_WEEKDAYS: u8 = 0x7f;
/// Stands for the month's last day among days, and for its last week among weeks.
pub(super) const LAST: u32 = 0;

const SUNDAY: u32 = 0;
const MONDAY: u32 = 1;
const FRIDAY: u32 = 5;
const SATURDAY: u32 = 6;

/// The day, month and weekday fields as bit masks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Calendar {
    /// Days of the month, and [`LAST`] for `L`.
    pub(super) days: u32,
    /// The days written with `W`, and [`LAST`] for `LW`.
    pub(super) nearest_workdays: u32,
    pub(super) months: u16,
    pub(super) weekdays: u8,
    /// At index `n` the weekdays written with `#n`, and at [`LAST`] those written with `L`.
    pub(super) weekdays_by_week: [u8; 6],
    /// Whether matching one of the two day fields is enough.
    pub(super) either: bool,
}

impl Calendar {
    /// The first of these days from `from` through `limit`.
    pub(super) fn first_from(&self, mut from: NaiveDate, limit: NaiveDate) -> Option<NaiveDate> {
        while from <= limit {
            if self.includes(from) {
                return Some(from);
            }
            from = self.next_candidate(from.succ_opt()?)?;
        }
        None
    }

    /// Whether any day ever matches. Every month starts on every weekday sooner or later.
    pub(super) fn ever_matches(&self) -> bool {
        const LENGTHS: [(u32, u32); 13] = [
            (1, 31),
            (2, 28),
            (2, 29),
            (3, 31),
            (4, 30),
            (5, 31),
            (6, 30),
            (7, 31),
            (8, 31),
            (9, 30),
            (10, 31),
            (11, 30),
            (12, 31),
        ];
        let days = if self.either { ALL_DAYS } else { self.candidate_days() };
        LENGTHS.iter().filter(|(month, _)| has(self.months, *month)).any(|&(_, length)| {
            members(days)
                .take_while(|day| *day <= length)
                .any(|day| (0..7).any(|weekday| self.matches(day, weekday, length)))
        })
    }

    fn includes(&self, date: NaiveDate) -> bool {
        has(self.months, date.month())
            && self.matches(
                date.day(),
                date.weekday().num_days_from_sunday(),
                date.num_days_in_month().into(),
            )
    }

    fn matches(&self, day: u32, weekday: u32, month_length: u32) -> bool {
        let by_day = has(self.days, day)
            || (day == month_length && has(self.days, LAST))
            || self.is_nearest_workday(day, weekday, month_length);
        let by_weekday = has(self.weekdays, weekday)
            || has(self.weekdays_by_week[day.div_ceil(7) as usize], weekday)
            || (day + 7 > month_length && has(self.weekdays_by_week[LAST as usize], weekday));
        if self.either { by_day || by_weekday } else { by_day && by_weekday }
    }

    fn is_nearest_workday(&self, day: u32, weekday: u32, month_length: u32) -> bool {
        members(self.nearest_workdays).any(|target| {
            let target = if target == LAST { month_length } else { target };
            target <= month_length
                && match weekday {
                    SATURDAY | SUNDAY => false,
                    _ if target == day => true,
                    // A weekend day moves to the adjacent workday, unless that is in another month.
                    FRIDAY => target == day + 1 || (target == day + 2 && target == month_length),
                    MONDAY => target + 1 == day || (target == 1 && day == 3),
                    _ => false,
                }
        })
    }

    /// A day from `from` on, such that no day before it matches.
    fn next_candidate(&self, from: NaiveDate) -> Option<NaiveDate> {
        if self.includes(from) {
            return Some(from);
        }
        let (days, months) = (self.candidate_days(), self.months);
        let weekdays = self.weekdays_by_week.iter().fold(self.weekdays, |all, some| all | some);
        if self.either {
            let by_day = Search { days, months, weekdays: ALL_WEEKDAYS }.first_from(from);
            by_day.min(Search { days: ALL_DAYS, months, weekdays }.first_from(from))
        } else {
            Search { days, months, weekdays }.first_from(from)
        }
    }

    /// The days of the month on which the day field can match.
    fn candidate_days(&self) -> u32 {
        let from_day = |day: u32| u32::MAX << day;
        let near = self.nearest_workdays & ALL_DAYS;
        let mut days = self.days | near << 2 | near << 1 | near | near >> 1 | near >> 2;
        if has(self.days, LAST) {
            days |= from_day(28);
        }
        if has(self.nearest_workdays, LAST) {
            days |= from_day(26);
        }
        days & ALL_DAYS
    }
}

/// What the `cron` crate can look for: a date that is in all three sets.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Search {
    days: u32,
    months: u16,
    weekdays: u8,
}

/// A parsed `cron::Schedule` takes about a kilobyte, so jobs with the same days share one, and only
/// this many are kept.
const CACHED_SEARCHES: usize = 4096;

static SEARCHES: LazyLock<RwLock<HashMap<Search, cron::Schedule>>> = LazyLock::new(RwLock::default);

impl Search {
    /// The first match in the rest of `from`'s year, or else the first day of the next year.
    fn first_from(self, from: NaiveDate) -> Option<NaiveDate> {
        let twin = from.with_year(twin_year(from)?)?;
        let just_before = twin.and_time(NaiveTime::MIN).and_utc() - TimeDelta::seconds(1);
        match self.with_schedule(|schedule| schedule.after(&just_before).next()) {
            Some(found) if found.year() == twin.year() => found.date_naive().with_year(from.year()),
            _ => NaiveDate::from_yo_opt(from.year() + 1, 1),
        }
    }

    fn with_schedule<T>(self, search: impl FnOnce(&cron::Schedule) -> T) -> T {
        if let Some(schedule) = SEARCHES.read().unwrap_or_else(PoisonError::into_inner).get(&self) {
            return search(schedule);
        }
        let schedule = self.compile();
        let mut searches = SEARCHES.write().unwrap_or_else(PoisonError::into_inner);
        if searches.len() >= CACHED_SEARCHES {
            searches.clear();
        }
        search(searches.entry(self).or_insert(schedule))
    }

    fn compile(self) -> cron::Schedule {
        let list = |mask: u64, all: u64| {
            if mask == all {
                return "*".to_owned();
            }
            members(mask).map(|value| value.to_string()).collect::<Vec<_>>().join(",")
        };
        let days = list(self.days.into(), ALL_DAYS.into());
        let months = list(self.months.into(), ALL_MONTHS.into());
        // The crate counts weekdays from Sunday = 1.
        let weekdays = list(u64::from(self.weekdays) << 1, u64::from(ALL_WEEKDAYS) << 1);
        format!("0 0 0 {days} {months} {weekdays}").parse().expect("no field is empty or out of range")
    }
}

/// A year with the same calendar as `date`'s among those that the crate knows, 1970 to 2100. Late ones,
/// because a search that finds nothing goes on to 2100.
fn twin_year(date: NaiveDate) -> Option<i32> {
    fn shape(new_year: NaiveDate) -> usize {
        usize::from(new_year.leap_year()) * 7 + new_year.weekday().num_days_from_sunday() as usize
    }
    static TWINS: LazyLock<[i32; 14]> = LazyLock::new(|| {
        let mut twins = [0; 14];
        for new_year in (2072..2100).filter_map(|year| NaiveDate::from_yo_opt(year, 1)) {
            twins[shape(new_year)] = new_year.year();
        }
        twins
    });
    Some(TWINS[shape(date.with_ordinal(1)?)])
}
