//! A sandbox as it is stored: in its row, its lease file, its worker's label, its entry in `kept/` and an export.
//!
//! Earlier and later releases read this JSON too. So no field is renamed or removed, a new one has a default, and
//! unknown ones are written back.

use super::ingress::Ingress;
use crate::clock::epoch_ms;
use crate::error::Result;
use crate::refuse;
use brood_api::lenient::Unknown;
use brood_api::{
    EndCause, Env, Limits, Mount, Network, OnTimeout, PrivateNetwork, PublishedPort, SandboxState, Source,
    Timings,
};
use brood_wire::zygote::Shape;
use serde::de::Error as _;
use serde::{Deserialize, Serialize};
use std::time::{Duration, SystemTime};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub sandbox: StoredSandbox,
    pub purpose: Purpose,
    pub key: Option<IdempotencyKey>,
    /// The name of its root disk.
    #[serde(default)]
    pub image_id: String,
    /// The last timeout that it was given, which a resume starts anew.
    pub timeout_ms: Option<u64>,
    /// While it is paused, the name of its files.
    pub saved: Option<String>,
    /// Whether its previews need no token.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_public: bool,
    /// Only a sandbox that an E2B client made has one, and none that the first release stored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ingress: Option<Ingress>,
    /// With none, it stays for as long as it is paused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retention: Option<Retention>,
    /// When its timeout passes, on the host's monotonic clock. The first release stored only `expires_at`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Duration>,
    /// While it is interrupted, its `wake` is stored here, so that no release wakes it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub wakes_again: bool,
    /// No command may get a lower number, even if the guest is loaded from files that are older than those numbers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next_command: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_rollback: Option<Rollback>,
    /// See [`check_supported`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requires: Vec<String>,
    #[serde(skip)]
    pub unknown: Unknown,
}

/// The fields mean what those of [`brood_api::Sandbox`] do. The API's type is free to change, and this one is not.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredSandbox {
    pub id: String,
    pub template: String,
    pub state: SandboxState,
    pub source: Source,
    pub worker_pid: Option<u32>,
    pub vcpus: u8,
    pub memory_mib: u32,
    pub disk_mib: u32,
    pub limits: Limits,
    pub metadata: Env,
    pub created_at: String,
    pub expires_at: Option<String>,
    pub timings: Timings,
    pub warning: Option<String>,
    pub ended_at: Option<String>,
    pub end_cause: Option<EndCause>,
    pub end_reason: Option<String>,
    pub console_tail: Option<String>,
    pub owner: Option<String>,
    pub parent: Option<String>,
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
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub pause_disk_only: bool,
    #[serde(default)]
    pub wake: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub undoable: bool,
    pub paused_at: Option<String>,
    #[serde(default)]
    pub drained: bool,
    #[serde(default)]
    pub interrupted: bool,
}

/// What a sandbox was made for, which decides when it ends.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Purpose {
    /// It outlives the request that created it, and so is in the database from the start.
    Kept,
    /// It ends with its first command's request.
    Run,
    /// It ends with a connection to its pool's socket.
    Connection,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IdempotencyKey {
    pub name: String,
    /// A hash of the request that came with it.
    pub request: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rollback {
    /// The name that it gave the checkpoint's files.
    pub files: String,
    /// The ids of the undo steps that went with it. Their folders are deleted only after the row is written.
    pub spent_undo_steps: Vec<String>,
}

/// How long a sandbox may stay paused before it is removed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Retention {
    pub seconds: u64,
    /// In seconds since 1970. The time counts from then, or from a later pause.
    pub not_before: u64,
}

impl Retention {
    const MIN_SECONDS: u64 = 60 * 60;
    const MAX_SECONDS: u64 = 100 * 365 * 24 * 60 * 60;

    /// Makes one that counts from now at the earliest.
    pub fn new(seconds: u64) -> Result<Self> {
        if !(Self::MIN_SECONDS..=Self::MAX_SECONDS).contains(&seconds) {
            refuse!(BadRequest, "the retention is {seconds} s, and must be from an hour to 100 years");
        }
        Ok(Self { seconds, not_before: epoch_ms() / 1000 })
    }

    /// Returns one that counts from `date` at the earliest.
    pub fn counting_from(self, date: SystemTime) -> Self {
        let since_1970 = date.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Self { not_before: self.not_before.max(since_1970.as_secs()), ..self }
    }
}

/// A later release names in `requires` each feature without which a sandbox must not run. This one has none of them.
pub fn check_supported(requires: &[String]) -> Result<()> {
    if !requires.is_empty() {
        refuse!(Unsupported, "it needs {requires:?}, from a later release of brood");
    }
    Ok(())
}

impl Record {
    pub fn new(sandbox: StoredSandbox, purpose: Purpose, image_id: String) -> Self {
        Self {
            sandbox,
            purpose,
            image_id,
            key: None,
            timeout_ms: None,
            saved: None,
            is_public: false,
            ingress: None,
            retention: None,
            deadline: None,
            wakes_again: false,
            next_command: None,
            last_rollback: None,
            requires: Vec::new(),
            unknown: Unknown::default(),
        }
    }

    pub fn shape(&self) -> Shape {
        Shape { vcpus: self.sandbox.vcpus, memory_mib: self.sandbox.memory_mib }
    }

    pub fn writes_to_volumes(&self) -> bool {
        self.sandbox.volumes.iter().any(|mount| !mount.read_only)
    }

    pub fn encode(&self) -> String {
        self.unknown.join(self).expect("a record is plain data")
    }

    pub fn decode(json: &[u8]) -> serde_json::Result<Self> {
        let (record, unknown) = Unknown::split::<Self>(json)?;
        if record.sandbox.state == SandboxState::Paused && record.saved.is_none() {
            return Err(serde_json::Error::custom("it is paused, and names no files"));
        }
        Ok(Self { unknown, ..record })
    }
}
