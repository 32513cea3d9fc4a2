//! What sets a clone apart from its siblings: its name, its random numbers and its clock.

use anyhow::{Context, Result};
use rustix::time::{ClockId, Timespec, clock_settime};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::time::Duration;

const RNDADDENTROPY: libc::Ioctl = libc::_IOW::<[i32; 2]>(b'R' as u32, 3);
const RNDRESEEDCRNG: libc::Ioctl = libc::_IO(b'R' as u32, 7);

/// The files are opened at boot, so that a clone only has to write them.
pub struct Identity {
    /// The last that it was given.
    name: Option<String>,
    hostname: File,
    hosts: File,
    random: File,
    hwrng: Option<File>,
}

impl Identity {
    pub fn open() -> Result<Self> {
        // As in Docker, the image's own versions of these files give way.
        let replace = |path: &str| {
            let _ = fs::remove_file(path);
            File::options()
                .read(true)
                .write(true)
                .create_new(true)
                .open(path)
                .with_context(|| format!("cannot create {path}"))
        };
        fs::create_dir_all("/etc").context("the image's /etc is not a folder")?;
        let random = File::open("/dev/urandom")?;
        let hwrng = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/hwrng").ok();
        Ok(Self {
            name: None,
            hostname: replace("/etc/hostname")?,
            hosts: replace("/etc/hosts")?,
            random,
            hwrng,
        })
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
        let hosts = format!("127.0.0.1\tlocalhost\n::1\tlocalhost\n127.0.1.1\t{name}\n");
        for (file, text) in [(&self.hostname, format!("{name}\n")), (&self.hosts, hosts)] {
            match &old {
                None => file.write_all_at(text.as_bytes(), 0)?,
                // What a tenant has made of these files is no reason to fail its fork.
                Some(old) => _ = rename_in(file, old, name),
            }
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
        let (fd, info) = (self.random.as_raw_fd(), PoolInfo { bits: 256, bytes: 32, seed });
        // SAFETY: the first request reads `info`, whose length field is true; the second takes nothing.
        let failed =
            unsafe { libc::ioctl(fd, RNDADDENTROPY, &info) < 0 || libc::ioctl(fd, RNDRESEEDCRNG) < 0 };
        if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}

/// Keeps whatever else the file has come to hold, up to 1 MiB.
fn rename_in(file: &File, old: &str, new: &str) -> Result<()> {
    let mut bytes = vec![0; usize::try_from(file.metadata()?.len())?.min(1 << 20)];
    file.read_exact_at(&mut bytes, 0)?;
    anyhow::ensure!(old.len() == new.len(), "ids have one length");
    Ok(file.write_all_at(str::from_utf8(&bytes)?.replace(old, new).as_bytes(), 0)?)
}

pub fn set_clock(unix_nanos: u64) -> Result<()> {
    let time = Timespec::try_from(Duration::from_nanos(unix_nanos))?;
    clock_settime(ClockId::Realtime, time).context("cannot set the clock")
}
