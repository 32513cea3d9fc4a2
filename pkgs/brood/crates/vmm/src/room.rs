//! What a VM's disks do when the host cannot take a write.
//!
//! A guest must never be told of such an error: its `sync` would succeed all the same, and the file would read back as
//! zeros. So a write waits for room, and any other failure of the host ends the VM.

use crate::lock;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};

/// A request of any size counts for at least this much of the allowance.
const SMALLEST_REQUEST: u64 = 4096;

/// Shared by all the disks of one VM.
#[derive(Default)]
pub struct Room {
    /// Writes wait while the host has fewer bytes free.
    floor: AtomicU64,
    /// How many more bytes a guest that is being brought to rest may move, whatever the floor and the throttle say.
    allowance: AtomicU64,
    failure: OnceLock<String>,
    /// It is held during a sync.
    syncing: Mutex<()>,
}

impl Room {
    pub fn set_floor(&self, bytes: u64) {
        self.floor.store(bytes, SeqCst);
    }

    pub fn set_allowance(&self, bytes: u64) {
        self.allowance.store(bytes, SeqCst);
    }

    pub fn allowance(&self) -> u64 {
        self.allowance.load(SeqCst)
    }

    pub fn spend(&self, bytes: u64) {
        let cost = bytes.max(SMALLEST_REQUEST);
        let _ = self.allowance.fetch_update(SeqCst, SeqCst, |left| Some(left.saturating_sub(cost)));
    }

    pub fn admits_writes_to(&self, file: &File) -> bool {
        let floor = self.floor.load(SeqCst);
        // If the free space is unknown, the write itself finds out.
        let has_room =
            || rustix::fs::fstatvfs(file).ok().is_none_or(|disk| disk.f_bavail * disk.f_frsize >= floor);
        floor == 0 || self.allowance() > 0 || has_room()
    }

    /// For an error of the host's. After one that is not for lack of room, the VM must end.
    pub fn note_failed_write(&self, error: &io::Error) {
        if !matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::OutOfMemory)
        {
            self.fail(error);
        }
    }

    /// Runs a sync of one of the disks. It fails if any write of this VM's was lost, and then the VM must end.
    ///
    /// The kernel reports a lost write only once. So syncs take turns, or a save could succeed while a guest's flush
    /// was being told of the loss.
    pub fn sync(&self, sync: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let _turn = lock(&self.syncing);
        if let Some(failure) = self.failure() {
            return Err(io::Error::other(failure));
        }
        sync().inspect_err(|error| self.fail(error))
    }

    fn fail(&self, error: &io::Error) {
        let _ = self.failure.set(format!("the host could not write to its disk: {error}"));
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }
}
