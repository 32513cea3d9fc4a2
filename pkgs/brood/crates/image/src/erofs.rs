//! From the flattened tree to an EROFS file, by way of a tar stream into `mkfs.erofs`.

use crate::bundle::Blob;
use crate::tree::{Attributes, Content, Folder, Node, Tree};
use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::rc::Rc;
use std::sync::Weak;
use std::time::Duration;
use tar::{Builder, EntryType, Header};

/// The host's fault, not the image's.
#[derive(Debug, thiserror::Error)]
#[error("cannot run mkfs.erofs, from erofs-utils 1.8 or later: {0}")]
pub struct Unavailable(io::Error);

/// Where a root disk goes. The work stops once nobody holds what `wanted` points to.
pub struct Target<'a> {
    pub id: &'a str,
    pub disk: &'a Path,
    pub scratch: &'a Path,
    pub wanted: &'a Weak<()>,
}

pub fn write(tree: &Tree, contents: &File, target: &Target) -> Result<()> {
    let Target { id, disk, scratch, wanted } = *target;
    let uuid = [&id[..8], &id[8..12], &id[12..16], &id[16..20], &id[20..32]].join("-");
    let mut log = tempfile::tempfile_in(scratch)?;
    // The time is fixed for the superblock alone: Python's caches depend on files keeping theirs.
    let mut mkfs = Command::new("mkfs.erofs")
        .args(["--tar=f", "--quiet", "-b4096", "-T0", "--mkfs-time", "-U", &uuid])
        // It would keep the end of every file in memory until the last. This costs the disk half a block for each.
        .arg("-Enoinline_data")
        .arg(disk)
        .env("TMPDIR", scratch)
        .env_remove("SOURCE_DATE_EPOCH")
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(log.try_clone()?)
        .spawn()
        .map_err(Unavailable)?;
    let stdin = mkfs.stdin.take().expect("it was asked for");
    let (sent, status) = std::thread::scope(|scope| {
        let waiter = scope.spawn(|| wait_while_wanted(&mut mkfs, wanted));
        let sent = write_tar(tree, contents, BufWriter::with_capacity(256 << 10, stdin));
        (sent, waiter.join().expect("waiting does not panic"))
    });
    let status = status?;
    let mut complaint = Vec::new();
    log.rewind()?;
    log.take(2000).read_to_end(&mut complaint)?;
    ensure!(
        status.success(),
        "mkfs.erofs failed ({status}): {:?}",
        String::from_utf8_lossy(&complaint).trim()
    );
    Ok(sent?)
}

/// Kills the program once nobody holds what `wanted` points to.
fn wait_while_wanted(program: &mut Child, wanted: &Weak<()>) -> io::Result<ExitStatus> {
    while wanted.strong_count() > 0 {
        if let Some(status) = program.try_wait()? {
            return Ok(status);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    program.kill()?;
    program.wait()?;
    Err(io::Error::other("the build was cancelled"))
}

#[test]
fn a_program_that_nobody_wants_any_more_is_killed() {
    let mut program = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    let _input = program.stdin.take();
    assert!(wait_while_wanted(&mut program, &Weak::new()).is_err());
    assert!(!program.try_wait().unwrap().unwrap().success());
}

/// Checks a disk's length against its superblock.
pub fn check_disk(disk: &File) -> Result<()> {
    let found = disk.metadata()?.len();
    let mut superblock = [0; 40];
    let read = disk.read_exact_at(&mut superblock, 1024);
    ensure!(read.is_ok() && superblock[..4] == 0xe0f5_e1e2_u32.to_le_bytes(), "it is truncated or corrupt");
    let expected = u64::from(u32::from_le_bytes(superblock[36..].try_into()?)) * 4096;
    ensure!(found >= expected, "it is truncated: {found} bytes, not {expected}");
    Ok(())
}

/// Parents come before children, in byte order, and no path passes through a link.
pub fn write_tar(tree: &Tree, contents: &File, out: impl Write) -> io::Result<()> {
    Writer { tar: Builder::new(out), contents, first_names: HashMap::new(), has_times: true }.write(tree)
}

/// Of all but the files' times, in hex.
pub fn digest(tree: &Tree, contents: &File) -> io::Result<String> {
    let mut hash = Sha256::new();
    Writer { tar: Builder::new(&mut hash), contents, first_names: HashMap::new(), has_times: false }
        .write(tree)?;
    Ok(hex::encode(hash.finalize()))
}

struct Writer<'a, W: Write> {
    tar: Builder<W>,
    contents: &'a File,
    first_names: HashMap<*const (Attributes, Content), Vec<u8>>,
    has_times: bool,
}

impl<W: Write> Writer<'_, W> {
    fn write(mut self, tree: &Tree) -> io::Result<()> {
        self.folder(b".", &tree.root)?;
        self.tar.into_inner()?.flush()
    }

    fn folder(&mut self, path: &[u8], folder: &Folder) -> io::Result<()> {
        self.entry(path, &folder.attributes, EntryType::Directory, None, None)?;
        for (name, (_, node)) in &folder.children {
            let path = [path, b"/", name].concat();
            match node {
                Node::Folder(child) => self.folder(&path, child)?,
                Node::Leaf(inode) => self.leaf(path, inode)?,
            }
        }
        Ok(())
    }

    fn leaf(&mut self, path: Vec<u8>, inode: &Rc<(Attributes, Content)>) -> io::Result<()> {
        let (attributes, content) = &**inode;
        if let Some(first) = self.first_names.get(&Rc::as_ptr(inode)).cloned() {
            return self.entry(&path, &Attributes::default(), EntryType::Link, Some(&first), None);
        }
        let (kind, link) = match content {
            Content::File { .. } => (EntryType::Regular, None),
            Content::Symlink(target) => (EntryType::Symlink, Some(&target[..])),
            Content::Special { kind, .. } => (*kind, None),
        };
        self.entry(&path, attributes, kind, link, Some(content))?;
        if Rc::strong_count(inode) > 1 {
            self.first_names.insert(Rc::as_ptr(inode), path);
        }
        Ok(())
    }

    /// Names always go in PAX records, which keep every byte of them at any length.
    fn entry(
        &mut self,
        path: &[u8],
        attributes: &Attributes,
        kind: EntryType,
        link: Option<&[u8]>,
        content: Option<&Content>,
    ) -> io::Result<()> {
        let mut records = vec![("path".to_owned(), path)];
        records.extend(link.map(|link| ("linkpath".to_owned(), link)));
        records.extend(
            attributes.xattrs.iter().map(|(name, value)| (format!("SCHILY.xattr.{name}"), &value[..])),
        );
        self.tar.append_pax_extensions(records.iter().map(|(key, value)| (key.as_str(), *value)))?;

        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_path("pax")?;
        header.set_mode(attributes.mode);
        header.set_uid(attributes.uid.into());
        header.set_gid(attributes.gid.into());
        header.set_mtime(if self.has_times { attributes.mtime } else { 0 });
        let (offset, size) = match content {
            Some(&Content::File { offset, size }) => (offset, size),
            Some(&Content::Special { major, minor, .. }) => {
                header.set_device_major(major)?;
                header.set_device_minor(minor)?;
                (0, 0)
            }
            _ => (0, 0),
        };
        header.set_size(size);
        header.set_cksum();
        self.tar.append(&header, Blob::new(self.contents, offset, size)?)
    }
}
