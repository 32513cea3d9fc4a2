//! One running command: its pipes, its window and its end.

use crate::cgroups::Cgroup;
use crate::launch::{Failure, Launched, resize};
use brood_wire::command::{End, Event, Input, Spec, Stream, WINDOW, cost};
use brood_wire::frame::Decoder;
use brood_wire::task::Task;
use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, ioctl_fionread, read, write};
use rustix::process::{Pid, Signal, WaitStatus, kill_process};
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

/// How long after its first process exits a command waits for others to close its output. Without a
/// bound, `server &` would never return. Time spent waiting for a slow reader does not count.
const DRAIN: Duration = Duration::from_millis(100);
/// The most that it passes on meanwhile, beyond what its pipes held at the exit.
const DRAIN_BYTES: usize = 1 << 20;

const TERMINAL_BUFFER: u64 = 128 << 10;

struct Output {
    stream: Stream,
    pipe: OwnedFd,
    /// Of what was in the pipe at the exit. It is sent however slow the reader is.
    owed: u64,
}

pub struct Command {
    pub pid: Pid,
    cgroup: Cgroup,
    report: OwnedFd,
    failure: Option<Failure>,
    /// Whether the worker has yet to hear that its program was loaded.
    owes_pid: bool,
    is_terminal: bool,
    /// Whether it is a task that replaces files.
    is_writer: bool,
    /// The other end of its terminal, until it exits.
    held_open: Option<OwnedFd>,
    outputs: Vec<Output>,
    /// The cost of the output that the reader has yet to take.
    in_flight: u32,
    stdin: Option<OwnedFd>,
    /// `None` closes stdin.
    stdin_queue: VecDeque<Option<Vec<u8>>>,
    stdin_offset: usize,
    /// The timeout while it runs, then the end of the drain.
    deadline: Option<Instant>,
    drain_bytes_left: usize,
    /// Whether the drain is on hold because the window is full.
    stalled: bool,
    timed_out: bool,
    end: Option<End>,
}

impl Command {
    pub fn new(launched: Launched, cgroup: Cgroup, spec: &Spec) -> Self {
        let outputs = [Stream::Stdout, Stream::Stderr].into_iter().zip(launched.outputs);
        Self {
            pid: launched.pid,
            cgroup,
            report: launched.report,
            failure: None,
            owes_pid: spec.tell_pid,
            is_terminal: launched.terminal.is_some(),
            is_writer: spec.task.as_ref().is_some_and(Task::writes_files),
            held_open: launched.terminal,
            outputs: outputs.map(|(stream, pipe)| Output { stream, pipe, owed: 0 }).collect(),
            in_flight: 0,
            stdin: launched.stdin,
            stdin_queue: VecDeque::new(),
            stdin_offset: 0,
            deadline: spec.timeout_ms.and_then(|ms| Instant::now().checked_add(Duration::from_millis(ms))),
            drain_bytes_left: DRAIN_BYTES,
            stalled: false,
            timed_out: false,
            end: None,
        }
    }

    pub fn is_running(&self) -> bool {
        self.end.is_none()
    }

    pub fn deadline(&self) -> Option<Instant> {
        // Only a read shows that a terminal has run dry.
        let must_look =
            self.is_terminal && self.room() > 0 && self.outputs.iter().any(|output| output.owed > 0);
        if must_look { Some(Instant::now()) } else { self.deadline }
    }

    pub fn accept(&mut self, input: Input) {
        match input {
            Input::Start(_) => {}
            Input::Resize(size) => {
                self.outputs
                    .iter()
                    .filter(|_| self.is_terminal)
                    .for_each(|output| _ = resize(&output.pipe, size));
            }
            Input::Stdin(bytes) => self.stdin_queue.push_back(Some(bytes)),
            Input::CloseStdin => self.stdin_queue.push_back(None),
            Input::OutputTaken(cost) => self.in_flight = self.in_flight.saturating_sub(cost),
            Input::Signal(number) => self.signal(number),
            Input::Abandon => {
                // A writer dies of SIGTERM too, but holds it off while it puts a whole file in place.
                self.signal(if self.is_writer { libc::SIGTERM } else { libc::SIGKILL });
                self.outputs.clear();
            }
        }
    }

    fn signal(&mut self, number: i32) {
        if number == libc::SIGKILL {
            self.cgroup.kill();
        }
        if self.is_running() {
            // SAFETY: the signal goes to another process, so libc's reserved numbers are no concern.
            let _ = kill_process(self.pid, unsafe { Signal::from_raw_unchecked(number.max(1)) });
        }
    }

    /// `out_of_memory` says whether the OOM killer has struck since it was last asked.
    pub fn exited(&mut self, status: WaitStatus, out_of_memory: impl FnOnce() -> bool) {
        let byte = |number: i32| u8::try_from(number).unwrap_or(u8::MAX);
        // Asked at every failure, so that an old strike is not blamed on a later command.
        let struck = status.exit_status() != Some(0) && out_of_memory();
        self.read_report();
        self.end = Some(match (self.failure.clone(), status.terminating_signal()) {
            (Some((obstacle, message)), _) => End::NotStarted(obstacle, message),
            (None, Some(libc::SIGKILL)) if self.timed_out => End::TimedOut,
            (None, Some(libc::SIGKILL)) if struck => End::OutOfMemory,
            // A shell's way of passing on the death of its child.
            (None, None) if struck && status.exit_status() == Some(128 + libc::SIGKILL) => End::OutOfMemory,
            (None, Some(signal)) => End::Signalled(byte(signal)),
            (None, None) => End::Exited(byte(status.exit_status().unwrap_or(0))),
        });
        self.deadline = Some(Instant::now() + DRAIN);
        self.held_open = None;
        for output in &mut self.outputs {
            // A terminal counts only a part of what it holds. What is owed beyond that lapses when it runs dry.
            output.owed =
                if self.is_terminal { TERMINAL_BUFFER } else { ioctl_fionread(&output.pipe).unwrap_or(0) };
        }
    }

