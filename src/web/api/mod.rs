//! The JSON API: thin handlers over the queries that every front end shares.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Json, Router};

use super::problem::{self, Problem};
use super::{Access, App, feed};

mod extract;
mod jobs;
mod openapi;
mod preview;
mod repair;
mod runs;
mod status;

type Reply<T> = Result<Json<T>, Problem>;
type Made<T> = Result<(StatusCode, Json<T>), Problem>;

pub(super) fn routes() -> Router<Arc<App>> {
    Router::new()
        .route("/jobs", get(jobs::list_jobs).post(jobs::create_job))
        .route("/jobs/{job}", get(jobs::get_job).patch(jobs::update_job).delete(jobs::delete_job))
        .route("/jobs/{job}/pause", post(jobs::pause_job))
        .route("/jobs/{job}/resume", post(jobs::resume_job))
        .route("/jobs/{job}/restore", post(jobs::restore_job))
        .route("/jobs/{job}/run", post(runs::run_now))
        .route("/jobs/{job}/changes", get(jobs::list_changes))
        .route("/jobs/{job}/why", get(repair::explain))
        .route("/jobs/{job}/gaps", get(repair::list_gaps))
        .route("/jobs/{job}/backfills", get(repair::list_backfills).post(repair::start_backfill))
        .route("/backfills/{id}", get(repair::get_backfill))
        .route("/backfills/{id}/cancel", post(repair::cancel_backfill))
        .route("/runs", get(runs::list_runs))
        .route("/runs/{id}", get(runs::get_run))
        .route("/runs/{id}/cancel", post(runs::cancel_run))
        .route("/runs/{id}/retry", post(runs::retry_run))
        .route("/outcomes", get(runs::list_outcomes))
        .route("/preview", get(preview::preview))
        .route("/choices", get(status::get_choices))
        .route("/session", get(status::get_session))
        .route("/status", get(status::get_status))
        .route("/pause-all", post(status::pause_all))
        .route("/resume-all", post(status::resume_all))
        .route("/events", get(feed::events))
        .route("/openapi.json", get(openapi::document))
        .method_not_allowed_fallback(problem::wrong_method)
        .layer(from_fn(require_full_access_to_act))
}

async fn require_full_access_to_act(
    Extension(access): Extension<Access>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    if access == Access::ReadOnly && !request.method().is_safe() {
        return Err(
            Problem::new(StatusCode::FORBIDDEN, "this token is read-only").hint("Use PGCHIME_TOKEN to act.")
        );
    }
    Ok(next.run(request).await)
}
