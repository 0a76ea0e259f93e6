use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::extract::{Body, PathJob};
use super::{App, Made, Reply};
use crate::store::{Job, JobChange, JobFilter, JobPage, JobPatch};

/// List jobs, by name
#[utoipa::path(get, path = "/jobs", params(JobFilter), responses((status = 200, description = "A page", body = JobPage)))]
pub(super) async fn list_jobs(
    State(app): State<Arc<App>>,
    Query(filter): Query<JobFilter>,
) -> Reply<JobPage> {
    Ok(Json(app.store.jobs(&filter).await?))
}

/// Add a job
///
/// Only `command` is required. A name that is taken is refused.
#[utoipa::path(post, path = "/jobs", request_body = JobPatch, responses((status = 201, description = "The job", body = Job)))]
pub(super) async fn create_job(State(app): State<Arc<App>>, Body(patch): Body<JobPatch>) -> Made<Job> {
    Ok((StatusCode::CREATED, Json(app.store.create_job(&patch).await?)))
}

/// Read a job, even a deleted one
#[utoipa::path(get, path = "/jobs/{job}", params(PathJob), responses((status = 200, description = "The job", body = Job)))]
pub(super) async fn get_job(PathJob(job): PathJob) -> Json<Job> {
    Json(job)
}

/// Edit a job
///
/// With `version`, the edit is refused with status 409 if the job has changed since.
#[utoipa::path(patch, path = "/jobs/{job}", params(PathJob), request_body = JobPatch,
               responses((status = 200, description = "The job", body = Job)))]
pub(super) async fn update_job(
    State(app): State<Arc<App>>,
    PathJob(job): PathJob,
    Body(patch): Body<JobPatch>,
) -> Reply<Job> {
    Ok(Json(app.store.update_job(job.id, &patch).await?))
}

/// Delete a job softly
#[utoipa::path(delete, path = "/jobs/{job}", params(PathJob), responses((status = 200, description = "The job", body = Job)))]
pub(super) async fn delete_job(State(app): State<Arc<App>>, PathJob(job): PathJob) -> Reply<Job> {
    Ok(Json(app.store.delete_job(job.id).await?))
}

/// Restore a deleted job
#[utoipa::path(post, path = "/jobs/{job}/restore", params(PathJob), responses((status = 200, description = "The job", body = Job)))]
pub(super) async fn restore_job(State(app): State<Arc<App>>, PathJob(job): PathJob) -> Reply<Job> {
    Ok(Json(app.store.restore_job(job.id).await?))
}

/// Pause a job
#[utoipa::path(post, path = "/jobs/{job}/pause", params(PathJob), responses((status = 200, description = "The job", body = Job)))]
pub(super) async fn pause_job(State(app): State<Arc<App>>, PathJob(job): PathJob) -> Reply<Job> {
    Ok(Json(app.store.pause_job(job.id).await?))
}

/// Resume a job
#[utoipa::path(post, path = "/jobs/{job}/resume", params(PathJob), responses((status = 200, description = "The job", body = Job)))]
pub(super) async fn resume_job(State(app): State<Arc<App>>, PathJob(job): PathJob) -> Reply<Job> {
    Ok(Json(app.store.resume_job(job.id).await?))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct ChangeQuery {
    /// The id of the last change on the page before.
    before: Option<i64>,
    /// 50 unless given, and 1000 at most.
    limit: Option<u32>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct ChangePage {
    changes: Vec<JobChange>,
}

/// List who changed what, newest first
#[utoipa::path(get, path = "/jobs/{job}/changes", params(PathJob, ChangeQuery),
               responses((status = 200, description = "A page", body = ChangePage)))]
pub(super) async fn list_changes(
    State(app): State<Arc<App>>,
    PathJob(job): PathJob,
    Query(query): Query<ChangeQuery>,
) -> Reply<ChangePage> {
    Ok(Json(ChangePage { changes: app.store.job_changes(job.id, query.before, query.limit).await? }))
}
