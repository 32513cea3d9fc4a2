//! Writing a tree of files with all that Linux knows of them, by the rules of Docker's COPY.

use super::errors::naming;
use super::export::confine;
use crate::user;
use brood_wire::command::CHUNK;
use brood_wire::parcel::{self, Attributes, Content, Item};
use brood_wire::task::Placement;
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};
use rustix::fs::{lsetxattr, makedev, mknodat, utimensat};
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{BufReader, Error, ErrorKind, Read, Result};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

pub fn place(Placement { destination, rename, owner, mode }: &Placement, input: &mut File) -> Result<()> {
    let _view = confine("/")?;
    let owner = owner.as_deref().map(look_up).transpose()?;
    let mut placer = Placer { owner, mode: *mode, ..Placer::default() };
    let destination = Path::new(destination);
    let rename = *rename && !destination.is_dir();
    if !rename {
        placer.make_folders(destination).map_err(naming(destination))?;
    }
    // A file is written through a link.
    let file = destination.canonicalize().unwrap_or(destination.into());
    parcel::read(BufReader::with_capacity(CHUNK, input), |mut item, bytes| {
        if rename {
            item.path = file.as_os_str().as_bytes().into();
        }
        placer.put(destination, item, bytes)
    })?;
    placer.finish()
}

/// Unlike in USER, a bare number is the group's too, and an unknown group stands for the user's own.
fn look_up(owner: &str) -> Result<(u32, u32)> {
    let without_group = |_| user::look_up(owner.split(':').next().unwrap_or_default());
    let user = user::look_up(owner).or_else(without_group).map_err(Error::other)?;
    Ok((user.uid, owner.parse().unwrap_or(user.gid)))
}

#[derive(Default)]
pub struct Placer {
    owner: Option<(u32, u32)>,
    mode: Option<u32>,
    /// They get their attributes last: their children would change the times, and inherit the ACLs.
    folders: Vec<(PathBuf, Attributes)>,
}

impl Placer {
    pub fn put(&mut self, destination: &Path, item: Item, bytes: &mut dyn Read) -> Result<()> {
        let path = destination.join(OsStr::from_bytes(&item.path));
        self.write(destination, &path, item, bytes).map_err(naming(&path))
    }

    fn write(&mut self, destination: &Path, path: &Path, item: Item, mut bytes: &mut dyn Read) -> Result<()> {
        let Item { content, attributes, .. } = item;
        path.parent().map_or(Ok(()), |folder| self.make_folders(folder))?;
        if content != Content::Folder {
            fs::remove_file(path)
                .or_else(|error| (error.kind() == ErrorKind::NotFound).then_some(()).ok_or(error))?;
        }
        let node = |kind, device| mknodat(CWD, path, kind, Mode::empty(), device);
        match &content {
            Content::Folder => {
                self.make_folders(path)?;
                // A link to a folder stays, as /bin does where /usr is merged.
                self.folders.extend((!path.is_symlink()).then(|| (path.into(), attributes)));
                return Ok(());
            }
            Content::HardLink(first) => {
                return fs::hard_link(destination.join(OsStr::from_bytes(first)), path);
            }
            Content::File { .. } => super::stream::copy(&mut bytes, &mut File::create_new(path)?)?,
            Content::Symlink(target) => symlink(OsStr::from_bytes(target), path)?,
            Content::Fifo => node(FileType::Fifo, 0)?,
            Content::Device { is_block: true, major, minor } => {
                node(FileType::BlockDevice, makedev(*major, *minor))?
            }
            Content::Device { major, minor, .. } => node(FileType::CharacterDevice, makedev(*major, *minor))?,
        }
        self.describe(path, &attributes, matches!(content, Content::Symlink(_)))
    }

    fn make_folders(&self, folder: &Path) -> Result<()> {
        let missing: Vec<_> = folder.ancestors().take_while(|path| !path.is_dir()).collect();
        let (uid, gid) = self.owner.unzip();
        for path in missing.into_iter().rev() {
            if path.symlink_metadata().is_ok() {
                return Err(Error::other(format!("{} is in the way, and is not a folder", path.display())));
            }
            fs::create_dir(path).and_then(|()| lchown(path, uid, gid))?;
            self.mode.map_or(Ok(()), |mode| fs::set_permissions(path, Permissions::from_mode(mode)))?;
        }
        Ok(())
    }

    /// The owner goes first, since changing it clears setuid bits and capabilities.
    fn describe(&self, path: &Path, attributes: &Attributes, is_link: bool) -> Result<()> {
        let (uid, gid) = self.owner.unwrap_or((attributes.uid, attributes.gid));
        lchown(path, Some(uid), Some(gid))?;
        for (name, value) in &attributes.xattrs {
            lsetxattr(path, name, value, XattrFlags::empty())
                .map_err(|error| Error::other(format!("cannot set {name}: {error}")))?;
        }
        if !is_link {
            fs::set_permissions(path, Permissions::from_mode(self.mode.unwrap_or(attributes.mode)))?;
        }
        let time = Timespec { tv_sec: attributes.mtime.cast_signed(), tv_nsec: 0 };
        let times = Timestamps { last_access: time, last_modification: time };
        Ok(utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    pub fn finish(self) -> Result<()> {
        self.folders
            .iter()
            .try_for_each(|(path, about)| self.describe(path, about, false).map_err(naming(path)))
    }
}
