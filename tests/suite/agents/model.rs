//! A scripted model that speaks OpenAI's or Anthropic's format, and refuses requests that break it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router, routing::post};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

pub(super) const KEY: &str = "sk-test-0123456789abcdef";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Api {
    OpenAi,
    Anthropic,
}

pub(super) enum Reply {
    Text(String),
    /// A string in place of the arguments is sent as it is.
    Calls(Vec<(&'static str, Value)>),
    /// It ends at the length limit, in the middle of a call.
    Truncated(&'static str),
    /// With `Retry-After`.
    Status(u16, &'static str),
    /// Worked out from the results of the calls before.
    Given(fn(&[String]) -> Reply),
    Never,
}

pub(super) fn text(text: &str) -> Reply {
    Reply::Text(text.into())
}

pub(super) fn call(tool: &'static str, arguments: Value) -> Reply {
    Reply::Calls(vec![(tool, arguments)])
}

#[derive(Default)]
struct Script {
    replies: VecDeque<Reply>,
    requests: Vec<Value>,
}

pub(super) struct Model {
    api: Api,
    url: String,
    script: Arc<Mutex<Script>>,
    _task: AbortOnDropHandle<std::io::Result<()>>,
}

impl Model {
    pub(super) async fn start(api: Api) -> Self {
        let script = Arc::<Mutex<Script>>::default();
        let shared = Arc::clone(&script);
        let path = if api == Api::OpenAi { "/v1/chat/completions" } else { "/v1/messages" };
        let routes = Router::new()
            .route(path, post(move |headers, Json(request)| answer(api, shared, headers, request)));
        let (url, _task) = serve(routes).await;
        Self { api, url, script, _task }
    }

    pub(super) fn flags(&self) -> Vec<&str> {
        let name = if self.api == Api::OpenAi { "test-model" } else { "claude-test" };
        vec!["--model", name, "--model-url", &self.url, "--model-key", KEY]
    }

    /// Replaces the script, and forgets the requests so far.
    pub(super) fn will(&self, replies: impl IntoIterator<Item = Reply>) {
        *self.script.lock().unwrap() =
            Script { replies: replies.into_iter().collect(), requests: Vec::new() };
    }

    pub(super) fn requests(&self) -> Vec<Value> {
        self.script.lock().unwrap().requests.clone()
    }

    /// Every tool result in the last request.
    pub(super) fn results(&self) -> Vec<String> {
        results(self.requests().last().unwrap()).into_iter().map(|(_, text)| text).collect()
    }

    /// The names of the tools in the last request.
    pub(super) fn tools(&self) -> Vec<String> {
        let name =
            |tool: &Value| tool["name"].as_str().or(tool["function"]["name"].as_str()).unwrap().to_owned();
        self.requests().last().unwrap()["tools"].as_array().unwrap().iter().map(name).collect()
    }
}

/// Serves on a free port of loopback, and returns its URL.
pub(super) async fn serve(routes: Router) -> (String, AbortOnDropHandle<std::io::Result<()>>) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    (url, AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, routes).into_future())))
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// Each message, and each block within one.
fn parts(request: &Value) -> impl Iterator<Item = &Value> {
    items(&request["messages"]).flat_map(|message| {
        [message].into_iter().chain(items(&message["content"])).chain(items(&message["tool_calls"]))
    })
}

/// The call's id and the text of each tool result.
fn results(request: &Value) -> Vec<(Value, String)> {
    let result = |part: &Value| {
        Some((
            part.get("tool_call_id").or(part.get("tool_use_id"))?.clone(),
            part["content"].as_str()?.to_owned(),
        ))
    };
    parts(request).filter_map(result).collect()
}

fn broken_rule(api: Api, headers: &HeaderMap, request: &Value) -> Option<&'static str> {
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let authorized = match api {
        Api::OpenAi => header("authorization") == Some(&format!("Bearer {KEY}")),
        Api::Anthropic => header("x-api-key") == Some(KEY) && header("anthropic-version").is_some(),
    };
    let calls: Vec<_> =
        parts(request).filter(|part| part["type"] == "function" || part["type"] == "tool_use").collect();
    let has_object = |call: &&Value| match call["function"]["arguments"].as_str() {
        Some(text) => serde_json::from_str(text).is_ok_and(|arguments: Value| arguments.is_object()),
        None => call["input"].is_object(),
    };
    let is_object_schema = |tool: &Value| {
        tool.get("input_schema").unwrap_or(&tool["function"]["parameters"])["type"] == "object"
    };
    let rules = [
        (authorized, "the key is missing"),
        (request["max_tokens"].as_u64() > Some(0), "max_tokens is missing"),
        (items(&request["tools"]).all(is_object_schema), "a tool's schema is no object"),
        (calls.iter().all(has_object), "a call's arguments are no object"),
        (
            calls.iter().map(|call| call["id"].clone()).eq(results(request).into_iter().map(|(id, _)| id)),
            "a call has no result",
        ),
    ];
    rules.into_iter().find(|(kept, _)| !kept).map(|(_, rule)| rule)
}

