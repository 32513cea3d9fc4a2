//! The daemon's handle on one worker. Dropping it kills the worker.

use super::Claim;
use super::connection::{self, CommandRoute, Ending, Outgoing, Shared};
use crate::error::{coded, refuse};
use crate::label::Record;
use crate::lock;
use anyhow::{Result, bail};
use brood_proto::api::{EndCause, ErrorCode};
use brood_proto::command::{CHUNK, CommandId, End, Event, Input, Spec, Stream, WINDOW, cost};
use brood_proto::frame;
use brood_proto::worker::{Call, Hello, Phases, Refusal, Reply, ToWorker, Usage};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;
use tokio::sync::{Semaphore, mpsc, oneshot};

pub struct Worker {
    pub id: String,
    pub pid: u32,
    line: Line,
    claim: Arc<Claim>,
}

/// The way to talk to a worker, without owning it.
#[derive(Clone)]
pub struct Line {
    outbox: mpsc::UnboundedSender<Outgoing>,
    shared: Arc<Shared>,
}

impl Worker {
    pub(super) fn new(claim: Claim, pid: u32, pidfd: AsyncFd<OwnedFd>, stream: UnixStream) -> Self {
        let (outbox, queue) = mpsc::unbounded_channel();
        let (id, claim, shared) = (claim.id.clone(), Arc::new(claim), Arc::<Shared>::default());

        tokio::spawn(connection::run(claim.clone(), stream, pidfd, queue, shared.clone()));
        Self { id, pid, line: Line { outbox, shared }, claim }
    }

    /// The folder is in memory, so this is quick. It tells the next daemon of a sandbox that is not in the
    /// database, even if its worker is slow to answer or has ended.
    pub fn note_lease(&self, record: &Record) {
        if let Err(error) = std::fs::write(&self.claim.lease, record.encode()) {
            tracing::warn!("cannot write {}: {error}", self.claim.lease.display());
        }
    }

    pub fn line(&self) -> Line {
        self.line.clone()
    }
}

impl std::ops::Deref for Worker {
    type Target = Line;

    fn deref(&self) -> &Line {
        &self.line
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kill("it was deleted");
    }
}

impl Line {
    pub fn kill(&self, why: &str) {
        self.shared.end(Ending::new(EndCause::Deleted, why));
    }

    pub async fn ended(&self) -> &Ending {
        self.shared.ending.wait().await
    }

    pub fn ending(&self) -> Option<&Ending> {
        self.shared.ending.get()
    }

    /// Waits until the process is gone, which is some tens of milliseconds after it has ended.
    pub async fn exited(&self) {
        self.shared.exited.wait().await;
    }

    async fn failure(&self) -> anyhow::Error {
        let reason = &self.ended().await.reason;
        let kvm_refused = !self.shared.hello.initialized() && reason.starts_with("KVM");
        coded(if kvm_refused { ErrorCode::KvmUnusable } else { ErrorCode::GuestFailed }, reason)
    }

    /// The worker greets us once it is jailed and has made its KVM objects.
    pub async fn hello(&self) -> Result<&Hello> {
        tokio::select! {
            biased;
            error = self.failure() => Err(error),
            hello = self.shared.hello.wait() => Ok(hello),
        }
    }

    fn send(&self, message: &ToWorker, files: Vec<File>) {
        let _ = self.outbox.send((frame::encode(message), files));
    }

    pub async fn call(&self, call: Call, files: Vec<File>) -> Result<Reply> {
        let (done, reply) = oneshot::channel();
        if !self.shared.ending.initialized() {
            let mut routes = lock(&self.shared.routes);
            let number = routes.next_call;
            routes.next_call += 1;
            routes.calls.insert(number, done);
            self.send(&ToWorker::Call(number, call), files);
        } else {
            drop(done);
        }
        match reply.await {
            Ok(Ok(reply)) => Ok(reply),
            Ok(Err(Refusal::BadSnapshot(why))) => refuse!(BadSnapshot, "{why}"),
            Ok(Err(Refusal::Other(why))) => bail!(why),
            Err(_) => Err(self.failure().await),
        }
    }

    /// For the calls that are answered when the guest is ready.
    pub async fn call_until_ready(&self, call: Call, files: Vec<File>) -> Result<Phases> {
        match self.call(call, files).await? {
            Reply::Ready(phases) => Ok(phases),
            other => bail!("the worker answered {other:?}"),
        }
    }

