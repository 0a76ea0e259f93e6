//! What a `cron_expr` may hold: a zone prefix, then cron fields, a macro or an interval.
//! `chime.check_cron_expr` is the twin in SQL.

use chrono::{DateTime, TimeDelta, Utc};

use super::cron::Cron;
use super::error::{Quoted, ScheduleError};
use super::field::{FIELD_ORDER, HOUR, MINUTE, SECOND, parse_calendar};
use super::times::Times;
use super::zone::Zone;
use super::{LAST_SECOND, interval};

/// The longest expression. One that lists every value of every field takes about 550 bytes.
pub const MAX_EXPRESSION_BYTES: usize = 1000;

const MACROS: [(&str, &str); 7] = [
    ("@hourly", "0 * * * *"),
    ("@daily", "0 0 * * *"),
    ("@midnight", "0 0 * * *"),
    ("@weekly", "0 0 * * 0"),
    ("@monthly", "0 0 1 * *"),
    ("@yearly", "0 0 1 1 *"),
    ("@annually", "0 0 1 1 *"),
];

/// How a job repeats.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Recurrence {
    /// At the local times that a cron expression names.
    Cron(Cron),
    /// At a fixed rate.
    Every(TimeDelta),
}

impl Recurrence {
    /// Reads five or six cron fields, a macro such as `@daily`, `@every 1h30m` or `30 seconds`.
    ///
    /// A `CRON_TZ=` or `TZ=` prefix overrides `timezone`; with neither, the zone is UTC. An expression
    /// that names no real date is an error.
    pub fn parse(expr: &str, timezone: Option<&str>) -> Result<Self, ScheduleError> {
        Ok(parse_with_zone(expr, zone_or_utc(timezone)?)?.0)
    }

    /// The slot that follows `slot`: for cron the first instant strictly later, otherwise one period on.
    pub fn after_slot(&self, slot: DateTime<Utc>) -> Option<DateTime<Utc>> {
        match self {
            Self::Cron(cron) => DateTime::from_timestamp(cron.first_from(slot.timestamp() + 1)?, 0),
            Self::Every(period) => {
                slot.checked_add_signed(*period).filter(|next| next.timestamp() <= LAST_SECOND)
            }
        }
    }
}

/// A caution about a valid expression that may not mean what its author thinks.
///
/// Six fields with `?` look like Quartz, which counts weekdays from Sunday = 1.
pub fn warning(expr: &str) -> Option<String> {
    Recurrence::parse(expr, None).ok()?;
    let fields: Vec<&str> = split_prefix(expr).1.split_ascii_whitespace().collect();
    let [_, _, _, day, _, weekday] = fields[..] else { return None };
    let numeric = weekday.split([',', '-']).any(|value| value.starts_with(|c: char| c.is_ascii_digit()));
    (numeric && day.contains('?')).then(|| {
        format!(
            "{} looks like Quartz, where weekday 1 is Sunday; here 0 is Sunday and 1 is Monday. \
             Write weekdays by name, such as MON, to be sure.",
            Quoted(expr)
        )
    })
}

pub(super) fn zone_or_utc(timezone: Option<&str>) -> Result<Zone, ScheduleError> {
    unless_blank(timezone).map_or_else(|| Ok(Zone::utc()), Zone::parse)
}

/// Table editors write an empty string for NULL.
pub(super) fn unless_blank(text: Option<&str>) -> Option<&str> {
    text.filter(|text| !text.trim_ascii().is_empty())
}

/// Also returns the zone in force: that of the prefix, or else `zone`.
pub(super) fn parse_with_zone(expr: &str, zone: Zone) -> Result<(Recurrence, Zone), ScheduleError> {
    if expr.len() > MAX_EXPRESSION_BYTES {
        return Err(ScheduleError::new(
            format!("{} is {} bytes long", Quoted(expr), expr.len()),
            format!("The limit is {MAX_EXPRESSION_BYTES} bytes. Use ranges and steps instead of long lists."),
        ));
    }
    let (prefix, body) = split_prefix(expr);
    let zone = prefix.map_or(Ok(zone), Zone::parse)?;
    let recurrence = if let Some(text) = strip_keyword(body, "@every") {
        Recurrence::Every(interval::parse(text, expr)?)
    } else if is_in_seconds(body) {
        Recurrence::Every(interval::parse(body, expr)?)
    } else if body.starts_with('@') {
        Recurrence::Cron(parse_fields(expand_macro(body)?, zone, expr)?)
    } else {
        Recurrence::Cron(parse_fields(body, zone, expr)?)
    };
    Ok((recurrence, zone))
}

