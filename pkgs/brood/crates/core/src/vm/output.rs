//! Starting commands on a worker, feeding them, and reading what they write.

use super::client::WorkerClient;
use super::connection::CommandRoute;
use crate::error::Result;
use crate::refuse;
use crate::support::lock;
use brood_wire::command::{CHUNK, CommandId, End, Event, Input, Spec, Stream, WINDOW, cost};
use brood_wire::frame::{self, MAX_FRAME};
use brood_wire::worker::{Buffered, Call, LEASE_AND_START_VERSION, Lease, Phases, Reply, Summary, ToWorker};
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use tokio::sync::{Semaphore, mpsc};

impl WorkerClient {
    /// Returns the number that the next command will get.
    pub fn next_command(&self) -> CommandId {
        lock(&self.shared.routes).next_command
    }

    /// Gives no later command a number below this one.
    pub fn skip_commands_to(&self, number: CommandId) {
        let next = &mut lock(&self.shared.routes).next_command;
        *next = number.max(*next);
    }

    async fn number_command(&self) -> Result<CommandId> {
        self.hello().await?;
        let next = &mut lock(&self.shared.routes).next_command;
        Ok(std::mem::replace(next, *next + 1))
    }

    /// Gives the worker a client's connection, for a command that it then sees through by itself.
    pub async fn serve(&self, spec: Spec, connection: OwnedFd) -> Result<()> {
        let id = self.number_command().await?;
        self.call(Call::Serve(id, spec.into()), vec![connection.into()]).await?;
        Ok(())
    }

    pub async fn start(&self, spec: Spec) -> Result<OwnedCommand> {
        let id = self.number_command().await?;
        let events = self.listen(id, WINDOW)?;
        self.send(&ToWorker::Command(id, Input::Start(spec.into())), Vec::new());
        Ok(OwnedCommand { id, worker: self.clone(), events, untold: 0, owned: true })
    }

    /// Says whether [`Self::lease_and_start`] can take these two.
    pub fn can_lease_and_start(&self, lease: &Lease, spec: &Spec) -> bool {
        const OTHER_FIELDS: usize = 1024;
        let is_known = self.shared.version.get().is_some_and(|version| *version >= LEASE_AND_START_VERSION);
        is_known && lease.label.len() + frame::encode(spec).len() + OTHER_FIELDS <= MAX_FRAME
    }

    /// Returns once the guest has confirmed the lease. See [`Call::LeaseAndStart`] for what a failure means.
    pub async fn lease_and_start(&self, lease: Lease, spec: Spec) -> Result<(Phases, OwnedCommand)> {
        let id = self.number_command().await?;
        let events = self.listen(id, WINDOW)?;
        let call = Call::LeaseAndStart { lease, command: id, spec: spec.into() };
        let phases = self.call_until_ready(call, Vec::new()).await?;
        Ok((phases, OwnedCommand { id, worker: self.clone(), events, untold: 0, owned: true }))
    }

    pub async fn start_in_background(&self, spec: Spec) -> Result<CommandId> {
        let id = self.number_command().await?;
        self.call(Call::Background(id, spec.into()), Vec::new()).await?;
        Ok(id)
    }

    pub async fn commands(&self) -> Result<Vec<Summary>> {
        match self.call(Call::Commands, Vec::new()).await? {
            Reply::Commands(commands) => Ok(commands),
            other => refuse!(Internal, "the worker answered {other:?}"),
        }
    }

    /// Reads a background command's output from `offset` on. With a `reader`, it waits until there is some.
    pub async fn read(&self, command: CommandId, offset: u64, reader: Option<u64>) -> Result<Buffered> {
        match self.call(Call::Read { command, offset, reader }, Vec::new()).await? {
            Reply::Output(output) => Ok(output),
            other => refuse!(Internal, "the worker answered {other:?}"),
        }
    }

    /// Sends input to any command that runs, whoever started it.
    pub async fn steer(&self, id: CommandId, input: Input) -> Result<()> {
        self.call(Call::Steer(id, input), Vec::new()).await.map(drop)
    }

