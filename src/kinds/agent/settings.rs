//! What an operator decides about agents.

use std::path::PathBuf;

/// The model to talk to. Each field has the meaning of the flag that its comment names.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct ModelSettings {
    /// `--model`: the name that the endpoint knows it by.
    pub name: String,
    /// `--model-api`: `openai` or `anthropic`. By default `anthropic` for a name that starts with `claude`.
    pub api: Option<String>,
    /// `--model-url`: the endpoint. By default the provider's own.
    pub url: Option<String>,
    /// `--model-key`. For the provider's own endpoint, `OPENAI_API_KEY` or `ANTHROPIC_API_KEY` by default.
    pub key: Option<String>,
    /// `--model-reply-tokens`: the longest reply to ask for. 8,192 by default.
    pub reply_tokens: Option<u32>,
    /// `--agent-max-turns`: replies in one run. 30 by default.
    pub max_turns: Option<u32>,
    /// `--agent-max-tokens`: tokens in and out in one run. 200,000 by default.
    pub max_tokens: Option<u32>,
}

/// What a node needs to run `agent` jobs, for [`NodeBuilder::agents`](crate::NodeBuilder::agents).
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct AgentSettings {
    /// Without a name, the node runs no agent jobs.
    pub model: ModelSettings,
    /// `--agent-concurrency`: runs in progress at once. 8 by default.
    pub concurrency: Option<usize>,
    /// `--agent-sql-url`: the login of the `sql` tool.
    pub sql_url: Option<String>,
    /// `--agent-sql-write-url`: the login of the `sql_write` tool.
    pub sql_write_url: Option<String>,
    /// `--agent-mail-to`: addresses and `@domain`s that `send_mail` may write to. By default the sender alone.
    pub mail_to: Vec<String>,
    /// `--agent-http-host`: the hosts that the `http` tool may call.
    pub http_hosts: Vec<String>,
    /// `--agent-mcp-config`: a JSON file of `mcpServers`.
    pub mcp_config: Option<PathBuf>,
}

/// Compose files pass an absent variable as an empty one.
pub(super) fn given(value: &Option<String>) -> Option<&str> {
    value.as_deref().map(str::trim).filter(|value| !value.is_empty())
}

/// Lower case, without blanks.
pub(super) fn tidy(values: &[String]) -> Vec<String> {
    values.iter().map(|value| value.trim().to_lowercase()).filter(|value| !value.is_empty()).collect()
}
