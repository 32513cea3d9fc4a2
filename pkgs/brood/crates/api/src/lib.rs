//! The bodies of `/v1`, and the rules for their values. The comments on the types become the OpenAPI file's
//! descriptions.
//!
//! No internal protocol contains these types. Where `brood_wire` has a type of the same name, `From` converts it.

pub mod lenient;
pub mod limits;
pub mod name;
pub mod policy;
pub mod reference;
pub mod stream;

mod backups;
mod cells;
mod checkpoints;
mod commands;
mod conversions;
mod disk;
mod dockerfiles;
mod files;
mod fleet;
mod host;
mod keys;
mod network;
mod pulls;
mod sandboxes;
mod templates;
mod volumes;

pub use {
    backups::*, cells::*, checkpoints::*, commands::*, disk::*, dockerfiles::*, files::*, fleet::*, host::*,
    keys::*, network::*, pulls::*, sandboxes::*, templates::*, volumes::*,
};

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
    /// The request has no API key or preview token, or one that is not valid.
    Unauthorized,
    /// It takes an admin key.
    Forbidden,
    /// The key would go over one of its quotas.
    OverQuota,
    /// The sandbox is paused. Resume it.
    Paused,
    /// This host cannot restore the paused sandbox's memory. It can still boot from its disk.
    CannotRestore,
    /// The name is taken, or the volume is in use.
    Conflict,
    /// The guest's kernel refused the operation on a file, for another reason than its absence.
    FileRefused,
    /// Nothing in the sandbox accepts connections on the port.
    PortClosed,
    /// The registry lacks the image, refused it, sent something else, or could not be reached.
    PullFailed,
    /// The template's start command failed, or its readiness check did not pass in time.
    StartupFailed,
    /// A step of the Dockerfile failed. The message has its line.
    StepFailed,
    /// It takes a feature that brood does not have. The message names that.
    Unsupported,
    /// The host is being drained. Nothing was started.
    Draining,
    /// It concerns one host of a fleet. Name that in the header `Brood-Host`.
    LocalToHost,
    /// A gateway could not connect to the host, and sent it nothing.
    HostUnreachable,
    /// A gateway lost the host, which may have carried out the request.
    HostHungUp,
    /// The sandbox was rolled back to a checkpoint while the request was at work in it.
    RolledBack,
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
