//! The ways to start a process.

use crate::child::{self, child_begins};
use crate::fork::{Forked, Forker};
use crate::jail;
use crate::networks::Networks;
use anyhow::{Context, Result, ensure};
use std::ffi::{CString, c_int, c_void};
use std::fs::{self, File};
use std::io::{PipeReader, PipeWriter, Read, Write, pipe};
use std::os::fd::AsFd;
use std::ptr::{null, null_mut};

#[derive(Clone, Copy, Debug)]
pub enum Way {
    ForkExec,
    VforkExec,
    PosixSpawn,
    Command,
    /// A plain fork of a small process that was asked over a pipe.
    Zygote,
    /// The same with the zygote's own call, into a cgroup and six new namespaces.
    ZygoteJailed,
    /// To a process that waits on a pipe.
    HandOver,
}

impl Way {
    pub const ALL: [Self; 7] = [
        Self::ForkExec,
        Self::VforkExec,
        Self::PosixSpawn,
        Self::Command,
        Self::Zygote,
        Self::ZygoteJailed,
        Self::HandOver,
    ];
}

pub struct Ways {
    program: CString,
    zygote: PipeWriter,
    workers: PipeWriter,
}

/// `life` runs in a child, which ends with it.
///
/// # Safety
/// The process must have one thread, or `life` must take no lock.
unsafe fn fork(life: impl FnOnce() -> Result<()>) -> Result<()> {
    // SAFETY: the caller has seen to the locks.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        let status = life().inspect_err(|error| eprintln!("{error:#}")).is_err();
        // SAFETY: this ends the child without running the parent's clean-up.
        unsafe { libc::_exit(status.into()) }
    }
    ensure!(pid > 0, "fork failed");
    Ok(())
}

/// Of this process, which children then stay in.
fn own_cgroup() -> Result<File> {
    let mounts = fs::read_to_string("/proc/mounts")?;
    let own = fs::read_to_string("/proc/self/cgroup")?;
    let root = mounts.lines().find(|line| line.contains(" cgroup2 ")).and_then(|line| line.split(' ').nth(1));
    let path = own.lines().find_map(|line| line.strip_prefix("0::"));
    Ok(File::open(root.zip(path).map(|(root, path)| format!("{root}{path}")).context("it needs cgroup v2")?)?)
}

/// A request is whether to jail, and how many.
fn zygote(mut requests: PipeReader) -> Result<()> {
    let cgroup = own_cgroup()?;
    let forker = Forker::new()?;
    let mut request = [0; 2];
    let proc = File::open("/proc")?;
    let _home = jail::enter_empty_root()?;
    while requests.read_exact(&mut request).is_ok() {
        for _ in 0..request[1] {
            if request[0] == 0 {
                // SAFETY: it has one thread.
                unsafe { fork(|| child_begins()) }?;
            } else {
                // It is the worst case, in which no earlier worker has left a network namespace.
                let mut networks = Networks::default();
                if let Forked::Child = forker.fork(cgroup.as_fd(), networks.of_slot(0, proc.as_fd())?)? {
                    child_begins()
                }
            }
        }
    }
    Ok(())
}

extern "C" fn execute(program: *mut c_void) -> c_int {
    // SAFETY: the argument is a C string that outlives the call, and both lists end with null.
    unsafe { libc::execve(program.cast(), [program.cast_const().cast(), null()].as_ptr(), [null()].as_ptr()) }
}

impl Ways {
    /// Has to come first, while the process is small and has one thread.
    pub fn new(workers: u8) -> Result<Self> {
        ensure!(rustix::process::geteuid().is_root(), "it has to run as root, to make namespaces");
        child::open_pipes()?;
        // SAFETY: no handler is involved. The kernel now reaps children.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
        let (requests, to_zygote) = pipe()?;
        let (jobs, to_workers) = pipe()?;
        // Each child drops its copies of these, and so ends when this process does.
        let mut ours = Some((to_zygote, to_workers));
        // SAFETY: there is one thread.
        unsafe {
            fork(|| (ours = None, zygote(requests)).1)?;
            for _ in 0..workers {
                fork(|| {
                    ours = None;
                    while (&jobs).read_exact(&mut [0]).is_ok() {
                        child::report_and_wait()?;
                    }
                    Ok(())
                })?;
            }
        }
        let (zygote, workers) = ours.context("only children drop them")?;
        Ok(Self { program: CString::new(child::program()?)?, zygote, workers })
    }

    /// In one request, where the way has requests.
    pub fn start(&self, way: Way, count: u8) -> Result<()> {
        match way {
            Way::Zygote => Ok((&self.zygote).write_all(&[0, count])?),
            Way::ZygoteJailed => Ok((&self.zygote).write_all(&[1, count])?),
            Way::HandOver => Ok((&self.workers).write_all(&[0; 256][..count.into()])?),
            _ => (0..count).try_for_each(|_| self.execute(way)),
        }
    }

    fn execute(&self, way: Way) -> Result<()> {
        let path = self.program.as_ptr().cast_mut();
        let has_started = match way {
            // SAFETY: the child only calls `execve`.
            Way::ForkExec => unsafe { fork(|| Ok(_ = execute(path.cast()))) }.is_ok(),
            Way::VforkExec => {
                let mut stack = [0u128; 512];
                let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
                // SAFETY: the child has that stack to itself, and this thread sleeps until it has done with it.
                unsafe { libc::clone(execute, stack.as_mut_ptr_range().end.cast(), flags, path.cast()) > 0 }
            }
            Way::PosixSpawn => {
                let arguments = [path, null_mut()];
                let environment = [null_mut()];
                // SAFETY: the path is a C string, and both lists end with null.
                unsafe {
                    libc::posix_spawn(&mut 0, path, null(), null(), arguments.as_ptr(), environment.as_ptr())
                        == 0
                }
            }
            _ => std::process::Command::new(self.program.to_str()?).spawn().is_ok(),
        };
        ensure!(has_started, "{way:?} failed");
        Ok(())
    }
}
