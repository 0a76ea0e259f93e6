//! Schedules in plain English. The words come from the parsed values, so they show what will happen
//! even where the expression suggests otherwise: `*/45` is minutes 0 and 45, not every 45 minutes.

use chrono::{DateTime, TimeDelta, Utc};

use super::calendar::{ALL_DAYS, ALL_MONTHS, ALL_WEEKDAYS, Calendar, LAST};
use super::cron::Cron;
use super::field::{MONTH_NAMES, WEEKDAY_NAMES};
use super::times::{Times, has, members};
use super::zone::Zone;

/// Up to this many times a day are listed one by one.
const LISTED_TIMES: u32 = 6;

pub(super) fn cron(cron: &Cron) -> String {
    let Cron { times, calendar, zone, .. } = cron;
    let days = days(calendar);
    if times.per_day() <= LISTED_TIMES {
        let clocks = list((0..times.per_day()).map(|index| clock(times, index)), "and");
        return format!("at {clocks} {} ({zone})", days.as_deref().unwrap_or("every day"));
    }
    match days {
        Some(days) => format!("{} {days} ({zone})", pattern(times)),
        None => format!("{} ({zone})", pattern(times)),
    }
}

pub(super) fn every(period: TimeDelta) -> String {
    const UNITS: [(i64, &str); 4] = [(86_400, "day"), (3600, "hour"), (60, "minute"), (1, "second")];
    let (seconds, micros) = (period.num_seconds(), period.subsec_micros());
    if seconds == 0 {
        return format!("every {} milliseconds", f64::from(micros) / 1e3);
    }
    if micros != 0 {
        return format!("every {seconds}.{} seconds", format!("{micros:06}").trim_end_matches('0'));
    }
    let (size, unit) = UNITS.into_iter().find(|(size, _)| seconds % size == 0).unwrap_or(UNITS[3]);
    every_so_many(seconds / size, unit)
}

pub(super) fn once(instant: DateTime<Utc>, zone: &Zone) -> String {
    let time = zone.format(instant);
    if *zone == Zone::utc() { format!("once at {time}") } else { format!("once at {time} ({zone})") }
}

/// Times too many to list, from the finest field to the coarsest.
fn pattern(times: &Times) -> String {
    let hours = single_run(times.hours, 24);
    if let (1, 1, None, None, Some(step)) =
        (times.seconds, times.minutes, hours, even_step(times.hours, 24), spacing(times.hours))
        && step > 1
    {
        return format!(
            "every {step} hours from {} to {}",
            clock(times, 0),
            clock(times, times.per_day() - 1)
        );
    }
    let fields = [(times.seconds, 60, "second"), (times.minutes, 60, "minute"), (times.hours, 24, "hour")];
    let mut text = String::new();
    // "At minute 5" needs "of every hour" after it, and "every 5 minutes" does not.
    let mut needs_more = false;
    for (mask, size, unit) in fields {
        let leads = text.is_empty();
        let step = even_step(mask, size);
        if leads && mask == 1 {
            continue;
        }
        if let (Some((first, last)), "hour") = (hours, unit) {
            let per_hour = times.per_day() / times.hours.count_ones();
            let start = times.count_before(i64::from(first) * 3600);
            let end = times.count_before(i64::from(last) * 3600) + per_hour - 1;
            let rate = if leads {
                "every hour"
            } else if needs_more && first != last {
                " of every hour"
            } else {
                ""
            };
            return format!("{text}{rate} from {} to {}", clock(times, start), clock(times, end));
        }
        let link = if needs_more { "of" } else { "during" };
        text += &match step {
            Some(step) if leads => every_so_many(step.into(), unit),
            Some(1) if needs_more => format!(" of every {unit}"),
            Some(1) => String::new(),
            Some(step) => format!(" {link} every {} {unit}", ordinal(step)),
            None => {
                let plural = if mask.count_ones() == 1 { "" } else { "s" };
                let values = list(runs(mask, |value| value.to_string()), "and");
                if leads {
                    format!("at {unit}{plural} {values}")
                } else {
                    format!(" {link} {unit}{plural} {values}")
                }
            }
        };
        needs_more = step.is_none();
    }
    text
}

