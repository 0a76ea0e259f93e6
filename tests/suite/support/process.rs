use std::process::{ExitStatus, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::NamedTempFile;
use tokio::process::{Child, Command};

use super::{DEADLINE, eventually};

/// The one that Cargo built, unless `PGCHIME_TEST_BINARY` names another.
pub(crate) fn binary() -> String {
    std::env::var("PGCHIME_TEST_BINARY").unwrap_or_else(|_| env!("CARGO_BIN_EXE_pgchime").into())
}

/// The binary, with none of the developer's own database or pgchime settings.
pub(crate) fn pgchime() -> Command {
    let mut command = Command::new(binary());
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("PG") && name != "PGCHIME_PG_BIN") {
        command.env_remove(name);
    }
    command.env_remove("DATABASE_URL").stdin(Stdio::null()).kill_on_drop(true);
    command
}

/// A long-running `pgchime`. It is killed on drop, and a failing test prints its log.
pub(crate) struct NodeProcess {
    child: Child,
    log: NamedTempFile,
}

impl NodeProcess {
    pub(crate) fn spawn(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let file = || log.as_file().try_clone().unwrap();
        Self { child: command.stdout(file()).stderr(file()).spawn().unwrap(), log }
    }

    pub(crate) async fn ready(mut self) -> Self {
        eventually("the node to be ready", async || {
            assert_eq!(self.child.try_wait().unwrap(), None, "the node ended");
            self.log().contains("node ready").then_some(())
        })
        .await;
        self
    }

    /// Standard output and error so far.
    pub(crate) fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.log.path()).unwrap()).into_owned()
    }

    /// Waits for a line that contains `text`, and returns it.
    pub(crate) async fn logged(&self, text: &str) -> String {
        let what = format!("a log line with {text:?}");
        eventually(&what, async || self.log().lines().find(|line| line.contains(text)).map(str::to_owned))
            .await
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id().expect("the node is running") as i32), signal).unwrap();
    }

    #[allow(dead_code, reason = "only the fault suite needs it")]
    pub(crate) fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub(crate) async fn exited(&mut self) -> ExitStatus {
        tokio::time::timeout(DEADLINE, self.child.wait()).await.expect("the node did not end").unwrap()
    }

    /// Stops it gracefully.
    pub(crate) async fn stop(&mut self) {
        self.signal(Signal::SIGTERM);
        assert!(self.exited().await.success());
    }

    pub(crate) async fn kill(&mut self) {
        self.child.kill().await.unwrap();
    }
}

impl Drop for NodeProcess {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            eprintln!(
                "--- the node's log ends:\n{}",
                &log[log.ceil_char_boundary(log.len().saturating_sub(4000))..]
            );
        }
    }
}
