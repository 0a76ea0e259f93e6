//! Jobs that fire steadily while something else goes on, each writing its slot beside the time that it ran.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::lab::Db;
use crate::lab::clock::{Time, literal, second_after, sleep_until, wait_for};
use crate::report::Sample;

const COMMAND: &str = "format('INSERT INTO ticks VALUES (%s, clock_timestamp(), chime.scheduled_for())', n)";
const CANARIES: i64 = 10;
const CANARY_PERIOD: &str = "interval '100 ms'";

pub(super) struct Ticks<'a> {
    db: &'a Db,
    pub first: Time,
    /// Over all the jobs.
    slots_a_second: i64,
}

impl<'a> Ticks<'a> {
    /// Cron jobs with default policies, all due at each whole second.
    pub(super) async fn each_second(db: &'a Db, jobs: i64) -> Result<Self> {
        let first = second_after(Duration::from_millis(500) + Duration::from_micros(300) * jobs as u32);
        db.run(&format!(
            "INSERT INTO chime.cron_jobs (name, command, cron_expr, starts_at)
             SELECT 'tick-' || n, {COMMAND}, '* * * * * *', {} FROM generate_series(1, {jobs}) n",
            literal(first)
        ))
        .await?;
        Ok(Self { db, first, slots_a_second: jobs })
    }

    /// One slot every 10 ms. None gives way to a later one or waits for an earlier one, so each shows its own delay.
    pub(super) async fn canaries(db: &'a Db) -> Result<Self> {
        let first = second_after(Duration::from_millis(500));
        db.run(&format!(
            "INSERT INTO chime.cron_jobs (name, command, every, starts_at, catch_up, max_instances)
             SELECT 'tick-' || n, {COMMAND}, {CANARY_PERIOD}, {} + {CANARY_PERIOD} * n / {CANARIES}, 'all', 100
             FROM generate_series(0, {CANARIES} - 1) n",
            literal(first)
        ))
        .await?;
        sleep_until(first + Duration::from_millis(500)).await;
        Ok(Self { db, first, slots_a_second: CANARIES * 10 })
    }

    /// Waits until the slots before `end`, a whole second, are over, and removes the jobs. Fails if a slot had
    /// two effects, or none and no record of that. Returns how many were recorded as missed.
    pub(super) async fn finish(&self, end: Time) -> Result<i64> {
        sleep_until(end).await;
        let (db, until) = (self.db, literal(end));
        let over = format!(
            "SELECT NOT EXISTS (SELECT FROM chime.job_status WHERE name LIKE 'tick-%' AND next_run_at < {until})
                AND NOT EXISTS (SELECT FROM chime.active_runs WHERE scheduled_for < {until} AND job_name LIKE 'tick-%')"
        );
        wait_for("the last slots to run", Duration::from_millis(200), async || db.get(&over).await).await?;
        db.run("DELETE FROM chime.cron_jobs WHERE name LIKE 'tick-%'").await?;
        db.applied().await?;

        // A row can stand for a stretch of slots that goes on past the end. Only one-second jobs miss any.
        let counts = format!(
            "SELECT count(*), coalesce(sum(effects), 0)::bigint,
                    (SELECT coalesce(sum(least(slots, date_part('epoch', {until} - scheduled_for))), 0)::bigint
                     FROM chime.runs WHERE status IN ('missed', 'skipped') AND job_name LIKE 'tick-%'
                                       AND scheduled_for >= {} AND scheduled_for < {until})
             FROM (SELECT count(*) AS effects FROM ticks WHERE slot < {until} GROUP BY n, slot) slots",
            literal(self.first)
        );
        let row = db.row(&counts).await?;
        let (ran, effects, missed): (i64, i64, i64) = (row.get(0), row.get(1), row.get(2));
        let due = self.slots_a_second * (end - self.first).num_seconds();
        ensure!(
            effects == ran && ran + missed == due,
            "of {due} slots, {ran} ran with {effects} effects, and {missed} are recorded as missed"
        );
        Ok(missed)
    }

    /// In milliseconds, of the slots from `from` up to `to`.
    pub(super) async fn lateness(&self, from: Time, to: Time) -> Result<Sample> {
        let query = format!(
            "SELECT 1000 * date_part('epoch', at - slot) FROM ticks WHERE slot >= {} AND slot < {}",
            literal(from),
            literal(to)
        );
        Ok(self.db.column(&query).await?.into_iter().collect())
    }
}
