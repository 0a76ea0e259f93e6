//! What an orchestrator asks.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;

use super::App;

/// An outage of the database does not count, because a restart would not cure it.
pub(super) async fn alive(State(app): State<Arc<App>>) -> (StatusCode, String) {
    answer(app.closing.is_cancelled().then(|| "stopped".into()))
}

pub(super) async fn ready(State(app): State<Arc<App>>) -> (StatusCode, String) {
    answer(match &app.node {
        Some(node) => node.health().not_ready,
        None => app.store.query("SELECT chime.all_paused()", &[]).await.err().map(|_| "no database".into()),
    })
}

fn answer(trouble: Option<String>) -> (StatusCode, String) {
    trouble.map_or((StatusCode::OK, "ok\n".into()), |reason| (StatusCode::SERVICE_UNAVAILABLE, reason + "\n"))
}
