//! A data folder and the processes that work on it. Everything here blocks, and belongs to no runtime.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, Uid};

use super::account::Account;
use super::binaries::{self, Need};
use super::error::{Attempting, PrivateServerError, Result};
use super::folder::{self, Folder};
use super::watchdog::Watchdog;
use super::{PrivateServerBuilder, SUPERUSER};
use crate::connect::Environment;

const START_DEADLINE: Duration = Duration::from_secs(120);
const STOP_STEP_DEADLINE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(5);
const LOCALE: &str = if cfg!(target_os = "macos") { "en_US.UTF-8" } else { "C.UTF-8" };

/// PostgreSQL's fast shutdown.
pub(super) const CLEANLY: Signal = Signal::SIGINT;
/// PostgreSQL's immediate shutdown, after which it recovers as from a crash.
pub(super) const AT_ONCE: Signal = Signal::SIGQUIT;

pub(super) struct Cluster {
    processes: Mutex<Processes>,
    /// The running server's process id, or 0. Readable while `processes` is held through a restart.
    pid: AtomicU32,
    pub(super) folder: Folder,
    pub(super) bin: PathBuf,
    pub(super) socket_folder: PathBuf,
    pub(super) port: u16,
    pub(super) tcp: bool,
    pub(super) password: String,
    pub(super) settings: Vec<(String, String)>,
    account: Account,
    last_signal: Signal,
}

struct Processes {
    server: Option<Child>,
    watchdog: Watchdog,
}

impl Cluster {
    pub(super) fn launch(plan: PrivateServerBuilder) -> Result<Self> {
        let path = plan.folder.clone().unwrap_or_else(|| folder::temporary_path(&temporary_parent()));
        let folder = Folder::claim(&path)?;
        let mut temporary = Vec::from_iter(plan.folder.is_none().then(|| folder.path.clone()));
        let socket_folder = folder.socket_folder().unwrap_or_else(|| {
            let short = folder::temporary_path(Path::new("/tmp"));
            temporary.push(short.clone());
            short
        });
        let last_signal = if plan.folder.is_some() { CLEANLY } else { AT_ONCE };
        let watchdog = Watchdog::spawn(last_signal, &temporary, &folder.lock)?;

        let account = Account::for_data(&folder.data)?;
        folder.check_reachable_by(&account)?;
        let need =
            Need { account: &account, data: folder.major_version().map(|major| (&*folder.path, major)) };
        let bin = match &plan.primary {
            Some(primary) => primary.bin.clone(),
            None => binaries::locate(&need, &Environment::current())?,
        };
        let password = match &plan.primary {
            _ if folder.data.exists() => folder.read("password")?,
            Some(primary) => primary.password.clone(),
            None => folder::new_password(),
        };
        // A standby refuses to start with lower limits than its primary.
        let inherited = plan.primary.iter().flat_map(|primary| primary.settings.clone());
        let mut cluster = Self {
            processes: Mutex::new(Processes { server: None, watchdog }),
            pid: AtomicU32::new(0),
            settings: inherited.chain(plan.settings).collect(),
            port: 5432,
            tcp: plan.tcp,
            folder,
            bin,
            socket_folder,
            password,
            account,
            last_signal,
        };
        if cluster.folder.data.exists() {
            cluster.clear_leftovers()?;
        } else {
            cluster.create_data(plan.primary.as_deref())?;
        }
        cluster.account.make_private_folder(&cluster.socket_folder)?;
        cluster.start_on_a_free_port()?;
        Ok(cluster)
    }

    /// Builds the data under another name, so that an interrupted attempt is never taken for a database.
    fn create_data(&self, primary: Option<&Cluster>) -> Result<()> {
        let draft = self.folder.path.join("data.new");
        self.account.make_private_folder(&draft)?;
        self.folder.write("password", &self.password)?;
        let handover = self.folder.write("password.new", &self.password)?;
        self.account.give(&handover)?;
        let mut command = self.program(if primary.is_some() { "pg_basebackup" } else { "initdb" });
        match primary {
            Some(primary) => command
                .args([
                    "--write-recovery-conf",
                    "--checkpoint=fast",
                    "--port",
                    &primary.port.to_string(),
                    "--host",
                ])
                .arg(&primary.socket_folder)
                .env("PGPASSWORD", &self.password),
            None => command
                .args(["--auth=scram-sha-256", "--encoding=UTF8", "--locale", LOCALE, "--pwfile"])
                .arg(&handover),
        };
        command.args(["--username", SUPERUSER, "--pgdata"]).arg(&draft);
        command.args((self.last_signal == AT_ONCE).then_some("--no-sync"));
        self.run(command, "create the database")?;
        fs::remove_file(handover)
            .and_then(|()| fs::rename(draft, &self.folder.data))
            .attempting("create the database")
    }

