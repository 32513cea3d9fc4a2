//! Single files and folders.

use super::{begin, copy, send};
use brood_proto::api::{FileInfo, FileKind};
use brood_proto::task::MAX_LISTED;
use rustix::fs::{
    AtFlags, CWD, Mode, OFlags, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT, linkat, open, utimensat,
};
use rustix::io::Errno;
use std::fs::{self, File, Permissions};
use std::io::{BufWriter, Error, ErrorKind, Result, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

/// With a pid, the name that a file has just before it replaces another.
pub const BESIDE: &str = ".brood-";

pub fn read(path: &str, out: &mut File) -> Result<()> {
    let mut file = File::open(path)?;
    if file.metadata()?.is_dir() {
        return Err(Errno::ISDIR.into());
    }
    begin(out).and_then(|()| copy(&mut file, out))
}

/// The bytes go into a file with no name, so that a write that is cut off leaves nothing and harms nothing. Where
/// that cannot be, as for a device or in a folder that the user may not change, they go straight in.
pub fn write(path: &str, mode: Option<u32>, input: &mut File) -> Result<()> {
    if path.ends_with('/') {
        return Err(Errno::ISDIR.into());
    }
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let (folder, old) = (path.parent().ok_or(Errno::ISDIR)?, fs::metadata(&path).ok());
    fs::create_dir_all(folder)?;
    let is_replaceable = old.as_ref().is_none_or(|old| old.is_file() && old.nlink() == 1);
    if old.is_some() && is_replaceable {
        rustix::fs::access(&path, rustix::fs::Access::WRITE_OK)?;
    }
    let nameless = || -> Result<File> {
        let file = File::from(open(folder, OFlags::TMPFILE | OFlags::WRONLY, Mode::from(0o666))?);
        if let Some(old) = &old {
            fchown(&file, Some(old.uid()), Some(old.gid()))?;
        }
        Ok(file)
    };
    let Some(mut file) = is_replaceable.then(nameless).and_then(Result::ok) else {
        let mut file = File::create(&path)?;
        copy(input, &mut file)?;
        let mode = mode.filter(|_| old.is_none_or(|old| old.is_file()));
        return mode.map_or(Ok(()), |mode| file.set_permissions(Permissions::from_mode(mode)));
    };
    copy(input, &mut file)?;
    if let Some(mode) = mode.or(old.map(|old| old.mode())) {
        file.set_permissions(Permissions::from_mode(mode))?;
    }
    let link = |to: &Path| {
        linkat(CWD, format!("/proc/self/fd/{}", file.as_raw_fd()), CWD, to, AtFlags::SYMLINK_FOLLOW)
    };
    match link(&path) {
        Err(Errno::EXIST) => {
            let beside = folder.join(format!("{BESIDE}{}", std::process::id()));
            link(&beside)?;
            fs::rename(&beside, &path).inspect_err(|_| _ = fs::remove_file(&beside))?;
        }
        linked => linked?,
    }
    // Watchers take this for a write. They have seen none under this name.
    let [last_access, last_modification] =
        [UTIME_OMIT, UTIME_NOW].map(|tv_nsec| Timespec { tv_sec: 0, tv_nsec });
    let _ = utimensat(CWD, &path, &Timestamps { last_access, last_modification }, AtFlags::empty());
    Ok(())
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
