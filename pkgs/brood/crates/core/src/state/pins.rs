//! The files that a running guest's memory builds on, kept under names of their own.
//!
//! A save links its base and its earlier diffs into its folder, and a file that has lost its last name cannot be linked
//! again. So each worker has a hard link `pins/ID.INODE` to each of its files, which outlasts their template or pause.
//!
//! A worker names files by their inodes, and may lie. It can only ever name its own pins, so it gets no other key's
//! memory that way. A missing pin loses nothing: the next save writes those pages again.

use super::store::{Artifact, ArtifactKind, Store, link_or_clone, names_in};
use crate::error::{Context, Result};
use crate::support::lock;
use rustix::fs::{AtFlags, CWD, linkat};
use rustix::io::Errno;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

/// The handles of pins, by their inodes.
pub type Held = BTreeMap<u64, Arc<Artifact>>;

/// One worker's pins.
pub struct Pins {
    store: Arc<Store>,
    worker_id: String,
    /// `None` once the worker is gone.
    held: Mutex<Option<Held>>,
}

impl Pins {
    pub fn new(store: Arc<Store>, worker_id: &str, held: Held) -> Self {
        Self { store, worker_id: worker_id.into(), held: Mutex::new(Some(held)) }
    }

    /// Pins a file. It blocks.
    pub fn add(&self, file: &File) {
        if let Err(error) = self.try_to_add(file) {
            let id = &self.worker_id;
            tracing::warn!(id, "cannot pin the memory of {id}, so its next save writes more: {error}");
        }
    }

    fn try_to_add(&self, file: &File) -> Result<()> {
        let inode = file.metadata()?.ino();
        let pin = self.store.hold(ArtifactKind::Pin, &format!("{}.{inode}", self.worker_id));
        let open_file = format!("/proc/self/fd/{}", file.as_raw_fd());
        match linkat(CWD, open_file, CWD, &pin.path, AtFlags::SYMLINK_FOLLOW) {
            // The sandbox's last worker may have left this very pin.
            Ok(()) | Err(Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
        }
        if let Some(held) = &mut *lock(&self.held) {
            held.insert(inode, pin);
        }
        Ok(())
    }

    /// Returns the pins that there are now, which then last as long as the result.
    pub fn current(&self) -> Held {
        let mut held = lock(&self.held).clone().unwrap_or_default();
        held.retain(|_, pin| pin.exists());
        held
    }

    pub fn keep_only(&self, inodes: &[u64]) {
        if let Some(held) = &mut *lock(&self.held) {
            held.retain(|inode, _| inodes.contains(inode));
        }
    }

    pub fn release(&self) {
        *lock(&self.held) = None;
    }
}

/// Gives a pinned file another name.
pub fn link(pins: &Held, inode: u64, to: &Path) -> Result<()> {
    let pin = pins.get(&inode).context("its worker named a file that is not of its memory")?;
    link_or_clone(&pin.path, to)
}

/// Holds the pins that earlier daemons left, by their workers' ids.
pub fn find_all(store: &Arc<Store>) -> Result<HashMap<String, Held>> {
    let mut found = HashMap::<_, Held>::new();
    for name in names_in(&store.folder(ArtifactKind::Pin))? {
        if let Some((id, inode)) = name.rsplit_once('.')
            && let Ok(inode) = inode.parse()
        {
            found.entry(id.into()).or_default().insert(inode, store.hold(ArtifactKind::Pin, &name));
        }
    }
    Ok(found)
}
