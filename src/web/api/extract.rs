//! The parts of a request that several handlers take.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use serde::de::DeserializeOwned;

use super::App;
use crate::store::{Answer, ErrorKind, Job, RequestError, Store};
use crate::web::problem::Problem;

/// A JSON body. An empty one counts as `{}`.
pub(super) struct Body<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Body<T> {
    type Rejection = Response;

    async fn from_request(request: Request, state: &S) -> Result<Self, Response> {
        let bytes = Bytes::from_request(request, state).await.map_err(IntoResponse::into_response)?;
        let text = if bytes.trim_ascii().is_empty() { b"{}".as_slice() } else { &bytes };
        Json::from_bytes(text).map(|Json(value)| Self(value)).map_err(IntoResponse::into_response)
    }
}

/// The job that the path names.
pub(super) struct PathJob(pub Job);

impl utoipa::IntoParams for PathJob {
    fn into_params(
        _: impl Fn() -> Option<utoipa::openapi::path::ParameterIn>,
    ) -> Vec<utoipa::openapi::path::Parameter> {
        JobKey::into_params(|| None)
    }
}

#[derive(serde::Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Path)]
struct JobKey {
    /// A name or an id. Where a number is one job's name and another's id, write `name:7` or `id:7`.
    job: String,
}

impl FromRequestParts<Arc<App>> for PathJob {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, Response> {
        let Path(JobKey { job }) =
            Path::from_request_parts(parts, app).await.map_err(IntoResponse::into_response)?;
        find(&app.store, &job).await.map(Self).map_err(|error| Problem::from(error).into_response())
    }
}

async fn find(store: &Store, key: &str) -> Answer<Job> {
    if let Some(id) = key.strip_prefix("id:").and_then(|id| id.parse::<i64>().ok()) {
        return store.job(id).await;
    }
    let Ok(id) = key.parse::<i64>() else { return store.job(key.strip_prefix("name:").unwrap_or(key)).await };
    match (store.job(id).await, store.job(key).await) {
        (Ok(numbered), Ok(named)) if numbered.id != named.id => {
            let message = format!("{key} is the name of one job and the id of another");
            Err(RequestError::new(ErrorKind::Conflict, message)
                .hint(format!("Write name:{key} or id:{key}.")))
        }
        (Err(error), _) | (_, Err(error)) if error.kind != ErrorKind::NotFound => Err(error),
        (Err(_), Ok(named)) => Ok(named),
        (numbered, _) => numbered,
    }
}

/// The items of a parameter such as `status=failed,lost`.
pub(super) fn list<T>(
    column: &str,
    text: &str,
    rule: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Answer<Vec<T>> {
    let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
    let refuse = |item: &str| RequestError::invalid(column, format!("{item:?} is not known")).hint(rule);
    items.map(|item| parse(&item.to_lowercase()).ok_or_else(|| refuse(item))).collect()
}
