//! Single files and folders.

use super::draft;
use super::errors::shrank;
use super::stream::{begin, copy, send};
use brood_wire::task::MAX_LISTED;
use brood_wire::task::{FileInfo, FileKind};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT, utimensat};
use rustix::io::Errno;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{BufWriter, Error, ErrorKind, Read, Result, Seek, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

pub fn read(path: &str, out: &mut impl Write) -> Result<()> {
    let mut file = File::open(path)?;
    let before = file.metadata()?;
    if before.is_dir() {
        return Err(Errno::ISDIR.into());
    }
    begin(out)?;
    copy(&mut file, out)?;
    // A file in /sys is always shorter than its size, which never changes.
    let is_resized = before.is_file() && file.metadata()?.len() != before.len();
    if is_resized && file.stream_position()? < before.len() { Err(shrank()) } else { Ok(()) }
}

/// Nothing changes until all of the input has arrived, except that a device or a pipe gets it as it comes.
pub fn write(path: &str, mode: Option<u32>, input: &mut impl Read) -> Result<()> {
    if path.ends_with('/') {
        return Err(Errno::ISDIR.into());
    }
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let folder = path.parent().ok_or(Errno::ISDIR)?;
    let old = fs::metadata(&path).ok();
    fs::create_dir_all(folder)?;
    match &old {
        Some(old) if !old.is_file() => return copy(input, &mut File::create(&path)?),
        Some(_) => rustix::fs::access(&path, rustix::fs::Access::WRITE_OK)?,
        None => {}
    }
    let Some(mut file) = successor(folder, old.as_ref())? else {
        let spool = draft::spool(folder, input)?;
        let mut file = File::options().write(true).create(true).truncate(false).open(&path)?;
        draft::overwrite(&mut file, spool)?;
        return mode.map_or(Ok(()), |mode| file.set_permissions(Permissions::from_mode(mode)));
    };
    copy(input, &mut file)?;
    if let Some(mode) = mode.or(old.map(|old| old.mode())) {
        file.set_permissions(Permissions::from_mode(mode))?;
    }
    draft::publish(&file, &path)?;
    // Watchers take this for a write. They have seen none under this name.
    let [last_access, last_modification] =
        [UTIME_OMIT, UTIME_NOW].map(|tv_nsec| Timespec { tv_sec: 0, tv_nsec });
    let _ = utimensat(CWD, &path, &Timestamps { last_access, last_modification }, AtFlags::empty());
    Ok(())
}

/// A draft that can take the old file's place. There is none if the file has other names, if the user may not change
/// its folder or give a file its owner, or if its file system has no drafts.
fn successor(folder: &Path, old: Option<&Metadata>) -> Result<Option<File>> {
    match (draft::create(folder), old) {
        (Ok(file), None) => Ok(Some(file)),
        (Ok(file), Some(old)) if old.nlink() == 1 => {
            Ok(fchown(&file, Some(old.uid()), Some(old.gid())).is_ok().then_some(file))
        }
        (Err(error), None) if error.kind() != ErrorKind::Unsupported => Err(error),
        _ => Ok(None),
    }
}

pub fn describe(path: &Path, follow: bool) -> Result<FileInfo> {
    let about = if follow { path.metadata() } else { path.symlink_metadata() }?;
    let kind = match about.file_type() {
        kind if kind.is_file() => FileKind::File,
        kind if kind.is_dir() => FileKind::Directory,
        kind if kind.is_symlink() => FileKind::Symlink,
        _ => FileKind::Other,
    };
    let text = |path: PathBuf| path.to_string_lossy().into_owned();
    Ok(FileInfo {
        name: text(path.file_name().map_or(path.into(), Into::into)),
        kind,
        size: about.len(),
        mode: about.mode() & 0o7777,
        uid: about.uid(),
        gid: about.gid(),
        modified_ms: about.mtime().saturating_mul(1000).saturating_add(about.mtime_nsec() / 1_000_000),
        target: about.is_symlink().then(|| path.read_link().map(text)).transpose()?,
    })
}

pub fn list(path: &str, out: &mut File) -> Result<()> {
    let mut out = BufWriter::new(out);
    for (count, entry) in fs::read_dir(path)?.enumerate() {
        if count == MAX_LISTED {
            return Err(Error::other(format!("it has over {MAX_LISTED} entries")));
        }
        match describe(&entry?.path(), false) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            about => send(&mut out, &about?)?,
        }
    }
    out.flush()
}

pub fn remove(path: &str, recursive: bool) -> Result<()> {
    match (fs::symlink_metadata(path)?.is_dir(), recursive) {
        (false, _) => fs::remove_file(path),
        (true, false) => fs::remove_dir(path),
        (true, true) if fs::canonicalize(path)? == Path::new("/") => Err(Errno::BUSY.into()),
        (true, true) => fs::remove_dir_all(path),
    }
}
