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

/// Why text is no interval.
enum Flaw {
    Malformed,
    Calendar,
    TooLong,
}

/// Reads the interval `text` of the expression `expr`.
pub(super) fn parse(text: &str, expr: &str) -> Result<TimeDelta, ScheduleError> {
    check(sum(text).map_err(|flaw| refuse(flaw, &format!("the interval in {}", Quoted(expr)), "@every "))?)
}

/// Reads the value of an interval column: `90s`, `5 minutes`, `1h30m`, `0`, or `1 day 02:30:00` as psql prints it.
pub(crate) fn parse_interval(text: &str) -> Result<TimeDelta, ScheduleError> {
    let text = text.trim();
    let (days, clock) = text.rsplit_once(' ').unwrap_or(("", text));
    let with_units = match clock.split(':').collect::<Vec<_>>()[..] {
        [hours, minutes, seconds] => &format!("{days} {hours}h {minutes}m {seconds}s"),
        _ if text == "0" => "0s",
        _ => text,
    };
    sum(with_units).map_err(|flaw| refuse(flaw, &format!("the interval {}", Quoted(text)), ""))
}

/// The shortest text that `parse_interval` reads back, such as `1h30m`.
pub(crate) fn format_interval(interval: TimeDelta) -> String {
    let mut seconds = interval.abs().num_seconds();
    let mut text = String::from(if interval < TimeDelta::zero() { "-" } else { "" });
    for (length, unit) in [(86_400, 'd'), (3600, 'h'), (60, 'm'), (1, 's')] {
        if seconds >= length {
            text += &format!("{}{unit}", seconds / length);
            seconds %= length;
        }
    }
    match interval.abs().subsec_micros() {
        0 if text.is_empty() => "0s".into(),
        0 => text,
        micros => format!("{text}{}ms", f64::from(micros) / 1000.0),
    }
}

fn refuse(flaw: Flaw, what: &str, prefix: &str) -> ScheduleError {
    match flaw {
        Flaw::Malformed => ScheduleError::new(
            format!("{what} is not valid"),
            format!("Give each number a unit (ms, s, m, h, d or w), as in {prefix}90s or {prefix}1h30m."),
        ),
        Flaw::Calendar => ScheduleError::new(
            format!("{what} has months or years, which vary in length"),
            "Use days, or a cron expression such as \"0 0 1 * *\".",
        ),
        Flaw::TooLong => {
            ScheduleError::new(format!("{what} is too long"), "The longest interval is 36500 days.")
        }
    }
}

/// Adds up amounts with units.
fn sum(text: &str) -> Result<TimeDelta, Flaw> {
    let mut micros = 0;
    let mut rest = text.trim_ascii_start();
    loop {
        let (amount, after) = take(rest, |c| c.is_ascii_digit() || c == '.');
        let (unit, after) = take(after, |c| c.is_ascii_alphabetic());
        let is_unit = |names: &[&str]| names.iter().any(|name| name.eq_ignore_ascii_case(unit));
        if is_unit(&CALENDAR_UNITS) {
            return Err(Flaw::Calendar);
        }
        let (millis, _) = UNITS.iter().find(|(_, names)| is_unit(names)).ok_or(Flaw::Malformed)?;
        micros += thousandths(amount).ok_or(Flaw::Malformed)? * millis;
        rest = after;
        if rest.is_empty() {
            break;
        }
    }
    i64::try_from(micros).map(TimeDelta::microseconds).ok().filter(|sum| *sum <= LONGEST).ok_or(Flaw::TooLong)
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
