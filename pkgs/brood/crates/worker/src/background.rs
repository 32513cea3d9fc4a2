//! The clients of background commands. The worker takes such a command's output itself, so that it runs on with no
//! client, and holds back only for a reader that would otherwise miss some.

use crate::commands::{CommandKind, CommandRecord, Commands};
use crate::refusal::NoCommand;
use anyhow::{Result, ensure};
use brood_wire::command::{CommandId, Input, RESUMABLE, WINDOW, cost};
use brood_wire::worker::{Buffered, Reply};
use std::collections::BTreeMap;

const MAX_READERS: usize = 256;
/// Room for several clients that feed one command.
const MAX_STDIN_IN_FLIGHT: u32 = 2 * WINDOW;

struct Reader {
    offset: u64,
    /// The call that waits for output.
    call: Option<u64>,
}

/// The readers and the waiting calls of one daemon. They are forgotten when it leaves.
#[derive(Default)]
pub struct Clients {
    readers: BTreeMap<(CommandId, u64), Reader>,
    /// Calls that wait for room in a command's stdin.
    feeders: Vec<(CommandId, u64)>,
    /// Calls that wait for a command's pid.
    starters: Vec<(CommandId, u64)>,
}

pub fn find(commands: &Commands, id: CommandId) -> Result<&CommandRecord, NoCommand> {
    let record = commands.0.get(&id).filter(|record| record.kind == CommandKind::Background);
    record.ok_or_else(|| NoCommand(format!("there is no background command {id}")))
}

/// All that the worker has from `offset` on.
pub fn read(record: &CommandRecord, offset: u64) -> Buffered {
    let offset = offset.clamp(record.held.start, record.held.end);
    let mut missing = usize::try_from(record.held.end - offset).unwrap_or(0);
    let mut chunks = Vec::new();
    let mut history = record.history.iter().rev();
    while missing > 0
        && let Some((stream, chunk)) = history.next()
    {
        let part = &chunk[chunk.len().saturating_sub(missing)..];
        missing -= part.len();
        chunks.push((*stream, part.to_vec().into()));
    }
    chunks.reverse();
    Buffered { offset, chunks, end: record.end.clone() }
}

/// Whether another window of output would leave what follows `offset` in the history.
fn can_take_another_window(record: &CommandRecord, offset: u64) -> bool {
    let mut at = record.held.end;
    let mut unread = 0;
    for (_, chunk) in record.history.iter().rev() {
        if at <= offset {
            break;
        }
        at -= chunk.len() as u64;
        unread += cost(chunk);
    }
    unread <= RESUMABLE
}

impl Clients {
    pub fn wait_for_output(&mut self, command: CommandId, reader: u64, offset: u64, call: u64) -> Result<()> {
        let is_known = self.readers.contains_key(&(command, reader));
        ensure!(
            is_known || self.readers.len() < MAX_READERS,
            "the sandbox has its limit of {MAX_READERS} readers"
        );
        self.readers.insert((command, reader), Reader { offset, call: Some(call) });
        Ok(())
    }

    pub fn follow(&mut self, command: CommandId, reader: u64, call: u64) {
        self.readers.insert((command, reader), Reader { offset: 0, call: None });
        self.starters.push((command, call));
    }

    pub fn has_readers(&self, command: CommandId) -> bool {
        self.readers.range((command, 0)..=(command, u64::MAX)).next().is_some()
    }

    /// Forgets a reader, and returns the call that it had waiting.
    pub fn leave(&mut self, command: CommandId, reader: u64) -> Option<u64> {
        self.readers.remove(&(command, reader))?.call
    }

