//! The cost of having many jobs: idle, at a restart, and when one statement edits them all.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use chrono::Utc;

use super::ticks::Ticks;
use crate::contender::{CROWD, Contender, HIT, System, idle_plan};
use crate::lab::clock::{Time, millis_between, second_after};
use crate::lab::{Db, Lab};
use crate::report::Limit::{AtMost, Unset};
use crate::report::{Table, count, number};

/// Takes in one of the node's rarest chores, the comparison of content at every twelfth reconciliation.
const IDLE: Duration = Duration::from_secs(60);

pub(super) async fn idle(lab: &mut Lab) -> Result<()> {
    let node = Contender::in_crowd(lab, System::Pgchime).await?;
    tokio::time::sleep(Duration::from_secs(2)).await;
    let duration = lab.options.duration.unwrap_or(IDLE);
    let meter = lab.meter(&node.db)?.with_nodes([node.process.pid]).start()?;
    tokio::time::sleep(duration).await;
    let (cpu, memory) = (meter.read()?, node.process.resident_megabytes()?);
    node.stop(lab).await?;

    let [in_node, in_server] = [cpu.node, cpu.server].map(|time| 100.0 * time.div_duration_f64(duration));
    let jobs = count(lab.options.scaled(CROWD));
    let header = ["Jobs", "Memory, MB", "Node, % of a core", "Server, % of a core"];
    let mut table = Table::new(format!("Idle for {duration:?}"), &header);
    table.row(&jobs, [memory, in_node, in_server].map(number));
    table.print();
    lab.targets.judge(&format!("{jobs} idle jobs: memory, MB"), memory, AtMost(40.0), AtMost(23.0));
    lab.targets.judge(&format!("{jobs} idle jobs: node, % of a core"), in_node, AtMost(0.5), Unset);
    lab.targets.judge(&format!("{jobs} idle jobs: server, % of a core"), in_server, AtMost(0.5), Unset);
    Ok(())
}

struct Start {
    firing_seconds: f64,
    ready_seconds: f64,
    memory: f64,
    peak_memory: f64,
}

/// Starts a node, times it until the table's newest job fires, and stops it.
async fn start(lab: &Lab, db: &Db) -> Result<Start> {
    db.run("TRUNCATE hits").await?;
    let spawned = Utc::now();
    let node = lab.node(&db.url, &[]).await?;
    let ready_seconds = millis_between(spawned, Utc::now()) / 1e3;
    db.until("SELECT EXISTS (SELECT FROM hits WHERE n = 0)").await?;
    let fired: Time = db.get("SELECT min(at) FROM hits WHERE n = 0").await?;
    let (memory, peak_memory) = (node.resident_megabytes()?, node.peak_megabytes()?);
    node.stop().await?;
    Ok(Start { firing_seconds: millis_between(spawned, fired) / 1e3, ready_seconds, memory, peak_memory })
}

pub(super) async fn million(lab: &mut Lab) -> Result<()> {
    let header = ["Node", "Jobs", "Firing after, s", "All read after, s", "Memory, MB", "Peak, MB"];
    let mut table = Table::new("Starting with many jobs", &header);
    let most = lab.options.scaled(10 * CROWD);
    for jobs in [lab.options.scaled(CROWD), most] {
        let db = lab.migrated_database().await?;
        let began = Instant::now();
        db.run(&System::Pgchime.insertion(&idle_plan(jobs))).await?;
        table.note(format!(
            "Inserting {} jobs took {} s.",
            count(jobs),
            number(began.elapsed().as_secs_f64())
        ));
        db.run(&format!(
            "INSERT INTO chime.cron_jobs (command, every) SELECT {HIT}, '100 ms' FROM (VALUES (0)) job (n)"
        ))
        .await?;
        db.settle().await?;
        let first = start(lab, &db).await?;
        db.settle().await?;
        let again = start(lab, &db).await?;
        lab.discard(&db).await?;

        for (label, it) in [("first start", &first), ("restart", &again)] {
            let figures = [it.firing_seconds, it.ready_seconds, it.memory, it.peak_memory].map(number);
            table.row(label, [count(jobs)].into_iter().chain(figures));
        }
        if jobs == most {
            let (jobs, peak) = (count(jobs), first.peak_memory.max(again.peak_memory));
            lab.targets.judge(&format!("{jobs} jobs: peak memory, MB"), peak, AtMost(250.0), AtMost(128.0));
            let figure = format!("{jobs} jobs: firing after a restart, s");
            lab.targets.judge(&figure, again.firing_seconds, AtMost(5.0), AtMost(2.0));
        }
    }
    table.print();
    Ok(())
}

pub(super) async fn bulk_edit(lab: &mut Lab) -> Result<()> {
    let jobs = count(lab.options.scaled(CROWD));
    let header = ["Edit", "Commit, s", "Then applied in, s", "Other jobs: median late, ms", "Worst"];
    let mut table = Table::new(format!("One statement that edits {jobs} jobs"), &header);
    let mut worst = [0.0_f64; 3];
    for (label, assignment) in
        [("command", "command = command || ' -- edited'"), ("schedule", "cron_expr = '3' || cron_expr")]
    {
        let node = Contender::in_crowd(lab, System::Pgchime).await?;
        let ticks = Ticks::canaries(&node.db).await?;
        let began = Utc::now();
        node.db.run(&format!("UPDATE chime.cron_jobs SET {assignment} WHERE name LIKE 'idle-%'")).await?;
        let committed = Utc::now();
        node.db.applied().await?;
        let applied = Utc::now();
        let missed = ticks.finish(second_after(Duration::ZERO)).await?;
        ensure!(missed == 0, "{missed} slots were missed");
        let late = ticks.lateness(began, applied).await?;
        node.db.settle().await?;
        node.stop(lab).await?;

        let [commit, apply] =
            [(began, committed), (committed, applied)].map(|(from, to)| millis_between(from, to) / 1e3);
        table.row(label, [commit, apply, late.median(), late.max()].map(number));
        worst = [worst[0].max(commit), worst[1].max(apply), worst[2].max(late.max())];
    }
    table.print();
    let limits =
        [("commit, s", 3.0), ("then applied in, s", 1.0), ("worst lateness of other jobs, ms", 50.0)];
    for ((figure, bound), measured) in limits.into_iter().zip(worst) {
        lab.targets.judge(&format!("Editing {jobs} jobs: {figure}"), measured, AtMost(bound), Unset);
    }
    Ok(())
}
