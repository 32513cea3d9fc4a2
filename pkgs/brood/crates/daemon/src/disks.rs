//! Writable disks: making an empty one, and cloning one for a VM.

use anyhow::{Context, Result, ensure};
use rustix::fs::{SeekFrom, copy_file_range, ioctl_ficlone, seek};
use rustix::io::Errno;
use std::fs::File;
use std::path::Path;
use std::process::Command;

/// Makes a sparse ext4. It has no journal and no spare superblocks, since it never has to survive a
/// crash, and so the file holds next to nothing.
pub fn format(path: &Path, mib: u32) -> Result<()> {
    File::create_new(path)?.set_len(u64::from(mib) << 20)?;
    let output = Command::new("mkfs.ext4")
        .args(["-q", "-b", "4096", "-I", "256", "-i", "8192", "-m", "0"])
        .args(["-O", "none,extent,64bit,flex_bg,filetype,dir_index,dir_nlink,ext_attr,extra_isize,large_file,huge_file"])
        .args(["-O", "sparse_super,sparse_super2,uninit_bg"])
        .args(["-E", "num_backup_sb=0,lazy_itable_init=1,nodiscard,root_owner=0:0"])
        .arg(path)
        .output()
        .context("cannot run mkfs.ext4, from e2fsprogs")?;
    ensure!(output.status.success(), "mkfs.ext4 failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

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
            let (mut to, length) = (from, usize::try_from(end - from)?);
            ensure!(
                copy_file_range(source, Some(&mut from), target, Some(&mut to), length)? > 0,
                "the disk shrank"
            );
        }
    }
}

#[test]
fn a_copy_keeps_the_bytes_and_the_holes() {
    use std::os::unix::fs::{FileExt, MetadataExt};
    let (source, target) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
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
