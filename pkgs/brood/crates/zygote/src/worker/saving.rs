//! Saving a guest at work, for a pause, a fork or a template, and loading it again.
//!
//! Its file systems are frozen first, so that the saved disk can also be booted from. The worker's half of the
//! conversation with the agent goes into the snapshot's notes.

use super::calls::BadSnapshot;
use super::commands::{Commands, Kind};
use super::session::{Session, Waiting};
use anyhow::{Context, Result, anyhow, ensure};
use brood_vmm::{Disks, Likeness, Vm};
use brood_wire::agent::{ToAgent, Volume};
use brood_wire::command::{CommandId, Input};
use brood_wire::files::clone_into;
use brood_wire::worker::{Phases, Reply};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::time::{Duration, Instant};

/// Users' data has this format, so every later release reads it. Those add fields at the end, which this one ignores.
/// They raise it only for a sandbox that this release must not run.
const FORMAT: u32 = 1;
/// For the buffered output of all commands together.
const SAVED_OUTPUT: u32 = 16 << 20;
/// A guest could otherwise keep writing for ever.
const LONGEST_WRITE_OUT: Duration = Duration::from_mins(10);

/// The wait for a guest that is writing out its disks. It goes on for as long as the guest makes progress.
pub struct Patience {
    period: Duration,
    next_look: Instant,
    last_look: Instant,
    left_to_write: u64,
}

impl Patience {
    pub fn new(period: Duration, vm: &Vm) -> Self {
        let next_look = Instant::now() + period;
        Self {
            period,
            next_look,
            last_look: next_look + LONGEST_WRITE_OUT,
            left_to_write: vm.left_to_write_out(),
        }
    }

    pub fn next_look(&self) -> Instant {
        self.next_look
    }

    pub fn has_run_out(&mut self, vm: &Vm) -> bool {
        if Instant::now() < self.next_look {
            return false;
        }
        // This waits for a request that the host's disk is still working on.
        vm.disk_traffic();
        let before = std::mem::replace(&mut self.left_to_write, vm.left_to_write_out());
        self.next_look = Instant::now() + self.period;
        self.left_to_write == before || self.next_look > self.last_look
    }
}

/// Why the guest's file systems are frozen, if they are.
pub enum Rest {
    None,
    /// Its volumes are, before the daemon kills it.
    Sealed,
    /// The same, because its timeout has passed.
    Closing {
        patience: Patience,
        has_failed: bool,
    },
    /// It is saved when the agent has answered.
    Saving {
        call: u64,
        files: [File; 3],
        patience: Patience,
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
        self.freeze(false);
    }

    /// Asks the guest to write out its volumes, and with `disk` its own disk too.
    pub fn freeze(&mut self, disk: bool) {
        self.vm.begin_writing_out();
        self.guest.queue(&ToAgent::Freeze { disk });
    }

    pub fn begin_saving(&mut self, call: u64, patience: Duration) -> Result<()> {
        let files = self.take_files()?;
        ensure!(matches!(self.rest, Rest::None), "the sandbox is ending, or is being saved already");
        self.freeze(true);
        self.rest = Rest::Saving { call, files, patience: Patience::new(patience, &self.vm) };
        self.ping(None, Duration::ZERO)
    }

    pub fn give_up_saving_when_late(&mut self) -> Result<()> {
        if let Rest::Saving { patience, .. } = &mut self.rest
            && !self.waiting.is_empty()
            && patience.has_run_out(&self.vm)
        {
            self.give_up_saving("the guest does not answer, or the host's disk is full")?;
        }
        Ok(())
    }

    /// The saved disk would lack some of the guest's writes, so the guest runs on instead.
    pub fn give_up_saving(&mut self, why: &str) -> Result<()> {
        if let Rest::Saving { call, .. } = self.rest {
            self.reply(call, Err(anyhow!("its disks could not be written out: {why}")));
        }
        self.go_on()
    }

    /// All that was queued for the agent must have gone to the VM.
    pub fn save_when_due(&mut self) {
        if matches!(self.rest, Rest::Saving { .. })
            && self.waiting.is_empty()
            && let Rest::Saving { call, files, .. } =
                std::mem::replace(&mut self.rest, Rest::Held { hostname: None })
        {
            let saved = self.save(files);
            self.reply(call, saved.map(|()| Reply::Done));
        }
    }

    fn save(&mut self, [state, memory, disk]: [File; 3]) -> Result<()> {
        self.vm.pause()?;
        self.vm.flush_disk()?;
        let conversation = Conversation {
            // A template's snapshot is made again for each agent.
            agent: self.guest.agent_version.unwrap_or(brood_wire::agent::VERSION),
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
        self.guest.agent_version = Some(conversation.agent);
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
        self.vm.end_writing_out();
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
    postcard::from_bytes(rest).context("its commands are malformed")
}

#[test]
fn the_first_releases_commands_are_read_whole_and_so_are_a_later_ones() {
    let released = include_bytes!("../../released/commands");
    let conversation = parse(released).unwrap();
    assert_eq!(conversation.commands.summaries()[0].argv[2], "echo out; echo err >&2; exit 3");
    assert_eq!(postcard::to_stdvec(&(FORMAT, conversation)).unwrap(), released);

    let with_a_later_agent_and_field = [&[1, 9], &released[2..], &[7]].concat();
    assert_eq!(parse(&with_a_later_agent_and_field).unwrap().agent, 9);
}
