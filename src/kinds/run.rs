//! What a kind is handed.

use std::fmt::Display;
use std::sync::{Arc, Mutex, OnceLock};

use chrono::SecondsFormat;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;
use url::Url;

use super::secrets::{Piece, Secrets, pieces};
use super::sql::Checkout;
use super::{Failure, Outcome, Output, Success};
use crate::job::{RunStatus, Time};
use crate::store::{Ending, Grant, StartedRun, Store};

pub(crate) struct Run {
    pub started: StartedRun,
    pub output: Output,
    pub stop: Arc<Stop>,
    /// For a SQL job: the session that was set aside before the run started.
    session: Mutex<Option<Checkout>>,
    secrets: Arc<Secrets>,
    grant: OnceLock<Grant>,
}

/// Asks a run to end early. The first reason given is the one recorded.
#[derive(Default)]
pub(crate) struct Stop {
    pub token: CancellationToken,
    reason: OnceLock<Failure>,
}

impl Stop {
    pub(crate) fn request(&self, reason: Failure) {
        self.reason.get_or_init(|| reason);
        self.token.cancel();
    }
}

impl Run {
    pub(crate) fn new(started: StartedRun, session: Option<Checkout>, secrets: Arc<Secrets>) -> Self {
        let (output, stop, grant) = <_>::default();
        Self { started, output, stop, session: Mutex::new(session), secrets, grant }
    }

    /// Reads the grant of an owner who is no admin. It may have shrunk since the job was written.
    pub(super) async fn authorize(&self, store: &Store) -> Result<(), Failure> {
        let Some(tenant) = &self.started.tenant else {
            return Ok(());
        };
        let grant = store.grant_of(tenant).await.map_err(|error| {
            Failure::with_status(RunStatus::Lost, format!("cannot read the grant of \"{tenant}\": {error}"))
        })?;
        self.grant.get_or_init(|| grant);
        let kind = self.started.kind;
        self.require(|grant| grant.allows_kind(kind), format_args!("the kind {kind}")).map_err(Failure::new)
    }

    /// What the job may use. `None` for an admin's job, which may use everything.
    pub(crate) fn grant(&self) -> Option<&Grant> {
        self.started.tenant.as_ref().map(|_| self.grant.get_or_init(Grant::default))
    }

    fn require(&self, allowed: impl Fn(&Grant) -> bool, what: impl Display) -> Result<(), String> {
        match &self.started.tenant {
            Some(tenant) if !self.grant().is_some_and(allowed) => Err(format!(
                "role \"{tenant}\" was not granted {what}. An admin grants it with chime.grant_access()."
            )),
            _ => Ok(()),
        }
    }

    /// Refuses a host that the job's owner was not granted.
    pub(crate) fn permit_url(&self, url: &Url) -> Result<(), String> {
        let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
        let host = url.host_str().unwrap_or("");
        self.require(|grant| grant.allows_url(url), format_args!("the host \"{host}{port}\""))
    }

    /// A secret that the job's owner may use. From now on it is redacted from the run's output and error.
    pub(crate) async fn secret(&self, name: &str) -> Result<String, Failure> {
        self.require(|grant| grant.allows_secret(name), format_args!("the secret \"{name}\""))
            .map_err(Failure::new)?;
        let value = self.secrets.read(name).await.map_err(Failure::new)?;
        self.hide(&value);
        Ok(value)
    }

    /// `text` with each `$secret(NAME)` replaced. Only for what the job's owner wrote: never for `args`, a
    /// response or a model's words.
    pub(crate) async fn expand(&self, text: &str) -> Result<String, Failure> {
        self.expand_with(text, |_, value| value).await
    }

    /// As `expand`. `encode` gets the text so far and a secret, and returns the form that suits that place.
    pub(super) async fn expand_with(
        &self,
        text: &str,
        encode: impl Fn(&str, String) -> String,
    ) -> Result<String, Failure> {
        let mut expanded = String::new();
        for piece in pieces(text).map_err(Failure::new)? {
            match piece {
                Piece::Text(text) => expanded += text,
                Piece::Secret(name) => {
                    let value = self.secret(name).await?;
                    let encoded = encode(&expanded, value);
                    self.hide(&encoded);
                    expanded += &encoded;
                }
            }
        }
        Ok(expanded)
    }

    /// Redacts a value from what the run writes from now on, and from its error.
    pub(crate) fn hide(&self, secret: &str) {
        self.output.hide(secret);
    }

    /// For text that leaves the run other than as its output or error.
    pub(crate) fn redact(&self, text: &str) -> String {
        self.output.redact(text)
    }

    pub(crate) fn id(&self) -> i64 {
        self.started.context.run_id
    }

    pub(crate) async fn stopped(&self) {
        self.stop.token.cancelled().await;
    }

    /// `task_data`, without `args`. The table refuses bad options, unless its triggers were off.
    pub(crate) fn options<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        serde_json::from_str(self.started.options.as_deref().unwrap_or("{}"))
            .map_err(|error| Failure::new(format!("task_data is not valid: {error}")))
    }

    /// What the run is told, for kinds that can pass only text. An absent value is empty.
    pub(super) fn context_fields(&self) -> [(&'static str, String); 9] {
        let context = &self.started.context;
        let text = |time: Time| time.to_rfc3339_opts(SecondsFormat::AutoSi, true);
        [
            ("job_name", context.job_name.clone()),
            ("run_id", context.run_id.to_string()),
            ("scheduled_for", text(context.scheduled_for)),
            ("last_success_slot", context.last_success_slot.map(text).unwrap_or_default()),
            ("attempt", context.attempt.to_string()),
            ("shard", context.shard.to_string()),
            ("shards", context.shards.to_string()),
            ("args", context.args.get().to_owned()),
            ("idempotency_key", context.idempotency_key.clone()),
        ]
    }

    pub(super) fn take_session(&self) -> Option<Checkout> {
        self.session.lock().expect("no panic under this lock").take()
    }

    /// The output as it is stored.
    pub(super) fn stored_output(&self) -> Option<String> {
        self.output.text()
    }

    pub(super) fn outcome(&self, result: Result<Success, Failure>) -> Outcome {
        let recorded = matches!(result, Ok(Success::Committed));
        // Work that gives up when asked to has not succeeded, whatever it returns.
        let failure = self.stop.reason.get().filter(|_| !recorded).cloned().or(result.err());
        if self.stop.reason.get().is_some() {
            self.output.cut();
        }
        let ending = Ending {
            run_id: self.id(),
            token: self.started.token,
            status: failure.as_ref().map_or(RunStatus::Succeeded, |failure| failure.status),
            output: if recorded { None } else { self.stored_output() },
            retry_after: failure.as_ref().and_then(|failure| failure.retry_after),
            error: failure.and_then(|failure| Output::capped(&self.redact(&failure.error))),
        };
        Outcome { ending, recorded }
    }
}
