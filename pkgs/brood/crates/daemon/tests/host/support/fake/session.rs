//! What a fake worker does for each of the daemon's calls.

use super::commands::Commands;
use super::files::agent_revision;
use super::guest::{Guest, load, store};
use super::memory::Memory;
use brood_memory::SavedMemory;
use brood_wire::agent::Volume;
use brood_wire::command::{CommandId, Input};
use brood_wire::end::EndCause;
use brood_wire::worker::{Call, FromWorker, Hello, Phases, Refusal, Reply, SEALED, Usage};
use brood_wire::zygote::Shape;
use std::fs::File;
use std::time::{Duration, Instant};

/// A guest panics as it boots if its kernel or its agent holds this word.
const BROKEN: &str = "broken";

pub struct Finished {
    pub cause: EndCause,
    pub reason: String,
}

pub struct Session {
    pub hello: Hello,
    pub outbox: Vec<FromWorker>,
    /// The worker ends as soon as this is set.
    pub finished: Option<Finished>,
    memory: Memory,
    guest: Option<Guest>,
    commands: Commands,
    /// From a `Save` or a `Load` until `Continue`, no command runs and the timeout does not strike.
    is_held: bool,
    deadline: Option<Instant>,
    /// The memory that the guest was restored from, until it is leased.
    snapshot_memory: Option<File>,
}

impl Session {
    pub fn new(shape: Shape, touched_mib: usize) -> Self {
        Self {
            hello: Hello::default(),
            outbox: Vec::new(),
            finished: None,
            memory: Memory::new(shape.memory_mib.try_into().unwrap(), touched_mib),
            guest: None,
            commands: Commands::default(),
            is_held: false,
            deadline: None,
            snapshot_memory: None,
        }
    }

    pub fn answer(&mut self, call: Call, files: Vec<File>) -> Result<Reply, Refusal> {
        if self
            .snapshot_memory
            .as_ref()
            .is_some_and(|file| file.metadata().unwrap().modified().unwrap() != SEALED)
        {
            self.finish(EndCause::Failed, "its snapshot is truncated or overwritten");
        }
        let ready = Ok(Reply::Ready(Phases::default()));
        match call {
            Call::Plug(interface) => self.hello.interface = Some(interface),
            Call::Boot { hostname } => return self.boot(hostname, files).and(ready),
            Call::Restore { hostname } => {
                self.snapshot_memory = Some(files[1].try_clone().unwrap());
                return self.restore(hostname, Vec::new(), files, None).and(ready);
            }
            Call::Load { hostname, volumes } => return self.load(hostname, volumes, files, None),
            Call::LoadWithDiffs { hostname, volumes, diffs } => {
                return self.load(hostname, volumes, files, Some(diffs));
            }
            Call::SaveChanges { pinned, .. } => {
                let [state, memory, disk, map, _] = files.try_into().unwrap();
                self.save_disk(&disk)?;
                store(&state, &(self.hello.next_command, &self.commands));
                let contents = self.guest()?.memory.clone();
                return Ok(Reply::Inodes(self.memory.save_changes(&contents, memory, &map, &pinned)));
            }
            Call::Snapshot => self.write_machine(&files[0], &files[1])?,
            Call::Save { .. } => {
                self.save_disk(&files[2])?;
                self.write_machine(&files[0], &files[1])?;
            }
            Call::SaveDisk { .. } => self.save_disk(&files[0])?,
            Call::Continue => {
                self.is_held = false;
                self.guest()?.thaw();
                return ready;
            }
            Call::Seal | Call::Freeze => return self.guest().map(Guest::seal).and(ready),
            Call::Probe => return self.guest().and(ready),
            Call::Mount(volumes) => return self.guest().map(|guest| guest.mount(volumes, files)).and(ready),
            Call::Lease(lease) => {
                if self.hello.leased_at.is_some() {
                    return Err(Refusal::Other("the worker is leased already".into()));
                }
                self.hello.leased_at = Some(self.hello.next_command);
                self.snapshot_memory = None;
                self.extend(lease.label, lease.timeout);
                return ready;
            }
            Call::LeaseAndStart { lease, command, spec } => {
                self.answer(Call::Lease(lease), files)?;
                self.relay(command, Input::Start(spec));
                return ready;
            }
            Call::Extend { label, timeout } => self.extend(label, timeout),
            Call::Label(label) | Call::Amend { label, .. } => self.hello.label = Some(label),
            Call::Console => return Ok(Reply::Console(self.console().into())),
            Call::AgentRevision => return Ok(Reply::Revision(agent_revision(self.guest()?))),
            Call::Usage => return Ok(Reply::Usage(Usage::default())),
            Call::DiskBytes => return Ok(Reply::Bytes(self.guest()?.disk_bytes())),
            Call::Background(id, spec) => {
                self.relay(id, Input::Start(spec));
                self.commands.move_to_background(id);
            }
            Call::Commands => return Ok(Reply::Commands(self.commands.summaries())),
            Call::Read { command, offset, reader: None } => return self.commands.read(command, offset),
            Call::Attach { command, offset } => return self.commands.attach(command, offset),
            Call::AbandonDetached => self.commands.abandon_detached(),
            Call::Park
            | Call::RecordWorkingSet
            | Call::UseWorkingSet
            | Call::MapAhead
            | Call::KeepFree(_) => {}
            other => return Err(Refusal::Other(format!("a fake worker cannot do {other:?}"))),
        }
        Ok(Reply::Done)
    }

