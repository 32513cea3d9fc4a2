//! From the initramfs to the sandbox's root: the image, with the writable disk laid over it.

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount_move};
use rustix::net::{AddressFamily, SocketType, socket};
use rustix::process::{Resource, Rlimit, chroot, setrlimit};
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};
use std::ffi::CStr;
use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;

pub fn prepare() -> Result<()> {
    enter_root()?;
    mount_kernel_file_systems()?;
    raise_loopback().context("cannot bring up loopback")?;
    // Without ACPI, powering off only halts the vCPUs, and the sandbox would hang unnoticed.
    remove_capability_from_bounding_set(CapabilitySet::SYS_BOOT)?;
    outrank_commands().context("cannot raise the agent's priority")?;
    // The kernel's 1024 is too few for servers, and for the agent's own pipes.
    Ok(setrlimit(Resource::Nofile, Rlimit { current: Some(1 << 16), maximum: Some(1 << 20) })?)
}

/// A timeout has to strike even when thousands of processes want the CPU. Children start at nice 0.
fn outrank_commands() -> std::io::Result<()> {
    let (policy, parameters) =
        (libc::SCHED_OTHER | libc::SCHED_RESET_ON_FORK, libc::sched_param { sched_priority: 0 });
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

fn enter_root() -> Result<()> {
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::empty(), c"")?;
    mount("/dev/vda", "/image", "erofs", MountFlags::RDONLY, c"")?;
    // Both options stop background writes, which would run again in every clone.
    mount("/dev/vdb", "/disk", "ext4", MountFlags::NOATIME, c"noinit_itable,no_prefetch_block_bitmaps")?;
    fs::create_dir_all("/disk/upper")?;
    fs::create_dir_all("/disk/work")?;

    let layers = c"lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work,index=on";
    mount("overlay", "/root", "overlay", MountFlags::NOATIME, layers)?;
    std::env::set_current_dir("/root")?;
    mount_move(".", "/")?;
    chroot(".")?;
    Ok(std::env::set_current_dir("/")?)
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
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
    }
    Ok(())
}

fn raise_loopback() -> Result<()> {
    let socket = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP.try_into()? },
    };
    request.ifr_name[..2].copy_from_slice(&b"lo".map(u8::cast_signed));
    // SAFETY: this request reads one `ifreq`, which outlives the call.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request) };
    if result < 0 { Err(std::io::Error::last_os_error().into()) } else { Ok(()) }
}

/// Waits until the serial port has sent what was written to it.
pub fn flush_console() {
    // SAFETY: the call takes no memory.
    unsafe { libc::tcdrain(libc::STDERR_FILENO) };
}
