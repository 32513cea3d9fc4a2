//! Following changes to a file, a folder or a tree.

use super::draft::BESIDE;
use super::stream::{begin, send};
use brood_wire::task::{FileChange, FileEvent};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Error, Result};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const CHANGES: [(ReadFlags, FileChange); 6] = [
    (ReadFlags::CREATE.union(ReadFlags::MOVED_TO), FileChange::Created),
    (ReadFlags::MODIFY, FileChange::Written),
    (ReadFlags::ATTRIB, FileChange::Attributes),
    (ReadFlags::MOVED_FROM.union(ReadFlags::MOVE_SELF), FileChange::Moved),
    (ReadFlags::DELETE.union(ReadFlags::DELETE_SELF), FileChange::Removed),
    (ReadFlags::QUEUE_OVERFLOW, FileChange::Overflow),
];

struct Watches<'a> {
    inotify: &'a OwnedFd,
    paths: HashMap<i32, PathBuf>,
    recursive: bool,
}

/// Ends when what it watches is removed or moved.
pub fn watch(path: &str, recursive: bool, out: &mut File) -> Result<()> {
    let inotify = inotify::init(CreateFlags::empty())?;
    let root = std::path::absolute(path)?;
    let mut watches = Watches { inotify: &inotify, paths: HashMap::new(), recursive };
    let top = watches.add(&root)?;
    watches.descend(&root, |_| Ok(()))?;
    begin(out)?;
    let mut tell = |kind, path: &Path| send(out, &FileEvent { kind, path: path.to_string_lossy().into() });
    tell(FileChange::Watching, &root)?;
    let mut buffer = [MaybeUninit::uninit(); 16 << 10];
    let mut reader = inotify::Reader::new(&inotify, &mut buffer);
    let mut replacing = None;
    loop {
        let event = reader.next()?;
        let flags = event.events();
        let folder = watches.paths.get(&event.wd()).unwrap_or(&root);
        let path =
            event.file_name().map_or(folder.clone(), |name| folder.join(OsStr::from_bytes(name.to_bytes())));
        let kind = CHANGES.iter().find(|(flag, _)| flags.intersects(*flag)).map(|(_, kind)| *kind);
        if is_being_written(&path, kind) {
            replacing = flags.contains(ReadFlags::MOVED_FROM).then(|| event.cookie()).or(replacing);
            continue;
        }
        match (kind, event.file_name(), event.wd() == top) {
            (Some(FileChange::Created), ..) if replacing == Some(event.cookie()) => {}
            (Some(FileChange::Overflow), ..) => tell(FileChange::Overflow, &root)?,
            (Some(kind @ (FileChange::Removed | FileChange::Moved)), None, true) => return tell(kind, &root),
            (None, _, true) if flags.contains(ReadFlags::IGNORED) => return Ok(()),
            // A folder below is spoken for by its parent.
            (None, ..) | (_, None, false) => {}
            (Some(_), ..) if !watches.paths.contains_key(&event.wd()) => {}
            (Some(kind), ..) => {
                tell(kind, &path)?;
                match kind {
                    _ if !(recursive && flags.contains(ReadFlags::ISDIR)) => {}
                    // It may have gained entries before we could watch it.
                    FileChange::Created if watches.add(&path).is_ok() => {
                        watches.descend(&path, |found| tell(FileChange::Created, found))?;
                    }
                    FileChange::Moved | FileChange::Removed => watches.forget(&path),
                    _ => {}
                }
            }
        }
    }
}

/// Whether it is one of the names that a [`super::draft`] has. `#INODE` is the kernel's for none.
fn is_being_written(path: &Path, kind: Option<FileChange>) -> bool {
    let name = path.file_name().and_then(OsStr::to_str).unwrap_or_default();
    let has = |prefix| name.strip_prefix(prefix).is_some_and(|rest: &str| rest.parse::<u64>().is_ok());
    has(BESIDE)
        || (has("#") && matches!(kind, Some(FileChange::Written | FileChange::Attributes)) && !path.exists())
}

impl Watches<'_> {
    fn add(&mut self, path: &Path) -> Result<i32> {
        let wanted = CHANGES[..5].iter().fold(0, |bits, (flags, _)| bits | flags.bits());
        let id = inotify::add_watch(self.inotify, path, WatchFlags::from_bits_retain(wanted))?;
        self.paths.insert(id, path.into());
        Ok(id)
    }

    fn descend(&mut self, folder: &Path, mut found: impl FnMut(&Path) -> Result<()>) -> Result<()> {
        let mut pending = Vec::from_iter(self.recursive.then(|| folder.to_owned()));
        while let Some(folder) = pending.pop() {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                found(&entry.path())?;
                match entry.file_type().is_ok_and(|kind| kind.is_dir()).then(|| self.add(&entry.path())) {
                    Some(Ok(_)) => pending.push(entry.path()),
                    Some(Err(error)) if error.raw_os_error() == Some(libc::ENOSPC) => {
                        return Err(Error::other("it has more folders than fs.inotify.max_user_watches"));
                    }
                    // It has gone, or the user may not read it.
                    Some(Err(_)) | None => {}
                }
            }
        }
        Ok(())
    }

    fn forget(&mut self, folder: &Path) {
        for (id, _) in self.paths.extract_if(|_, path| path.starts_with(folder)) {
            let _ = inotify::remove_watch(self.inotify, id);
        }
    }
}
