//! `clone3`, made as safe to follow with threads as `fork` is.
//!
//! glibc caches each thread's id, and uses it to tell who owns a lock. Its own `fork` has the kernel
//! write the child's id over the copied one. We do the same, at the address that glibc registered.

use anyhow::{Context, Result, ensure};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

const CLONE_INTO_CGROUP: u64 = 1 << 33;
const NAMESPACES: i32 = libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWCGROUP;

pub struct Forker {
    cached_tid: *mut libc::pid_t,
}

pub enum Forked {
    Parent { pid: u32, pidfd: OwnedFd },
    Child,
}

impl Forker {
    /// Must be called on the process's only thread, which is also the one that forks.
    pub fn new() -> Result<Self> {
        let mut cached_tid: *mut libc::pid_t = std::ptr::null_mut();
        // SAFETY: the kernel writes one pointer. If it is not null, libc registered it as the place
        // of an `int` that lives as long as this thread.
        let holds_our_id = unsafe {
            libc::prctl(libc::PR_GET_TID_ADDRESS, &raw mut cached_tid) == 0
                && !cached_tid.is_null()
                && cached_tid.read() == libc::gettid()
        };
        ensure!(holds_our_id, "the zygote needs glibc, and a kernel with CONFIG_CHECKPOINT_RESTORE");
        // SAFETY: no handler is involved. The kernel now reaps workers, whose ends their cgroups show.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
        Ok(Self { cached_tid })
    }

    /// The child starts inside `cgroup`, in namespaces of its own.
    pub fn fork(&self, cgroup: BorrowedFd) -> Result<Forked> {
        let mut pidfd = -1;
        let flags = NAMESPACES | libc::CLONE_PIDFD | libc::CLONE_CHILD_SETTID | libc::CLONE_CHILD_CLEARTID;
        // SAFETY: all zeros is a valid `clone_args`.
        let mut args: libc::clone_args = unsafe { std::mem::zeroed() };
        args.flags = u64::from(flags.cast_unsigned()) | CLONE_INTO_CGROUP;
        args.pidfd = &raw mut pidfd as u64;
        args.child_tid = self.cached_tid as u64;
        args.exit_signal = libc::SIGCHLD.cast_unsigned().into();
        args.cgroup = cgroup.as_raw_fd().cast_unsigned().into();
        // SAFETY: memory is copied, not shared, and with one thread no lock is held in the copy. The
        // two addresses are valid for the kernel to write an `int` to.
        match unsafe { libc::syscall(libc::SYS_clone3, &args, size_of_val(&args)) } {
            ..0 => Err(io::Error::last_os_error()).context("clone3"),
            0 => Ok(Forked::Child),
            // SAFETY: the kernel has just made this descriptor for us.
            pid => Ok(Forked::Parent { pid: pid.try_into()?, pidfd: unsafe { OwnedFd::from_raw_fd(pidfd) } }),
        }
    }
}
