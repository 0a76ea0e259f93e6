//! The folder that holds a private server: its lock, password, port, log, socket and data.

use std::fs::{self, File, OpenOptions, Permissions, TryLockError};
use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::signal::kill;
use nix::unistd::{Pid, Uid};
use rand::distr::{Alphanumeric, SampleString};

use super::account::Account;
use super::error::{Attempting, PrivateServerError, Result};

const LOCK: &str = "pgchime.lock";
const MAX_LOG_BYTES: u64 = 10 << 20;

/// A socket's path holds 103 bytes on macOS, of which `/.s.PGSQL.65535` takes 15.
const MAX_SOCKET_FOLDER_BYTES: usize = 88;

/// The folder itself stays the launcher's, so the server's user cannot swap the files that root writes.
pub(super) struct Folder {
    pub(super) path: PathBuf,
    pub(super) data: PathBuf,
    pub(super) lock: File,
}

impl Folder {
    /// Creates the folder if need be, and locks it.
    pub(super) fn claim(path: &Path) -> Result<Self> {
        let shown = path.display();
        create_passable(path).attempting(format_args!("create {shown}"))?;
        let path = path.canonicalize().attempting(format_args!("open {shown}"))?;
        if path.metadata().attempting(format_args!("open {shown}"))?.uid() != Uid::effective().as_raw() {
            return Err(PrivateServerError(format!(
                "{shown} belongs to another user; choose another folder"
            )));
        }
        let entries = path.read_dir().attempting(format_args!("open {shown}"))?;
        let is_empty = entries.flatten().all(|entry| entry.file_name() == "lost+found");
        if !is_empty && !path.join(LOCK).exists() {
            return Err(PrivateServerError(format!(
                "{shown} holds other files; choose an empty or new folder"
            )));
        }
        let mode = if Uid::effective().is_root() { 0o711 } else { 0o700 };
        fs::set_permissions(&path, Permissions::from_mode(mode))
            .attempting(format_args!("protect {shown}"))?;
        Ok(Self { lock: lock(&path)?, data: path.join("data"), path })
    }

    /// The major version of the data, once there is any.
    pub(super) fn major_version(&self) -> Option<u32> {
        fs::read_to_string(self.data.join("PG_VERSION")).ok()?.trim().parse().ok()
    }

    pub(super) fn read(&self, name: &str) -> Result<String> {
        let path = self.path.join(name);
        let text = fs::read_to_string(&path).attempting(format_args!("read {}", path.display()))?;
        Ok(text.trim().to_owned())
    }

    pub(super) fn write(&self, name: &str, text: &str) -> Result<PathBuf> {
        let path = self.path.join(name);
        let file = private_file().write(true).truncate(true).open(&path);
        file.and_then(|mut file| file.write_all(text.as_bytes()))
            .attempting(format_args!("write {}", path.display()))?;
        Ok(path)
    }

    pub(super) fn log_path(&self) -> PathBuf {
        self.path.join("server.log")
    }

    /// The log, opened for appending. One that has grown large is started afresh.
    pub(super) fn open_log(&self) -> Result<File> {
        let path = self.log_path();
        let open = || {
            let log = private_file().append(true).open(&path)?;
            if log.metadata()?.len() > MAX_LOG_BYTES {
                log.set_len(0)?;
            }
            std::io::Result::Ok(log)
        };
        open().attempting(format_args!("open {}", path.display()))
    }

    /// The port of the last start if it is still free, else another.
    pub(super) fn choose_port(&self) -> Result<u16> {
        let last = self.read("port").ok().and_then(|port| port.parse().ok());
        // Below the ephemeral range, so that no outgoing connection takes the port during a restart.
        let others = std::iter::repeat_with(|| rand::random_range(20_000..32_000)).take(100);
        let port = last.into_iter().chain(others).find(|&port| is_free(port));
        let port = port.ok_or_else(|| PrivateServerError("cannot find a free port on 127.0.0.1".into()))?;
        self.write("port", &port.to_string())?;
        Ok(port)
    }

    /// Where the socket goes, unless that path is too long or cannot be written in a list of hosts.
    pub(super) fn socket_folder(&self) -> Option<PathBuf> {
        let path = self.path.join("socket");
        let fits = |text: &str| text.len() <= MAX_SOCKET_FOLDER_BYTES && !text.contains([',', '"', '\n']);
        path.to_str().is_some_and(fits).then_some(path)
    }

    pub(super) fn check_reachable_by(&self, account: &Account) -> Result<()> {
        if account.can_enter(&self.path) {
            return Ok(());
        }
        Err(PrivateServerError(format!(
            "PostgreSQL does not run as root, and the user {} cannot reach {}; \
             choose a folder outside root's home, such as one in /var/lib",
            account.name(),
            self.path.display()
        )))
    }
}

pub(super) fn is_free(port: u16) -> bool {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok()
}

pub(super) fn new_password() -> String {
    Alphanumeric.sample_string(&mut rand::rng(), 24)
}

/// An unused name for a temporary folder.
pub(super) fn temporary_path(parent: &Path) -> PathBuf {
    parent.join(format!("pgchime-{}", Alphanumeric.sample_string(&mut rand::rng(), 12)))
}

/// Creates a folder and its parents so that the server's user can pass through them, whatever the umask.
pub(super) fn create_passable(path: &Path) -> std::io::Result<()> {
    let missing: Vec<_> =
        path.ancestors().take_while(|path| !path.as_os_str().is_empty() && !path.exists()).collect();
    fs::create_dir_all(path)?;
    if Uid::effective().is_root() {
        missing.iter().try_for_each(|path| fs::set_permissions(path, Permissions::from_mode(0o755)))?;
    }
    Ok(())
}

fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.create(true).mode(0o600);
    options
}

/// The lock outlives a killed launcher until its watchdog has stopped the server, which is worth waiting for.
fn lock(folder: &Path) -> Result<File> {
    let path = folder.join(LOCK);
    let action = format!("lock {}", path.display());
    let mut file = private_file().append(true).open(&path).attempting(&action)?;
    let started = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => break,
            Err(TryLockError::Error(error)) => return Err(error).attempting(&action),
            Err(TryLockError::WouldBlock) => {}
        }
        let holder = fs::read_to_string(&path).unwrap_or_default();
        let is_alive = holder.parse().is_ok_and(|pid| kill(Pid::from_raw(pid), None).is_ok());
        if started.elapsed() > Duration::from_secs(if is_alive { 1 } else { 40 }) {
            return Err(PrivateServerError(format!(
                "{} is in use by another pgchime (process {holder}); stop that one, or choose another folder",
                folder.display()
            )));
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    file.set_len(0).and_then(|()| write!(file, "{}", std::process::id())).attempting(&action)?;
    Ok(file)
}
