//! The worker's end of its control connection. It never waits for the daemon.

use anyhow::{Context, Result, ensure};
use brood_wire::fds;
use brood_wire::frame::{self, Decoder};
use brood_wire::worker::ToWorker;
use rustix::event::{PollFd, PollFlags};
use rustix::net::{Shutdown, shutdown};
use std::collections::VecDeque;
use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;

/// Past this much unsent, the worker stops reading from its guest.
const CONGESTED: usize = 1 << 20;

pub struct Control {
    socket: OwnedFd,
    decoder: Decoder,
    handed: VecDeque<OwnedFd>,
    outbox: Vec<u8>,
}

impl Control {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket, decoder: Decoder::default(), handed: VecDeque::new(), outbox: Vec::new() }
    }

    pub fn interest(&self) -> PollFd<'_> {
        PollFd::new(
            &self.socket,
            if self.outbox.is_empty() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT },
        )
    }

    pub fn is_congested(&self) -> bool {
        self.outbox.len() > CONGESTED
    }

    pub fn is_flushed(&self) -> bool {
        self.outbox.is_empty()
    }

    /// Fails when the daemon has left.
    pub fn fill(&mut self, buffer: &mut [u8]) -> Result<()> {
        match fds::receive(&self.socket, buffer, &mut self.handed) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            length => {
                let length = length?;
                ensure!(length > 0, "the daemon left");
                self.decoder.push(&buffer[..length]);
            }
        }
        Ok(())
    }

    /// Skips what a later daemon says that needs no answer.
    pub fn pop(&mut self) -> Result<Option<ToWorker>> {
        while let Some(body) = self.decoder.pop_body()? {
            if let Some(message) = ToWorker::decode(body) {
                return Ok(Some(message));
            }
        }
        if self.decoder.is_empty() {
            // Descriptors that are left came with a refused call, and the next call must not get them.
            self.handed.clear();
        }
        Ok(None)
    }

    pub fn take_file(&mut self) -> Result<File> {
        Ok(self.handed.pop_front().context("the call lacks a descriptor")?.into())
    }

    pub fn queue(&mut self, message: &impl serde::Serialize) {
        frame::encode_into(&mut self.outbox, message);
    }

    /// If the daemon has left, the next `fill` says so.
    pub fn flush(&mut self) {
        if !self.outbox.is_empty() {
            self.outbox.drain(..fds::send(&self.socket, &self.outbox, &[]).unwrap_or(0));
        }
    }

    /// Tells the daemon at once. Our exit would too, but only after KVM's slow teardown.
    pub fn hang_up(&mut self) {
        self.flush();
        let _ = shutdown(&self.socket, Shutdown::Both);
    }
}
