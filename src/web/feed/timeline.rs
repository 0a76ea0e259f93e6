//! A lane for each of a few jobs, with its recent runs and its coming slots.

use chrono::{DateTime, TimeDelta, Utc};
use serde::Serialize;

use crate::schedule::Schedule;
use crate::store::overview::{Attention, Mark, Status};
use crate::store::{Answer, Store};

const LANES: usize = 12;
const BEHIND: TimeDelta = TimeDelta::minutes(10);
const AHEAD: TimeDelta = TimeDelta::minutes(5);
const JUST_EDITED: TimeDelta = TimeDelta::minutes(1);
/// About the width of a mark on the screen.
const CELL: TimeDelta = TimeDelta::seconds(5);

#[derive(Serialize)]
pub(super) struct Lane {
    id: i64,
    name: String,
    marks: Vec<Mark>,
    /// Unix milliseconds: those in view, and the first one beyond it.
    slots: Vec<i64>,
}

#[derive(Default)]
pub(super) struct Timeline {
    /// Jobs that have something in view keep their lanes, or among thousands the picture would never stand still.
    staying: Vec<i64>,
}

impl Timeline {
    pub(super) async fn read(
        &mut self,
        store: &Store,
        status: &Status,
        attention: &Attention,
    ) -> Answer<Vec<Lane>> {
        let since = status.now - BEHIND;
        let edited = status
            .edits
            .iter()
            .filter(|edit| edit.changed_at > status.now - JUST_EDITED)
            .map(|edit| edit.job_id);
        let wanted: Vec<i64> = (attention.jobs.iter().map(|job| job.id).take(4))
            .chain(edited.take(3))
            .chain(self.staying.iter().copied())
            .chain(store.busy_jobs(since).await?)
            .chain(attention.next.iter().map(|job| job.id))
            .collect();
        let mut jobs = store.schedules(&wanted).await?;
        jobs.sort_by_key(|job| wanted.iter().position(|&id| id == job.id));
        jobs.truncate(LANES);
        jobs.sort_by(|a, b| a.name.cmp(&b.name));

        let ids: Vec<i64> = jobs.iter().map(|job| job.id).collect();
        let mut marks = store.marks(&ids, since, CELL).await?;
        let lanes: Vec<Lane> = jobs
            .into_iter()
            .map(|job| Lane {
                id: job.id,
                name: job.name,
                marks: marks.extract_if(.., |mark| mark.job_id == job.id).collect(),
                slots: job.schedule.map(|schedule| coming_slots(&schedule, status.now)).unwrap_or_default(),
            })
            .collect();
        self.staying = lanes.iter().filter(|lane| !lane.marks.is_empty()).map(|lane| lane.id).collect();
        Ok(lanes)
    }
}

/// The first slot of each cell.
fn coming_slots(schedule: &Schedule, now: DateTime<Utc>) -> Vec<i64> {
    let in_next_cell = |&slot: &DateTime<Utc>| {
        let into_cell = TimeDelta::microseconds(slot.timestamp_micros().rem_euclid(CELL.num_microseconds()?));
        (slot < now + AHEAD)
            .then(|| schedule.next_after(slot - into_cell + CELL - TimeDelta::microseconds(1)))?
    };
    std::iter::successors(schedule.next_after(now), in_next_cell)
        .map(|slot| slot.timestamp_millis())
        .collect()
}
