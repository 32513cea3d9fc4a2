//! Forks a process into a cgroup and into namespaces of its own, such that it may go on to start threads.
//!
//! Only `clone3` can start a process inside a cgroup, which saves a move that waits for the kernel. But only libc's
//! `fork` leaves libc's record of the thread right in the child, and libc has no public way to mend that afterwards.
//! So it takes two steps. `clone3` makes a go-between, which calls `fork`, reports the child, and exits.

use anyhow::{Context, Result, bail};
use brood_wire::fds;
use brood_wire::frame::{self, Decoder};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open, set_child_subreaper};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

const CLONE_INTO_CGROUP: u64 = 1 << 33;
/// The PID namespace comes later, since it would end with the go-between. The network namespace is the caller's to make.
const NAMESPACES: i32 = libc::CLONE_NEWNS | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS | libc::CLONE_NEWCGROUP;

/// From the go-between: the child's pid, or why there is no child. The pidfd travels beside it.
type Report = Result<u32, String>;
const MAX_REPORT: usize = 512;

/// Shows that this process is ready to adopt and reap its children.
pub struct Forker(());

pub enum Forked {
    Parent { pid: u32, pidfd: OwnedFd },
    Child,
}

impl Forker {
    /// Must be called on the process's only thread, which is also the one that forks.
    pub fn new() -> Result<Self> {
        // Otherwise systemd would adopt each child, and be woken by its end.
        set_child_subreaper(Some(getpid())).context("cannot become a subreaper")?;
        // SAFETY: no handler is involved. The kernel now reaps workers, whose ends their cgroups show.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
        Ok(Self(()))
    }

    /// The child starts inside `cgroup` and the namespace `network`, and its other namespaces are new. After an error,
    /// `cgroup` may still hold it.
    pub fn fork(&self, cgroup: BorrowedFd, network: BorrowedFd) -> Result<Forked> {
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        // SAFETY: all zeros is a valid `clone_args`.
        let mut args: libc::clone_args = unsafe { std::mem::zeroed() };
        // With CLONE_VFORK, we go on only when the go-between has exited.
        args.flags = u64::from((NAMESPACES | libc::CLONE_VFORK).cast_unsigned()) | CLONE_INTO_CGROUP;
        args.exit_signal = libc::SIGCHLD.cast_unsigned().into();
        args.cgroup = cgroup.as_raw_fd().cast_unsigned().into();
        // SAFETY: memory is copied, not shared, and with one thread no lock is held in the copy. libc's thread id is
        // stale in the go-between, which starts no thread, and so never compares it with another.
        match unsafe { libc::syscall(libc::SYS_clone3, &args, size_of_val(&args)) } {
            ..0 => Err(io::Error::last_os_error()).context("clone3"),
            0 => {
                go_between(&theirs, network);
                Ok(Forked::Child)
            }
            _ => read_report(&ours),
        }
    }
}

/// Returns only in the child.
fn go_between(zygote: &OwnedFd, network: BorrowedFd) {
    let send = |report: Report, fds: &[BorrowedFd]| fds::send(zygote, &frame::encode(&report), fds);
    let sent = match fork_into_namespaces(network) {
        Ok(Forked::Child) => return,
        Ok(Forked::Parent { pid, pidfd }) => send(Ok(pid), &[pidfd.as_fd()]),
        Err(error) => send(Err(format!("{error:#}")), &[]),
    };
    // SAFETY: it ends the process, and runs none of the zygote's handlers or destructors.
    unsafe { libc::_exit(sent.is_err().into()) }
}

fn fork_into_namespaces(network: BorrowedFd) -> Result<Forked> {
    move_into_link_name_space(network, Some(LinkNameSpaceType::Network))
        .context("cannot enter its network namespace")?;
    // SAFETY: no handler is involved. A child that ends at once now keeps its pid until we have its pidfd.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    // SAFETY: unsharing is only unsound for the descriptor table, which this leaves alone.
    unsafe { unshare_unsafe(UnshareFlags::NEWPID) }.context("cannot make a PID namespace")?;
    // SAFETY: the process has one thread.
    let pid = unsafe { libc::fork() };
    if pid < 0 {
        return Err(io::Error::last_os_error()).context("fork");
    }
    let Some(child) = Pid::from_raw(pid) else { return Ok(Forked::Child) };
    let pidfd = pidfd_open(child, PidfdFlags::empty()).context("pidfd_open")?;
    Ok(Forked::Parent { pid: pid.cast_unsigned(), pidfd })
}

fn read_report(go_between: &OwnedFd) -> Result<Forked> {
    let mut packet = [0; MAX_REPORT];
    let mut handed = Vec::new();
    let length =
        fds::receive(go_between, &mut packet, &mut handed).context("the fork ended with no report")?;
    let mut decoder = Decoder::default();
    decoder.push(&packet[..length]);
    match decoder.pop::<Report>()?.context("the fork's report is cut short")? {
        Ok(pid) => Ok(Forked::Parent { pid, pidfd: handed.pop().context("the fork's report has no pidfd")? }),
        Err(error) => bail!(error),
    }
}
