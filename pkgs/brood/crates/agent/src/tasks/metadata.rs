//! A file's metadata, which is some of its xattrs.

use brood_wire::task::{METADATA_PREFIX, Metadata};
use rustix::buffer::spare_capacity;
use rustix::fs::{XattrFlags, getxattr, listxattr, removexattr, setxattr};
use rustix::io::Errno;
use std::io::{Error, Result};
use std::path::Path;

/// Linux's limit on a value, and on the list of a file's names.
const MAX_BYTES: usize = 64 << 10;

/// A name and its value.
type Xattr = (String, Vec<u8>);

/// The xattrs whose names start with `prefix`. Those that cannot be read are left out.
fn xattrs(path: &Path, prefix: &str) -> Vec<Xattr> {
    let mut names = Vec::with_capacity(MAX_BYTES);
    let _ = listxattr(path, spare_capacity(&mut names));
    let names = names.split(|byte| *byte == 0).filter_map(|name| str::from_utf8(name).ok());
    let with_value = |name: &str| {
        let mut value = Vec::with_capacity(MAX_BYTES);
        getxattr(path, name, spare_capacity(&mut value)).ok()?;
        value.shrink_to_fit();
        Some((name.to_owned(), value))
    };
    names.filter(|name| name.starts_with(prefix)).filter_map(with_value).collect()
}

pub fn read(path: &Path) -> Metadata {
    let mut metadata = Metadata::new();
    for (name, value) in xattrs(path, METADATA_PREFIX) {
        let key = &name[METADATA_PREFIX.len()..];
        if let Ok(text) = String::from_utf8(value) {
            metadata.insert(key.to_owned(), text);
        }
    }
    metadata
}

/// Gives the file this metadata and no other. If that fails, it keeps what it had.
pub fn replace(path: &Path, metadata: &Metadata) -> Result<()> {
    let old = xattrs(path, METADATA_PREFIX);
    let as_xattr =
        |(key, value): (&String, &String)| (format!("{METADATA_PREFIX}{key}"), value.clone().into());
    let new: Vec<_> = metadata.iter().map(as_xattr).collect();
    let Err(error) = exchange(path, &old, &new) else { return Ok(()) };
    let _ = exchange(path, &new, &old);
    Err(match error {
        // The disk may have room. ext4 keeps all of a file's xattrs in one block.
        Errno::NOSPC | Errno::TOOBIG => Error::other("the file has no room for this much metadata"),
        Errno::NOTSUP => Error::other("its file system cannot store metadata"),
        error => error.into(),
    })
}

/// Gives a file the xattrs that users have put on the one that it will replace.
pub fn inherit(heir: &Path, from: &Path) -> Result<()> {
    Ok(exchange(heir, &[], &xattrs(from, "user."))?)
}

/// Takes the `old` xattrs off the file and puts the `new` ones on. Those that are in both are not touched.
fn exchange(path: &Path, old: &[Xattr], new: &[Xattr]) -> rustix::io::Result<()> {
    for (name, _) in old.iter().filter(|xattr| !new.contains(xattr)) {
        match removexattr(path, name) {
            Err(Errno::NODATA) => {}
            removed => removed?,
        }
    }
    for (name, value) in new.iter().filter(|xattr| !old.contains(xattr)) {
        setxattr(path, name, value, XattrFlags::empty())?;
    }
    Ok(())
}
