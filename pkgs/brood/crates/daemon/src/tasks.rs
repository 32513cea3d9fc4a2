//! Having the agent work on a file or connect to a port. All that comes back is the guest's word, and is bounded here.

use crate::daemon::Daemon;
use crate::defaults::Defaults;
use crate::error::{code_of, coded, refuse};
use crate::worker::{Line, Progress, Running};
use anyhow::{Context, Result};
use brood_api::ErrorCode;
use brood_wire::command::{CHUNK, End, Input, Obstacle, Spec, Stream};
use brood_wire::frame::Decoder;
use brood_wire::task::{MAX_PATH, Task};
use bytes::Bytes;
use futures_util::StreamExt;
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::SetOnce;
use tokio::task::AbortHandle;

const MAX_COMPLAINT: usize = 4096;
/// For all the records of one answer.
const MAX_RECORDS_BYTES: usize = 32 << 20;
/// How long a server may stay silent once its client has closed its side.
const HALF_OPEN: Duration = Duration::from_mins(5);

/// Dropping it ends the task.
pub struct Job {
    line: Line,
    running: Running,
    /// What it does, for an error to start with.
    what: String,
    is_connection: bool,
    complaint: Vec<u8>,
    first: Option<Vec<u8>>,
    decoder: Decoder,
}

pub fn checked(path: String) -> Result<String> {
    if !(1..=MAX_PATH).contains(&path.len()) || path.contains('\0') {
        refuse!(BadRequest, "a path has 1 to {MAX_PATH} bytes, and no NUL");
    }
    Ok(path)
}

fn describe(task: &Task) -> String {
    match task {
        Task::Read(path) | Task::Pack(path) => format!("read {path:?}"),
        Task::Write { path, .. } | Task::Unpack(path) => format!("write {path:?}"),
        Task::Stat { path, .. } => format!("examine {path:?}"),
        Task::Survey { path, depth: 0 } => format!("examine {path:?}"),
        Task::List(path) | Task::Survey { path, .. } => format!("list {path:?}"),
        Task::MakeFolder(path) => format!("make {path:?}"),
        Task::Move { from, to } => format!("move {from:?} to {to:?}"),
        Task::Remove { path, .. } => format!("remove {path:?}"),
        Task::Watch { path, .. } => format!("watch {path:?}"),
        Task::Export { .. } => "read the files".into(),
        Task::Place(_) => "write the files".into(),
        Task::Connect(port) => format!("connect to port {port} of the sandbox"),
    }
}

impl Job {
    pub async fn start(daemon: &Arc<Daemon>, id: &str, task: Task, user: Option<String>) -> Result<Self> {
        let line = daemon.awake(id).await?;
        Self::start_on(line, &*daemon.sandboxes.defaults(id).await?, task, user).await
    }

    pub async fn start_on(line: Line, defaults: &Defaults, task: Task, user: Option<String>) -> Result<Self> {
        Self::of(line, defaults.task(task, user)?).await
    }

    pub async fn of(line: Line, spec: Spec) -> Result<Self> {
        let task = spec.task.as_ref().context("it is no task")?;
        let (what, is_connection) = (describe(task), matches!(task, Task::Connect(_)));
        let running = line.start(spec).await?;
        Ok(Self {
            line,
            running,
            what,
            is_connection,
            complaint: Vec::new(),
            first: None,
            decoder: Decoder::default(),
        })
    }

    /// For a task that streams: waits until it has opened what it was given.
    pub async fn opened(mut self) -> Result<Self> {
        let first = self.next().await?.filter(|chunk| !chunk.is_empty());
        let first = first.ok_or_else(|| coded(ErrorCode::GuestFailed, "the agent sent nothing"))?;
        self.first = Some(first[1..].to_vec()).filter(|rest| !rest.is_empty());
        Ok(self)
    }

