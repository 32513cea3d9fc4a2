//! Having the agent work on a file or connect to a port. All that comes back is the guest's word, and is bounded here.

use super::client::WorkerClient;
use super::output::{CommandEvent, OwnedCommand};
use crate::error::{Context, Detail, Error, Result};
use crate::host::bulk::Flow;
use crate::refuse;
use brood_api::ErrorCode;
use brood_wire::command::{CHUNK, CommandId, End, Input, Obstacle, Spec, Stream, UNKNOWN_USER};
use brood_wire::frame::Decoder;
use brood_wire::task::{MAX_PATH, Task};
use brood_wire::volume::{VolumeAction, VolumeTask};
use bytes::Bytes;
use futures_util::StreamExt;
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::SetOnce;

const MAX_COMPLAINT: usize = 4096;
/// How large all the records of one answer may be together.
const MAX_RECORDS_BYTES: usize = 32 << 20;
/// How long a server may stay silent once its client has closed its side.
const HALF_OPEN: Duration = Duration::from_mins(5);

/// A task that the agent is carrying out. Dropping this ends it.
pub struct GuestTask {
    worker: WorkerClient,
    running: OwnedCommand,
    /// What it does, for an error to start with.
    what: String,
    is_connection: bool,
    complaint: Vec<u8>,
    first: Option<Vec<u8>>,
    decoder: Decoder,
}

/// The standard input of a task.
#[derive(Clone)]
pub struct TaskInput {
    worker: WorkerClient,
    id: CommandId,
}

impl TaskInput {
    pub async fn write(&self, bytes: &[u8]) -> Result<()> {
        self.worker.write_stdin(self.id, None, bytes).await
    }
}

pub fn checked(path: String) -> Result<String> {
    if !(1..=MAX_PATH).contains(&path.len()) || path.contains('\0') {
        refuse!(BadRequest, "a path has 1 to {MAX_PATH} bytes, and no NUL");
    }
    Ok(path)
}

/// Makes the error for a command or a task that the agent could not start as it was asked to.
pub fn not_started(why: String) -> Error {
    let error = Error::bad_request(&why);
    if why.contains(UNKNOWN_USER) { error.with_detail(Detail::UnknownUser) } else { error }
}

fn describe(task: &Task) -> String {
    match task {
        Task::Read(path) | Task::Pack(path) => format!("read {path:?}"),
        Task::Write { path, .. } | Task::WriteWithMetadata { path, .. } | Task::Unpack(path) => {
            format!("write {path:?}")
        }
        Task::Stat { path, .. } => format!("examine {path:?}"),
        Task::Survey { path, depth: 0 } | Task::SurveyWithMetadata { path, depth: 0 } => {
            format!("examine {path:?}")
        }
        Task::List(path) | Task::Survey { path, .. } | Task::SurveyWithMetadata { path, .. } => {
            format!("list {path:?}")
        }
        Task::MakeFolder(path) => format!("make {path:?}"),
        Task::Move { from, to } => format!("move {from:?} to {to:?}"),
        Task::Remove { path, .. } => format!("remove {path:?}"),
        Task::Watch { path, .. } | Task::WatchWithNotices { path, .. } => format!("watch {path:?}"),
        Task::Export { .. } => "read the files".into(),
        Task::Rehearse => "rehearse the command".into(),
        Task::Place(_) => "write the files".into(),
        Task::Connect(port) => format!("connect to port {port} of the sandbox"),
        Task::Volume(VolumeTask { path, action, .. }) => {
            let verb = match action {
                VolumeAction::Describe => "examine",
                VolumeAction::List { .. } => "list",
                VolumeAction::Read => "read",
                VolumeAction::Write { .. } => "write",
                VolumeAction::MakeFolder { .. } => "make",
                VolumeAction::SetAccess(_) => "change",
                VolumeAction::Remove => "remove",
            };
            format!("{verb} {path:?} of the volume")
        }
    }
}

impl GuestTask {
    pub async fn start(worker: WorkerClient, spec: Spec) -> Result<Self> {
        let task = spec.task.as_ref().context("it is no task")?;
        let what = describe(task);
        if task.revision() > 0 && task.revision() > worker.agent_revision().await? {
            refuse!(
                Unsupported,
                "cannot {what} in this way, because an earlier release of brood booted the sandbox's guest; \
                 pause it, and resume it with `--boot`"
            );
        }
        let is_connection = matches!(task, Task::Connect(_));
        let running = worker.start(spec).await?;
        Ok(Self {
            worker,
            running,
            what,
            is_connection,
            complaint: Vec::new(),
            first: None,
            decoder: Decoder::default(),
        })
    }

    /// Waits until a task that streams has opened what it was given, which it tells with its first byte.
    pub async fn opened(mut self) -> Result<Self> {
        let first = self.next().await?.filter(|chunk| !chunk.is_empty());
        let first = first.ok_or_else(|| Error::new(ErrorCode::GuestFailed, "the agent sent nothing"))?;
        self.first = Some(first[1..].to_vec()).filter(|rest| !rest.is_empty());
        Ok(self)
    }

