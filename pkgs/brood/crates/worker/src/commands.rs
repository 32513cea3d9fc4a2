//! The worker's record of each command: what is in flight, and its latest output, from which a
//! client carries on after the daemon has restarted.

use anyhow::{Context, Result, ensure};
use brood_wire::command::{
    CommandId, End, Event, Input, MAX_COMMANDS, MAX_TASKS, RESUMABLE, Spec, Stream, WINDOW, cost,
};
use brood_wire::worker::{Attached, Summary};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use std::collections::{BTreeMap, VecDeque};

const HISTORY: u32 = WINDOW + RESUMABLE;
/// How much of a command's arguments is kept for listing it.
const ARGV_BYTES: usize = 4 << 10;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum CommandKind {
    /// Its events go to the daemon, and it ends with its client.
    #[default]
    Foreground,
    /// The worker takes its output, and clients read the history.
    Background,
    /// Like `Foreground`, but with no history, since nobody resumes a task.
    Task,
}

/// A paused sandbox holds these, so a change needs a new version of [`crate::saving`]'s format.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CommandRecord {
    pub kind: CommandKind,
    argv: Vec<String>,
    tty: bool,
    pub stdin: bool,
    /// The cost of what was sent and not yet taken.
    pub stdin_in_flight: u32,
    pub output_in_flight: u32,
    /// The cost of output that was taken once, and has been sent again.
    replayed: u32,
    pub stdin_offset: u64,
    pub history: VecDeque<(Stream, ByteBuf)>,
    history_cost: u32,
    /// Where the history lies in the output, of both streams together.
    pub held: std::ops::Range<u64>,
    pub end: Option<End>,
    /// Its daemon has left, so its events go nowhere until an `Attach`.
    detached: bool,
    pub pid: Option<u32>,
    /// The daemon's note, if it started the command with `Follow`.
    pub note: Option<String>,
}

impl CommandRecord {
    fn new(spec: &Spec) -> Self {
        let mut room = ARGV_BYTES;
        let shorten = |argument: &String| {
            let kept = &argument[..argument.floor_char_boundary(room.checked_sub(1)?)];
            room = room.saturating_sub(argument.len() + 1);
            Some(kept.to_owned())
        };
        let argv = spec.argv.iter().map_while(shorten).collect();
        let kind = if spec.task.is_some() { CommandKind::Task } else { CommandKind::Foreground };
        Self { kind, argv, tty: spec.tty.is_some(), stdin: spec.stdin, ..Self::default() }
    }

    fn trim(&mut self, limit: u32) {
        while self.history_cost > limit
            && let Some((_, oldest)) = self.history.pop_front()
        {
            self.history_cost -= cost(&oldest);
            self.held.start += oldest.len() as u64;
        }
    }

    pub fn move_to_background(&mut self) {
        self.kind = CommandKind::Background;
        self.replayed = 0;
        self.detached = false;
    }
}

/// What it takes to bring a new reader of a command up to date.
#[derive(Debug)]
pub struct Replay {
    /// Where the command's standard input stands.
    pub attached: Attached,
    /// The events that the reader has not had.
    pub missed: Vec<Event>,
    /// The cost of output that the reader has had, but that the agent was never told was taken.
    pub unreported: u32,
}

/// A record lasts from `Start` until `Abandon`, which the daemon also sends after the end.
#[derive(Default, Serialize, Deserialize)]
pub struct Commands(pub BTreeMap<CommandId, CommandRecord>);

impl Commands {
    /// Forgets the oldest background command that has ended, if that is what it takes.
    pub fn make_room(&mut self, is_task: bool) -> Result<(), String> {
        let (limit, what) =
            if is_task { (MAX_TASKS, "file requests and connections") } else { (MAX_COMMANDS, "commands") };
        let mut alike = self.0.iter().filter(|(_, record)| (record.kind == CommandKind::Task) == is_task);
        if alike.clone().count() >= limit {
            let ended =
                alike.find(|(_, record)| record.kind == CommandKind::Background && record.end.is_some());
            let id = *ended.ok_or_else(|| format!("the sandbox is running its limit of {limit} {what}"))?.0;
            self.0.remove(&id);
        }
        Ok(())
    }

