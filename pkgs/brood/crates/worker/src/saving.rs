//! Saving a guest at work, for a pause, a fork or a template, and loading it again.
//!
//! Its file systems are frozen first, so that the saved disk can also be booted from. The worker's half of the
//! conversation with the agent goes into the snapshot's notes.

use crate::commands::{CommandKind, Commands};
use crate::freeze::{Destination, FreezeState, WriteOutWatch};
use crate::refusal::BadSnapshot;
use crate::session::{PendingPing, Session};
use anyhow::{Context, Result, ensure};
use brood_memory::SavedMemory;
use brood_vmm::{Disks, Likeness};
use brood_wire::agent::Volume;
use brood_wire::command::CommandId;
use brood_wire::files::clone_into;
use brood_wire::worker::{Phases, Reply};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

/// Users' data has this format, so every later release reads it. Later releases add fields at the end, which
/// this one ignores. They raise the number only for a sandbox that this release must not run.
const FORMAT: u32 = 1;
/// The most buffered output that is saved, for all commands together.
const SAVED_OUTPUT: u32 = 16 << 20;

/// The worker's half of the conversation with the agent.
#[derive(Serialize, Deserialize)]
struct Conversation {
    /// The version of the protocol that its agent speaks.
    agent: u32,
    #[serde(with = "serde_bytes")]
    half_a_message: Vec<u8>,
    pings: u16,
    next_command: CommandId,
    commands: Commands,
}

impl Session {
    pub fn begin_saving(&mut self, call: u64, files: Destination, patience: Duration) -> Result<()> {
        ensure!(
            matches!(self.freeze_state, FreezeState::Thawed),
            "the sandbox is ending, or is being saved already"
        );
        self.freeze_all_disks();
        self.freeze_state =
            FreezeState::Saving { call, files, watch: WriteOutWatch::new(patience, &self.vm) };
        self.ping(None, Duration::ZERO)
    }

    /// Saves the guest once the agent has frozen its disks. The caller must have flushed the messages for the agent,
    /// because the worker's outbox is not saved.
    pub fn save_when_due(&mut self) {
        if matches!(self.freeze_state, FreezeState::Saving { .. })
            && self.pings.is_empty()
            && let FreezeState::Saving { call, files, .. } =
                std::mem::replace(&mut self.freeze_state, FreezeState::Held { hostname: None })
        {
            let saved = self.save(files);
            self.reply(call, saved);
        }
    }

    fn save(&mut self, files: Destination) -> Result<Reply> {
        self.vm.pause()?;
        self.vm.flush_disk()?;
        let (disk, reply) = match files {
            Destination::Machine([state, memory, disk]) => {
                self.vm.snapshot(&state, &memory, self.notes()?)?;
                (disk, Reply::Done)
            }
            Destination::Changes { state, memory, disk, pinned } => {
                let is_pinned = |file: &File| inode(file).is_ok_and(|inode| pinned.contains(&inode));
                let saved = self.vm.snapshot_changes(&state, memory, self.notes()?, is_pinned)?;
                let files = [saved.base()].into_iter().chain(saved.diffs());
                (disk, Reply::Inodes(files.map(inode).collect::<Result<_>>()?))
            }
            Destination::Disk([disk]) => {
                self.vm.flush_volumes()?;
                (disk, Reply::Done)
            }
        };
        self.vm.with_disk(|ours| clone_into(ours, &disk))?.context("cannot copy its disk")?;
        Ok(reply)
    }

    fn notes(&self) -> Result<Vec<u8>> {
        let conversation = Conversation {
            // A template's snapshot is made again for each agent.
            agent: self.guest.agent_version.unwrap_or(brood_wire::agent::VERSION),
            half_a_message: self.guest.decoder.waiting().into(),
            pings: self.pings.len().try_into()?,
            next_command: self.hello.next_command,
            commands: self.guest.commands.trimmed(SAVED_OUTPUT),
        };
        Ok(postcard::to_stdvec(&(FORMAT, conversation, self.agent_revision))?)
    }

    /// `diffs` is `None` for memory that was saved whole.
    pub fn load(&mut self, hostname: String, volumes: &[Volume], diffs: Option<usize>) -> Result<Reply> {
        let began = Instant::now();
        let [state, base, image, disk] = self.take_files()?;
        let memory = match diffs {
            None => SavedMemory::open_whole(base),
            Some(count) => {
                let [map] = self.take_files()?;
                let diffs = (0..count).map(|_| self.control()?.take_file()).collect::<Result<_>>()?;
                SavedMemory::open_with_diffs(base, diffs, &map)
            }
        };
        self.add_volumes(volumes)?;
        let memory = memory.map_err(|error| BadSnapshot(error.into()))?;
        let notes = self.vm.restore(&state, memory, Disks { image, disk }, Likeness::Compatible);
        let (conversation, revision) = notes.and_then(|notes| parse(&notes)).map_err(BadSnapshot)?;
        self.guest.agent_version = Some(conversation.agent);
        self.agent_revision = revision;
        self.guest.decoder.push(&conversation.half_a_message);
        let unanswered = || PendingPing { call: None, phases: Phases::default(), since: Instant::now() };
        self.pings.extend(std::iter::repeat_with(unanswered).take(conversation.pings.into()));
        self.hello.next_command = conversation.next_command;
        self.guest.commands = conversation.commands;
        // The clients stayed with the old worker. A new client can find a command again, but not a task.
        self.guest.abandon_tasks();
        for record in self.guest.commands.0.values_mut() {
            if record.kind == CommandKind::Foreground {
                record.move_to_background();
            }
        }
        self.freeze_state = FreezeState::Held { hostname: Some(hostname) };
        Ok(Reply::Loaded { next_command: self.hello.next_command, vmm_setup: began.elapsed() })
    }
}

fn inode(file: &File) -> Result<u64> {
    Ok(file.metadata()?.ino())
}

/// Returns the conversation and the agent's revision. The first release wrote no revision.
fn parse(notes: &[u8]) -> Result<(Conversation, u32)> {
    let (format, rest) = postcard::take_from_bytes::<u32>(notes).context("it holds no commands")?;
    ensure!(format == FORMAT, "its commands have format {format}, from a later release");
    let (conversation, rest) = postcard::take_from_bytes(rest).context("its commands are malformed")?;
    Ok((conversation, postcard::from_bytes(rest).unwrap_or(0)))
}

#[test]
fn the_first_releases_commands_are_read_whole_and_so_are_a_later_ones() {
    let released = include_bytes!("../released/commands");
    let (conversation, revision) = parse(released).unwrap();
    assert_eq!(revision, 0);
    assert_eq!(conversation.commands.summaries()[0].argv[2], "echo out; echo err >&2; exit 3");
    assert_eq!(postcard::to_stdvec(&(FORMAT, conversation)).unwrap(), released);

    let with_a_later_agent_and_field = [&[1, 9], &released[2..], &[5, 7]].concat();
    let (conversation, revision) = parse(&with_a_later_agent_and_field).unwrap();
    assert_eq!((conversation.agent, revision), (9, 5));
}
