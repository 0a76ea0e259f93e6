use chrono::TimeDelta;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::job::row::Retired;
use crate::job::{JobKind, Occupancy, Policy, Progress};
use crate::schedule::Columns;

const QUEUE: Look = Look::Slots { may_start: false };
const START: Look = Look::Slots { may_start: true };

fn at(seconds: i64) -> Time {
    Time::from_timestamp(1_800_000_000 + seconds, 0).unwrap()
}

fn job(columns: Columns<'_>, now: i64, policy: Policy) -> JobRow {
    let definition = Definition {
        policy,
        slots_since: at(0),
        ..Definition::sample(Columns { set_at: at(0), ..columns }, JobKind::Sql)
    };
    JobRow { id: 7, definition: Some(definition), read_at: at(now), ..JobRow::default() }
}

/// Slots at 10, 20, 30 …
fn every_ten(now: i64, policy: Policy) -> JobRow {
    job(Columns { every: Some(TimeDelta::seconds(10)), ..Columns::default() }, now, policy)
}

fn once(slot: i64, now: i64) -> JobRow {
    job(Columns { run_at: Some(at(slot)), ..Columns::default() }, now, Policy::default())
}

fn retired(since: i64, until: i64) -> Retired {
    Retired { every: Some(10.0), set_at: at(0), since: at(since), until: at(until), ..Retired::default() }
}

/// A plan in one line, with times in seconds.
fn summary(row: &JobRow, look: Look) -> String {
    let (plan, seconds) = (plan(row, look), |time: Time| (time - at(0)).num_seconds());
    let unrun = plan.unrun.iter().map(|unrun| {
        format!("{} {}-{}x{}", unrun.status, seconds(unrun.first), seconds(unrun.last), unrun.count)
    });
    let queue = plan.queue.iter().map(|queued| format!("queue {}", seconds(queued.slot)));
    let flags = [
        (plan.supersede, "supersede"),
        (plan.replace, "replace"),
        (plan.wake == Wake::Start, "start"),
        (plan.wake == Wake::Backlog, "backlog"),
    ];
    let flags = flags.into_iter().filter(|(set, _)| *set).map(|(_, name)| name.to_owned());
    let next = plan.next_slot.map(|slot| format!("next {}", seconds(slot)));
    unrun.chain(queue).chain(flags).chain(next).collect::<Vec<_>>().join(", ")
}

#[test]
fn catch_up_and_grace() {
    let policy = |catch_up, grace: Option<i64>| Policy {
        catch_up,
        misfire_grace: grace.map(TimeDelta::seconds),
        ..Policy::default()
    };
    let cases = [
        (9, policy(CatchUp::Latest, None), "next 10"),
        (10, policy(CatchUp::Latest, None), "queue 10, next 20"),
        (45, policy(CatchUp::Latest, None), "missed 10-30x3, queue 40, next 50"),
        (35, policy(CatchUp::All, None), "queue 10, queue 20, queue 30, next 40"),
        (45, policy(CatchUp::All, Some(15)), "missed 10-20x2, queue 30, queue 40, next 50"),
        (45, policy(CatchUp::Latest, Some(5)), "missed 10-30x3, queue 40, next 50"),
        (45, policy(CatchUp::Latest, Some(4)), "missed 10-40x4, next 50"),
        (2_592_005, policy(CatchUp::Latest, None), "missed 10-2591990x259199, queue 2592000, next 2592010"),
    ];
    for (now, policy, expected) in cases {
        assert_eq!(summary(&every_ten(now, policy), QUEUE), expected, "at {now} with {policy:?}");
    }
}

