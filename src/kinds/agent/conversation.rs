//! The tool loop: the model replies, its calls are carried out, and it replies again, until it has an answer.

use genai::chat::{
    ChatMessage, ChatRequest, ContentPart, MessageContent, StopReason, Tool, ToolCall, ToolResponse,
};
use serde_json::{Value, json};

use super::model::{Model, Reply};
use crate::kinds::Failure;
use crate::store::transcripts::{Transcript, TranscriptEntry};
use crate::tools::{ToolResult, ToolSpec, Toolset, cut, no_such_tool};

/// Of one result as the model gets it, and of one entry in the transcript.
pub(super) const MAX_TEXT_BYTES: usize = 32 * 1024;
const MAX_TRANSCRIPT_BYTES: usize = 512 * 1024;
/// What an entry takes besides its text.
const ENTRY_BYTES: usize = 64;
const MAX_CALLS_PER_TURN: usize = 32;
const MAX_CUT_REPLIES: u32 = 3;
const CUT_OFF: &str = "Your reply was cut off at the length limit, and none of its tool calls were made. Reply again, more briefly.";

pub(crate) struct Conversation<'a> {
    model: &'a Model,
    toolsets: &'a [Box<dyn Toolset + 'a>],
    /// Each tool, and the position of its toolset.
    tools: Vec<(ToolSpec, usize)>,
    redact: &'a (dyn Fn(&str) -> String + Sync),
    request: ChatRequest,
    /// From the last reply, and not carried out yet.
    calls: Vec<ToolCall>,
    cut_replies: u32,
    transcript: Transcript,
    transcript_bytes: usize,
    max_turns: u32,
    max_tokens: u32,
}

