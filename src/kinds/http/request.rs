//! Turns a job into its request. A secret is encoded for the place where it stands, so it stays a value.

use std::fmt::Write;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use reqwest::header::{
    ACCEPT, AUTHORIZATION, CONTENT_TYPE, HOST, HeaderMap, HeaderName, HeaderValue, USER_AGENT,
};
use reqwest::{Method, Request, Url};
use ring::hmac;

use super::Options;
use crate::kinds::redactor::{URL_COMPONENT, json_escaped};
use crate::kinds::{Failure, Run, plain_text};

const URL_PATH: &AsciiSet = &URL_COMPONENT.remove(b'/').remove(b':');
const HEADER_TEXT: &AsciiSet = &CONTROLS.add(b'%');
/// Servers commonly refuse a header of 8 KiB.
const LONGEST_ARGS_HEADER: usize = 4096;

/// Also returns whether the body holds a secret.
pub(super) async fn build(run: &Run, options: &Options) -> Result<(Request, bool), Failure> {
    let method = options.method.as_deref().unwrap_or("POST").trim().to_ascii_uppercase();
    let method: Method =
        method.parse().map_err(|_| Failure::new(format!("\"{method}\" is no HTTP method")))?;
    let mut headers = HeaderMap::new();
    let url = url(run, &mut headers).await?;
    for (name, value) in &options.headers {
        let value = run.expand(&plain_text(value)).await?;
        add_header(&mut headers, name.trim(), value.trim())?;
    }
    // It would reach another site behind a granted address.
    if run.grant().is_some() && headers.contains_key(HOST) {
        return Err(Failure::new("the header Host is for admins' jobs"));
    }

    let args_as_body = options.body.is_none() && matches!(method, Method::POST | Method::PUT | Method::PATCH);
    let (body, body_is_secret) = match &options.body {
        Some(written) => {
            let is_text = written.get().starts_with('"');
            let default = if is_text { "text/plain; charset=utf-8" } else { "application/json" };
            let content_type = headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static(default));
            let content_type = String::from_utf8_lossy(content_type.as_bytes()).to_lowercase();
            let written = plain_text(written);
            let encode = |_: &str, secret: String| match content_type.as_str() {
                kind if !is_text || kind.contains("json") => json_escaped(&secret),
                kind if kind.contains("urlencoded") => {
                    utf8_percent_encode(&secret, URL_COMPONENT).to_string()
                }
                _ => secret,
            };
            let body = run.expand_with(&written, encode).await?;
            let is_secret = body != written;
            (Some(body), is_secret)
        }
        None if args_as_body => {
            headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
            (Some(run.started.context.args.get().to_owned()), false)
        }
        None => (None, false),
    };
    if let Some(secret) = &options.signing_secret {
        sign(run, &run.expand(secret).await?, body.as_deref().unwrap_or(""), &mut headers)?;
    }
    // Any header of the job's may be a credential, whatever it is called.
    for (name, value) in &mut headers {
        value.set_sensitive(![ACCEPT, CONTENT_TYPE, USER_AGENT].contains(name));
    }
    add_context(run, args_as_body, &mut headers)?;

    let mut request = Request::new(method, url);
    *request.headers_mut() = headers;
    *request.body_mut() = body.map(Into::into);
    Ok((request, body_is_secret))
}

