//! A command's messages. The daemon and the agent are the two ends; the worker relays and polices.
//!
//! Each direction has a window: chunks sent and not yet taken may [`cost`] at most [`WINDOW`]. So
//! a slow reader stalls its own command, and no buffer on the way grows.

use crate::end::EndCause;
use crate::task::Task;
use serde::{Deserialize, Serialize};

/// Numbers a command within its sandbox. Never reused.
pub type CommandId = u64;

pub const WINDOW: u32 = 256 << 10;
/// How far back a worker can replay output that the daemon has taken, by cost. It covers all that can lie
/// in a daemon's buffers when it dies.
pub const RESUMABLE: u32 = 1 << 20;
/// The most bytes in one `Stdin` or `Output`.
pub const CHUNK: usize = 64 << 10;
/// The most commands that run in one sandbox at once.
pub const MAX_COMMANDS: usize = 128;
/// The same for tasks, which are file requests and connections to ports.
pub const MAX_TASKS: usize = 256;

pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The least that starts a process. It is the last that a guest runs before its snapshot.
pub const REHEARSAL: &[&str] = &["/bin/sh", "-c", ":"];
/// Started before a snapshot too, where the image has them, so that all clones share one copy of their files.
pub const INTERPRETERS: &[&[&str]] = &[PYTHON, &["node", "-e", ""]];
pub const PYTHON: &[&str] = &["python3", "-B", "-c", ""];
/// E2B's SDKs run each command in such a shell.
pub const LOGIN_SHELL: &[&str] = &["/bin/bash", "-l", "-c", ":"];
/// Whom code that was written for E2B expects to be.
pub const LOGIN_USER: &str = "user";

/// The share of a window that a chunk takes. The fixed part bounds the number of tiny chunks.
pub fn cost(chunk: &[u8]) -> u32 {
    u32::try_from(chunk.len() + 64).unwrap_or(u32::MAX)
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Spec {
    pub argv: Vec<String>,
    /// Later entries win. The agent adds `PATH`, `HOME` and `HOSTNAME` where they are missing.
    pub env: Vec<(String, String)>,
    /// `NAME`, `UID`, or either with `:GROUP` or `:GID`. Empty is root.
    pub user: String,
    pub workdir: String,
    pub create_workdir: bool,
    /// Without it, the command reads `/dev/null`.
    pub stdin: bool,
    pub timeout_ms: Option<u64>,
    pub tty: Option<TerminalSize>,
    /// In place of a program.
    pub task: Option<Task>,
    /// An empty `user` is then [`LOGIN_USER`] if the sandbox has that one, `workdir` starts at the user's home, and a
    /// task may touch any file.
    pub login: bool,
    /// Whether to send [`Event::Started`].
    pub tell_pid: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Input {
    Start(Box<Spec>),
    Stdin(#[serde(with = "serde_bytes")] Vec<u8>),
    CloseStdin,
    /// The reader took output of this cost.
    OutputTaken(u32),
    /// For the command's first process, but `SIGKILL` is for all that it started.
    Signal(i32),
    /// The reader is done. If the command has not ended, kill all that it started.
    Abandon,
    Resize(TerminalSize),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    Output(Stream, #[serde(with = "serde_bytes")] Vec<u8>),
    /// Stdin of this cost went into the pipe, or were dropped because it is closed.
    StdinTaken(u32),
    /// The last event.
    Ended(End),
    /// Its program has been loaded, in the process that has this number in the guest.
    Started(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum End {
    Exited(u8),
    Signalled(u8),
    TimedOut,
    OutOfMemory,
    NotStarted(Obstacle, String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Obstacle {
    NotFound,
    NotExecutable,
    /// An unknown user, a missing working directory.
    Setup,
    /// The sandbox runs its most commands or tasks already.
    Limit,
}

impl End {
    /// As the end of a sandbox that was made for this one command.
    pub fn of_sandbox(&self) -> (EndCause, String) {
        match self {
            Self::Exited(code) => (EndCause::Exited, format!("its command exited with status {code}")),
            Self::Signalled(signal) => (EndCause::Exited, format!("its command died of signal {signal}")),
            Self::TimedOut => (EndCause::TimedOut, "its command timed out".into()),
            Self::OutOfMemory => (EndCause::OutOfMemory, "its command ran out of memory".into()),
            Self::NotStarted(_, why) => (EndCause::Exited, format!("its command did not start: {why}")),
        }
    }
}

/// Part of the reason in [`End::NotStarted`] when the guest lacks the user. Paused guests hold released agents, which
/// have no [`Obstacle`] for that, so these words are part of the protocol.
pub const UNKNOWN_USER: &str = "/etc/passwd has no user";
