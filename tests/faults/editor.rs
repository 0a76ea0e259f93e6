//! Edits jobs at random, and keeps its own record of what it did and when.

use rand::prelude::*;

use crate::support::Sql;
use crate::workload::{EFFECTS, GROUPS, Micros, Schedule, Spec, Work, recurring_jobs};

const SCHEDULES: [Schedule; 5] = [
    Schedule::EveryMillis(500),
    Schedule::EveryMillis(700),
    Schedule::EveryMillis(1000),
    Schedule::CronSeconds(1),
    Schedule::CronSeconds(2),
];

pub(crate) struct Job {
    pub id: i64,
    pub name: String,
    pub spec: Spec,
    /// From its insert on.
    pub edits: Vec<Edit>,
    /// The ids that `chime.run_now` returned.
    pub manual_runs: Vec<i64>,
    /// Its row was deleted outright.
    pub removed: bool,
}

/// A job as one committed edit left it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Edit {
    /// The edit took effect at some time between these two.
    pub sent: Micros,
    pub confirmed: Micros,
    pub version: i64,
    pub schedule: Schedule,
    pub active: bool,
    pub edition: i32,
}

pub(crate) struct Editor {
    pub jobs: Vec<Job>,
    /// Where the recurring jobs that still have a row are in `jobs`.
    editable: Vec<usize>,
    url: String,
    sql: Sql,
    rng: StdRng,
}

impl Editor {
    /// Installs the workload in a database that has the schema.
    pub(crate) async fn start(url: &str, seed: u64) -> Self {
        let (sql, rng) = (Sql::connect(url).await, StdRng::seed_from_u64(seed));
        sql.exec(EFFECTS).await;
        for (name, limit) in GROUPS {
            sql.exec(&format!("SELECT chime.set_group('{name}', {limit})")).await;
        }
        let mut editor = Self { jobs: Vec::new(), editable: Vec::new(), url: url.into(), sql, rng };
        for (family, count, spec, schedule) in recurring_jobs() {
            for _ in 0..count {
                let position = editor.insert(family, spec, schedule).await;
                editor.editable.push(position);
            }
        }
        editor
    }

    /// The editor's connection, opened again if the server has restarted. Faults never touch it otherwise, so the
    /// outcome of every edit is known.
    pub(crate) async fn sql(&mut self) -> &Sql {
        if self.sql.0.simple_query("").await.is_err() {
            self.sql = Sql::connect(&self.url).await;
        }
        &self.sql
    }

    pub(crate) async fn now(&self) -> Micros {
        self.sql.get("SELECT (extract(epoch FROM clock_timestamp()) * 1e6)::bigint").await
    }

    /// Makes the next edit of the seed's sequence.
    pub(crate) async fn edit(&mut self) {
        self.sql().await;
        let place = self.rng.random_range(0..self.editable.len());
        let position = self.editable[place];
        let (job, choice) = (&self.jobs[position], self.rng.random_range(0..10));
        let (id, spec, last) = (job.id, job.spec, *job.edits.last().unwrap());
        let update =
            |set: &str| format!("UPDATE chime.cron_jobs SET {set} WHERE id = {id} RETURNING version");
        let command = |edition| format!("command = $${}$$", spec.command(edition));

        let (statement, edit) = match choice {
            _ if !last.active => (update("enabled = true, deleted_at = NULL"), Edit { active: true, ..last }),
            0 => (update("enabled = false"), Edit { active: false, ..last }),
            1 => (update("deleted_at = now()"), Edit { active: false, ..last }),
            2 | 3 => (update(&command(last.edition + 1)), Edit { edition: last.edition + 1, ..last }),
            4 | 5 => {
                let others = SCHEDULES.into_iter().filter(|schedule| *schedule != last.schedule);
                let schedule = others.choose(&mut self.rng).unwrap();
                let set = format!("(cron_expr, every, run_at, starts_at) = ({})", schedule.columns());
                (update(&set), Edit { schedule, ..last })
            }
            6 => {
                let undone = update(&format!("enabled = false, {}", command(-1)));
                return self.sql.exec(&format!("BEGIN; {undone}; SELECT pg_sleep(0.05); ROLLBACK")).await;
            }
            7 => {
                let run = self.sql.get(&format!("SELECT chime.run_now('{}')", job.name)).await;
                return self.jobs[position].manual_runs.push(run);
            }
            8 => {
                let at = self.now().await + self.rng.random_range(-500_000..1_500_000);
                self.insert("once", Spec::of(Work::Quick), Schedule::Once(at)).await;
                return;
            }
            _ => {
                let family = job.name.rsplit_once('-').unwrap().0.to_owned();
                self.editable[place] = self.insert(&family, spec, last.schedule).await;
                self.jobs[position].removed = true;
                let delete = format!("DELETE FROM chime.cron_jobs WHERE id = {id} RETURNING version + 1");
                (delete, Edit { active: false, ..last })
            }
        };
        // Some edits stay open for a while, during which the old definition holds.
        let linger = if self.rng.random_bool(0.2) { "SELECT pg_sleep(0.08);" } else { "" };
        let sent = self.now().await;
        let version =
            self.sql.rows(&format!("BEGIN; {statement}; {linger} COMMIT")).await[0].parse().unwrap();
        let confirmed = self.now().await;
        self.jobs[position].edits.push(Edit { sent, confirmed, version, ..edit });
    }

    /// Returns the job's position in `jobs`.
    async fn insert(&mut self, family: &str, spec: Spec, schedule: Schedule) -> usize {
        let name = format!("{family}-{}", self.jobs.len());
        let insert = format!(
            "INSERT INTO chime.cron_jobs (name, command, cron_expr, every, run_at, starts_at, {})
             VALUES ('{name}', $${}$$, {}, {}) RETURNING id",
            Spec::COLUMNS,
            spec.command(0),
            schedule.columns(),
            spec.values()
        );
        let (sent, id, confirmed) = (self.now().await, self.sql.get(&insert).await, self.now().await);
        let edits = vec![Edit { sent, confirmed, version: 1, schedule, active: true, edition: 0 }];
        self.jobs.push(Job { id, name, spec, edits, manual_runs: Vec::new(), removed: false });
        self.jobs.len() - 1
    }
}