/// `None` for every day of the year.
fn days(calendar: &Calendar) -> Option<String> {
    let any_day = calendar.days & ALL_DAYS == ALL_DAYS;
    let any_weekday = calendar.weekdays == ALL_WEEKDAYS;
    let months = (calendar.months != ALL_MONTHS).then(|| {
        list(runs(calendar.months.into(), |month| MONTH_NAMES[month as usize - 1].to_owned()), "and")
    });
    let of_months = months.as_deref().unwrap_or("every month");
    let in_months = months.as_ref().map(|months| format!(" in {months}")).unwrap_or_default();
    if if calendar.either { any_day || any_weekday } else { any_day && any_weekday } {
        return months.map(|_| format!("every day{in_months}"));
    }
    let by_day = format!("on {} of {of_months}", days_of_month(calendar));
    let by_weekday = if calendar.weekdays_by_week == [0; 6] {
        format!("on {}{in_months}", weekdays(calendar, "and"))
    } else {
        format!("on {} of {of_months}", weekdays(calendar, "and"))
    };
    Some(match (any_day, any_weekday) {
        (true, _) => by_weekday,
        (_, true) => by_day,
        _ if calendar.either => format!("{by_day}, and also {by_weekday}"),
        _ => format!("{by_day}, if that is {}", weekdays(calendar, "or")),
    })
}

fn days_of_month(calendar: &Calendar) -> String {
    let mut parts = runs((calendar.days & ALL_DAYS).into(), ordinal);
    if let Some(first) = parts.first_mut() {
        first.insert_str(0, "the ");
    }
    let nearest = members(calendar.nearest_workdays & ALL_DAYS);
    parts.extend(nearest.map(|day| format!("the weekday nearest the {}", ordinal(day))));
    parts.extend(has(calendar.nearest_workdays, LAST).then(|| "the last weekday".to_owned()));
    parts.extend(has(calendar.days, LAST).then(|| "the last day".to_owned()));
    list(parts, "and")
}

fn weekdays(calendar: &Calendar, conjunction: &str) -> String {
    const WEEKS: [(u32, &str); 6] =
        [(1, "first"), (2, "second"), (3, "third"), (4, "fourth"), (5, "fifth"), (LAST, "last")];
    let name = |weekday: u32| WEEKDAY_NAMES[weekday as usize % 7].to_owned();
    let mut mask = u64::from(calendar.weekdays);
    // Sunday goes beside Saturday, as in "Friday to Sunday".
    if has(mask, 0) && has(mask, 6) {
        mask ^= 1 | 1 << 7;
    }
    let mut parts = runs(mask, name);
    for (week, nth) in WEEKS {
        let weekdays = members(calendar.weekdays_by_week[week as usize]);
        parts.extend(weekdays.map(|weekday| format!("the {nth} {}", name(weekday))));
    }
    list(parts, conjunction)
}

/// Time number `index`, with seconds if any of the times has them.
fn clock(times: &Times, index: u32) -> String {
    let second = times.nth(index);
    let short = format!("{:02}:{:02}", second / 3600, second / 60 % 60);
    if times.seconds == 1 { short } else { format!("{short}:{:02}", second % 60) }
}

/// The distance between values that are evenly spaced.
fn spacing(mask: u64) -> Option<u32> {
    let mut gaps = members(mask).zip(members(mask).skip(1)).map(|(a, b)| b - a);
    gaps.next().filter(|step| gaps.all(|gap| gap == *step))
}

/// The step of values that start at 0 and stay evenly spaced when the field rolls over.
fn even_step(mask: u64, size: u32) -> Option<u32> {
    spacing(mask).filter(|step| has(mask, 0) && step * mask.count_ones() == size)
}

/// The ends of values that are all consecutive, perhaps across the field's rollover.
fn single_run(mask: u64, size: u32) -> Option<(u32, u32)> {
    let mut starts = members(mask).filter(|value| !has(mask, (value + size - 1) % size));
    let first = starts.next()?;
    starts.next().is_none().then(|| (first, (first + mask.count_ones() - 1) % size))
}

/// The values by name, with three or more in a row as "first to last".
fn runs(mut mask: u64, name: impl Fn(u32) -> String) -> Vec<String> {
    let mut parts = Vec::new();
    while mask != 0 {
        let first = mask.trailing_zeros();
        let length = (mask >> first).trailing_ones();
        let last = if length >= 3 { first + length - 1 } else { first };
        parts.push(if last == first { name(first) } else { format!("{} to {}", name(first), name(last)) });
        mask &= u64::MAX << (last + 1);
    }
    parts
}

fn list(parts: impl IntoIterator<Item = String>, conjunction: &str) -> String {
    match parts.into_iter().collect::<Vec<_>>().split_last() {
        Some((last, [])) => last.clone(),
        Some((last, others)) => format!("{} {conjunction} {last}", others.join(", ")),
        None => String::new(),
    }
}

fn every_so_many(count: i64, unit: &str) -> String {
    if count == 1 { format!("every {unit}") } else { format!("every {count} {unit}s") }
}

fn ordinal(number: u32) -> String {
    let suffix = match (number / 10, number % 10) {
        (1, _) => "th",
        (_, 1) => "st",
        (_, 2) => "nd",
        (_, 3) => "rd",
        _ => "th",
    };
    format!("{number}{suffix}")
}
