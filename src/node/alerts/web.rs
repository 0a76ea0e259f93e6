//! Calls a web hook or a monitor, whose URL and headers may hold secrets.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use percent_encoding::percent_decode_str;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderName, HeaderValue};
use reqwest::{Method, Request, Url};

use crate::kinds::secrets::{Piece, Secrets, pieces};
use crate::node::kind_settings::KindSettings;
use crate::store::Endpoint;

const TIMEOUT: Duration = Duration::from_secs(15);

/// `message` is an idempotency key and a body. An error has no secret in it, and no more of the URL than its host.
pub(super) async fn call(
    settings: &KindSettings,
    endpoint: &Endpoint,
    method: Method,
    message: Option<(&str, serde_json::Value)>,
) -> Result<(), String> {
    let mut used = Vec::new();
    let request = build(&settings.secrets, &mut used, endpoint, method, message).await?;
    // A redirect may turn a POST into a GET, which would succeed and deliver nothing.
    let keeps_message = |next: &Request| match (next.body().is_some(), next.method() == Method::GET) {
        (false, true) if next.headers().contains_key("idempotency-key") => {
            Err("the server redirected in a way that would drop the message. Use the final URL.".to_owned())
        }
        _ => Ok(()),
    };
    let error = match tokio::time::timeout(TIMEOUT, settings.http.send(request, keeps_message)).await {
        Ok(Ok(response)) if response.status().is_success() => return Ok(()),
        Ok(Ok(response)) => format!("the server answered {}", response.status()),
        Ok(Err(error)) => error,
        Err(_) => format!("no answer within {TIMEOUT:?}"),
    };
    Err(used.iter().fold(error, |error, secret| error.replace(secret, "[redacted]")))
}

async fn build(
    secrets: &Secrets,
    used: &mut Vec<String>,
    endpoint: &Endpoint,
    method: Method,
    message: Option<(&str, serde_json::Value)>,
) -> Result<Request, String> {
    let url = expand(secrets, used, &endpoint.url).await?;
    let mut request =
        Request::new(method, Url::parse(&url).map_err(|error| format!("the URL is not valid: {error}"))?);
    if let Some(login) = basic_login(request.url()) {
        request.headers_mut().insert(AUTHORIZATION, login);
    }
    if let Some((key, body)) = message {
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        request
            .headers_mut()
            .insert("idempotency-key", key.parse().map_err(|_| "the alert's key is not valid")?);
        *request.body_mut() = Some(body.to_string().into());
    }
    for (name, value) in &endpoint.headers {
        let invalid = || format!("the header \"{name}\" is not valid");
        let mut value = HeaderValue::try_from(expand(secrets, used, value).await?).map_err(|_| invalid())?;
        value.set_sensitive(true);
        request.headers_mut().insert(HeaderName::try_from(name).map_err(|_| invalid())?, value);
    }
    Ok(request)
}

/// From a `user:password@` in the URL.
fn basic_login(url: &Url) -> Option<HeaderValue> {
    let login = Some(format!("{}:{}", url.username(), url.password().unwrap_or_default()))
        .filter(|login| login != ":")?;
    format!("Basic {}", STANDARD.encode(percent_decode_str(&login).collect::<Vec<_>>())).try_into().ok()
}

async fn expand(secrets: &Secrets, used: &mut Vec<String>, text: &str) -> Result<String, String> {
    let mut expanded = String::new();
    for piece in pieces(text)? {
        match piece {
            Piece::Text(text) => expanded += text,
            Piece::Secret(name) => {
                let value = secrets.read(name).await?;
                expanded += &value;
                used.push(value);
            }
        }
    }
    Ok(expanded)
}
