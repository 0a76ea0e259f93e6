use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::extract::{Body, PathJob, list};
use super::{App, Made, Reply};
use crate::RunStatus;
use crate::store::overview::Outcomes;
use crate::store::transcripts::Transcript;
use crate::store::{self, DEFAULT_PAGE_SIZE, JobRef, RequestError, Run, RunFilter};

const MOST_STRIPS: usize = 100;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct RunQuery {
    /// A job's name.
    job: Option<String>,
    job_id: Option<i64>,
    /// One status, or several with commas between them.
    status: Option<String>,
    /// Lists the runs before this id, newest first.
    before: Option<i64>,
    /// Lists the runs after this id, oldest first.
    after: Option<i64>,
    /// 50 unless given, and 1000 at most.
    limit: Option<u32>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct RunPage {
    /// `output` and `error` are cut to 1000 characters, and `args` is left out.
    runs: Vec<Run>,
    /// Pass it as `before` for the next page, or as `after` if you gave that. Null unless this page is full.
    next: Option<i64>,
}

/// List runs, newest first
#[utoipa::path(get, path = "/runs", params(RunQuery), responses((status = 200, description = "A page", body = RunPage)))]
pub(super) async fn list_runs(State(app): State<Arc<App>>, Query(query): Query<RunQuery>) -> Reply<RunPage> {
    if query.job.is_some() && query.job_id.is_some() {
        return Err(RequestError::invalid("job_id", "it is given with job").hint("Give one of them.").into());
    }
    let known = format!("Use any of: {}.", RunStatus::ALL.map(RunStatus::as_str).join(", "));
    let limit = query.limit.unwrap_or(DEFAULT_PAGE_SIZE);
    let filter = RunFilter {
        job: query.job.as_ref().map(JobRef::from).or(query.job_id.map(JobRef::from)),
        statuses: list("status", &query.status.unwrap_or_default(), &known, RunStatus::named)?,
        before: query.before,
        after: query.after,
        limit: Some(limit),
        whole: false,
    };
    let runs = app.store.runs(&filter).await?;
    Ok(Json(RunPage { next: runs.get(limit as usize - 1).map(|last| last.id), runs }))
}

#[derive(Serialize, ToSchema)]
pub(super) struct WholeRun {
    #[serde(flatten)]
    run: Run,
    /// For an agent job: what was said, called and spent.
    transcript: Option<Transcript>,
}

/// Read a run, with all its output
#[utoipa::path(get, path = "/runs/{id}", params(("id" = i64, Path)),
               responses((status = 200, description = "The run", body = WholeRun)))]
pub(super) async fn get_run(State(app): State<Arc<App>>, Path(id): Path<i64>) -> Reply<WholeRun> {
    let run = app.store.run(id).await?;
    Ok(Json(WholeRun { run, transcript: app.store.transcript(id).await.map_err(RequestError::from)? }))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RunNow {
    /// The slot that the run is told it is for. By default, now.
    scheduled_for: Option<String>,
    /// In place of the job's own.
    args: Option<store::Json>,
}

/// Run a job now, even a paused one
#[utoipa::path(post, path = "/jobs/{job}/run", params(PathJob), request_body = Option<RunNow>,
               responses((status = 202, description = "The queued run of shard 0", body = Run)))]
pub(super) async fn run_now(
    State(app): State<Arc<App>>,
    PathJob(job): PathJob,
    Body(wish): Body<RunNow>,
) -> Made<Run> {
    let run = app.store.run_now(job.id, wish.scheduled_for.as_deref(), wish.args.as_ref()).await?;
    Ok((StatusCode::ACCEPTED, Json(run)))
}

#[derive(Serialize, ToSchema)]
pub(super) struct Cancelled {
    /// False if it had ended already.
    pub cancelled: bool,
}

/// Cancel a pending or running run
#[utoipa::path(post, path = "/runs/{id}/cancel", params(("id" = i64, Path)),
               responses((status = 200, description = "Whether it is being stopped", body = Cancelled)))]
pub(super) async fn cancel_run(State(app): State<Arc<App>>, Path(id): Path<i64>) -> Reply<Cancelled> {
    Ok(Json(Cancelled { cancelled: app.store.cancel_run(id).await? }))
}

/// Queue the next attempt at a run's slot
#[utoipa::path(post, path = "/runs/{id}/retry", params(("id" = i64, Path)),
               responses((status = 202, description = "The queued run", body = Run)))]
pub(super) async fn retry_run(State(app): State<Arc<App>>, Path(id): Path<i64>) -> Made<Run> {
    Ok((StatusCode::ACCEPTED, Json(app.store.retry_run(id).await?)))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct OutcomeQuery {
    /// Up to 100, with commas between them.
    job_ids: String,
}

/// List the latest outcomes of several jobs
#[utoipa::path(get, path = "/outcomes", params(OutcomeQuery),
               responses((status = 200, description = "One for each id", body = [Outcomes])))]
pub(super) async fn list_outcomes(
    State(app): State<Arc<App>>,
    Query(query): Query<OutcomeQuery>,
) -> Reply<Vec<Outcomes>> {
    let rule = format!("Give up to {MOST_STRIPS} ids, with commas between them.");
    let ids = list("job_ids", &query.job_ids, &rule, |id| id.parse().ok())?;
    if ids.len() > MOST_STRIPS {
        return Err(RequestError::invalid("job_ids", format!("{} are too many", ids.len()))
            .hint(rule)
            .into());
    }
    Ok(Json(app.store.outcomes(&ids).await?))
}
