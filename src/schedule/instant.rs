//! Times as people and programs write them.

use chrono::{DateTime, NaiveDate, NaiveTime, TimeDelta, Utc};

use super::error::{Quoted, ScheduleError};
use super::zone::Zone;

/// Reads a time, to the microsecond: RFC 3339, PostgreSQL's output, with a space for `T`, without
/// seconds, or a date alone (its first instant).
///
/// The text may end in an offset, `Z`, `UTC` or a name such as `Europe/Berlin`. Otherwise it is a
/// local time in `zone`, and is refused when there is no zone or the zone's clocks skip or repeat it.
pub fn parse_instant(text: &str, zone: Option<&Zone>) -> Result<DateTime<Utc>, ScheduleError> {
    let text = text.trim();
    let malformed = || {
        ScheduleError::new(
            format!("{} is not a valid time", Quoted(text)),
            "Write the year, month and day, the time and an offset, as in 2027-01-31 09:00+01:00 or 2027-01-31T08:00:00Z.",
        )
    };
    let (date, time, suffix) = split_local(text).ok_or_else(malformed)?;
    let in_zone = |zone: &Zone| match time {
        Some(time) => zone.to_instant(date.and_time(time)),
        None => zone.start_of(date).ok_or_else(malformed),
    };
    let instant = if suffix.is_empty() {
        in_zone(zone.ok_or_else(|| {
            ScheduleError::new(
                format!("{} does not say which time zone it is in", Quoted(text)),
                "Add an offset such as +01:00, or Z for UTC, or give a time zone.",
            )
        })?)?
    } else if suffix.contains('/') {
        in_zone(&Zone::parse(suffix)?)?
    } else if time.is_none() && suffix.starts_with('-') && !suffix.contains(':') {
        // The end of 2027-01-31-09 is likelier an hour than an offset.
        return Err(malformed());
    } else {
        date.and_time(time.unwrap_or_default()).and_utc() - parse_offset(suffix).ok_or_else(malformed)?
    };
    DateTime::from_timestamp_micros(instant.timestamp_micros()).ok_or_else(malformed)
}

/// The date and time at the start of `text`, and what follows them.
fn split_local(text: &str) -> Option<(NaiveDate, Option<NaiveTime>, &str)> {
    // With a shorter year, 01-02-03 would be a guess at the order.
    if text.bytes().take_while(u8::is_ascii_digit).count() != 4 {
        return None;
    }
    let (date, rest) = ["%Y-%m-%d", "%Y/%m/%d"]
        .iter()
        .find_map(|format| NaiveDate::parse_and_remainder(text, format).ok())?;
    let clock = rest.strip_prefix(['T', 't', ' ']).and_then(|clock| {
        ["%H:%M:%S%.f", "%H:%M"].iter().find_map(|format| NaiveTime::parse_and_remainder(clock, format).ok())
    });
    let (time, rest) = clock.map_or((None, rest), |(time, rest)| (Some(time), rest));
    Some((date, time, rest.trim_start()))
}

/// `Z`, `UTC`, `+02`, `+0530`, `+05:30`, or `+00:53:28` as PostgreSQL prints local mean time.
fn parse_offset(text: &str) -> Option<TimeDelta> {
    if ["Z", "UTC", "GMT"].iter().any(|name| name.eq_ignore_ascii_case(text)) {
        return Some(TimeDelta::zero());
    }
    let (sign, clock) =
        text.strip_prefix('+').map(|clock| (1, clock)).or(text.strip_prefix('-').map(|clock| (-1, clock)))?;
    let time = match clock.len() {
        1 | 2 => NaiveTime::from_hms_opt(clock.parse().ok()?, 0, 0)?,
        4 if !clock.contains(':') => NaiveTime::parse_from_str(clock, "%H%M").ok()?,
        _ => clock.parse().ok()?,
    };
    Some((time - NaiveTime::MIN) * sign)
}
