//! The kernels and the agent that this daemon gives its guests.

use crate::error::{Context, Result};
use crate::refuse;
use brood_config::Config;
use rustix::fs::{MemfdFlags, memfd_create};
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::OnceLock;

/// This goes up when the VMM's devices change, or what is done to a guest before its snapshot.
const LAYOUT: u32 = 3;

pub struct BootFiles {
    usual: Kernel,
    named: BTreeMap<String, Kernel>,
    /// It is in memory, so that a full disk cannot keep the daemon from starting.
    initramfs: File,
    agent_digest: String,
}

struct Kernel {
    path: PathBuf,
    /// It is taken at the first use, so that a kernel that no template has costs nothing.
    digest: OnceLock<String>,
}

impl Kernel {
    fn new(path: &PathBuf) -> Self {
        Self { path: path.into(), digest: OnceLock::new() }
    }

    fn digest(&self) -> Result<&str> {
        if let Some(digest) = self.digest.get() {
            return Ok(digest);
        }
        let mut hash = Sha256::new();
        let hashed = File::open(&self.path).and_then(|mut file| io::copy(&mut file, &mut hash));
        hashed.with_context(|| format!("cannot read the guest kernel {}", self.path.display()))?;
        Ok(self.digest.get_or_init(|| hex::encode(hash.finalize())))
    }
}

impl BootFiles {
    pub fn load(config: &Config) -> Result<Self> {
        let usual = Kernel::new(&config.kernel);
        usual.digest()?;
        let agent = std::fs::read(&config.agent)
            .with_context(|| format!("cannot read the guest agent {}", config.agent.display()))?;
        let initramfs = File::from(memfd_create("initramfs", MemfdFlags::CLOEXEC)?);
        let mut init =
            cpio::NewcBuilder::new("init").mode(0o100_755).write(&initramfs, agent.len().try_into()?);
        init.write_all(&agent)?;
        cpio::newc::trailer(init.finish()?)?;
        let named = config.kernels.iter().map(|(name, path)| (name.clone(), Kernel::new(path))).collect();
        Ok(Self { usual, named, initramfs, agent_digest: hex::encode(Sha256::digest(agent)) })
    }

    fn kernel(&self, name: Option<&str>) -> Result<&Kernel> {
        let Some(name) = name else { return Ok(&self.usual) };
        let Some(kernel) = self.named.get(name) else {
            refuse!(BadRequest, "this host has no kernel {name:?}; it has {:?}", self.named.keys());
        };
        Ok(kernel)
    }

    /// Returns a text that stands for all that the host adds to a guest with this kernel.
    pub fn digest(&self, kernel: Option<&str>) -> Result<String> {
        Ok(format!("{LAYOUT} {} {}", self.kernel(kernel)?.digest()?, self.agent_digest))
    }

    pub fn open_kernel(&self, name: Option<&str>) -> Result<File> {
        File::open(&self.kernel(name)?.path).context("cannot open the guest kernel")
    }

    /// Opens the initramfs anew, so that the caller has a file offset of its own.
    pub fn open_initramfs(&self) -> io::Result<File> {
        File::open(format!("/proc/self/fd/{}", self.initramfs.as_raw_fd()))
    }
}
