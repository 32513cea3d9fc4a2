//! Putting a file in place only once it is whole. Until then it has no name, so a task that is cut off leaves nothing.

use super::stream::copy;
use crate::signals::mask_signal;
use rustix::fs::{AtFlags, CWD, FallocateFlags, Mode, OFlags, fallocate, linkat, open};
use rustix::io::Errno;
use std::fs::{self, File};
use std::io::{ErrorKind, Read, Result, Seek};
use std::os::fd::AsRawFd;
use std::path::Path;

/// With a pid, the name that a file has just before it replaces another.
pub const BESIDE: &str = ".brood-";
/// Where bytes can wait when their own folder has no place for them. The last exists in every sandbox.
const SHARED_FOLDERS: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];

/// While it lives, a task that is abandoned carries on. See [`crate::command::Command::accept`].
struct Uninterrupted;

impl Uninterrupted {
    fn begin() -> Self {
        mask_signal(libc::SIG_BLOCK, libc::SIGTERM);
        Self
    }
}

impl Drop for Uninterrupted {
    fn drop(&mut self) {
        mask_signal(libc::SIG_UNBLOCK, libc::SIGTERM);
    }
}

/// An empty file with no name, on the folder's file system.
pub fn create(folder: &Path) -> Result<File> {
    Ok(open(folder, OFlags::TMPFILE | OFlags::RDWR, Mode::from(0o666))?.into())
}

/// Gives a file from [`create`] its name, in place of whatever has it.
pub fn publish(draft: &File, path: &Path) -> Result<()> {
    let nameless = format!("/proc/self/fd/{}", draft.as_raw_fd());
    replace(path, |name| Ok(linkat(CWD, &nameless, CWD, name, AtFlags::SYMLINK_FOLLOW)?))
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

/// Changes the file itself, with no way to be cut off or to run out of room half-way.
pub fn overwrite(file: &mut File, mut spool: File) -> Result<()> {
    let _uninterrupted = Uninterrupted::begin();
    let old_length = file.metadata()?.len();
    let new_length = spool.metadata()?.len();
    // Other errors are from files that take no room, such as those in /proc.
    if let Err(error @ (Errno::NOSPC | Errno::DQUOT)) =
        fallocate(&*file, FallocateFlags::KEEP_SIZE, 0, new_length)
    {
        // This gives back the room that it did get.
        file.set_len(old_length)?;
        return Err(error.into());
    }
    copy(&mut spool, file)?;
    if new_length < old_length { file.set_len(new_length) } else { Ok(()) }
}
