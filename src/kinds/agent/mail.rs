//! The `send_mail` tool: allowed recipients only, and nothing twice for one slot.

use std::sync::Mutex;
use std::time::Duration;

use futures::future::BoxFuture;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::settings::tidy;
use crate::connect::mail::{Mail, Mailer, mailbox};
use crate::kinds::Run;
use crate::store::{SentMail, Store};
use crate::tools::{ToolResult, ToolSpec, Toolset, cut, read_arguments};

/// Counted for each recipient.
const MAX_MAILS_PER_RUN: usize = 100;

/// A mail server, and whom agents may write to through it.
pub(super) struct Outbox {
    mailer: Mailer,
    /// Addresses and `@domain`s.
    allowed: Vec<String>,
}

impl Outbox {
    pub(super) fn new(mailer: Mailer, allowed: &[String]) -> Result<Self, String> {
        let mut allowed = tidy(allowed);
        for entry in &mut allowed {
            let domain = entry.strip_prefix("*@").or(entry.strip_prefix('@'));
            let checked = address(&domain.map_or(entry.clone(), |domain| format!("someone@{domain}")));
            let checked = checked.map_err(|_| {
                format!("--agent-mail-to {entry:?} is not valid. Write team@example.com, or @example.com for a whole domain.")
            })?;
            *entry = domain.map_or(checked, |domain| format!("@{domain}"));
        }
        if allowed.is_empty() {
            allowed.push(mailer.sender().to_lowercase());
        }
        Ok(Self { mailer, allowed })
    }

    fn permit(&self, recipient: &str) -> ToolResult {
        let address = address(recipient)?;
        // Relays read these in a local part as a route to somewhere else.
        let in_domain = |domain: &str| {
            domain.starts_with('@')
                && address.strip_suffix(domain).is_some_and(|local| !local.contains(['@', '%', '!', '"']))
        };
        match self.allowed.iter().any(|allowed| *allowed == address || in_domain(allowed)) {
            true => Ok(address),
            false => Err(format!(
                "mail to {address} is not allowed. The allowed recipients are: {}.",
                self.allowed.join(", ")
            )
            .into()),
        }
    }
}

fn address(text: &str) -> ToolResult {
    Ok(mailbox(text)?.email.to_string().to_lowercase())
}

pub(super) struct MailTool<'a> {
    outbox: &'a Outbox,
    store: &'a Store,
    run: &'a Run,
    ledger: Mutex<Ledger>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Arguments {
    /// The recipients' addresses.
    #[schemars(with = "Vec<String>")]
    to: Recipients,
    subject: String,
    /// Plain text.
    body: String,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`to` as a list of addresses")]
enum Recipients {
    Several(Vec<String>),
    One(String),
}

/// What a slot's attempts have sent. A model words a mail differently at each attempt, so equal text cannot be
/// the only test: each mail of an earlier attempt also holds back one mail to its recipient.
struct Ledger {
    all: Vec<SentMail>,
    /// From earlier attempts, and not yet set against a mail of this one.
    unmatched: Vec<SentMail>,
    sent_by_this_run: usize,
}

impl Ledger {
    /// The mail that `mail` would repeat.
    fn repeated_by(&mut self, mail: &SentMail) -> Option<SentMail> {
        let identical =
            self.all.iter().find(|sent| (&sent.recipient, &sent.digest) == (&mail.recipient, &mail.digest));
        let candidates = (self.unmatched.iter().enumerate()).filter(|(_, sent)| {
            sent.recipient == mail.recipient && (identical.is_none() || sent.digest == mail.digest)
        });
        let closest =
            candidates.min_by_key(|(_, sent)| sent.subject != mail.subject).map(|(position, _)| position);
        closest.map(|position| self.unmatched.remove(position)).or(identical.cloned())
    }
}

impl<'a> MailTool<'a> {
    pub(super) async fn open(outbox: &'a Outbox, store: &'a Store, run: &'a Run) -> ToolResult<Self> {
        let all = store.sent_mails(&run.started.context.idempotency_key).await?;
        Ok(Self {
            outbox,
            store,
            run,
            ledger: Mutex::new(Ledger { unmatched: all.clone(), all, sent_by_this_run: 0 }),
        })
    }

    fn ledger(&self) -> std::sync::MutexGuard<'_, Ledger> {
        self.ledger.lock().expect("no panic under this lock")
    }

    async fn send(&self, Arguments { to, subject, body }: Arguments) -> ToolResult {
        let to = match to {
            Recipients::Several(to) => to,
            Recipients::One(to) => to.split([',', ';']).map(str::to_owned).collect(),
        };
        let mut to =
            to.iter().map(|recipient| self.outbox.permit(recipient)).collect::<ToolResult<Vec<_>>>()?;
        to.sort();
        to.dedup();
        if to.is_empty() {
            return Err("`to` is empty. Give at least one address.".into());
        } else if self.ledger().sent_by_this_run + to.len() > MAX_MAILS_PER_RUN {
            return Err(format!(
                "a run may send {MAX_MAILS_PER_RUN} mails at most, counting each recipient."
            )
            .into());
        }

        let (digest, noted_subject) = (digest(&[&subject, &body]), cut(&subject, 200).replace('\0', " "));
        let (mut fresh, mut report) = (Vec::new(), Vec::new());
        for recipient in to {
            let mail = SentMail { recipient, digest: digest.clone(), subject: noted_subject.clone() };
            match self.ledger().repeated_by(&mail) {
                None => fresh.push(mail),
                Some(sent) if sent.subject == mail.subject => {
                    report.push(format!("{} was sent this already, so it is done and was not sent again.", sent.recipient));
                }
                Some(sent) => report.push(format!(
                    "Not sent to {}: an earlier attempt at this task sent them {:?}. If yours serves the same \
                     purpose, it is done. Only if it is a further, different message, call send_mail again.",
                    sent.recipient, sent.subject
                )),
            }
        }
        if !fresh.is_empty() {
            let to = self.deliver(fresh.clone(), subject, body).await?;
            report.push(format!("Sent to {}.", to.join(", ")));
            let mut ledger = self.ledger();
            ledger.sent_by_this_run += fresh.len();
            ledger.all.extend(fresh);
        }
        Ok(report.join("\n"))
    }

    /// In a task of its own, so that a timeout or a cancel cannot come between the sending and its record.
    async fn deliver(&self, mails: Vec<SentMail>, subject: String, body: String) -> ToolResult<Vec<String>> {
        let (mailer, store) = (self.outbox.mailer.clone(), self.store.clone());
        let (run_id, key) = (self.run.id(), self.run.started.context.idempotency_key.clone());
        let task = tokio::spawn(async move {
            let to: Vec<_> = mails.iter().map(|mail| mail.recipient.clone()).collect();
            let id = digest(&[&key, &to.join(","), &subject, &body]);
            mailer.send(&Mail { to: &to, subject: &subject, body: &body, id: Some(&id) }).await?;
            for pause in [1, 2, 4, 0] {
                let Err(error) = store.record_mails(run_id, &key, &mails).await else { break };
                tracing::warn!(run_id, "cannot record a sent mail: {error}");
                tokio::time::sleep(Duration::from_secs(pause)).await;
            }
            Ok(to)
        });
        task.await?
    }
}