#[test]
fn overlap() {
    let cases = [
        (Overlap::Queue, 1, (1, 0), "queue 10, next 20"),
        (Overlap::Queue, 1, (1, 1), "queue 10, supersede, next 20"),
        (Overlap::Skip, 1, (1, 0), "skipped 10-10x1, next 20"),
        (Overlap::Skip, 2, (1, 0), "queue 10, next 20"),
        (Overlap::Skip, 1, (0, 1), "queue 10, supersede, next 20"),
        (Overlap::Replace, 1, (1, 0), "queue 10, replace, next 20"),
        (Overlap::Replace, 2, (1, 0), "queue 10, next 20"),
        (Overlap::Replace, 1, (0, 0), "start, next 10"),
    ];
    for (overlap, max_instances, (begun, waiting), expected) in cases {
        let row = JobRow {
            occupancy: Occupancy { begun, waiting },
            ..every_ten(10, Policy { overlap, max_instances, ..Policy::default() })
        };
        assert_eq!(
            summary(&row, START),
            expected,
            "{overlap:?}, {begun} of {max_instances}, {waiting} waiting"
        );
    }
}

#[test]
fn only_a_plain_free_slot_stays_at_the_cursor() {
    assert_eq!(summary(&every_ten(35, Policy::default()), START), "missed 10-20x2, start, next 30");
    assert_eq!(
        summary(&every_ten(10, Policy { shards: 2, ..Policy::default() }), START),
        "queue 10, next 20"
    );
    assert_eq!(
        summary(&every_ten(10, Policy { in_group: true, ..Policy::default() }), START),
        "queue 10, next 20"
    );
    assert_eq!(summary(&every_ten(35, Policy::default()), Look::Definition), "next 10");
}

#[test]
fn a_long_backlog_is_queued_a_little_at_a_time() {
    let mut row = every_ten(1_000_000, Policy { catch_up: CatchUp::All, ..Policy::default() });
    row.occupancy.waiting = QUEUE_LIMIT - 2;
    assert_eq!(summary(&row, START), "queue 10, queue 20, backlog, next 30");
    row.occupancy.waiting = QUEUE_LIMIT;
    assert_eq!(summary(&row, START), "backlog, next 10");
}

#[test]
fn pause_all_and_the_breaker_skip_slots_but_a_one_shot_waits() {
    let window = |from, until: Option<i64>| Some(Window { from: at(from), until: until.map(at) });
    let paused = |pause, row| JobRow { pause, ..row };
    assert_eq!(
        summary(&paused(window(5, None), every_ten(35, Policy::default())), START),
        "skipped 10-30x3, next 40"
    );
    assert_eq!(
        summary(&paused(window(15, Some(40)), every_ten(45, Policy::default())), START),
        "missed 10-10x1, skipped 20-30x2, start, next 40"
    );
    assert_eq!(summary(&paused(window(5, None), once(10, 35)), START), "queue 10");

    let mut row = every_ten(30, Policy::default());
    row.progress.suspension = window(1, Some(25));
    assert_eq!(summary(&row, START), "skipped 10-20x2, start, next 30");
}

#[test]
fn replaced_schedules_record_what_they_owed() {
    let mut row = every_ten(100, Policy::default());
    row.definition.as_mut().unwrap().slots_since = at(95);
    row.progress.last_slot = Some(at(10));
    row.retired = vec![retired(0, 35), retired(52, 71)];
    assert_eq!(summary(&row, START), "missed 20-30x2, missed 60-70x2, start, next 100");
    row.definition = None;
    assert_eq!(summary(&row, START), "missed 20-30x2, missed 60-70x2");
}

#[test]
fn a_silent_edit_has_no_slots_from_before_it_was_seen() {
    let mut row = every_ten(45, Policy::default());
    row.progress = Progress { edited_silently: true, next_slot: Some(at(500)), ..Progress::default() };
    assert_eq!(summary(&row, START), "next 50");
}

