use std::ffi::OsStr;
use std::io::{Read, Seek, SeekFrom};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::NamedTempFile;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use super::clock::wait_for;
use super::usage;

/// A command that sees none of the user's own database or pgchime settings.
pub(crate) fn isolated_command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("PG")) {
        command.env_remove(name);
    }
    command.env_remove("DATABASE_URL").env_remove("RUST_LOG").kill_on_drop(true);
    command
}

/// A node or a peer, which logs to a file and is killed on drop.
pub(crate) struct Process {
    pub pid: i32,
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
    log: NamedTempFile,
}

impl Process {
    pub(crate) fn spawn(command: &mut Command) -> Result<Self> {
        let log = NamedTempFile::new()?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log.reopen()?);
        let mut child =
            command.spawn().with_context(|| format!("cannot run {:?}", command.as_std().get_program()))?;
        let answers = BufReader::new(child.stdout.take().context("no output")?).lines();
        Ok(Self { pid: child.id().context("it ended at once")?.cast_signed(), child, answers, log })
    }

    /// Waits until it logs that it is ready, as pgchime and the peers' programs all do.
    pub(crate) async fn ready(mut self) -> Result<Self> {
        let mut log = self.log.reopen()?;
        let mut text = Vec::new();
        wait_for("a process to be ready", Duration::from_millis(10), async || {
            self.check_alive()?;
            log.read_to_end(&mut text)?;
            Ok(String::from_utf8_lossy(&text).contains(" ready"))
        })
        .await?;
        Ok(self)
    }

    pub(crate) fn check_alive(&mut self) -> Result<()> {
        match self.child.try_wait()? {
            Some(status) => bail!("a process ended ({status}). Its log ends:\n{}", self.log_tail()?),
            None => Ok(()),
        }
    }

    fn log_tail(&self) -> Result<String> {
        let (mut log, mut tail) = (self.log.reopen()?, Vec::new());
        log.seek(SeekFrom::Start(log.metadata()?.len().saturating_sub(2000)))?;
        log.read_to_end(&mut tail)?;
        Ok(String::from_utf8_lossy(&tail).into_owned())
    }

    /// Sends it an empty line, and returns the line that it answers with.
    pub(crate) async fn prompt(&mut self) -> Result<String> {
        self.child.stdin.as_mut().context("no input")?.write_all(b"\n").await?;
        match self.answers.next_line().await? {
            Some(answer) => Ok(answer),
            None => bail!("a process gave no answer. Its log ends:\n{}", self.log_tail()?),
        }
    }

    pub(crate) fn resident_megabytes(&self) -> Result<f64> {
        usage::megabytes(&format!("/proc/{}/status", self.pid), "VmRSS:")
    }

    pub(crate) fn peak_megabytes(&self) -> Result<f64> {
        usage::megabytes(&format!("/proc/{}/status", self.pid), "VmHWM:")
    }

    pub(crate) fn signal(&mut self, signal: Signal) -> Result<()> {
        self.check_alive()?;
        Ok(kill(Pid::from_raw(self.pid), signal)?)
    }

    /// Stops it gracefully.
    pub(crate) async fn stop(mut self) -> Result<()> {
        self.signal(Signal::SIGTERM)?;
        tokio::time::timeout(Duration::from_secs(60), self.child.wait())
            .await
            .context("a process did not stop")??;
        Ok(())
    }
}