    /// Says whether it is known how the start went. Loading the program closes the pipe.
    fn read_report(&mut self) -> bool {
        let mut bytes = [0; 2048];
        let mut decoder = Decoder::default();
        let Ok(length) = read(&self.report, &mut bytes) else { return false };
        decoder.push(&bytes[..length]);
        self.failure = self.failure.take().or_else(|| decoder.pop().ok()?);
        true
    }

    /// How many bytes of output the window has room for.
    fn room(&self) -> usize {
        WINDOW.saturating_sub(self.in_flight + cost(&[])) as usize
    }

    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let outputs = self.outputs.iter().filter(|_| self.room() > 0);
        let stdin = self.stdin.iter().filter(|_| !self.stdin_queue.is_empty());
        (outputs.map(|output| PollFd::new(&output.pipe, PollFlags::IN)))
            .chain(stdin.map(|pipe| PollFd::new(pipe, PollFlags::OUT)))
            .chain(self.owes_pid.then(|| PollFd::new(&self.report, PollFlags::IN)))
    }

    /// Does what can be done without waiting, and returns the command's end once it is complete.
    pub fn advance(&mut self, buffer: &mut [u8], mut emit: impl FnMut(Event)) -> Option<End> {
        if self.deadline.take_if(|deadline| *deadline <= Instant::now()).is_some() && self.is_running() {
            self.timed_out = true;
            self.signal(libc::SIGKILL);
        }
        if self.owes_pid && self.read_report() {
            self.owes_pid = false;
            if self.failure.is_none() {
                emit(Event::Started(self.pid.as_raw_pid().cast_unsigned()));
            }
        }
        self.feed_stdin(&mut emit);
        self.read_outputs(buffer, &mut emit);
        if self.is_running() {
            return None;
        }
        if self.room() == 0 && (self.stalled || self.deadline.is_some()) {
            self.stalled = true;
            self.deadline = None;
        } else if std::mem::take(&mut self.stalled) {
            self.deadline = Some(Instant::now() + DRAIN);
        }
        let waited = self.drain_bytes_left == 0 || (self.deadline.is_none() && !self.stalled);
        self.end.take_if(|_| self.outputs.iter().all(|output| output.owed == 0 && waited))
    }

    fn read_outputs(&mut self, buffer: &mut [u8], emit: &mut impl FnMut(Event)) {
        // A pipe that had output goes to the back, so that a flood on one cannot starve the other.
        let mut served = Vec::new();
        for mut output in std::mem::take(&mut self.outputs) {
            let room = self.room().min(buffer.len());
            match (room > 0).then(|| read(&output.pipe, &mut buffer[..room])) {
                None => self.outputs.push(output),
                // Another reader of the pipe may have taken what was owed.
                Some(Err(Errno::AGAIN | Errno::INTR)) => self.outputs.push(Output { owed: 0, ..output }),
                Some(Ok(0) | Err(_)) => {}
                Some(Ok(length)) => {
                    if !self.is_running() && output.owed == 0 {
                        self.drain_bytes_left = self.drain_bytes_left.saturating_sub(length);
                    }
                    output.owed = output.owed.saturating_sub(length as u64);
                    self.in_flight += cost(&buffer[..length]);
                    emit(Event::Output(output.stream, buffer[..length].to_vec()));
                    served.push(output);
                }
            }
        }
        self.outputs.extend(served);
    }

    fn feed_stdin(&mut self, emit: &mut impl FnMut(Event)) {
        while let Some(next) = self.stdin_queue.front() {
            if let Some(chunk) = next {
                match self.stdin.as_ref().map(|pipe| write(pipe, &chunk[self.stdin_offset..])) {
                    Some(Err(Errno::AGAIN | Errno::INTR)) => return,
                    Some(Ok(length)) if self.stdin_offset + length < chunk.len() => {
                        self.stdin_offset += length;
                        return;
                    }
                    Some(Err(_)) => self.stdin = None,
                    Some(Ok(_)) | None => {}
                }
                emit(Event::StdinTaken(cost(chunk)));
            } else if let Some(pipe) = self.stdin.take().filter(|_| self.is_terminal) {
                // A terminal has no end but Ctrl-D.
                if write(&pipe, b"\x04") == Err(Errno::AGAIN) {
                    self.stdin = Some(pipe);
                    return;
                }
            }
            self.stdin_offset = 0;
            self.stdin_queue.pop_front();
        }
    }

    /// Its cgroup, and the pipes that background processes still hold open.
    pub fn into_remains(self) -> (Cgroup, impl Iterator<Item = OwnedFd>) {
        (self.cgroup, self.outputs.into_iter().map(|output| output.pipe))
    }
}