fn digest(parts: &[&str]) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, parts.join("\0").as_bytes());
    format!("{:032x}", u128::from_be_bytes(*digest.as_ref().first_chunk().expect("SHA-256 has 32 bytes")))
}

impl Toolset for MailTool<'_> {
    fn specs(&self) -> Vec<ToolSpec> {
        let description = format!(
            "Sends a plain-text mail. The only allowed recipients are these, where @domain means anyone there: {}. \
             Where the task names no address, choose among them.",
            self.outbox.allowed.join(", ")
        );
        vec![ToolSpec::of::<Arguments>("send_mail", description)]
    }

    fn call<'a>(&'a self, _: &'a str, arguments: Map<String, Value>) -> BoxFuture<'a, ToolResult> {
        Box::pin(async move { self.send(read_arguments(arguments)?).await })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::connect::mail::MailSettings;

    fn outbox(allowed: &[&str]) -> Outbox {
        let settings = MailSettings {
            smtp_url: Some("smtp://localhost".into()),
            from: Some("Me <me@a.example>".into()),
        };
        let allowed: Vec<_> = allowed.iter().map(|entry| entry.to_string()).collect();
        Outbox::new(settings.mailer().unwrap().unwrap(), &allowed).unwrap()
    }

    #[test]
    fn only_listed_addresses_and_domains_are_allowed() {
        let listed = outbox(&[" Team@A.example", "@b.example"]);
        for to in ["team@a.example", "The Team <TEAM@a.example>", "anyone@b.example"] {
            assert!(listed.permit(to).is_ok(), "{to}");
        }
        for to in
            ["me@a.example", "ateam@a.example", "x@ab.example", "x@b.example.org", "x%c.example@b.example"]
        {
            assert!(listed.permit(to).is_err(), "{to}");
        }
        assert!(outbox(&[]).permit("me@a.example").is_ok() && outbox(&[]).permit("team@a.example").is_err());
    }

    #[test]
    fn each_earlier_mail_holds_back_one_and_an_identical_one_always() {
        let mail = |recipient: &str, subject: &str, digest: &str| SentMail {
            recipient: recipient.into(),
            subject: subject.into(),
            digest: digest.into(),
        };
        let all = vec![mail("a", "one", "1"), mail("a", "two", "2")];
        let mut ledger = Ledger { unmatched: all.clone(), all, sent_by_this_run: 0 };
        let mut repeated = |mail| ledger.repeated_by(&mail).map(|sent| sent.subject);
        assert_eq!(repeated(mail("b", "one", "1")), None);
        assert_eq!(repeated(mail("a", "two", "reworded")).unwrap(), "two");
        assert_eq!(repeated(mail("a", "two", "2")).unwrap(), "two");
        assert_eq!(repeated(mail("a", "first", "reworded")).unwrap(), "one");
        assert_eq!(repeated(mail("a", "three", "3")), None);
    }
}
