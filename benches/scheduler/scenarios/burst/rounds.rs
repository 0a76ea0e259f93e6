//! Timing a burst, whoever runs it: its rate is its size over its worst lateness.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use chrono::Utc;

use crate::lab::clock::{Time, literal, second_after, sleep_until, wait_for};
use crate::lab::{Bare, Cpu, Db, Lab, Meter};
use crate::report::{Sample, Table, count, number, percent};

/// The quiet before a slot, in which the meter starts.
const QUIET: Duration = Duration::from_millis(150);

/// Jobs that can be made due all at once, again and again.
pub(crate) trait Volley {
    fn db(&self) -> &Db;
    fn size(&self) -> i64;
    /// The processes whose time counts as the node's.
    fn pids(&self) -> Vec<i32>;
    /// Makes every job due at `slot`, and returns once the scheduler knows.
    async fn arm(&mut self, slot: Time) -> Result<()>;
    async fn is_over(&mut self) -> Result<bool>;
    /// Checks that nothing was lost or doubled, and returns each job's lateness in milliseconds.
    async fn collect(&mut self, slot: Time) -> Result<Sample>;
}

/// `collect` for jobs that insert into `hits`, which it empties.
pub(crate) async fn collect_hits(db: &Db, slot: Time, expected: i64) -> Result<Sample> {
    let row = db.row("SELECT count(*), count(DISTINCT n) FROM hits").await?;
    let (effects, jobs): (i64, i64) = (row.get(0), row.get(1));
    ensure!(effects == expected && jobs == expected, "{jobs} of {expected} jobs ran, with {effects} effects");
    let millis =
        db.column(&format!("SELECT 1000 * date_part('epoch', at - {}) FROM hits", literal(slot))).await?;
    db.run("TRUNCATE hits").await?;
    Ok(Sample::from_iter(millis))
}

struct Round {
    lateness: Sample,
    cpu: Cpu,
}

pub(crate) struct Rounds {
    size: i64,
    rounds: Vec<Round>,
}

impl Rounds {
    pub(crate) async fn measure(lab: &Lab, volley: &mut impl Volley, wanted: u16) -> Result<Self> {
        let size = volley.size();
        let mut lead = 2 * QUIET + Duration::from_micros(100) * size as u32;
        let mut rounds = Vec::new();
        for _ in 0..wanted + 5 {
            let (slot, began) = (second_after(lead), Instant::now());
            volley.arm(slot).await?;
            lead = 2 * QUIET + began.elapsed().mul_f64(1.3);
            // A round whose arming ran into its slot would measure the arming, so it is run out and repeated.
            let in_time = Utc::now() < slot - QUIET;
            let round = Self::fire(lab.meter(volley.db())?, volley, slot).await?;
            rounds.extend(in_time.then_some(round));
            if rounds.len() == usize::from(wanted) {
                break;
            }
        }
        ensure!(!rounds.is_empty(), "the jobs were never ready before their slot");
        Ok(Self { size, rounds })
    }

    /// Round by round in turn, so that a drift in the machine's speed reaches both alike.
    pub(crate) async fn in_turn<V: Volley>(lab: &Lab, mut volleys: [V; 2], wanted: u16) -> Result<[Self; 2]> {
        let mut both = volleys.each_ref().map(|volley| Self { size: volley.size(), rounds: Vec::new() });
        for _ in 0..wanted {
            for (volley, measured) in volleys.iter_mut().zip(&mut both) {
                measured.rounds.extend(Self::measure(lab, volley, 1).await?.rounds);
            }
        }
        Ok(both)
    }

    /// One round, of jobs that are armed.
    pub(crate) async fn once(meter: Meter, volley: &mut impl Volley, slot: Time) -> Result<Self> {
        Ok(Self { size: volley.size(), rounds: vec![Self::fire(meter, volley, slot).await?] })
    }

    async fn fire(meter: Meter, volley: &mut impl Volley, slot: Time) -> Result<Round> {
        sleep_until(slot - QUIET).await;
        let meter = meter.with_nodes(volley.pids()).start()?;
        // Looking takes time in proportion to the size, so this keeps it near one percent of a core.
        let pause = Duration::from_millis(50) + Duration::from_micros(10) * volley.size() as u32;
        sleep_until(slot + pause).await;
        wait_for("the burst to end", pause, async || volley.is_over().await).await?;
        Ok(Round { cpu: meter.read()?, lateness: volley.collect(slot).await? })
    }

    fn each(&self, figure: impl Fn(&Round) -> f64) -> Sample {
        self.rounds.iter().map(figure).collect()
    }

    fn rates(&self) -> Sample {
        self.each(|round| self.size as f64 * 1e3 / round.lateness.max())
    }

    /// Jobs a second, in the median round.
    pub(crate) fn rate(&self) -> f64 {
        self.rates().median()
    }
}

/// The table of every burst scenario.
pub(crate) struct BurstTable {
    pub table: Table,
    pub bare: Bare,
}

impl BurstTable {
    pub(crate) fn new(title: impl Into<String>, bare: Bare) -> Self {
        let header = [
            "Burst",
            "Jobs",
            "Jobs/s",
            "Range",
            "Of bare",
            "Median late, ms",
            "Worst, ms",
            "Node µs/job",
            "Server µs/job",
        ];
        let mut table = Table::new(title, &header);
        let none = String::new;
        let server = number(bare.server_micros);
        table.row(
            "bare insert",
            [none(), number(bare.rate), none(), percent(1.0), none(), none(), none(), server],
        );
        Self { table, bare }
    }

    pub(crate) fn add(&mut self, label: impl ToString, rounds: &Rounds) {
        let rates = rounds.rates();
        let micros = |time: Duration| time.as_secs_f64() * 1e6 / rounds.size as f64;
        let cells = [
            count(rounds.size),
            number(rates.median()),
            format!("{} to {}", number(rates.min()), number(rates.max())),
            percent(rates.median() / self.bare.rate),
            number(rounds.each(|round| round.lateness.median()).median()),
            number(rounds.size as f64 * 1e3 / rates.median()),
            number(rounds.each(|round| micros(round.cpu.node)).median()),
            number(rounds.each(|round| micros(round.cpu.server)).median()),
        ];
        self.table.row(label, cells);
    }
}
