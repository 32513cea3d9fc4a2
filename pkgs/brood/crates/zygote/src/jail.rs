//! What a worker is shut into before it reads its first message, seccomp aside.

use anyhow::{Context, Result};
use rustix::fs::{Gid, Mode, OFlags, Uid, openat};
use rustix::io::Errno;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change, unmount};
use rustix::process::{
    DumpableBehavior, Resource, Rlimit, chdir, pivot_root, set_dumpable_behavior, setrlimit,
};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::thread::{self, CapabilitySet, CapabilitySets, LinkNameSpaceType, UnshareFlags};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, RawFd};

/// The mount namespace that the zygote left.
pub struct Home(File);

/// Moves the zygote itself onto an empty, read-only root. Each worker then copies one mount instead
/// of the host's hundreds, and never has the host's files in view.
pub fn enter_empty_root() -> Result<Home> {
    let home = Home(File::open("/proc/self/ns/mnt")?);
    // SAFETY: unsharing is only unsound for the descriptor table, which this leaves alone.
    unsafe { thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
    mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::PRIVATE)?;
    let sealed = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    // Any folder does as the mount point.
    mount("empty", "/proc", "tmpfs", sealed, c"mode=555,size=4k")?;
    chdir("/proc")?;
    pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    chdir("/")?;
    Ok(home)
}

impl Home {
    pub fn go_back(&self) -> Result<()> {
        Ok(thread::move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Mount))?)
    }
}

/// In a new worker, while it is still root: opens the list of its own pages, from which a save learns what has changed.
pub fn open_page_map(proc: BorrowedFd) -> Result<File> {
    // A list that was opened with this capability would also give away physical addresses.
    let mut capabilities = thread::capabilities(None)?;
    capabilities.effective.remove(CapabilitySet::SYS_ADMIN);
    thread::set_capabilities(None, capabilities)?;
    Ok(openat(proc, "self/pagemap", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?.into())
}

/// In a new worker: points the standard streams at `null`, and closes every descriptor but `keep`.
///
/// # Safety
/// The owners of the other descriptors must never be used or dropped again.
pub unsafe fn close_all_but(mut keep: [RawFd; 4], null: BorrowedFd) -> Result<()> {
    dup2_stdin(null)?;
    dup2_stdout(null)?;
    dup2_stderr(null)?;
    keep.sort_unstable();
    let mut first = 3;
    for kept in keep.into_iter().chain([RawFd::MAX]) {
        // SAFETY: the caller has given up these descriptors.
        if first < kept && unsafe { libc::syscall(libc::SYS_close_range, first, kept - 1, 0) } < 0 {
            return Err(std::io::Error::last_os_error()).context("close_range");
        }
        first = kept.saturating_add(1);
    }
    Ok(())
}

/// In a new worker, before it has threads: gives up root and every capability, for good.
pub fn become_unprivileged(id: u32) -> Result<()> {
    for capability in (0..64).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
        match thread::remove_capability_from_bounding_set(capability) {
            // Past the last one that this kernel knows.
            Err(Errno::INVAL) => break,
            outcome => outcome.context("cannot empty the bounding set")?,
        }
    }
    let uid = Uid::from_raw(id);
    let gid = Gid::from_raw(id);
    let none = CapabilitySet::empty();
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    thread::set_no_new_privs(true)?;
    // A core dump would put a tenant's memory on the host's disk.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Ok(setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?)
}
