//! The flags for sending mail.

use crate::NodeBuilder;

#[derive(clap::Args)]
pub(super) struct MailArgs {
    /// The server for alerts and agents' mail: smtp://user:password@host:587 or smtps://host
    #[arg(long, env = "PGCHIME_SMTP_URL", hide_env_values = true, value_name = "URL", help_heading = "Mail")]
    smtp_url: Option<String>,

    /// The sender of that mail
    #[arg(long, env = "PGCHIME_MAIL_FROM", value_name = "ADDRESS", help_heading = "Mail")]
    mail_from: Option<String>,
}

impl MailArgs {
    pub(super) fn apply(&self, builder: NodeBuilder) -> NodeBuilder {
        builder
            .smtp(self.smtp_url.as_deref().unwrap_or_default(), self.mail_from.as_deref().unwrap_or_default())
    }
}
