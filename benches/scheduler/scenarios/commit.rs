//! Commit to effect: from sending the COMMIT of a job that is due at once, to that job's insert.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use chrono::Utc;

use crate::contender::{CROWD, Contender, System};
use crate::lab::Lab;
use crate::lab::clock::{Time, millis_between};
use crate::report::Limit::{AtMost, Unset};
use crate::report::{Sample, Table, count, number};

const JOBS: i64 = 140;
/// These only open connections and fill caches.
const WARM_UP: usize = 20;
/// Long enough for the job before to be over.
const PAUSE: Duration = Duration::from_millis(17);

async fn measure(lab: &Lab, contender: Contender) -> Result<Sample> {
    let (db, system) = (&contender.db, contender.system);
    let mut commits = Vec::new();
    for n in 0..JOBS {
        db.run(&format!("BEGIN; {}", system.immediate_job(n).context("it takes no jobs by SQL")?)).await?;
        commits.push(Utc::now());
        db.run("COMMIT").await?;
        tokio::time::sleep(PAUSE).await;
    }
    db.until(&format!("SELECT count(DISTINCT n) = {JOBS} FROM hits")).await?;
    let effects: Vec<Time> = db.column("SELECT at FROM hits ORDER BY n").await?;
    ensure!(effects.len() == commits.len(), "{JOBS} jobs had {} effects", effects.len());
    contender.stop(lab).await?;
    Ok(commits.into_iter().zip(effects).skip(WARM_UP).map(|(from, to)| millis_between(from, to)).collect())
}

async fn alone_and_crowded(lab: &mut Lab, system: System) -> Result<(Sample, Sample)> {
    let contender = Contender::alone(lab, system).await?;
    let alone = measure(lab, contender).await?;
    let contender = Contender::in_crowd(lab, system).await?;
    Ok((alone, measure(lab, contender).await?))
}

pub(super) async fn run(lab: &mut Lab) -> Result<()> {
    let beside = format!("beside {} jobs", count(lab.options.scaled(CROWD)));
    let mut table = Table::new(
        format!("Commit to effect in ms, alone and {beside}"),
        &["System", "Alone: median", "p99", "Beside: median", "p99", "Times ours"],
    );
    let (mut ours, mut pgqueuer) = (f64::NAN, f64::NAN);
    for system in [System::Pgchime].into_iter().chain(System::peers(lab, &mut table)) {
        if system.immediate_job(0).is_none() {
            table.row(system, ["not noticed".into()]);
            continue;
        }
        let Some((alone, crowded)) = system.excuse(alone_and_crowded(lab, system).await, &mut table)? else {
            continue;
        };
        match system {
            System::Pgchime => ours = crowded.median(),
            System::Pgqueuer => pgqueuer = crowded.median(),
            System::Apscheduler | System::Graphile => {}
        }
        let ratio = crowded.median() / ours;
        table.row(system, [alone.median(), alone.p99(), crowded.median(), crowded.p99(), ratio].map(number));
    }
    table.print();
    let figure = format!("Commit to effect {beside}: median");
    lab.targets.judge(&format!("{figure}, ms"), ours, AtMost(2.0), Unset);
    lab.targets.judge(&format!("{figure} over pgqueuer's"), ours / pgqueuer, Unset, AtMost(0.5));
    Ok(())
}
