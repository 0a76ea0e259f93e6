use std::time::Duration;

use crate::connect::{ConnectError, describe};

/// Why pgchime could not do what it was asked. It displays as one line, without any password.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The connection string is wrong, or the server cannot be reached.
    #[error(transparent)]
    Connect(#[from] ConnectError),
    /// A statement failed.
    #[error("{}", describe(.0))]
    Database(tokio_postgres::Error),
    /// The server went silent.
    #[error("the database did not answer within {0:?}")]
    Timeout(Duration),
    /// The database's `chime` schema is missing, out of date, or not this role's.
    #[error("{0}")]
    Schema(String),
    /// A later pgchime has upgraded the schema, to this version.
    #[error(
        "the chime schema is at version {0}, which is too new for this pgchime ({ours}, schema version {latest}). Upgrade pgchime.",
        ours = env!("CARGO_PKG_VERSION"),
        latest = super::migrate::LATEST
    )]
    SchemaTooNew(i32),
    /// A setting or a request is not valid.
    #[error("{0}")]
    Refused(String),
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        match ConnectError::behind(&error) {
            Some(cause) => Self::Connect(cause.clone()),
            None => Self::Database(error),
        }
    }
}

impl Error {
    /// The server's own error, if it sent one.
    pub fn as_db_error(&self) -> Option<&tokio_postgres::error::DbError> {
        match self {
            Self::Database(error) => error.as_db_error(),
            _ => None,
        }
    }

    pub(crate) fn is_busy(&self) -> bool {
        matches!(self, Self::Connect(error) if error.is_busy())
    }
}
