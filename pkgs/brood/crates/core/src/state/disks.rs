//! Making empty file systems: a sandbox's writable disk, and a volume.

use crate::error::{Context, Result};
use crate::refuse;
use std::fs::File;
use std::path::Path;
use std::process::Command;

/// Makes a sparse ext4, with no spare superblocks, so that the file holds next to nothing. Only a volume needs a
/// `journal`: a sandbox's own disk never has to survive a crash.
pub fn format(path: &Path, mib: u32, journal: bool) -> Result<()> {
    File::create_new(path)?.set_len(u64::from(mib) << 20)?;
    let output = Command::new("mkfs.ext4")
        .args(["-q", "-b", "4096", "-I", "256", "-i", "8192", "-m", "0"])
        .args(["-O", "none,extent,64bit,flex_bg,filetype,dir_index,dir_nlink,ext_attr,extra_isize,large_file,huge_file"])
        .args(["-O", "sparse_super,sparse_super2,uninit_bg"])
        .args(if journal { &["-O", "has_journal"][..] } else { &[] })
        .args(["-E", "num_backup_sb=0,lazy_itable_init=1,lazy_journal_init=1,nodiscard,root_owner=0:0"])
        .arg(path)
        .output()
        .context("cannot run mkfs.ext4, from e2fsprogs")?;
    if !output.status.success() {
        refuse!(Internal, "mkfs.ext4 failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    }
    Ok(())
}
