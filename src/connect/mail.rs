//! Sending mail, for alerts and agents.

use std::time::Duration;

use lettre::message::{Mailbox, header::ContentType};
use lettre::{AsyncSmtpTransport, AsyncTransport, Message, Tokio1Executor};
use percent_encoding::percent_decode_str;
use url::Url;

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RECIPIENTS: usize = 50;
const MAX_SUBJECT_CHARS: usize = 500;
const MAX_BODY_BYTES: usize = 1 << 20;

/// The values of `--smtp-url` and `--mail-from`.
#[derive(Clone, Default)]
pub(crate) struct MailSettings {
    pub smtp_url: Option<String>,
    pub from: Option<String>,
}

#[derive(Clone)]
pub(crate) struct Mailer {
    transport: AsyncSmtpTransport<Tokio1Executor>,
    from: Mailbox,
    host: String,
    password: Option<String>,
}

/// A plain-text message.
pub(crate) struct Mail<'a> {
    pub to: &'a [String],
    pub subject: &'a str,
    pub body: &'a str,
    /// Letters, digits, `-` and `.`. It becomes the Message-ID, by which a mailbox can drop a second copy.
    pub id: Option<&'a str>,
}

/// It never holds the password.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct MailError(String);

impl MailSettings {
    /// `None` when no server is set. Nothing is dialled until a mail is sent.
    pub(crate) fn mailer(&self) -> Result<Option<Mailer>, MailError> {
        let given =
            |value: &Option<String>| Some(value.as_deref()?.trim().to_owned()).filter(|v| !v.is_empty());
        let Some(url) = given(&self.smtp_url) else { return Ok(None) };
        let from = given(&self.from).ok_or_else(|| {
            MailError("--smtp-url needs a sender. Set --mail-from, such as pgchime@example.com.".into())
        })?;
        let bad_url = |why: String| {
            MailError(format!(
                "--smtp-url is not valid: {why}. Write smtp://user:password@host:587 or smtps://host, with \
                 special characters in the password percent-encoded."
            ))
        };
        let url = with_tls_default(Url::parse(&url).map_err(|error| bad_url(error.to_string()))?);
        super::install_crypto();
        let transport = AsyncSmtpTransport::<Tokio1Executor>::from_url(url.as_str())
            .map_err(|error| bad_url(error.to_string()))?;
        Ok(Some(Mailer {
            transport: transport.build(),
            from: mailbox(&from)?,
            host: url.host_str().unwrap_or_default().into(),
            password: url.password().map(|password| percent_decode_str(password).decode_utf8_lossy().into()),
        }))
    }
}

/// lettre reads a bare `smtp://` as "never encrypt", which would send the password across a network in clear.
fn with_tls_default(mut url: Url) -> Url {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let local = host.eq_ignore_ascii_case("localhost")
        || host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback());
    match url.query() {
        Some("tls=none") => url.set_query(None),
        None if url.scheme() == "smtp" && !local && url.password().is_some() => {
            url.set_query(Some("tls=required"))
        }
        None if url.scheme() == "smtp" && !local => {
            let _ = url.set_port(url.port().or(Some(25)));
            url.set_query(Some("tls=opportunistic"));
        }
        _ => {}
    }
    url
}

/// One address, with or without a name.
pub(crate) fn mailbox(text: &str) -> Result<Mailbox, MailError> {
    let parsed = (text.len() <= 500 && !text.trim().contains(char::is_control)).then(|| text.trim().parse());
    parsed.and_then(Result::ok).ok_or_else(|| {
        let shown = &text[..text.floor_char_boundary(100)];
        MailError(format!("{shown:?} is no mail address. Write one address, such as team@example.com."))
    })
}

impl Mailer {
    #[cfg(feature = "agent")]
    pub(crate) fn sender(&self) -> &str {
        self.from.email.as_ref()
    }

    /// Returns once the server has accepted the mail, and within 30 seconds.
    pub(crate) async fn send(&self, mail: &Mail<'_>) -> Result<(), MailError> {
        let why = match tokio::time::timeout(TIMEOUT, self.transport.send(self.message(mail)?)).await {
            Ok(Ok(_)) => return Ok(()),
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("no answer within {TIMEOUT:?}"),
        };
        let why = self.password.iter().fold(why, |why, password| why.replace(password, "[redacted]"));
        Err(MailError(format!("cannot send mail through {}: {why}", self.host)))
    }

    fn message(&self, mail: &Mail<'_>) -> Result<Message, MailError> {
        let (recipients, bytes) = (mail.to.len(), mail.body.len());
        if !(1..=MAX_RECIPIENTS).contains(&recipients) {
            return Err(MailError(format!("a mail has 1 to {MAX_RECIPIENTS} recipients, not {recipients}.")));
        }
        if bytes > MAX_BODY_BYTES {
            return Err(MailError(format!("a mail's text is 1 MiB at most, and this has {bytes} bytes.")));
        }
        let one_line = |c: char| if c.is_control() { ' ' } else { c };
        let mut builder = Message::builder()
            .from(self.from.clone())
            .subject(mail.subject.chars().take(MAX_SUBJECT_CHARS).map(one_line).collect::<String>())
            .message_id(mail.id.map(|id| format!("<{id}@{}>", self.from.email.domain())))
            .header(ContentType::TEXT_PLAIN);
        for recipient in mail.to {
            builder = builder.to(mailbox(recipient)?);
        }
        // Some servers take a lone CR for a line end, and would then let a dot end the message.
        let body = mail.body.replace("\r\n", "\n").replace('\r', "\n");
        builder.body(body).map_err(|error| MailError(format!("cannot write the mail: {error}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mailer(url: &str) -> Result<Option<Mailer>, MailError> {
        MailSettings { smtp_url: Some(url.into()), from: Some("Chime <chime@example.com>".into()) }.mailer()
    }

    #[test]
    fn a_password_crosses_a_network_only_encrypted_unless_told_otherwise() {
        for (given, used) in [
            ("smtp://u:p@mail.example.com", "smtp://u:p@mail.example.com?tls=required"),
            ("smtp://u:p@mail.example.com?tls=none", "smtp://u:p@mail.example.com"),
            ("smtp://mail.example.com", "smtp://mail.example.com:25?tls=opportunistic"),
            ("smtps://u:p@mail.example.com", "smtps://u:p@mail.example.com"),
            ("smtp://u:p@127.0.0.1:1025", "smtp://u:p@127.0.0.1:1025"),
        ] {
            assert_eq!(with_tls_default(given.parse().unwrap()).as_str(), used);
        }
    }

    #[test]
    fn a_bad_url_is_refused_without_its_password() {
        for url in ["smtp://u:hunter2#@host", "http://u:hunter2@host", "smtp://u:hunter2@host:port"] {
            let error = mailer(url).err().unwrap().to_string();
            assert!(error.contains("--smtp-url") && !error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn text_cannot_become_a_header() {
        let mailer = mailer("smtp://localhost").unwrap().unwrap();
        let mail =
            Mail { to: &["a@example.com".into()], subject: "hi\r\nBcc: b@example.com", body: "x", id: None };
        let text = String::from_utf8(mailer.message(&mail).unwrap().formatted()).unwrap();
        assert!(text.contains("Subject: hi  Bcc: b@example.com\r\n"), "{text}");
        assert!(
            mailer.message(&Mail { to: &["a@example.com\r\nBcc: b@example.com".into()], ..mail }).is_err()
        );
    }
}
