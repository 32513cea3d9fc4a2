//! Copying disks, which the daemon and workers both do with the descriptors that pass between them.

use rustix::fs::{SeekFrom, copy_file_range, ioctl_ficlone, seek};
use rustix::io::Errno;
use std::fs::File;
use std::io::{Error, Result};

/// A reflink where the file system has them, and otherwise a copy that keeps the holes.
pub fn clone_into(source: &File, target: &File) -> Result<()> {
    if ioctl_ficlone(target, source).is_ok() { Ok(()) } else { copy_sparse(source, target) }
}

fn copy_sparse(source: &File, target: &File) -> Result<()> {
    target.set_len(source.metadata()?.len())?;
    let mut end = 0;
    loop {
        let mut from = match seek(source, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(()),
            start => start?,
        };
        end = seek(source, SeekFrom::Hole(from))?;
        while from < end {
            let mut to = from;
            let length = usize::try_from(end - from).map_err(Error::other)?;
            if copy_file_range(source, Some(&mut from), target, Some(&mut to), length)? == 0 {
                return Err(Error::other("the disk shrank"));
            }
        }
    }
}

#[test]
fn a_copy_keeps_the_bytes_and_the_holes() {
    use std::os::unix::fs::{FileExt, MetadataExt};
    let source = tempfile::tempfile().unwrap();
    let target = tempfile::tempfile().unwrap();
    source.write_all_at(b"first", 0).unwrap();
    source.write_all_at(b"later", 64 << 20).unwrap();
    source.set_len(1 << 30).unwrap();
    copy_sparse(&source, &target).unwrap();
    for (offset, expected) in [(0, b"first"), (64 << 20, b"later")] {
        let mut found = [0; 5];
        target.read_exact_at(&mut found, offset).unwrap();
        assert_eq!(&found, expected);
    }
    let metadata = target.metadata().unwrap();
    assert!(metadata.len() == 1 << 30 && metadata.blocks() < 1 << 14);
}
