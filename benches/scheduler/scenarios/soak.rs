//! One-second jobs for minutes on end: lateness, memory and the tables must stay flat.

use std::time::Duration;

use anyhow::Result;

use super::burst;
use super::ticks::Ticks;
use crate::contender::{Contender, System};
use crate::lab::clock::{Time, sleep_until};
use crate::lab::{Cpu, Db, Lab};
use crate::report::Limit::{AtMost, Unset};
use crate::report::{Sample, Table, count, number, percent};

const JOBS: i64 = 1000;
const ROWS: u32 = 10;

const TABLE_MEGABYTES: &str = "SELECT sum(pg_total_relation_size(oid))::float8 / 1048576 FROM pg_class
                               WHERE relnamespace = 'chime'::regnamespace AND relkind = 'r'";

/// One row of the table: a tenth of the whole.
struct Stretch {
    p99: f64,
    memory: f64,
    tables: f64,
}

struct Reading {
    end: Time,
    cpu: Cpu,
    memory: f64,
    tables: f64,
}

/// Prints the table, and returns its rows and the number of missed slots.
async fn watch(
    lab: &Lab,
    node: &mut Contender,
    title: &str,
    jobs: i64,
    usual: Duration,
) -> Result<(Vec<Stretch>, i64)> {
    let seconds = (lab.options.duration.unwrap_or(usual) / ROWS).as_secs().max(1);
    let (db, step) = (&*node.db, Duration::from_secs(seconds));
    // History is then full after the first row, and must not grow from there.
    db.run(&format!("UPDATE chime.retention SET keep_runs = {seconds}")).await?;
    let ticks = Ticks::each_second(db, jobs).await?;
    sleep_until(ticks.first).await;

    let mut readings = Vec::new();
    for row in 1..=ROWS {
        let (end, meter) = (ticks.first + step * row, lab.meter(db)?.with_nodes([node.process.pid]).start()?);
        // Just before the next slot, when the node has least to do.
        sleep_until(end - Duration::from_millis(100)).await;
        node.process.check_alive()?;
        let (cpu, memory) = (meter.read()?, node.process.resident_megabytes()?);
        readings.push(Reading { end, cpu, memory, tables: db.get(TABLE_MEGABYTES).await? });
        eprintln!("{title}: {row} of {ROWS}");
    }
    let missed = ticks.finish(ticks.first + step * ROWS).await?;

    let header =
        ["Up to", "Median late, ms", "p99", "Worst", "Memory, MB", "Tables, MB", "Node CPU", "Server CPU"];
    let mut table = Table::new(format!("{title}: {} one-second jobs", count(jobs)), &header);
    let mut stretches = Vec::new();
    for Reading { end, cpu, memory, tables } in readings {
        let late = ticks.lateness(end - step, end).await?;
        let figures = [late.median(), late.p99(), late.max(), memory, tables].map(number);
        let shares = [cpu.node, cpu.server].map(|time| percent(time.div_duration_f64(step)));
        table.row(
            humantime::format_duration((end - ticks.first).to_std()?),
            figures.into_iter().chain(shares),
        );
        stretches.push(Stretch { p99: late.p99(), memory, tables });
    }
    table.note(format!("Slots recorded as missed: {}. Each job keeps {seconds} runs.", count(missed)));
    table.print();
    Ok((stretches, missed))
}

/// The median of the last three rows over that of three earlier ones, from row `earlier`.
fn growth(stretches: &[Stretch], earlier: usize, figure: fn(&Stretch) -> f64) -> f64 {
    let three_from = |row: usize| Sample::from_iter(stretches[row..row + 3].iter().map(figure)).median();
    three_from(stretches.len() - 3) / three_from(earlier)
}

/// `heavy` has ten times the jobs, for which the same limits are aims.
pub(super) async fn soak(lab: &mut Lab, heavy: bool) -> Result<()> {
    let jobs = lab.options.scaled(if heavy { 10 * JOBS } else { JOBS });
    let mut node = Contender::alone(lab, System::Pgchime).await?;
    let (stretches, missed) = watch(lab, &mut node, "Soak", jobs, Duration::from_secs(600)).await?;
    node.stop(lab).await?;
    for (figure, measured, bound) in [
        ("missed slots", missed as f64, 0.0),
        ("p99 at the end over the start", growth(&stretches, 1, |it| it.p99), 1.5),
        ("memory at the end over the start", growth(&stretches, 1, |it| it.memory), 1.1),
        // Tables level off only once autovacuum has been round a few times.
        ("tables at the end over the middle", growth(&stretches, 4, |it| it.tables), 1.2),
    ] {
        let (must, aim) = if heavy { (Unset, AtMost(bound)) } else { (AtMost(bound), Unset) };
        lab.targets.judge(&format!("Soak of {} jobs: {figure}", count(jobs)), measured, must, aim);
    }
    Ok(())
}

/// No dead row can be removed while the snapshot is held, as during a long report or a dump.
pub(super) async fn old_snapshot(lab: &mut Lab) -> Result<()> {
    let mut node = Contender::alone(lab, System::Pgchime).await?;
    let holder = Db::connect(&node.db.name, node.db.url.clone()).await?;
    holder.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await?;
    watch(lab, &mut node, "Under an old snapshot", lab.options.scaled(JOBS), Duration::from_secs(180))
        .await?;
    burst::on(lab, &mut node, "A burst after that, with the snapshot still held").await?;
    node.stop(lab).await
}
