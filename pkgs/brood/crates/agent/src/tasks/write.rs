//! Writing one file. The input is staged first, so that a write that is cut off changes nothing. Then it is copied
//! into the file, which so keeps its inode, and with that its readers, watches, other names and xattrs.

use super::draft::{self, Uninterrupted, path_of};
use super::stream::copy;
use super::{metadata, turns};
use brood_wire::task::Metadata;
use rustix::fs::{Access, AtFlags, CWD, FallocateFlags, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT};
use rustix::fs::{FsWord, access, fallocate, fstatfs, utimensat};
use rustix::io::Errno;
use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader, Error, ErrorKind, Read, Result, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

/// What a write sets beside the content. The file keeps what is `None`.
#[derive(Clone, Copy, Default)]
pub struct Settings<'a> {
    pub mode: Option<u32>,
    pub metadata: Option<&'a Metadata>,
}

impl Settings<'_> {
    fn apply(self, file: &File) -> Result<()> {
        if let Some(wanted) = self.metadata {
            metadata::replace(&path_of(file), wanted)?;
        }
        self.mode.map_or(Ok(()), |mode| file.set_permissions(Permissions::from_mode(mode)))
    }
}

/// Nothing changes until all of the input has arrived, except that a device or a pipe gets it as it comes.
pub fn write(path: &str, settings: Settings, input: &mut impl Read) -> Result<()> {
    if path.ends_with('/') {
        return Err(Errno::ISDIR.into());
    }
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let folder = path.parent().ok_or(Errno::ISDIR)?;
    fs::create_dir_all(folder)?;
    let old = fs::metadata(&path).ok();
    match &old {
        Some(old) if old.is_dir() => return Err(Errno::ISDIR.into()),
        Some(old) if !old.is_file() => return pass_on(input, &path, settings),
        Some(_) => access(&path, Access::WRITE_OK)?,
        None => {}
    }
    let mut draft = match draft::create(folder) {
        Ok(draft) => draft,
        Err(error) if old.is_none() && error.kind() != ErrorKind::Unsupported => return Err(error),
        // The user may not change the folder, or its file system has no drafts.
        Err(_) => {
            let spool = draft::spool(folder, input)?;
            let file = File::options().write(true).create(true).truncate(false).open(&path)?;
            return overwrite(&file, &spool, settings);
        }
    };
    copy(input, &mut draft)?;
    put_in_place(&draft, &path, settings)
}

fn pass_on(input: &mut impl Read, device: &Path, settings: Settings) -> Result<()> {
    if settings.metadata.is_some_and(|metadata| !metadata.is_empty()) {
        return Err(Error::other("a device or a pipe cannot have metadata"));
    }
    copy(input, &mut File::create(device)?)
}

fn put_in_place(draft: &File, path: &Path, settings: Settings) -> Result<()> {
    // The file may have come or gone while the input arrived.
    let Ok(old) = fs::metadata(path) else {
        settings.apply(draft)?;
        return publish(draft, path, true);
    };
    let take_its_place = || {
        fchown(draft, Some(old.uid()), Some(old.gid()))?;
        metadata::inherit(&path_of(draft), path)?;
        Settings { mode: settings.mode.or(Some(old.mode())), ..settings }.apply(draft)?;
        publish(draft, path, false)
    };
    if is_running(path) && take_its_place().is_ok() {
        return Ok(());
    }
    let opened = File::options().write(true).open(path);
    let Err(error) = opened.and_then(|file| overwrite(&file, draft, settings)) else { return Ok(()) };
    match error.kind() {
        ErrorKind::ExecutableFileBusy => take_its_place().or(Err(error)),
        // A rename needs no more room, but would leave the file's other names behind.
        ErrorKind::StorageFull if old.nlink() == 1 => take_its_place().or(Err(error)),
        _ => Err(error),
    }
}

/// Whether a process has it loaded as a program or a library. The kernel lets us write to a library, and its users
/// would then crash.
fn is_running(path: &Path) -> bool {
    let mut magic = [0; 4];
    if File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_err() || &magic != b"\x7fELF" {
        return false;
    }
    let ending = [b" ", path.as_os_str().as_bytes()].concat();
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let maps = processes.filter_map(|process| File::open(process.path().join("maps")).ok());
    let mut lines = maps.flat_map(|map| BufReader::new(map).split(b'\n').map_while(Result::ok));
    lines.any(|line| line.ends_with(&ending))
}

/// Changes the file itself. After the first byte, only SIGKILL or a failing disk stops it.
fn overwrite(mut file: &File, mut staged: &File, settings: Settings) -> Result<()> {
    let turn = turns::wait_for(file)?;
    let _uninterrupted = Uninterrupted::begin();
    let old_length = file.metadata()?.len();
    let new_length = staged.metadata()?.len();
    if let Err(error) = reserve(file, new_length).and_then(|()| settings.apply(file)) {
        // This gives back the room that it did get.
        let _ = file.set_len(old_length);
        return Err(error);
    }
    staged.rewind()?;
    copy(&mut staged, &mut file)?;
    if new_length < old_length {
        // Otherwise a crash could leave the old bytes, cut to the new length.
        sync_if_on_volume(file)?;
    }
    if new_length <= old_length {
        file.set_len(new_length)?;
    }
    // The kernel takes these bits from a file that a user writes to.
    if let Some(mode) = settings.mode.filter(|mode| mode & (libc::S_ISUID | libc::S_ISGID) != 0) {
        file.set_permissions(Permissions::from_mode(mode))?;
    }
    // A freeze writes the file out itself, so it need not wait for the rest.
    drop(turn);
    sync_if_on_volume(file)
}

/// Only a volume outlasts a crash. The sandbox's own disk is seen through an overlay, so it does not count as ext4.
fn sync_if_on_volume(file: &File) -> Result<()> {
    const EXT4: FsWord = 0xEF53;
    if fstatfs(file)?.f_type == EXT4 { file.sync_all() } else { Ok(()) }
}

/// Takes the room beforehand, so that no other writer can fill the disk during the copy.
fn reserve(file: &File, length: u64) -> Result<()> {
    match fallocate(file, FallocateFlags::KEEP_SIZE, 0, length) {
        Err(error @ (Errno::NOSPC | Errno::DQUOT)) => Err(error.into()),
        // Other errors are from files that take no room, such as those in /proc.
        _ => Ok(()),
    }
}

/// Names the draft. Watchers have seen nothing under that name, so it then causes the events of an ordinary write.
fn publish(draft: &File, path: &Path, is_new: bool) -> Result<()> {
    let _uninterrupted = Uninterrupted::begin();
    draft::publish(draft, path)?;
    let touch = |access, modification| {
        let times = Timestamps {
            last_access: Timespec { tv_sec: 0, tv_nsec: access },
            last_modification: Timespec { tv_sec: 0, tv_nsec: modification },
        };
        let _ = utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW);
    };
    if is_new {
        // This counts as a change of attributes. Clients of E2B expect one between the creation and the write.
        touch(UTIME_NOW, UTIME_NOW);
    }
    // This counts as a write.
    touch(UTIME_OMIT, UTIME_NOW);
    // Many watchers wait until a writer closes the file.
    let _ = File::options().write(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path);
    Ok(())
}
