//! The bodies of `/v1`. The comments here become the OpenAPI file's descriptions.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;
use utoipa::ToSchema;

pub const DEFAULT_SOCKET: &str = "/run/brood/api.sock";
/// The most bytes in a JSON request.
pub const MAX_REQUEST: usize = 1 << 20;

pub type Env = BTreeMap<String, String>;

/// The rung of the ladder that a sandbox came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Hot,
    Parked,
    Restore,
    Cold,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateSandbox {
    pub template: String,
    /// For every command in the sandbox, over the template's.
    #[serde(default)]
    #[schema(value_type = BTreeMap<String, String>)]
    pub env: Env,
    /// Use exactly this rung, or fail. By default, the highest that is ready.
    pub source: Option<Source>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Sandbox {
    pub id: String,
    pub template: String,
    pub state: SandboxState,
    pub source: Source,
    /// On the host. Null once the sandbox has ended.
    pub worker_pid: Option<u32>,
    pub vcpus: u8,
    pub memory_mib: u32,
    /// RFC 3339, in UTC.
    pub created_at: String,
    pub timings: Timings,
    /// Why the snapshot could not be used, when that made this a cold boot.
    pub warning: Option<String>,
    pub end_reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum SandboxState {
    Running,
    /// The VM is gone. The record and the console stay until the sandbox is deleted.
    Ended,
}

impl fmt::Display for SandboxState {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// From the request's arrival until the sandbox could take a command. The four phases add up to the
/// total, and one whose work was done before the request is 0.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Timings {
    /// Finding or forking a worker, cloning the disk, recording the lease.
    pub orchestration_ms: f64,
    /// Making KVM objects, and loading the kernel or the snapshot.
    pub vmm_setup_ms: f64,
    /// Releasing the vCPUs.
    pub start_ms: f64,
    /// From then until the agent confirms the guest's identity and clock.
    pub guest_ready_ms: f64,
    pub total_ms: f64,
}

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
    /// Standard input will follow on the `stdin` route. Needs a streamed answer.
    #[serde(default)]
    pub stdin: bool,
    /// Of `input`, and of `stdout` and `stderr` in a JSON answer.
    #[serde(default)]
    pub encoding: Encoding,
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
}

/// The first frame of a streamed answer.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Started {
    pub sandbox: Sandbox,
    /// Names the command in the `stdin` and `signal` routes.
    pub command: u64,
    /// How many bytes of standard input the command has been given. A resumed client goes on from there.
    pub stdin_offset: u64,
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

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BuildTemplate {
    /// By default, `image-` and the start of a hash of the rest.
    pub name: Option<String>,
    /// `oci:DIR[:TAG]`, `oci-archive:FILE[:TAG]` or `docker-archive:FILE[:NAME:TAG]` with an absolute
    /// path that the daemon can read, or `upload:ID[:TAG]`.
    pub image: String,
    /// 1 to 32. By default 1.
    pub vcpus: Option<u8>,
    /// By default 256.
    pub memory_mib: Option<u32>,
    /// The size of the writable disk. By default 1024.
    pub disk_mib: Option<u32>,
    /// Over the image's.
    #[serde(default)]
    #[schema(value_type = BTreeMap<String, String>)]
    pub env: Env,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Template {
    pub name: String,
    /// The hash of all that decides what a sandbox holds. Templates with one id share a snapshot.
    pub id: String,
    /// The reference that it was built from.
    pub image: String,
    /// The digest of the image's configuration, which Docker shows as the image id.
    pub image_id: String,
    pub vcpus: u8,
    pub memory_mib: u32,
    pub disk_mib: u32,
    /// Whether it comes from the configuration, in which case the API cannot change it.
    pub declared: bool,
    /// Without a snapshot, sandboxes boot cold until one has been made.
    pub snapshot: bool,
    /// The last failure to make or use the snapshot.
    pub last_error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Built {
    pub template: Template,
    /// False when an identical template stood under this name, and nothing was done.
    pub changed: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Upload {
    /// `upload:ID`, good for one build within ten minutes.
    pub image: String,
}

/// A size that is left out stays as it is.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SetPool {
    pub hot: Option<u32>,
    pub parked: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Pool {
    pub template: String,
    /// Members that are ready now.
    pub hot: u32,
    pub parked: u32,
    pub target_hot: u32,
    pub target_parked: u32,
    pub members: Vec<Member>,
    /// Why the last refill failed, until one succeeds.
    pub last_error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Member {
    pub id: String,
    pub worker_pid: u32,
    /// The rung that it serves.
    pub tier: Source,
    /// It has the kernel, agent or VMM from before an update, and serves until its successor is ready.
    pub outdated: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Host {
    /// Every sandbox's id starts with it.
    pub id: String,
    pub version: String,
    /// Jailed workers that wait for a snapshot or a kernel.
    pub blank_workers: Vec<Member>,
    /// Why the configuration file, or a part of it, is not in force.
    pub config_errors: Vec<String>,
}

/// One line of `brood doctor`.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Check {
    pub name: String,
    pub status: CheckStatus,
    pub found: String,
    /// What to do about it, unless it passed.
    pub fix: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum CheckStatus {
    Passed,
    /// Sandboxes run, but more slowly or less safely than they could.
    Warning,
    Failed,
}

impl Check {
    pub fn passed(name: &str, found: impl fmt::Display) -> Self {
        Self { name: name.into(), status: CheckStatus::Passed, found: format!("{found:#}"), fix: None }
    }

    pub fn warning(name: &str, found: impl fmt::Display, fix: &str) -> Self {
        Self { status: CheckStatus::Warning, fix: Some(fix.into()), ..Self::passed(name, found) }
    }

    pub fn failed(name: &str, found: impl fmt::Display, fix: &str) -> Self {
        Self { status: CheckStatus::Failed, ..Self::warning(name, found, fix) }
    }
}

/// The body of every answer that is not a success.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub code: ErrorCode,
    pub message: String,
}

/// Later releases may add codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ErrorCode {
    BadRequest,
    NotFound,
    TooLarge,
    /// The daemon cannot open the image's path. Upload the image instead.
    ImageUnreadable,
    BadImage,
    BadSnapshot,
    /// The rung named in `source` has nothing ready.
    NotReady,
    AtCapacity,
    /// It belongs to the configuration, not to the API.
    Declared,
    /// The daemon stopped before the request was done. Resume the command.
    Restarting,
    KvmUnusable,
    /// The guest panicked, powered off, was deleted or did not answer.
    GuestFailed,
    #[serde(other)]
    Internal,
}

impl Error {
    pub fn new(code: ErrorCode, message: impl fmt::Display) -> Self {
        Self { code, message: format!("{message:#}") }
    }
}
