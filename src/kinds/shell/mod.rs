//! The `shell` kind.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::pin::pin;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use nix::sys::signal::Signal;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::process::Command;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::redactor::json_escaped;
use super::{Failure, Kind, Run, Success, plain_text};

mod group;
mod script;

use group::Group;

/// All that a command inherits, with `LC_*`. Any other variable of the node's may hold a credential.
const INHERITED: [&str; 7] = ["PATH", "HOME", "USER", "LOGNAME", "LANG", "TZ", "TMPDIR"];
/// From SIGTERM to SIGKILL.
const TERM_GRACE: Duration = Duration::from_secs(2);
/// How long the output may stay open after the shell has exited.
const LINGER: Duration = Duration::from_secs(1);

pub(crate) struct ShellKind {
    inherited: Vec<(OsString, OsString)>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    env: BTreeMap<String, Box<RawValue>>,
    cwd: Option<PathBuf>,
    stdin: Option<Box<RawValue>>,
}

impl Kind for ShellKind {
    fn run<'a>(&'a self, run: &'a Run) -> BoxFuture<'a, Result<Success, Failure>> {
        Box::pin(async move {
            let options: Options = run.options()?;
            let command = self.command(run, &options).await?;
            let input = match &options.stdin {
                Some(text) if text.get().starts_with('"') => Some(run.expand(&plain_text(text)).await?),
                Some(json) => Some(run.expand_with(json.get(), |_, secret| json_escaped(&secret)).await?),
                None => None,
            };
            match execute(run, command, input).await {
                Ok(status) if status.success() => Ok(Success::Done),
                Ok(status) => Err(exit_failure(run, status)),
                Err(error) if error.kind() == ErrorKind::ArgumentListTooLong => Err(Failure::new(
                    "the command, args or a variable is above the system's limit, on Linux 128 KiB each. \
                     Pass large input through \"stdin\" in task_data.",
                )),
                Err(error) => Err(Failure::new(format!("cannot run /bin/sh: {error}"))),
            }
        })
    }

    fn stop_grace(&self) -> Duration {
        TERM_GRACE + LINGER
    }
}

impl ShellKind {
    /// `passed` names more of the node's variables for commands to inherit.
    pub(crate) fn new(passed: &[String]) -> Self {
        // Or a command could read the node's environment and memory under /proc.
        #[cfg(target_os = "linux")]
        if let Err(error) = nix::sys::prctl::set_dumpable(false) {
            tracing::warn!("shell jobs can read this node's environment: {error}");
        }
        let is_inherited = |name: &str| {
            INHERITED.contains(&name) || name.starts_with("LC_") || passed.iter().any(|it| it == name)
        };
        Self {
            inherited: std::env::vars_os()
                .filter(|(name, _)| name.to_str().is_some_and(is_inherited))
                .collect(),
        }
    }

    async fn command(&self, run: &Run, options: &Options) -> Result<Command, Failure> {
        let written = run.started.command.replace("\r\n", "\n");
        let (script, secrets) = script::with_variables(&written).map_err(Failure::new)?;
        let mut command = Command::new("/bin/sh");
        command.args(["-c", "--", &script]).env_clear().envs(self.inherited.iter().cloned());
        for (name, value) in &options.env {
            command.env(name, run.expand(&plain_text(value)).await?);
        }
        for (variable, name) in secrets {
            command.env(variable, run.secret(name).await?);
        }
        command.envs(
            run.context_fields().map(|(field, value)| (format!("CHIME_{}", field.to_uppercase()), value)),
        );
        if let Some(folder) = &options.cwd {
            if !tokio::fs::metadata(folder).await.is_ok_and(|found| found.is_dir()) {
                return Err(Failure::new(format!(
                    "cwd \"{}\" is no directory on this node",
                    folder.display()
                )));
            }
            command.current_dir(folder);
        }
        Ok(command)
    }
}

async fn execute(run: &Run, mut command: Command, input: Option<String>) -> io::Result<ExitStatus> {
    // One pipe for both, which keeps their order.
    let (reader, writer) = io::pipe()?;
    let mut reader = pipe::Receiver::from_owned_fd(reader.into())?;
    let stdin = if input.is_some() { Stdio::piped() } else { Stdio::null() };
    command.stdin(stdin).stdout(writer.try_clone()?).stderr(writer);
    let group = Group::new()?;
    let mut child = group.spawn(command)?;
    // A command need not read its input.
    let _feeder = child.stdin.take().zip(input).map(|(mut stdin, input)| {
        AbortOnDropHandle::new(tokio::spawn(async move { stdin.write_all(input.as_bytes()).await }))
    });

    let collect = async {
        let mut buffer = vec![0; 16 * 1024];
        while let Ok(count @ 1..) = reader.read(&mut buffer).await {
            run.output.write(&buffer[..count]);
        }
    };
    let closed = collect.shared();
    let mut finished = pin!(async {
        let status = tokio::select! {
            status = child.wait() => status,
            () = closed.clone() => child.wait().await,
        };
        (status, timeout(LINGER, closed).await.is_ok())
    });
    tokio::select! {
        (status, output_closed) = &mut finished => {
            if output_closed {
                // What is left has redirected its output, as a daemon does, and is meant to stay.
                group.release();
            } else {
                run.output.cut();
                run.output.line("\n[ended the background processes that the command did not wait for]");
            }
            status
        }
        () = run.stopped() => {
            group.signal(Signal::SIGTERM);
            group.signal(Signal::SIGCONT);
            let _ = timeout(TERM_GRACE, finished).await;
            Err(ErrorKind::Interrupted.into())
        }
    }
}

fn exit_failure(run: &Run, status: ExitStatus) -> Failure {
    let mut error = match (status.code(), status.signal().map(Signal::try_from)) {
        (Some(code), _) => format!("exit status {code}"),
        (None, Some(Ok(signal))) => format!("ended by {signal}"),
        _ => status.to_string(),
    };
    // Alerts and status lists show the error alone, and the last line is the likeliest to say why.
    if let Some(line) = run.stored_output().as_deref().and_then(|output| output.trim_end().lines().last()) {
        error = format!("{error}: {}", &line[..line.floor_char_boundary(200)]);
    }
    Failure::new(error)
}
