//! The `http` tool: hosts that the node allows, and that the job's owner was granted.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use futures::future::BoxFuture;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, Request, Url};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::conversation::MAX_TEXT_BYTES;
use super::settings::tidy;
use crate::connect::http::{Http, read_body};
use crate::kinds::Run;
use crate::store::Grant;
use crate::tools::{ToolResult, ToolSpec, Toolset, cut, read_arguments};

const TIMEOUT: Duration = Duration::from_secs(60);
const METHODS: [Method; 6] =
    [Method::GET, Method::HEAD, Method::POST, Method::PUT, Method::PATCH, Method::DELETE];

/// The values of `--agent-http-host`, checked.
pub(super) fn allowed_hosts(given: &[String]) -> Result<Vec<String>, String> {
    let hosts = tidy(given);
    let is_host =
        |host: &str| !host.contains(['/', '*', '@']) && Url::parse(&format!("http://{host}")).is_ok();
    match hosts.iter().find(|host| !is_host(host.strip_prefix("*.").unwrap_or(host))) {
        Some(host) => Err(format!(
            "--agent-http-host {host:?} is not valid. Write api.example.com, api.example.com:8443 or *.example.com."
        )),
        None => Ok(hosts),
    }
}

pub(super) struct HttpTool<'a> {
    pub http: &'a Http,
    pub hosts: &'a [String],
    pub run: &'a Run,
    pub changes: AtomicU32,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Arguments {
    /// The whole URL, starting with https:// or http://.
    url: String,
    /// GET (the default), HEAD, POST, PUT, PATCH or DELETE.
    method: Option<String>,
    /// The text to send. JSON is sent as application/json, and anything else as text/plain.
    #[schemars(with = "Option<String>")]
    body: Option<Value>,
}

impl HttpTool<'_> {
    fn request(&self, Arguments { url, method, body }: Arguments) -> ToolResult<Request> {
        let url = Url::parse(url.trim())
            .map_err(|error| format!("url: {:?} is not valid: {error}.", cut(&url, 200)))?;
        let method = method.as_deref().unwrap_or("GET").trim();
        let method = (METHODS.into_iter().find(|known| known.as_str().eq_ignore_ascii_case(method)))
            .ok_or(format!("method: {:?} is not known. Use one of {METHODS:?}.", cut(method, 100)))?;
        let mut request = Request::new(method, url);
        if !request.method().is_safe() {
            let key = format!(
                "{}-{}",
                self.run.started.context.idempotency_key,
                self.changes.fetch_add(1, Relaxed)
            );
            request.headers_mut().insert("idempotency-key", key.parse()?);
        }
        if let Some(body) = body {
            let body = body.as_str().map_or(body.to_string(), str::to_owned);
            let is_json = serde_json::from_str::<serde::de::IgnoredAny>(&body).is_ok();
            let content_type = if is_json { "application/json" } else { "text/plain; charset=utf-8" };
            request.headers_mut().insert(CONTENT_TYPE, content_type.parse()?);
            *request.body_mut() = Some(body.into());
        }
        Ok(request)
    }

    fn permit(&self, url: &Url) -> Result<(), String> {
        if !Grant::of_hosts(self.hosts).allows_url(url) {
            let (origin, hosts) = (url.origin().ascii_serialization(), self.hosts.join(", "));
            return Err(format!("{origin} is not allowed. The allowed hosts are: {hosts}."));
        }
        self.run.permit_url(url)
    }

    async fn fetch(&self, request: Request) -> ToolResult {
        let response = self.http.send(request, |request| self.permit(request.url())).await?;
        let (status, mut body) = (response.status(), Vec::new());
        // More than the model gets, so that the later cut says that there was more.
        read_body(response, 4 * MAX_TEXT_BYTES, |chunk| body.extend(chunk)).await?;
        let text = format!("HTTP {status}\n\n{}", String::from_utf8_lossy(&body));
        if status.is_success() { Ok(text) } else { Err(text.into()) }
    }
}

impl Toolset for HttpTool<'_> {
    fn specs(&self) -> Vec<ToolSpec> {
        let hosts = self.hosts.join(", ");
        let description = format!(
            "Makes an HTTP request, and returns the status and the body. The only allowed hosts are: {hosts}."
        );
        vec![ToolSpec::of::<Arguments>("http", description)]
    }

    fn call<'a>(&'a self, _: &'a str, arguments: Map<String, Value>) -> BoxFuture<'a, ToolResult> {
        Box::pin(async move {
            let request = self.request(read_arguments(arguments)?)?;
            let result = tokio::time::timeout(TIMEOUT, self.fetch(request)).await;
            result.map_err(|_| format!("the server did not answer within {TIMEOUT:?}"))?
        })
    }
}
