//! A child that is forked while a pool's member waits, with its cgroup and pipes, to become the first command.
//!
//! It is used or ended before any command of the tenant runs, and before a limit on processes or a freeze. So the
//! tenant never sees it, and no saved guest has one.

use crate::cgroups::Cgroup;
use crate::launch::{Launched, fork_into, run_in_child};
use brood_wire::command::Spec;
use brood_wire::frame::{self, Decoder};
use brood_wire::task::Task;
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, WaitOptions, kill_process, waitid, waitpid};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

pub struct WaitingChild {
    launched: Launched,
    /// The child reads its command from this pipe, to the end.
    order: OwnedFd,
}

impl WaitingChild {
    pub fn fork(cgroup: &Cgroup, null: &File) -> io::Result<Self> {
        let (child_order, order) = pipe_with(PipeFlags::CLOEXEC)?;
        let (child_stdin, stdin) = pipe_with(PipeFlags::CLOEXEC)?;
        let (stdout, child_stdout) = pipe_with(PipeFlags::CLOEXEC)?;
        let (stderr, child_stderr) = pipe_with(PipeFlags::CLOEXEC)?;
        let (report, child_report) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        let child_null = OwnedFd::from(null.try_clone()?);
        for ours in [&order, &stdin, &stdout, &stderr] {
            fcntl_setfl(ours, OFlags::NONBLOCK)?;
        }
        if let Some(pid) = fork_into(cgroup)? {
            let outputs = vec![stdout, stderr];
            return Ok(Self {
                launched: Launched { pid, stdin: Some(stdin), outputs, terminal: None, report },
                order,
            });
        }
        let kept = [&child_order, &child_stdin, &child_stdout, &child_stderr, &child_report, &child_null];
        // SAFETY: the child never returns, so the owners of the agent's descriptors are not touched again.
        unsafe { close_all_but(kept.map(AsRawFd::as_raw_fd)) };
        let Some(spec) = read_order(child_order.into()) else {
            // SAFETY: this ends the child without running the parent's clean-up.
            unsafe { libc::_exit(127) }
        };
        let input = if spec.stdin { child_stdin } else { child_null };
        run_in_child(&spec, [input, child_stdout, child_stderr], child_report)
    }

    pub fn pid(&self) -> Pid {
        self.launched.pid
    }

    /// Makes it this command. If it cannot be that, it is ended.
    pub fn start(self, spec: &Spec) -> Option<Launched> {
        // It has no terminal, nor the file on which writers take turns.
        let is_suited = spec.tty.is_none() && !spec.task.as_ref().is_some_and(Task::writes_files);
        if !(is_suited && self.is_well() && self.send_order(spec)) {
            self.end();
            return None;
        }
        let mut launched = self.launched;
        launched.stdin = launched.stdin.filter(|_| spec.stdin);
        Some(launched)
    }

    /// A program of the template's start-up may have stopped or killed it.
    fn is_well(&self) -> bool {
        let changes = WaitIdOptions::EXITED | WaitIdOptions::STOPPED;
        let only_look = WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        matches!(waitid(WaitId::Pid(self.pid()), changes | only_look), Ok(None))
    }

    /// It fails for a command that is too long for the pipe, of which the child then runs no part.
    fn send_order(&self, spec: &Spec) -> bool {
        let bytes = frame::encode(spec);
        rustix::io::write(&self.order, &bytes) == Ok(bytes.len())
    }

    /// It counts as a process until it is reaped, so this waits for that.
    pub fn end(self) {
        let _ = kill_process(self.pid(), Signal::KILL);
        let _ = waitpid(Some(self.pid()), WaitOptions::empty());
    }
}

fn read_order(mut pipe: File) -> Option<Spec> {
    let mut bytes = Vec::new();
    pipe.read_to_end(&mut bytes).ok()?;
    let mut decoder = Decoder::default();
    decoder.push(&bytes);
    decoder.pop().ok()?
}

/// Until its `exec`, the child would otherwise keep other commands' pipes and the agent's locks open.
///
/// # Safety
///
/// Nothing may use or close the other descriptors afterwards, but for the standard streams.
unsafe fn close_all_but(mut kept: [RawFd; 6]) {
    kept.sort_unstable();
    let mut first = 3;
    for next_kept in kept.into_iter().chain([RawFd::MAX]) {
        // SAFETY: the caller has given these up. An empty range is refused, harmlessly.
        unsafe { libc::syscall(libc::SYS_close_range, first, next_kept - 1, 0) };
        first = next_kept.saturating_add(1);
    }
}
