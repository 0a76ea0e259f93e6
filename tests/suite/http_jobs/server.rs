//! A web server that records its requests, and answers as the path asks.

use std::sync::{Arc, Mutex};

use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone)]
pub(crate) struct Received {
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub body: String,
}

impl Received {
    pub(crate) fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }
}

type Log = Arc<Mutex<Vec<Received>>>;

pub(crate) struct WebServer {
    /// With the port.
    pub host: String,
    pub url: String,
    log: Log,
    _task: AbortOnDropHandle<std::io::Result<()>>,
}

impl WebServer {
    pub(crate) async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (host, log) = (listener.local_addr().unwrap().to_string(), Log::default());
        let app = axum::Router::new().fallback(answer).with_state(Arc::clone(&log));
        let task = AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, app).into_future()));
        Self { url: format!("http://{host}"), host, log, _task: task }
    }

    pub(crate) fn received(&self) -> Vec<Received> {
        self.log.lock().unwrap().clone()
    }

    pub(crate) fn last(&self) -> Received {
        self.received().pop().expect("no request arrived")
    }
}

async fn answer(
    State(log): State<Log>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: String,
) -> Response {
    let echo = format!("{uri} {headers:?} {body}");
    log.lock().unwrap().push(Received { method, uri: uri.clone(), headers, body });
    let status = |code: &str| code.parse::<StatusCode>().unwrap();
    match uri.path().split('/').collect::<Vec<_>>()[1..] {
        ["echo", ..] => (StatusCode::BAD_REQUEST, echo).into_response(),
        ["status", code] => (status(code), "as asked").into_response(),
        ["redirect", code] => {
            (status(code), [("location", uri.query().unwrap_or(uri.path()))]).into_response()
        }
        ["busy"] => (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1800")]).into_response(),
        ["third-time"] if log.lock().unwrap().len() < 3 => StatusCode::SERVICE_UNAVAILABLE.into_response(),
        ["silent"] => std::future::pending().await,
        ["endless"] => {
            let chunk = Bytes::from(b"\0\xff binary ".repeat(1000));
            Body::from_stream(futures::stream::repeat_with(move || std::io::Result::Ok(chunk.clone())))
                .into_response()
        }
        _ => "done".into_response(),
    }
}
