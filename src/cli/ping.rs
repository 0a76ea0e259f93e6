//! The flags of the ping to an outside monitor.

use std::time::Duration;

use crate::NodeBuilder;

#[derive(clap::Args)]
pub(super) struct PingArgs {
    /// GET this URL while the node is ready, so that an outside monitor notices when none is. May be a $secret(NAME)
    #[arg(long, env = "PGCHIME_PING_URL", hide_env_values = true, value_name = "URL")]
    ping_url: Option<String>,

    /// How often to ping
    #[arg(long, env = "PGCHIME_PING_INTERVAL", value_name = "DURATION", default_value = "1m", value_parser = humantime::parse_duration)]
    ping_interval: Duration,
}

impl PingArgs {
    pub(super) fn apply(&self, builder: NodeBuilder) -> NodeBuilder {
        builder.ping(self.ping_url.as_deref().unwrap_or_default(), self.ping_interval)
    }
}
