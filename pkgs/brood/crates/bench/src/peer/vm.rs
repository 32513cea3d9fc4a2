//! One Firecracker process. Its files have the same relative names as every other's, each in a folder of its own.

use super::firecracker::Tap;
use super::link::{self, Link};
use super::snapshot::Snapshot;
use crate::host::Counters;
use crate::http;
use anyhow::{Context, Result, anyhow, bail};
use brood_wire::agent::PORT;
use brood_wire::files::clone_into;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use serde_json::{Value, json};
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use tempfile::TempDir;

pub const DISK: &str = "disk";
pub const VSOCK: &str = "vsock";
const API: &str = "api";
const LOG: &str = "log";

/// All that a VM needs but its process.
pub struct Place {
    command: Command,
    folder: TempDir,
    tap: String,
    link: Link,
    /// Tells when the API's socket is there, so that nobody spins or sleeps for it.
    changes: OwnedFd,
}

/// It is killed when it is dropped.
pub struct Vm {
    process: Child,
    api: Option<UnixStream>,
    place: Place,
}

impl Place {
    /// Its folder is made in `parent`, with a clone of `disk` or else an empty file.
    pub(super) fn new(binary: &Path, parent: &Path, tap: Tap, disk: Option<&Path>) -> Result<Self> {
        let folder = tempfile::tempdir_in(parent)?;
        let file = |name: &str| folder.path().join(name);
        let own_disk = File::create(file(DISK))?;
        if let Some(disk) = disk {
            clone_into(&File::open(disk)?, &own_disk)?;
        }
        let link = Link::new(UnixListener::bind(file(&format!("{VSOCK}_{PORT}")))?, tap.interface)?;

        let log = File::create(file(LOG))?;
        let mut command = Command::new(binary);
        command.args(["--api-sock", API, "--level", "error"]).current_dir(&folder).env_clear();
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);

        let changes = inotify::init(CreateFlags::CLOEXEC)?;
        inotify::add_watch(&changes, folder.path(), WatchFlags::CREATE)?;
        Ok(Self { command, folder, tap: tap.name, link, changes })
    }

    /// Starts the process, and connects to its API. It has no guest yet.
    pub fn spawn(mut self) -> Result<Vm> {
        let process = self.command.spawn()?;
        // The VM keeps the whole place, since closing the watch takes milliseconds.
        let mut vm = Vm { process, api: None, place: self };
        vm.api = Some(vm.connect().map_err(|error| vm.explain(&error))?);
        Ok(vm)
    }
}

impl Vm {
    fn connect(&mut self) -> Result<UnixStream> {
        link::wait_for(&self.place.changes)?;
        // It listens a moment after it has made the socket.
        while self.process.try_wait()?.is_none() {
            match UnixStream::connect(self.folder().join(API)) {
                Ok(api) => return Ok(api),
                Err(_) => std::thread::yield_now(),
            }
        }
        bail!("it has exited")
    }

    /// Adds Firecracker's log to the error.
    fn explain(&self, error: &anyhow::Error) -> anyhow::Error {
        let log = fs::read_to_string(self.folder().join(LOG)).unwrap_or_default();
        anyhow!("Firecracker: {error:#}\n{log}")
    }

    pub(super) fn call(&self, method: &str, path: &str, body: &Value) -> Result<()> {
        let api = self.api.as_ref().context("Firecracker has no API")?;
        http::call(api, method, path, body).map_err(|error| self.explain(&error))?;
        Ok(())
    }

    pub fn folder(&self) -> &Path {
        self.place.folder.path()
    }

    pub(super) fn disk(&self) -> PathBuf {
        self.folder().join(DISK)
    }

    pub fn clone_disk_of(&self, parent: &Self) -> Result<()> {
        let own_disk = File::options().write(true).open(self.disk())?;
        Ok(clone_into(&File::open(parent.disk())?, &own_disk)?)
    }

    pub fn boot(mut self) -> Result<Self> {
        self.call("PUT", "/actions", &json!({"action_type": "InstanceStart"}))?;
        self.place.link.set_clock()?;
        Ok(self)
    }

    pub fn restore(self, snapshot: &Snapshot) -> Result<Self> {
        self.load(snapshot, false)
    }

    /// A small diff needs that. It slows the guest, so other restores go without.
    pub fn restore_and_track_writes(self, snapshot: &Snapshot) -> Result<Self> {
        self.load(snapshot, true)
    }

    fn load(mut self, snapshot: &Snapshot, tracks_writes: bool) -> Result<Self> {
        let request = json!({
            "snapshot_path": snapshot.state(),
            "mem_backend": {"backend_type": "File", "backend_path": snapshot.memory()},
            "network_overrides": [{"iface_id": "eth0", "host_dev_name": self.place.tap}],
            "track_dirty_pages": tracks_writes,
            "resume_vm": true,
        });
        self.call("PUT", "/snapshot/load", &request)?;
        self.place.link.set_clock()?;
        Ok(self)
    }

    pub fn pause(&self) -> Result<()> {
        self.call("PATCH", "/vm", &json!({"state": "Paused"}))
    }

    pub fn resume(&self) -> Result<()> {
        self.call("PATCH", "/vm", &json!({"state": "Resumed"}))
    }

    pub(super) fn save_whole(&self, snapshot: &Snapshot) -> Result<()> {
        self.save("Full", snapshot)
    }

    /// Writes the pages that have changed since the restore, over any memory that the snapshot has.
    pub fn save_diff(&self, snapshot: &Snapshot) -> Result<()> {
        self.save("Diff", snapshot)
    }

    fn save(&self, kind: &str, snapshot: &Snapshot) -> Result<()> {
        let request = json!({
            "snapshot_type": kind,
            "snapshot_path": snapshot.state(),
            "mem_file_path": snapshot.memory(),
        });
        self.call("PUT", "/snapshot/create", &request)
    }

    /// Waits until the guest has taken its identity and the time.
    pub fn confirm(&mut self) -> Result<()> {
        self.place.link.confirm().map_err(|error| self.explain(&error))
    }

    /// The output of a command that succeeded.
    pub fn run(&mut self, argv: &[&str]) -> Result<String> {
        self.place.link.run(argv).map_err(|error| self.explain(&error))
    }

    /// Has the agent fork for its next command.
    pub fn fork_ahead(&mut self) -> Result<()> {
        self.place.link.fork_ahead().map_err(|error| self.explain(&error))
    }

    /// A pool's member gets the time with its tenant's first command.
    pub fn lease_and_run(&mut self, argv: &[&str]) -> Result<String> {
        self.place.link.set_clock()?;
        self.run(argv)
    }

    pub fn counters(&self) -> Result<Counters> {
        Counters::of(self.process.id())
    }

    /// For many at once, which then end side by side.
    pub fn kill(&mut self) {
        let _ = self.process.kill();
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        self.kill();
        let _ = self.process.wait();
    }
}
