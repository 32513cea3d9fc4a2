//! The worker's record of each command: what is in flight, and its latest output, from which a
//! client carries on after the daemon has restarted.

use anyhow::{Context, Result, ensure};
use brood_proto::command::{CommandId, End, Event, Input, MAX_COMMANDS, RESUMABLE, Stream, WINDOW, cost};
use brood_proto::worker::Attached;
use std::collections::{BTreeMap, VecDeque};

const HISTORY: u32 = WINDOW + RESUMABLE;

#[derive(Default)]
struct Record {
    /// The cost of what was sent and not yet taken.
    stdin_in_flight: u32,
    output_in_flight: u32,
    /// The cost of output that was taken once, and has been sent again.
    replayed: u32,
    stdin_offset: u64,
    history: VecDeque<(Stream, Vec<u8>)>,
    history_cost: u32,
    /// How many bytes, of both streams together, came before the history.
    history_offset: u64,
    end: Option<End>,
    detached: bool,
}

/// A record lasts from `Start` until `Abandon`, which the daemon also sends after the end.
#[derive(Default)]
pub struct Commands(BTreeMap<CommandId, Record>);

impl Commands {
    pub fn is_full(&self) -> bool {
        self.0.len() >= MAX_COMMANDS
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns what the agent should hear of it.
    pub fn note_input(&mut self, id: CommandId, mut input: Input) -> Option<Input> {
        if let Input::Start(_) = input {
            self.0.insert(id, Record::default());
        }
        let record = self.0.get_mut(&id)?;
        let running = record.end.is_none();
        match &mut input {
            Input::Stdin(chunk) => {
                record.stdin_in_flight = record.stdin_in_flight.saturating_add(cost(chunk));
                record.stdin_offset += chunk.len() as u64;
            }
            Input::OutputTaken(taken) => {
                let again = record.replayed.min(*taken);
                record.replayed -= again;
                *taken -= again;
                record.output_in_flight = record.output_in_flight.saturating_sub(*taken);
            }
            Input::Abandon => _ = self.0.remove(&id),
            Input::Start(_) | Input::CloseStdin | Input::Signal(_) => {}
        }
        running.then_some(input)
    }

    /// Checks an event from the agent, and says whether the daemon should hear it.
    pub fn note_event(&mut self, id: CommandId, event: &Event) -> Result<bool> {
        let Some(record) = self.0.get_mut(&id).filter(|record| record.end.is_none()) else {
            return Ok(false);
        };
        match event {
            Event::Output(stream, chunk) => {
                record.output_in_flight += cost(chunk);
                ensure!(record.output_in_flight <= WINDOW, "it sent output past its window");
                record.history_cost += cost(chunk);
                record.history.push_back((*stream, chunk.clone()));
                while record.history_cost > HISTORY
                    && let Some((_, oldest)) = record.history.pop_front()
                {
                    record.history_cost -= cost(&oldest);
                    record.history_offset += oldest.len() as u64;
                }
            }
            Event::StdinTaken(taken) => {
                let rest = record.stdin_in_flight.checked_sub(*taken).filter(|_| *taken > 0);
                record.stdin_in_flight = rest.context("it took stdin that was never sent")?;
            }
            Event::Ended(end) => {
                ensure!(
                    !matches!(end, End::NotStarted(_, why) if why.len() > 4096),
                    "its message is too long"
                );
                record.end = Some(end.clone());
            }
        }
        Ok(!record.detached)
    }

    /// Their daemon is gone. They run on until their windows are full.
    pub fn detach_all(&mut self, except: Option<CommandId>) {
        self.0.iter_mut().for_each(|(id, record)| record.detached = Some(*id) != except);
    }

    pub fn detached(&self) -> Vec<CommandId> {
        self.0.iter().filter(|(_, record)| record.detached).map(|(id, _)| *id).collect()
    }

    /// For a reader that has had `offset` bytes. Returns where stdin stands, the events that it has
    /// missed, and the cost of output that it has had but that the agent never heard was taken.
    pub fn attach(&mut self, id: CommandId, offset: u64) -> Result<(Attached, Vec<Event>, u32)> {
        let record = self.0.get_mut(&id).filter(|record| record.detached);
        let record = record.with_context(|| format!("the command {id} is not waiting for a client"))?;
        let first = record.history_offset;
        let mut skip =
            offset.checked_sub(first).with_context(|| format!("its output before byte {first} is gone"))?;
        let (mut missed, mut missed_cost) = (Vec::new(), 0);
        for (stream, chunk) in &record.history {
            let rest = &chunk[chunk.len().min(usize::try_from(skip)?)..];
            skip -= (chunk.len() - rest.len()) as u64;
            if !rest.is_empty() {
                missed_cost += cost(rest);
                missed.push(Event::Output(*stream, rest.into()));
            }
        }
        ensure!(skip == 0, "it has not written {offset} bytes");
        missed.extend(record.end.clone().map(Event::Ended));
        let unheard = record.output_in_flight.saturating_sub(missed_cost);
        record.output_in_flight -= unheard;
        (record.replayed, record.detached) = (missed_cost - record.output_in_flight, false);
        let attached =
            Attached { stdin_offset: record.stdin_offset, stdin_in_flight: record.stdin_in_flight };
        Ok((attached, missed, unheard))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use brood_proto::command::Spec;

    fn running() -> Commands {
        let mut commands = Commands::default();
        commands.note_input(1, Input::Start(Spec::default()));
        commands
    }

    fn output(bytes: &[u8]) -> Event {
        Event::Output(Stream::Stdout, bytes.into())
    }

    #[test]
    fn a_flood_of_empty_chunks_runs_out_of_window() {
        let mut commands = running();
        for _ in 0..WINDOW / cost(&[]) {
            assert!(commands.note_event(1, &output(b"")).unwrap());
        }
        commands.note_input(1, Input::OutputTaken(cost(&[])));
        assert!(commands.note_event(1, &output(b"")).unwrap());
        assert!(commands.note_event(1, &output(b"")).is_err());
    }

    #[test]
    fn only_stdin_that_was_sent_can_be_taken() {
        for (taken, honest) in [(0, false), (cost(b"x"), true), (cost(b"xx"), false)] {
            let mut commands = running();
            commands.note_input(1, Input::Stdin(b"x".into()));
            assert_eq!(commands.note_event(1, &Event::StdinTaken(taken)).is_ok(), honest);
        }
    }

    #[test]
    fn events_of_unknown_or_ended_commands_go_nowhere() {
        let (mut commands, ended) = (running(), Event::Ended(End::Exited(0)));
        assert_eq!([2, 1, 1].map(|id| commands.note_event(id, &ended).unwrap()), [false, true, false]);
    }

    #[test]
    fn a_reader_resumes_at_any_offset_and_the_agent_gets_its_window_back_exactly() {
        for offset in 0..=6 {
            let mut commands = running();
            commands.note_event(1, &output(b"abc")).unwrap();
            commands.note_input(1, Input::OutputTaken(cost(b"abc")));
            assert!(commands.attach(1, 0).is_err());
            commands.detach_all(None);
            assert!(!commands.note_event(1, &output(b"def")).unwrap());
            assert!(commands.attach(1, 7).is_err());

            let (_, missed, mut returned) = commands.attach(1, offset as u64).unwrap();
            let mut text = Vec::new();
            for event in missed {
                let Event::Output(_, chunk) = event else { panic!() };
                let Some(Input::OutputTaken(taken)) =
                    commands.note_input(1, Input::OutputTaken(cost(&chunk)))
                else {
                    panic!()
                };
                returned += taken;
                text.extend(chunk);
            }
            assert_eq!((&text[..], returned), (&b"abcdef"[offset..], cost(b"def")));
        }
    }

    #[test]
    fn the_history_is_bounded_and_says_where_it_starts() {
        let (mut commands, chunk) = (running(), [0; 1 << 16]);
        for _ in 0..100 {
            commands.note_event(1, &output(&chunk)).unwrap();
            commands.note_input(1, Input::OutputTaken(cost(&chunk)));
        }
        commands.detach_all(None);
        assert_eq!(commands.attach(1, 0).unwrap_err().to_string(), "its output before byte 5308416 is gone");
    }
}
