//! What sets a clone apart from its siblings: its name and its random numbers.

use crate::etc::{OWN_NAME_ADDRESS, Provided, earlier_id};
use anyhow::{Context, Result};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

const RNDADDENTROPY: libc::Ioctl = libc::_IOW::<[i32; 2]>(b'R' as u32, 3);
const RNDRESEEDCRNG: libc::Ioctl = libc::_IO(b'R' as u32, 7);

/// The files are opened at boot, so that a clone only has to write them.
pub struct Identity {
    /// The last that it was given.
    name: Option<String>,
    hostname: Provided,
    hosts: Provided,
    random: File,
    hwrng: Option<File>,
}

impl Identity {
    pub fn open(disk: &File) -> Result<Self> {
        let random = File::open("/dev/urandom")?;
        let hwrng = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/hwrng").ok();
        Ok(Self {
            name: None,
            hostname: Provided::open(disk, "hostname")?,
            hosts: Provided::open(disk, "hosts")?,
            random,
            hwrng,
        })
    }

    /// For when the user may have replaced them.
    pub fn reopen_files(&mut self) {
        self.hostname.reopen();
        self.hosts.reopen();
    }

    pub fn assume(&mut self, name: &str, seed: [u8; 32]) -> Result<()> {
        self.reseed(seed).context("cannot reseed the kernel's generator")?;
        // The entropy device's driver keeps 64 bytes in hand, which every clone would hand out. A read that succeeds
        // sleeps for up to two ticks if another task wants the CPU. One with nowhere to put the bytes takes them too.
        if let Some(hwrng) = &self.hwrng {
            // SAFETY: nothing is mapped at address 0, so the call fails with no memory written.
            unsafe { libc::syscall(libc::SYS_read, hwrng.as_raw_fd(), 0usize, 64usize) };
        }
        let old = self.name.replace(name.into());
        if old.as_deref() == Some(name) {
            return Ok(());
        }
        rustix::system::sethostname(name.as_bytes())?;
        let hosts = format!("127.0.0.1\tlocalhost\n::1\tlocalhost\n{OWN_NAME_ADDRESS}\t{name}\n");
        for (file, text) in [(&self.hostname, format!("{name}\n")), (&self.hosts, hosts)] {
            if let Some(old) = &old {
                file.rename(old.as_bytes(), name.as_bytes());
                continue;
            }
            // The disk of a saved template has the id of the sandbox that was saved.
            if let Some(old) = earlier_id(&file.text()) {
                file.rename(old, name.as_bytes());
            }
            file.fill(&text)?;
        }
        Ok(())
    }

    /// Mixing the seed in is not enough: the generator would go on with its cloned key for a minute.
    fn reseed(&self, seed: [u8; 32]) -> io::Result<()> {
        #[repr(C)]
        struct PoolInfo {
            bits: i32,
            bytes: i32,
            seed: [u8; 32],
        }
        let fd = self.random.as_raw_fd();
        let info = PoolInfo { bits: 256, bytes: 32, seed };
        // SAFETY: the first request reads `info`, whose length field is true; the second takes nothing.
        let failed =
            unsafe { libc::ioctl(fd, RNDADDENTROPY, &info) < 0 || libc::ioctl(fd, RNDRESEEDCRNG) < 0 };
        if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}
