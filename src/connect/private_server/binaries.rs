//! Finding PostgreSQL's server programs.

use std::path::{Path, PathBuf};

use super::account::Account;
use super::download;
use super::error::{PrivateServerError, Result};
use crate::connect::Environment;

const OLDEST_MAJOR: u32 = 15;

/// Folders that hold one installation per version, and the start of those installations' names.
const INSTALLATIONS: [(&str, &str); 7] = [
    ("/usr/lib/postgresql", ""),
    ("/usr", "pgsql-"),
    ("/opt/homebrew/opt", "postgresql"),
    ("/usr/local/opt", "postgresql"),
    ("/home/linuxbrew/.linuxbrew/opt", "postgresql"),
    ("/Applications/Postgres.app/Contents/Versions", ""),
    ("/usr/local", "pgsql"),
];

/// What the binaries must suit: the user that runs them, and the major version of any existing data.
pub(super) struct Need<'a> {
    pub(super) account: &'a Account,
    pub(super) data: Option<(&'a Path, u32)>,
}

impl Need<'_> {
    /// The major version in `bin`, if the account can run a server from there.
    pub(super) fn probe(&self, bin: &Path) -> Option<u32> {
        if !bin.join("initdb").exists() {
            return None;
        }
        let output = self.account.command(bin.join("postgres")).arg("--version").output().ok()?;
        let text = String::from_utf8(output.stdout).ok()?;
        text.split(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty())?.parse().ok()
    }

    pub(super) fn is_met_by(&self, bin: &Path) -> bool {
        self.probe(bin)
            .is_some_and(|major| major >= OLDEST_MAJOR && self.data.is_none_or(|(_, data)| data == major))
    }

    fn other_version(&self, found: &str) -> Option<PrivateServerError> {
        let (folder, major) = self.data?;
        Some(PrivateServerError(format!(
            "the data in {} is from PostgreSQL {major}, {found}; point PGCHIME_PG_BIN at the bin folder of \
             version {major}, or move the data away to start afresh",
            folder.display()
        )))
    }
}

/// `PGCHIME_PG_BIN`, else an installation, else a download.
pub(super) fn locate(need: &Need<'_>, environment: &Environment) -> Result<PathBuf> {
    match environment.get("PGCHIME_PG_BIN") {
        Some(bin) => check_named(need, &std::path::absolute(bin).unwrap_or_else(|_| bin.into())),
        None => choose(need, installed(environment), environment),
    }
}

fn check_named(need: &Need<'_>, bin: &Path) -> Result<PathBuf> {
    let shown = bin.display();
    let problem = match need.probe(bin) {
        None => format!("has no initdb and postgres that {} can run", need.account.name()),
        Some(major) if major < OLDEST_MAJOR => format!("has PostgreSQL {major}"),
        Some(major) => {
            let differs = need.data.is_some_and(|(_, data)| data != major);
            let error = need.other_version(&format!("but {shown} has version {major}")).filter(|_| differs);
            return error.map_or_else(|| Ok(bin.to_owned()), Err);
        }
    };
    Err(PrivateServerError(format!(
        "PGCHIME_PG_BIN is {shown}, which {problem}; point it at the bin folder of PostgreSQL {OLDEST_MAJOR} or later"
    )))
}

pub(super) fn choose(
    need: &Need<'_>,
    installed: impl Iterator<Item = PathBuf>,
    environment: &Environment,
) -> Result<PathBuf> {
    if let Some(bin) = installed.chain(download::cached(environment)).find(|bin| need.is_met_by(bin)) {
        return Ok(bin);
    }
    if need.data.is_some_and(|(_, major)| major != download::MAJOR) {
        return Err(need.other_version("which is not installed").expect("there is data"));
    }
    let cause = match download::fetch(environment) {
        Ok(bin) if need.is_met_by(&bin) => return Ok(bin),
        Ok(bin) => format!("the copy downloaded to {} does not run here", bin.display()),
        Err(error) => error.to_string(),
    };
    let os_release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
    Err(PrivateServerError(format!(
        "no PostgreSQL server of version {OLDEST_MAJOR} or later is installed, and {cause}; install one with: {}",
        install_command(&os_release)
    )))
}

/// In order of preference, and lazily: the first is usually the one.
fn installed(environment: &Environment) -> impl Iterator<Item = PathBuf> {
    let on_path = std::env::split_paths(environment.get("PATH").unwrap_or_default())
        .filter_map(|folder| Some(folder.join("initdb").canonicalize().ok()?.parent()?.to_owned()));
    let from_pg_config = std::iter::once_with(|| {
        let output = std::process::Command::new("pg_config").arg("--bindir").output().ok()?;
        Some(PathBuf::from(String::from_utf8(output.stdout).ok()?.trim())).filter(|bin| bin.is_absolute())
    });
    let packaged =
        INSTALLATIONS.into_iter().flat_map(|(parent, prefix)| newest_first(Path::new(parent), prefix));
    on_path.chain(from_pg_config.flatten()).chain(packaged)
}

pub(super) fn newest_first(parent: &Path, prefix: &str) -> Vec<PathBuf> {
    let mut bins: Vec<_> = (parent.read_dir().into_iter().flatten().flatten())
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .map(|entry| entry.path().join("bin"))
        .collect();
    bins.sort_by(|a, b| b.cmp(a));
    bins
}

fn install_command(os_release: &str) -> String {
    let ids = os_release.lines().filter(|line| line.starts_with("ID=") || line.starts_with("ID_LIKE="));
    let ids: String = ids.collect();
    let commands = [
        ("debian", "apt-get install postgresql"),
        ("amzn", "dnf install postgresql17-server"),
        ("rhel", "dnf module install postgresql:16"),
        ("fedora", "dnf install postgresql-server"),
        ("alpine", "apk add postgresql"),
        ("arch", "pacman -S postgresql"),
        ("suse", "zypper install postgresql-server"),
    ];
    let sudo = if nix::unistd::Uid::effective().is_root() { "" } else { "sudo " };
    match commands.iter().find(|(id, _)| ids.contains(id)) {
        Some((_, command)) => format!("{sudo}{command}"),
        None if cfg!(target_os = "macos") => "brew install postgresql@17".into(),
        None => "conda install -c conda-forge postgresql".into(),
    }
}