impl<'a> Conversation<'a> {
    /// `redact` is applied to what tools return and to the transcript.
    pub(crate) fn new(
        model: &'a Model,
        toolsets: &'a [Box<dyn Toolset + 'a>],
        redact: &'a (dyn Fn(&str) -> String + Sync),
        system: &str,
        instruction: &str,
    ) -> Self {
        let specs = toolsets.iter().map(|toolset| toolset.specs()).enumerate();
        let tools: Vec<_> =
            specs.flat_map(|(at, specs)| specs.into_iter().map(move |spec| (spec, at))).collect();
        let offered = tools.iter().map(|(spec, _)| {
            Tool::new(spec.name.clone())
                .with_description(&spec.description)
                .with_schema(spec.schema.clone().into())
        });
        let request = ChatRequest::from_user(instruction).with_system(system).with_tools(offered);
        let mut conversation = Self {
            model,
            toolsets,
            tools,
            redact,
            request,
            calls: Vec::new(),
            cut_replies: 0,
            transcript: Transcript { model: model.name.clone(), ..Transcript::default() },
            transcript_bytes: 0,
            max_turns: model.max_turns,
            max_tokens: model.max_tokens,
        };
        conversation.record("instruction", None, instruction);
        conversation
    }

    /// A job may lower the node's caps, and never raise them.
    pub(super) fn lower_caps(&mut self, turns: Option<u32>, tokens: Option<u32>) {
        self.max_turns = self.max_turns.min(turns.unwrap_or(u32::MAX));
        self.max_tokens = self.max_tokens.min(tokens.unwrap_or(u32::MAX));
    }

    pub(super) fn transcript(&self) -> &Transcript {
        &self.transcript
    }

    /// Gets one reply, or carries out the calls of the last one. Returns the answer once there is one.
    pub(crate) async fn step(&mut self) -> Result<Option<String>, Failure> {
        let tokens_left = self.tokens_left()?;
        if self.calls.is_empty() {
            let reply = self.model.reply(&self.request, tokens_left).await?;
            return self.take_reply(reply);
        }
        let mut responses = Vec::new();
        // In order, since a model that writes and then reads expects just that.
        for (position, call) in std::mem::take(&mut self.calls).into_iter().enumerate() {
            let result = match position < MAX_CALLS_PER_TURN {
                true => self.call(&call).await,
                false => {
                    Err(format!("not called: a reply may make {MAX_CALLS_PER_TURN} calls at most.").into())
                }
            };
            let (role, prefix, text) =
                result.map_or_else(|error| ("error", "Error: ", error.0), |text| ("result", "", text));
            self.record(role, Some(&call.fn_name), &text);
            responses.push(ToolResponse::from_tool_call(&call, format!("{prefix}{}", self.clean(&text))));
        }
        self.request.messages.push(responses.into());
        Ok(None)
    }

    /// Fails at either cap, so that no tool is called whose result the model could not read.
    fn tokens_left(&self) -> Result<u32, Failure> {
        let Transcript { turns, input_tokens, output_tokens, .. } = self.transcript;
        let (used, cap) = (input_tokens + output_tokens, self.max_tokens);
        if i64::from(turns) >= self.max_turns.into() {
            return Err(Failure::new(format!(
                "stopped at the cap of {turns} turns, with no answer yet. The cap is --agent-max-turns, or a lower \
                 max_turns in task_data."
            )));
        }
        u32::try_from(i64::from(cap) - used).ok().filter(|left| *left > 0).ok_or_else(|| {
            Failure::new(format!(
                "stopped at the cap of {cap} tokens, with {used} used and no answer yet. The cap is \
                 --agent-max-tokens, or a lower max_tokens in task_data."
            ))
        })
    }

    fn take_reply(&mut self, reply: Reply) -> Result<Option<String>, Failure> {
        // The cap must also hold on a server that reports no use.
        let count = |reported: Option<i64>, bytes: usize| {
            reported
                .filter(|tokens| *tokens > 0)
                .map_or(bytes.div_ceil(4) as i64, |tokens| tokens.min(i32::MAX.into()))
        };
        self.transcript.turns += 1;
        self.transcript.input_tokens += count(reply.input_tokens, json!(self.request).to_string().len());
        self.transcript.output_tokens += count(reply.output_tokens, reply.content.size());
        let text = reply.content.texts().join("\n");
        if !text.is_empty() {
            self.record("assistant", None, &text);
        }
        match &reply.stop {
            Some(StopReason::MaxTokens(_)) => return self.ask_again_briefly(text).map(|()| None),
            Some(StopReason::ContentFilter(reason)) => {
                return Err(Failure::new(format!("the model declined to go on ({reason})")));
            }
            _ => self.cut_replies = 0,
        }
        let calls: Vec<_> = reply.content.tool_calls().into_iter().cloned().collect();
        if calls.is_empty() {
            // After its tools have done the work, a model may rightly have nothing to add.
            return match text.is_empty() && (reply.stop.is_none() || self.transcript.turns == 1) {
                true => Err(Failure::new("the model's reply was empty")),
                false => Ok(Some(text)),
            };
        }
        for call in &calls {
            let arguments = call.fn_arguments.as_str().map_or(call.fn_arguments.to_string(), Into::into);
            self.record("call", Some(&call.fn_name), &arguments);
        }
        self.calls = calls;
        self.request.messages.push(as_history(reply));
        Ok(None)
    }

    fn ask_again_briefly(&mut self, text: String) -> Result<(), Failure> {
        self.record("note", None, CUT_OFF);
        self.cut_replies += 1;
        if self.cut_replies == MAX_CUT_REPLIES {
            return Err(Failure::new(format!(
                "{MAX_CUT_REPLIES} replies in a row were cut off at the length limit. Ask for less, or raise \
                 --model-reply-tokens."
            )));
        }
        // Providers refuse an empty message.
        let text = if text.trim().is_empty() { "(cut off)".into() } else { text };
        self.request.messages.extend([ChatMessage::assistant(text), ChatMessage::user(CUT_OFF)]);
        Ok(())
    }

    async fn call(&self, call: &ToolCall) -> ToolResult {
        let Some((_, position)) = self.tools.iter().find(|(spec, _)| spec.name == call.fn_name) else {
            let specs: Vec<_> = self.tools.iter().map(|(spec, _)| spec.clone()).collect();
            return Err(no_such_tool(&call.fn_name, &specs));
        };
        match &call.fn_arguments {
            Value::Object(arguments) => self.toolsets[*position].call(&call.fn_name, arguments.clone()).await,
            other => {
                let shown = cut(&other.to_string(), 500);
                Err(format!("the arguments are no JSON object: {shown}. Call the tool again.").into())
            }
        }
    }

    /// Redacted before it is cut, so that no half of a secret is left.
    fn clean(&self, text: &str) -> String {
        cut(&(self.redact)(text), MAX_TEXT_BYTES).replace('\0', "\u{fffd}")
    }

    fn record(&mut self, role: &str, tool: Option<&str>, text: &str) {
        if self.transcript_bytes > MAX_TRANSCRIPT_BYTES {
            return;
        }
        let (tool, text) = (tool.map(|tool| cut(&self.clean(tool), 100)), self.clean(text));
        self.transcript_bytes += text.len() + ENTRY_BYTES;
        self.transcript.entries.push(match self.transcript_bytes > MAX_TRANSCRIPT_BYTES {
            true => TranscriptEntry {
                role: "note".into(),
                tool: None,
                text: "The rest is left out: a transcript holds 512 KiB at most.".into(),
            },
            false => TranscriptEntry { role: role.into(), tool, text },
        });
    }
}

/// Servers refuse a history whose arguments are no object, even if they wrote those themselves.
fn as_history(reply: Reply) -> ChatMessage {
    let reasoning = reply.reasoning.filter(|_| !reply.content.contains_reasoning_content());
    let mut parts = reply.content.into_parts();
    for part in &mut parts {
        if let ContentPart::ToolCall(call) = part
            && !call.fn_arguments.is_object()
        {
            call.fn_arguments = json!({});
        }
    }
    ChatMessage::assistant(MessageContent::from_parts(parts)).with_reasoning_content(reasoning)
}
