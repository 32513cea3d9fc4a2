//! What the worker does for each of the daemon's calls.

use crate::background;
use crate::commands::{CommandKind, CommandRecord, Replay};
use crate::connection::Connection;
use crate::freeze::{Destination, FreezeState};
use crate::lease::Terms;
use crate::refusal::{BadRequest, BadSnapshot, Full, NoCommand};
use crate::session::Session;
use anyhow::{Context, Result, bail, ensure};
use brood_memory::SavedMemory;
use brood_vmm::{ChangeFiles, Disks, Likeness};
use brood_wire::agent::ToAgent;
use brood_wire::command::{CommandId, End, Event, Input, Obstacle, Spec};
use brood_wire::task::REVISION;
use brood_wire::worker::{Call, FromWorker, Lease, Phases, Reply};
use std::time::{Duration, Instant};

const MAX_DEFERRED: usize = 128;
const NOT_LEASED: &str = "the worker is not leased";

impl Session {
    pub fn serve(&mut self, number: u64, call: Call) {
        if let Some(outcome) = self.answer(number, call).transpose() {
            self.reply(number, outcome);
        }
    }

    /// Returns `None` if the answer comes later. A call whose arm does not return is answered by the agent's next `Pong`.
    fn answer(&mut self, number: u64, call: Call) -> Result<Option<Reply>> {
        let began = Instant::now();
        match call {
            Call::Feed { .. } | Call::Steer(..) | Call::Background(..) | Call::Follow { .. }
                if matches!(self.freeze_state, FreezeState::Held { .. }) =>
            {
                ensure!(self.deferred.len() < MAX_DEFERRED, Full("the sandbox is being saved".into()));
                self.deferred.push((number, call));
                return Ok(None);
            }
            Call::Boot { hostname } => {
                let [kernel, initramfs, image, disk] = self.take_files()?;
                self.vm.boot(kernel, initramfs, Disks { image, disk })?;
                self.booting_hostname = Some(hostname);
                return self.ping(Some(number), began.elapsed()).map(|()| None);
            }
            Call::Restore { hostname } => {
                let [state, memory, image, disk] = self.take_files()?;
                let memory = SavedMemory::open_whole(memory).map_err(|error| BadSnapshot(error.into()))?;
                self.vm
                    .restore(&state, memory, Disks { image, disk }, Likeness::Same)
                    .map_err(BadSnapshot)?;
                self.watches_snapshot = true;
                self.identify(hostname)?;
                return self.ping(Some(number), began.elapsed()).map(|()| None);
            }
            Call::Load { hostname, volumes } => return self.load(hostname, &volumes, None).map(Some),
            Call::LoadWithDiffs { hostname, volumes, diffs } => {
                return self.load(hostname, &volumes, Some(diffs)).map(Some);
            }
            Call::Lease(lease) => {
                self.lease(lease)?;
                if let FreezeState::Held { .. } = self.freeze_state {
                    return Ok(Some(Reply::Ready(Phases::default())));
                }
            }
            Call::LeaseAndStart { lease, command, spec } => {
                self.lease(lease)?;
                self.ping(Some(number), Duration::ZERO)?;
                self.vm.hold_network();
                self.holds_network = true;
                // The agent takes its messages in order, so the limits and the clock come first.
                self.relay(command, Input::Start(spec));
                return Ok(None);
            }
            Call::MapAhead => return self.begin_mapping_ahead(number).map(|()| None),
            Call::Probe => ensure!(self.booting_hostname.is_none(), "the guest is still booting"),
            Call::Mount(volumes) => {
                self.add_volumes(&volumes)?;
                self.guest.queue(&ToAgent::Mount(volumes));
            }
            Call::Seal => self.seal(),
            Call::Freeze => self.freeze_all_disks(),
            Call::Continue => self.continue_guest()?,
            Call::Save { patience } => {
                let files = Destination::Machine(self.take_files()?);
                return self.begin_saving(number, files, patience).map(|()| None);
            }
            Call::SaveChanges { patience, pinned } => {
                let [state, memory, disk, map, memory_to_read] = self.take_files()?;
                let memory = ChangeFiles { memory, memory_to_read, map };
                let files = Destination::Changes { state, memory, disk, pinned };
                return self.begin_saving(number, files, patience).map(|()| None);
            }
            Call::SaveDisk { patience } => {
                let files = Destination::Disk(self.take_files()?);
                return self.begin_saving(number, files, patience).map(|()| None);
            }
            Call::Read { command, offset, reader: Some(reader) } => {
                return self.clients.wait_for_output(command, reader, offset, number).map(|()| None);
            }
            Call::Follow { command, spec, reader, note } => {
                self.start_in_background(command, *spec, Some(note))?;
                self.clients.follow(command, reader, number);
                return Ok(None);
            }
            Call::Feed { command, offset, bytes } => {
                let record = background::find(&self.guest.commands, command)?;
                let fresh = self.clients.feed(command, record, offset, &bytes, number)?;
                if !fresh.is_empty() {
                    self.guest.relay(command, Input::Stdin(fresh.into()));
                }
                return Ok(None);
            }
            call => return self.answer_at_once(call).map(Some),
        }
        self.ping(Some(number), Duration::ZERO).map(|()| None)
    }

