//! The JSON and the queries of volumes and their files.

use crate::e2b::unknown_fields::UnknownFields;
use brood_core::clock::format_date;
use brood_core::{Result, refuse};
use brood_wire::task::{FileKind, VolumeEntry};
use brood_wire::volume::FileAccess;
use serde::{Deserialize, Serialize};
use std::time::{Duration, UNIX_EPOCH};

/// The end of the year 9999, which is the last that RFC 3339 can write.
const MAX_MS: i64 = 253_402_300_799_999;

#[derive(Deserialize)]
pub struct NewVolume {
    pub name: String,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

#[derive(Serialize)]
pub struct VolumeSummary {
    #[serde(rename = "volumeID")]
    id: String,
    name: String,
}

impl VolumeSummary {
    pub fn named(name: &str) -> Self {
        Self { id: name.into(), name: name.into() }
    }
}

#[derive(Serialize)]
pub struct VolumeDetails {
    #[serde(flatten)]
    pub summary: VolumeSummary,
    pub token: String,
    pub domain: String,
}

/// The query of any call on a volume's files.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ContentQuery {
    path: String,
    pub depth: Option<u32>,
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
    #[serde(default)]
    pub force: bool,
}

impl ContentQuery {
    /// Returns the path from the volume's root, with no `.` or `..` in it.
    pub fn path(&self) -> Result<String> {
        if self.path.is_empty() {
            refuse!(BadRequest, "the path is empty; the volume's root is \"/\"");
        }
        let mut names = Vec::new();
        for name in self.path.split('/') {
            match name {
                "" | "." => {}
                ".." => _ = names.pop(),
                name => names.push(name),
            }
        }
        Ok(format!("/{}", names.join("/")))
    }

    pub fn access(&self) -> Result<FileAccess> {
        NewAccess { uid: self.uid, gid: self.gid, mode: self.mode }.checked()
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewAccess {
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
}

impl NewAccess {
    pub fn checked(self) -> Result<FileAccess> {
        let Self { uid, gid, mode } = self;
        if mode.is_some_and(|mode| mode > 0o7777) {
            refuse!(BadRequest, "a mode is at most 0o7777");
        }
        // Linux takes this one to mean that nothing is to change.
        if [uid, gid].contains(&Some(u32::MAX)) {
            refuse!(BadRequest, "{} is no user's or group's id", u32::MAX);
        }
        Ok(FileAccess { uid, gid, mode })
    }
}

#[derive(Serialize)]
pub struct EntryInfo {
    name: String,
    #[serde(rename = "type")]
    kind: &'static str,
    path: String,
    size: u64,
    mode: u32,
    uid: u32,
    gid: u32,
    atime: String,
    mtime: String,
    ctime: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<String>,
}

impl From<VolumeEntry> for EntryInfo {
    fn from(VolumeEntry { path, about, accessed_ms, changed_ms }: VolumeEntry) -> Self {
        // The guest may give any number.
        let date =
            |ms: i64| format_date(UNIX_EPOCH + Duration::from_millis(ms.clamp(0, MAX_MS).unsigned_abs()));
        Self {
            name: about.name,
            kind: match about.kind {
                FileKind::File => "file",
                FileKind::Directory => "directory",
                FileKind::Symlink => "symlink",
                FileKind::Other => "unknown",
            },
            path,
            size: about.size,
            mode: about.mode,
            uid: about.uid,
            gid: about.gid,
            atime: date(accessed_ms),
            mtime: date(about.modified_ms),
            ctime: date(changed_ms),
            target: about.target,
        }
    }
}

/// Unlike in the rest of the API, the code is text.
#[derive(Serialize)]
pub struct ContentError {
    pub code: String,
    pub message: String,
}
