//! A client's connection to a pool's socket, as a command's stdin and stdout. The worker holds it, so
//! no byte passes through the daemon, and a restart of that does not cut it.

use crate::ending::Finished;
use crate::guest::Guest;
use anyhow::{Result, bail};
use brood_wire::command::{CHUNK, CommandId, End, Event, Input, Stream, WINDOW, cost};
use brood_wire::end::EndCause;
use brood_wire::fds;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

/// Closing a TCP socket that has unread input throws away its unsent output. So after the last of the
/// output, the client gets this long to close its side.
const LINGER: Duration = Duration::from_secs(2);

pub struct Connection {
    /// The socket does not block.
    socket: OwnedFd,
    pub command: CommandId,
    outbox: Vec<u8>,
    /// The cost of the output that has arrived since the outbox was last empty.
    owed: u32,
    stdin_in_flight: u32,
    stdin_open: bool,
    end: Option<End>,
    closing_at: Option<Instant>,
}

impl Connection {
    pub fn new(socket: OwnedFd, command: CommandId) -> Self {
        Self {
            socket,
            command,
            outbox: Vec::new(),
            owed: 0,
            stdin_in_flight: 0,
            stdin_open: true,
            end: None,
            closing_at: None,
        }
    }

    fn wants_input(&self) -> bool {
        self.stdin_open && (self.end.is_some() || self.stdin_in_flight <= WINDOW / 2)
    }

    pub fn interest(&self) -> PollFd<'_> {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, self.wants_input());
        flags.set(PollFlags::OUT, !self.outbox.is_empty());
        PollFd::new(&self.socket, flags)
    }

    pub fn time_left(&self) -> Option<Duration> {
        self.closing_at.map(|at| at.saturating_duration_since(Instant::now()))
    }

    /// Takes in an event of the command. Its standard error goes nowhere.
    pub fn hear(&mut self, event: Event) {
        match event {
            Event::Output(stream, chunk) => {
                self.owed += cost(&chunk);
                self.outbox.extend(if stream == Stream::Stdout { &chunk[..] } else { &[] });
            }
            Event::StdinTaken(taken) => self.stdin_in_flight -= taken,
            Event::Started(_) => {}
            Event::Ended(end) => self.end = Some(end),
        }
    }

    /// Fails when it is time for the worker to end.
    pub fn advance(&mut self, polled: PollFlags, buffer: &mut [u8], guest: &mut Guest) -> Result<()> {
        let mut left = polled.intersects(PollFlags::HUP | PollFlags::ERR);
        if self.wants_input() && polled.contains(PollFlags::IN) {
            match rustix::io::read(&self.socket, &mut buffer[..CHUNK]) {
                Ok(0) => {
                    self.stdin_open = false;
                    guest.relay(self.command, Input::CloseStdin);
                }
                Ok(length) if self.end.is_none() => {
                    self.stdin_in_flight += cost(&buffer[..length]);
                    guest.relay(self.command, Input::Stdin(buffer[..length].into()));
                }
                Ok(_) | Err(Errno::AGAIN) => {}
                Err(_) => left = true,
            }
        }
        if !self.outbox.is_empty() {
            match fds::send(&self.socket, &self.outbox, &[]) {
                Ok(length) => _ = self.outbox.drain(..length),
                Err(error) => left |= error.kind() != ErrorKind::WouldBlock,
            }
        }
        if self.outbox.is_empty() && self.owed > 0 {
            guest.relay(self.command, Input::OutputTaken(std::mem::take(&mut self.owed)));
        }
        if self.outbox.is_empty() && self.end.is_some() && self.closing_at.is_none() {
            let _ = shutdown(&self.socket, Shutdown::Write);
            self.closing_at = Some(Instant::now() + LINGER);
        }
        let closed = self.time_left().is_some_and(|time| time.is_zero() || !self.stdin_open);
        match self.end.as_ref().map(End::of_sandbox) {
            Some((cause, reason)) if left || closed => bail!(Finished(cause, reason)),
            None if left => bail!(Finished(EndCause::Abandoned, "its client left".into())),
            _ => Ok(()),
        }
    }

    /// Tells the client at once. Our exit would too, but only after KVM's slow teardown.
    pub fn hang_up(&self) {
        let _ = shutdown(&self.socket, Shutdown::Both);
    }
}
