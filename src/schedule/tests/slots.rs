use chrono::{DateTime, TimeDelta, Utc};

use super::{at, schedule, slots_after};
use crate::schedule::{Columns, Cron, Recurrence, Schedule, Span, Zone};

/// Rows of expression, zone, starting instant and the slots that follow, separated by commas.
fn assert_slots<'a>(rows: impl IntoIterator<Item = [&'a str; 4]>) {
    for [expr, zone, after, expected] in rows {
        let expected: Vec<_> = expected.split(',').map(at).collect();
        let schedule = schedule(expr, zone);
        let found: Vec<_> = slots_after(&schedule, at(after)).take(expected.len()).collect();
        assert_eq!(found, expected, "{expr} in {zone} after {after}");
        let (first, last) = (expected[0], expected[expected.len() - 1]);
        let span = Span { first, last, count: expected.len() as u64 };
        assert_eq!(schedule.span(first, last), Some(span), "{expr} in {zone} after {after}");
        assert_eq!(Recurrence::parse(expr, Some(zone)).unwrap().after_slot(first), expected.get(1).copied());
    }
}

#[test]
fn every_vector_gives_its_slots() {
    let rows = include_str!("../../../tests/data/next_times.tsv").lines().skip(1);
    let rows: Vec<[&str; 4]> =
        rows.map(|row| row.split('\t').take(4).collect::<Vec<_>>().try_into().unwrap()).collect();
    assert_eq!(rows.len(), 711);
    assert_slots(rows);
}

#[test]
fn rare_days_are_found_in_any_century() {
    assert_slots([
        ["0 0 29 2 *", "UTC", "2095-01-01T00:00:00Z", "2096-02-29T00:00:00Z,2104-02-29T00:00:00Z"],
        ["0 0 29 2 */7", "UTC", "2061-01-01T00:00:00Z", "2088-02-29T00:00:00Z,2128-02-29T00:00:00Z"],
        ["0 0 * 2 0#5", "UTC", "2061-01-01T00:00:00Z", "2088-02-29T00:00:00Z,2128-02-29T00:00:00Z"],
        ["0 0 L 2 *", "UTC", "1899-06-01T00:00:00Z", "1900-02-28T00:00:00Z,1901-02-28T00:00:00Z"],
        ["@yearly", "UTC", "-4000-06-01T00:00:00Z", "-3999-01-01T00:00:00Z,-3998-01-01T00:00:00Z"],
        ["0 12 1 7 *", "Europe/Berlin", "9998-01-01T00:00:00Z", "9998-07-01T10:00:00Z,9999-07-01T10:00:00Z"],
    ]);
}

#[test]
fn nearest_workday_stays_in_its_month_and_needs_its_day() {
    assert_slots([
        // 31 May 2026 is a Sunday, and June has no 31st.
        ["0 0 31W * *", "UTC", "2026-05-01T00:00:00Z", "2026-05-29T00:00:00Z,2026-07-31T00:00:00Z"],
        // 1 August 2026 is a Saturday.
        ["0 0 1W * *", "UTC", "2026-07-02T00:00:00Z", "2026-08-03T00:00:00Z,2026-09-01T00:00:00Z"],
    ]);
}

#[test]
fn steps_carry_across_a_wrapped_range() {
    assert_slots([
        ["0 21-3/4 * * *", "UTC", "2026-01-01T12:00:00Z", "2026-01-01T21:00:00Z,2026-01-02T01:00:00Z"],
        ["0 0 * * FRI-TUE/3", "UTC", "2026-01-01T00:00:00Z", "2026-01-02T00:00:00Z,2026-01-05T00:00:00Z"],
    ]);
}

#[test]
fn skipped_times_of_a_fixed_job_make_one_slot() {
    assert_slots([
        [
            "15,45 30 2 * * *",
            "Europe/Berlin",
            "2026-03-29T00:00:00Z",
            "2026-03-29T01:00:00Z,2026-03-30T00:30:15Z",
        ],
        ["0 2,3 * * *", "Europe/Berlin", "2026-03-29T00:00:00Z", "2026-03-29T01:00:00Z,2026-03-30T00:00:00Z"],
        // Samoa had no 30 December 2011.
        ["0 9 * * *", "Pacific/Apia", "2011-12-29T20:00:00Z", "2011-12-30T10:00:00Z,2011-12-30T19:00:00Z"],
    ]);
}

#[test]
fn job_whose_times_are_always_skipped_has_no_slot() {
    let always_skipped = schedule("* 2 * 3 0L", "Europe/Berlin");
    assert_eq!(always_skipped.next_after(at("2026-01-01T00:00:00Z")), None);
}

#[test]
fn a_year_of_seconds_is_counted_exactly() {
    let (first, last) = (at("2026-01-01T00:00:00Z"), at("2026-12-31T23:59:59Z"));
    let year = 365 * 86_400;
    for (expr, count) in [("* * * * * *", year), ("@every 1s", year), ("* 0-59 0-23 * * *", year - 3600)] {
        assert_eq!(
            schedule(expr, "Europe/Berlin").span(first, last),
            Some(Span { first, last, count }),
            "{expr}"
        );
    }
}

