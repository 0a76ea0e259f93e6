use chrono::TimeDelta;
use proptest::prelude::*;

use super::at;
use super::brute_force::seeded;
use crate::schedule::{Recurrence, ScheduleError, Zone, parse_instant, warning};

fn parse(expr: &str) -> Result<Recurrence, ScheduleError> {
    Recurrence::parse(expr, None)
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, ScheduleError>, expected: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(expected), "{expected:?} is not in {message:?}");
}

#[test]
fn every_invalid_vector_is_refused() {
    let rows: Vec<_> = include_str!("../../../tests/data/invalid.tsv").lines().skip(1).collect();
    assert_eq!(rows.len(), 58);
    for row in rows {
        assert!(parse(row.split_once('\t').unwrap().0).is_err(), "{row}");
    }
}

#[test]
fn spelling_does_not_change_the_meaning() {
    for (typed, clean) in [
        (" 0\t9  * * mon-FRIDAY\r\n", "0 9 * * 1-5"),
        ("0 0 lw january ?", "0 0 0 LW 1 *"),
        ("@DAILY ", "0 0 * * *"),
        ("tz=utc\t@weekly", "0 0 * * 7"),
        ("*/60 * * * *", "@hourly"),
        ("@Every 1 hour 30 Minutes", "@every 1.5h"),
        ("CRON_TZ=Asia/Tokyo 90 Seconds", "@every 1m30s"),
    ] {
        assert_eq!(parse(typed).unwrap(), parse(clean).unwrap(), "{typed:?}");
    }
    assert_eq!(
        parse("@every 1w1d1h1m1s1.5ms"),
        Ok(Recurrence::Every(TimeDelta::microseconds(694_861_001_500)))
    );
}

#[test]
fn refusals_give_the_value_and_the_fix() {
    for (expr, expected) in [
        ("0 25 * * *", "hour 25 in \"0 25 * * *\" is out of range. Hours run from 0 to 23."),
        ("*/90 * * * *", "@every 90m"),
        ("0 0 12 * * ? 2027", "Leave the year out"),
        ("0 0 12 * * ? *", "Leave the year out"),
        ("0 12 * * ? *", "Leave the year out"),
        ("0 0 30W 2 *", "never fires"),
        ("0 0 */20 2 1#2", "never fires"),
        ("@every 99ms", "The shortest interval is 100 ms"),
        ("@every 1 month", "vary in length"),
        ("@every 999999999999999w", "too long"),
        ("5 minutes", "@every 5m"),
        (&"1,".repeat(501), "The limit is 1000 bytes"),
    ] {
        assert_refused(parse(expr), expected);
    }
}

#[test]
fn only_quartz_style_with_a_numeric_weekday_warns() {
    for expr in ["0 0 9 ? * 1", "TZ=UTC 0 15 10 ? * 6L", "0 0 9 ? * MON-5"] {
        assert!(warning(expr).is_some_and(|text| text.contains("Quartz")), "{expr}");
    }
    for expr in ["0 9 ? * 1", "0 0 9 * * 1", "0 0 9 ? * FRI#2", "0 0 9 1 * ?", "0 0 9 ? * 8"] {
        assert_eq!(warning(expr), None, "{expr}");
    }
}

#[test]
fn zones_are_iana_names_in_any_case() {
    for zone in Zone::all() {
        assert_eq!(Zone::parse(&format!(" {} ", zone.name().to_uppercase())), Ok(zone));
        assert!(zone.offset_at(0).abs() < 86_400);
    }
    assert_eq!(Zone::parse("utc"), Ok(Zone::utc()));
    for (name, expected) in [
        ("UTC+8", "backwards"),
        ("PST", "Name a place"),
        ("Etc/Unknown", "Name a place"),
        ("Europe/Berln", "Did you mean Europe/Berlin?"),
        ("new york", "Did you mean America/New_York?"),
    ] {
        assert_refused(Zone::parse(name), expected);
    }
}

#[test]
fn usual_spellings_of_a_time_agree() {
    let berlin = Zone::parse("Europe/Berlin").unwrap();
    for text in [
        "2026-07-01T22:00:00Z",
        " 2026-07-01t22:00:00.000000999z\n",
        "2026-07-02 00:00:00+02",
        "2026-07-02 03:30+0530",
        "2026-07-01 18:30:00 -03:30",
        "2026-07-01 22:53:28+00:53:28",
        "2026-07-01 22:00 UTC",
        "2026-07-02 07:00 asia/tokyo",
        "2026-07-02T00:00",
        "2026/7/2 0:00",
        "2026-07-02",
    ] {
        assert_eq!(parse_instant(text, Some(&berlin)), Ok(at("2026-07-01T22:00:00Z")), "{text:?}");
    }
}

#[test]
fn date_alone_is_its_first_instant_when_midnight_is_skipped_or_repeated() {
    let havana = Zone::parse("America/Havana").unwrap();
    assert_eq!(parse_instant("2024-03-10", Some(&havana)), Ok(at("2024-03-10T05:00:00Z")));
    assert_eq!(parse_instant("2024-11-03", Some(&havana)), Ok(at("2024-11-03T04:00:00Z")));
}

#[test]
fn ambiguous_times_are_refused() {
    assert_refused(parse_instant("2026-07-01 09:00", None), "which time zone");
    let berlin = Zone::parse("Europe/Berlin").unwrap();
    for (text, expected) in [
        ("2026-03-29 02:30", "clocks skip it"),
        ("2026-10-25 02:30", "+02:00 for the first or +01:00 for the second"),
        ("01/02/2026", "not a valid time"),
        ("26-01-02", "not a valid time"),
        ("2026-02-30", "not a valid time"),
        ("2026-01-02-03", "not a valid time"),
        ("2026-01-02 25:00", "not a valid time"),
        ("2026-01-02 09:00 PM", "not a valid time"),
        ("2026-01-02 09:00 CST", "not a valid time"),
    ] {
        assert_refused(parse_instant(text, Some(&berlin)), expected);
    }
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn any_text_is_read_or_refused_on_one_line(
        text in "(TZ=|@every|2026-01-02)?([0-9*?$#/,.:+LWTsé\u{130}\n -]{0,4} ?){0,7}"
    ) {
        let errors = [parse(&text).err(), parse_instant(&text, None).err(), Zone::parse(&text).err()];
        for error in errors.into_iter().flatten() {
            prop_assert_eq!(error.to_string().lines().count(), 1);
        }
    }
}
