//! From the initramfs to the sandbox's root: the image, with the writable disk laid over it.

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount_move};

use rustix::process::{Resource, Rlimit, chroot, setrlimit};
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};
use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{PermissionsExt, symlink};

/// Returns the root folder of the writable disk, to which no path leads any more.
pub fn prepare() -> Result<File> {
    let disk = enter_root()?;
    mount_kernel_file_systems()?;
    open_up_defaults()?;
    // Without ACPI, powering off only halts the vCPUs, and the sandbox would hang unnoticed.
    remove_capability_from_bounding_set(CapabilitySet::SYS_BOOT)?;
    outrank_commands().context("cannot raise the agent's priority")?;
    // The kernel's 1024 is too few for servers, and for the agent's own pipes.
    setrlimit(Resource::Nofile, Rlimit { current: Some(1 << 16), maximum: Some(1 << 20) })?;
    Ok(disk)
}

/// What udev and sysctl.d do on an ordinary system.
fn open_up_defaults() -> Result<()> {
    // The kernel's default goes by the memory, from 8,192 up to this. Dev servers watch each folder of a project.
    let watches = fs::write("/proc/sys/fs/inotify/max_user_watches", "1048576");
    // The kernel still decides who may mount, so that `user` needs fusermount or a namespace.
    let fuse = fs::set_permissions("/dev/fuse", Permissions::from_mode(0o666));
    for outcome in [watches, fuse] {
        match outcome {
            // An operator's own kernel may lack the feature.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            other => other.context("cannot change the kernel's defaults")?,
        }
    }
    Ok(())
}

/// A timeout has to strike even when thousands of processes want the CPU. Children start at nice 0.
fn outrank_commands() -> std::io::Result<()> {
    let policy = libc::SCHED_OTHER | libc::SCHED_RESET_ON_FORK;
    let parameters = libc::sched_param { sched_priority: 0 };
    // SAFETY: the call reads one live local.
    if unsafe { libc::sched_setscheduler(0, policy, &parameters) } < 0 {
        return Err(std::io::Error::last_os_error());
    }
    Ok(rustix::process::setpriority_process(None, -20)?)
}

fn mount(source: &str, target: &str, kind: &str, flags: MountFlags, options: &CStr) -> Result<()> {
    // An image may lack the folder, or have a file or a link in its place.
    if fs::create_dir(target).is_err() && !fs::symlink_metadata(target)?.is_dir() {
        fs::remove_file(target)?;
        fs::create_dir(target)?;
    }
    rustix::mount::mount(source, target, kind, flags, options)
        .with_context(|| format!("cannot mount {source} ({kind}) on {target}"))
}

fn enter_root() -> Result<File> {
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::empty(), c"")?;
    mount("/dev/vda", "/image", "erofs", MountFlags::RDONLY, c"")?;
    // Both options stop background writes, which would run again in every clone.
    mount("/dev/vdb", "/disk", "ext4", MountFlags::NOATIME, c"noinit_itable,no_prefetch_block_bitmaps")?;
    fs::create_dir_all("/disk/upper")?;
    fs::create_dir_all("/disk/work")?;
    let disk = File::open("/disk")?;

    let layers = c"lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work,index=on";
    mount("overlay", "/root", "overlay", MountFlags::NOATIME, layers)?;
    std::env::set_current_dir("/root")?;
    mount_move(".", "/")?;
    chroot(".")?;
    std::env::set_current_dir("/")?;
    Ok(disk)
}

fn mount_kernel_file_systems() -> Result<()> {
    let plain = MountFlags::NOSUID | MountFlags::NODEV;
    let inert = plain | MountFlags::NOEXEC;
    for (kind, target, flags, options) in [
        ("proc", "/proc", inert, c""),
        ("sysfs", "/sys", inert, c""),
        ("cgroup2", crate::cgroups::ROOT, inert, c""),
        ("devtmpfs", "/dev", MountFlags::NOSUID, c""),
        ("devpts", "/dev/pts", MountFlags::NOSUID | MountFlags::NOEXEC, c"gid=5,mode=620,ptmxmode=666"),
        ("tmpfs", "/dev/shm", plain, c"mode=1777"),
    ] {
        mount(kind, target, kind, flags, options)?;
    }
    Ok(link_descriptors()?)
}

/// Makes `/dev/fd`, `/dev/stdin` and the like.
pub fn link_descriptors() -> std::io::Result<()> {
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
    }
    Ok(())
}

/// Waits until the serial port has sent what was written to it.
pub fn flush_console() {
    // SAFETY: the call takes no memory.
    unsafe { libc::tcdrain(libc::STDERR_FILENO) };
}
