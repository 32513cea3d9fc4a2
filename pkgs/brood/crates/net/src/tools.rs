//! Runs `ip` and `nft`, in the calling thread's namespace.

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;

/// nft quotes the line that it failed on, which can hold thousands of addresses.
const MAX_COMPLAINT: usize = 1000;

pub fn ip(script: &str) -> Result<()> {
    ask_ip(script).map(drop)
}

/// Returns what it printed.
pub fn ask_ip(script: &str) -> Result<Vec<u8>> {
    run("ip", "-batch", "iproute2", script)
}

/// The script is one transaction.
pub fn nft(script: &str) -> Result<()> {
    run("nft", "-f", "nftables", script).map(drop)
}

fn run(program: &str, flag: &str, package: &str, script: &str) -> Result<Vec<u8>> {
    // From a pipe, it would act on half a script if we were killed while writing.
    let input = File::from(memfd_create("script", MemfdFlags::CLOEXEC)?);
    input.write_all_at(script.as_bytes(), 0)?;
    let output = Command::new(program)
        .args([flag, "-"])
        .stdin(input)
        .output()
        .with_context(|| format!("cannot run `{program}`; is {package} on brood-net.service's PATH?"))?;
    let complaint = String::from_utf8_lossy(&output.stderr[..output.stderr.len().min(MAX_COMPLAINT)]);
    ensure!(output.status.success(), "`{program}` failed ({}): {}", output.status, complaint.trim());
    Ok(output.stdout)
}
