//! What root can see of the host.

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

const DEBUGFS: &str = "/sys/kernel/debug";
const PAGES_IN_A_MIB: f64 = 256.0;

pub fn prepare() -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "it has to run as root");
    if !Path::new(DEBUGFS).join("kvm").exists() {
        rustix::mount::mount("debugfs", DEBUGFS, "debugfs", rustix::mount::MountFlags::empty(), None)?;
    }
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}

/// Long enough for the last VM's teardown to end.
pub fn rest() {
    std::thread::sleep(Duration::from_millis(300));
}

/// Before something that syncs, so that it pays for its own writes alone.
pub fn sync_and_rest() {
    rustix::fs::sync();
    rest();
}

pub fn has_mitigations_off() -> Result<bool> {
    Ok(fs::read_to_string("/proc/cmdline")?.split_whitespace().any(|word| word == "mitigations=off"))
}

/// What the host's RAM disks hold. The lab keeps brood's state folder on one.
pub fn ram_disks_mib() -> Result<f64> {
    let Ok(disks) = fs::read_dir(Path::new(DEBUGFS).join("ramdisk_pages")) else { return Ok(0.0) };
    let mut pages = 0.0;
    for disk in disks {
        pages += fs::read_to_string(disk?.path())?.trim().parse::<f64>()?;
    }
    Ok(pages / PAGES_IN_A_MIB)
}

/// Of the VM of a process, so far.
#[derive(Clone, Copy, Default)]
pub struct Counters {
    pub exits: u64,
    /// Nested page faults.
    pub faults: u64,
}

impl Counters {
    pub fn of(pid: u32) -> Result<Self> {
        let is_its = |it: &fs::DirEntry| it.file_name().to_string_lossy().starts_with(&format!("{pid}-"));
        let folder = fs::read_dir(Path::new(DEBUGFS).join("kvm"))?.flatten().find(is_its);
        let folder = folder.with_context(|| format!("the process {pid} has no VM"))?.path();
        let read = |name| anyhow::Ok(fs::read_to_string(folder.join(name))?.trim().parse()?);
        Ok(Self { exits: read("exits")?, faults: read("pf_taken")? })
    }

    pub fn since(self, before: Self) -> Self {
        Self { exits: self.exits - before.exits, faults: self.faults - before.faults }
    }
}

/// A field of `/proc/meminfo` or of a process's status, in MiB.
pub fn mebibytes(file: &str, field: &str) -> Result<f64> {
    let text = fs::read_to_string(file)?;
    let line =
        text.lines().find_map(|line| line.strip_prefix(field)).with_context(|| format!("no {field}"))?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}

/// The CPU time of a process, with that of its threads that have ended.
pub fn cpu_ms(pid: u32) -> Result<f64> {
    let mut clock = 0;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: each call writes one live local.
    let is_read = unsafe {
        libc::clock_getcpuclockid(pid.try_into()?, &raw mut clock) == 0
            && libc::clock_gettime(clock, &raw mut time) == 0
    };
    ensure!(is_read, "the process {pid} has gone");
    Ok(Duration::new(time.tv_sec.try_into()?, time.tv_nsec.try_into()?).as_secs_f64() * 1000.0)
}

/// Runs a batch of `ip` commands.
pub fn ip(options: &[&str], commands: &str) -> Result<()> {
    let mut ip = Command::new("ip").args(options).args(["-batch", "-"]).stdin(Stdio::piped()).spawn()?;
    ip.stdin.take().context("no pipe")?.write_all(format!("{commands}\n").as_bytes())?;
    ensure!(ip.wait()?.success(), "ip failed");
    Ok(())
}

/// Sockets, threads and processes that `work` makes stay in that network namespace.
pub fn in_namespace<T>(name: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let enter = |file: &File| move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network));
    let home = File::open("/proc/thread-self/ns/net")?;
    enter(&File::open(format!("/run/netns/{name}"))?)?;
    let outcome = work();
    enter(&home)?;
    outcome
}
