//! What the agent can do in place of running a program. A task is a command in every other way: a process of its own,
//! with the same user, pipes and windows.
//!
//! One that fails exits with the `errno`, or with [`OTHER_FAILURE`], and says why on standard error. Those that stream
//! write one byte first, once they have opened what they were given. Records are [`crate::frame`]s.

use crate::volume::{VolumeAction, VolumeTask};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Counts the additions to [`Task`] and to [`crate::agent::ToAgent`].
///
/// The first release's agent has revision 0, and dies of a task that it does not know.
pub const REVISION: u32 = 2;
pub const OTHER_FAILURE: u8 = 255;
/// Linux's limit.
pub const MAX_PATH: usize = 4095;
pub const MAX_LISTED: usize = 100_000;
/// What every name in a packed archive starts with.
pub const ARCHIVE_ROOT: &str = "root";
/// What the name of an xattr starts with if it is part of a file's [`Metadata`]. Programs written for E2B look there.
pub const METADATA_PREFIX: &str = "user.e2b.";

/// The keys and values that a client has put on a file. The keys lack [`METADATA_PREFIX`].
pub type Metadata = BTreeMap<String, String>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Task {
    /// Streams the file.
    Read(String),
    /// Standard input becomes the file, once it has ended.
    Write {
        path: String,
        mode: Option<u32>,
    },
    /// One `FileInfo`.
    Stat {
        path: String,
        follow: bool,
    },
    /// A `FileInfo` for each entry.
    List(String),
    MakeFolder(String),
    Move {
        from: String,
        to: String,
    },
    Remove {
        path: String,
        recursive: bool,
    },
    /// Streams `FileEvent`s.
    Watch {
        path: String,
        recursive: bool,
    },
    /// Streams a tar.
    Pack(String),
    /// Standard input is a tar.
    Unpack(String),
    /// Streams a TCP connection to this port of the loopback, and sends it standard input.
    Connect(u16),
    /// Streams a [`crate::parcel`] of what these paths or patterns name below `root`, as COPY sees them: of a folder,
    /// what it holds. Neither links nor mounts lead anywhere else.
    Export {
        root: String,
        sources: Vec<String>,
    },
    /// Standard input is a parcel.
    Place(Placement),
    /// A [`Surveyed`] for each entry down to this depth, or with 0 for the path itself.
    Survey {
        path: String,
        depth: u32,
    },
    /// Like `Write`, and the file then has this metadata and no other.
    WriteWithMetadata {
        path: String,
        metadata: Metadata,
    },
    /// Like `Survey`, with a [`Detailed`] for each entry.
    SurveyWithMetadata {
        path: String,
        depth: u32,
    },
    /// Like `Watch`, but streams [`Notice`]s. Each byte of standard input asks for one [`Notice::CaughtUp`].
    WatchWithNotices {
        path: String,
        recursive: bool,
        /// Whether to describe what has changed.
        with_entries: bool,
    },
    /// Works on the files of a mounted volume.
    Volume(VolumeTask),
    /// Runs the command's program after all, but where nothing that it does lasts. What it reads stays in the page cache.
    Rehearse,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileKind {
    File,
    Directory,
    Symlink,
    Other,
}

/// One record of a [`Task::Watch`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FileEvent {
    pub kind: FileChange,
    pub path: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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

#[derive(Debug, Serialize, Deserialize)]
pub struct Surveyed {
    /// Absolute.
    pub path: String,
    pub about: FileInfo,
    /// Of what a link leads to, if that exists.
    pub leads_to: Option<FileKind>,
    /// Names, or numbers where there are none.
    pub owner: String,
    pub group: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Detailed {
    pub entry: Surveyed,
    /// A link has that of what it leads to. Keys and values that are not UTF-8 are left out.
    pub metadata: Metadata,
}

/// One record of a [`Task::Volume`].
#[derive(Debug, Serialize, Deserialize)]
pub struct VolumeEntry {
    pub path: String,
    pub about: FileInfo,
    /// In milliseconds since 1970.
    pub accessed_ms: i64,
    /// When its inode last changed, in milliseconds since 1970.
    pub changed_ms: i64,
}

/// One record of a [`Task::WatchWithNotices`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    /// The entry is there if it was asked for, and if the path was neither removed nor moved away.
    Change(FileEvent, Option<Box<Detailed>>),
    /// Every change from before the question has been sent.
    CaughtUp,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Placement {
    /// A folder, which is made if need be.
    pub destination: String,
    /// Each file of the parcel becomes the destination in turn, unless that is a folder already.
    pub rename: bool,
    /// `USER` or `USER:GROUP`, for all that is placed and the folders that are made on the way.
    pub owner: Option<String>,
    pub mode: Option<u32>,
}

impl Task {
    pub fn takes_input(&self) -> bool {
        self.writes_files()
            || matches!(self, Self::Connect(_) | Self::Place(_) | Self::WatchWithNotices { .. })
    }

    /// Whether it puts whole files in place of others, which must not be cut off half-way.
    pub fn writes_files(&self) -> bool {
        matches!(self, Self::Write { .. } | Self::WriteWithMetadata { .. } | Self::Unpack(_))
            || matches!(self, Self::Volume(VolumeTask { action: VolumeAction::Write { .. }, .. }))
    }

    /// The first [`REVISION`] that has it.
    pub fn revision(&self) -> u32 {
        match self {
            Self::WriteWithMetadata { .. }
            | Self::SurveyWithMetadata { .. }
            | Self::WatchWithNotices { .. }
            | Self::Volume(_) => 1,
            Self::Rehearse => 2,
            _ => 0,
        }
    }
}
