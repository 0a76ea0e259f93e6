//! A process group that ends with its owner, however that ends.

use std::io;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use tokio::process::{Child, Command};

/// Its input closes when the node dies, even by SIGKILL, and it then takes its group with it.
const LEADER: &str = "trap '' HUP INT QUIT TERM USR1 USR2; read -r _; kill -s KILL 0";

/// Dropping it kills every member. The leader is not reaped before then, so its id cannot pass to another group.
pub(super) struct Group {
    _leader: Child,
    id: Pid,
    released: bool,
}

impl Group {
    pub(super) fn new() -> io::Result<Self> {
        let leader = Command::new("/bin/sh")
            .args(["-c", LEADER, "pgchime-watchdog"])
            .env_clear()
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        let id = Pid::from_raw(leader.id().expect("not awaited yet").cast_signed());
        Ok(Self { _leader: leader, id, released: false })
    }

    /// Consumes the command, whose copies of the child's pipes would keep them open.
    pub(super) fn spawn(&self, mut command: Command) -> io::Result<Child> {
        command.process_group(self.id.as_raw()).kill_on_drop(true).spawn()
    }

    pub(super) fn signal(&self, signal: Signal) {
        let _ = killpg(self.id, signal);
    }

    /// Ends the leader alone.
    pub(super) fn release(mut self) {
        self.released = true;
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let _ = if self.released { kill(self.id, Signal::SIGKILL) } else { killpg(self.id, Signal::SIGKILL) };
    }
}
