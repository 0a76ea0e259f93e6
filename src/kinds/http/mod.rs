//! The `http` kind.

use std::collections::BTreeMap;
use std::time::Duration;

use chrono::{DateTime, Utc};
use futures::future::BoxFuture;
use reqwest::header::{DATE, HeaderMap, RETRY_AFTER};
use reqwest::{Request, StatusCode};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Failure, Kind, Run, Success};
use crate::connect::http::{Http, read_body, same_party};

mod request;

/// How much of a response is read. The output keeps less.
const BODY_LIMIT: usize = 1024 * 1024;
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(86_400);

pub(crate) struct HttpKind(pub Http);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    method: Option<String>,
    headers: BTreeMap<String, Box<RawValue>>,
    /// As text, so that large numbers arrive unrounded.
    body: Option<Box<RawValue>>,
    accepted_statuses: Option<Value>,
    follow_redirects: Option<bool>,
    signing_secret: Option<String>,
}

impl Kind for HttpKind {
    fn run<'a>(&'a self, run: &'a Run) -> BoxFuture<'a, Result<Success, Failure>> {
        Box::pin(async move {
            let options: Options = run.options()?;
            let (request, body_is_secret) = request::build(run, &options).await?;
            let first = request.url().clone();
            let permit = |request: &Request| {
                if body_is_secret && request.body().is_some() && !same_party(&first, request.url()) {
                    return Err("the server redirected to another host, and the body holds a secret. \
                                If that host is right, put it in the URL."
                        .into());
                }
                run.permit_url(request.url())
            };
            let response = if options.follows_redirects() {
                self.0.send(request, permit).await
            } else {
                permit(&request).map_err(Failure::new)?;
                self.0.send_once(request).await
            };
            let response = response.map_err(Failure::new)?;

            let (status, retry_after) = (response.status(), retry_after(response.headers()));
            let status_line = format!("HTTP {} {}", status.as_u16(), status.canonical_reason().unwrap_or(""));
            let status_line = status_line.trim_end();
            let redirected = if *response.url() == first { "" } else { ", after a redirect" };
            run.output.line(&format!("{status_line}{redirected}"));
            let read = read_body(response, BODY_LIMIT, |bytes| run.output.write(bytes)).await;
            if read != Ok(true) {
                run.output.cut();
                run.output.line("\n[the rest of the response was not read]");
            }
            let error = if options.accepts(status) { read.err() } else { Some(status_line.to_owned()) };
            error.map_or(Ok(Success::Done), |error| Err(Failure { retry_after, ..Failure::new(error) }))
        })
    }

    fn default_timeout(&self) -> Option<Duration> {
        Some(Duration::from_secs(60))
    }
}

impl Options {
    /// Each as three characters, where `x` stands for any digit.
    fn accepted(&self) -> Vec<String> {
        let pattern =
            |item: &Value| item.as_str().map_or(item.to_string(), |text| text.trim().to_lowercase());
        match &self.accepted_statuses {
            None => vec!["2xx".into()],
            Some(Value::Array(items)) => items.iter().map(pattern).collect(),
            Some(item) => vec![pattern(item)],
        }
    }

    fn accepts(&self, status: StatusCode) -> bool {
        self.accepted().iter().any(|pattern| status.as_str().starts_with(pattern.trim_end_matches('x')))
    }

    /// A job that accepts a redirect's status would never see one if it were followed.
    fn follows_redirects(&self) -> bool {
        self.follow_redirects
            .unwrap_or_else(|| !self.accepted().iter().any(|pattern| pattern.starts_with('3')))
    }
}

/// A date counts from the server's own `Date`, so that the node's clock does not matter.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok().map(str::trim);
    let date = |name| DateTime::parse_from_rfc2822(text(name)?).ok().map(|time| time.to_utc());
    let wait = match text(RETRY_AFTER)?.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => (date(RETRY_AFTER)? - date(DATE).unwrap_or_else(Utc::now)).to_std().ok()?,
    };
    Some(wait.min(LONGEST_RETRY_AFTER))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_takes_seconds_or_a_date_and_is_bounded() {
        for (value, seconds) in [
            (" 120", Some(120)),
            ("Sun, 06 Nov 1994 08:50:00 GMT", Some(23)),
            ("Sun, 06 Nov 1994 08:00:00 GMT", None),
            ("9999999999999999", Some(86_400)),
            ("-1", None),
            ("soon", None),
        ] {
            let headers = [(RETRY_AFTER, value), (DATE, "Sun, 06 Nov 1994 08:49:37 GMT")];
            let headers = headers.into_iter().map(|(name, value)| (name, value.parse().unwrap())).collect();
            assert_eq!(retry_after(&headers), seconds.map(Duration::from_secs), "{value}");
        }
    }
}