#[test]
fn one_shots() {
    let fired =
        |slot, row| JobRow { progress: Progress { last_slot: Some(at(slot)), ..Progress::default() }, ..row };
    let after_edit = |slot, row| JobRow {
        retired: vec![Retired { every: None, run_at: Some(at(slot)), ..retired(0, 20) }],
        ..row
    };
    assert_eq!(summary(&once(-500, 1), START), "start, next -500", "a past time runs now");
    assert_eq!(summary(&fired(10, once(10, 99)), START), "");
    assert_eq!(summary(&fired(10, once(5, 99)), START), "start, next 5", "a new time arms it again");
    assert_eq!(summary(&after_edit(10, once(10, 30)), START), "start, next 10", "a pause keeps its slot");
    assert_eq!(summary(&after_edit(10, once(50, 30)), START), "missed 10-10x1, next 50");
    assert_eq!(summary(&after_edit(25, once(50, 30)), START), "next 50", "moved before it was due");
}

fn policies() -> impl Strategy<Value = Policy> {
    let modes = prop::sample::select(vec![
        (CatchUp::All, Overlap::Queue),
        (CatchUp::Latest, Overlap::Queue),
        (CatchUp::Latest, Overlap::Skip),
        (CatchUp::Latest, Overlap::Replace),
    ]);
    (modes, prop::option::of(1..40_i64), 0..25_i64, 1..3_i64, 1..60_i64).prop_map(
        |((catch_up, overlap), grace, jitter, max_instances, shards)| Policy {
            catch_up,
            overlap,
            misfire_grace: grace.map(TimeDelta::seconds),
            jitter: TimeDelta::seconds(jitter),
            max_instances,
            shards,
            ..Policy::default()
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(1000) })]

    #[test]
    fn every_due_slot_is_accounted_for_once_and_never_early(
        policy in policies(),
        looks in prop::collection::vec((0..80_i64, 0..3_i64, 0..3_i64, any::<bool>()), 1..12),
        pause in prop::option::of((0..300_i64, prop::option::of(0..100_i64))),
        suspension in prop::option::of((0..300_i64, 0..100_i64)),
    ) {
        let mut row = every_ten(0, policy);
        row.pause = pause.map(|(from, length)| Window { from: at(from), until: length.map(|length| at(from + length)) });
        row.progress.suspension = suspension.map(|(from, length)| Window { from: at(from), until: Some(at(from + length)) });
        let profile = Profile::of(row.definition.as_ref().unwrap());
        let mut accounted = Vec::new();
        for (wait, begun, waiting, may_start) in looks {
            row.read_at += TimeDelta::seconds(wait);
            row.occupancy = Occupancy { begun, waiting };
            let plan = plan(&row, Look::Slots { may_start });
            for unrun in &plan.unrun {
                prop_assert_eq!(unrun.first + TimeDelta::seconds(10 * (unrun.count as i64 - 1)), unrun.last);
                accounted.extend((0..unrun.count as i64).map(|n| unrun.first + TimeDelta::seconds(10 * n)));
            }
            for queued in &plan.queue {
                prop_assert!(queued.expires_at.is_none_or(|expiry| expiry >= row.read_at));
                accounted.push(queued.slot);
            }
            accounted.sort();
            let next = plan.next_slot.unwrap();
            let expected: Vec<Time> = (1..).map(|n| at(10 * n)).take_while(|&slot| slot < next).collect();
            prop_assert_eq!(&accounted, &expected);
            prop_assert!(accounted.iter().all(|&slot| profile.due(row.id, slot) <= row.read_at));
            prop_assert_eq!(profile.due(row.id, next) > row.read_at, plan.wake == Wake::AtSlot);
            row.progress.last_slot = plan.last_slot;
        }
    }

    #[test]
    fn jitter_stays_below_its_limit_and_the_next_slot(jitter in 1..30_i64, id in any::<i64>(), slot in 1..1000_i64) {
        let row = every_ten(0, Policy { jitter: TimeDelta::seconds(jitter), ..Policy::default() });
        let delay = Profile::of(row.definition.as_ref().unwrap()).due(id, at(slot * 10)) - at(slot * 10);
        prop_assert!(delay >= TimeDelta::zero() && delay < TimeDelta::seconds(jitter.min(10)));
    }
}