    pub fn relay(&mut self, id: CommandId, input: Input) {
        match input {
            Input::Start(spec) => {
                self.hello.next_command = id + 1;
                self.commands.start(id, *spec);
            }
            Input::Stdin(bytes) => {
                self.commands.stdin(id).into_iter().for_each(|stdin| stdin.receive(&bytes))
            }
            Input::CloseStdin => self.commands.stdin(id).into_iter().for_each(|stdin| stdin.is_closed = true),
            Input::Abandon => self.commands.abandon(id),
            _ => {}
        }
    }

    pub fn run_commands(&mut self) {
        let Some(guest) = self.guest.as_mut().filter(|_| !self.is_held) else { return };
        self.outbox.extend(self.commands.run(guest));
        if guest.has_panicked {
            self.finish(EndCause::Panicked, "the guest kernel panicked: it was told to");
        }
    }

    pub fn detach_commands(&mut self) {
        self.outbox.clear();
        self.commands.detach_all();
    }

    pub fn console(&self) -> &str {
        self.guest.as_ref().map_or("", |guest| &guest.console)
    }

    pub fn time_left(&self) -> Option<Duration> {
        Some(self.deadline.filter(|_| !self.is_held)?.saturating_duration_since(Instant::now()))
    }

    pub fn enforce_timeout(&mut self) {
        if self.time_left() == Some(Duration::ZERO) {
            self.guest.iter_mut().for_each(Guest::seal);
            self.finish(EndCause::TimedOut, "its timeout passed");
        }
    }

    fn finish(&mut self, cause: EndCause, reason: &str) {
        self.finished.get_or_insert(Finished { cause, reason: reason.into() });
    }

    fn guest(&mut self) -> Result<&mut Guest, Refusal> {
        self.guest.as_mut().ok_or_else(|| Refusal::Other("the worker has no guest".into()))
    }

    fn extend(&mut self, label: String, timeout: Option<Duration>) {
        self.hello.label = Some(label);
        self.deadline = timeout.map(|timeout| Instant::now() + timeout);
    }

    fn boot(&mut self, hostname: String, files: Vec<File>) -> Result<(), Refusal> {
        let [kernel, initramfs, root, disk] = files.try_into().unwrap();
        if [kernel, initramfs].iter().any(|file| std::io::read_to_string(file).unwrap().contains(BROKEN)) {
            self.finish(EndCause::Panicked, "the guest kernel panicked: it cannot boot");
        }
        self.guest = Some(Guest::new(hostname, Default::default(), &root, disk)?);
        Ok(())
    }

    fn load(
        &mut self,
        hostname: String,
        volumes: Vec<Volume>,
        files: Vec<File>,
        diffs: Option<usize>,
    ) -> Result<Reply, Refusal> {
        self.restore(hostname, volumes, files, diffs)?;
        self.is_held = true;
        Ok(Reply::Loaded { next_command: self.hello.next_command, vmm_setup: Duration::ZERO })
    }

    fn restore(
        &mut self,
        hostname: String,
        volumes: Vec<Volume>,
        mut files: Vec<File>,
        diffs: Option<usize>,
    ) -> Result<(), Refusal> {
        let mut further_files = files.split_off(4);
        let [state, base, root, disk] = files.try_into().unwrap();
        let saved = match diffs {
            Some(count) => {
                let map = further_files.remove(0);
                SavedMemory::open_with_diffs(base, further_files.drain(..count).collect(), &map)
            }
            None => SavedMemory::open_whole(base),
        };
        (self.hello.next_command, self.commands) = load(&state, "state")?;
        self.commands.move_all_to_background();
        let mut guest = Guest::new(hostname, self.memory.load(saved)?, &root, disk)?;
        guest.attach_sealed(volumes, further_files);
        self.guest = Some(guest);
        Ok(())
    }

    fn write_machine(&mut self, state: &File, memory: &File) -> Result<(), Refusal> {
        store(state, &(self.hello.next_command, &self.commands));
        let contents = self.guest()?.memory.clone();
        self.memory.save_whole(&contents, memory);
        Ok(())
    }

    fn save_disk(&mut self, copy: &File) -> Result<(), Refusal> {
        if self.is_held {
            return Err(Refusal::Other("the sandbox is ending, or is being saved already".into()));
        }
        self.guest()?.seal();
        self.is_held = true;
        brood_wire::files::clone_into(&self.guest()?.disk, copy).unwrap();
        Ok(())
    }
}
