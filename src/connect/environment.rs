//! The variables that fill in what a connection string leaves out.

use std::collections::HashMap;
use std::path::PathBuf;

use nix::unistd::{Uid, User};

/// A set of environment variables: the process's, or any collected from name and value pairs.
#[derive(Clone, Default)]
pub struct Environment(HashMap<String, String>);

impl Environment {
    /// The variables of this process.
    pub fn current() -> Self {
        std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
            .collect()
    }

    /// An empty variable counts as unset, because compose files pass absent ones that way.
    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// A path in the home folder, if there is one.
    pub(super) fn in_home(&self, path: &str) -> Option<PathBuf> {
        let home = self.get("HOME").map(PathBuf::from).or_else(|| Some(account()?.dir))?;
        Some(home.join(path))
    }

    /// The operating system's name for the user, which is the default role.
    pub(super) fn user_name(&self) -> Option<String> {
        account().map(|user| user.name).or_else(|| self.get("USER").map(str::to_owned))
    }
}

impl<N: Into<String>, V: Into<String>> FromIterator<(N, V)> for Environment {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

fn account() -> Option<User> {
    User::from_uid(Uid::effective()).ok().flatten()
}
