use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::job::{Definition, JobKind};
use crate::schedule::Columns;

fn at(seconds: i64) -> Time {
    Time::from_timestamp(seconds, 0).unwrap()
}

fn profile(expr: &str) -> Profile {
    Profile::of(&Definition::sample(Columns { cron_expr: Some(expr), ..Columns::default() }, JobKind::Sql))
}

fn put_armed(registry: &mut Registry, id: i64, fingerprint: i64, slot: i64) {
    let (handle, _) = registry.put(id, fingerprint, &profile("@daily"));
    registry.arm(handle, Some(at(slot)));
}

fn pop_ids(registry: &mut Registry, now: i64) -> Vec<i64> {
    std::iter::from_fn(|| registry.pop_due(at(now)).and_then(|(handle, _)| Some(registry.get(handle)?.id)))
        .collect()
}

#[test]
fn an_unchanged_row_keeps_its_handle_and_its_timer() {
    let mut registry = Registry::default();
    put_armed(&mut registry, 1, 11, 50);
    put_armed(&mut registry, 2, 22, 60);
    let (first, second) = (registry.handle(1).unwrap(), registry.handle(2).unwrap());

    assert_eq!(registry.put(1, 11, &profile("@daily")), (first, Diff::Unchanged));
    assert_eq!(registry.put(2, 23, &profile("@daily")).1, Diff::Changed);
    assert!(registry.get(first).is_some() && registry.get(second).is_none());
    assert_eq!(pop_ids(&mut registry, 49), [] as [i64; 0]);
    assert_eq!(pop_ids(&mut registry, 100), [1]);
}

#[test]
fn a_scan_names_the_entries_that_it_did_not_meet() {
    let mut registry = Registry::default();
    (1..=3).for_each(|id| put_armed(&mut registry, id, id, 5));
    registry.begin_scan();
    registry.put(1, 1, &profile("@daily"));
    registry.remove(3);
    assert_eq!(registry.unscanned(), [2]);
}

#[test]
fn endless_edits_leave_no_timers_or_profiles_behind() {
    let mut registry = Registry::default();
    for edit in 0..10_000 {
        let (handle, _) = registry.put(1, edit, &profile(&format!("@every {}s", edit + 1)));
        registry.arm(handle, Some(at(1_000_000 - edit)));
    }
    assert!(registry.timers.len() < 1100);
    assert_eq!((registry.entries.len(), registry.profiles.len()), (1, 1));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn agrees_with_a_plain_map(edits in prop::collection::vec((0..20_i64, prop::option::of(any::<i64>()), 0..100_i64), 0..80)) {
        let (mut registry, mut model) = (Registry::default(), BTreeMap::new());
        for (id, fingerprint, slot) in edits {
            match fingerprint {
                Some(fingerprint) => {
                    put_armed(&mut registry, id, fingerprint, slot * 20 + id);
                    model.insert(id, (fingerprint, slot * 20 + id));
                }
                None => prop_assert_eq!(registry.remove(id), model.remove(&id).is_some()),
            }
        }
        prop_assert_eq!(registry.len(), model.len());
        prop_assert_eq!(registry.checksum(), model.values().fold(0, |sum, (fingerprint, _)| sum ^ fingerprint));
        let mut due: Vec<i64> = model.keys().copied().filter(|id| model[id].1 <= 1000).collect();
        due.sort_by_key(|id| model[id].1);
        prop_assert_eq!(registry.due_soon(at(1000), 100).len(), due.len());
        prop_assert_eq!(pop_ids(&mut registry, 1000), due);
    }
}
