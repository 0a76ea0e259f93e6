//! The SQL checks of zones and expressions, held in agreement with the library.

mod through_binary;

use pgchime::connect::{PrivateServer, Target};
use pgchime::schedule::{Recurrence, Zone, warning};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;

const CHECKS: &str = include_str!("../../sql/0001_schedule_checks.sql");

async fn fresh_server() -> (PrivateServer, Client) {
    let server = PrivateServer::builder().setting("fsync", "off").start().await.unwrap();
    let client = Target::parse(&server.url("postgres")).unwrap().connect().await.unwrap();
    (server, client)
}

async fn server_with_checks() -> (PrivateServer, Client) {
    let (server, client) = fresh_server().await;
    client.batch_execute(&format!("CREATE SCHEMA chime; {CHECKS}")).await.unwrap();
    (server, client)
}

/// The message and hint with which a statement refuses its job, which is named `j`.
async fn refusal(client: &Client, statement: &str, expr: &str, zone: Option<&str>) -> Option<String> {
    let error = client.execute(statement, &[&expr, &zone]).await.err()?;
    let error = error.as_db_error().unwrap();
    assert_eq!(error.code(), &SqlState::INVALID_PARAMETER_VALUE, "{expr:?}: {error}");
    assert!(error.message().starts_with("job \"j\": "), "{error}");
    Some(format!("{}. {}", error.message(), error.hint().unwrap()))
}

async fn check(client: &Client, expr: &str, zone: Option<&str>) -> Option<String> {
    refusal(client, "SELECT chime.check_cron_expr('j', $1, $2)", expr, zone).await
}

/// Valid expressions and near misses: one odd field, or one edit of a character.
fn expressions() -> impl Strategy<Value = String> {
    let odd_field = prop_oneof![
        "(\\*|\\?|[0-9]{1,2}|[0-3]?[0-9]-[0-3]?[0-9])(/[0-9]{1,2})?(,[0-9])?",
        "(0|7|8|12|13|23|24|31|32|59|60|007|2027|99999999999)(W|L|#[0-6]|/(7|8|12|13|24|25|31|32|60|61))?",
        "(?i-u)(l|lw|\\$|jul|march|sept|thu|friday|sun)(l|w|#2|-sat|-dec|-5|/2)?",
    ];
    let fields = (
        prop::collection::vec(select(&["*", "?", "1", "*", "2-5", "*", "1,3"]), 5..=6),
        odd_field,
        0..7_usize,
    )
        .prop_map(|(usual, odd, place)| {
            let day = usual.len() - 3;
            let usual = usual.iter().enumerate().map(|(i, f)| if *f == "?" && i != day { "*" } else { f });
            let mut fields: Vec<&str> = usual.collect();
            fields.splice(place.min(fields.len())..(place + 1).min(fields.len()), [odd.as_str()]);
            fields.join(" ")
        });
    let body = prop_oneof![
        6 => fields,
        1 => "@(every|EVERY) ?((0|1|99|100|36500|36501|[0-9]{1,17})(\\.[0-9]{0,4})? ?(ms|s|M|hours|d|w|mo|y|) ?){1,2}",
        1 => "[0-9]{0,7} ?(seconds|Second|minutes)|@(hourly|Daily|midnight|weekly|monthly|yearly|annually|reboot)",
    ];
    let prefix =
        prop_oneof![6 => Just(String::new()), 1 => " ?(CRON_TZ|tz)=(UTC|asia/tokyo|UTC\\+8|PST|)[ \t]"];
    let edit = prop::option::weighted(
        0.25,
        (any::<prop::sample::Index>(), "[ \t\r\n\x0b\x0c,/*#=+é-]?", 0..2_usize),
    );
    (prefix, body, edit).prop_map(|(prefix, body, edit)| {
        let mut text = prefix + &body;
        if let Some((index, inserted, removed)) = edit {
            let at = index.index(text.len());
            text.replace_range(at..at + removed, &inserted);
        }
        text
    })
}

#[tokio::test]
async fn sql_and_rust_accept_refuse_and_warn_alike() {
    let (server, client) = server_with_checks().await;
    let (strategy, mut runner) = (expressions(), TestRunner::deterministic());
    let (mut accepted, mut warnings) = (0, 0);
    for _ in 0..3000 {
        let expr = strategy.new_tree(&mut runner).unwrap().current();
        let in_rust = Recurrence::parse(&expr, None).err().map(|error| error.to_string());
        // SQL lets these through: one is NULL to the table, and the other needs the calendar.
        if expr.trim_ascii().is_empty() || in_rust.as_ref().is_some_and(|error| error.contains("never fires"))
        {
            continue;
        }
        let in_sql = check(&client, &expr, None).await;
        assert_eq!(in_sql.is_some(), in_rust.is_some(), "{expr:?}: SQL says {in_sql:?}, Rust {in_rust:?}");
        accepted += usize::from(in_rust.is_none());
        warnings += usize::from(warning(&expr).is_some());
    }
    assert!((600..2400).contains(&accepted) && warnings > 5, "{accepted} accepted, {warnings} warnings");
    let log = std::fs::read_to_string(server.log_file()).unwrap();
    assert_eq!(log.matches("looks like Quartz").count(), warnings);
}

#[tokio::test]
async fn sql_refusals_give_the_value_and_the_fix() {
    let (_server, client) = server_with_checks().await;
    for (expr, zone, expected) in [
        ("0 25 * * *", None, "hour 25 in cron_expr \"0 25 * * *\" is out of range. Hours run from 0 to 23."),
        ("0 0 12 * * ? 2027", None, "Leave the year out"),
        ("@every 1 month", None, "vary in length"),
        ("TZ=UTC+8 @daily", None, "backwards"),
        ("TZ=Europe/Berln @daily", None, "Did you mean Europe/Berlin?"),
        ("CRON_TZ=Asia/Tokyo 0 9 * * *", Some("UTC"), "conflicts with timezone \"UTC\""),
        (&format!("{}1 * * * *", "1,".repeat(500)), None, "The limit is 1000 bytes"),
    ] {
        let message = check(&client, expr, zone).await.unwrap();
        assert!(message.contains(expected), "{message}");
    }
    assert_eq!(check(&client, "CRON_TZ=asia/tokyo 0 9 * * *", Some("Asia/Tokyo")).await, None);
}

#[tokio::test]
async fn sql_and_rust_know_the_same_zones_and_the_session_keeps_its_own() {
    let (_server, client) = server_with_checks().await;
    client.batch_execute("SET timezone = 'Asia/Tokyo'").await.unwrap();
    let listed = "SELECT upper(name) FROM pg_timezone_names WHERE name !~ '^posix/' OR name = 'posix/UTC'";
    let mut names: Vec<String> =
        client.query(listed, &[]).await.unwrap().iter().map(|row| row.get(0)).collect();
    assert!(names.len() > 400);
    names.extend(
        ["UTC+8", "+08:00", "8", "PST", "Etc/GMT+13", "Foo/Bar8", "Europe", " utc\n"].map(String::from),
    );
    let statement = "SELECT chime.canonical_zone('j', $1), current_setting('TimeZone')";
    for name in names {
        let row = client.query_one(statement, &[&name]).await.ok();
        let in_rust = Zone::parse(&name).ok().map(|zone| (zone.name(), "Asia/Tokyo"));
        assert_eq!(row.as_ref().map(|row| (row.get(0), row.get(1))), in_rust, "{name}");
    }
}
