//! Single files and folders.

use super::errors::shrank;
use super::stream::{begin, copy, send};
use brood_wire::task::MAX_LISTED;
use brood_wire::task::{FileInfo, FileKind};
use rustix::io::Errno;
use std::fs::{self, File};
use std::io::{BufWriter, Error, ErrorKind, Result, Seek, Write};
use std::os::unix::fs::MetadataExt;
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
