//! The bodies of `/v1`. The comments here become the OpenAPI file's descriptions.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;
use utoipa::ToSchema;

pub const DEFAULT_SOCKET: &str = "/run/brood/api.sock";
/// The most bytes in a JSON request.
pub const MAX_REQUEST: usize = 1 << 20;
/// The header that makes a create safe to send again.
pub const IDEMPOTENCY_KEY: &str = "idempotency-key";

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
    /// The sandbox ends this long after it is created, unless that is extended. By default, never.
    pub timeout_ms: Option<u64>,
    /// The client's own notes: up to 64 entries and 4 KiB.
    #[serde(default)]
    #[schema(value_type = BTreeMap<String, String>)]
    pub metadata: Env,
    /// Each over a declared template's.
    #[serde(default)]
    pub limits: Limits,
}

/// Beyond the vCPUs, memory and disk size that its template gives a sandbox. One that is left out does
/// not apply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    /// The host's CPU time for the guest and its VMM together, in CPUs: 0.01 to 64.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<f64>,
    /// Processes and threads of its commands. Root in the sandbox can lift it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub processes: Option<u32>,
    /// Read and written, on both its disks together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk_mib_per_second: Option<u32>,
    /// Disk requests a second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk_iops: Option<u32>,
    /// How much of the end of its console is kept: 1 to 256. By default 64.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub console_kib: Option<u32>,
}

impl Limits {
    pub fn or(self, other: Self) -> Self {
        Self {
            cpus: self.cpus.or(other.cpus),
            processes: self.processes.or(other.processes),
            disk_mib_per_second: self.disk_mib_per_second.or(other.disk_mib_per_second),
            disk_iops: self.disk_iops.or(other.disk_iops),
            console_kib: self.console_kib.or(other.console_kib),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SetTimeout {
    /// From now. It can be sooner than before.
    pub timeout_ms: u64,
}

/// Since the sandbox was created, apart from memory.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    /// The host's CPU time for the guest and its VMM.
    pub cpu_ms: u64,
    /// What it holds now of the host's memory, less the snapshot's pages, which clones share.
    pub memory_bytes: u64,
    pub disk_requests: u64,
    pub disk_read_bytes: u64,
    pub disk_written_bytes: u64,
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
    pub disk_mib: u32,
    pub limits: Limits,
    #[schema(value_type = BTreeMap<String, String>)]
    pub metadata: Env,
    /// RFC 3339, in UTC, as are the other times.
    pub created_at: String,
    /// When its timeout passes.
    pub expires_at: Option<String>,
    pub timings: Timings,
    /// Why the snapshot could not be used, when that made this a cold boot.
    pub warning: Option<String>,
    /// When the daemon learned of its end.
    pub ended_at: Option<String>,
    pub end_cause: Option<EndCause>,
    /// The cause, for people.
    pub end_reason: Option<String>,
    /// Once it has ended, the last 2 KiB of its console.
    pub console_tail: Option<String>,
}

/// Later releases may add causes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum EndCause {
    /// The command that it was made for ended.
    Exited,
    /// The client that it was made for left.
    Abandoned,
    Deleted,
    /// Its timeout passed, or that of the command that it was made for.
    TimedOut,
    OutOfMemory,
    Panicked,
    /// Its worker made a system call that is forbidden.
    Seccomp,
    /// Its worker was killed from outside.
    Killed,
    HostRestarted,
    #[serde(other)]
    Failed,
}

impl fmt::Display for EndCause {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum SandboxState {
    Running,
    /// The VM is gone. The record and the console stay until they are deleted or crowded out.
    Ended,
    /// The same, because the host restarted.
    Lost,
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

/// What is left out stays as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SetPool {
    /// The minimum of each tier.
    pub hot: Option<u32>,
    pub parked: Option<u32>,
    /// How far each tier grows when creates miss it. By default, or with 0, it does not.
    pub max_hot: Option<u32>,
    pub max_parked: Option<u32>,
    /// No member gets older than this. By default an hour; 0 for no limit.
    pub max_age_ms: Option<u64>,
    /// The pool is empty until a create, and again this long after the last. By default, or with 0, never.
    pub idle_timeout_ms: Option<u64>,
}

impl SetPool {
    pub fn or(self, other: Self) -> Self {
        Self {
            hot: self.hot.or(other.hot),
            parked: self.parked.or(other.parked),
            max_hot: self.max_hot.or(other.max_hot),
            max_parked: self.max_parked.or(other.max_parked),
            max_age_ms: self.max_age_ms.or(other.max_age_ms),
            idle_timeout_ms: self.idle_timeout_ms.or(other.idle_timeout_ms),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Pool {
    pub template: String,
    /// Members that are ready now.
    pub hot: u32,
    pub parked: u32,
    /// How many it wants now.
    pub target_hot: u32,
    pub target_parked: u32,
    pub min_hot: u32,
    pub min_parked: u32,
    pub max_hot: u32,
    pub max_parked: u32,
    pub max_age_ms: Option<u64>,
    pub idle_timeout_ms: Option<u64>,
    pub members: Vec<Member>,
    /// For people. Null when it is full.
    pub why_not_full: Option<String>,
    /// Why the last refill failed, until one succeeds.
    pub last_error: Option<String>,
    /// Since a refill last succeeded.
    pub failures: u32,
    /// How much of its back-off is left.
    pub retry_in_ms: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Member {
    pub id: String,
    pub worker_pid: u32,
    /// The rung that it serves.
    pub tier: Source,
    /// It is near its maximum age, or from before an update, and serves until its successor is ready.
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
    pub capacity: Capacity,
}

/// What admission looks at.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Capacity {
    /// Running, or being created.
    pub sandboxes: u64,
    pub max_sandboxes: u64,
    /// What they and the pools' members may come to use.
    pub memory_promised_mib: u64,
    pub memory_budget_mib: u64,
    /// What the host has left, whoever uses the rest.
    pub memory_available_mib: u64,
    pub memory_reserve_mib: u64,
    pub disk_free_mib: u64,
    pub disk_reserve_mib: u64,
}

/// One line of the event stream.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Event {
    pub time: String,
    /// `sandbox_created`, `create_failed`, `sandbox_ended`, `member_reaped`, `refill_failed`,
    /// `snapshot_set_aside` or `events_missed`. Later releases may add kinds.
    pub kind: String,
    pub template: Option<String>,
    /// The sandbox or member.
    pub id: Option<String>,
    /// By kind: the rung, the error's code, or the cause.
    pub cause: Option<String>,
    /// For people.
    pub message: String,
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
    /// Try again later, or on another host. Nothing was started.
    AtCapacity,
    /// The idempotency key belongs to another request, or to a run that cannot be joined.
    KeyInUse,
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

impl fmt::Display for ErrorCode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

impl Error {
    pub fn new(code: ErrorCode, message: impl fmt::Display) -> Self {
        Self { code, message: format!("{message:#}") }
    }
}