/// Moves a user and password from the URL to a header.
async fn url(run: &Run, headers: &mut HeaderMap) -> Result<Url, Failure> {
    let written = run.started.command.trim();
    let encode = |before: &str, secret: String| {
        let authority_on = before.split_once("://").map(|(_, rest)| rest);
        let has_login = || written.split('/').nth(2).is_some_and(|authority| authority.contains('@'));
        let set = match authority_on {
            Some(rest) if rest.contains(['?', '#']) => URL_COMPONENT,
            Some(rest) if rest.contains('/') => URL_PATH,
            Some(rest) if !rest.contains('@') && has_login() => URL_COMPONENT,
            // The URL's beginning, its host or its port.
            _ => return secret.trim().to_owned(),
        };
        utf8_percent_encode(&secret, set).to_string()
    };
    let mut url = Url::parse(&run.expand_with(written, encode).await?)
        .map_err(|error| Failure::new(format!("the command is no valid URL: {error}")))?;
    if written.starts_with('$') {
        // A web hook's token is a part of its secret URL, and servers echo such parts.
        let parts = url.path().split('/').chain(url.query().unwrap_or("").split(['&', '=']));
        parts.filter(|part| part.len() >= 12).for_each(|part| run.hide(part));
    }
    if !url.username().is_empty() || url.password().is_some() {
        let decoded = |part| percent_decode_str(part).decode_utf8_lossy();
        let password = decoded(url.password().unwrap_or(""));
        let login = format!("{}:{password}", decoded(url.username()));
        run.hide(&password);
        run.hide(&login);
        add_header(headers, AUTHORIZATION.as_str(), &format!("Basic {}", STANDARD.encode(login)))?;
        let _ = (url.set_username(""), url.set_password(None));
    }
    Ok(url)
}

fn add_header(headers: &mut HeaderMap, name: &str, value: &str) -> Result<(), Failure> {
    let parsed: HeaderName =
        name.parse().map_err(|_| Failure::new(format!("\"{name}\" is no header name")))?;
    let value = HeaderValue::from_str(value).map_err(|_| {
        Failure::new(format!("the header {name} has a line break or another control character in its value"))
    })?;
    headers.try_insert(parsed, value).map(drop).map_err(|_| Failure::new("the job has too many headers"))
}

fn add_context(run: &Run, args_as_body: bool, headers: &mut HeaderMap) -> Result<(), Failure> {
    for (field, value) in run.context_fields() {
        let value = match field {
            _ if value.is_empty() => continue,
            "job_name" => utf8_percent_encode(&value, HEADER_TEXT).to_string(),
            "args" => ascii_json(&value),
            _ => value,
        };
        match field {
            "idempotency_key" => add_header(headers, "idempotency-key", &value)?,
            "args" if value.len() > LONGEST_ARGS_HEADER && args_as_body => {}
            "args" if value.len() > LONGEST_ARGS_HEADER => {
                return Err(Failure::new(format!(
                    "args has {} bytes, above the 4 KiB that fit a header. \
                     Use POST without \"body\", which sends args as the body.",
                    value.len()
                )));
            }
            _ => add_header(headers, &format!("chime-{}", field.replace('_', "-")), &value)?,
        }
    }
    Ok(())
}

/// The same JSON in the characters that every server accepts in a header.
fn ascii_json(json: &str) -> String {
    json.encode_utf16().fold(String::new(), |mut text, unit| {
        match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => text.push(byte.into()),
            _ => drop(write!(text, "\\u{unit:04x}")),
        }
        text
    })
}

/// By Standard Webhooks. Several keys, apart by spaces, give a signature each: for rotating one.
fn sign(run: &Run, keys: &str, body: &str, headers: &mut HeaderMap) -> Result<(), Failure> {
    let (id, now) = (&run.started.context.idempotency_key, run.started.started_at.timestamp());
    let signature = |key: &str| {
        let key = key.trim_start_matches("whsec_").trim_end_matches('=');
        run.hide(key);
        let key = STANDARD_NO_PAD.decode(key).map_err(|_| {
            Failure::new("signing_secret is no Standard Webhooks key, which is whsec_ and then base64")
        })?;
        let tag =
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), format!("{id}.{now}.{body}").as_bytes());
        Ok(format!("v1,{}", STANDARD.encode(tag)))
    };
    let signatures = keys.split_whitespace().map(signature).collect::<Result<Vec<_>, Failure>>()?;
    add_header(headers, "webhook-id", id)?;
    add_header(headers, "webhook-timestamp", &now.to_string())?;
    add_header(headers, "webhook-signature", &signatures.join(" "))
}
