//! A node's flags for `http` and `shell` jobs, and for secrets.

use std::path::PathBuf;

use clap::builder::BoolishValueParser;

use crate::NodeBuilder;

#[derive(clap::Args)]
pub(super) struct KindArgs {
    /// Run shell jobs, which lets every admin of the schema run programs on this machine
    #[arg(long, env = "PGCHIME_ALLOW_SHELL", value_parser = BoolishValueParser::new())]
    allow_shell: bool,

    /// A variable of this node's that shell jobs inherit. Repeat it, or separate names with commas
    #[arg(long, env = "PGCHIME_SHELL_ENV", value_name = "NAME", value_delimiter = ',')]
    shell_env: Vec<String>,

    /// Let requests go to link-local and cloud metadata addresses
    #[arg(long, env = "PGCHIME_ALLOW_LINK_LOCAL", value_parser = BoolishValueParser::new())]
    allow_link_local: bool,

    /// How many http runs may be in progress at once
    #[arg(long, env = "PGCHIME_HTTP_CONCURRENCY", value_name = "N", default_value_t = 256)]
    http_concurrency: usize,

    /// How many shell runs may be in progress at once
    #[arg(long, env = "PGCHIME_SHELL_CONCURRENCY", value_name = "N", default_value_t = 32)]
    shell_concurrency: usize,

    /// A folder with one file for each $secret(NAME). A variable PGCHIME_SECRET_NAME comes first
    #[arg(long, env = "PGCHIME_SECRETS_DIR", value_name = "DIR")]
    secrets_dir: Option<PathBuf>,
}

impl KindArgs {
    pub(super) fn apply(&self, builder: NodeBuilder) -> NodeBuilder {
        let builder = builder
            .allow_shell(self.allow_shell)
            .allow_link_local(self.allow_link_local)
            .http_concurrency(self.http_concurrency)
            .shell_concurrency(self.shell_concurrency);
        let builder = self.shell_env.iter().fold(builder, |builder, name| builder.shell_env(name));
        self.secrets_dir.iter().fold(builder, NodeBuilder::secrets_dir)
    }
}
