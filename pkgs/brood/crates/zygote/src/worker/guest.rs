//! The worker's end of the agent connection. Root in the guest can speak as the agent, so whatever
//! arrives is checked against what was asked, and a breach ends the sandbox.

use anyhow::{Context, Result, bail, ensure};
use brood_proto::agent::{FromAgent, ToAgent, VERSION};
use brood_proto::command::{CommandId, Event, Input, MAX_COMMANDS, WINDOW, cost};
use brood_proto::frame::{self, Decoder};
use brood_vmm::{Link, Vm};
use rustix::rand::{GetRandomFlags, getrandom};
use std::collections::BTreeMap;
use std::time::SystemTime;

/// Twice what the windows of all commands allow an honest agent to leave unread.
const MAX_BACKLOG: usize = 2 * MAX_COMMANDS * WINDOW as usize;

/// The cost of what was sent and not yet taken, in each direction.
#[derive(Default)]
struct InFlight {
    stdin: u32,
    output: u32,
}

#[derive(Default)]
pub struct Guest {
    decoder: Decoder,
    received: Vec<u8>,
    outbox: Vec<u8>,
    commands: BTreeMap<CommandId, InFlight>,
}

impl Guest {
    pub fn queue(&mut self, message: &ToAgent) {
        frame::encode_into(&mut self.outbox, message);
    }

    pub fn identify(&mut self, hostname: String) -> Result<()> {
        let mut seed = [0; 32];
        ensure!(getrandom(&mut seed, GetRandomFlags::empty())? == seed.len(), "the host is short of entropy");
        self.queue(&ToAgent::Identify { hostname, seed });
        self.set_clock()
    }

    pub fn set_clock(&mut self) -> Result<()> {
        let unix_nanos = SystemTime::UNIX_EPOCH.elapsed()?.as_nanos().try_into()?;
        self.queue(&ToAgent::SetClock { unix_nanos });
        Ok(())
    }

    pub fn is_full(&self) -> bool {
        self.commands.len() >= MAX_COMMANDS
    }

    /// A snapshot does not hold the worker's half of a conversation.
    pub fn is_idle(&self) -> bool {
        self.commands.is_empty() && self.decoder.is_empty() && self.outbox.is_empty()
    }

    pub fn relay(&mut self, id: CommandId, input: Input) {
        match (&input, self.commands.get_mut(&id)) {
            (Input::Start(_), _) => _ = self.commands.insert(id, InFlight::default()),
            // It crossed with the command's end.
            (_, None) => return,
            (Input::Stdin(chunk), Some(sent)) => sent.stdin = sent.stdin.saturating_add(cost(chunk)),
            (Input::OutputTaken(taken), Some(sent)) => sent.output = sent.output.saturating_sub(*taken),
            (Input::Abandon, _) => _ = self.commands.remove(&id),
            (Input::CloseStdin | Input::Signal(_), _) => {}
        }
        self.queue(&ToAgent::Command(id, input));
    }

    pub fn abandon_commands(&mut self) {
        while let Some((&id, _)) = self.commands.first_key_value() {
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
                FromAgent::Hello { version } if *version != VERSION => {
                    bail!("it speaks version {version}, and the worker {VERSION}");
                }
                FromAgent::Command(id, event) => match (event, self.commands.get_mut(id)) {
                    // It was abandoned.
                    (_, None) => continue,
                    (Event::Output(_, chunk), Some(sent)) => {
                        sent.output += cost(chunk);
                        ensure!(sent.output <= WINDOW, "it sent output past its window");
                    }
                    (Event::StdinTaken(taken), Some(sent)) => {
                        let rest = sent.stdin.checked_sub(*taken).filter(|_| *taken > 0);
                        sent.stdin = rest.context("it took stdin that was never sent")?;
                    }
                    (Event::Ended(_), _) => _ = self.commands.remove(id),
                },
                FromAgent::Hello { .. } | FromAgent::Pong => {}
            }
            return Ok(Some(message));
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use brood_proto::command::{End, Spec, Stream};

    fn running() -> Guest {
        let mut guest = Guest::default();
        guest.relay(1, Input::Start(Spec::default()));
        guest
    }

    fn hear(guest: &mut Guest, id: CommandId, event: Event) -> Result<bool> {
        guest.decoder.push(&frame::encode(&FromAgent::Command(id, event)));
        Ok(guest.pop()?.is_some())
    }

    #[test]
    fn a_flood_of_empty_chunks_runs_out_of_window() {
        let mut guest = running();
        let empty = || Event::Output(Stream::Stdout, vec![]);
        for _ in 0..WINDOW / cost(&[]) {
            assert!(hear(&mut guest, 1, empty()).unwrap());
        }
        guest.relay(1, Input::OutputTaken(cost(&[])));
        assert!(hear(&mut guest, 1, empty()).unwrap());
        assert!(hear(&mut guest, 1, empty()).is_err());
    }

    #[test]
    fn only_stdin_that_was_sent_can_be_taken() {
        for (taken, honest) in [(0, false), (cost(b"x"), true), (cost(b"xx"), false)] {
            let mut guest = running();
            guest.relay(1, Input::Stdin(b"x".into()));
            assert_eq!(hear(&mut guest, 1, Event::StdinTaken(taken)).is_ok(), honest);
        }
    }

    #[test]
    fn events_of_unknown_or_ended_commands_go_nowhere() {
        let mut guest = running();
        let ended = || Event::Ended(End::Exited(0));
        assert!(!hear(&mut guest, 2, ended()).unwrap());
        assert!(hear(&mut guest, 1, ended()).unwrap());
        assert!(!hear(&mut guest, 1, ended()).unwrap());
    }
}