    fn answer_at_once(&mut self, call: Call) -> Result<Reply> {
        match call {
            Call::Usage => return Ok(Reply::Usage(self.terms.as_ref().context(NOT_LEASED)?.usage(&self.vm))),
            Call::Console => return Ok(Reply::Console(self.vm.console())),
            Call::DiskBytes => return Ok(Reply::Bytes(self.vm.disk_bytes()?)),
            Call::AgentRevision => return Ok(Reply::Revision(self.agent_revision.min(REVISION))),
            Call::Commands => return Ok(Reply::Commands(self.guest.commands.summaries())),
            Call::Read { command, offset, .. } => {
                let record = background::find(&self.guest.commands, command)?;
                return Ok(Reply::Output(background::read(record, offset)));
            }
            Call::Attach { command, offset } => {
                let Replay { attached, missed, unreported } = self.guest.commands.attach(command, offset)?;
                for event in missed {
                    self.tell_daemon(&FromWorker::Command(command, event));
                }
                self.guest.queue(&ToAgent::Command(command, Input::OutputTaken(unreported)));
                return Ok(Reply::Attached(attached));
            }
            Call::Plug(interface) => {
                let [tap] = self.take_files()?;
                self.vm.plug(tap.into())?;
                self.hello.interface = Some(interface);
            }
            Call::Label(label) => self.hello.label = Some(label),
            Call::Extend { label, timeout } => {
                ensure!(
                    !matches!(self.freeze_state, FreezeState::Closing { .. }),
                    BadRequest("its timeout has passed".into())
                );
                self.terms.as_mut().context(NOT_LEASED)?.extend(timeout);
                self.hello.label = Some(label);
            }
            Call::Amend { label, network_bytes_per_second } => {
                self.vm.limit_network(network_bytes_per_second);
                self.hello.label = Some(label);
            }
            Call::Serve(id, spec) => {
                let [client] = self.take_files()?;
                self.connection = Some(Connection::new(client.into(), id));
                self.relay(id, Input::Start(spec));
            }
            Call::Background(id, spec) => self.start_in_background(id, *spec, None)?,
            Call::Leave { command, reader } => self.leave(command, reader),
            Call::Steer(id, Input::Abandon) => {
                background::find(&self.guest.commands, id)?;
                self.guest.relay(id, Input::Abandon);
            }
            Call::Steer(id, input) => {
                let record = self.guest.commands.0.get(&id);
                let runs = record.is_some_and(|it| it.kind != CommandKind::Task && it.end.is_none());
                ensure!(runs, NoCommand(format!("the command {id} is not running")));
                self.guest.relay(id, input);
            }
            Call::AbandonDetached => {
                for id in self.guest.commands.detached() {
                    self.guest.relay(id, Input::Abandon);
                }
            }
            Call::Detach(id) => self.guest.commands.detach(id)?,
            Call::KeepFree(bytes) => {
                self.first_keep_free.get_or_insert(bytes);
                self.vm.keep_free(bytes);
            }
            Call::Unknown => bail!("its worker is of an earlier release, and cannot do this"),
            Call::Park => self.parked = true,
            Call::Snapshot => self.snapshot()?,
            Call::RecordWorkingSet => {
                let [file] = self.take_files()?;
                self.vm.record_working_set(&file)?;
            }
            Call::UseWorkingSet => {
                let [file] = self.take_files()?;
                self.vm.use_working_set(&file)?;
            }
            other => unreachable!("{other:?} waits for its answer"),
        }
        Ok(Reply::Done)
    }

