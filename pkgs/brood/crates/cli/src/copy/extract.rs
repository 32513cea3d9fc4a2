//! Putting a guest's files on this machine. Each call names one plain name in a folder that we hold open,
//! and none follows a link, so nothing outside the destination is reached. Nothing that exists is opened
//! for writing, because it may be a hard link to a file elsewhere.

use super::archive::{self, Attributes, Entry, EntryKind, quoted};
use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{self, AtFlags, Mode, OFlags, Timespec, Timestamps};
use rustix::io::Errno;
use rustix::rand::{GetRandomFlags, getrandom};
use std::fs::File;
use std::io::{self, BufWriter, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

const OWN_FILES: &str = "/proc/self/fd";

/// Unpacks the archive's root as `name` in `destination`, or with no name, the root's contents.
pub fn extract(stream: impl Read, destination: BorrowedFd, name: Option<&[u8]>) -> Result<()> {
    let mut cursor = Cursor { destination, open: Vec::new() };
    archive::read(stream, |mut entry, content| {
        entry.names.splice(..0, name.map(<[u8]>::to_vec));
        cursor.add(&entry, content).with_context(|| format!("at {}", quoted(&entry.names.join(&b'/'))))
    })?;
    cursor.leave_to(0)
}

struct Cursor<'a> {
    destination: BorrowedFd<'a>,
    /// The folders from the destination down to the last entry.
    open: Vec<Folder>,
}

struct Folder {
    name: Vec<u8>,
    fd: OwnedFd,
    /// Only if we made it. They are set when we leave, since they may forbid writing, and writing changes the time.
    attributes: Option<Attributes>,
}

impl Cursor<'_> {
    fn here(&self) -> BorrowedFd<'_> {
        self.open.last().map_or(self.destination, |folder| folder.fd.as_fd())
    }

    fn add(&mut self, Entry { names, kind, attributes }: &Entry, content: &mut dyn Read) -> Result<()> {
        let Some((name, parents)) = names.split_last() else {
            ensure!(matches!(kind, EntryKind::Folder), "the source is not a folder");
            return Ok(());
        };
        let shared = self.open.iter().zip(parents).take_while(|(folder, name)| folder.name == **name).count();
        self.leave_to(shared)?;
        parents[shared..].iter().try_for_each(|parent| self.enter(parent, None))?;
        match kind {
            EntryKind::Folder => match fs::mkdirat(self.here(), &name[..], Mode::RWXU) {
                Ok(()) => self.enter(name, Some(*attributes)),
                Err(Errno::EXIST) => self.enter(name, None),
                Err(error) => Err(error.into()),
            },
            EntryKind::File { .. } => write_file(self.here(), name, *attributes, content),
            EntryKind::Link { target } => write_link(self.here(), name, *attributes, target),
        }
    }

    fn enter(&mut self, name: &[u8], attributes: Option<Attributes>) -> Result<()> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let fd = match fs::openat(self.here(), name, flags, Mode::empty()) {
            Err(Errno::NOTDIR | Errno::LOOP) => {
                bail!("{} is a file or a link here, not a folder", quoted(name))
            }
            opened => opened?,
        };
        self.open.push(Folder { name: name.into(), fd, attributes });
        Ok(())
    }

    fn leave_to(&mut self, depth: usize) -> Result<()> {
        for Folder { name, fd, attributes } in self.open.drain(depth..).rev() {
            if let Some(attributes) = attributes {
                apply(&fd, attributes)
                    .with_context(|| format!("cannot set the mode and time of {}", quoted(&name)))?;
            }
        }
        Ok(())
    }
}

fn times(attributes: Attributes) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
        last_modification: Timespec { tv_sec: attributes.modified, tv_nsec: 0 },
    }
}

fn apply(fd: impl AsFd, attributes: Attributes) -> rustix::io::Result<()> {
    fs::fchmod(&fd, Mode::from_raw_mode(attributes.mode))?;
    fs::futimens(&fd, &times(attributes))
}

pub fn write_file(
    folder: BorrowedFd,
    name: &[u8],
    attributes: Attributes,
    content: &mut dyn Read,
) -> Result<()> {
    let flags = OFlags::WRONLY | OFlags::CLOEXEC;
    let private = Mode::RUSR | Mode::WUSR;
    // A file with no name leaves nothing behind even if we are killed. Not every file system has them.
    if Path::new(OWN_FILES).exists()
        && let Ok(nameless) = fs::openat(folder, ".", flags | OFlags::TMPFILE, private)
    {
        let file = fill(nameless, attributes, content)?;
        let path = format!("{OWN_FILES}/{}", file.as_raw_fd());
        let link = |draft: &str| Ok(fs::linkat(fs::CWD, path, folder, draft, AtFlags::SYMLINK_FOLLOW)?);
        return replace(folder, name, link);
    }
    replace(folder, name, |draft| {
        let named = fs::openat(folder, draft, flags | OFlags::CREATE | OFlags::EXCL, private)?;
        fill(named, attributes, content).map(drop)
    })
}

fn fill(empty: OwnedFd, attributes: Attributes, content: &mut dyn Read) -> Result<File> {
    let mut writer = BufWriter::with_capacity(256 << 10, File::from(empty));
    io::copy(content, &mut writer)?;
    let file = writer.into_inner().map_err(io::IntoInnerError::into_error)?;
    apply(&file, attributes)?;
    Ok(file)
}

fn write_link(folder: BorrowedFd, name: &[u8], attributes: Attributes, target: &[u8]) -> Result<()> {
    replace(folder, name, |draft| {
        fs::symlinkat(target, folder, draft)?;
        Ok(fs::utimensat(folder, draft, &times(attributes), AtFlags::SYMLINK_NOFOLLOW)?)
    })
}

/// Has `make` work under a name that no guest can guess, so that a failure leaves what was there.
fn replace(folder: BorrowedFd, name: &[u8], make: impl FnOnce(&str) -> Result<()>) -> Result<()> {
    let mut random = [0; 16];
    getrandom(&mut random, GetRandomFlags::empty())?;
    let draft = format!(".brood-{:032x}", u128::from_le_bytes(random));
    let outcome = make(&draft).and_then(|()| match fs::renameat(folder, &draft, folder, name) {
        Err(Errno::ISDIR) => bail!("a file cannot replace a folder"),
        renamed => Ok(renamed?),
    });
    if outcome.is_err() {
        // It may never have been made.
        let _ = fs::unlinkat(folder, &draft, AtFlags::empty());
    }
    outcome
}
