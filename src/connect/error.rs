//! Why a connection failed, in one line, and whether waiting can help.

use std::error::Error as _;
use std::io;
use std::time::Duration;

use rustls::CertificateError;
use tokio_postgres::error::SqlState;

use super::Target;
use super::target::Host;

/// A connection string that cannot be used, or a failed attempt to connect. Never shows the password.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{line}")]
pub struct ConnectError {
    line: String,
    kind: Kind,
}

/// In rising order of what it says about a set of hosts: one busy host is worth waiting for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    /// TLS or `pg_hba.conf` turned this way of connecting down.
    Declined,
    Permanent,
    Unavailable,
    Busy,
}

impl ConnectError {
    /// The server, role or database has no connection to spare (SQLSTATE 53300).
    pub fn is_busy(&self) -> bool {
        self.kind == Kind::Busy
    }

    /// Waiting may help: the server is unreachable, silent, starting, stopping or busy.
    pub fn is_transient(&self) -> bool {
        self.kind >= Kind::Unavailable
    }

    /// The failure to connect behind an error from a [pool](Target::pool).
    pub fn behind(error: &tokio_postgres::Error) -> Option<&Self> {
        io_cause(error)?.get_ref()?.downcast_ref()
    }

    pub(super) fn invalid(reason: String) -> Self {
        Self { line: one_line(&format!("invalid connection string: {reason}")), kind: Kind::Permanent }
    }

    pub(super) fn connecting(target: &Target, failures: &[(&Host, Failure)]) -> Self {
        let reasons: Vec<_> = match failures {
            [(_, only)] if target.route.hosts.len() == 1 => vec![only.reason.clone()],
            _ => failures.iter().map(|(host, failure)| format!("[{host}] {}", failure.reason)).collect(),
        };
        // A server that refused the login ended the search, and would again.
        let kinds = || failures.iter().map(|(_, failure)| failure.kind);
        let kind = kinds().find(|&kind| kind == Kind::Permanent).or(kinds().max()).unwrap_or(Kind::Permanent);
        Self { line: one_line(&format!("cannot connect to {target}: {}", reasons.join(" "))), kind }
    }

    pub(super) fn cancelling(target: &Target, failure: Failure) -> Self {
        Self {
            line: one_line(&format!("cannot cancel a query on {target}: {}", failure.reason)),
            kind: failure.kind,
        }
    }
}

/// What went wrong with one host: the cause and the fix.
pub(super) struct Failure {
    pub(super) reason: String,
    pub(super) kind: Kind,
}

impl Failure {
    pub(super) fn new(kind: Kind, cause: impl std::fmt::Display, fix: &str) -> Self {
        Self { reason: format!("{cause}; {fix}"), kind }
    }

    pub(super) fn permanent(reason: String) -> Self {
        Self { reason, kind: Kind::Permanent }
    }

    pub(super) fn timed_out(deadline: Duration) -> Self {
        let cause = format!("no answer within {} s", deadline.as_secs());
        Self::new(
            Kind::Unavailable,
            cause,
            "check the host, the port and any firewall, or raise connect_timeout",
        )
    }

    /// `no_password` says why no password was at hand, if none was.
    pub(super) fn explain(error: &tokio_postgres::Error, no_password: Option<&str>) -> Self {
        if let Some(refusal) = error.as_db_error() {
            let (kind, fix) = judge_refusal(refusal.code(), refusal.message());
            return Self::new(kind, refusal.message(), fix);
        }
        if let Some(cause) = io_cause(error) {
            return match cause.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>()) {
                Some(tls) => Self::new(Kind::Declined, format!("TLS failed: {tls}"), tls_fix(tls)),
                None => Self::new(
                    Kind::Unavailable,
                    cause,
                    "check the host and port, and that the server is running",
                ),
            };
        }
        // tokio-postgres tells its remaining errors apart by their text alone.
        let cause = describe(error);
        if let Some(why) = no_password.filter(|_| cause.ends_with("password missing")) {
            let cause = format!("the server asks for a password and there is none ({why})");
            Self::new(Kind::Permanent, cause, "put it in the connection string or the password file")
        } else if cause.ends_with("does not support TLS") {
            Self::new(
                Kind::Declined,
                "the server does not offer TLS",
                "turn its ssl setting on, or lower sslmode",
            )
        } else if cause.ends_with("channel binding") {
            Self::new(Kind::Permanent, cause, "channel_binding=require needs TLS and a SCRAM password")
        } else if error.is_closed() {
            Self::new(
                Kind::Unavailable,
                "the server closed the connection",
                "check that PostgreSQL is on this port",
            )
        } else {
            Self::new(Kind::Permanent, cause, "check the connection string")
        }
    }
}

fn judge_refusal(code: &SqlState, message: &str) -> (Kind, &'static str) {
    const BUSY: (Kind, &str) = (Kind::Busy, "close other connections, or raise the limit");
    const PASSWORD: (Kind, &str) = (Kind::Permanent, "check the user and the password");
    const DATABASE: (Kind, &str) = (Kind::Permanent, "check the database's name, or create it");
    const WAIT: (Kind, &str) = (Kind::Unavailable, "try again shortly");
    match code.code() {
        "53300" => BUSY,
        "28P01" => PASSWORD,
        "28000" => (Kind::Declined, "check the user, sslmode, sslcert and the server's pg_hba.conf"),
        "3D000" => DATABASE,
        "42501" => (Kind::Permanent, "grant the role what it lacks, such as CONNECT on the database"),
        // PgBouncer reports everything under this one code.
        "08P01" if message.contains("no more connections") => BUSY,
        "08P01" if message.contains("authentication failed") || message.contains("no such user") => PASSWORD,
        "08P01" if message.contains("no such database") => DATABASE,
        "08P01" if message.contains("SSL required") => (Kind::Declined, "use sslmode=require"),
        "08P01" if message.contains("startup parameter") => {
            (Kind::Permanent, "remove options, which a pooler refuses")
        }
        code if matches!(code.get(..2), Some("08" | "53" | "57" | "58" | "XX")) => WAIT,
        _ => (Kind::Permanent, "check the connection string"),
    }
}

fn tls_fix(error: &rustls::Error) -> &'static str {
    use CertificateError::{Expired, ExpiredContext, NotValidForName, NotValidForNameContext};
    match error {
        rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }) => {
            "connect by a name in the certificate, or use sslmode=verify-ca"
        }
        rustls::Error::InvalidCertificate(Expired | ExpiredContext { .. }) => {
            "renew the server's certificate"
        }
        rustls::Error::InvalidCertificate(_) => {
            "set sslrootcert to the authority that signed the server's certificate"
        }
        _ => "check sslcert and sslkey, and the server's TLS settings",
    }
}

fn io_cause(error: &tokio_postgres::Error) -> Option<&io::Error> {
    error.source()?.downcast_ref()
}

/// One line with the server's message, or the cause beneath the driver's own summary.
pub fn describe(error: &tokio_postgres::Error) -> String {
    if let Some(failure) = ConnectError::behind(error) {
        return failure.to_string();
    }
    one_line(&match (error.as_db_error(), error.source()) {
        (Some(server), _) => {
            let notes = [server.detail(), server.hint()].into_iter().flatten();
            notes.fold(server.message().to_owned(), |line, note| {
                format!("{}. {note}", line.trim_end_matches('.'))
            })
        }
        (None, Some(cause)) => format!("{error}: {cause}"),
        (None, None) => error.to_string(),
    })
}

fn one_line(text: &str) -> String {
    text.replace(char::is_control, " ")
}
