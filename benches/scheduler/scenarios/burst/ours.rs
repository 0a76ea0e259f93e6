//! pgchime's bursts.

use std::collections::HashSet;

use anyhow::{Result, ensure};

use super::rounds::{Rounds, Volley, collect_hits};
use super::witness::Witness;
use crate::contender::HIT;
use crate::lab::clock::{Time, literal};
use crate::lab::{Db, Lab, Process, isolated_command};
use crate::report::Sample;

const ZONES: &str = "(ARRAY['UTC', 'Europe/Berlin', 'Europe/London', 'America/New_York', 'America/Sao_Paulo',
    'America/Los_Angeles', 'Asia/Kolkata', 'Asia/Kathmandu', 'Asia/Tokyo', 'Australia/Sydney', 'Africa/Lagos'])[1 + n % 11]";

const TEXTS: &str = "format((ARRAY[
    'INSERT INTO hits (at, n) SELECT clock_timestamp(), %s',
    'WITH job AS (SELECT %s AS n) INSERT INTO hits SELECT n, clock_timestamp() FROM job',
    E'-- Who reads this?\\ninsert into public.hits values (%s, clock_timestamp()) returning n;',
    'SELECT chime.scheduled_for(); INSERT INTO hits VALUES (%s, clock_timestamp())',
    'DO $$ BEGIN INSERT INTO hits VALUES (%s, clock_timestamp()); END $$'])[1 + n % 5], n)";

pub(super) enum Work {
    /// Cron jobs that each insert their own number.
    Cron,
    OneShot,
    /// Five forms of statement in eleven zones.
    Varied,
    /// One in a thousand sleeps for a second, and one in a hundred fails. The rest are timed.
    Mixed,
    /// Not SQL. These count as late until the end of their run is recorded.
    Outside(Witness),
}

/// The jobs `burst-0`, `burst-1` and so on, in a database where nodes are running.
pub(super) struct Jobs<'a> {
    db: &'a Db,
    nodes: &'a mut [Process],
    work: Work,
    size: i64,
    /// The first run that this round can have, once the jobs exist.
    first_run: Option<i64>,
}

impl<'a> Jobs<'a> {
    pub(super) fn new(db: &'a Db, nodes: &'a mut [Process], work: Work, size: i64) -> Self {
        Self { db, nodes, work, size, first_run: None }
    }

    /// The numbers of slow and of failing jobs.
    fn troublemakers(&self) -> (i64, i64) {
        if matches!(self.work, Work::Mixed) {
            ((self.size + 998) / 1000, (self.size + 97) / 100)
        } else {
            (0, 0)
        }
    }

    fn definition(&self) -> String {
        match &self.work {
            Work::Outside(witness) => format!("{}, NULL::text", witness.kind_and_command()),
            Work::Cron | Work::OneShot => format!("'sql', {HIT}, NULL::text"),
            Work::Varied => format!("'sql', {TEXTS}, {ZONES}"),
            Work::Mixed => format!(
                "'sql', CASE WHEN n % 1000 = 1 THEN 'SELECT pg_sleep(1)' WHEN n % 100 = 2 THEN 'SELECT 1 / 0'
                             ELSE {HIT} END, NULL::text"
            ),
        }
    }

    /// By id, so that a long history costs nothing.
    fn this_round(&self) -> String {
        format!("chime.runs WHERE id >= {} AND job_name LIKE 'burst-%'", self.first_run.unwrap_or_default())
    }
}

impl Volley for Jobs<'_> {
    fn db(&self) -> &Db {
        self.db
    }

    fn size(&self) -> i64 {
        self.size
    }

    fn pids(&self) -> Vec<i32> {
        self.nodes.iter().map(|node| node.pid).collect()
    }

    async fn arm(&mut self, slot: Time) -> Result<()> {
        let slot = literal(slot);
        let (column, schedule) = match self.work {
            Work::OneShot => ("run_at", slot),
            _ => {
                let daily = format!(
                    "to_char({slot} AT TIME ZONE coalesce(timezone, 'UTC'), 'FMSS FMMI FMHH24 * * *')"
                );
                ("cron_expr", daily)
            }
        };
        let statement = match self.first_run {
            None => format!(
                "INSERT INTO chime.cron_jobs (name, kind, command, timezone, {column})
                 SELECT *, {schedule} FROM (SELECT 'burst-' || n, {} AS timezone FROM generate_series(0, {} - 1) n) jobs",
                self.definition(),
                self.size
            ),
            Some(_) => format!("UPDATE chime.cron_jobs SET {column} = {schedule} WHERE name LIKE 'burst-%'"),
        };
        self.first_run = Some(self.db.get("SELECT coalesce(max(id), 0) + 1 FROM chime.runs").await?);
        self.db.run(&statement).await?;
        self.db.applied().await?;
        // Arming is no part of a burst, so autovacuum must not find its leavings during one.
        self.db.run("VACUUM ANALYZE chime.cron_jobs, chime.job_log, chime.progress").await
    }

    async fn is_over(&mut self) -> Result<bool> {
        self.nodes.iter_mut().try_for_each(Process::check_alive)?;
        // Settled runs only, because settling is part of a job's cost.
        self.db.get(&format!("SELECT count(*) >= {} FROM ONLY {}", self.size, self.this_round())).await
    }

    async fn collect(&mut self, slot: Time) -> Result<Sample> {
        let (size, (slow, failing)) = (self.size, self.troublemakers());
        let query = format!(
            "SELECT count(*), count(DISTINCT job_id) FILTER (WHERE scheduled_for = {}),
                    count(*) FILTER (WHERE status = 'succeeded'), min(error)
             FROM {}",
            literal(slot),
            self.this_round()
        );
        let row = self.db.row(&query).await?;
        let (runs, jobs, successes): (i64, i64, i64) = (row.get(0), row.get(1), row.get(2));
        ensure!(
            (runs, jobs, successes) == (size, size, size - failing),
            "{jobs} of {size} jobs have a run for the slot. Of {runs} runs {successes} succeeded. An error: {:?}",
            row.get::<_, Option<&str>>(3)
        );
        let millis = match &self.work {
            Work::Outside(witness) => {
                let names = witness.names(&mut self.nodes[0]).await?;
                let (effects, jobs) = (names.len() as i64, HashSet::<String>::from_iter(names).len() as i64);
                ensure!(effects == size && jobs == size, "{jobs} of {size} jobs ran, with {effects} effects");
                let ends = "SELECT 1000 * date_part('epoch', finished_at - scheduled_for)";
                self.db.column(&format!("{ends} FROM {}", self.this_round())).await?.into_iter().collect()
            }
            _ => collect_hits(self.db, slot, size - slow - failing).await?,
        };
        ensure!(millis.min() >= 0.0, "a job ran {} ms early", -millis.min());
        Ok(millis)
    }
}

/// A burst on a new node in a new database.
pub(super) async fn measure(lab: &mut Lab, work: Work, size: i64, rounds: u16) -> Result<Rounds> {
    let db = lab.database().await?;
    let mut running = [match work {
        Work::Outside(Witness::Handler) => {
            let mut application = isolated_command(std::env::current_exe()?);
            Process::spawn(application.arg("--embedded").env("DATABASE_URL", &db.url))?.ready().await?
        }
        Work::Outside(Witness::Shell(_)) => lab.node(&db.url, &["--allow-shell"]).await?,
        _ => lab.node(&db.url, &[]).await?,
    }];
    let measured = Rounds::measure(lab, &mut Jobs::new(&db, &mut running, work, size), rounds).await?;
    drop(running);
    lab.discard(&db).await?;
    Ok(measured)
}
