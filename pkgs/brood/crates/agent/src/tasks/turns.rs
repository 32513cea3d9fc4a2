//! Taking turns at changing a file in place. Two writers must not mix their bytes, and a disk must not be saved with
//! half of a copy.
//!
//! The locks are on a file of the agent's own, one byte for each inode number. A lock on the user's file would have
//! to wait for the user's programs, which may hold theirs for good.

use rustix::fs::{MemfdFlags, memfd_create};
use std::fs::File;
use std::io::{Error, Result};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

/// The length of a lock on all bytes.
const TO_THE_END: i64 = 0;

static LOCKS: OnceLock<OwnedFd> = OnceLock::new();

/// The turn ends when this is dropped, or when its process dies.
pub struct Turn {
    lock: File,
}

/// The agent calls this before it forks a writer, so that all writers have the same file.
pub fn prepare() -> Result<()> {
    if LOCKS.get().is_none() {
        let _ = LOCKS.set(memfd_create("turns", MemfdFlags::CLOEXEC)?);
    }
    Ok(())
}

/// A writer must keep this open.
pub fn descriptor() -> Option<RawFd> {
    LOCKS.get().map(AsRawFd::as_raw_fd)
}

/// Waits until no other task is changing the file.
pub fn wait_for(file: &File) -> Result<Turn> {
    // Files that happen to share a byte only wait for each other.
    let byte = file.metadata()?.ino() % (1 << 62);
    lock(libc::F_OFD_SETLKW, byte.cast_signed(), 1)
}

pub struct StillCopying;

/// Keeps tasks from changing files between a freeze and its thaw. A task that got its turn meanwhile would hang on the
/// frozen disk, and a second freeze would take that for a copy that is under way.
#[derive(Default)]
pub struct Standstill {
    every_turn: Option<Turn>,
}

impl Standstill {
    /// Waits until no task is changing any file. It gives up after `patience`, since a task may have been stopped.
    pub fn begin(&mut self, patience: Duration) -> std::result::Result<(), StillCopying> {
        if self.every_turn.is_none() {
            self.every_turn = wait_for_all(patience)?;
        }
        Ok(())
    }

    pub fn end(&mut self) {
        // Closing is not enough, since a child that was forked meanwhile has the same opening of the file.
        if let Some(turn) = self.every_turn.take() {
            let _ = set_lock(&turn.lock, libc::F_OFD_SETLK, libc::F_UNLCK, 0, TO_THE_END);
        }
    }
}

fn wait_for_all(patience: Duration) -> std::result::Result<Option<Turn>, StillCopying> {
    let deadline = Instant::now() + patience;
    loop {
        match lock(libc::F_OFD_SETLK, 0, TO_THE_END) {
            Err(error) if error.raw_os_error() == Some(libc::EAGAIN) => {
                if Instant::now() >= deadline {
                    return Err(StillCopying);
                }
                std::thread::sleep(Duration::from_millis(2));
            }
            // There is no lock before the first write, nor in a guest that has unmounted /proc. Both must still pause.
            outcome => return Ok(outcome.ok()),
        }
    }
}

fn lock(command: i32, start: i64, length: i64) -> Result<Turn> {
    let shared = descriptor().ok_or_else(|| Error::other("no file has been written yet"))?;
    // A lock belongs to one opening of the file, so each turn needs its own.
    let file = File::options().write(true).open(format!("/proc/self/fd/{shared}"))?;
    set_lock(&file, command, libc::F_WRLCK, start, length)?;
    Ok(Turn { lock: file })
}

fn set_lock(file: &File, command: i32, kind: i32, start: i64, length: i64) -> Result<()> {
    let range = libc::flock {
        l_type: kind.try_into().map_err(Error::other)?,
        l_whence: 0,
        l_start: start,
        l_len: length,
        l_pid: 0,
    };
    // SAFETY: the call reads one live local.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &range) } < 0 {
        return Err(Error::last_os_error());
    }
    Ok(())
}

#[test]
fn a_standstill_ends_although_a_child_has_its_descriptor() {
    const PATIENCE: Duration = Duration::from_secs(30);
    prepare().unwrap();
    let mut standstill = Standstill::default();
    assert!(standstill.begin(PATIENCE).is_ok());
    let _inherited = standstill.every_turn.as_ref().unwrap().lock.try_clone().unwrap();
    standstill.end();
    assert!(standstill.begin(PATIENCE).is_ok());
}