    /// Takes over a command that an earlier daemon started, and says how much stdin it has had.
    pub async fn attach(&self, id: CommandId, offset: u64) -> Result<(OwnedCommand, u64)> {
        // Until the worker agrees, dropping this only stops listening.
        let mut running =
            OwnedCommand { id, worker: self.clone(), events: self.listen(id, 0)?, untold: 0, owned: false };
        let stdin_offset = running.attach(offset).await?;
        Ok((running, stdin_offset))
    }

    fn listen(&self, id: CommandId, stdin_room: u32) -> Result<mpsc::UnboundedReceiver<Event>> {
        let (sender, events) = mpsc::unbounded_channel();
        let commands = &mut lock(&self.shared.routes).commands;
        if commands.contains_key(&id) {
            refuse!(NotFound, "the command {id} is not waiting for a client");
        }
        commands.insert(
            id,
            CommandRoute {
                stdin_offset: 0,
                events: sender,
                stdin_room: Arc::new(Semaphore::new(stdin_room as usize)),
            },
        );
        Ok(events)
    }

    fn with_route<T>(&self, id: CommandId, action: impl FnOnce(&mut CommandRoute) -> T) -> Result<T> {
        let Some(value) = lock(&self.shared.routes).commands.get_mut(&id).map(action) else {
            refuse!(NotFound, "the command {id} is not running");
        };
        Ok(value)
    }

    /// Waits for room in the window. If `at` says where in stdin the bytes belong, those that the
    /// command has had are skipped, so that a client can safely send them again.
    pub async fn write_stdin(&self, id: CommandId, mut at: Option<u64>, bytes: &[u8]) -> Result<()> {
        for chunk in bytes.chunks(CHUNK) {
            let Ok(room) = self.with_route(id, |route| route.stdin_room.clone()) else {
                self.call(Call::Feed { command: id, offset: at, bytes: chunk.into() }, Vec::new()).await?;
                at = at.map(|at| at.saturating_add(chunk.len() as u64));
                continue;
            };
            let permit = room.acquire_many(cost(chunk)).await;
            let had = self.with_route(id, |route| route.stdin_offset)?;
            let Some(seen) = had.checked_sub(at.unwrap_or(had)) else {
                refuse!(BadRequest, "the offset is past the {had} bytes that the command has had");
            };
            at = at.map(|at| at.saturating_add(chunk.len() as u64));
            let fresh = &chunk[chunk.len().min(usize::try_from(seen)?)..];
            if !fresh.is_empty() {
                if let Some(spent) = permit?.split(cost(fresh) as usize) {
                    // The room comes back when the agent says that it has taken the bytes.
                    spent.forget();
                }
                self.with_route(id, |route| route.stdin_offset += fresh.len() as u64)?;
                self.input(id, Input::Stdin(fresh.into()))?;
            }
        }
        Ok(())
    }

    pub fn input(&self, id: CommandId, input: Input) -> Result<()> {
        self.with_route(id, |_| self.send(&ToWorker::Command(id, input), Vec::new()))
    }
}

/// The reading end of a command. Dropping it early kills the command.
pub struct OwnedCommand {
    pub id: CommandId,
    worker: WorkerClient,
    events: mpsc::UnboundedReceiver<Event>,
    /// The cost of output that was taken since the agent last heard.
    untold: u32,
    owned: bool,
}

/// What a command does next.
pub enum CommandEvent {
    Output(Stream, Vec<u8>),
    Ended(End),
}

impl OwnedCommand {
    async fn attach(&mut self, offset: u64) -> Result<u64> {
        match self.worker.call(Call::Attach { command: self.id, offset }, Vec::new()).await {
            Ok(Reply::Attached(attached)) => {
                // It is gone if the command had ended.
                let _ = self.worker.with_route(self.id, |route| {
                    route.stdin_offset = attached.stdin_offset;
                    route.stdin_room.add_permits(WINDOW.saturating_sub(attached.stdin_in_flight) as usize);
                });
                self.owned = true;
                Ok(attached.stdin_offset)
            }
            Ok(other) => refuse!(Internal, "the worker answered {other:?}"),
            Err(error) if self.worker.shared.ending.initialized() => Err(error),
            Err(error) => refuse!(NotFound, "cannot resume the command: {error}"),
        }
    }

    pub async fn detach(&self) -> Result<()> {
        self.worker.call(Call::Detach(self.id), Vec::new()).await.map(drop)
    }

