//! Nodes under load, random faults and edits, and a checker for the guarantees. See docs/guarantees.md.
//!
//! `PGCHIME_FAULT_SEED` and `PGCHIME_FAULT_COUNT` choose the run, and `PGCHIME_TEST_BINARY` the binary.

mod checker;
mod cluster;
mod compose;
mod editor;
mod history;
#[allow(dead_code, unused_imports, reason = "shared with the main suite")]
#[path = "../suite/support/mod.rs"]
mod support;
mod workload;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rand::prelude::*;

use checker::Rule;
use cluster::{Cluster, Fault};
use editor::Editor;

/// From one fault to the next. Most faults last longer, so they overlap.
const PACE: Duration = Duration::from_millis(280);

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| {
        value.trim().parse().unwrap_or_else(|_| panic!("{name} is {value:?}, which is no whole number"))
    })
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_guarantees_hold_under_random_faults() {
    let (seed, count) = (setting("PGCHIME_FAULT_SEED", 1), setting("PGCHIME_FAULT_COUNT", 50) as u32);
    println!("PGCHIME_FAULT_SEED={seed} PGCHIME_FAULT_COUNT={count}");
    let mut rng = StdRng::seed_from_u64(seed);
    let mut cluster = Cluster::start().await;
    let mut editor = Editor::start(cluster.url(), rng.random()).await;

    let began = Instant::now();
    let mut tally = BTreeMap::<_, u32>::new();
    for (number, fault) in (1..=count).zip(Fault::sequence(rng)) {
        cluster.tend_until((began + PACE * number).max(Instant::now() + PACE / 3)).await;
        *tally.entry(fault.name()).or_default() += 1;
        cluster.inflict(fault).await;
        editor.edit().await;
    }
    cluster.recover().await;

    println!("{count} faults in {:.0?}: {tally:?}", began.elapsed());
    println!("statements that a fault hit: {:?}", cluster.statements_hit());
    checker::judge(&mut editor).await.assert_clean();
    cluster.assert_no_node_failed();
}

/// A node dies with a COMMIT on its way, which arrives after the slot has run again elsewhere.
async fn broken_rules_after_a_late_commit(sabotage: &str) -> Vec<Rule> {
    let mut cluster = Cluster::start().await;
    let sql = support::Sql::connect(cluster.url()).await;
    // Ending the dead node's backend is the first defence, and would keep the COMMIT from the fence.
    sql.exec("CREATE OR REPLACE FUNCTION chime.end_backend(pid integer) RETURNS void LANGUAGE sql AS ''")
        .await;
    sql.exec(sabotage).await;
    let mut editor = Editor::start(cluster.url(), 0).await;
    cluster.deliver_a_commit_late(&sql).await;
    let mut rules: Vec<_> =
        checker::judge(&mut editor).await.violations.iter().map(|found| found.rule).collect();
    rules.dedup();
    rules
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_checker_reports_a_removed_fence() {
    let no_fence = "
        CREATE OR REPLACE FUNCTION chime.commit_run(run_id bigint, run_token bigint, run_output text) RETURNS boolean
        LANGUAGE sql AS $$
            UPDATE chime.active_runs SET status = 'succeeded', finished_at = clock_timestamp(), output = run_output
            WHERE id = run_id AND token = run_token AND status = 'running';
            SELECT true $$";
    assert_eq!(broken_rules_after_a_late_commit("").await, []);
    assert_eq!(broken_rules_after_a_late_commit(no_fence).await, [Rule::EffectOnce]);
}
