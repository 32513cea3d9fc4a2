//! Putting a file in place only once it is whole. Until then it has no name, so a task that is cut off leaves nothing.

use super::stream::copy;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, open};
use std::fs::{self, File};
use std::io::{ErrorKind, Read, Result, Seek};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

/// With a pid, the name that a file has just before it replaces another.
pub const BESIDE: &str = ".brood-";
/// Where bytes can wait when their own folder has no place for them. The last exists in every sandbox.
const SHARED_FOLDERS: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];

/// While it lives, signals wait. So a task that is abandoned carries on; see [`crate::command::Command::accept`].
pub struct Uninterrupted {
    earlier_mask: libc::sigset_t,
}

impl Uninterrupted {
    pub fn begin() -> Self {
        // SAFETY: all zeros is the empty set, and each call gets pointers to these live locals.
        unsafe {
            let mut all = std::mem::zeroed();
            let mut earlier_mask = std::mem::zeroed();
            libc::sigfillset(&mut all);
            libc::sigprocmask(libc::SIG_BLOCK, &all, &mut earlier_mask);
            Self { earlier_mask }
        }
    }
}

impl Drop for Uninterrupted {
    fn drop(&mut self) {
        // SAFETY: the call reads a set that outlives it.
        unsafe { libc::sigprocmask(libc::SIG_SETMASK, &self.earlier_mask, std::ptr::null_mut()) };
    }
}

/// A path that leads to an open file, even if that has no name.
pub fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// An empty file with no name, on the folder's file system.
pub fn create(folder: &Path) -> Result<File> {
    Ok(open(folder, OFlags::TMPFILE | OFlags::RDWR, Mode::from(0o666))?.into())
}

/// Gives a file from [`create`] its name, in place of whatever has it.
pub fn publish(draft: &File, path: &Path) -> Result<()> {
    replace(path, |name| Ok(linkat(CWD, path_of(draft), CWD, name, AtFlags::SYMLINK_FOLLOW)?))
}

/// Has `make` create `path`, or if that exists, something beside it that then takes its place in one step.
pub fn replace(path: &Path, mut make: impl FnMut(&Path) -> Result<()>) -> Result<()> {
    let _uninterrupted = Uninterrupted::begin();
    match make(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        made => return made,
    }
    let beside = path.with_file_name(format!("{BESIDE}{}", std::process::id()));
    make(&beside)?;
    fs::rename(&beside, path).inspect_err(|_| _ = fs::remove_file(&beside))
}

/// All of `input`, ready to be read again, for a file that cannot be a draft itself.
pub fn spool(folder: &Path, input: &mut impl Read) -> Result<File> {
    let in_shared_folder = || SHARED_FOLDERS.iter().find_map(|shared| create(shared.as_ref()).ok());
    let mut spool = create(folder).or_else(|error| in_shared_folder().ok_or(error))?;
    copy(input, &mut spool)?;
    spool.rewind()?;
    Ok(spool)
}