    pub fn relay(&mut self, id: CommandId, input: Input) {
        let Input::Start(spec) = input else { return self.guest.relay(id, input) };
        if let Err(why) = self.start(id, spec) {
            self.tell_daemon(&FromWorker::Command(id, Event::Ended(End::NotStarted(Obstacle::Limit, why))));
        }
    }

    fn start(&mut self, id: CommandId, spec: Box<Spec>) -> Result<(), String> {
        self.hello.next_command = id + 1;
        self.guest.commands.make_room(spec.task.is_some())?;
        self.guest.relay(id, Input::Start(spec));
        Ok(())
    }

    fn start_in_background(&mut self, id: CommandId, spec: Spec, note: Option<String>) -> Result<()> {
        self.start(id, Spec { tell_pid: true, ..spec }.into()).map_err(Full)?;
        if let Some(record) = self.guest.commands.0.get_mut(&id) {
            record.move_to_background();
            record.note = note;
        }
        Ok(())
    }

    /// Forgets a reader, and answers the call that it had waiting. A followed command that has ended goes with its last reader.
    fn leave(&mut self, command: CommandId, reader: u64) {
        let is_its_start =
            |(_, call): &mut (u64, Call)| matches!(call, Call::Follow { reader: it, .. } if *it == reader);
        let unstarted = self.deferred.extract_if(.., is_its_start).next().map(|(number, _)| number);
        if let Some(call) = self.clients.leave(command, reader).or(unstarted) {
            self.reply(call, Ok(Reply::Done));
        }
        let is_spent = |it: &CommandRecord| it.note.is_some() && it.end.is_some();
        if self.guest.commands.0.get(&command).is_some_and(is_spent) && !self.clients.has_readers(command) {
            self.guest.relay(command, Input::Abandon);
        }
    }

    fn lease(&mut self, lease: Lease) -> Result<()> {
        ensure!(self.terms.is_none(), "the worker is leased already");
        self.end_mapping_ahead()?;
        self.terms = Some(Terms::impose(&lease, &self.vm, &mut self.guest));
        self.hello.label = Some(lease.label);
        self.hello.leased_at = Some(self.hello.next_command);
        self.parked = false;
        self.watches_snapshot = false;
        // A pool's member may have waited for days, so its clock is behind.
        self.guest.set_clock()
    }

    fn seal(&mut self) {
        if let FreezeState::Thawed = self.freeze_state {
            self.freeze_state = FreezeState::Sealed;
        }
        self.freeze_volumes();
    }

    /// Thaws a guest that was sealed, held or being saved, and serves the calls that waited for that.
    pub fn continue_guest(&mut self) -> Result<()> {
        let hostname = match &mut self.freeze_state {
            FreezeState::Thawed | FreezeState::Closing { .. } => return Ok(()),
            FreezeState::Held { hostname } => hostname.take(),
            FreezeState::Sealed | FreezeState::Saving { .. } => None,
        };
        self.freeze_state = FreezeState::Thawed;
        self.vm.end_writing_out();
        self.guest.queue(&ToAgent::Thaw);
        match hostname {
            Some(hostname) => self.identify(hostname)?,
            None => self.guest.set_clock()?,
        }
        for (number, call) in std::mem::take(&mut self.deferred) {
            self.serve(number, call);
        }
        Ok(())
    }

    fn park_now(&mut self) -> Result<()> {
        self.parked = true;
        if self.vm.is_running() { self.vm.pause() } else { Ok(()) }
    }

    fn snapshot(&mut self) -> Result<()> {
        let [state, memory] = self.take_files()?;
        self.park_now()?;
        ensure!(self.pings.is_empty() && self.guest.is_idle(), "the agent is busy");
        self.vm.snapshot(&state, &memory, Vec::new())
    }
}