    /// After [`Self::detach`], goes on from `offset` in the output. Returns how much stdin it has had.
    pub async fn rewind(&mut self, offset: u64) -> Result<u64> {
        lock(&self.worker.shared.routes).commands.remove(&self.id);
        self.events = self.worker.listen(self.id, 0)?;
        self.untold = 0;
        self.attach(offset).await
    }

    pub async fn next(&mut self) -> Result<CommandEvent> {
        // The agent is told in batches, so that a command with little output costs its guest no wake-up.
        if self.untold >= WINDOW / 4 {
            let _ = self.worker.input(self.id, Input::OutputTaken(std::mem::take(&mut self.untold)));
        }
        match self.events.recv().await {
            Some(Event::Output(stream, chunk)) => {
                self.untold += cost(&chunk);
                Ok(CommandEvent::Output(stream, chunk))
            }
            Some(Event::Ended(end)) => Ok(CommandEvent::Ended(end)),
            Some(Event::StdinTaken(_) | Event::Started(_)) | None => Err(self.worker.failure().await),
        }
    }
}

impl Drop for OwnedCommand {
    fn drop(&mut self) {
        if self.owned {
            self.worker.send(&ToWorker::Command(self.id, Input::Abandon), Vec::new());
        }
        lock(&self.worker.shared.routes).commands.remove(&self.id);
    }
}

/// A reader of a background command. Dropping it leaves the command running.
pub struct Following {
    pub id: CommandId,
    worker: WorkerClient,
    reader: u64,
    /// Where in the output the chunks in hand end.
    offset: u64,
    chunks: VecDeque<(Stream, Vec<u8>)>,
    end: Option<End>,
}

impl Following {
    fn new(worker: WorkerClient, id: CommandId, offset: u64) -> Self {
        static READERS: AtomicU64 = AtomicU64::new(0);
        Self { id, worker, reader: READERS.fetch_add(1, Relaxed), offset, chunks: VecDeque::new(), end: None }
    }

    /// Starts a command and misses none of its output. Also returns its pid, unless it could not be started.
    pub async fn start(worker: WorkerClient, spec: Spec, note: String) -> Result<(Self, Option<u32>)> {
        let following = Self::new(worker.clone(), worker.number_command().await?, 0);
        let call = Call::Follow { command: following.id, spec: spec.into(), reader: following.reader, note };
        match worker.call(call, Vec::new()).await? {
            Reply::Pid(pid) => Ok((following, pid)),
            other => refuse!(Internal, "the worker answered {other:?}"),
        }
    }

    /// Follows a command from `offset`. Also returns where it begins, which is later if the worker no longer has that.
    pub async fn begin(worker: WorkerClient, command: &Summary, offset: u64) -> Result<(Self, u64)> {
        if offset > command.output.end {
            refuse!(
                BadRequest,
                "the offset is past the {} bytes that the command has written",
                command.output.end
            );
        }
        let mut following = Self::new(worker, command.command, offset);
        let start = if offset < command.output.end { following.fetch().await? } else { offset };
        Ok((following, start))
    }

    async fn fetch(&mut self) -> Result<u64> {
        let Buffered { offset, chunks, end } =
            self.worker.read(self.id, self.offset, Some(self.reader)).await?;
        self.chunks = chunks.into_iter().map(|(stream, chunk)| (stream, chunk.into_vec())).collect();
        self.offset = offset + self.chunks.iter().map(|(_, chunk)| chunk.len() as u64).sum::<u64>();
        self.end = end;
        Ok(offset)
    }

    pub async fn next(&mut self) -> Result<CommandEvent> {
        loop {
            if let Some((stream, chunk)) = self.chunks.pop_front() {
                return Ok(CommandEvent::Output(stream, chunk));
            }
            if let Some(end) = self.end.take() {
                return Ok(CommandEvent::Ended(end));
            }
            let expected = self.offset;
            if self.fetch().await? != expected {
                refuse!(Internal, "its output from byte {expected} on was overwritten");
            }
        }
    }
}

impl Drop for Following {
    fn drop(&mut self) {
        self.worker.tell(Call::Leave { command: self.id, reader: self.reader }, Vec::new());
    }
}
