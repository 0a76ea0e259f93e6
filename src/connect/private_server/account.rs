//! The operating-system user that the server runs as. PostgreSQL refuses to run as root.

use std::ffi::OsStr;
use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use nix::unistd::{Uid, User};

use super::error::{Attempting, PrivateServerError, Result};

/// What a server program inherits. The rest, `PG*` above all, describes the node and not the server.
const INHERITED: [&str; 5] = ["PATH", "TZ", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "LOCALE_ARCHIVE"];

/// The user to drop to, or `None` to stay as we are.
#[derive(Clone)]
pub(super) struct Account(Option<User>);

impl Account {
    /// For root: the owner of the existing data, else `postgres`, else `nobody`.
    pub(super) fn for_data(data: &Path) -> Result<Self> {
        if !Uid::effective().is_root() {
            return Ok(Self(None));
        }
        let owner = data.metadata().ok().and_then(|data| User::from_uid(data.uid().into()).ok().flatten());
        let usual =
            ["postgres", "nobody"].into_iter().filter_map(|name| User::from_name(name).ok().flatten());
        let user = owner.into_iter().chain(usual).find(|user| !user.uid.is_root()).ok_or_else(|| {
            PrivateServerError(
                "PostgreSQL does not run as root; create a user with `useradd -r postgres`".into(),
            )
        })?;
        Ok(Self(Some(user)))
    }

    pub(super) fn name(&self) -> &str {
        self.0.as_ref().map_or("the current user", |user| &user.name)
    }

    /// A command run as this user, in a process group of its own that a terminal's Ctrl-C does not reach.
    pub(super) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        command.env("LC_ALL", "C").current_dir("/").stdin(Stdio::null()).process_group(0);
        if let Some(user) = &self.0 {
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        }
        command
    }

    pub(super) fn can_enter(&self, folder: &Path) -> bool {
        let test = || self.command("/bin/sh").args(["-c", r#"test -x "$0""#]).arg(folder).status();
        self.0.is_none() || test().is_ok_and(|status| status.success())
    }

    pub(super) fn give(&self, path: &Path) -> Result<()> {
        let Some(user) = &self.0 else { return Ok(()) };
        chown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw())).attempting(format_args!(
            "give {} to {}",
            path.display(),
            user.name
        ))
    }

    /// Replaces `path` by an empty folder that only this user can enter.
    pub(super) fn make_private_folder(&self, path: &Path) -> Result<()> {
        if path.exists() {
            std::fs::remove_dir_all(path).attempting(format_args!("remove {}", path.display()))?;
        }
        DirBuilder::new().mode(0o700).create(path).attempting(format_args!("create {}", path.display()))?;
        self.give(path)
    }
}
