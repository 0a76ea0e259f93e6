//! pgchime and its peers behind one face, so that each is measured by the same code.

use std::fmt;
use std::rc::Rc;

use anyhow::Result;
use tokio::process::Command;

use crate::lab::{Db, Lab, Process, isolated_command};
use crate::report::Table;

/// How many idle jobs stand beside the measured ones.
pub(crate) const CROWD: i64 = 100_000;
/// The command of job `n`, as a SQL expression.
pub(crate) const HIT: &str = "format('INSERT INTO hits VALUES (%s, clock_timestamp())', n)";

const GRAPHILE_POLL_MILLIS: &str = "10";

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum System {
    Pgchime,
    Apscheduler,
    Pgqueuer,
    Graphile,
}

impl fmt::Display for System {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pgchime => "pgchime",
            Self::Apscheduler => "APScheduler, SQL store",
            Self::Pgqueuer => "pgqueuer",
            Self::Graphile => "graphile_worker crate",
        })
    }
}

impl System {
    /// The peers that can run. A note under the table names each of the others.
    pub(crate) fn peers(lab: &Lab, table: &mut Table) -> Vec<Self> {
        if lab.options.no_peers {
            table.note("The peers were left out by `--no-peers`.");
            return Vec::new();
        }
        let (installed, missing): (Vec<_>, Vec<_>) = [Self::Apscheduler, Self::Pgqueuer, Self::Graphile]
            .into_iter()
            .partition(|peer| std::path::Path::new(peer.command(lab, "").as_std().get_program()).exists());
        for peer in missing {
            let part = if peer == Self::Graphile { "graphile" } else { "python" };
            table.note(format!("**Not installed: {peer}.** Install it with `benches/peers/install {part}`."));
        }
        installed
    }

