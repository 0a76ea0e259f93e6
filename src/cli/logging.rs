//! Logs go to standard error, from a thread of their own, so that a slow reader never delays a run.

use std::io::{IsTerminal, Write};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Context;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// Lines beyond this much unwritten text are dropped, and counted.
const MOST_UNWRITTEN: usize = 32 << 20;

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub(super) struct Logging {
    /// error, warn, info or debug
    #[arg(long, global = true, env = "PGCHIME_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,

    /// How log lines are written
    #[arg(
        long,
        global = true,
        env = "PGCHIME_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    log_format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Logging {
    /// Dropping the result writes out what is left.
    pub(super) fn start(&self) -> anyhow::Result<impl Drop + use<>> {
        let spool = Arc::new(Spool::default());
        let writer = Arc::clone(&spool);
        std::thread::Builder::new()
            .name("log".into())
            .spawn(move || writer.write_out())
            .context("cannot start logging")?;

        // Libraries stay at warnings: the driver's debug lines hold query parameters, which can be secret.
        let filter = Targets::new()
            .with_default(self.log_level.min(LevelFilter::WARN))
            .with_target("pgchime", self.log_level);
        let lines = tracing_subscriber::fmt::layer().with_writer(Arc::clone(&spool)).with_target(false);
        let lines = match self.log_format {
            Format::Text => lines
                .with_ansi(std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
                .boxed(),
            Format::Json => lines.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(lines).with(filter).init();
        Ok(FlushOnDrop(spool))
    }
}

#[derive(Default)]
struct Spool {
    state: Mutex<Unwritten>,
    changed: Condvar,
}

#[derive(Default)]
struct Unwritten {
    text: Vec<u8>,
    dropped_lines: u64,
    writing: bool,
}

impl Spool {
    fn state(&self) -> MutexGuard<'_, Unwritten> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn write_out(&self) {
        loop {
            let waiting = self.changed.wait_while(self.state(), |state| state.text.is_empty());
            let mut state = waiting.unwrap_or_else(PoisonError::into_inner);
            let Unwritten { text, dropped_lines, .. } =
                std::mem::replace(&mut *state, Unwritten { writing: true, ..<_>::default() });
            drop(state);
            let _ = std::io::stderr().write_all(&text);
            if dropped_lines > 0 {
                tracing::warn!(
                    "{dropped_lines} log lines were dropped, because standard error was not read fast enough"
                );
            }
            // Lets a burst's lines gather into one write.
            std::thread::sleep(Duration::from_millis(2));
            self.state().writing = false;
            self.changed.notify_all();
        }
    }
}

impl Write for &Spool {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        let mut state = self.state();
        if state.text.is_empty() && !state.writing {
            self.changed.notify_all();
        }
        if state.text.len() < MOST_UNWRITTEN {
            state.text.extend_from_slice(line);
        } else {
            state.dropped_lines += 1;
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

struct FlushOnDrop(Arc<Spool>);

impl Drop for FlushOnDrop {
    fn drop(&mut self) {
        let unfinished = |state: &mut Unwritten| state.writing || !state.text.is_empty();
        drop(self.0.changed.wait_timeout_while(self.0.state(), Duration::from_secs(1), unfinished));
    }
}
