//! Bursts: many jobs that are due at the same instant.

mod ours;
mod rounds;
mod theirs;

use std::rc::Rc;

use anyhow::{Context, Result};

use self::ours::{Jobs, Work};
use self::rounds::{BurstTable, Rounds};
use super::lateness;
use crate::contender::{Contender, System};
use crate::lab::{Bare, DelayProxy, Lab};
use crate::report::Limit::{AtLeast, Unset};
use crate::report::{count, number};

const SIZE: i64 = 10_000;

fn few_rounds(lab: &Lab) -> u16 {
    lab.options.rounds.min(3)
}

pub(super) async fn headline(lab: &mut Lab) -> Result<()> {
    let size = lab.options.scaled(SIZE);
    let mut bursts = BurstTable::new("A burst of SQL jobs", lab.bare().await?);
    let ours = ours::measure(lab, Work::Cron, size, 1, lab.options.rounds).await?;
    bursts.add("pgchime, cron", &ours);
    let share = 100.0 * ours.rate() / bursts.bare.rate;
    let figure = format!("Burst of {} cron SQL jobs, % of the bare rate", count(size));
    lab.targets.judge(&figure, share, AtLeast(40.0), AtLeast(90.0));

    let mut ratios = Vec::new();
    for peer in System::peers(lab, &mut bursts.table) {
        // One burst takes APScheduler as long as all the others' together.
        let (form, rounds) =
            if peer == System::Apscheduler { ("cron", 1) } else { ("queue", few_rounds(lab)) };
        let theirs = theirs::measure(lab, peer, size, rounds).await.context(peer)?;
        bursts.add(format!("{peer}, {form}"), &theirs);
        ratios.push(format!("{} ({peer})", number(ours.rate() / theirs.rate())));
    }
    if !ratios.is_empty() {
        bursts.table.note(format!("pgchime's rate over each peer's: {}.", ratios.join("; ")));
    }
    bursts.table.print();
    Ok(())
}

pub(super) async fn sizes(lab: &mut Lab) -> Result<()> {
    let mut bursts = BurstTable::new("Bursts by size", lab.bare().await?);
    let few = few_rounds(lab);
    for (size, rounds) in
        [(1, few), (100, few), (lab.options.scaled(SIZE), few), (lab.options.scaled(10 * SIZE), 1)]
    {
        bursts.add("cron SQL", &ours::measure(lab, Work::Cron, size, 1, rounds).await?);
    }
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
        bursts.add(label, &ours::measure(lab, work, lab.options.scaled(SIZE), 1, few_rounds(lab)).await?);
    }
    bursts
        .table
        .note("The slow jobs sleep for a second. The figures of that row are for the fast jobs among them.");
    bursts.table.print();
    Ok(())
}

pub(super) async fn nodes(lab: &mut Lab) -> Result<()> {
    let mut bursts = BurstTable::new("One node and three", lab.bare().await?);
    let (size, rounds) = (lab.options.scaled(SIZE), few_rounds(lab));
    let one = ours::measure(lab, Work::Cron, size, 1, rounds).await?;
    let three = ours::measure(lab, Work::Cron, size, 3, rounds).await?;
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
    let mut node = Contender { system: System::Pgchime, db: Rc::clone(&db), process };
    let lateness = lateness::probe(&mut node).await?;
    let mut jobs =
        Jobs::new(&db, std::slice::from_mut(&mut node.process), Work::Cron, lab.options.scaled(SIZE));
    bursts.add("cron SQL", &Rounds::measure(lab, &mut jobs, few_rounds(lab)).await?);
    node.stop(lab).await?;

    let (median, p99) = (number(lateness.median()), number(lateness.p99()));
    bursts.table.note(format!("Lateness of a lone job: median {median} ms, p99 {p99} ms."));
    bursts.table.print();
    Ok(())
}
