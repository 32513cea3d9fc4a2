//! The worker's end of the agent connection. Root in the guest can speak as the agent, so whatever
//! arrives is checked against what was asked, and a breach ends the sandbox.

use crate::clock::Reading;
use crate::commands::Commands;
use anyhow::{Result, bail, ensure};
use brood_vmm::{Link, Vm};
use brood_wire::agent::{FromAgent, ToAgent};
use brood_wire::command::{CommandId, Input, MAX_COMMANDS, MAX_TASKS, WINDOW};
use brood_wire::frame::{self, Decoder};
use brood_wire::net::Interface;
use rustix::rand::{GetRandomFlags, getrandom};
use std::time::Duration;

/// More than the windows of all commands allow an honest agent to leave unread.
const MAX_BACKLOG: usize = (2 * MAX_COMMANDS + MAX_TASKS) * WINDOW as usize;

#[derive(Default)]
pub struct Guest {
    pub decoder: Decoder,
    received: Vec<u8>,
    outbox: Vec<u8>,
    pub commands: Commands,
    /// The version of the protocol that the agent speaks. It is known if the guest booted or was loaded here.
    pub agent_version: Option<u32>,
    /// What its clock was last set by.
    last_reading: Reading,
}

impl Guest {
    pub fn queue(&mut self, message: &ToAgent) {
        frame::encode_into(&mut self.outbox, message);
    }

    pub fn identify(&mut self, hostname: String, interface: Interface) -> Result<()> {
        let mut seed = [0; 32];
        ensure!(getrandom(&mut seed, GetRandomFlags::empty())? == seed.len(), "the host is short of entropy");
        self.queue(&ToAgent::Identify { hostname, seed, interface });
        self.set_clock()
    }

    pub fn set_clock(&mut self) -> Result<()> {
        self.last_reading = Reading::now();
        let unix_nanos = self.last_reading.date.as_nanos().try_into()?;
        self.queue(&ToAgent::SetClock { unix_nanos });
        Ok(())
    }

    pub fn until_clock_is_stale(&self) -> Duration {
        self.last_reading.time_left(Reading::now())
    }

    /// Whether no conversation is under way. A template's snapshot needs that, as it does not hold the worker's half.
    pub fn is_idle(&self) -> bool {
        self.commands.is_empty() && self.decoder.is_empty() && self.outbox.is_empty()
    }

    pub fn relay(&mut self, id: CommandId, input: Input) {
        if let Some(input) = self.commands.note_input(id, input) {
            self.queue(&ToAgent::Command(id, input));
        }
    }

    pub fn abandon_tasks(&mut self) {
        for id in self.commands.tasks() {
            self.relay(id, Input::Abandon);
        }
    }

    pub fn flush(&mut self, vm: &Vm) -> Result<()> {
        if !self.outbox.is_empty() {
            ensure!(vm.vsock_send(&self.outbox) <= MAX_BACKLOG, "the agent has stopped reading");
            self.outbox.clear();
        }
        Ok(())
    }

    pub fn fill(&mut self, vm: &Vm) -> Link {
        let link = vm.vsock_receive(&mut self.received);
        self.decoder.push(&self.received);
        self.received.clear();
        link
    }

    /// The next message that somebody waits for.
    pub fn pop(&mut self) -> Result<Option<FromAgent>> {
        while let Some(message) = self.decoder.pop()? {
            match &message {
                FromAgent::Hello { version } => self.agent_version = Some(*version),
                FromAgent::Failed(why) if why.len() > 4096 => bail!("its message is too long"),
                FromAgent::Command(id, event) if !self.commands.note_event(*id, event)? => continue,
                _ => {}
            }
            return Ok(Some(message));
        }
        Ok(None)
    }
}
