//! Intervals such as `1h30m`. `chime.check_cron_interval` is the twin in SQL.
//!
//! A general duration parser would not do: it takes months and years as a fixed number of days, reads
//! `5M` as months, and accepts forms that the twin would have to copy.

use chrono::TimeDelta;

use super::error::{Quoted, ScheduleError};

const SHORTEST: TimeDelta = TimeDelta::milliseconds(100);
const LONGEST: TimeDelta = TimeDelta::days(36_500);

/// Milliseconds, and the spellings.
const UNITS: [(i128, &[&str]); 6] = [
    (1_000, &["s", "sec", "secs", "second", "seconds"]),
    (60_000, &["m", "min", "mins", "minute", "minutes"]),
    (3_600_000, &["h", "hr", "hrs", "hour", "hours"]),
    (86_400_000, &["d", "day", "days"]),
    (604_800_000, &["w", "week", "weeks"]),
    (1, &["ms", "millisecond", "milliseconds"]),
];
const CALENDAR_UNITS: [&str; 8] = ["mo", "mon", "mons", "month", "months", "y", "year", "years"];

/// Reads the interval `text` of the expression `expr`.
pub(super) fn parse(text: &str, expr: &str) -> Result<TimeDelta, ScheduleError> {
    let refuse = |problem: &str, hint: &str| {
        ScheduleError::new(format!("the interval in {} {problem}", Quoted(expr)), hint)
    };
    let malformed = || {
        refuse(
            "is not valid",
            "Give each number a unit (ms, s, m, h, d or w), as in @every 90s or @every 1h30m.",
        )
    };
    let mut micros = 0;
    let mut rest = text.trim_ascii_start();
    loop {
        let (amount, after) = take(rest, |c| c.is_ascii_digit() || c == '.');
        let (unit, after) = take(after, |c| c.is_ascii_alphabetic());
        let is_unit = |names: &[&str]| names.iter().any(|name| name.eq_ignore_ascii_case(unit));
        if is_unit(&CALENDAR_UNITS) {
            return Err(refuse(
                "has months or years, which vary in length",
                "Use days, or a cron expression such as \"0 0 1 * *\".",
            ));
        }
        let (millis, _) = UNITS.iter().find(|(_, names)| is_unit(names)).ok_or_else(malformed)?;
        micros += thousandths(amount).ok_or_else(malformed)? * millis;
        rest = after;
        if rest.is_empty() {
            break;
        }
    }
    match i64::try_from(micros).map(TimeDelta::microseconds) {
        Ok(period) if period <= LONGEST => check(period),
        _ => Err(refuse("is too long", "The longest interval is 36500 days.")),
    }
}

/// Refuses a period that is too short.
pub(super) fn check(period: TimeDelta) -> Result<TimeDelta, ScheduleError> {
    if period < SHORTEST {
        let problem = format!("an interval of {} ms is too short", period.num_milliseconds());
        return Err(ScheduleError::new(problem, "The shortest interval is 100 ms."));
    }
    Ok(period)
}

/// The leading characters that are `wanted`, and what follows them after any spaces.
fn take(text: &str, wanted: impl Fn(char) -> bool) -> (&str, &str) {
    let (taken, rest) = text.split_at(text.find(|c| !wanted(c)).unwrap_or(text.len()));
    (taken, rest.trim_ascii_start())
}

/// Three decimal places at most keep every interval a whole number of microseconds.
fn thousandths(amount: &str) -> Option<i128> {
    let (whole, fraction) = amount.split_once('.').unwrap_or((amount, "0"));
    if whole.len() > 15 || fraction.len() > 3 {
        return None;
    }
    let scale = 10_i128.pow(3 - fraction.len() as u32);
    Some(whole.parse::<i128>().ok()? * 1000 + fraction.parse::<i128>().ok()? * scale)
}
