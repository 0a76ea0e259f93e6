//! Processor time and memory, from /proc and the kernel's per-process clocks.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::time::ClockId;
use nix::unistd::Pid;

/// The unit of times in /proc, which Linux fixes at a hundredth of a second.
const TICK: Duration = Duration::from_millis(10);

pub(super) fn megabytes(file: &str, label: &str) -> Result<f64> {
    let text = fs::read_to_string(file)?;
    let kilobytes = text.lines().find_map(|line| line.strip_prefix(label)?.trim().strip_suffix(" kB"));
    Ok(kilobytes.with_context(|| format!("{file} has no {label}"))?.parse::<f64>()? / 1024.0)
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Cpu {
    /// Of the nodes or the peer, with the programs that they ran.
    pub node: Duration,
    /// Of every PostgreSQL process but the one that answers the benchmark.
    pub server: Duration,
}

/// Counts processor time from its start.
pub(crate) struct Meter {
    nodes: Vec<i32>,
    postmaster: i32,
    observer: i32,
    before: Cpu,
}

impl Meter {
    pub(super) fn new(postmaster: i32, observer: i32) -> Self {
        Self { nodes: Vec::new(), postmaster, observer, before: Cpu::default() }
    }

    pub(crate) fn with_nodes(self, pids: impl IntoIterator<Item = i32>) -> Self {
        Self { nodes: pids.into_iter().collect(), ..self }
    }

    pub(crate) fn start(self) -> Result<Self> {
        Ok(Self { before: self.read()?, ..self })
    }

    pub(crate) fn read(&self) -> Result<Cpu> {
        let backends =
            fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).filter(
                |&pid| pid != self.observer && Stat::of(pid).is_some_and(|it| it.parent == self.postmaster),
            );
        let server: Duration = backends.chain([self.postmaster]).filter_map(time_used).sum();
        let node: Duration = self.nodes.iter().copied().filter_map(time_used).sum();
        Ok(Cpu {
            node: node.saturating_sub(self.before.node),
            server: server.saturating_sub(self.before.server),
        })
    }
}

/// With its ended children. Its own share comes from its clock, because ticks are too coarse for a burst.
fn time_used(pid: i32) -> Option<Duration> {
    let own = ClockId::pid_cpu_clock_id(Pid::from_raw(pid)).and_then(ClockId::now).ok()?;
    Some(Duration::from(own) + Stat::of(pid)?.ended_children)
}

struct Stat {
    parent: i32,
    ended_children: Duration,
}

impl Stat {
    fn of(pid: i32) -> Option<Self> {
        let text = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let after_name: Vec<_> = text.rsplit_once(") ")?.1.split(' ').collect();
        // Numbered as in proc_pid_stat(5).
        let field = |number: usize| after_name.get(number - 3)?.parse::<u32>().ok();
        Some(Self { parent: field(4)?.cast_signed(), ended_children: TICK * (field(16)? + field(17)?) })
    }
}
