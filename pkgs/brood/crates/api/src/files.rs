//! Files in a sandbox.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct FileInfo {
    /// Bytes that are not UTF-8 become U+FFFD.
    pub name: String,
    pub kind: FileKind,
    pub size: u64,
    /// The permission bits, as a number: 420 is `0644`.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// In milliseconds since 1970.
    pub modified_ms: i64,
    /// Where a link points.
    pub target: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    File,
    Directory,
    Symlink,
    Other,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct MoveFile {
    pub from: String,
    /// The new path itself, not a folder to move into. A file that is there is replaced.
    pub to: String,
    /// As for a command.
    pub user: Option<String>,
}

/// One line of a watch.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct FileEvent {
    pub kind: FileChange,
    pub path: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileChange {
    /// Always first. From here on no change is missed.
    Watching,
    Created,
    Written,
    /// Its mode, owner or times.
    Attributes,
    /// The old name. The new one is `created`.
    Moved,
    Removed,
    /// The reader was too slow, and changes were lost.
    Overflow,
}
