use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::extract::{Body, PathJob};
use super::runs::Cancelled;
use super::{App, Made, Reply};
use crate::store::gaps::{Backfill, Gap};
use crate::store::read_time;
use crate::tools::why::{Why, why};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct WhyQuery {
    /// A slot's time. Without an offset it is in the job's zone. By default, the present.
    at: Option<String>,
}

/// Explain what became of a slot
#[utoipa::path(get, path = "/jobs/{job}/why", params(PathJob, WhyQuery),
               responses((status = 200, description = "The cause and the fix", body = Why)))]
pub(super) async fn explain(
    State(app): State<Arc<App>>,
    PathJob(job): PathJob,
    Query(query): Query<WhyQuery>,
) -> Reply<Why> {
    // A query string turns an offset's unescaped `+` into a space.
    let with_plus = query.at.as_ref().map(|at| at.replace(' ', "+"));
    let at = with_plus.filter(|at| DateTime::parse_from_rfc3339(at).is_ok()).or(query.at);
    Ok(Json(why(&app.store, job.id, at.as_deref()).await?))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct GapQuery {
    /// 50 unless given, and 1000 at most.
    limit: Option<u32>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Gaps {
    gaps: Vec<Gap>,
    /// Gaps up to this time may be unknown, because their history was pruned.
    pruned_through: Option<DateTime<Utc>>,
}

/// List a job's slots with no success, the latest first
#[utoipa::path(get, path = "/jobs/{job}/gaps", params(PathJob, GapQuery),
               responses((status = 200, description = "The gaps", body = Gaps)))]
pub(super) async fn list_gaps(
    State(app): State<Arc<App>>,
    PathJob(job): PathJob,
    Query(query): Query<GapQuery>,
) -> Reply<Gaps> {
    let gaps = app.store.gaps(Some(job.id), query.limit).await?;
    Ok(Json(Gaps { gaps, pruned_through: app.store.pruned_through(job.id).await? }))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct BackfillRange {
    since: String,
    /// Not included. By default, now.
    until: Option<String>,
    /// By default, all.
    shard: Option<i32>,
    /// Includes the slots that succeeded.
    #[serde(default)]
    rerun: bool,
}

/// Run past slots that have no success
#[utoipa::path(post, path = "/jobs/{job}/backfills", params(PathJob), request_body = BackfillRange,
               responses((status = 202, description = "The queued backfill", body = Backfill)))]
pub(super) async fn start_backfill(
    State(app): State<Arc<App>>,
    PathJob(job): PathJob,
    Body(range): Body<BackfillRange>,
) -> Made<Backfill> {
    let job = job.definition;
    let since = read_time("since", &range.since, job.timezone.as_deref())?;
    let until = range.until.map(|until| read_time("until", &until, job.timezone.as_deref())).transpose()?;
    let id = app.store.request_backfill(&job.name, (since, until), range.shard, range.rerun).await?;
    Ok((StatusCode::ACCEPTED, Json(app.store.backfill(id).await?)))
}

#[derive(Serialize, ToSchema)]
pub(super) struct Backfills {
    backfills: Vec<Backfill>,
}

/// List a job's latest backfills
///
/// Ten at most, of those that are unfinished or ended in the last ten minutes.
#[utoipa::path(get, path = "/jobs/{job}/backfills", params(PathJob),
               responses((status = 200, description = "The unfinished ones first", body = Backfills)))]
pub(super) async fn list_backfills(State(app): State<Arc<App>>, PathJob(job): PathJob) -> Reply<Backfills> {
    let mut backfills = Vec::new();
    for id in app.store.current_backfills(job.id).await? {
        backfills.push(app.store.backfill(id).await?);
    }
    Ok(Json(Backfills { backfills }))
}

/// Read a backfill's progress
#[utoipa::path(get, path = "/backfills/{id}", params(("id" = i64, Path)),
               responses((status = 200, description = "The backfill", body = Backfill)))]
pub(super) async fn get_backfill(State(app): State<Arc<App>>, Path(id): Path<i64>) -> Reply<Backfill> {
    Ok(Json(app.store.backfill(id).await?))
}

/// Stop a backfill
#[utoipa::path(post, path = "/backfills/{id}/cancel", params(("id" = i64, Path)),
               responses((status = 200, description = "Whether it is being stopped", body = Cancelled)))]
pub(super) async fn cancel_backfill(State(app): State<Arc<App>>, Path(id): Path<i64>) -> Reply<Cancelled> {
    Ok(Json(Cancelled { cancelled: app.store.cancel_backfill(id).await? }))
}