    /// A peer's failure is only noted under the table, so that it does not cost the other figures.
    pub(crate) fn excuse<T>(self, outcome: Result<T>, table: &mut Table) -> Result<Option<T>> {
        match outcome {
            Err(error) if self != Self::Pgchime => {
                table.note(format!("**{self} failed:** {error:#}"));
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    fn command(self, lab: &Lab, url: &str) -> Command {
        let python = "venv/bin/python";
        let (program, argument) = match self {
            Self::Pgchime => return lab.node_command(url),
            Self::Apscheduler => {
                (python, concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers/run_apscheduler.py"))
            }
            Self::Pgqueuer => (python, concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers/run_pgqueuer.py")),
            Self::Graphile => ("graphile/release/examples/graphile-peer", GRAPHILE_POLL_MILLIS),
        };
        let mut command = isolated_command(lab.options.peers.join(program));
        command.arg(argument).env("DATABASE_URL", url);
        command
    }

    /// The statement that adds the jobs of a plan; see `Contender::schedule`. A queue gets a job for each slot.
    pub(crate) fn insertion(self, plan: &str) -> String {
        let slots = format!(
            "(SELECT n, at + k * interval '1 second' AS at FROM ({plan}) p, generate_series(0, times - 1) k) slots"
        );
        match self {
            Self::Pgchime => format!(
                "INSERT INTO chime.cron_jobs (name, command, cron_expr, every, starts_at, ends_at)
                 SELECT CASE WHEN n < 0 THEN 'idle' ELSE 'probe-' END || n, {HIT},
                        CASE WHEN times = 1 THEN to_char(at AT TIME ZONE 'UTC', 'FMSS FMMI FMHH24 * * *') END,
                        CASE WHEN times > 1 THEN interval '1 second' END, CASE WHEN times > 1 THEN at END,
                        CASE WHEN times > 1 THEN at + times * interval '1 second' END
                 FROM ({plan}) p"
            ),
            Self::Apscheduler => format!("INSERT INTO plan {plan}"),
            Self::Pgqueuer => format!(
                "INSERT INTO pgqueuer (priority, status, entrypoint, payload, execute_after)
                 SELECT 0, 'queued', 'hit', n::text::bytea, at FROM {slots}"
            ),
            Self::Graphile => format!(
                "SELECT count(*) FROM graphile_worker.add_jobs(ARRAY(
                     SELECT ('hit', json_build_object('n', n), NULL, at, NULL, NULL, NULL, NULL)::graphile_worker.job_spec
                     FROM {slots}))"
            ),
        }
    }

    /// The statement that adds job `n` to run at once. APScheduler does not notice another client's writes.
    pub(crate) fn immediate_job(self, n: i64) -> Option<String> {
        match self {
            Self::Pgchime => Some(format!(
                "INSERT INTO chime.cron_jobs (name, command, run_at)
                 SELECT 'probe-' || n, {HIT}, now() FROM (VALUES ({n})) job (n)"
            )),
            Self::Apscheduler => None,
            Self::Pgqueuer | Self::Graphile => {
                Some(self.insertion(&format!("SELECT {n} AS n, now() AS at, 1 AS times")))
            }
        }
    }
}

/// The plan of `count` daily jobs, spread over 1,080 times of which none is in the next three hours.
pub(crate) fn idle_plan(count: i64) -> String {
    format!(
        "SELECT -n AS n, date_trunc('minute', now()) + interval '3 hours' + n % 1080 * interval '1 minute' AS at,
                1 AS times
         FROM generate_series(1, {count}) n"
    )
}

/// A running system with its database.
pub(crate) struct Contender {
    pub system: System,
    pub db: Rc<Db>,
    pub process: Process,
}

impl Contender {
    pub(crate) async fn alone(lab: &mut Lab, system: System) -> Result<Self> {
        let db = Rc::new(lab.database().await?);
        Self::start(lab, system, db).await
    }

    /// Alone, and tuned for throughput where that takes other settings than for lateness.
    pub(crate) async fn for_bursts(lab: &mut Lab, system: System) -> Result<Self> {
        let db = Rc::new(lab.database().await?);
        let process = Process::spawn(system.command(lab, &db.url).env("FOR_BURSTS", "1"))?.ready().await?;
        Ok(Self { system, db, process })
    }

    /// Freshly started beside the idle jobs, so that loading them has left nothing in its memory.
    pub(crate) async fn in_crowd(lab: &mut Lab, system: System) -> Result<Self> {
        let db = Self::crowd(lab, system).await?;
        Self::start(lab, system, db).await
    }

    /// The system's one database with the idle jobs, and nothing running.
    pub(crate) async fn crowd(lab: &mut Lab, system: System) -> Result<Rc<Db>> {
        if !lab.crowds.contains_key(&system) {
            let mut loader = Self::alone(lab, system).await?;
            loader.schedule(&idle_plan(lab.options.scaled(CROWD))).await?;
            loader.process.stop().await?;
            loader.db.settle().await?;
            lab.crowds.insert(system, loader.db);
        }
        Ok(Rc::clone(&lab.crowds[&system]))
    }

    async fn start(lab: &Lab, system: System, db: Rc<Db>) -> Result<Self> {
        let process = Process::spawn(&mut system.command(lab, &db.url))?.ready().await?;
        Ok(Self { system, db, process })
    }

    /// Adds jobs, and returns once the system knows of them. `plan` is a query for `n`, `at` and `times`: job `n`
    /// is due at `at`, and then each second until it has run that many times. With 1 it is a daily cron job.
    pub(crate) async fn schedule(&mut self, plan: &str) -> Result<()> {
        self.db.run(&self.system.insertion(plan)).await?;
        match self.system {
            System::Pgchime => self.db.applied().await,
            System::Apscheduler => self.process.prompt().await.map(drop),
            System::Pgqueuer | System::Graphile => Ok(()),
        }
    }

    /// Removes the measured jobs and their effects, and leaves the idle jobs.
    pub(crate) async fn clear(&self) -> Result<()> {
        if self.system == System::Pgchime {
            self.db.run("DELETE FROM chime.cron_jobs WHERE name LIKE 'probe-%'").await?;
            self.db.applied().await?;
        }
        self.db.run("TRUNCATE hits, ticks").await
    }

    pub(crate) async fn stop(self, lab: &Lab) -> Result<()> {
        self.clear().await?;
        self.process.stop().await?;
        // A queue may not have recorded its last jobs as done, and would run them again at its next start.
        match self.system {
            System::Pgqueuer => self.db.run("DELETE FROM pgqueuer WHERE execute_after < now()").await?,
            System::Graphile => {
                self.db.run("DELETE FROM graphile_worker._private_jobs WHERE run_at < now()").await?
            }
            System::Pgchime | System::Apscheduler => {}
        }
        if lab.crowds.get(&self.system).is_none_or(|crowd| !Rc::ptr_eq(crowd, &self.db)) {
            lab.discard(&self.db).await?;
        }
        Ok(())
    }
}
