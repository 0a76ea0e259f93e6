use serde_json::{Value, json};

use super::pg_cron::{CronJob, Destination, Settings, has_slot_near};
use super::*;
use crate::job::Time;
use crate::schedule::Zone;

fn time(text: &str) -> Time {
    text.parse().unwrap()
}

fn crontab(text: &str) -> Vec<Entry> {
    let options = crontab::Options {
        file_name: "tab".into(),
        system: None,
        zone: Zone::utc(),
        run_on: None,
        home_of: |user| (user == Some("deploy")).then(|| "/home/deploy".into()),
    };
    crontab::parse(text, &options).entries
}

fn only_job(text: &str) -> NewJob {
    let [entry] = crontab(text).try_into().unwrap();
    entry.job.unwrap()
}

#[test]
fn a_crontab_means_the_same_however_it_was_saved() {
    let clean = only_job("A=b c\n5 4 * * 1 run  'x'");
    assert_eq!(
        (clean.command.as_str(), Value::from(clean.task_data.clone())),
        ("run  'x'", json!({"env": {"A": "b c"}}))
    );
    for text in [
        "\u{feff}A=b c\r\n5 4 * * 1 run  'x'\r\n",
        "# caf\u{fffd}\r  A = \"b c\" \r\r\t5\t4  *\u{a0}* 1\t run  'x' \r",
        "'A'='b c'\n-5 4 * * 1 run  'x'\n  # 1 1 * * * old\n",
    ] {
        assert_eq!(only_job(text), clean, "{text:?}");
    }
}

#[test]
fn percent_signs_and_shells_work_as_in_cron() {
    for (text, command, stdin) in [
        (r"@daily date +\%F \\ \n", r"date +%F \\ \n", None),
        (r"@daily mail x%Hello,%%100\% done", "mail x", Some("Hello,\n\n100% done\n")),
        (r"@daily echo \\%in%", r"echo \\", Some("in\n")),
        ("SHELL=/bin/bash\n@daily echo 'a' {1,2}", r"exec /bin/bash -c 'echo '\''a'\'' {1,2}'", None),
    ] {
        let job = only_job(text);
        assert_eq!(
            (job.command.as_str(), job.task_data.get("stdin").and_then(Value::as_str)),
            (command, stdin)
        );
    }
}

