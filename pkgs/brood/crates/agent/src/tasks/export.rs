//! Reading a tree of files with all that Linux knows of them, for a build or a new volume.

use super::errors::naming;
use super::stream::begin;
use brood_wire::command::CHUNK;
use brood_wire::parcel::{self, Attributes, Content, Item};
use rustix::fs::{CWD, FileType, lgetxattr, llistxattr, major, minor};
use rustix::io::Errno;
use rustix::mount::{OpenTreeFlags, open_tree};
use std::collections::BTreeMap;
use std::collections::hash_map::{Entry, HashMap};
use std::ffi::{CString, OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Result};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The agent provides these.
const OURS: [&str; 3] = ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf"];
/// Linux's limit, on a value and on the list of names.
const MAX_XATTR: usize = 64 << 10;

pub type Sink<'a> = &'a mut dyn FnMut(Item, &mut dyn Read) -> Result<()>;

/// Makes the folder this process's root, without what is mounted below it, for as long as the descriptor is open.
pub fn confine(folder: &str) -> Result<OwnedFd> {
    let view = open_tree(CWD, folder, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
    rustix::process::fchdir(&view)?;
    rustix::process::chroot(".")?;
    Ok(view)
}

pub fn export(root: &str, sources: &[String], out: &mut File) -> Result<()> {
    let _view = confine(root)?;
    let mut found = Vec::new();
    for source in sources {
        found.extend(expand(source).map_err(naming(source.as_ref()))?);
    }
    begin(out)?;
    let mut out = BufWriter::with_capacity(CHUNK, out);
    let skipped = if root == "/" { &OURS[..] } else { &[] };
    for path in found {
        walk(&path, skipped, &mut |item, bytes| parcel::write(&mut out, &item, bytes))?;
    }
    parcel::finish(&mut out)
}

/// As in Docker, a pattern may match nothing, and a path may not.
fn expand(source: &str) -> Result<Vec<PathBuf>> {
    let is_pattern = |text: &str| text.contains(['*', '?', '[']);
    let mut paths = vec![PathBuf::from("/")];
    if !is_pattern(source) {
        paths[0].push(source);
        return paths[0].metadata().map(|_| paths);
    }
    for pattern in source.split('/').filter(|name| !["", "."].contains(name)) {
        let pattern = CString::new(pattern)?;
        let mut matched = Vec::new();
        for folder in paths.iter().filter(|path| path.is_dir()) {
            for name in names_in(folder)? {
                let text = CString::new(name.as_bytes())?;
                // SAFETY: the call only reads two live strings, each of which ends in a NUL.
                if unsafe { libc::fnmatch(pattern.as_ptr(), text.as_ptr(), 0) } == 0 {
                    matched.push(folder.join(name));
                }
            }
        }
        paths = matched;
    }
    Ok(paths)
}

fn names_in(folder: &Path) -> Result<Vec<OsString>> {
    let mut names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

/// Gives the sink a file, or what a folder holds. Only the source itself is followed if it is a link.
pub fn walk(source: &Path, skipped: &[&str], sink: Sink) -> Result<()> {
    let mut walker = Walker { first_names: HashMap::new(), buffer: vec![0; MAX_XATTR], sink };
    if !source.is_dir() {
        let path = source.canonicalize().unwrap_or(source.into());
        let name = source.file_name();
        return walker.add(&path, name.unwrap_or_default().as_ref(), true).map(drop).map_err(naming(source));
    }
    let mut pending: Vec<_> = names_in(source)?.into_iter().rev().map(PathBuf::from).collect();
    while let Some(name) = pending.pop() {
        let path = source.join(&name);
        if !skipped.iter().any(|skipped| path == Path::new(skipped)) {
            let children = walker.add(&path, &name, false).map_err(naming(&path))?;
            pending.extend(children.iter().rev().map(|child| name.join(child)));
        }
    }
    Ok(())
}

struct Walker<'a> {
    /// By device and inode.
    first_names: HashMap<(u64, u64), Vec<u8>>,
    buffer: Vec<u8>,
    sink: Sink<'a>,
}

impl Walker<'_> {
    /// Returns a folder's children.
    fn add(&mut self, path: &Path, name: &Path, is_source: bool) -> Result<Vec<OsString>> {
        let about = path.symlink_metadata()?;
        let name = name.as_os_str().as_bytes();
        let Some(content) = self.content(path, name, &about)? else { return Ok(Vec::new()) };
        let attributes = Attributes {
            mode: about.mode() & 0o7777,
            uid: about.uid(),
            gid: about.gid(),
            mtime: about.mtime().try_into().unwrap_or(0),
            xattrs: self.xattrs(path)?,
        };
        let item = Item { path: name.into(), is_source, content, attributes };
        match item.size() {
            0 => (self.sink)(item, &mut io::empty())?,
            _ => (self.sink)(item, &mut File::open(path)?)?,
        }
        if about.is_dir() { names_in(path) } else { Ok(Vec::new()) }
    }

    /// `None` for a socket.
    fn content(&mut self, path: &Path, name: &[u8], about: &Metadata) -> Result<Option<Content>> {
        let device =
            |is_block| Content::Device { is_block, major: major(about.rdev()), minor: minor(about.rdev()) };
        let content = match FileType::from_raw_mode(about.mode()) {
            FileType::Directory => return Ok(Some(Content::Folder)),
            FileType::Socket | FileType::Unknown => return Ok(None),
            FileType::RegularFile => Content::File { size: about.len() },
            FileType::Symlink => Content::Symlink(path.read_link()?.into_os_string().into_vec()),
            FileType::Fifo => Content::Fifo,
            FileType::CharacterDevice => device(false),
            FileType::BlockDevice => device(true),
        };
        if about.nlink() > 1 {
            match self.first_names.entry((about.dev(), about.ino())) {
                Entry::Occupied(first) => return Ok(Some(Content::HardLink(first.get().clone()))),
                Entry::Vacant(first) => _ = first.insert(name.into()),
            }
        }
        Ok(Some(content))
    }

    fn xattrs(&mut self, path: &Path) -> Result<BTreeMap<String, Vec<u8>>> {
        let names = match llistxattr(path, &mut self.buffer[..]) {
            Err(Errno::NOTSUP) => Vec::new(),
            length => self.buffer[..length?].to_vec(),
        };
        let names = names.split(|byte| *byte == 0).filter(|name| !name.is_empty());
        let read = |name: &[u8]| {
            let length = lgetxattr(path, OsStr::from_bytes(name), &mut self.buffer[..])?;
            Ok((String::from_utf8_lossy(name).into(), self.buffer[..length].into()))
        };
        names.map(read).collect()
    }
}