fn split_prefix(expr: &str) -> (Option<&str>, &str) {
    let expr = expr.trim_ascii();
    let Some(rest) = strip_keyword(expr, "CRON_TZ=").or_else(|| strip_keyword(expr, "TZ=")) else {
        return (None, expr);
    };
    let (zone, body) = rest.split_once(|c: char| c.is_ascii_whitespace()).unwrap_or((rest, ""));
    (Some(zone), body.trim_ascii_start())
}

fn strip_keyword<'a>(text: &'a str, keyword: &str) -> Option<&'a str> {
    let (start, rest) = text.split_at_checked(keyword.len())?;
    start.eq_ignore_ascii_case(keyword).then_some(rest)
}

/// pg_cron's form, `30 seconds`.
fn is_in_seconds(body: &str) -> bool {
    let unit = body.trim_start_matches(|c: char| c.is_ascii_digit()).trim_ascii_start();
    unit.eq_ignore_ascii_case("seconds") || unit.eq_ignore_ascii_case("second")
}

fn expand_macro(body: &str) -> Result<&'static str, ScheduleError> {
    let found = MACROS.iter().find(|(name, _)| name.eq_ignore_ascii_case(body));
    found.map(|(_, fields)| *fields).ok_or_else(|| {
        ScheduleError::new(
            format!("{} is not a known macro", Quoted(body)),
            "Use @hourly, @daily, @weekly, @monthly or @yearly alone, or an interval such as @every 90s.",
        )
    })
}

fn parse_fields(body: &str, zone: Zone, expr: &str) -> Result<Cron, ScheduleError> {
    let [second, minute, hour, day, month, weekday] = split_fields(body, expr)?;
    let times = Times {
        seconds: SECOND.parse(second, expr)?,
        minutes: MINUTE.parse(minute, expr)?,
        hours: HOUR.parse(hour, expr)?,
    };
    let calendar = parse_calendar(day, month, weekday, expr)?;
    if !calendar.ever_matches() {
        return Err(ScheduleError::new(
            format!("{} never fires: no date matches its day, month and weekday", Quoted(expr)),
            "Choose a day that those months have. L is the last day of any month.",
        ));
    }
    Ok(Cron { times, calendar, fixed_time: !minute.starts_with('*') && !hour.starts_with('*'), zone })
}

fn split_fields<'a>(body: &'a str, expr: &str) -> Result<[&'a str; 6], ScheduleError> {
    let mut fields = [""; 7];
    let mut count = 0;
    for field in body.split_ascii_whitespace() {
        if let Some(place) = fields.get_mut(count) {
            *place = field;
        }
        count += 1;
    }
    let is_year =
        |field: &str| matches!(field.as_bytes(), [b'1' | b'2', b'0'..=b'9', b'0'..=b'9', b'0'..=b'9', ..]);
    let [a, b, c, d, e, f, g] = fields;
    let has_year = match count {
        // EventBridge writes five fields and a year, which puts its `?` where we have no day field.
        6 => is_year(f) || c == "?" || e == "?",
        7 => is_year(g) || g.starts_with('*'),
        _ => false,
    };
    match count {
        _ if has_year => Err(ScheduleError::new(
            format!("{} ends in a year field, which is not supported", Quoted(expr)),
            "Leave the year out. Limit a job with starts_at and ends_at, or run it once with run_at.",
        )),
        5 => Ok(["0", a, b, c, d, e]),
        6 => Ok([a, b, c, d, e, f]),
        _ => Err(ScheduleError::new(
            format!("{} needs 5 or 6 fields but has {count}", Quoted(expr)),
            format!("{FIELD_ORDER} For a fixed rate, write an interval such as @every 5m."),
        )),
    }
}
