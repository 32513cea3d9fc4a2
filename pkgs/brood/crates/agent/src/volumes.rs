//! Mounting volumes, and bringing every writable file system to rest.

use crate::tasks::{export, place::Placer, volume::is_new_volume};
use anyhow::{Context, Result};
use brood_wire::agent::{FIRST_SPARE_SLOT, Volume};
use rustix::mount::{MountFlags, mount};
use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

/// In a new volume until it has all its files, so that a copy that is cut off starts again.
const SEEDING: &str = ".brood-seeding";
const FIFREEZE: libc::Ioctl = libc::_IOWR::<i32>(b'X' as u32, 119);
const FITHAW: libc::Ioctl = libc::_IOWR::<i32>(b'X' as u32, 120);

/// Each one's root folder.
pub struct FileSystems {
    disk: File,
    volumes: Vec<File>,
}

impl FileSystems {
    pub fn new(disk: File) -> Self {
        Self { disk, volumes: Vec::new() }
    }

    pub fn mount(&mut self, volumes: Vec<Volume>) -> Result<()> {
        let mut found = Vec::new();
        for ((slot, letter), volume) in (FIRST_SPARE_SLOT..).zip('c'..).zip(volumes) {
            fs::write("/sys/bus/platform/drivers/virtio-mmio/bind", format!("virtio-mmio.{slot}"))
                .context("cannot find a volume's device")?;
            found.push((volume, format!("/dev/vd{letter}")));
        }
        // One may lie inside another.
        found.sort_by_key(|(volume, _)| Path::new(&volume.path).components().count());
        found.iter().try_for_each(|(volume, device)| {
            self.mount_one(volume, device)
                .with_context(|| format!("cannot mount a volume on {}", volume.path))
        })
    }

    fn mount_one(&mut self, Volume { path, read_only }: &Volume, device: &str) -> Result<()> {
        let covered = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(path).ok();
        fs::create_dir_all(path)?;
        if *read_only {
            return Ok(mount(device, path, "ext4", MountFlags::RDONLY, c"")?);
        }
        mount(device, path, "ext4", MountFlags::NOATIME, c"noinit_itable")?;
        let root = File::open(path)?;
        let mark = Path::new(path).join(SEEDING);
        if is_new_volume(path.as_ref())? {
            fs::rename(Path::new(path).join("lost+found"), &mark)?;
        }
        // As in Docker, a new volume takes after the folder that it covers, with its files. Over no folder it is open to
        // all, like /tmp.
        if mark.is_dir() {
            let about = covered.as_ref().map(File::metadata).transpose()?;
            let (uid, gid, mode) = about.map_or((0, 0, 0o1777), |it| (it.uid(), it.gid(), it.mode()));
            fchown(&root, Some(uid), Some(gid))?;
            root.set_permissions(Permissions::from_mode(mode))?;
            covered
                .map_or(Ok(()), |folder| seed(&folder, path.as_ref()))
                .context("cannot copy the files there")?;
            fs::remove_dir(mark)?;
        }
        self.volumes.push(root);
        Ok(())
    }

    /// It tries all of them, whichever fails.
    pub fn freeze(&self, disk: bool) -> std::io::Result<()> {
        let freeze = |root| match command(root, FIFREEZE) {
            // It is frozen already.
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => Ok(()),
            outcome => outcome,
        };
        self.volumes.iter().chain(disk.then_some(&self.disk)).map(freeze).fold(Ok(()), Result::and)
    }

    /// It fails only on a file system that is not frozen.
    pub fn thaw(&self) {
        self.volumes.iter().chain([&self.disk]).for_each(|root| _ = command(root, FITHAW));
    }
}

fn seed(covered: &File, volume: &Path) -> std::io::Result<()> {
    let from = format!("/proc/self/fd/{}", covered.as_raw_fd());
    let mut placer = Placer::default();
    export::walk(from.as_ref(), &[], &mut |item, bytes| placer.put(volume, item, bytes))?;
    placer.finish()
}

fn command(root: &File, request: libc::Ioctl) -> std::io::Result<()> {
    // SAFETY: neither request reads or writes memory.
    let status = unsafe { libc::ioctl(root.as_raw_fd(), request, 0) };
    if status < 0 { Err(std::io::Error::last_os_error()) } else { Ok(()) }
}
