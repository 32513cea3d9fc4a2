//! From a tree to a tar.

use super::errors::{naming, shrank};
use super::stream::begin;
use brood_wire::command::CHUNK;
use brood_wire::task::ARCHIVE_ROOT;
use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Read, Result, Write};
use std::path::{Path, PathBuf};
use tar::{Builder, Header};

pub fn pack(path: &str, out: &mut impl Write) -> Result<()> {
    fs::symlink_metadata(path)?;
    begin(out)?;
    let mut tar = std::mem::ManuallyDrop::new(Builder::new(BufWriter::with_capacity(CHUNK, out)));
    let mut pending = vec![(PathBuf::from(path), PathBuf::from(ARCHIVE_ROOT))];
    while let Some((path, name)) = pending.pop() {
        match add(&mut tar, &path, &name, &mut pending) {
            // It went while we were at work.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            added => added.map_err(naming(&path))?,
        }
    }
    // Only a whole archive gets its end, which dropping the builder would write too.
    tar.finish()?;
    tar.get_mut().flush()
}

fn add(
    tar: &mut Builder<impl Write>,
    path: &Path,
    name: &Path,
    pending: &mut Vec<(PathBuf, PathBuf)>,
) -> Result<()> {
    let about = path.symlink_metadata()?;
    let mut header = Header::new_gnu();
    header.set_metadata(&about);
    if about.is_symlink() {
        tar.append_link(&mut header, name, path.read_link()?)
    } else if about.is_file() {
        // Once its header is out, no error may pass for a file that went.
        add_file(tar, File::open(path)?, name).map_err(io::Error::other)
    } else if about.is_dir() {
        let mut children =
            fs::read_dir(path)?.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
        children.sort();
        pending.extend(children.iter().rev().map(|child| (path.join(child), name.join(child))));
        tar.append_data(&mut header, name, io::empty())
    } else {
        Ok(())
    }
}

/// A file that grows meanwhile, as a log does, goes in as it was when it was opened.
fn add_file(tar: &mut Builder<impl Write>, file: File, name: &Path) -> Result<()> {
    // Another file may have taken the name since it was examined.
    let about = file.metadata()?;
    let mut header = Header::new_gnu();
    header.set_metadata(&about);
    tar.append_data(&mut header, name, Exactly(file.take(about.len())))
}

/// Fails where the file ends before its limit, and so before the tar crate can pad it.
struct Exactly(io::Take<File>);

impl Read for Exactly {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        match self.0.read(buffer)? {
            0 if self.0.limit() > 0 && !buffer.is_empty() => Err(shrank()),
            length => Ok(length),
        }
    }
}
