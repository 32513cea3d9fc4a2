//! Commands, and what comes of them.

use super::{CreateSandbox, Env, Sandbox};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Command {
    /// The program and its arguments. No shell reads them.
    #[serde(default)]
    pub argv: Vec<String>,
    /// Over the sandbox's.
    #[serde(default)]
    #[schema(value_type = BTreeMap<String, String>)]
    pub env: Env,
    /// `NAME` or `UID`, optionally with `:GROUP` or `:GID`. By default the image's.
    pub user: Option<String>,
    /// An absolute path. By default the image's.
    pub workdir: Option<String>,
    /// After this long, the command and all that it started are killed.
    pub timeout_ms: Option<u64>,
    /// The whole of standard input.
    pub input: Option<String>,
    /// Standard input will follow on the `stdin` route. Needs a streamed answer, or the background.
    #[serde(default)]
    pub stdin: bool,
    /// Of `input`, and of `stdout` and `stderr` in a JSON answer.
    #[serde(default)]
    pub encoding: Encoding,
    /// Give it a terminal of this size. Both its outputs then arrive as standard output.
    pub tty: Option<TerminalSize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

/// `utf8` replaces invalid output with U+FFFD; `base64` is exact.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Encoding {
    #[default]
    Utf8,
    Base64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Run {
    pub sandbox: CreateSandbox,
    /// As in Docker, `argv` follows the image's `ENTRYPOINT`, and is its `CMD` when empty.
    #[serde(default)]
    pub command: Command,
    /// Replaces the image's `ENTRYPOINT` and drops its `CMD`.
    pub entrypoint: Option<Vec<String>>,
    /// Leave the sandbox running after the command.
    #[serde(default)]
    pub keep: bool,
    /// Start the command in the background, and answer 201 with `Started` at once. It implies `keep`.
    #[serde(default)]
    pub background: bool,
}

/// The first frame of a streamed answer.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Started {
    pub sandbox: Sandbox,
    /// Names the command in the `stdin` and `signal` routes.
    pub command: u64,
    /// How many bytes of standard input the command has been given. A resumed client goes on from there.
    pub stdin_offset: u64,
    /// Where in its output, of both streams together, this answer begins. For a background command that is past
    /// the offset that was asked for when the older output is gone.
    pub output_offset: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Exit {
    /// As a shell gives it: 128 plus the number for a signal, 124 for a timeout, 127 for a program
    /// that is missing, 126 for one that cannot be run, and 125 for any other failure to start.
    pub code: u8,
    pub reason: ExitReason,
    /// For people; set unless the reason is `exited` or `signalled`.
    pub message: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ExitReason {
    Exited,
    Signalled,
    TimedOut,
    OutOfMemory,
    NotStarted,
}

/// The JSON answer of `run` and `exec`.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Completed {
    pub sandbox: Sandbox,
    pub exit: Exit,
    pub stdout: String,
    pub stderr: String,
    /// Whether output past the first 4 MiB of a stream was dropped. A streamed answer has no limit.
    pub truncated: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Signal {
    /// Linux's number, 1 to 64.
    pub signal: i32,
}

/// A command that runs, or a background command that has ended.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct CommandInfo {
    pub command: u64,
    /// Cut off after 4 KiB.
    pub argv: Vec<String>,
    /// Whether it outlives its clients.
    pub background: bool,
    /// In the guest. A background command has one once its program has been loaded.
    pub pid: Option<u32>,
    pub tty: bool,
    /// Whether it was started with a standard input.
    pub stdin: bool,
    /// How many bytes it has written, of both streams together.
    pub output_bytes: u64,
    /// Null while it runs.
    pub exit: Option<Exit>,
}

/// What a background command has written so far.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct CommandLog {
    pub stdout: String,
    pub stderr: String,
    /// Where this begins. It is past the offset that was asked for when the older output is gone.
    pub offset: u64,
    /// The offset to ask for next.
    pub next_offset: u64,
    /// Null while it runs.
    pub exit: Option<Exit>,
}
