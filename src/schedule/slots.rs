//! The slots of one job, from the columns of its row.

use chrono::{DateTime, TimeDelta, Utc};

use super::error::ScheduleError;
use super::expression::{Recurrence, parse_with_zone, unless_blank, zone_or_utc};
use super::zone::Zone;
use super::{FIRST_SECOND, LAST_SECOND, interval, words};

/// Microseconds in a second. Instants are worked on as Unix microseconds, as PostgreSQL stores them.
const SECOND: i64 = 1_000_000;

/// The columns of `chime.cron_jobs` that say when a job is due.
#[derive(Clone, Copy, Debug, Default)]
pub struct Columns<'a> {
    /// See [`Recurrence::parse`]. Blank counts as unset.
    pub cron_expr: Option<&'a str>,
    /// A fixed rate of 100 ms or more.
    pub every: Option<TimeDelta>,
    /// A single slot.
    pub run_at: Option<DateTime<Utc>>,
    /// An IANA name. Unset or blank means UTC.
    pub timezone: Option<&'a str>,
    /// No slot is earlier than this, and a fixed rate counts from it.
    pub starts_at: Option<DateTime<Utc>>,
    /// Every slot is earlier than this.
    pub ends_at: Option<DateTime<Utc>>,
    /// When the schedule was set, which a fixed rate counts from when there is no `starts_at`.
    pub set_at: DateTime<Utc>,
}

/// The slots within a range of time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The earliest slot.
    pub first: DateTime<Utc>,
    /// The latest slot, which is `first` when there is only one.
    pub last: DateTime<Utc>,
    /// How many there are, both ends included.
    pub count: u64,
}

/// The instants at which a job is due.
///
/// Without `starts_at`, slots reach back to `set_at` and before it, because a backfill asks about
/// times before the job existed. A new job's first slot is `next_after(set_at)`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schedule {
    rule: Rule,
    zone: Zone,
    /// The instant that a fixed rate counts from.
    anchor: i64,
    /// The closed range that slots lie in.
    earliest: i64,
    latest: i64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Rule {
    Repeating(Recurrence),
    Once(DateTime<Utc>),
    OnDemand,
}

const EARLIEST: i64 = FIRST_SECOND * SECOND;
const LATEST: i64 = (LAST_SECOND + 1) * SECOND - 1;

impl Schedule {
    /// Checks the columns. With none of `cron_expr`, `every` and `run_at` there are no slots.
    pub fn new(columns: Columns<'_>) -> Result<Self, ScheduleError> {
        let zone = zone_or_utc(columns.timezone)?;
        let (rule, zone) = match (unless_blank(columns.cron_expr), columns.every, columns.run_at) {
            (Some(expr), None, None) => {
                parse_with_zone(expr, zone).map(|(recurrence, zone)| (Rule::Repeating(recurrence), zone))?
            }
            (None, Some(period), None) => {
                (Rule::Repeating(Recurrence::Every(interval::check(period)?)), zone)
            }
            (None, None, Some(instant)) => (Rule::Once(instant), zone),
            (None, None, None) => (Rule::OnDemand, zone),
            _ => {
                return Err(ScheduleError::new(
                    "more than one of cron_expr, every and run_at is set",
                    "A job has one schedule. Set the others to NULL.",
                ));
            }
        };
        let anchor = match rule {
            Rule::Repeating(Recurrence::Every(_)) => {
                columns.starts_at.unwrap_or(columns.set_at).timestamp_micros()
            }
            _ => 0,
        };
        let earliest = columns.starts_at.map_or(EARLIEST, |start| EARLIEST.max(start.timestamp_micros()));
        let latest = columns.ends_at.map_or(LATEST, |end| LATEST.min(end.timestamp_micros() - 1));
        Ok(Self { rule, zone, anchor, earliest, latest })
    }

    /// The first slot strictly later than `instant`.
    pub fn next_after(&self, instant: DateTime<Utc>) -> Option<DateTime<Utc>> {
        DateTime::from_timestamp_micros(self.first_from(instant.timestamp_micros() + 1)?)
    }

