//! The settings of `http` and `shell` jobs, and where secrets come from.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::Semaphore;

use super::NodeBuilder;
use super::term::Capacity;
use crate::connect::http::Http;
use crate::job::JobKind;
use crate::kinds::Kind;
use crate::kinds::http::HttpKind;
use crate::kinds::secrets::Secrets;
use crate::kinds::shell::ShellKind;
use crate::store::Error;

pub(super) struct KindSettings {
    /// For whatever calls out.
    pub http: Http,
    pub secrets: Arc<Secrets>,
    allow_shell: bool,
    shell_env: Vec<String>,
    http_concurrency: usize,
    shell_concurrency: usize,
}

impl Default for KindSettings {
    fn default() -> Self {
        let (http, secrets, shell_env) = <_>::default();
        Self { http, secrets, allow_shell: false, shell_env, http_concurrency: 256, shell_concurrency: 32 }
    }
}

impl KindSettings {
    pub(super) fn capacities(&self) -> impl Iterator<Item = (JobKind, Capacity)> {
        let capacity =
            |kind: Arc<dyn Kind>, places| Capacity { kind, places: Arc::new(Semaphore::new(places)) };
        let http = capacity(Arc::new(HttpKind(self.http.clone())), self.http_concurrency);
        let shell = self
            .allow_shell
            .then(|| capacity(Arc::new(ShellKind::new(&self.shell_env)), self.shell_concurrency));
        [(JobKind::Http, http)].into_iter().chain(shell.map(|shell| (JobKind::Shell, shell)))
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        for (kind, count) in [("an HTTP", self.http_concurrency), ("a shell", self.shell_concurrency)] {
            if !(1..=100_000).contains(&count) {
                return Err(Error::Refused(format!(
                    "{kind} concurrency of {count} is out of range. Use between 1 and 100000."
                )));
            }
        }
        match &self.secrets.folder {
            Some(folder) if !folder.is_dir() => Err(Error::Refused(format!(
                "the secrets directory {} is not there. Name a folder with one file for each secret.",
                folder.display()
            ))),
            _ => Ok(()),
        }
    }
}

impl NodeBuilder {
    /// Whether to run `shell` jobs, which lets every admin of the schema run programs here. False by default.
    pub fn allow_shell(mut self, allow: bool) -> Self {
        self.config.kinds.allow_shell = allow;
        self
    }

    /// Passes one more of this process's environment variables on to `shell` jobs.
    pub fn shell_env(mut self, name: &str) -> Self {
        self.config.kinds.shell_env.push(name.trim().to_owned());
        self
    }

    /// Whether requests may go to link-local and cloud metadata addresses. False by default.
    pub fn allow_link_local(mut self, allow: bool) -> Self {
        self.config.kinds.http = Http::new(allow);
        self
    }

    /// How many `http` runs may be in progress at once. 256 by default.
    pub fn http_concurrency(mut self, runs: usize) -> Self {
        self.config.kinds.http_concurrency = runs;
        self
    }

    /// How many `shell` runs may be in progress at once. 32 by default.
    pub fn shell_concurrency(mut self, runs: usize) -> Self {
        self.config.kinds.shell_concurrency = runs;
        self
    }

    /// A folder with one file for each `$secret(NAME)`. A variable `PGCHIME_SECRET_NAME` comes first.
    pub fn secrets_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        Arc::make_mut(&mut self.config.kinds.secrets).folder = Some(folder.into());
        self
    }

    /// Sets `$secret(name)`, ahead of the environment and the folder.
    pub fn secret(mut self, name: &str, value: impl Into<String>) -> Self {
        Arc::make_mut(&mut self.config.kinds.secrets).given.insert(name.to_ascii_uppercase(), value.into());
        self
    }
}
