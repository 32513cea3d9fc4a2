//! Saving a guest at work, for a pause, a fork or a template, and loading it again.
//!
//! Its file systems are frozen first, so that the saved disk can also be booted from. The worker's half of the
//! conversation with the agent goes into the snapshot's notes.

use super::calls::BadSnapshot;
use super::commands::{Commands, Kind};
use super::session::{Session, Waiting};
use anyhow::{Context, Result, ensure};
use brood_proto::agent::{ToAgent, Volume};
use brood_proto::command::{CommandId, Input};
use brood_proto::files::clone_into;
use brood_proto::worker::{Phases, Reply};
use brood_vmm::{Disks, Likeness};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::time::{Duration, Instant};

/// Users' data has this format, so every later release reads it.
const FORMAT: u32 = 1;
/// For the buffered output of all commands together.
const SAVED_OUTPUT: u32 = 16 << 20;

/// Why the guest's file systems are frozen, if they are.
pub enum Rest {
    None,
    /// Its volumes are, before the daemon kills it.
    Sealed,
    /// The same, because its timeout has passed.
    Closing {
        deadline: Instant,
    },
    /// It is saved when the agent has answered, or at the deadline.
    Saving {
        call: u64,
        files: [File; 3],
        deadline: Instant,
    },
    /// Its vCPUs are stopped too. One that was loaded has yet to get this hostname.
    Held {
        hostname: Option<String>,
    },
}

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
    pub fn seal(&mut self) {
        if let Rest::None = self.rest {
            self.rest = Rest::Sealed;
        }
        self.guest.queue(&ToAgent::Freeze { disk: false });
    }

    pub fn begin_saving(&mut self, call: u64, patience: Duration) -> Result<()> {
        let files = self.take_files()?;
        ensure!(matches!(self.rest, Rest::None), "the sandbox is ending, or is being saved already");
        self.rest = Rest::Saving { call, files, deadline: Instant::now() + patience };
        self.guest.queue(&ToAgent::Freeze { disk: true });
        self.ping(None, Duration::ZERO)
    }

    /// All that was queued for the agent must have gone to the VM.
    pub fn save_when_due(&mut self) {
        let Rest::Saving { deadline, .. } = self.rest else { return };
        if (self.waiting.is_empty() || deadline <= Instant::now())
            && let Rest::Saving { call, files, .. } =
                std::mem::replace(&mut self.rest, Rest::Held { hostname: None })
        {
            let saved = self.save(files);
            self.reply(call, saved.map(|()| Reply::Done));
        }
    }

    fn save(&mut self, [state, memory, disk]: [File; 3]) -> Result<()> {
        self.vm.pause()?;
        let conversation = Conversation {
            agent: brood_proto::agent::VERSION,
            half_a_message: self.guest.decoder.waiting().into(),
            pings: self.waiting.len().try_into()?,
            next_command: self.hello.next_command,
            commands: self.guest.commands.trimmed(SAVED_OUTPUT),
        };
        self.vm.snapshot(&state, &memory, postcard::to_stdvec(&(FORMAT, conversation))?)?;
        self.vm.with_disk(|ours| clone_into(ours, &disk))?.context("cannot copy its disk")
    }

    pub fn load(&mut self, hostname: String, volumes: &[Volume]) -> Result<()> {
        let [state, memory, image, disk] = self.take_files()?;
        self.add_volumes(volumes)?;
        let notes = self.vm.restore(&state, &memory, Disks { image, disk }, Likeness::Compatible);
        let conversation = notes.and_then(|notes| parse(&notes)).map_err(BadSnapshot)?;
        self.guest.decoder.push(&conversation.half_a_message);
        let unanswered = || Waiting { call: None, phases: Phases::default(), since: Instant::now() };
        self.waiting.extend(std::iter::repeat_with(unanswered).take(conversation.pings.into()));
        (self.hello.next_command, self.guest.commands) = (conversation.next_command, conversation.commands);
        // Their clients are left behind. A command can be found again, and a task cannot.
        self.guest.commands.tasks().into_iter().for_each(|id| self.guest.relay(id, Input::Abandon));
        let commands = self.guest.commands.0.values_mut().filter(|record| record.kind == Kind::Foreground);
        commands.for_each(|record| record.move_to_background());
        self.rest = Rest::Held { hostname: Some(hostname) };
        Ok(())
    }

    pub fn go_on(&mut self) -> Result<()> {
        let hostname = match &mut self.rest {
            Rest::None | Rest::Closing { .. } => return Ok(()),
            Rest::Held { hostname } => hostname.take(),
            Rest::Sealed | Rest::Saving { .. } => None,
        };
        self.rest = Rest::None;
        self.guest.queue(&ToAgent::Thaw);
        match hostname {
            Some(hostname) => self.identify(hostname)?,
            None => self.guest.set_clock()?,
        }
        std::mem::take(&mut self.deferred).into_iter().for_each(|(number, call)| self.serve(number, call));
        Ok(())
    }
}

fn parse(notes: &[u8]) -> Result<Conversation> {
    let (format, rest) = postcard::take_from_bytes::<u32>(notes).context("it holds no commands")?;
    ensure!(format == FORMAT, "its commands have format {format}, from a later release");
    let conversation: Conversation = postcard::from_bytes(rest).context("its commands are malformed")?;
    let agent = conversation.agent;
    ensure!(agent == brood_proto::agent::VERSION, "its agent speaks version {agent}, from a later release");
    Ok(conversation)
}
