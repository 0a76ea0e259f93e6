//! The parts that do no I/O: parsing an expression, finding the next slot, and the registry's diff.

use std::hint::black_box;

use chrono::TimeDelta;
use criterion::{BatchSize, Criterion, Throughput, criterion_group, criterion_main};
use pgchime::schedule::{self, Columns, Schedule};

use crate::job::{Definition, JobKind, Policy, Profile, Time};
use crate::registry::{Diff, Registry};

// The registry is private, so its source is compiled in here, with the job types that it holds.
#[path = "../src/job/mod.rs"]
#[allow(unused, unreachable_pub)]
mod job;
#[path = "../src/registry/mod.rs"]
#[allow(unused)]
mod registry;

const JOBS: i64 = 100_000;

const EXPRESSIONS: [(&str, &str, Option<&str>); 7] = [
    ("each second", "* * * * * *", None),
    ("nightly", "30 2 * * *", None),
    ("nightly in a zone", "30 2 * * *", Some("Europe/Berlin")),
    ("office hours", "*/15 9-17 * * MON-FRI", Some("America/New_York")),
    ("last day of the month", "0 0 L * *", None),
    ("leap day", "0 0 29 2 *", None),
    ("interval", "@every 90s", None),
];

fn now() -> Time {
    "2026-03-01T12:00:00Z".parse().expect("a valid time")
}

fn parse(expression: &str, timezone: Option<&str>) -> Schedule {
    let columns = Columns { cron_expr: Some(expression), timezone, ..Columns::default() };
    Schedule::new(columns).expect("a valid expression")
}

fn parsing(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("parse");
    for (name, expression, zone) in EXPRESSIONS {
        group.bench_function(name, |bencher| bencher.iter(|| parse(black_box(expression), black_box(zone))));
    }
}

fn next_slot(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("next");
    // A year of instants, so that clock changes are among them and no answer can be remembered.
    let instants = Vec::from_iter((0..1000).map(|step| now() + TimeDelta::seconds(step * 31_537)));
    for (name, expression, zone) in EXPRESSIONS {
        let (schedule, mut instants) = (parse(expression, zone), instants.iter().cycle());
        group.bench_function(name, |bencher| bencher.iter(|| schedule.next_after(*instants.next()?)));
    }
}

/// Daily jobs at each minute of the day.
fn profiles() -> Vec<Profile> {
    let profile = |minute| {
        Profile::of(&Definition {
            version: 1,
            enabled: true,
            schedule: Ok(parse(&format!("{} {} * * *", minute % 60, minute / 60), None)),
            ends_at: None,
            slots_since: now(),
            kind: JobKind::Sql,
            handler: None,
            run_on: None,
            transactional: Some(true),
            batchable: true,
            policy: Policy::default(),
        })
    };
    (0..1440).map(profile).collect()
}

/// One pass over the whole table, as a node makes it. Returns how many rows differed.
fn scan(registry: &mut Registry, profiles: &[Profile], fingerprint: impl Fn(i64) -> i64) -> i64 {
    let (now, mut differing) = (now(), 0);
    registry.begin_scan();
    for (id, profile) in (0..JOBS).zip(profiles.iter().cycle()) {
        let (handle, diff) = registry.put(id, fingerprint(id), profile);
        if diff != Diff::Unchanged {
            registry.arm(handle, Some(now + TimeDelta::minutes(id % 1440)));
            differing += 1;
        }
    }
    differing + registry.unscanned().len() as i64
}

fn registry_diff(criterion: &mut Criterion) {
    let profiles = profiles();
    let mut group = criterion.benchmark_group("registry of 100,000");
    group.throughput(Throughput::Elements(JOBS as u64)).sample_size(10);
    group.bench_function("load", |bencher| {
        let load = |registry: &mut Registry| assert_eq!(scan(registry, &profiles, |id| id), JOBS);
        bencher.iter_batched_ref(Registry::default, load, BatchSize::LargeInput);
    });
    for (name, changed) in [("none changed", 0), ("1% changed", JOBS / 100), ("all changed", JOBS)] {
        let (mut registry, mut edits) = (Registry::default(), 0);
        scan(&mut registry, &profiles, |id| id);
        group.bench_function(name, |bencher| {
            bencher.iter(|| {
                edits += 1;
                let fingerprint = |id| if id < changed { id + edits } else { id };
                assert_eq!(scan(&mut registry, &profiles, fingerprint), changed);
            });
        });
    }
}

/// Brief, so that plain `cargo bench` stays within minutes.
fn brief() -> Criterion {
    let second = std::time::Duration::from_secs(1);
    Criterion::default().warm_up_time(second / 5).measurement_time(second / 2)
}

criterion_group!(name = benches; config = brief(); targets = parsing, next_slot, registry_diff);
criterion_main!(benches);
