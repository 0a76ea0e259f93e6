//! What the database says happened: `chime.runs`, and the jobs' own effects.

use std::collections::HashMap;

use crate::support::Sql;
use crate::workload::Micros;

#[derive(Debug)]
pub(crate) struct Run {
    pub id: i64,
    pub job_id: i64,
    pub job_version: Option<i64>,
    pub series: i64,
    pub slot: Micros,
    /// The last of the `slots` that the row stands for.
    pub through: Micros,
    pub slots: i64,
    pub shard: i32,
    pub attempt: i32,
    pub status: String,
    pub error: String,
    pub started: Option<Micros>,
    pub effects: Vec<Effect>,
}

#[derive(Debug)]
pub(crate) struct Effect {
    pub edition: i32,
    pub slot: Micros,
    pub key: String,
    pub began: Micros,
    pub ended: Micros,
    pub batched: bool,
}

pub(crate) struct History {
    pub runs: Vec<Run>,
    /// Effects whose run is not in `chime.runs`.
    pub strays: Vec<Effect>,
}

impl History {
    /// Reads both tables in one snapshot, while the jobs go on.
    pub(crate) async fn read(sql: &Sql) -> Self {
        let micros = |columns: &[&str]| {
            let casts = columns.iter().map(|column| format!("(extract(epoch FROM {column}) * 1e6)::bigint"));
            casts.collect::<Vec<_>>().join(", ")
        };
        let query = async |query: String| sql.0.query_typed(&query, &[]).await.unwrap();
        sql.exec("BEGIN ISOLATION LEVEL REPEATABLE READ").await;

        let mut effects = HashMap::<i64, Vec<Effect>>::new();
        let times = micros(&["slot", "began", "ended"]);
        for row in query(format!("SELECT run_id, edition, key, batched, {times} FROM effects")).await {
            effects.entry(row.get(0)).or_default().push(Effect {
                edition: row.get(1),
                key: row.get(2),
                batched: row.get(3),
                slot: row.get(4),
                began: row.get(5),
                ended: row.get(6),
            });
        }
        let times = micros(&["scheduled_for", "coalesce(scheduled_through, scheduled_for)", "started_at"]);
        let rows = query(format!(
            "SELECT id, job_id, job_version, series, slots, shard, attempt, status, coalesce(error, ''), {times}
             FROM chime.runs ORDER BY job_id, series, scheduled_for, shard, attempt"
        ))
        .await;
        sql.exec("COMMIT").await;

        let runs = rows.iter().map(|row| Run {
            id: row.get(0),
            job_id: row.get(1),
            job_version: row.get(2),
            series: row.get(3),
            slots: row.get(4),
            shard: row.get(5),
            attempt: row.get(6),
            status: row.get(7),
            error: row.get(8),
            slot: row.get(9),
            through: row.get(10),
            started: row.get(11),
            effects: effects.remove(&row.get(0)).unwrap_or_default(),
        });
        Self { runs: runs.collect(), strays: effects.into_values().flatten().collect() }
    }

    pub(crate) fn runs_of(&self, job_id: i64) -> &[Run] {
        let first = self.runs.partition_point(|run| run.job_id < job_id);
        &self.runs[first..self.runs.partition_point(|run| run.job_id <= job_id)]
    }
}

impl Run {
    pub(crate) fn is(&self, statuses: &[&str]) -> bool {
        statuses.contains(&self.status.as_str())
    }

    /// The slots that the row stands for, which are evenly spaced in this workload.
    pub(crate) fn covered_slots(&self) -> impl Iterator<Item = Micros> {
        (0..self.slots).map(|index| self.slot + (self.through - self.slot) * index / (self.slots - 1).max(1))
    }
}
