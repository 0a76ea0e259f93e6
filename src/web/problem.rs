//! What a request that fails is told.

use axum::Json;
use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use super::MAX_BODY_BYTES;
use crate::store::{ErrorKind, RequestError};

/// Why a request failed.
#[derive(Debug, Serialize, utoipa::ToSchema)]
pub(super) struct Problem {
    #[serde(skip)]
    status: StatusCode,
    /// The value and the rule that it breaks.
    error: String,
    /// How to fix it.
    #[serde(skip_serializing_if = "Option::is_none")]
    hint: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    kind: Option<ErrorKind>,
    /// The field at fault.
    #[serde(skip_serializing_if = "Option::is_none")]
    column: Option<String>,
}

impl Problem {
    pub(super) fn new(status: StatusCode, error: impl Into<String>) -> Self {
        Self { status, error: error.into(), hint: None, kind: None, column: None }
    }

    pub(super) fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }
}

impl From<RequestError> for Problem {
    fn from(RequestError { kind, message, hint, column }: RequestError) -> Self {
        let status = match kind {
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::StaleVersion | ErrorKind::NameTaken | ErrorKind::Conflict => StatusCode::CONFLICT,
            ErrorKind::Invalid => StatusCode::UNPROCESSABLE_ENTITY,
            ErrorKind::Denied => StatusCode::FORBIDDEN,
            ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self { status, error: message, hint, kind: Some(kind), column }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.status, Json(self)).into_response()
    }
}

pub(super) async fn no_such_path(uri: Uri) -> Problem {
    Problem::new(StatusCode::NOT_FOUND, format!("there is nothing at {}", uri.path()))
        .hint("/api/openapi.json lists the paths.")
}

pub(super) async fn wrong_method(uri: Uri) -> Problem {
    Problem::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take this method", uri.path()))
        .hint("The Allow header lists those that it takes.")
}

/// The framework refuses malformed requests in plain text. This gives those refusals the form of all others.
pub(super) async fn as_json(response: Response) -> Response {
    let status = response.status();
    let content_type = response.headers().get(header::CONTENT_TYPE);
    if status == StatusCode::PAYLOAD_TOO_LARGE {
        let problem =
            Problem::new(status, format!("the body is above the limit of {} MiB", MAX_BODY_BYTES >> 20));
        return problem.hint("Keep the data in a table of your own, and pass its key.").into_response();
    } else if !status.is_client_error()
        || !content_type.is_some_and(|value| value.as_bytes().starts_with(b"text/plain"))
    {
        return response;
    }
    let text = axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    Problem::new(status, &text[..text.floor_char_boundary(1000)]).into_response()
}
