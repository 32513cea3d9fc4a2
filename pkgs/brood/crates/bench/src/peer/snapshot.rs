//! The files of a snapshot of Firecracker's.

use anyhow::Result;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags};
use rustix::mount::{fsconfig_create, fsconfig_set_string, fsmount, fsopen};
use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use tempfile::TempDir;

/// Its files are removed when it is dropped.
pub struct Snapshot {
    folder: TempDir,
    /// Holds the file system of a copy in memory.
    _mount: Option<OwnedFd>,
}

impl Snapshot {
    pub fn empty_in(parent: &Path) -> Result<Self> {
        Ok(Self { folder: tempfile::tempdir_in(parent)?, _mount: None })
    }

    pub fn state(&self) -> PathBuf {
        self.folder.path().join("state")
    }

    pub fn memory(&self) -> PathBuf {
        self.folder.path().join("memory")
    }

    /// Copies the guest's memory to a tmpfs of huge pages. Firecracker syncs every snapshot, which costs nothing there.
    pub fn copy_to_memory(&self) -> Result<Self> {
        let tmpfs = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_set_string(&tmpfs, "huge", "always")?;
        fsconfig_create(&tmpfs)?;
        // It is mounted nowhere, so it cannot be left behind.
        let mount = fsmount(&tmpfs, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
        let root = format!("/proc/{}/fd/{}", std::process::id(), mount.as_raw_fd());
        let copy = Self { folder: tempfile::tempdir_in(root)?, _mount: Some(mount) };
        fs::copy(self.memory(), copy.memory())?;
        Ok(copy)
    }

    pub fn sync_names(&self) -> Result<()> {
        Ok(File::open(&self.folder)?.sync_all()?)
    }
}
