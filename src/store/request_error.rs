//! Errors as front ends show them: what kind of thing went wrong, in which column, and how to fix it.

use std::fmt;

use serde::Serialize;
use tokio_postgres::error::{DbError, SqlState};

use super::Error;
use super::definition::COLUMNS;

pub(crate) type Answer<T> = Result<T, RequestError>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "web", derive(utoipa::ToSchema))]
pub(crate) enum ErrorKind {
    NotFound,
    /// The job changed after the expected `version` was read.
    StaleVersion,
    NameTaken,
    Invalid,
    /// Valid, but not as things stand: a retry of a slot that succeeded, for one.
    Conflict,
    Denied,
    /// The database cannot be reached, or cannot serve this now.
    Unavailable,
    Internal,
}

/// Why a request was not carried out.
#[derive(Clone, Debug, Serialize, thiserror::Error)]
#[cfg_attr(feature = "web", derive(utoipa::ToSchema))]
pub(crate) struct RequestError {
    pub kind: ErrorKind,
    pub message: String,
    /// How to fix it.
    pub hint: Option<String>,
    /// The column or argument at fault, when known.
    pub column: Option<String>,
}

impl RequestError {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), hint: None, column: None }
    }

    pub(crate) fn invalid(column: &str, problem: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Invalid, format!("{column}: {problem}")).column(column)
    }

    pub(crate) fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    pub(crate) fn column(self, column: &str) -> Self {
        Self { column: Some(column.into()), ..self }
    }
}

impl fmt::Display for RequestError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hint {
            Some(hint) => write!(f, "{}. {hint}", self.message.trim_end_matches('.')),
            None => f.write_str(&self.message),
        }
    }
}

impl From<Error> for RequestError {
    fn from(error: Error) -> Self {
        let Some(server) = error.as_db_error() else {
            let kind = match &error {
                Error::Refused(_) => ErrorKind::Invalid,
                Error::Database(cause) if !cause.is_closed() => ErrorKind::Internal,
                _ => ErrorKind::Unavailable,
            };
            return Self::new(kind, error.to_string());
        };
        let kind = classify(server);
        let inferred = || (kind == ErrorKind::Invalid).then(|| column_named_in(server.message())).flatten();
        let access = (kind == ErrorKind::Denied).then_some(
            "Log in as the owner of the schema chime, or see what chime.grant_access() can give this role.",
        );
        Self {
            kind,
            message: server.message().into(),
            hint: server.hint().or(access).map(Into::into),
            column: server.column().or_else(inferred).map(Into::into),
        }
    }
}

impl From<tokio_postgres::Error> for RequestError {
    fn from(error: tokio_postgres::Error) -> Self {
        Error::from(error).into()
    }
}

fn classify(error: &DbError) -> ErrorKind {
    match *error.code() {
        SqlState::UNDEFINED_OBJECT => ErrorKind::NotFound,
        SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE if error.column() == Some("version") => {
            ErrorKind::StaleVersion
        }
        SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE => ErrorKind::Conflict,
        SqlState::UNIQUE_VIOLATION if error.constraint() == Some("cron_jobs_name_key") => {
            ErrorKind::NameTaken
        }
        SqlState::INSUFFICIENT_PRIVILEGE => ErrorKind::Denied,
        SqlState::READ_ONLY_SQL_TRANSACTION => ErrorKind::Unavailable,
        ref other => match &other.code()[..2] {
            "22" | "23" | "54" => ErrorKind::Invalid,
            "08" | "40" | "53" | "55" | "57" => ErrorKind::Unavailable,
            _ => ErrorKind::Internal,
        },
    }
}

/// Our checks name the column that they refuse. Quoted stretches are the user's text, and don't count.
fn column_named_in(message: &str) -> Option<&'static str> {
    let problem = message.split_once("\": ").map_or(message, |(_job, problem)| problem);
    let words = problem.split('"').step_by(2).flat_map(|ours| ours.split([' ', '(', ',']));
    let mut columns = words.filter_map(|word| COLUMNS.iter().copied().find(|column| *column == word));
    if problem.starts_with("time zone") { Some("timezone") } else { columns.next() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_column_is_read_from_our_words_and_never_from_the_users() {
        for (message, column) in [
            (r#"job "every name": hour 25 in cron_expr "0 25 * * *" is out of range"#, Some("cron_expr")),
            (r#"job "j": "@kind every" in cron_expr is not a known macro"#, Some("cron_expr")),
            (r#"job "j": time zone "x" is not an IANA name"#, Some("timezone")),
            (r#"job "j": ends_at 2027-01-01 is not after starts_at 2027-01-02"#, Some("ends_at")),
            (r#"job "j": run 7 stands for 3 slots"#, None),
        ] {
            assert_eq!(column_named_in(message), column, "{message}");
        }
    }
}
