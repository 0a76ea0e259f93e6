use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use serde::Serialize;
use utoipa::ToSchema;

use super::{Access, App, Reply};
use crate::store::overview::{Choices, Status};

/// Read the live nodes, the global version and the latest edits
#[utoipa::path(get, path = "/status", responses((status = 200, description = "The status", body = Status)))]
pub(super) async fn get_status(State(app): State<Arc<App>>) -> Reply<Status> {
    Ok(Json(app.store.status().await?))
}

/// Stop all firing
#[utoipa::path(post, path = "/pause-all", responses((status = 200, description = "The status", body = Status)))]
pub(super) async fn pause_all(State(app): State<Arc<App>>) -> Reply<Status> {
    app.store.set_all_paused(true).await?;
    get_status(State(app)).await
}

/// Let firing go on
#[utoipa::path(post, path = "/resume-all", responses((status = 200, description = "The status", body = Status)))]
pub(super) async fn resume_all(State(app): State<Arc<App>>) -> Reply<Status> {
    app.store.set_all_paused(false).await?;
    get_status(State(app)).await
}

/// List the handlers, labels, groups and options that a job may name
#[utoipa::path(get, path = "/choices", responses((status = 200, description = "The choices", body = Choices)))]
pub(super) async fn get_choices(State(app): State<Arc<App>>) -> Reply<Choices> {
    Ok(Json(app.store.choices().await?))
}

#[derive(Serialize, ToSchema)]
pub(super) struct Session {
    read_only: bool,
}

/// Learn what this token may do
#[utoipa::path(get, path = "/session", responses((status = 200, description = "Its access", body = Session)))]
pub(super) async fn get_session(Extension(access): Extension<Access>) -> Json<Session> {
    Json(Session { read_only: access == Access::ReadOnly })
}