    /// Notes that `call` waits for room, and returns the part of `bytes` that the command has not had yet.
    pub fn feed<'a>(
        &mut self,
        id: CommandId,
        record: &CommandRecord,
        offset: Option<u64>,
        bytes: &'a [u8],
        call: u64,
    ) -> Result<&'a [u8], NoCommand> {
        let had = record.stdin_offset;
        let refusal = match had.checked_sub(offset.unwrap_or(had)) {
            _ if record.end.is_some() => "is not running".into(),
            _ if !record.stdin => "was started without standard input".into(),
            _ if record.stdin_in_flight > MAX_STDIN_IN_FLIGHT => {
                "is not reading what others have sent it".into()
            }
            None => format!("has had only {had} bytes"),
            Some(seen) => {
                self.feeders.push((id, call));
                return Ok(&bytes[bytes.len().min(usize::try_from(seen).unwrap_or(usize::MAX))..]);
            }
        };
        Err(NoCommand(format!("the command {id} {refusal}")))
    }

    /// Answers the calls that need wait no longer, and returns the windows to give back to the agent.
    pub fn settle(
        &mut self,
        commands: &Commands,
        mut answer: impl FnMut(u64, Result<Reply>),
    ) -> Vec<(CommandId, Input)> {
        let is_starting = |id| find(commands, id).is_ok_and(|it| it.pid.is_none() && it.end.is_none());
        for (id, call) in self.starters.extract_if(.., |(id, _)| !is_starting(*id)) {
            answer(call, find(commands, id).map(|record| Reply::Pid(record.pid)).map_err(Into::into));
        }
        for ((id, _), reader) in &mut self.readers {
            let record = find(commands, *id);
            let has_news = !record.as_ref().is_ok_and(|it| it.end.is_none() && it.held.end <= reader.offset);
            if let Some(call) = reader.call.take_if(|_| has_news) {
                answer(
                    call,
                    record.map(|record| Reply::Output(read(record, reader.offset))).map_err(Into::into),
                );
            }
        }
        let is_full =
            |id| find(commands, id).is_ok_and(|it| it.end.is_none() && it.stdin_in_flight > WINDOW / 2);
        for (_, call) in self.feeders.extract_if(.., |(id, _)| !is_full(*id)) {
            answer(call, Ok(Reply::Done));
        }

        let is_due = |(id, record): &(&CommandId, &CommandRecord)| {
            let mut readers = self.readers.range((**id, 0)..=(**id, u64::MAX));
            record.kind == CommandKind::Background
                && record.output_in_flight >= WINDOW / 4
                && readers.all(|(_, reader)| can_take_another_window(record, reader.offset))
        };
        commands
            .0
            .iter()
            .filter(is_due)
            .map(|(id, record)| (*id, Input::OutputTaken(record.output_in_flight)))
            .collect()
    }
}

#[test]
fn a_command_runs_on_alone_and_stalls_for_a_slow_reader_who_then_misses_nothing() {
    use brood_wire::command::{Event, Stream};
    let mut commands = Commands::default();
    let mut clients = Clients::default();
    commands.note_input(1, Input::Start(Box::default()));
    commands.0.get_mut(&1).unwrap().move_to_background();
    let flood = |commands: &mut Commands, clients: &mut Clients| {
        for _ in 0..100 {
            if commands.0[&1].output_in_flight + cost(&[0; 50_000]) <= WINDOW {
                assert!(!commands.note_event(1, &Event::Output(Stream::Stdout, vec![0; 50_000])).unwrap());
            }
            clients
                .settle(commands, |_, _| {})
                .into_iter()
                .for_each(|(id, input)| _ = commands.note_input(id, input));
        }
        read(&commands.0[&1], 5_000_000 - 7)
    };
    assert_eq!(flood(&mut commands, &mut clients).chunks[0].1.len(), 7);
    assert!(read(&commands.0[&1], 0).offset > 3_000_000);
    clients.wait_for_output(1, 9, 5_000_000, 0).unwrap();
    flood(&mut commands, &mut clients);
    assert_eq!(read(&commands.0[&1], 5_000_000).offset, 5_000_000);
    clients.leave(1, 9);
    assert!(flood(&mut commands, &mut clients).offset > 6_000_000);
}
