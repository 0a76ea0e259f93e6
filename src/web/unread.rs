//! Lets a client finish sending a request that is refused, so that it gets to read the refusal.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::EXPECT;
use axum::middleware::Next;
use axum::response::Response;
use futures::{StreamExt, stream};

const PATIENCE: Duration = Duration::from_secs(10);

/// Closing a socket with input unread resets it, and the client sees a broken pipe in place of the 413 or 401.
pub(super) async fn discard(request: Request, next: Next) -> Response {
    // Such a client listens before it sends, and reading would ask it to go ahead.
    if request.headers().contains_key(EXPECT) {
        return next.run(request).await;
    }
    let (parts, body) = request.into_parts();
    let shared = Arc::new(Mutex::new(body.into_data_stream().fuse()));
    let chunks = || {
        let shared = Arc::clone(&shared);
        stream::poll_fn(move |cx| shared.lock().unwrap_or_else(PoisonError::into_inner).poll_next_unpin(cx))
    };
    let response = next.run(Request::from_parts(parts, Body::from_stream(chunks()))).await;
    if response.status().is_client_error() {
        let _ = tokio::time::timeout(PATIENCE, chunks().all(async |chunk| chunk.is_ok())).await;
    }
    response
}
