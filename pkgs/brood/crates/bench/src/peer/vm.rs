//! One Firecracker process. Its files have the same relative names as every other's, each in a folder of its own.

use super::link::Link;
use crate::host::Counters;
use crate::http;
use anyhow::{Result, bail};
use brood_wire::agent::PORT;
use brood_wire::files::clone_into;
use brood_wire::net::Interface;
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
const CONFIGURATION: &str = "vm.json";
const LOG: &str = "log";

/// What all the VMs start from.
pub struct Origin {
    pub binary: PathBuf,
    /// It lies on the file system of brood's state, so that disks are cloned in the same way.
    pub folder: TempDir,
    pub configuration: Value,
}

impl Origin {
    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }
}

/// All that a VM needs but its process.
pub struct Place<'a> {
    origin: &'a Origin,
    folder: TempDir,
    log: File,
    tap: (String, Interface),
    agent: UnixListener,
    /// Tells when the API's socket is there, so that nobody spins or sleeps for it.
    changes: OwnedFd,
}

/// It is killed when it is dropped.
pub struct Vm {
    process: Child,
    folder: TempDir,
    api: Option<UnixStream>,
    link: Link,
    /// Closing it takes milliseconds.
    changes: OwnedFd,
}

impl<'a> Place<'a> {
    pub(super) fn new(origin: &'a Origin, tap: (String, Interface), disk: &Path) -> Result<Self> {
        let folder = tempfile::tempdir_in(&origin.folder)?;
        let file = |name: &str| folder.path().join(name);
        clone_into(&File::open(disk)?, &File::create(file(DISK))?)?;
        let mut configuration = origin.configuration.clone();
        configuration["network-interfaces"][0]["host_dev_name"] = json!(tap.0);
        fs::write(file(CONFIGURATION), configuration.to_string())?;
        let agent = UnixListener::bind(file(&format!("{VSOCK}_{PORT}")))?;
        let log = File::create(file(LOG))?;
        let changes = inotify::init(CreateFlags::CLOEXEC)?;
        inotify::add_watch(&changes, folder.path(), WatchFlags::CREATE)?;
        Ok(Self { origin, folder, log, tap, agent, changes })
    }

    fn start(self, arguments: &[&str]) -> Result<Vm> {
        let mut command = Command::new(&self.origin.binary);
        command.args(arguments).args(["--level", "error"]).current_dir(&self.folder).env_clear();
        let process = command.stdin(Stdio::null()).stdout(self.log.try_clone()?).stderr(self.log).spawn()?;
        let link = Link::new(self.agent, self.tap.1)?;
        Ok(Vm { process, folder: self.folder, api: None, link, changes: self.changes })
    }

    fn start_with_api(self, arguments: &[&str]) -> Result<Vm> {
        let mut vm = self.start(&[&["--api-sock", API], arguments].concat())?;
        super::link::wait_for(&vm.changes).or_else(|error| vm.fail(&error))?;
        // It listens a moment after it has made the socket.
        while vm.api.is_none() && vm.process.try_wait()?.is_none() {
            vm.api = UnixStream::connect(vm.folder.path().join(API))
                .inspect_err(|_| std::thread::yield_now())
                .ok();
        }
        Ok(vm)
    }

    /// A file of settings is quicker than the API.
    pub fn boot(self) -> Result<Vm> {
        self.start(&["--no-api", "--config-file", CONFIGURATION])
    }

    pub(super) fn boot_with_api(self) -> Result<Vm> {
        self.start_with_api(&["--config-file", CONFIGURATION])
    }

    pub fn restore(self) -> Result<Vm> {
        let load = json!({
            "snapshot_path": self.origin.file("state"),
            "mem_backend": {"backend_type": "File", "backend_path": self.origin.file("memory")},
            "network_overrides": [{"iface_id": "eth0", "host_dev_name": self.tap.0}],
            "resume_vm": true,
        });
        let vm = self.start_with_api(&[])?;
        vm.call("PUT", "/snapshot/load", &load).map(|()| vm)
    }
}

impl Vm {
    fn fail<T>(&self, error: &anyhow::Error) -> Result<T> {
        bail!("Firecracker: {error:#}\n{}", fs::read_to_string(self.folder.path().join(LOG))?)
    }

    pub(super) fn call(&self, method: &str, path: &str, body: &Value) -> Result<()> {
        let Some(api) = &self.api else { return self.fail(&anyhow::anyhow!("it has no API")) };
        http::call(api, method, path, body).map(drop).or_else(|error| self.fail(&error))
    }

    pub(super) fn disk(&self) -> PathBuf {
        self.folder.path().join(DISK)
    }

    pub fn pause(&self) -> Result<()> {
        self.call("PATCH", "/vm", &json!({"state": "Paused"}))
    }

    pub fn resume(&mut self) -> Result<()> {
        self.link.set_clock()?;
        self.call("PATCH", "/vm", &json!({"state": "Resumed"}))
    }

    /// The output of a command that succeeded.
    pub fn run(&mut self, argv: &[&str]) -> Result<String> {
        self.link.run(argv).or_else(|error| self.fail(&error))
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