    /// Returns the next chunk of the task's output, or `None` once it has succeeded.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        if let Some(first) = self.first.take() {
            return Ok(Some(first));
        }
        loop {
            match self.running.next().await.with_context(|| format!("cannot {}", self.what))? {
                CommandEvent::Output(Stream::Stdout, chunk) => return Ok(Some(chunk)),
                CommandEvent::Output(Stream::Stderr, chunk) => {
                    self.complaint.extend(chunk.into_iter().take(MAX_COMPLAINT - self.complaint.len()));
                }
                CommandEvent::Ended(End::Exited(0)) => return Ok(None),
                CommandEvent::Ended(end) => return Err(self.failure(end)),
            }
        }
    }

    fn failure(&self, end: End) -> Error {
        let complaint = String::from_utf8_lossy(&self.complaint).into_owned();
        let exited_with =
            |errno: Errno| matches!(end, End::Exited(status) if i32::from(status) == errno.raw_os_error());
        let is_missing = exited_with(Errno::NOENT);
        let is_full = exited_with(Errno::NOSPC);
        let error = match end {
            End::Exited(_) if self.is_connection => Error::new(ErrorCode::PortClosed, complaint),
            End::Exited(_) if is_missing => Error::new(ErrorCode::NotFound, complaint),
            End::Exited(_) if is_full => {
                Error::new(ErrorCode::FileRefused, complaint).with_detail(Detail::GuestDiskFull)
            }
            End::Exited(_) => Error::new(ErrorCode::FileRefused, complaint),
            End::NotStarted(Obstacle::Limit, why) => Error::new(ErrorCode::AtCapacity, why),
            End::NotStarted(_, why) => not_started(why),
            End::OutOfMemory => Error::new(ErrorCode::GuestFailed, "the sandbox ran out of memory"),
            End::Signalled(_) | End::TimedOut => {
                Error::new(ErrorCode::GuestFailed, "its process in the sandbox was killed")
            }
        };
        error.context(format!("cannot {}", self.what))
    }

    /// Returns the output of a task that streams, once that has begun. A later failure breaks the stream off.
    pub async fn into_stream(self) -> Result<impl futures_util::Stream<Item = Result<Vec<u8>>> + use<>> {
        let next = async |mut task: Self| Ok(task.next().await?.map(|chunk| (chunk, task)));
        Ok(futures_util::stream::try_unfold(self.opened().await?, next))
    }

    pub async fn finish(&mut self) -> Result<()> {
        while self.next().await?.is_some() {}
        Ok(())
    }

    /// Reads the next record, and adds to `spent` the bytes that it had to take from the guest.
    pub async fn next_record<T: DeserializeOwned>(&mut self, spent: &mut usize) -> Result<Option<T>> {
        loop {
            if let Some(record) =
                self.decoder.pop().map_err(|error| Error::new(ErrorCode::GuestFailed, error))?
            {
                return Ok(Some(record));
            }
            let Some(chunk) = self.next().await? else { return Ok(None) };
            *spent += chunk.len();
            self.decoder.push(&chunk);
        }
    }

    pub async fn records<T: DeserializeOwned>(self, most: usize) -> Result<Vec<T>> {
        self.weighed_records(most, |_| 0).await
    }

    /// For records that can take far more memory than the guest sent. `overhead` says how many bytes more.
    pub async fn weighed_records<T: DeserializeOwned>(
        mut self,
        most: usize,
        overhead: impl Fn(&T) -> usize,
    ) -> Result<Vec<T>> {
        let mut records = Vec::new();
        let mut spent = 0;
        while let Some(record) = self.next_record(&mut spent).await? {
            spent += overhead(&record);
            if spent > MAX_RECORDS_BYTES || records.len() == most {
                refuse!(
                    TooLarge,
                    "cannot {}: the answer is over {most} entries or {MAX_RECORDS_BYTES} bytes",
                    self.what
                );
            }
            records.push(record);
        }
        Ok(records)
    }

    /// Returns the flow of all the bytes between the daemon and the task's worker.
    pub fn flow(&self) -> Arc<Flow> {
        self.worker.shared.flow.clone()
    }

    /// Returns the way to give the task input while its output is read.
    pub fn input(&self) -> TaskInput {
        TaskInput { worker: self.worker.clone(), id: self.running.id }
    }

    /// Gives the task its input, and waits for its end. The task learns that the input is over only if all arrived.
    pub async fn feed(
        mut self,
        mut input: impl futures_util::Stream<Item = Result<Bytes>> + Unpin,
    ) -> Result<()> {
        let worker = self.worker.clone();
        let id = self.running.id;
        let feeding = async {
            while let Some(chunk) = input.next().await.transpose()? {
                worker.write_stdin(id, None, &chunk).await?;
            }
            worker.input(id, Input::CloseStdin)
        };
        let mut finished = std::pin::pin!(self.finish());
        tokio::select! {
            outcome = &mut finished => outcome,
            fed = feeding => match fed {
                // The task has ended, and is about to say why.
                Err(error) if error.code == ErrorCode::NotFound => finished.await,
                Err(error) => Err(error),
                Ok(()) => finished.await,
            },
        }
    }

    /// Copies both ways between a connection to a guest's port and `ours`, until either side is done.
    pub async fn relay(mut self, ours: DuplexStream) {
        let (mut from_client, mut to_client) = tokio::io::split(ours);
        let worker = self.worker.clone();
        let id = self.running.id;
        let closed = SetOnce::new();
        let up = async {
            let mut buffer = vec![0; CHUNK];
            while let Ok(length @ 1..) = from_client.read(&mut buffer).await {
                if worker.write_stdin(id, None, &buffer[..length]).await.is_err() {
                    break;
                }
            }
            let _ = worker.input(id, Input::CloseStdin);
            let _ = closed.set(());
            std::future::pending().await
        };
        let down = async {
            loop {
                let silence = async {
                    closed.wait().await;
                    tokio::time::sleep(HALF_OPEN).await;
                };
                let chunk = tokio::select! {
                    next = self.next() => next.ok().flatten()?,
                    () = silence => return None::<()>,
                };
                to_client.write_all(&chunk).await.ok()?;
            }
        };
        tokio::select! {
            _ = down => {}
            () = up => {}
        }
    }
}