    pub async fn console(&self) -> Result<Vec<u8>> {
        match self.call(Call::Console, Vec::new()).await? {
            Reply::Console(console) => Ok(console),
            other => bail!("the worker answered {other:?}"),
        }
    }

    pub async fn usage(&self) -> Result<Usage> {
        match self.call(Call::Usage, Vec::new()).await? {
            Reply::Usage(usage) => Ok(usage),
            other => bail!("the worker answered {other:?}"),
        }
    }

    /// The number that the next command will get.
    pub fn next_command(&self) -> CommandId {
        lock(&self.shared.routes).next_command
    }

    async fn number_command(&self) -> Result<CommandId> {
        self.hello().await?;
        let next = &mut lock(&self.shared.routes).next_command;
        Ok(std::mem::replace(next, *next + 1))
    }

    /// Gives the worker a client's connection, for a command that it then sees through by itself.
    pub async fn serve(&self, spec: Spec, connection: OwnedFd) -> Result<()> {
        self.call(Call::Serve(self.number_command().await?, spec), vec![connection.into()]).await.map(drop)
    }

    pub async fn start(&self, spec: Spec) -> Result<Running> {
        let id = self.number_command().await?;
        let events = self.listen(id, WINDOW)?;
        self.send(&ToWorker::Command(id, Input::Start(spec)), Vec::new());
        Ok(Running { id, line: self.clone(), events, untold: 0, owned: true })
    }

    /// Takes over a command that an earlier daemon started, and says how much stdin it has had.
    pub async fn attach(&self, id: CommandId, offset: u64) -> Result<(Running, u64)> {
        // Until the worker agrees, dropping this only stops listening.
        let mut running =
            Running { id, line: self.clone(), events: self.listen(id, 0)?, untold: 0, owned: false };
        match self.call(Call::Attach { command: id, offset }, Vec::new()).await {
            Ok(Reply::Attached(attached)) => {
                // It is gone if the command had ended.
                let _ = self.with_route(id, |route| {
                    route.stdin_offset = attached.stdin_offset;
                    route.stdin_room.add_permits(WINDOW.saturating_sub(attached.stdin_in_flight) as usize);
                });
                running.owned = true;
                Ok((running, attached.stdin_offset))
            }
            Ok(other) => bail!("the worker answered {other:?}"),
            Err(error) if self.shared.ending.initialized() => Err(error),
            Err(error) => refuse!(NotFound, "cannot resume the command: {error}"),
        }
    }

    fn listen(&self, id: CommandId, stdin_room: u32) -> Result<mpsc::UnboundedReceiver<Event>> {
        let ((sender, events), commands) =
            (mpsc::unbounded_channel(), &mut lock(&self.shared.routes).commands);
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
            let room = self.with_route(id, |route| route.stdin_room.clone())?;
            let permit = room.acquire_many(cost(chunk)).await;
            let had = self.with_route(id, |route| route.stdin_offset)?;
            let Some(seen) = had.checked_sub(at.unwrap_or(had)) else {
                refuse!(BadRequest, "the offset is past the {had} bytes that the command has had");
            };
            at = at.map(|at| at + chunk.len() as u64);
            let fresh = &chunk[chunk.len().min(usize::try_from(seen)?)..];
            if !fresh.is_empty() {
                permit?.split(cost(fresh) as usize).into_iter().for_each(|spent| spent.forget());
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
pub struct Running {
    pub id: CommandId,
    line: Line,
    events: mpsc::UnboundedReceiver<Event>,
    /// The cost of output that was taken since the agent last heard.
    untold: u32,
    owned: bool,
}

pub enum Progress {
    Output(Stream, Vec<u8>),
    Ended(End),
}

impl Running {
    pub async fn next(&mut self) -> Result<Progress> {
        // In batches, so that a command with little output costs its guest no wake-up.
        if self.untold >= WINDOW / 4 {
            let _ = self.line.input(self.id, Input::OutputTaken(std::mem::take(&mut self.untold)));
        }
        match self.events.recv().await {
            Some(Event::Output(stream, chunk)) => {
                self.untold += cost(&chunk);
                Ok(Progress::Output(stream, chunk))
            }
            Some(Event::Ended(end)) => Ok(Progress::Ended(end)),
            Some(Event::StdinTaken(_)) | None => Err(self.line.failure().await),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.owned {
            self.line.send(&ToWorker::Command(self.id, Input::Abandon), Vec::new());
        }
        lock(&self.line.shared.routes).commands.remove(&self.id);
    }
}
