//! Bursts: many jobs that are due at the same instant.

mod ours;
mod rounds;
mod theirs;
mod witness;

use std::rc::Rc;

use anyhow::{Context, Result};

use self::ours::{Jobs, Work};
pub(super) use self::rounds::{BurstTable, Rounds, Volley, collect_hits};
use self::witness::Witness;
use super::lateness;
use crate::contender::{Contender, System};
use crate::lab::{Bare, DelayProxy, Lab};
use crate::report::Limit::{AtLeast, Unset};
use crate::report::{count, number};

const SIZE: i64 = 10_000;

fn few_rounds(lab: &Lab) -> u16 {
    lab.options.rounds.min(3)
}

pub(super) async fn cron_jobs(lab: &mut Lab, size: i64) -> Result<Rounds> {
    ours::measure(lab, Work::Cron, size, few_rounds(lab)).await
}

async fn cron_jobs_on(lab: &Lab, node: &mut Contender) -> Result<Rounds> {
    let nodes = std::slice::from_mut(&mut node.process);
    Rounds::measure(
        lab,
        &mut Jobs::new(&node.db, nodes, Work::Cron, lab.options.scaled(SIZE)),
        few_rounds(lab),
    )
    .await
}

/// Prints the usual burst, on a node that has been through something else.
pub(super) async fn on(lab: &mut Lab, node: &mut Contender, title: &str) -> Result<()> {
    let mut bursts = BurstTable::new(title, lab.bare().await?);
    bursts.add("cron SQL", &cron_jobs_on(lab, node).await?);
    bursts.table.print();
    Ok(())
}

pub(super) async fn headline(lab: &mut Lab) -> Result<()> {
    let size = lab.options.scaled(SIZE);
    let mut bursts = BurstTable::new("A burst of SQL jobs", lab.bare().await?);
    let ours = ours::measure(lab, Work::Cron, size, lab.options.rounds).await?;
    bursts.add("pgchime, cron", &ours);
    let figure = format!("Burst of {} cron SQL jobs, % of the bare rate", count(size));
    lab.targets.judge(&figure, 100.0 * ours.rate() / bursts.bare.rate, AtLeast(40.0), AtLeast(90.0));

    let mut ratios = Vec::new();
    for peer in System::peers(lab, &mut bursts.table) {
        // One burst takes APScheduler as long as all the others' together.
        let (form, rounds) =
            if peer == System::Apscheduler { ("cron", 1) } else { ("queue", few_rounds(lab)) };
        let outcome = theirs::measure(lab, peer, size, rounds).await;
        let Some(theirs) = peer.excuse(outcome, &mut bursts.table)? else { continue };
        bursts.add(format!("{peer}, {form}"), &theirs);
        ratios.push(format!("{} ({peer})", number(ours.rate() / theirs.rate())));
    }
    if !ratios.is_empty() {
        bursts.table.note(format!("pgchime's rate over each peer's: {}.", ratios.join("; ")));
    }
    bursts.table.print();
    Ok(())
}

pub(super) async fn handler(lab: &mut Lab) -> Result<()> {
    let size = lab.options.scaled(SIZE);
    let mut bursts = BurstTable::new("A burst of handler jobs", lab.bare().await?);
    let rounds = ours::measure(lab, Work::Outside(Witness::Handler), size, lab.options.rounds).await?;
    bursts.add("no-op handler", &rounds);
    bursts.table.print();
    let figure = format!("Burst of {} no-op handler jobs, % of the bare rate", count(size));
    lab.targets.judge(&figure, 100.0 * rounds.rate() / bursts.bare.rate, AtLeast(100.0), AtLeast(200.0));
    Ok(())
}

pub(super) async fn sizes(lab: &mut Lab) -> Result<()> {
    let mut bursts = BurstTable::new("Bursts by size", lab.bare().await?);
    for size in [1, 100, lab.options.scaled(SIZE)] {
        bursts.add("cron SQL", &cron_jobs(lab, size).await?);
    }
    bursts.add("cron SQL", &ours::measure(lab, Work::Cron, lab.options.scaled(10 * SIZE), 1).await?);
    bursts.table.print();
    Ok(())
}

pub(super) async fn variety(lab: &mut Lab) -> Result<()> {
    let mut bursts = BurstTable::new("Bursts of other SQL jobs", lab.bare().await?);
    for (label, work) in [
        ("one-shots", Work::OneShot),
        ("5 forms of text, 11 zones", Work::Varied),
        ("0.1% slow, 1% failing", Work::Mixed),
    ] {
        bursts.add(label, &ours::measure(lab, work, lab.options.scaled(SIZE), few_rounds(lab)).await?);
    }
    bursts.table.note("The slow jobs sleep for a second. The lateness in that row is that of the fast ones.");
    bursts.table.print();
    Ok(())
}

pub(super) async fn kinds(lab: &mut Lab) -> Result<()> {
    let mut bursts = BurstTable::new("Bursts of HTTP and shell jobs", lab.bare().await?);
    for (label, witness, size) in
        [("HTTP", Witness::http().await?, SIZE), ("shell", Witness::shell()?, SIZE / 10)]
    {
        let rounds = ours::measure(lab, Work::Outside(witness), lab.options.scaled(size), few_rounds(lab));
        bursts.add(label, &rounds.await.context(label)?);
    }
    bursts.table.print();
    Ok(())
}

pub(super) async fn nodes(lab: &mut Lab) -> Result<()> {
    let mut bursts = BurstTable::new("One node and three", lab.bare().await?);
    let size = lab.options.scaled(SIZE);
    let (single, shared) = (lab.database().await?, lab.database().await?);
    let mut nodes = Vec::new();
    for db in [&single, &shared, &shared, &shared] {
        nodes.push(lab.node(&db.url, &[]).await?);
    }
    let (first, others) = nodes.split_at_mut(1);
    let jobs = [Jobs::new(&single, first, Work::Cron, size), Jobs::new(&shared, others, Work::Cron, size)];
    let [one, three] = Rounds::in_turn(lab, jobs, lab.options.rounds).await?;
    drop(nodes);
    lab.discard(&single).await?;
    lab.discard(&shared).await?;
    bursts.add("one node", &one);
    bursts.add("three nodes", &three);
    bursts.table.print();
    let share = 100.0 * three.rate() / one.rate();
    lab.targets.judge("Three nodes, % of one node's burst rate", share, AtLeast(80.0), Unset);
    Ok(())
}

pub(super) async fn delay(lab: &mut Lab) -> Result<()> {
    let db = Rc::new(lab.database().await?);
    let proxy = DelayProxy::start(lab.server.port(), &db, 1.0).await?;
    let title = format!("With {} ms added to each round trip", number(proxy.added_millis));
    let mut bursts = BurstTable::new(title, Bare::measure(lab, proxy.port).await?);

    let process = lab.node(&proxy.url(&db), &[]).await?;
    let mut node = Contender { system: System::Pgchime, db, process };
    let lateness = lateness::probe(&mut node).await?;
    bursts.add("cron SQL", &cron_jobs_on(lab, &mut node).await?);
    node.stop(lab).await?;

    let (median, p99) = (number(lateness.median()), number(lateness.p99()));
    bursts.table.note(format!("Lateness of a lone job: median {median} ms, p99 {p99} ms."));
    bursts.table.print();
    Ok(())
}
