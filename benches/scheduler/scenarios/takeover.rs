//! One of two nodes dies, freezes or stops: how late is its work?

use std::time::Duration;

use anyhow::{Result, ensure};
use chrono::Utc;
use nix::sys::signal::Signal;

use super::ticks::Ticks;
use crate::lab::Lab;
use crate::lab::clock::{Time, literal, millis_between, second_after};
use crate::report::Limit::{AtMost, Unset};
use crate::report::{Table, number};

const LEASE_SECONDS: f64 = 10.0;

struct Takeover {
    /// Among the slots after the signal, in milliseconds.
    worst_lateness: f64,
    /// From the signal to the next attempt at the run that the node had in progress, in seconds.
    retried_after: Option<f64>,
}

async fn measure(lab: &mut Lab, signal: Signal) -> Result<Takeover> {
    let db = lab.database().await?;
    let mut victim = lab.node(&db.url, &[]).await?;
    db.run(
        "INSERT INTO chime.cron_jobs (name, command, run_at)
         VALUES ('long', 'SELECT pg_sleep(600) WHERE chime.attempt() = 1', now())",
    )
    .await?;
    db.until("SELECT EXISTS (SELECT FROM chime.runs WHERE status = 'running')").await?;
    let heir = lab.node(&db.url, &[]).await?;
    let ticks = Ticks::canaries(&db).await?;
    db.until("SELECT count(DISTINCT node) = 2 FROM chime.runs WHERE job_name LIKE 'tick-%'").await?;

    let signalled = Utc::now();
    victim.signal(signal)?;
    let end = second_after(Duration::from_secs(2));
    let missed = ticks.finish(end).await?;
    ensure!(missed == 0, "{missed} slots were missed");
    // A slot that the node had started is a run in progress, which waits for the lease.
    db.run(
        "DELETE FROM ticks WHERE ('tick-' || n, slot) IN (SELECT job_name, scheduled_for FROM chime.runs WHERE status = 'lost')",
    )
    .await?;
    let worst_lateness = ticks.lateness(signalled, end).await?.max();

    let mut retried_after = None;
    if signal != Signal::SIGTERM {
        let retry =
            format!("FROM chime.runs WHERE job_name = 'long' AND started_at > {}", literal(signalled));
        db.until(&format!("SELECT EXISTS (SELECT {retry})")).await?;
        let started: Time = db.get(&format!("SELECT min(started_at) {retry}")).await?;
        retried_after = Some(millis_between(signalled, started) / 1e3);
    }
    drop((victim, heir));
    lab.discard(&db).await?;
    Ok(Takeover { worst_lateness, retried_after })
}

pub(super) async fn run(lab: &mut Lab) -> Result<()> {
    let header = [
        "One of two nodes",
        "Worst lateness of its next slots, ms",
        "Its run in progress is retried after, s",
    ];
    let mut table = Table::new("Takeover", &header);
    for (event, signal, most_millis) in [
        ("is killed", Signal::SIGKILL, 1000.0),
        ("is frozen", Signal::SIGSTOP, 1000.0),
        ("stops gracefully", Signal::SIGTERM, 50.0),
    ] {
        let Takeover { worst_lateness, retried_after } = measure(lab, signal).await?;
        table.row(event, [number(worst_lateness), retried_after.map_or("it carries on".into(), number)]);
        let mut judge = |figure, measured, bound| {
            lab.targets.judge(&format!("A node {event}: {figure}"), measured, AtMost(bound), Unset);
        };
        judge("worst lateness of its next slots, ms", worst_lateness, most_millis);
        if let Some(seconds) = retried_after {
            judge("its run is retried after, s", seconds, LEASE_SECONDS + 1.0);
        }
    }
    table.print();
    Ok(())
}
