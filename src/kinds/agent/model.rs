//! One request to the model, with the retries and the repairs that real endpoints need.

use std::time::Duration;

use genai::adapter::AdapterKind;
use genai::chat::{
    ChatOptions, ChatRequest, ChatResponse, ContentPart, MessageContent, StopReason, ToolCall,
};
use genai::resolver::{AuthData, Endpoint};
use genai::{ModelIden, ServiceTarget, webc};
use serde_json::{Value, json};
use url::Url;

use super::settings::{ModelSettings, given};
use crate::connect::http::{Http, root_cause};
use crate::kinds::Failure;
use crate::tools::cut;

const TRIES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// A longer `Retry-After` is left to the job's next attempt, which holds no place while it waits.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const TIMEOUT: Duration = Duration::from_secs(600);
/// A shorter key is a placeholder for a local server, and redacting it would garble ordinary words.
const SHORTEST_REAL_KEY: usize = 12;

pub(crate) struct Model {
    pub(super) name: String,
    pub(super) max_turns: u32,
    pub(super) max_tokens: u32,
    reply_tokens: u32,
    api: AdapterKind,
    url: Url,
    key: String,
    http: Http,
}

pub(super) struct Reply {
    /// Text, reasoning and tool calls. Arguments that were no JSON are a string.
    pub content: MessageContent,
    pub reasoning: Option<String>,
    pub stop: Option<StopReason>,
    pub input_tokens: Option<i64>,
    pub output_tokens: Option<i64>,
}

impl Model {
    /// `None` without a name.
    pub(crate) fn new(settings: &ModelSettings, http: Http) -> Result<Option<Self>, String> {
        let name = settings.name.trim();
        if name.is_empty() {
            return Ok(None);
        }
        let usual_api = if name.to_lowercase().starts_with("claude") { "anthropic" } else { "openai" };
        let (api, own_url, key_variable) = match &*given(&settings.api).unwrap_or(usual_api).to_lowercase() {
            "openai" => (AdapterKind::OpenAI, "https://api.openai.com", "OPENAI_API_KEY"),
            "anthropic" => (AdapterKind::Anthropic, "https://api.anthropic.com", "ANTHROPIC_API_KEY"),
            other => return Err(format!("--model-api {other:?} is not known. Use openai or anthropic.")),
        };
        let key = match (given(&settings.key), given(&settings.url)) {
            (Some(key), _) => key.to_owned(),
            // The provider's key never goes to another endpoint unasked.
            (None, Some(_)) => "none".into(),
            (None, None) => given(&std::env::var(key_variable).ok()).map(str::to_owned).ok_or(format!(
                "the model {name:?} needs a key or an endpoint. Set --model-key (or {key_variable}) for the \
                 provider, or --model-url for another server."
            ))?,
        };
        let at_least_one = |flag: &str, value: Option<u32>, default| match value.unwrap_or(default) {
            0 => Err(format!("{flag} 0 is out of range. Use 1 or more.")),
            value => Ok(value),
        };
        Ok(Some(Self {
            name: name.into(),
            max_turns: at_least_one("--agent-max-turns", settings.max_turns, 30)?,
            max_tokens: at_least_one("--agent-max-tokens", settings.max_tokens, 200_000)?,
            reply_tokens: at_least_one("--model-reply-tokens", settings.reply_tokens, 8192)?,
            url: base_url(given(&settings.url).unwrap_or(own_url), api)?,
            api,
            key,
            http,
        }))
    }

    pub(super) fn secret(&self) -> Option<&str> {
        Some(&*self.key).filter(|key| key.len() >= SHORTEST_REAL_KEY)
    }

    pub(super) async fn reply(&self, request: &ChatRequest, tokens_left: u32) -> Result<Reply, Failure> {
        let http = self.http.client().await.map_err(Failure::new)?.clone();
        let client = genai::Client::builder().with_reqwest(http).build().map_err(Failure::new)?;
        // genai would cut the end off a name such as qwen-max, and send it as a reasoning effort. So it gets a
        // name with another end, and the body gets the true one.
        let options = ChatOptions::default()
            .with_extra_body(json!({ "model": self.name }))
            .with_max_tokens(self.reply_tokens.min(tokens_left))
            .with_capture_raw_body(true);
        let target = ServiceTarget {
            endpoint: Endpoint::from_owned(self.url.as_str()),
            auth: AuthData::from_single(&self.key),
            model: ModelIden::new(self.api, format!("{}-", self.name)),
        };
        let mut tries = 0;
        loop {
            let sent = client.exec_chat(target.clone(), request.clone(), Some(&options));
            let error = match tokio::time::timeout(TIMEOUT, sent).await {
                Ok(Ok(response)) => return Ok(response.into()),
                Ok(Err(error)) => error,
                Err(_) => return Err(self.failure("did not answer within 10 minutes", None)),
            };
            let retry_after = error.headers().and_then(|headers| headers.get("retry-after")?.to_str().ok());
            let retry_after =
                retry_after.and_then(|text| Duration::try_from_secs_f64(text.trim().parse().ok()?).ok());
            let (what, passing) = match error {
                genai::Error::ChatResponseGeneration { response_body, cause, .. } => {
                    let unreadable =
                        || self.failure(&format!("sent a reply that cannot be read: {cause}"), None);
                    return with_malformed_arguments(&response_body).ok_or_else(unreadable);
                }
                genai::Error::WebModelCall { webc_error, .. } => explain(webc_error),
                other => (format!("cannot be asked: {other}"), false),
            };
            let pause = retry_after.unwrap_or(FIRST_PAUSE * (1 << tries));
            tries += 1;
            if !passing || tries == TRIES || pause > LONGEST_PAUSE {
                return Err(self.failure(&what, retry_after));
            }
            tokio::time::sleep(pause).await;
        }
    }