    /// The slots from `from` through `through`, both included, or `None` if there are none.
    ///
    /// The time taken grows with the number of days that have a slot, not with the number of slots.
    pub fn span(&self, from: DateTime<Utc>, through: DateTime<Utc>) -> Option<Span> {
        let through = self.latest.min(through.timestamp_micros());
        // Rounded up, so that a nanosecond after a slot is past it.
        let from = from.timestamp_micros() + i64::from(!from.timestamp_subsec_nanos().is_multiple_of(1000));
        let first = self.first_from(from).filter(|first| *first <= through)?;
        let (count, last) = match self.recurrence() {
            Some(Recurrence::Cron(cron)) => {
                let (count, last) = cron.count_from(first / SECOND, through.div_euclid(SECOND));
                (count, last * SECOND)
            }
            Some(Recurrence::Every(period)) => {
                let steps = (through - first) / micros(*period);
                (steps.unsigned_abs() + 1, first + steps * micros(*period))
            }
            None => (1, first),
        };
        Some(Span {
            first: DateTime::from_timestamp_micros(first)?,
            last: DateTime::from_timestamp_micros(last)?,
            count,
        })
    }

    /// Each of the slots from `from` through `through`, both included.
    pub fn slots(&self, from: DateTime<Utc>, through: DateTime<Utc>) -> impl Iterator<Item = DateTime<Utc>> {
        let before = from.checked_sub_signed(TimeDelta::nanoseconds(1));
        before
            .into_iter()
            .flat_map(|before| self.slots_after(before))
            .take_while(move |&slot| slot <= through)
    }

    /// Each of the slots strictly later than `instant`.
    pub(crate) fn slots_after(&self, instant: DateTime<Utc>) -> impl Iterator<Item = DateTime<Utc>> {
        std::iter::successors(self.next_after(instant), |&slot| self.next_after(slot))
    }

    /// How the job repeats, if it does.
    pub fn recurrence(&self) -> Option<&Recurrence> {
        match &self.rule {
            Rule::Repeating(recurrence) => Some(recurrence),
            Rule::Once(_) | Rule::OnDemand => None,
        }
    }

    /// The one slot of a `run_at` job, unless `starts_at` or `ends_at` rules it out.
    pub fn once(&self) -> Option<DateTime<Utc>> {
        let Rule::Once(_) = self.rule else { return None };
        DateTime::from_timestamp_micros(self.first_from(EARLIEST)?)
    }

    /// The zone of the expression's prefix, or else of `timezone`, or else UTC.
    pub fn zone(&self) -> &Zone {
        &self.zone
    }

    /// The schedule in plain English, such as `at 02:30 every day (Europe/Berlin)`.
    pub fn words(&self) -> String {
        let mut text = match &self.rule {
            Rule::Repeating(Recurrence::Cron(cron)) => words::cron(cron),
            Rule::Repeating(Recurrence::Every(period)) => words::every(*period),
            Rule::Once(instant) => words::once(*instant, &self.zone),
            Rule::OnDemand => return "on demand".to_owned(),
        };
        let start = (self.earliest != EARLIEST).then_some(("starting", self.earliest));
        let end = (self.latest != LATEST).then_some(("until", self.latest + 1));
        for (word, bound) in start.into_iter().chain(end) {
            if let Some(instant) = DateTime::from_timestamp_micros(bound) {
                text += &format!(", {word} {}", self.zone.format(instant));
            }
        }
        text
    }

    fn first_from(&self, from: i64) -> Option<i64> {
        let from = from.max(self.earliest);
        let slot = match &self.rule {
            Rule::Repeating(Recurrence::Cron(cron)) => {
                cron.first_from((from + SECOND - 1).div_euclid(SECOND))? * SECOND
            }
            Rule::Repeating(Recurrence::Every(period)) => {
                from.checked_add(self.anchor.checked_sub(from)?.rem_euclid(micros(*period)))?
            }
            Rule::Once(instant) => instant.timestamp_micros(),
            Rule::OnDemand => return None,
        };
        (from..=self.latest).contains(&slot).then_some(slot)
    }
}

fn micros(period: TimeDelta) -> i64 {
    period.num_microseconds().unwrap_or(i64::MAX)
}
