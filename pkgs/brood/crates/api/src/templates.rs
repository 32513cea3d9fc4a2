//! Templates and their pools.

use super::{Credential, Dockerfile, Env, Error, ImageNotes, Network, Pull, Source};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BuildTemplate {
    /// By default, `image-` and the start of a hash of the rest.
    pub name: Option<String>,
    /// A name in a registry, such as `python:3.12`; `oci:DIR[:TAG]`, `oci-archive:FILE[:TAG]` or
    /// `docker-archive:FILE[:NAME:TAG]` with an absolute path that the daemon can read; or `upload:ID[:TAG]`.
    #[serde(default)]
    pub image: String,
    /// In place of `image`.
    pub dockerfile: Option<Dockerfile>,
    #[serde(default)]
    pub pull: Pull,
    /// For the image's registry. Without it, an admin's build uses the host's own.
    pub credential: Option<Credential>,
    /// One of the host's `kernels`, such as `full`. By default its `kernel`.
    pub kernel: Option<String>,
    pub startup: Option<Startup>,
    /// Up to 8 commands that are like a sandbox's first, each a program and its arguments. A pool's members have their
    /// files and memory ready. Nothing that they do reaches a sandbox.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rehearse: Vec<Vec<String>>,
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
    /// What its sandboxes get unless they ask for another.
    #[serde(default)]
    pub network: Network,
}

/// What runs before a template's snapshot, as the image's user and with the template's environment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Startup {
    /// A program and its arguments. It runs on in every sandbox, as a background command.
    pub command: Vec<String>,
    /// A program that is run again and again, until it exits with 0. Without one, `command` has to exit with 0.
    pub ready: Vec<String>,
    /// How long that may take: up to an hour, and by default two minutes.
    pub timeout_ms: Option<u64>,
}

/// A line of a build's streamed answer. Skip kinds that you do not know.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum BuildEvent {
    /// For people: what the build is doing now.
    Status { text: String },
    /// How much of a layer has arrived.
    Layer { digest: String, bytes: u64, size: u64 },
    /// A step of a Dockerfile begins, or was found in the cache. Steps count from 1.
    Step { number: u32, of: u32, line: u32, text: String, cached: bool },
    /// What the step wrote, on either stream. It need not be whole lines.
    Log { text: String },
    /// The last line of a build that succeeded.
    Built { built: Box<Built> },
    /// The last line of one that did not.
    Failed { error: Error },
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Template {
    pub name: String,
    /// The hash of all that decides what a sandbox holds. Templates with one id share a snapshot, and belong to one key or to all.
    pub id: String,
    /// The reference that it was built from, `dockerfile`, or `sandbox:ID`.
    pub image: String,
    /// The digest of the image's configuration, which Docker shows as the image id. For a Dockerfile with steps, the
    /// name of their result.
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
    pub network: Network,
    /// Whether it was saved from a sandbox, whose processes then run on in each of its sandboxes.
    pub saved: bool,
    /// It was saved without the sandbox's memory and processes, so each of its sandboxes boots.
    #[serde(default)]
    pub disk_only: bool,
    /// The other sizes that creates have asked for lately.
    pub sizes: Vec<TemplateSize>,
    pub kernel: Option<String>,
    pub startup: Option<Startup>,
    /// The commands that it rehearses beside the usual ones.
    #[serde(default)]
    pub rehearse: Vec<Vec<String>>,
    #[serde(default)]
    pub notes: ImageNotes,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TemplateSize {
    pub id: String,
    pub vcpus: u8,
    pub memory_mib: u32,
    pub snapshot: bool,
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
