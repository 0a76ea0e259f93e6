//! Searches that try every minute or every day, written from the rules in docs/schedules.md. They share
//! only the zone's offsets with the code under test.

use chrono::{DateTime, Datelike, NaiveDate, NaiveTime, TimeDelta, Timelike, Utc};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;

use super::{schedule, slots_after};
use crate::schedule::{Recurrence, Span, Zone};

pub(super) fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// A field as typed, and the values that it means.
fn field(min: u32, max: u32) -> impl Strategy<Value = (String, Vec<u32>)> {
    let all: Vec<u32> = (min..=max).collect();
    let most = all.len();
    prop_oneof![
        (1..=7_usize).prop_map(move |step| (format!("*/{step}"), (min..=max).step_by(step).collect())),
        prop_oneof![subsequence(all.clone(), 1..3), subsequence(all, 1..=most)]
            .prop_map(|values| { (values.iter().map(u32::to_string).collect::<Vec<_>>().join(","), values) }),
    ]
}

/// A day or weekday field, with the values of a plain one.
fn day_field(min: u32, max: u32, special: &'static str) -> impl Strategy<Value = (String, Vec<u32>)> {
    prop_oneof![field(min, max), special.prop_map(|text| (text, Vec::new()))]
}

fn weekday_of(date: NaiveDate) -> u32 {
    date.weekday().num_days_from_sunday()
}

fn month_of(date: NaiveDate) -> impl Iterator<Item = NaiveDate> {
    date.with_day(1).unwrap().iter_days().take_while(move |other| other.month() == date.month())
}

fn day_matches((text, values): &(String, Vec<u32>), date: NaiveDate) -> bool {
    let workdays = month_of(date).filter(|other| (1..=5).contains(&weekday_of(*other)));
    match text.strip_suffix('W') {
        Some("L") => workdays.last() == Some(date),
        Some(target) => {
            let target = date.with_day(target.parse().unwrap());
            target.and_then(|target| workdays.min_by_key(|other| (*other - target).abs())) == Some(date)
        }
        None if text == "L" => month_of(date).last() == Some(date),
        None => values.contains(&date.day()),
    }
}

fn weekday_matches((text, values): &(String, Vec<u32>), date: NaiveDate) -> bool {
    let Some((weekday, week)) = text.split_once(['#', 'L']) else {
        return values.contains(&weekday_of(date));
    };
    let weekday = weekday.parse::<u32>().unwrap() % 7;
    let mut same = month_of(date).filter(|other| weekday_of(*other) == weekday);
    Some(date) == if week.is_empty() { same.last() } else { same.nth(week.parse::<usize>().unwrap() - 1) }
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn slots_around_a_clock_change_match_a_search_of_every_minute(
        zone in select(Zone::all()),
        // From 1980, by when all offsets were whole minutes, to 2060.
        near in 315_532_800_i64..2_840_140_800,
        (minute, minutes) in field(0, 59),
        (hour, hours) in field(0, 23),
        (weekday, weekdays) in prop_oneof![Just(("*".to_owned(), (0..7).collect())), field(0, 6)],
        probes in prop::collection::vec((0..2880_i64, 1260..1620_i64), 10),
    ) {
        let change = Some(zone.stretch_at(near).end).filter(|end| *end != i64::MAX).unwrap_or(near);
        let start = DateTime::from_timestamp(change / 60 * 60, 0).unwrap() - TimeDelta::days(1);
        let minute_at = |index: i64| start + TimeDelta::minutes(index);
        let fixed_time = !minute.starts_with('*') && !hour.starts_with('*');
        let matches = |local: chrono::NaiveDateTime| {
            minutes.contains(&local.minute())
                && hours.contains(&local.hour())
                && weekdays.contains(&weekday_of(local.date()))
        };
        let mut latest_shown = zone.to_local(minute_at(-1));
        let mut expected: Vec<DateTime<Utc>> = Vec::new();
        for instant in (0..2880).map(minute_at) {
            let local = zone.to_local(instant);
            let mut newly_passed = false;
            while latest_shown < local {
                latest_shown += TimeDelta::minutes(1);
                newly_passed |= matches(latest_shown);
            }
            if if fixed_time { newly_passed } else { matches(local) } {
                expected.push(instant);
            }
        }

        let schedule = schedule(&format!("{minute} {hour} * * {weekday}"), zone.name());
        let found = slots_after(&schedule, minute_at(-1)).take_while(|slot| *slot < minute_at(2880));
        prop_assert_eq!(&found.collect::<Vec<_>>(), &expected);
        for (anywhere, near_change) in probes {
            let (from, through) = (minute_at(anywhere.min(near_change)), minute_at(anywhere.max(near_change)));
            let within: Vec<_> = expected.iter().filter(|slot| (from..=through).contains(*slot)).collect();
            let span = within.first().zip(within.last());
            let span = span.map(|(first, last)| Span { first: **first, last: **last, count: within.len() as u64 });
            prop_assert_eq!(schedule.span(from, through), span);
        }
    }

    #[test]
    fn days_match_a_search_of_every_day(
        year in prop_oneof![1960..2110, -4000..9990],
        zone in select(Zone::all()),
        day in day_field(1, 31, "L|LW|([1-3]|15|2[89]|3[01])W"),
        (month, months) in field(1, 12),
        weekday in day_field(0, 6, "[0-7](L|#[1-5])"),
    ) {
        let start = NaiveDate::from_yo_opt(year, 40).unwrap();
        let both = day.0.starts_with('*') || weekday.0.starts_with('*');
        let expected: Vec<_> = start.iter_days().take(800).filter(|date| {
            months.contains(&date.month()) && {
                let (by_day, by_weekday) = (day_matches(&day, *date), weekday_matches(&weekday, *date));
                if both { by_day && by_weekday } else { by_day || by_weekday }
            }
        }).collect();

        let expr = format!("30 2 {} {month} {}", day.0, weekday.0);
        if Recurrence::parse(&expr, None).is_err() {
            prop_assert_eq!(expected, []);
            return Ok(());
        }
        let from = start.and_time(NaiveTime::MIN).and_utc();
        let through = from + TimeDelta::days(800);
        let in_utc = schedule(&expr, "UTC");
        let found = slots_after(&in_utc, from).take_while(|slot| *slot <= through);
        prop_assert_eq!(found.map(|slot| slot.date_naive()).collect::<Vec<_>>(), expected);

        // Counting agrees with stepping over months and several clock changes.
        let in_zone = schedule(&expr, zone.name());
        let before = from - TimeDelta::seconds(1);
        let stepped: Vec<_> = slots_after(&in_zone, before).take_while(|slot| *slot <= through).collect();
        let span = stepped.first().zip(stepped.last());
        let span = span.map(|(first, last)| Span { first: *first, last: *last, count: stepped.len() as u64 });
        prop_assert_eq!(in_zone.span(from, through), span);
    }
}
