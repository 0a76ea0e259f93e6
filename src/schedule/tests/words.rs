use super::{at, schedule};
use crate::schedule::{Columns, Schedule};

#[test]
fn cron_reads_as_english() {
    for (expr, expected) in [
        ("* * * * * *", "every second"),
        ("*/10 * * * * *", "every 10 seconds"),
        ("10 * * * * *", "at second 10 of every minute"),
        ("30 */2 * * * *", "at second 30 of every 2nd minute"),
        ("* 5 10 * * *", "every second during minute 5 from 10:05:00 to 10:05:59"),
        ("* * * * *", "every minute"),
        ("*/45 * * * *", "at minutes 0 and 45 of every hour"),
        ("*/15 9-17 * * 1-5", "every 15 minutes from 09:00 to 17:45 on Monday to Friday"),
        ("*/5 1,5-7 * * *", "every 5 minutes during hours 1 and 5 to 7"),
        ("@hourly", "every hour"),
        ("0 */2 * * *", "every 2 hours"),
        ("0 22-5 * * *", "every hour from 22:00 to 05:00"),
        ("23 */2 * * *", "at minute 23 of every 2nd hour"),
        ("0 */5 * * *", "at 00:00, 05:00, 10:00, 15:00 and 20:00 every day"),
        ("0 1-23/2 * * *", "every 2 hours from 01:00 to 23:00"),
        ("5-55/10 * * * *", "at minutes 5, 15, 25, 35, 45 and 55 of every hour"),
        ("15 30 2 * * *", "at 02:30:15 every day"),
        ("0 6,18 * * 6,0", "at 06:00 and 18:00 on Saturday and Sunday"),
        ("0 0 * 6-8 *", "at 00:00 every day in June to August"),
        ("@yearly", "at 00:00 on the 1st of January"),
        ("0 0 1,12,L * *", "at 00:00 on the 1st, 12th and the last day of every month"),
        ("0 0 15W * *", "at 00:00 on the weekday nearest the 15th of every month"),
        ("0 0 * 11 THU#4", "at 00:00 on the fourth Thursday of November"),
        ("0 0 13 * 5", "at 00:00 on the 13th of every month, and also on Friday"),
        ("0 0 1-7 * */7", "at 00:00 on the 1st to 7th of every month, if that is Sunday"),
        ("0 0 1-31 * 1", "at 00:00 every day"),
    ] {
        assert_eq!(schedule(expr, "europe/berlin").words(), format!("{expected} (Europe/Berlin)"));
    }
}

#[test]
fn other_schedules_read_as_english() {
    for (expr, expected) in [
        ("", "on demand"),
        ("90 seconds", "every 90 seconds"),
        ("@every 60m", "every hour"),
        ("@every 1h30m", "every 90 minutes"),
        ("@every 1500ms", "every 1.5 seconds"),
        ("@every 250ms", "every 250 milliseconds"),
    ] {
        assert_eq!(schedule(expr, "Europe/Berlin").words(), expected);
    }
    let instant = Some(at("2027-01-02T09:00:00Z"));
    let once = Columns { run_at: instant, ..Columns::default() };
    for (columns, expected) in [
        (once, "once at 2027-01-02 09:00:00 UTC"),
        (Columns { timezone: Some("Asia/Tokyo"), ..once }, "once at 2027-01-02 18:00:00 JST (Asia/Tokyo)"),
        (
            Columns { cron_expr: Some("@hourly"), ends_at: instant, ..Columns::default() },
            "every hour (UTC), until 2027-01-02 09:00:00 UTC",
        ),
    ] {
        assert_eq!(Schedule::new(columns).unwrap().words(), expected);
    }
}
