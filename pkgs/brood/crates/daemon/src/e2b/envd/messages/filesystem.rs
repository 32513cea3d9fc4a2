//! The messages of `filesystem.Filesystem`, except for those of watches.

use brood_wire::task::Metadata;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

#[derive(Default, Deserialize)]
#[serde(default, expecting = "struct Place")]
pub struct PathRequest {
    pub path: String,
    /// Only a listing uses the depth.
    pub depth: u32,
}

#[derive(Deserialize)]
pub struct Move {
    pub source: String,
    pub destination: String,
}

#[derive(Serialize)]
pub struct OneEntry {
    pub entry: Entry,
}

#[derive(Serialize)]
pub struct Listing {
    pub entries: Vec<Entry>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub name: String,
    /// A symbolic link has the type of what it leads to, if that exists.
    #[serde(rename = "type")]
    pub kind: EntryKind,
    pub path: String,
    /// The size is a signed 64-bit number, and therefore a string.
    pub size: String,
    pub mode: u32,
    pub permissions: String,
    pub owner: String,
    pub group: String,
    pub modified_time: String,
    pub is_symlink: bool,
    pub symlink_target: Option<PathBuf>,
    #[serde(skip_serializing_if = "Metadata::is_empty")]
    pub metadata: Metadata,
}

#[derive(Serialize)]
pub enum EntryKind {
    #[serde(rename = "FILE_TYPE_FILE")]
    File,
    #[serde(rename = "FILE_TYPE_DIRECTORY")]
    Directory,
    #[serde(rename = "FILE_TYPE_SYMLINK")]
    Symlink,
    #[serde(rename = "FILE_TYPE_UNSPECIFIED")]
    Unspecified,
}