    /// `None` once it has succeeded.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        if let Some(first) = self.first.take() {
            return Ok(Some(first));
        }
        loop {
            match self.running.next().await.with_context(|| format!("cannot {}", self.what))? {
                Progress::Output(Stream::Stdout, chunk) => return Ok(Some(chunk)),
                Progress::Output(Stream::Stderr, chunk) => {
                    self.complaint.extend(chunk.into_iter().take(MAX_COMPLAINT - self.complaint.len()));
                }
                Progress::Ended(End::Exited(0)) => return Ok(None),
                Progress::Ended(end) => return Err(self.failure(end)),
            }
        }
    }

    fn failure(&self, end: End) -> anyhow::Error {
        let complaint = String::from_utf8_lossy(&self.complaint).into_owned();
        let (code, why) = match end {
            End::Exited(_) if self.is_connection => (ErrorCode::PortClosed, complaint),
            End::Exited(status) if i32::from(status) == Errno::NOENT.raw_os_error() => {
                (ErrorCode::NotFound, complaint)
            }
            End::Exited(_) => (ErrorCode::FileRefused, complaint),
            End::NotStarted(Obstacle::Limit, why) => (ErrorCode::AtCapacity, why),
            End::NotStarted(_, why) => (ErrorCode::BadRequest, why),
            End::OutOfMemory => (ErrorCode::GuestFailed, "the sandbox ran out of memory".into()),
            End::Signalled(_) | End::TimedOut => {
                (ErrorCode::GuestFailed, "its process in the sandbox was killed".into())
            }
        };
        coded(code, format!("cannot {}: {why}", self.what))
    }

    /// For a task that streams. A later failure breaks the body off.
    pub async fn into_body(self) -> Result<axum::body::Body> {
        let next = async |mut job: Self| anyhow::Ok(job.next().await?.map(|chunk| (chunk, job)));
        Ok(axum::body::Body::from_stream(futures_util::stream::try_unfold(self.opened().await?, next)))
    }

    pub async fn finish(&mut self) -> Result<()> {
        while self.next().await?.is_some() {}
        Ok(())
    }

    /// Adds to `spent` the bytes that it had to take from the guest.
    pub async fn next_record<T: DeserializeOwned>(&mut self, spent: &mut usize) -> Result<Option<T>> {
        loop {
            if let Some(record) = self.decoder.pop().map_err(|error| coded(ErrorCode::GuestFailed, error))? {
                return Ok(Some(record));
            }
            let Some(chunk) = self.next().await? else { return Ok(None) };
            *spent += chunk.len();
            self.decoder.push(&chunk);
        }
    }

    pub async fn records<T: DeserializeOwned>(mut self, most: usize) -> Result<Vec<T>> {
        let (mut records, mut spent) = (Vec::new(), 0);
        while let Some(record) = self.next_record(&mut spent).await? {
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

    /// The task learns of the end of its input only if all of it arrived.
    pub async fn feed(
        mut self,
        mut input: impl futures_util::Stream<Item = Result<Bytes>> + Unpin,
    ) -> Result<()> {
        let (line, id) = (self.line.clone(), self.running.id);
        let feeding = async {
            while let Some(chunk) = input.next().await.transpose()? {
                line.write_stdin(id, None, &chunk).await?;
            }
            line.input(id, Input::CloseStdin)
        };
        let mut finished = std::pin::pin!(self.finish());
        tokio::select! {
            outcome = &mut finished => outcome,
            fed = feeding => match fed {
                // It has ended, and is about to say why.
                Err(error) if code_of(&error) != ErrorCode::NotFound => Err(error),
                _ => finished.await,
            },
        }
    }

    async fn relay(mut self, ours: DuplexStream) {
        let ((mut from_client, mut to_client), line, id) =
            (tokio::io::split(ours), self.line.clone(), self.running.id);
        let closed = SetOnce::new();
        let up = async {
            let mut buffer = vec![0; CHUNK];
            while let Ok(length @ 1..) = from_client.read(&mut buffer).await
                && line.write_stdin(id, None, &buffer[..length]).await.is_ok()
            {}
            let _ = (line.input(id, Input::CloseStdin), closed.set(()));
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

/// Dropping it cuts the connection that it came with.
pub struct Tunnel(AbortHandle);

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// To a server on the guest's loopback. It goes by way of the agent, so no network policy has a say.
pub async fn connect(daemon: &Arc<Daemon>, id: &str, port: u16) -> Result<(DuplexStream, Tunnel)> {
    if port == 0 {
        refuse!(BadRequest, "the port is 0, and must be 1 to 65535");
    }
    let job = Job::start(daemon, id, Task::Connect(port), None).await?;
    let job = daemon.launcher.in_time("connecting to the port", job.opened()).await?;
    let (theirs, ours) = tokio::io::duplex(CHUNK);
    Ok((theirs, Tunnel(tokio::spawn(job.relay(ours)).abort_handle())))
}
