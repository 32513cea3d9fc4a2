//! The host as a whole.

use super::{HostState, Member};
use serde::{Deserialize, Serialize};
use std::fmt;
use utoipa::ToSchema;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Host {
    /// Every sandbox's id starts with it.
    pub id: String,
    /// In its fleet.
    pub name: Option<String>,
    pub version: String,
    #[serde(default)]
    pub state: HostState,
    /// Its share of a gateway's creates: 1 more than its declared pools have ready, up to 256, or 0.
    #[serde(default)]
    pub weight: u32,
    /// Why the weight is 0.
    pub why_not_ready: Option<String>,
    /// Whether the configuration's templates are still being built for the first time.
    #[serde(default)]
    pub applying: bool,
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
    /// The setting, and the room that is kept for pausing every sandbox at a shutdown.
    pub disk_reserve_mib: u64,
}

/// One line of the event stream.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Event {
    pub time: String,
    /// `sandbox_created`, `create_failed`, `sandbox_paused`, `sandbox_resumed`, `sandbox_imported`,
    /// `sandbox_interrupted`, `sandbox_ended`, `member_reaped`, `refill_failed`, `snapshot_set_aside` or `events_missed`. Later releases may add kinds.
    pub kind: String,
    pub template: Option<String>,
    /// The sandbox or member.
    pub id: Option<String>,
    /// The name of the API key that the sandbox belongs to.
    pub owner: Option<String>,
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
