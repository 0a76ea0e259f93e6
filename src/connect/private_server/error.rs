//! Why a private server could not be started or controlled.

use std::fmt::Display;

/// A failure of a [`PrivateServer`](super::PrivateServer), with the cause and, where there is one, the fix.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct PrivateServerError(pub(super) String);

pub(super) type Result<T> = std::result::Result<T, PrivateServerError>;

/// Says what was being attempted when a lower-level call failed.
pub(super) trait Attempting<T> {
    fn attempting(self, action: impl Display) -> Result<T>;
}

impl<T, E: Display> Attempting<T> for std::result::Result<T, E> {
    fn attempting(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| PrivateServerError(format!("cannot {action}: {cause}")))
    }
}