#[test]
fn a_line_that_cannot_be_carried_over_is_refused_with_its_number() {
    for (line, reason) in [
        ("@reboot start", "@reboot is no time"),
        ("0 25 * * * run", "hour 25"),
        ("0 22-2 * * * run", "range 22-2 runs backwards"),
        ("0 0 * * Fri-Sun run", "range Fri-Sun runs backwards"),
        ("0 0 30 2 * run", "30 2"),
        ("0 0 * * * * run", "sixth field"),
        ("0 0 * * run", "run"),
        ("0 0 * * *", "no command"),
        ("export A=b", "neither a job nor"),
        ("  --verbose", "neither a job nor"),
        ("CRON_TZ=Asia/Tokyo 0 5 * * * run", "its job never ran"),
        ("A='b' @daily run", "its job never ran"),
        (r"@daily run \", "ends in a backslash"),
        ("@daily -n run", "-n is an option"),
        ("@daily caf\u{fffd}", "not UTF-8"),
    ] {
        let entries = crontab(&format!("# comment\n\n{line}\n@daily fine"));
        assert_eq!((entries[0].source, entries.len(), entries[1].job.is_ok()), (Source::Line(3), 2, true));
        let problem = entries[0].job.as_ref().unwrap_err();
        assert!(problem.contains(reason), "{line}: {problem}");
    }
}

#[test]
fn a_value_may_look_like_a_job() {
    for line in ["A='b @daily c'", "A = 0 5 * * * run", "A=1 2 3 4 5 6"] {
        assert_eq!(only_job(&format!("{line}\n@every 5m run")).cron_expr.unwrap(), "@every 5m", "{line}");
    }
}

#[test]
fn a_command_that_may_not_be_what_it_seems_gets_a_warning() {
    for (line, warning) in [("@daily deploy /opt/a.sh", "pass --system"), ("@daily run\u{a0}it", "no-break")]
    {
        assert!(crontab(line)[0].notes.concat().contains(warning), "{line}");
    }
    assert!(crontab("@daily backup /opt/a")[0].notes.is_empty());
}

#[test]
fn a_job_is_named_after_its_program() {
    for command in ["[ -x /a ] && if [ ! -d /run/b ]; then /lib/clean; fi", "2>/dev/null clean.sh"] {
        assert_eq!(only_job(&format!("@daily {command}")).name, "clean", "{command}");
    }
}

#[test]
fn a_zone_holds_for_the_lines_below_it() {
    let entries = crontab(
        "@daily a\nCRON_TZ=asia/tokyo\n@daily b\nCRON_TZ=Mars\n@daily c\nCRON_TZ=\nTZ=Asia/Tokyo\n@daily d",
    );
    let zones: Vec<_> =
        entries.iter().map(|entry| entry.job.as_ref().ok().map(|job| job.timezone.as_deref())).collect();
    assert_eq!(zones, [Some(None), Some(Some("Asia/Tokyo")), None, Some(None)]);
}

#[test]
fn a_system_crontab_keeps_each_job_to_nodes_of_its_user() {
    let entries = crontab(
        "17 * * * * root cd / && run-parts /etc/cron.hourly\n\
         @daily deploy test -x /a/b || nice flock /tmp/x.lock /opt/Backup.sh -v\n@daily /bin/oops",
    );
    let jobs: Vec<_> = entries
        .iter()
        .flat_map(|entry| &entry.job)
        .map(|job| (job.name.as_str(), job.run_on.as_deref()))
        .collect();
    assert_eq!(jobs, [("run-parts", Some("root")), ("backup", Some("deploy"))]);
    assert!(entries[2].job.as_ref().unwrap_err().contains("--no-system"));
}

#[test]
fn a_repeated_plan_finds_its_jobs_and_numbers_new_names() {
    let now = time("2030-01-01T00:00:00Z");
    let outline = |steps: &[Step]| -> Vec<String> {
        steps.iter().map(|step| format!("{:?} {}", step.action, step.job.as_ref().unwrap().name)).collect()
    };
    let first = plan(crontab("@daily a 1\n@daily a 1\n@daily a 2\n@daily a-2"), Vec::new(), now);
    assert_eq!(outline(&first), ["Create a", "Create a-3", "Create a-4", "Create a-2"]);
    assert_eq!(first[0].next_run_at, Some(time("2030-01-02T00:00:00Z")));

    let existing = first.into_iter().flat_map(|step| step.job).collect();
    let second = plan(crontab("@daily a 0\n@daily a 1\n@daily a 1\n@hourly a 2\n@daily a-2"), existing, now);
    assert_eq!(outline(&second), ["Create a-5", "Exists a", "Exists a-3", "Refused a-4", "Exists a-2"]);
    assert!(second[3].problem.as_ref().unwrap().contains("another file name"));
}

fn from_pg_cron(schedule: &str, command: &str) -> Entry {
    let job = CronJob { schedule: schedule.into(), command: command.into(), ..CronJob::default() };
    let destination = Destination { databases: vec![String::new()], ..Destination::default() };
    pg_cron::translate(&job, &Settings { zone: Zone::utc(), both_days_must_match: true }, &destination)
}

#[test]
fn a_pg_cron_schedule_becomes_what_really_ran() {
    for (schedule, expected, warns) in [
        (" 0  3 * * * ", Some("0 3 * * *"), false),
        ("0 12 $ * *", Some("0 12 $ * *"), false),
        ("30 Seconds", Some("30 seconds"), false),
        ("*/10 * * * * *", Some("*/10 * * * *"), true),
        ("0 9 * * 5#2", Some("0 9 * * 5"), true),
        ("*/90 * * * *", Some("*/60 * * * *"), true),
        ("@daily at noon", Some("@daily"), true),
        ("0 9 1-7 * 1", None, false),
        ("@restart", None, false),
        ("", None, false),
    ] {
        let entry = from_pg_cron(schedule, "SELECT");
        let expr = entry.job.ok().and_then(|job| job.cron_expr);
        assert_eq!((expr.as_deref(), !entry.notes.is_empty()), (expected, warns), "{schedule}");
    }
}

#[test]
fn a_pg_cron_command_keeps_its_transaction() {
    for (command, forced, warns) in [
        ("VACUUM a;", false, false),
        ("CALL p()", false, false),
        ("DELETE FROM a; DELETE FROM b", false, false),
        ("BEGIN; DELETE FROM a; COMMIT", false, false),
        ("DELETE FROM a; VACUUM a", true, true),
        ("SET work_mem = '1GB'; CALL p()", true, true),
        ("DELETE FROM a; COMMIT; DELETE FROM b", false, true),
    ] {
        let entry = from_pg_cron("@daily", command);
        let found = (entry.job.unwrap().task_data.contains_key("transaction"), !entry.notes.is_empty());
        assert_eq!(found, (forced, warns), "{command}");
    }
}

#[test]
fn no_job_is_switched_over_around_one_of_its_slots() {
    let near = |schedule, now: &str| {
        let now = time(&format!("2030-01-01T{now}Z"));
        has_slot_near(&from_pg_cron(schedule, "SELECT").job.unwrap(), now, now + pg_cron::SWITCH_TIME)
    };
    let moments = ["02:59:53", "02:59:55", "03:00:00", "03:00:03", "03:00:05"];
    assert_eq!(moments.map(|now| near("0 3 * * *", now)), [false, true, true, true, false]);
    assert!(!near("1 second", "03:00:00"));
}
