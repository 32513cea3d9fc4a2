//! A command as a client sees it: output, then an exit status.

use super::client::WorkerClient;
use super::output::{CommandEvent, Following, OwnedCommand};
use crate::error::{Error, Result};
use crate::refuse;
use base64::prelude::{BASE64_STANDARD, Engine};
use brood_api::{Command, Encoding, ErrorCode, Exit, ExitReason};
use brood_wire::command::{End, Input, Obstacle, Spec};
use std::time::Duration;
use tokio::task::JoinHandle;
use tokio::time::Instant;

/// The agent enforces a timeout, but the guest may have hung. This is how long, in all, the
/// daemon waits for it afterwards. Time spent on a slow client does not count.
const GRACE: Duration = Duration::from_secs(10);

enum Reader {
    Owner(OwnedCommand),
    Follower(Following),
}

impl Reader {
    async fn next(&mut self) -> Result<CommandEvent> {
        match self {
            Self::Owner(running) => running.next().await,
            Self::Follower(following) => following.next().await,
        }
    }
}

pub struct Execution {
    running: Reader,
    deadline: Option<Instant>,
    grace: Duration,
    feeder: Option<JoinHandle<Result<()>>>,
}

/// Decodes the request's `input`, if it has one.
pub fn decode_input(command: &Command) -> Result<Option<Vec<u8>>> {
    let Some(input) = &command.input else { return Ok(None) };
    if command.stdin {
        refuse!(BadRequest, "give either `input` or `stdin`, not both");
    }
    match command.encoding {
        Encoding::Utf8 => Ok(Some(input.as_bytes().into())),
        Encoding::Base64 => match BASE64_STANDARD.decode(input) {
            Ok(bytes) => Ok(Some(bytes)),
            Err(error) => refuse!(BadRequest, "`input` is not base64: {error}"),
        },
    }
}

pub fn encode_output(bytes: &[u8], encoding: Encoding) -> String {
    match encoding {
        Encoding::Utf8 => String::from_utf8_lossy(bytes).into(),
        Encoding::Base64 => BASE64_STANDARD.encode(bytes),
    }
}

impl Execution {
    pub async fn start(worker: WorkerClient, spec: Spec, input: Option<Vec<u8>>) -> Result<Self> {
        let timeout_ms = spec.timeout_ms;
        let running = worker.start(spec).await?;
        Ok(Self::just_started(worker, running, timeout_ms, input))
    }

    pub fn just_started(
        worker: WorkerClient,
        running: OwnedCommand,
        timeout_ms: Option<u64>,
        input: Option<Vec<u8>>,
    ) -> Self {
        let deadline = timeout_ms.and_then(|ms| Instant::now().checked_add(Duration::from_millis(ms)));
        let feeder = input.map(|input| feed(worker, running.id, input));
        Self { running: Reader::Owner(running), deadline, grace: GRACE, feeder }
    }

    /// Takes over a command of an earlier daemon, and says how much stdin it has had. Its timeout is now the agent's
    /// alone to enforce.
    pub async fn resume(
        worker: WorkerClient,
        id: u64,
        offset: u64,
        input: Option<Vec<u8>>,
    ) -> Result<(Self, u64)> {
        // This runs as a task, so that a client that leaves half-way takes the command along like any other.
        let theirs = worker.clone();
        let (running, stdin_offset) = tokio::spawn(async move { theirs.attach(id, offset).await }).await??;
        let feeder = input.map(|input| feed(worker, id, input));
        Ok((Self { running: Reader::Owner(running), deadline: None, grace: GRACE, feeder }, stdin_offset))
    }

    pub fn follow(following: Following) -> Self {
        Self { running: Reader::Follower(following), deadline: None, grace: GRACE, feeder: None }
    }

    /// Returns the command, unless this only follows a background one.
    pub fn owned(&self) -> Option<&OwnedCommand> {
        match &self.running {
            Reader::Owner(running) => Some(running),
            Reader::Follower(_) => None,
        }
    }

    /// Goes on from `offset` in the output, as [`OwnedCommand::rewind`] does.
    pub async fn rewind(&mut self, offset: u64) -> Result<u64> {
        let Reader::Owner(running) = &mut self.running else {
            refuse!(Internal, "a follower cannot go back")
        };
        running.rewind(offset).await
    }

    /// Says whether `input` is still being fed, which no other daemon could take over.
    pub fn is_feeding(&self) -> bool {
        self.feeder.as_ref().is_some_and(|task| !task.is_finished())
    }

    pub fn id(&self) -> u64 {
        match &self.running {
            Reader::Owner(running) => running.id,
            Reader::Follower(following) => following.id,
        }
    }

    pub async fn next(&mut self) -> Result<CommandEvent> {
        let event = match self.deadline {
            None => self.running.next().await,
            Some(deadline) => {
                let from = deadline.max(Instant::now());
                let waited = tokio::time::timeout_at(from + self.grace, self.running.next()).await;
                self.grace = self.grace.saturating_sub(from.elapsed());
                match waited {
                    Ok(event) if !self.grace.is_zero() => event,
                    _ => refuse!(
                        GuestFailed,
                        "the command's timeout has passed, and the guest does not answer"
                    ),
                }
            }
        };
        let explain = |error: Error| match error.code {
            ErrorCode::Paused => {
                error.context(format!("the command {} goes on in the background once resumed", self.id()))
            }
            ErrorCode::GuestFailed => error.context("the sandbox ended during the command"),
            _ => error,
        };
        event.map_err(explain)
    }
}

/// Writes `input` to a command, and closes its stdin. That fails only if the command ends before it has read it all.
fn feed(worker: WorkerClient, id: u64, input: Vec<u8>) -> JoinHandle<Result<()>> {
    tokio::spawn(async move {
        worker.write_stdin(id, Some(0), &input).await?;
        worker.input(id, Input::CloseStdin)
    })
}

pub fn exit(end: End) -> Exit {
    let (code, reason, message) = match end {
        End::Exited(code) => (code, ExitReason::Exited, None),
        End::Signalled(signal) => (128 | signal, ExitReason::Signalled, None),
        End::TimedOut => (124, ExitReason::TimedOut, Some("the command timed out".into())),
        End::OutOfMemory => (137, ExitReason::OutOfMemory, Some("the command ran out of memory".into())),
        End::NotStarted(obstacle, message) => {
            let code = match obstacle {
                Obstacle::Setup | Obstacle::Limit => 125,
                Obstacle::NotExecutable => 126,
                Obstacle::NotFound => 127,
            };
            (code, ExitReason::NotStarted, Some(message))
        }
    };
    Exit { code, reason, message }
}
