//! The task that works on the files of a mounted volume. It runs as root, and sees the volume as the root folder, so no
//! path or link leads out of it. One that changes the volume succeeds only once the change is on the volume's disk.

use serde::{Deserialize, Serialize};

/// The user and the group of what is made without saying whose it is. In most images that is the first ordinary user.
pub const DEFAULT_OWNER: u32 = 1000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeTask {
    /// The volume's place among those that the guest was given.
    pub index: u8,
    /// Where the guest has mounted it.
    pub mount_path: String,
    /// An absolute path within the volume.
    pub path: String,
    pub action: VolumeAction,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum VolumeAction {
    /// One [`crate::task::VolumeEntry`].
    Describe,
    /// The same for each entry down to this depth.
    List {
        depth: u32,
    },
    /// Streams the file.
    Read,
    /// Standard input becomes the file, once it has ended. With `force`, a file may be replaced, and missing folders
    /// are made.
    Write {
        access: FileAccess,
        force: bool,
    },
    /// With `force`, the folder may exist, and missing ones above it are made.
    MakeFolder {
        access: FileAccess,
        force: bool,
    },
    SetAccess(FileAccess),
    /// A folder goes with all that it holds.
    Remove,
}

/// What is left out stays as it is, or has its default in something new.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct FileAccess {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mode: Option<u32>,
}

impl VolumeAction {
    pub fn is_change(self) -> bool {
        !matches!(self, Self::Describe | Self::List { .. } | Self::Read)
    }
}