    /// We hold the lock, so a pid file is stale, or belongs to a server whose watchdog was killed too.
    /// Its socket tells which; its process id may be anybody's by now.
    fn clear_leftovers(&self) -> Result<()> {
        let lines = self.read_pid_file();
        if let [_, data, _, port, socket_folder, ..] = &lines[..]
            && Path::new(data) == self.folder.data
            && UnixStream::connect(format!("{socket_folder}/.s.PGSQL.{port}")).is_ok()
        {
            self.control(&["stop", "--mode=fast"], "stop the server that an earlier start left running")?;
        }
        match fs::remove_file(self.folder.data.join("postmaster.pid")) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            removal => removal.attempting("remove a stale postmaster.pid"),
        }
    }

    fn start_on_a_free_port(&mut self) -> Result<()> {
        loop {
            if self.tcp {
                self.port = self.folder.choose_port()?;
            }
            match self.restart() {
                // Another process took the port between our look and the server's start.
                Err(_) if self.tcp && !folder::is_free(self.port) => {}
                outcome => return outcome,
            }
        }
    }

    pub(super) fn restart(&self) -> Result<()> {
        let mut processes = self.processes();
        self.end(&mut processes, CLEANLY)?;
        let log = self.folder.open_log()?;
        let logged_before = log.metadata().map_or(0, |log| log.len());
        let mut command = self.program("postgres");
        command
            .arg("-D")
            .arg(&self.folder.data)
            .args(["-p", &self.port.to_string(), "-k"])
            .arg(&self.socket_folder);
        command.args(["-h", if self.tcp { "127.0.0.1" } else { "" }, "-c", "unix_socket_permissions=0700"]);
        for (name, value) in &self.settings {
            command.arg("-c").arg(format!("{name}={value}"));
        }
        let server = command.stdout(Stdio::null()).stderr(log).spawn().attempting("start PostgreSQL")?;
        processes.watchdog.watch(Some(server.id()));
        self.pid.store(server.id(), Ordering::Relaxed);
        if self.becomes_ready(processes.server.insert(server)) {
            return Ok(());
        }
        self.end(&mut processes, AT_ONCE)?;
        Err(PrivateServerError(format!("PostgreSQL did not start: {}", self.complaints_since(logged_before))))
    }

    fn becomes_ready(&self, server: &mut Child) -> bool {
        let (started, pid) = (Instant::now(), server.id().to_string());
        while started.elapsed() < START_DEADLINE && matches!(server.try_wait(), Ok(None)) {
            if let [owner, _, _, _, _, _, _, status] = &self.read_pid_file()[..]
                && *owner == pid
                && matches!(status.as_str(), "ready" | "standby")
            {
                return true;
            }
            std::thread::sleep(POLL);
        }
        false
    }

    fn complaints_since(&self, offset: u64) -> String {
        let log = fs::read(self.folder.log_path()).unwrap_or_default();
        let log = String::from_utf8_lossy(log.get(offset as usize..).unwrap_or_default());
        let lines: Vec<_> = log.lines().collect();
        let first_fatal = lines.iter().position(|line| line.contains("FATAL") || line.contains("PANIC"));
        let start = first_fatal.unwrap_or(lines.len()).saturating_sub(2);
        lines[start..].iter().take(5).copied().collect::<Vec<_>>().join(" | ")
    }

    pub(super) fn stop(&self, signal: Signal) -> Result<()> {
        self.end(&mut self.processes(), signal)
    }

    fn end(&self, processes: &mut Processes, signal: Signal) -> Result<()> {
        let Some(server) = &mut processes.server else { return Ok(()) };
        let pid = Pid::from_raw(server.id().cast_signed());
        let mut signals = [signal, AT_ONCE, Signal::SIGKILL].into_iter();
        let mut next_signal_at = Instant::now();
        while server.try_wait().attempting("stop PostgreSQL")?.is_none() {
            if Instant::now() >= next_signal_at {
                let signal = signals.next().ok_or("it outlasts SIGKILL").attempting("stop PostgreSQL")?;
                kill(pid, signal).and_then(|()| kill(pid, Signal::SIGCONT)).attempting("stop PostgreSQL")?;
                next_signal_at += STOP_STEP_DEADLINE;
            }
            std::thread::sleep(POLL);
        }
        processes.server = None;
        processes.watchdog.watch(None);
        self.pid.store(0, Ordering::Relaxed);
        Ok(())
    }

    pub(super) fn pid(&self) -> Option<u32> {
        Some(self.pid.load(Ordering::Relaxed)).filter(|&pid| pid != 0)
    }

    pub(super) fn control(&self, arguments: &[&str], action: &str) -> Result<()> {
        let mut command = self.program("pg_ctl");
        command.args(arguments).args(["--wait", "--pgdata"]).arg(&self.folder.data);
        self.run(command, action)
    }

    fn run(&self, mut command: Command, action: &str) -> Result<()> {
        let mut processes = self.processes();
        let child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().attempting(action)?;
        processes.watchdog.watch(self.pid().or(Some(child.id())));
        let output = child.wait_with_output();
        processes.watchdog.watch(self.pid());
        let output = output.attempting(action)?;
        if output.status.success() {
            return Ok(());
        }
        Err(String::from_utf8_lossy(&output.stderr).trim().replace('\n', " | ")).attempting(action)
    }

    fn program(&self, name: &str) -> Command {
        self.account.command(self.bin.join(name))
    }

    fn read_pid_file(&self) -> Vec<String> {
        let text = fs::read_to_string(self.folder.data.join("postmaster.pid")).unwrap_or_default();
        text.lines().map(|line| line.trim().to_owned()).collect()
    }

    fn processes(&self) -> MutexGuard<'_, Processes> {
        self.processes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if let Err(error) = self.stop(self.last_signal) {
            tracing::warn!("{error}");
        }
    }
}

/// Root's own temporary folder may be closed to the server's user.
fn temporary_parent() -> PathBuf {
    let usual = std::env::temp_dir();
    let is_closed = || Account::for_data(Path::new("")).is_ok_and(|account| !account.can_enter(&usual));
    if Uid::effective().is_root() && is_closed() { "/tmp".into() } else { usual }
}