    fn failure(&self, what: &str, retry_after: Option<Duration>) -> Failure {
        // Endpoints quote a wrong key back.
        let what = self.secret().map_or(what.into(), |key| what.replace(key, "[redacted]"));
        let error = format!("the model at {} {}", self.url.origin().ascii_serialization(), cut(&what, 2000));
        Failure { retry_after, ..Failure::new(error) }
    }
}

/// Takes the endpoint as providers' pages give it: the host, the `/v1` root, or the whole path.
fn base_url(text: &str, api: AdapterKind) -> Result<Url, String> {
    let mut url = (Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https")))
        .ok_or("--model-url is no HTTP URL. Write it as in http://localhost:8080/v1.")?;
    let path =
        url.path().trim_end_matches('/').trim_end_matches("/chat/completions").trim_end_matches("/messages");
    let lacks_version = path.is_empty() || api == AdapterKind::Anthropic && !path.ends_with("/v1");
    url.set_path(&format!("{path}{}/", if lacks_version { "/v1" } else { "" }));
    Ok(url)
}

/// What went wrong, and whether it may pass.
fn explain(error: webc::Error) -> (String, bool) {
    match error {
        webc::Error::ResponseFailedStatus { status, body, .. } => {
            let hint = match status.as_u16() {
                401 | 403 => " (check --model-key)",
                404 => " (check --model and --model-url)",
                _ => "",
            };
            let passing = status.is_server_error() || [408, 429].contains(&status.as_u16());
            (format!("answered {status}{hint}: {body}"), passing)
        }
        webc::Error::Reqwest(error) => {
            let passing = !error.is_builder();
            (format!("gave no answer: {}", root_cause(error)), passing)
        }
        // The connection may have ended in the middle of the reply.
        webc::Error::ResponseFailedInvalidJson { cause, .. } => (format!("sent broken JSON: {cause}"), true),
        other => (format!("sent no reply of the expected format (check --model-url): {other}"), false),
    }
}

impl From<ChatResponse> for Reply {
    fn from(response: ChatResponse) -> Self {
        Self {
            content: response.content,
            reasoning: response.reasoning_content,
            stop: response.stop_reason,
            input_tokens: response.usage.prompt_tokens.map(i64::from),
            output_tokens: response.usage.completion_tokens.map(i64::from),
        }
    }
}

/// genai drops an OpenAI reply whole when one call's arguments are no JSON. The model can correct that call,
/// and the others are good.
fn with_malformed_arguments(body: &Value) -> Option<Reply> {
    let choice = body.pointer("/choices/0")?;
    let text = choice.pointer("/message/content").and_then(Value::as_str).filter(|text| !text.is_empty());
    let mut content: Vec<_> = text.map(ContentPart::from_text).into_iter().collect();
    for call in choice.pointer("/message/tool_calls")?.as_array()? {
        let arguments =
            call["function"]["arguments"].as_str().filter(|text| !text.trim().is_empty()).unwrap_or("{}");
        content.push(ContentPart::ToolCall(ToolCall {
            call_id: call["id"].as_str()?.into(),
            fn_name: call["function"]["name"].as_str()?.into(),
            fn_arguments: match &call["function"]["arguments"] {
                Value::String(_) | Value::Null => serde_json::from_str(arguments).unwrap_or(arguments.into()),
                other => other.clone(),
            },
            thought_signatures: None,
        }));
    }
    Some(Reply {
        content: MessageContent::from_parts(content),
        reasoning: choice.pointer("/message/reasoning_content").and_then(Value::as_str).map(Into::into),
        stop: choice["finish_reason"].as_str().map(|reason| reason.to_owned().into()),
        input_tokens: body["usage"]["prompt_tokens"].as_i64(),
        output_tokens: body["usage"]["completion_tokens"].as_i64(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_may_be_given_at_any_depth() {
        for (text, api, path) in [
            ("http://h", AdapterKind::OpenAI, "/v1/"),
            ("http://h/v1", AdapterKind::OpenAI, "/v1/"),
            ("http://h/v1/chat/completions", AdapterKind::OpenAI, "/v1/"),
            ("http://h/v1beta/openai/", AdapterKind::OpenAI, "/v1beta/openai/"),
            ("http://h/anthropic", AdapterKind::Anthropic, "/anthropic/v1/"),
            ("http://h/v1/messages", AdapterKind::Anthropic, "/v1/"),
        ] {
            assert_eq!(base_url(text, api).unwrap().path(), path, "{text}");
        }
        assert!(base_url("localhost:8080", AdapterKind::OpenAI).is_err());
    }
}
