//! A child that cleans up when its input closes, which happens however this process ends.

use std::fs::File;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::Signal;

use super::error::{Attempting, Result};

pub(super) struct Watchdog(Child);

impl Watchdog {
    /// The watchdog shares `lock`, so the next launcher waits until the server is gone.
    pub(super) fn spawn(signal: Signal, temporary_folders: &[PathBuf], lock: &File) -> Result<Self> {
        let child = Command::new("/bin/sh")
            .args([
                "-c",
                include_str!("watchdog.sh"),
                "pgchime-watchdog",
                signal.as_str().trim_start_matches("SIG"),
            ])
            .args(temporary_folders)
            .current_dir("/")
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(lock.try_clone().attempting("share the folder's lock")?)
            .stderr(Stdio::null())
            .spawn();
        child.map(Self).attempting("start /bin/sh")
    }

    /// Names the process to stop, in place of the last one.
    pub(super) fn watch(&mut self, pid: Option<u32>) {
        let line = pid.map_or("\n".into(), |pid| format!("{pid}\n"));
        if let Some(Err(error)) = self.0.stdin.as_mut().map(|input| input.write_all(line.as_bytes())) {
            tracing::warn!("the private server's watchdog is gone: {error}");
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.0.wait();
    }
}
