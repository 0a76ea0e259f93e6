use axum::Json;
use axum::extract::Query;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Reply;
use crate::schedule::{Columns, Schedule, Zone, parse_interval, warning};
use crate::store::{Answer, RequestError, read_time};

const SLOTS: usize = 5;

/// The columns of a job that say when it is due. Blank counts as unset.
#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Draft {
    cron_expr: Option<String>,
    every: Option<String>,
    run_at: Option<String>,
    timezone: Option<String>,
    starts_at: Option<String>,
    ends_at: Option<String>,
    /// The phase of an interval. By default, now.
    schedule_set_at: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Preview {
    /// The schedule in words.
    schedule: String,
    timezone: &'static str,
    /// The next five at most.
    slots: Vec<Slot>,
    /// Something that is valid, but may not be what was meant.
    warning: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Slot {
    at: DateTime<Utc>,
    /// In the job's zone.
    local: String,
}

/// Preview a schedule
#[utoipa::path(get, path = "/preview", params(Draft), responses((status = 200, description = "Its next slots", body = Preview)))]
pub(super) async fn preview(Query(draft): Query<Draft>) -> Reply<Preview> {
    let now = Utc::now();
    let schedule = draft.schedule(now)?;
    let zone = schedule.zone();
    let slots: Vec<_> = schedule
        .slots_after(now)
        .take(SLOTS)
        .map(|at| Slot { at, local: format!("{} {}", zone.to_local(at).format("%a"), zone.format(at)) })
        .collect();
    let warning = match (slots.is_empty(), schedule.once(), schedule.recurrence()) {
        (true, Some(_), _) => Some("That time has passed, so setting it runs the job at once.".into()),
        (true, _, Some(_)) => Some("It has no slot to come.".into()),
        _ => draft.cron_expr.as_deref().and_then(warning),
    };
    Ok(Json(Preview { schedule: schedule.words(), timezone: zone.name(), slots, warning }))
}

impl Draft {
    fn schedule(&self, now: DateTime<Utc>) -> Answer<Schedule> {
        let (cron_expr, every, timezone) =
            (given(&self.cron_expr), given(&self.every), given(&self.timezone));
        let zone = timezone
            .map(Zone::parse)
            .transpose()
            .map_err(|error| RequestError::invalid("timezone", error))?;
        let time = |column, text| given(text).map(|text| read_time(column, text, timezone)).transpose();
        let columns = Columns {
            cron_expr,
            every: every
                .map(parse_interval)
                .transpose()
                .map_err(|error| RequestError::invalid("every", error))?,
            run_at: time("run_at", &self.run_at)?,
            timezone,
            starts_at: time("starts_at", &self.starts_at)?,
            ends_at: time("ends_at", &self.ends_at)?,
            set_at: time("schedule_set_at", &self.schedule_set_at)?.unwrap_or(now),
        };
        let column = cron_expr.map(|_| "cron_expr").or(every.map(|_| "every")).unwrap_or("run_at");
        let schedule = Schedule::new(columns).map_err(|error| RequestError::invalid(column, error))?;
        match zone.filter(|zone| zone != schedule.zone()) {
            Some(zone) => Err(RequestError::invalid(
                column,
                format!("its zone conflicts with timezone {:?}", zone.name()),
            )
            .hint("Remove the prefix, or clear the time zone.")),
            None => Ok(schedule),
        }
    }
}

fn given(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|text| !text.trim().is_empty())
}
