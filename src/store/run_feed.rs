//! Following runs as they appear and change status.
//!
//! Ids are handed out before their rows commit, so "every id above the last one seen" would miss a run whose
//! transaction is slow. Absent ids are therefore watched until no transaction that could hold them is open.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use tokio_postgres::types::Type;

use super::request_error::Answer;
use super::runs::{History, Run, RunFilter, run_columns};
use super::{Params, Store};
use crate::job::RunStatus;

/// How many new runs one look reads, and how far back the first one looks for absent ids.
const BATCH: i64 = 10_000;
/// A wider gap between two ids is a sequence that was set forward.
const WIDEST_GAP: i64 = 100_000;
/// A transaction draws a run's id a moment before it gets an id of its own.
const UNTIL_IT_WRITES: Duration = Duration::from_secs(2);

pub(crate) struct RunFeed {
    store: Store,
    history: History,
    statuses: Vec<RunStatus>,
    whole: bool,
    newest: i64,
    watched: HashMap<i64, Watch>,
}

#[derive(Clone, Copy, PartialEq)]
enum Watch {
    Unfinished(RunStatus),
    AbsentSince(Instant),
    /// Only a transaction with a lower id than this can still commit the run.
    AbsentBelow(i64),
}

impl RunFeed {
    /// Follows from now on. Of the filter, `job`, `statuses` and `whole` apply.
    pub(crate) async fn start(store: &Store, filter: &RunFilter<'_>) -> Answer<Self> {
        let select =
            "SELECT (SELECT coalesce(max(id), 0) FROM chime.runs), ARRAY(SELECT id FROM chime.active_runs)";
        let history = store.history_of(filter.job).await?;
        let row = store.query_one(select, &[]).await?;
        let in_progress = row.try_get::<_, Vec<i64>>(1)?.into_iter();
        let mut feed = Self {
            store: store.clone(),
            history,
            statuses: filter.statuses.clone(),
            whole: false,
            newest: (row.try_get::<_, i64>(0)? - BATCH).max(0),
            watched: in_progress.map(|id| (id, Watch::AbsentSince(Instant::now()))).collect(),
        };
        feed.changes().await?;
        Ok(Self { whole: filter.whole, ..feed })
    }

    /// The runs that are new, or have another status, since the last call. After an error nothing is lost.
    pub(crate) async fn changes(&mut self) -> Answer<Vec<Run>> {
        // Read first, so that a transaction that is over by now shows in the query below.
        let snapshot = "SELECT pg_snapshot_xmin(s)::text::bigint, pg_snapshot_xmax(s)::text::bigint FROM pg_current_snapshot() s";
        let snapshot = self.store.query_one(snapshot, &[]).await?;
        let (oldest_open, next_transaction): (i64, i64) = (snapshot.try_get(0)?, snapshot.try_get(1)?);

        let select = "SELECT id, status, ($4 IS NULL OR job_id = $4 OR job_name = $5) IS TRUE
                      FROM ((SELECT * FROM chime.runs WHERE id > $1 ORDER BY id LIMIT $2)
                            UNION ALL SELECT * FROM chime.runs WHERE id = ANY ($3) AND id <= $1) r
                      ORDER BY id";
        let watched: Vec<i64> = self.watched.keys().copied().collect();
        let params: &Params<'_> = &[
            (&self.newest, Type::INT8),
            (&BATCH, Type::INT8),
            (&watched, Type::INT8_ARRAY),
            (&self.history.id, Type::INT8),
            (&self.history.name, Type::TEXT),
        ];
        let rows = self.store.query(select, params).await?;

        let now = Instant::now();
        let while_absent = |watch| match watch {
            Watch::Unfinished(_) => Some(Watch::AbsentSince(now)),
            Watch::AbsentSince(since) if now - since > UNTIL_IT_WRITES => {
                Some(Watch::AbsentBelow(next_transaction))
            }
            Watch::AbsentBelow(limit) if oldest_open >= limit => None,
            unchanged => Some(unchanged),
        };
        let mut watched: HashMap<_, _> =
            self.watched.iter().filter_map(|(&id, &watch)| Some((id, while_absent(watch)?))).collect();
        let (mut newest, mut changed) = (self.newest, Vec::new());
        for row in rows {
            let id: i64 = row.try_get(0)?;
            watched.extend(
                (newest.max(id - WIDEST_GAP) + 1..id).map(|absent| (absent, Watch::AbsentSince(now))),
            );
            watched.remove(&id);
            newest = newest.max(id);
            match RunStatus::named(row.try_get(1)?).map(Watch::Unfinished) {
                Some(same) if self.watched.get(&id) == Some(&same) => drop(watched.insert(id, same)),
                _ if row.try_get(2)? => changed.push(id),
                _ => {}
            }
        }

        let mut runs = self.read(&changed).await?;
        let unfinished = runs.iter().filter(|run| !run.status.is_final());
        watched.extend(unfinished.map(|run| (run.id, Watch::Unfinished(run.status))));
        (self.newest, self.watched) = (newest, watched);
        runs.retain(|run| self.statuses.is_empty() || self.statuses.contains(&run.status));
        Ok(runs)
    }

    async fn read(&self, ids: &[i64]) -> Answer<Vec<Run>> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let select =
            format!("SELECT {} FROM chime.runs r WHERE id = ANY ($1) ORDER BY id", run_columns(self.whole));
        self.store.query(&select, &[(&ids, Type::INT8_ARRAY)]).await?.iter().map(Run::read).collect()
    }
}
