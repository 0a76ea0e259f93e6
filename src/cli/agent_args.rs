//! The flags for the model, and a node's flags for `agent` jobs.

use std::path::PathBuf;

use crate::{AgentSettings, ModelSettings};

const HEADING: &str = "Agents";

#[derive(clap::Args)]
pub(super) struct ModelArgs {
    /// The model's name, as its endpoint knows it
    #[arg(long, env = "PGCHIME_MODEL", value_name = "NAME", help_heading = HEADING)]
    model: Option<String>,

    /// The endpoint, such as http://localhost:8080/v1 [default: the provider's own]
    #[arg(long, env = "PGCHIME_MODEL_URL", hide_env_values = true, value_name = "URL", help_heading = HEADING)]
    model_url: Option<String>,

    /// The endpoint's key [default: for the provider's own, OPENAI_API_KEY or ANTHROPIC_API_KEY]
    #[arg(long, env = "PGCHIME_MODEL_KEY", hide_env_values = true, value_name = "KEY", help_heading = HEADING)]
    model_key: Option<String>,

    /// openai (and compatible servers) or anthropic [default: anthropic for a name that starts with claude]
    #[arg(long, env = "PGCHIME_MODEL_API", value_name = "API", help_heading = HEADING)]
    model_api: Option<String>,

    /// The longest reply to ask for [default: 8192]
    #[arg(long, env = "PGCHIME_MODEL_REPLY_TOKENS", value_name = "N", help_heading = HEADING)]
    model_reply_tokens: Option<u32>,

    /// How many replies one run may take [default: 30]
    #[arg(long, env = "PGCHIME_AGENT_MAX_TURNS", value_name = "N", help_heading = HEADING)]
    agent_max_turns: Option<u32>,

    /// How many tokens one run may use, in and out [default: 200000]
    #[arg(long, env = "PGCHIME_AGENT_MAX_TOKENS", value_name = "N", help_heading = HEADING)]
    agent_max_tokens: Option<u32>,
}

impl ModelArgs {
    pub(super) fn settings(&self) -> ModelSettings {
        ModelSettings {
            name: self.model.clone().unwrap_or_default(),
            api: self.model_api.clone(),
            url: self.model_url.clone(),
            key: self.model_key.clone(),
            reply_tokens: self.model_reply_tokens,
            max_turns: self.agent_max_turns,
            max_tokens: self.agent_max_tokens,
        }
    }
}

#[derive(clap::Args)]
pub(super) struct AgentArgs {
    #[command(flatten)]
    model: ModelArgs,

    /// How many agent runs may be in progress at once [default: 8]
    #[arg(long, env = "PGCHIME_AGENT_CONCURRENCY", value_name = "N", help_heading = HEADING)]
    agent_concurrency: Option<usize>,

    /// The login of the sql tool: one that can only read, and cannot reach the chime schema
    #[arg(long, env = "PGCHIME_AGENT_SQL_URL", hide_env_values = true, value_name = "URL", help_heading = HEADING)]
    pub(super) agent_sql_url: Option<String>,

    /// The login of the sql_write tool: one that cannot reach the chime schema
    #[arg(long, env = "PGCHIME_AGENT_SQL_WRITE_URL", hide_env_values = true, value_name = "URL", help_heading = HEADING)]
    agent_sql_write_url: Option<String>,

    /// Addresses and @domains that send_mail may write to, separated by commas [default: the sender alone]
    #[arg(long, env = "PGCHIME_AGENT_MAIL_TO", value_name = "ADDRESS", value_delimiter = ',', help_heading = HEADING)]
    agent_mail_to: Vec<String>,

    /// Hosts that the http tool may call, separated by commas: api.example.com, *.example.com, localhost:8000
    #[arg(long, env = "PGCHIME_AGENT_HTTP_HOST", value_name = "HOST", value_delimiter = ',', help_heading = HEADING)]
    agent_http_host: Vec<String>,

    /// A JSON file of "mcpServers", whose tools a job gets by listing mcp:NAME
    #[arg(long, env = "PGCHIME_AGENT_MCP_CONFIG", value_name = "FILE", help_heading = HEADING)]
    agent_mcp_config: Option<PathBuf>,
}

impl AgentArgs {
    pub(super) fn settings(&self) -> AgentSettings {
        AgentSettings {
            model: self.model.settings(),
            concurrency: self.agent_concurrency,
            sql_url: self.agent_sql_url.clone(),
            sql_write_url: self.agent_sql_write_url.clone(),
            mail_to: self.agent_mail_to.clone(),
            http_hosts: self.agent_http_host.clone(),
            mcp_config: self.agent_mcp_config.clone(),
        }
    }
}
