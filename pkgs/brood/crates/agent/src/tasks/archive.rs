//! Whole trees, as tar.

use super::begin;
use brood_proto::command::CHUNK;
use brood_proto::task::ARCHIVE_ROOT;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Error, ErrorKind, Read, Result, Write};
use std::path::{Path, PathBuf};
use tar::{Archive, Builder, Header};

pub fn pack(path: &str, out: &mut File) -> Result<()> {
    fs::symlink_metadata(path)?;
    begin(out)?;
    let mut tar = std::mem::ManuallyDrop::new(Builder::new(BufWriter::with_capacity(CHUNK, out)));
    let mut pending = vec![(PathBuf::from(path), PathBuf::from(ARCHIVE_ROOT))];
    while let Some((path, name)) = pending.pop() {
        match add(&mut tar, &path, &name, &mut pending) {
            // It went while we were at work.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            added => added.map_err(|error| Error::other(format!("{}: {error}", path.display())))?,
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
    let (about, mut header) = (path.symlink_metadata()?, Header::new_gnu());
    header.set_metadata(&about);
    if about.is_symlink() {
        tar.append_link(&mut header, name, path.read_link()?)
    } else if about.is_file() {
        // Exactly the size in the header, whatever happens to the file meanwhile.
        tar.append_data(&mut header, name, File::open(path)?.chain(io::repeat(0)).take(about.len()))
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

pub fn unpack(path: &str, input: &mut File) -> Result<()> {
    fs::create_dir_all(path)?;
    let mut tar = Archive::new(BufReader::with_capacity(CHUNK, input));
    tar.set_preserve_permissions(true);
    tar.unpack(path)?;
    io::copy(&mut tar.into_inner(), &mut io::sink()).map(drop)
}
