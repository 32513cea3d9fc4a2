//! From a tar to a tree. Wherever the tar ends, each file is the old one or the whole of the new one.

use super::draft;
use super::errors::naming;
use super::stream::copy;
use brood_wire::command::CHUNK;
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_OMIT, utimensat};
use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, Error, ErrorKind, Read, Result, Seek, SeekFrom, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use tar::{Archive, Entry, EntryType};

pub fn unpack(path: &str, input: impl Read) -> Result<()> {
    fs::create_dir_all(path)?;
    let root = fs::canonicalize(path)?;
    let mut tar = Archive::new(Unfinished(BufReader::with_capacity(CHUNK, input)));
    tar.set_preserve_permissions(true);
    let mut folders = Vec::new();
    for entry in tar.entries()? {
        let mut entry = entry?;
        let name = entry.path()?.into_owned();
        if name.components().any(|part| part == Component::ParentDir) {
            return Err(Error::other(format!("{}: a name cannot have `..` in it", name.display())));
        }
        match entry.header().entry_type() {
            EntryType::Directory => folders.push(entry),
            EntryType::XGlobalHeader => {}
            EntryType::Link => _ = entry.unpack_in(&root)?,
            // That is how the oldest tars mark a folder.
            EntryType::Regular if entry.path_bytes().ends_with(b"/") => folders.push(entry),
            _ => add(&mut entry, &root, &name).map_err(naming(&name))?,
        }
    }
    // Folders come last, and each after those in it, since its mode may forbid writing.
    folders.sort_by(|a, b| b.path_bytes().cmp(&a.path_bytes()));
    for mut folder in folders {
        folder.unpack_in(&root)?;
    }
    let Unfinished(mut padding) = tar.into_inner();
    io::copy(&mut padding, &mut io::sink()).map(drop)
}

/// A tar whose end marker has yet to be read. The tar crate would take the end of the stream for one.
struct Unfinished<R>(R);

impl<R: Read> Read for Unfinished<R> {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        match self.0.read(buffer)? {
            0 if !buffer.is_empty() => Err(Error::other("the archive is cut short")),
            length => Ok(length),
        }
    }
}

/// For a file or a symbolic link. The tar crate would remove the old one first, and then write the new one in sight.
fn add(entry: &mut Entry<impl Read>, root: &Path, name: &Path) -> Result<()> {
    let file_name = name.file_name().ok_or_else(|| Error::other("it is not a file's name"))?;
    let folder = make_folder(root, name.parent().unwrap_or(name))?;
    let path = folder.join(file_name);
    if entry.header().entry_type().is_symlink() {
        let target = entry.link_name()?.ok_or_else(|| Error::other("the link has no target"))?;
        draft::replace(&path, |name| symlink(&target, name))?;
    } else {
        add_file(entry, &folder, &path)?;
    }
    // Set under its name, so that watchers take it for a write.
    let Ok(seconds) = entry.header().mtime() else { return Ok(()) };
    let times = Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec: seconds.cast_signed(), tv_nsec: 0 },
    };
    Ok(utimensat(CWD, &path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

fn add_file(entry: &mut Entry<impl Read>, folder: &Path, path: &Path) -> Result<()> {
    let permissions = Permissions::from_mode(entry.header().mode().unwrap_or(0o644));
    let mut file = match draft::create(folder) {
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            let spool = draft::spool(folder, entry)?;
            return draft::replace(path, |name| create_from(&spool, name, &permissions));
        }
        created => created?,
    };
    if entry.header().entry_type().is_gnu_sparse() {
        copy(entry, &mut Holey(&file))?;
        file.set_len(entry.size())?;
    } else {
        copy(entry, &mut file)?;
    }
    file.set_permissions(permissions)?;
    draft::publish(&file, path)
}

/// For a file system that has no nameless files, such as one in FUSE.
fn create_from(mut spool: &File, path: &Path, permissions: &Permissions) -> Result<()> {
    let mut file = File::create_new(path)?;
    let written = copy(&mut spool, &mut file).and_then(|()| file.set_permissions(permissions.clone()));
    written.inspect_err(|_| _ = fs::remove_file(path))
}

/// Makes what is missing of `name` below `root`. Links on the way are followed, as long as they stay there.
fn make_folder(root: &Path, name: &Path) -> Result<PathBuf> {
    let mut folder = root.to_owned();
    for part in name.components().filter(|part| matches!(part, Component::Normal(_))) {
        folder.push(part);
        match folder.symlink_metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => fs::create_dir_all(&folder)?,
            Ok(about) if about.is_symlink() => folder = folder.canonicalize()?,
            found => _ = found?,
        }
        if !folder.starts_with(root) {
            return Err(Error::other(format!("a link leads outside {}", root.display())));
        }
    }
    Ok(folder)
}

/// Leaves a hole for each write that is all zeros.
struct Holey<'a>(&'a File);

impl Write for Holey<'_> {
    fn write(&mut self, bytes: &[u8]) -> Result<usize> {
        if bytes.iter().any(|byte| *byte != 0) {
            return self.0.write(bytes);
        }
        self.0.seek(SeekFrom::Current(bytes.len().try_into().map_err(Error::other)?))?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> Result<()> {
        Ok(())
    }
}
