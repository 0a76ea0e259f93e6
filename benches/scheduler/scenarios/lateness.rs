//! Lateness: from a slot to the job's insert, when nothing else is due.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::contender::{CROWD, Contender, System};
use crate::lab::Lab;
use crate::lab::clock::{literal, second_after, sleep_until};
use crate::report::Limit::{self, AtMost, Unset};
use crate::report::plot::Series;
use crate::report::{Sample, Table, count, number};

pub(super) const P99_LIMIT: Limit = AtMost(5.0);

/// Probes are spread evenly over each second. A prime number of them keeps out of step with any poll or tick.
const PROBES: i64 = 41;
/// The first second only opens connections and fills caches.
const SECONDS: u32 = 6;

/// Fires the probes, checks that each slot had exactly one effect, and returns their lateness in milliseconds.
pub(super) async fn probe(contender: &mut Contender) -> Result<Sample> {
    let first = second_after(Duration::from_millis(500));
    let offset = format!("n * interval '1 second' / {PROBES}");
    let start = literal(first);
    contender
        .schedule(&format!(
            "SELECT n, {start} + {offset} AS at, {SECONDS} AS times FROM generate_series(0, {PROBES} - 1) n"
        ))
        .await?;
    sleep_until(first + Duration::from_secs(SECONDS.into())).await;

    let (db, system) = (&contender.db, contender.system);
    let expected = PROBES * i64::from(SECONDS);
    db.until(&format!("SELECT count(*) >= {expected} OR now() > {start} + interval '30 seconds' FROM hits"))
        .await?;
    let exact: i64 = db
        .get(&format!(
            "SELECT count(*) FROM (SELECT FROM hits GROUP BY n HAVING count(*) = {SECONDS}) probes"
        ))
        .await?;
    ensure!(exact == PROBES, "only {exact} of {PROBES} probes ran exactly {SECONDS} times");
    let millis = Sample::from_iter(
        db.column::<f64>(&format!(
            "SELECT 1000 * (date_part('epoch', at - {start} - {offset}) - earlier)
             FROM (SELECT *, row_number() OVER (PARTITION BY n ORDER BY at) - 1 AS earlier FROM hits) h
             WHERE earlier > 0"
        ))
        .await?,
    );
    ensure!(system != System::Pgchime || millis.min() >= 0.0, "a job ran {} ms early", -millis.min());
    contender.clear().await?;
    Ok(millis)
}

/// Alone, in the crowd, and the megabytes that it took there.
async fn measure(lab: &mut Lab, system: System) -> Result<(Sample, Sample, f64)> {
    let mut contender = Contender::alone(lab, system).await?;
    let alone = probe(&mut contender).await?;
    contender.stop(lab).await?;

    let mut contender = Contender::in_crowd(lab, system).await?;
    let crowded = probe(&mut contender).await?;
    let memory = contender.process.resident_megabytes()?;
    contender.stop(lab).await?;
    Ok((alone, crowded, memory))
}

pub(super) async fn run(lab: &mut Lab) -> Result<()> {
    let beside = format!("beside {} jobs", count(lab.options.scaled(CROWD)));
    let mut table = Table::new(
        format!("Lateness in ms, alone and {beside}"),
        &["System", "Alone: median", "p99", "Beside: median", "p99", "worst", "Times ours", "Memory, MB"],
    );
    let (mut ours, mut our_p99, mut apscheduler) = (f64::NAN, f64::NAN, f64::NAN);
    for system in [System::Pgchime].into_iter().chain(System::peers(lab, &mut table)) {
        let Some((alone, crowded, memory)) = system.excuse(measure(lab, system).await, &mut table)? else {
            continue;
        };

        let (median, p99) = (crowded.median(), crowded.p99());
        match system {
            System::Pgchime => (ours, our_p99) = (median, p99),
            System::Apscheduler => apscheduler = median,
            System::Pgqueuer | System::Graphile => {}
        }
        table.row(
            system,
            [alone.median(), alone.p99(), median, p99, crowded.max(), median / ours, memory].map(number),
        );
        lab.lateness.push(Series {
            name: system.to_string(),
            ours: system == System::Pgchime,
            millis: crowded,
        });
    }
    table.print();
    lab.targets.judge(
        &format!("Lateness {beside}: median over APScheduler's"),
        ours / apscheduler,
        AtMost(0.5),
        Unset,
    );
    lab.targets.judge(&format!("Lateness {beside}: median, ms"), ours, Unset, AtMost(1.0));
    lab.targets.judge(&format!("Lateness {beside}: p99, ms"), our_p99, P99_LIMIT, Unset);
    Ok(())
}
