//! Building from a Dockerfile, and what an image says of itself.

use super::{Credential, Env, Network};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use utoipa::ToSchema;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Dockerfile {
    /// Up to 512 KiB.
    pub text: String,
    /// `upload:ID` of a tar archive, which may be compressed: the files that COPY and ADD see. By default, none.
    pub context: Option<String>,
    /// Values for ARG.
    #[serde(default)]
    #[schema(value_type = BTreeMap<String, String>)]
    pub args: Env,
    /// The stage to build. By default the last.
    pub target: Option<String>,
    /// Run every step again.
    #[serde(default)]
    pub no_cache: bool,
    /// By registry, such as `docker.io`, for the images that it names. Up to 64.
    #[serde(default)]
    pub credentials: BTreeMap<String, Credential>,
    /// Of the VM that a step runs in. By default 1.
    pub vcpus: Option<u8>,
    /// By default 1024.
    pub memory_mib: Option<u32>,
    /// How much the steps of a stage may write, together. By default 8192.
    pub disk_mib: Option<u32>,
    /// What RUN may reach. By default the internet.
    #[serde(default)]
    pub network: Network,
}

impl Dockerfile {
    pub const MEMORY_MIB: u32 = 1024;
    pub const DISK_MIB: u32 = 8192;
}

/// What an image says to those who run it. The daemon acts on none of it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct ImageNotes {
    #[schema(value_type = BTreeMap<String, String>)]
    pub labels: Env,
    /// Such as `8000/tcp`.
    pub exposed_ports: Vec<String>,
    pub volumes: Vec<String>,
    /// A name or a number.
    pub stop_signal: Option<String>,
    pub healthcheck: Option<Healthcheck>,
}

impl ImageNotes {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// What is left out has Docker's default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Healthcheck {
    /// A program and its arguments.
    pub command: Vec<String>,
    pub interval_ms: Option<u64>,
    pub timeout_ms: Option<u64>,
    pub start_period_ms: Option<u64>,
    pub start_interval_ms: Option<u64>,
    pub retries: Option<u32>,
}