    /// A copy whose histories together cost at most `room`. Only the longest lose any.
    pub fn trimmed(&self, mut room: u32) -> Self {
        let mut shortest_first = Vec::from_iter(&self.0);
        shortest_first.sort_by_key(|(_, record)| record.history_cost);
        let mut copy = Self::default();
        for (done, (id, record)) in shortest_first.into_iter().enumerate() {
            // One at a time, since a copy of every whole history would not fit in the worker's memory.
            let mut record = record.clone();
            record.trim(room / u32::try_from(self.0.len() - done).unwrap_or(u32::MAX));
            room -= record.history_cost;
            copy.0.insert(*id, record);
        }
        copy
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn summaries(&self) -> Vec<Summary> {
        let commands = self.0.iter().filter(|(_, record)| record.kind != CommandKind::Task);
        let summary = |(id, record): (&CommandId, &CommandRecord)| Summary {
            command: *id,
            argv: record.argv.clone(),
            background: record.kind == CommandKind::Background,
            tty: record.tty,
            stdin: record.stdin,
            stdin_offset: record.stdin_offset,
            output: record.held.clone(),
            end: record.end.clone(),
            pid: record.pid,
            note: record.note.clone(),
        };
        commands.map(summary).collect()
    }

    pub fn tasks(&self) -> Vec<CommandId> {
        self.0.iter().filter(|(_, record)| record.kind == CommandKind::Task).map(|(id, _)| *id).collect()
    }

    /// Records an input for a command, and returns what the agent should hear of it.
    pub fn note_input(&mut self, id: CommandId, mut input: Input) -> Option<Input> {
        if let Input::Start(spec) = &input {
            self.0.insert(id, CommandRecord::new(spec));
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
            Input::Start(_) | Input::CloseStdin | Input::Signal(_) | Input::Resize(_) => {}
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
                if record.kind != CommandKind::Task {
                    record.history_cost += cost(chunk);
                    record.held.end += chunk.len() as u64;
                    record.history.push_back((*stream, chunk.clone().into()));
                    record.trim(HISTORY);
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
            Event::Started(pid) => {
                record.pid = record.pid.or(Some(*pid));
                return Ok(false);
            }
        }
        Ok(!record.detached && record.kind != CommandKind::Background)
    }

    /// Marks the foreground commands as having lost their daemon. They run on until their windows are full.
    pub fn detach_all(&mut self, except: Option<CommandId>) {
        for (id, record) in &mut self.0 {
            record.detached = record.kind == CommandKind::Foreground && Some(*id) != except;
        }
    }

    pub fn detach(&mut self, id: CommandId) -> Result<()> {
        let record = self.0.get_mut(&id).filter(|record| record.kind == CommandKind::Foreground);
        record.with_context(|| format!("the command {id} has no client"))?.detached = true;
        Ok(())
    }

    pub fn detached(&self) -> Vec<CommandId> {
        self.0.iter().filter(|(_, record)| record.detached).map(|(id, _)| *id).collect()
    }

    /// Hands a detached command to a reader that has had `offset` bytes of its output.
    pub fn attach(&mut self, id: CommandId, offset: u64) -> Result<Replay> {
        let record = self.0.get_mut(&id).filter(|record| record.detached);
        let record = record.with_context(|| format!("the command {id} is not waiting for a client"))?;
        let first = record.held.start;
        let mut skip =
            offset.checked_sub(first).with_context(|| format!("its output before byte {first} is gone"))?;
        let mut missed = Vec::new();
        let mut missed_cost = 0;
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
        let unreported = record.output_in_flight.saturating_sub(missed_cost);
        record.output_in_flight -= unreported;
        record.replayed = missed_cost - record.output_in_flight;
        record.detached = false;
        let attached =
            Attached { stdin_offset: record.stdin_offset, stdin_in_flight: record.stdin_in_flight };
        Ok(Replay { attached, missed, unreported })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    fn running() -> Commands {
        let mut commands = Commands::default();
        commands.note_input(1, Input::Start(Box::default()));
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
        let mut commands = running();
        let ended = Event::Ended(End::Exited(0));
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

            let Replay { missed, unreported: mut returned, .. } = commands.attach(1, offset as u64).unwrap();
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
        let mut commands = running();
        let chunk = [0; 1 << 16];
        for _ in 0..100 {
            commands.note_event(1, &output(&chunk)).unwrap();
            commands.note_input(1, Input::OutputTaken(cost(&chunk)));
        }
        commands.detach_all(None);
        assert_eq!(commands.attach(1, 0).unwrap_err().to_string(), "its output before byte 5308416 is gone");
    }
}

#[test]
fn a_save_trims_only_the_longest_histories() {
    let mut commands = Commands::default();
    for (id, chunks) in (0..).zip([0, 1, 0, 20, 0, 30]) {
        commands.note_input(id, Input::Start(Box::default()));
        (0..chunks).for_each(|_| _ = commands.note_event(id, &Event::Output(Stream::Stdout, vec![0; 36])));
    }
    let kept = |room| Vec::from_iter(commands.trimmed(room).0.values().map(|it| it.history.len()));
    assert_eq!([kept(5100), kept(2100)], [[0, 1, 0, 20, 0, 30], [0, 1, 0, 10, 0, 10]]);
}