#[test]
fn fractions_of_a_second_fall_on_the_right_side_of_a_slot() {
    let minutely = schedule("* * * * *", "UTC");
    for slot in [at("2026-01-01T00:01:00Z"), at("1960-01-01T00:01:00Z")] {
        let tiny = TimeDelta::nanoseconds(1);
        assert_eq!(minutely.next_after(slot - tiny), Some(slot));
        assert_eq!(minutely.span(slot, slot), Some(Span { first: slot, last: slot, count: 1 }));
        assert_eq!(minutely.span(slot + tiny, slot + TimeDelta::minutes(1) - tiny), None);
        assert_eq!(minutely.span(slot, slot - TimeDelta::days(1)), None);
    }
}

#[test]
fn fixed_rate_counts_from_its_start_or_from_when_it_was_set() {
    let (set_at, period) = (at("2026-01-01T00:00:00.123456Z"), TimeDelta::seconds(90));
    let columns = Columns { every: Some(period), set_at, ..Columns::default() };
    let unbounded = Schedule::new(columns).unwrap();
    assert_eq!(unbounded.next_after(set_at), Some(set_at + period));
    assert_eq!(unbounded.next_after(set_at - period * 5 / 2), Some(set_at - period * 2));

    let start = at("2026-02-01T00:00:00Z");
    let bounded = Columns { starts_at: Some(start), ends_at: Some(start + period * 2), ..columns };
    let slots: Vec<_> = slots_after(&Schedule::new(bounded).unwrap(), set_at).collect();
    assert_eq!(slots, [start, start + period]);
}

#[test]
fn start_is_included_and_end_is_not() {
    let (start, end) = (at("2026-01-01T00:00:00Z"), at("2026-01-03T00:00:00Z"));
    let window = Columns { starts_at: Some(start), ends_at: Some(end), ..Columns::default() };
    let daily = Schedule::new(Columns { cron_expr: Some("@daily"), ..window }).unwrap();
    let span = Span { first: start, last: at("2026-01-02T00:00:00Z"), count: 2 };
    assert_eq!(daily.span(DateTime::<Utc>::MIN_UTC, DateTime::<Utc>::MAX_UTC), Some(span));

    let once = |run_at| Schedule::new(Columns { run_at: Some(run_at), ..window }).unwrap();
    assert_eq!(once(start).once(), Some(start));
    assert_eq!(once(start).span(start, end), Some(Span { first: start, last: start, count: 1 }));
    assert_eq!(once(start).next_after(start), None);
    assert_eq!(once(end).once(), None);
}

#[test]
fn job_has_at_most_one_schedule() {
    let blank = Columns { cron_expr: Some(" "), timezone: Some(""), ..Columns::default() };
    assert_eq!(Schedule::new(blank).unwrap().next_after(DateTime::UNIX_EPOCH), None);
    let every = Columns { every: Some(TimeDelta::seconds(1)), ..blank };
    assert!(Schedule::new(every).is_ok());
    let error = Schedule::new(Columns { cron_expr: Some("@daily"), ..every }).unwrap_err();
    assert!(error.to_string().contains("more than one"), "{error}");
}

#[test]
fn extreme_instants_give_later_slots_or_none() {
    let extremes = [
        DateTime::<Utc>::MIN_UTC,
        at("-4000-01-01T00:00:00Z"),
        at("9999-12-31T23:59:58Z"),
        at("+10000-01-01T00:00:00Z"),
        DateTime::<Utc>::MAX_UTC,
    ];
    let rules = [
        Columns { cron_expr: Some("* * * * * *"), ..Columns::default() },
        Columns { cron_expr: Some("0 0 29 2 *"), ..Columns::default() },
        Columns { every: Some(TimeDelta::milliseconds(100)), ..Columns::default() },
        Columns { every: Some(TimeDelta::MAX), ..Columns::default() },
    ];
    for zone in ["Pacific/Kiritimati", "America/New_York"] {
        for (instant, set_at) in extremes.into_iter().flat_map(|a| extremes.map(|b| (a, b))) {
            for rule in rules {
                let schedule = Schedule::new(Columns { timezone: Some(zone), set_at, ..rule }).unwrap();
                if let Some(next) = schedule.next_after(instant) {
                    assert!(next > instant);
                    assert_eq!(schedule.span(next, next).map(|span| span.count), Some(1));
                }
                assert!(schedule.recurrence().unwrap().after_slot(instant).is_none_or(|next| next > instant));
            }
            let zone = Zone::parse(zone).unwrap();
            let once = Columns { run_at: Some(instant), ends_at: Some(set_at), ..Columns::default() };
            assert!(
                Schedule::new(Columns { timezone: Some(zone.name()), ..once })
                    .unwrap()
                    .words()
                    .starts_with("once")
            );
            assert!(zone.to_instant(instant.naive_utc()).is_ok() || !extremes[1..4].contains(&instant));
        }
    }
}

#[test]
fn parsed_expression_is_small() {
    assert!(size_of::<Cron>() <= 64 && !std::mem::needs_drop::<Cron>());
}
