//! Following changes to a file, a folder or a tree.

use super::draft::BESIDE;
use super::stream::{begin, send};
use super::survey::Owners;
use brood_wire::task::{FileChange, FileEvent, Notice};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, Event, ReadFlags, WatchFlags};
use rustix::io::{Errno, ioctl_fionread, retry_on_intr};
use serde::Serialize;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Error, Read, Result};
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

/// The size of an event that has no name.
const SMALLEST_EVENT: u64 = 16;

struct Watches<'a> {
    inotify: &'a OwnedFd,
    paths: HashMap<i32, PathBuf>,
    recursive: bool,
    root: PathBuf,
    /// The number of the root's watch.
    top: i32,
    /// The cookie of the latest rename by which a draft took a file's place.
    replacing: Option<u32>,
}

/// Ends when what it watches is removed or moved.
pub fn watch(path: &str, recursive: bool, out: &mut File) -> Result<()> {
    follow(path, recursive, None, out, |kind, path| FileEvent { kind, path: path.to_string_lossy().into() })
}

pub fn watch_with_notices(
    path: &str,
    recursive: bool,
    with_entries: bool,
    questions: &File,
    out: &mut File,
) -> Result<()> {
    follow(path, recursive, Some(questions), out, |kind, path| {
        // After a removal or a move, the path may lead to another file already.
        let is_there = matches!(kind, FileChange::Created | FileChange::Written | FileChange::Attributes);
        let entry = if with_entries && is_there { Owners::read().look_closely_at(path).ok() } else { None };
        Notice::Change(FileEvent { kind, path: path.to_string_lossy().into() }, entry.map(Box::new))
    })
}

fn follow<Record: Serialize>(
    path: &str,
    recursive: bool,
    mut questions: Option<&File>,
    mut out: &File,
    make_record: impl Fn(FileChange, &Path) -> Record,
) -> Result<()> {
    let inotify = inotify::init(CreateFlags::NONBLOCK)?;
    let mut watches = Watches::begin(&inotify, std::path::absolute(path)?, recursive)?;
    begin(&mut out)?;
    let mut tell = move |kind, path: &Path| send(&mut out, &make_record(kind, path));
    tell(FileChange::Watching, &watches.root)?;
    let mut buffer = [MaybeUninit::uninit(); 16 << 10];
    let mut reader = inotify::Reader::new(&inotify, &mut buffer);
    loop {
        let is_asked = wait(&inotify, &mut questions)?;
        // Only the events that wait now come before the answer, so that a flood of later ones cannot hold it up.
        let mut events_left_at_most = ioctl_fionread(&inotify)? / SMALLEST_EVENT;
        while events_left_at_most > 0 || !reader.is_buffer_empty() {
            events_left_at_most = events_left_at_most.saturating_sub(1);
            let event = match reader.next() {
                Err(Errno::AGAIN) => break,
                event => event?,
            };
            if !watches.handle(&event, &mut tell)? {
                return Ok(());
            }
        }
        if is_asked {
            send(&mut out, &Notice::CaughtUp)?;
        }
    }
}

/// Waits for an event or a question, and says whether it has taken a question.
fn wait(inotify: &OwnedFd, questions: &mut Option<&File>) -> Result<bool> {
    let mut fds = vec![PollFd::new(inotify, PollFlags::IN)];
    fds.extend(questions.map(|input| PollFd::new(input, PollFlags::IN)));
    retry_on_intr(|| poll(&mut fds, None))?;
    let Some(mut input) = *questions else { return Ok(false) };
    let is_readable = !fds[1].revents().is_empty();
    if !is_readable {
        return Ok(false);
    }
    let has_ended = input.read(&mut [0])? == 0;
    if has_ended {
        *questions = None;
    }
    Ok(!has_ended)
}

/// Whether it is one of the names that a [`super::draft`] has. The kernel calls a file with no name `#INODE`.
fn is_being_written(path: &Path, kind: Option<FileChange>) -> bool {
    let name = path.file_name().and_then(OsStr::to_str).unwrap_or_default();
    let is_number_after =
        |prefix| name.strip_prefix(prefix).is_some_and(|rest: &str| rest.parse::<u64>().is_ok());
    if is_number_after(BESIDE) {
        return true;
    }
    let is_write = matches!(kind, Some(FileChange::Written | FileChange::Attributes));
    is_number_after("#") && is_write && !path.exists()
}

impl<'a> Watches<'a> {
    fn begin(inotify: &'a OwnedFd, root: PathBuf, recursive: bool) -> Result<Self> {
        let mut watches =
            Self { inotify, paths: HashMap::new(), recursive, root: root.clone(), top: 0, replacing: None };
        watches.top = watches.add(&root)?;
        watches.descend(&root, |_| Ok(()))?;
        Ok(watches)
    }

    /// Tells what the event means, and says whether the watch goes on.
    fn handle(
        &mut self,
        event: &Event,
        tell: &mut impl FnMut(FileChange, &Path) -> Result<()>,
    ) -> Result<bool> {
        let flags = event.events();
        let folder = self.paths.get(&event.wd()).unwrap_or(&self.root);
        let path = match event.file_name() {
            Some(name) => folder.join(OsStr::from_bytes(name.to_bytes())),
            None => folder.clone(),
        };
        let kind = CHANGES.iter().find(|(flag, _)| flags.intersects(*flag)).map(|(_, kind)| *kind);
        if is_being_written(&path, kind) {
            if flags.contains(ReadFlags::MOVED_FROM) {
                self.replacing = Some(event.cookie());
            }
            return Ok(true);
        }
        match (kind, event.file_name(), event.wd() == self.top) {
            (Some(FileChange::Created), ..) if self.replacing == Some(event.cookie()) => {}
            (Some(FileChange::Overflow), ..) => tell(FileChange::Overflow, &self.root)?,
            (Some(kind @ (FileChange::Removed | FileChange::Moved)), None, true) => {
                tell(kind, &self.root)?;
                return Ok(false);
            }
            (None, _, true) if flags.contains(ReadFlags::IGNORED) => return Ok(false),
            // A folder below is spoken for by its parent.
            (None, ..) | (_, None, false) => {}
            (Some(_), ..) if !self.paths.contains_key(&event.wd()) => {}
            (Some(kind), ..) => {
                tell(kind, &path)?;
                match kind {
                    _ if !(self.recursive && flags.contains(ReadFlags::ISDIR)) => {}
                    // It may have gained entries before we could watch it.
                    FileChange::Created if self.add(&path).is_ok() => {
                        self.descend(&path, |found| tell(FileChange::Created, found))?;
                    }
                    FileChange::Moved | FileChange::Removed => self.forget(&path),
                    _ => {}
                }
            }
        }
        Ok(true)
    }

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