async fn answer(api: Api, script: Arc<Mutex<Script>>, headers: HeaderMap, request: Value) -> Response {
    let refusal =
        |status, message: &str| (status, Json(json!({ "type": "error", "error": { "message": message } })));
    if let Some(rule) = broken_rule(api, &headers, &request) {
        return refusal(StatusCode::BAD_REQUEST, rule).into_response();
    }
    let (turn, reply) = {
        let mut script = script.lock().unwrap();
        script.requests.push(request.clone());
        (script.requests.len(), script.replies.pop_front())
    };
    let reply = match reply {
        Some(Reply::Given(reply)) => {
            reply(&results(&request).into_iter().map(|(_, text)| text).collect::<Vec<_>>())
        }
        reply => reply.unwrap_or(Reply::Status(400, "0")),
    };
    let (text, calls, openai_stop, anthropic_stop) = match reply {
        Reply::Text(text) => (Some(text), Vec::new(), "stop", "end_turn"),
        Reply::Calls(calls) => (None, calls, "tool_calls", "tool_use"),
        Reply::Truncated(tool) => {
            let partial = if api == Api::OpenAi { json!(r#"{"timez"#) } else { json!({}) };
            (Some("Let me".into()), vec![(tool, partial)], "length", "max_tokens")
        }
        Reply::Status(status, wait) => {
            let refusal = refusal(StatusCode::from_u16(status).unwrap(), &format!("no, {KEY}"));
            return ([("retry-after", wait)], refusal).into_response();
        }
        Reply::Given(_) | Reply::Never => std::future::pending().await,
    };
    let calls = calls
        .into_iter()
        .enumerate()
        .map(|(n, (name, arguments))| (format!("call_{turn}_{n}"), name, arguments));
    Json(match api {
        Api::OpenAi => {
            let calls = calls.map(|(id, name, arguments)| {
                let arguments = arguments.as_str().map_or(arguments.to_string(), str::to_owned);
                json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } })
            });
            let calls = Some(calls.collect::<Vec<_>>()).filter(|calls| !calls.is_empty());
            let message = json!({ "role": "assistant", "content": text, "tool_calls": calls });
            json!({
                "id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": request["model"],
                "choices": [{ "index": 0, "message": message, "finish_reason": openai_stop }],
                "usage": { "prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110 },
            })
        }
        Api::Anthropic => {
            let calls = calls.map(|(id, name, input)| json!({ "type": "tool_use", "id": id, "name": name, "input": input }));
            let content: Value = text.map(|text| json!({ "type": "text", "text": text })).into_iter().chain(calls).collect();
            json!({
                "id": "msg_1", "type": "message", "role": "assistant", "model": request["model"], "content": content,
                "stop_reason": anthropic_stop, "stop_sequence": null, "usage": { "input_tokens": 100, "output_tokens": 10 },
            })
        }
    })
    .into_response()
}
