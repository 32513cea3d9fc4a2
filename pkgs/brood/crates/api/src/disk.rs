//! What takes room in the state folder.

use serde::{Deserialize, Serialize};
use std::fmt;
use utoipa::ToSchema;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DiskItem {
    pub kind: DiskKind,
    pub name: String,
    /// The blocks that it has. Those that reflinks share count for each of their files.
    pub bytes: u64,
    /// What needs it, such as `template base` or `sandbox ID`. With none, a collection removes it.
    pub holders: Vec<String>,
}

/// Later releases may add kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum DiskKind {
    /// A read-only root.
    Root,
    /// An empty writable disk, of which sandboxes get copies.
    EmptyDisk,
    Snapshot,
    /// A paused sandbox or a saved template.
    Saved,
    /// All checkpoints of one sandbox. What they share counts once.
    Checkpoints,
    /// The writable disk of a sandbox that runs.
    Sandbox,
    Volume,
    /// A layer, manifest or configuration from a registry.
    Blob,
    /// The disk that a step of a Dockerfile left.
    Step,
    /// The last snapshot that was set aside.
    Damaged,
    /// A paused sandbox or a template that the database does not know.
    Unclaimed,
    /// The database, and work in progress.
    #[serde(other)]
    Other,
}

impl fmt::Display for DiskKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Collect {
    /// Also remove the templates that were given no name, unless they have a pool or a sandbox.
    pub unnamed: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Collected {
    /// The unnamed templates that were removed.
    pub templates: Vec<String>,
    pub removed: Vec<DiskItem>,
}
