//! The surroundings of a rehearsal, in which a program reads the guest's files and nothing that it does lasts.
//!
//! Its root is an overlay on the real one, so its reads fill the real page cache and its writes go to memory. It has
//! its own processes, devices, network and IPC objects, and all of them go when it exits. This guards against what a
//! profile or a script does in passing. It is no jail for the template's author, who chooses all of the guest anyway.

use anyhow::{Context, Result};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::process::{Pid, WaitOptions, chroot, waitpid};
use rustix::thread::{CapabilitySet, UnshareFlags, remove_capability_from_bounding_set, unshare_unsafe};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

/// Every guest has this folder, and the rehearsal is the only one to see what is mounted on it.
const SCRATCH: &str = "/dev/shm";
/// Each has this minor number among Linux's memory devices.
const DEVICES: [(&str, u32); 5] = [("null", 3), ("zero", 5), ("full", 7), ("random", 8), ("urandom", 9)];
/// With these, root could change the kernel that all namespaces share.
const GLOBAL_POWERS: [CapabilitySet; 6] = [
    CapabilitySet::SYS_ADMIN,
    CapabilitySet::SYS_MODULE,
    CapabilitySet::SYS_RAWIO,
    CapabilitySet::SYS_TIME,
    CapabilitySet::SYSLOG,
    CapabilitySet::MKNOD,
];

/// Returns in a child, which is the first process of the new surroundings. The caller waits for that and exits.
pub fn enter() -> Result<()> {
    let namespaces = UnshareFlags::NEWNS
        | UnshareFlags::NEWPID
        | UnshareFlags::NEWNET
        | UnshareFlags::NEWIPC
        | UnshareFlags::NEWUTS;
    // SAFETY: the table of descriptors is not among what is unshared.
    unsafe { unshare_unsafe(namespaces) }.context("the kernel has no namespaces")?;
    continue_in_child()?;
    enter_overlay()?;
    mount("proc", "/proc", "proc", MountFlags::RDONLY, c"")?;
    mount("sysfs", "/sys", "sysfs", MountFlags::RDONLY, c"")?;
    make_devices()?;
    Ok(GLOBAL_POWERS.into_iter().try_for_each(remove_capability_from_bounding_set)?)
}

/// Only a child is in the new namespace of processes. Its exit kills all others there, and waits for them.
fn continue_in_child() -> Result<()> {
    // SAFETY: the process has one thread, so no lock is held in the copy.
    let forked = unsafe { libc::fork() };
    anyhow::ensure!(forked >= 0, "cannot fork: {}", std::io::Error::last_os_error());
    let Some(child) = Pid::from_raw(forked) else { return Ok(()) };
    let status = waitpid(Some(child), WaitOptions::empty())?.and_then(|(_, status)| status.exit_status());
    // SAFETY: this ends the process without running the agent's clean-up.
    unsafe { libc::_exit(status.unwrap_or(1)) }
}

fn enter_overlay() -> Result<()> {
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount("tmpfs", SCRATCH, "tmpfs", MountFlags::empty(), c"")?;
    std::env::set_current_dir(SCRATCH)?;
    ["upper", "work", "root"].into_iter().try_for_each(fs::create_dir)?;
    let layers = c"lowerdir=/,upperdir=upper,workdir=work,index=off,xino=off";
    mount("overlay", "root", "overlay", MountFlags::NOATIME, layers).context("cannot mount an overlay")?;
    chroot("root")?;
    Ok(std::env::set_current_dir("/")?)
}

/// The real `/dev` has the disks, the console and the kernel's log.
fn make_devices() -> Result<()> {
    mount("tmpfs", "/dev", "tmpfs", MountFlags::NOSUID, c"mode=755")?;
    for (name, minor) in DEVICES {
        let path = format!("/dev/{name}");
        mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), makedev(1, minor))?;
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
    }
    fs::create_dir(SCRATCH)?;
    fs::set_permissions(SCRATCH, Permissions::from_mode(0o1777))?;
    Ok(crate::boot::link_descriptors()?)
}
