//! Sandboxes, from their creation to their end.

use super::{Env, Mount, Network, PrivateNetwork, PublishedPort};
use serde::{Deserialize, Serialize};
use std::fmt;
use utoipa::ToSchema;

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
    /// By default the template's. Another size has no pool: it boots cold once, and is restored from then on.
    pub vcpus: Option<u8>,
    pub memory_mib: Option<u32>,
    /// In place of the template's.
    pub network: Option<Network>,
    pub private_network: Option<PrivateNetwork>,
    /// Up to 64. They take an admin key.
    #[serde(default)]
    pub ports: Vec<PublishedPort>,
    /// Up to 8.
    #[serde(default)]
    pub volumes: Vec<Mount>,
    #[serde(default)]
    pub on_timeout: OnTimeout,
    /// A pause at its timeout keeps only its disk, so that a resume boots. It cannot go with `wake`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub pause_disk_only: bool,
    /// While it is paused, a command, a file request or a connection to a port resumes it.
    #[serde(default)]
    pub wake: bool,
    /// It takes a checkpoint before each command, cell and change to a file, which an undo goes back to.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub undoable: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnTimeout {
    #[default]
    End,
    Pause,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ResumeSandbox {
    /// From now. By default, the last timeout that the sandbox was given.
    pub timeout_ms: Option<u64>,
    /// Boot from its disk. Its files stay, and its memory and processes are lost.
    #[serde(default)]
    pub boot: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ForkSandbox {
    /// 1 to 64. By default 1.
    pub count: Option<u32>,
    /// For each child, from now. By default, the last timeout that the parent was given.
    pub timeout_ms: Option<u64>,
    /// Over the parent's.
    #[serde(default)]
    #[schema(value_type = BTreeMap<String, String>)]
    pub metadata: Env,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SaveSandbox {
    /// The template's name. One that has it is replaced.
    pub name: String,
    /// Leave out the memory and the processes. Each sandbox of the template boots from the disk.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub disk_only: bool,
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
    /// Read and written, on all its disks together.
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

/// Since the sandbox was created or resumed, apart from memory.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    /// The host's CPU time for the guest and its VMM.
    pub cpu_ms: u64,
    /// What it holds now of the host's memory, less the snapshot's pages, which clones share.
    pub memory_bytes: u64,
    pub disk_requests: u64,
    pub disk_read_bytes: u64,
    pub disk_written_bytes: u64,
    pub network_received_bytes: u64,
    pub network_sent_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Sandbox {
    pub id: String,
    pub template: String,
    pub state: SandboxState,
    pub source: Source,
    /// On the host. Null unless the sandbox runs.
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
    /// What its owner should know, such as why it booted cold, why it was not paused, or why its writes wait.
    pub warning: Option<String>,
    /// When the daemon learned of its end.
    pub ended_at: Option<String>,
    pub end_cause: Option<EndCause>,
    /// The cause, for people.
    pub end_reason: Option<String>,
    /// Once it has ended, the last 2 KiB of its console.
    pub console_tail: Option<String>,
    /// The name of the API key that it belongs to.
    pub owner: Option<String>,
    /// The sandbox that it is a fork of.
    pub parent: Option<String>,
    /// Of its `eth0`, while it runs. Nothing outside can connect to it.
    pub address: Option<String>,
    #[serde(default)]
    pub network: Network,
    pub private_network: Option<PrivateNetwork>,
    #[serde(default)]
    pub ports: Vec<PublishedPort>,
    #[serde(default)]
    pub volumes: Vec<Mount>,
    #[serde(default)]
    pub on_timeout: OnTimeout,
    /// A pause at its timeout keeps only its disk.
    #[serde(default)]
    pub pause_disk_only: bool,
    #[serde(default)]
    pub wake: bool,
    #[serde(default)]
    pub undoable: bool,
    /// How many checkpoints it has, with its undo steps.
    #[serde(default)]
    pub checkpoints: u32,
    /// While it is paused, since when.
    pub paused_at: Option<String>,
    /// It is paused without its memory and processes. A resume boots it, and use does not wake it.
    #[serde(default)]
    pub disk_only: bool,
    /// How long it may stay paused before it is removed. Only E2B's clients can set this. By default, for ever.
    pub retention_seconds: Option<u64>,
    /// While it is paused, when it will be removed for that reason.
    pub kept_until: Option<String>,
    /// A drain has paused it, and it is resumed when its host takes work again.
    #[serde(default)]
    pub drained: bool,
    /// It was running when it or its host crashed, and is back at its last pause or checkpoint. Only a resume or a
    /// rollback brings it back.
    #[serde(default)]
    pub interrupted: bool,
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

impl EndCause {
    /// Whether it is an end that the sandbox's owner did not ask for.
    pub fn is_crash(self) -> bool {
        !matches!(self, Self::Exited | Self::Abandoned | Self::Deleted | Self::TimedOut)
    }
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
    /// Saved to disk, until it is resumed or deleted.
    Paused,
}

impl SandboxState {
    pub fn is_alive(self) -> bool {
        matches!(self, Self::Running | Self::Paused)
    }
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
