//! Taps. Each takes one descriptor at a time, so being able to attach shows that its worker has gone.

use crate::layout::{LINK_MTU, Slot, mac};
use crate::tools::ip;
use anyhow::{Context, Result};
use brood_wire::net::{GUEST_MAC, TAP_MAC};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

const VIRTIO_HEADER: libc::c_int = 12;
/// Packets that wait for a guest. Further ones are dropped.
const QUEUE: u32 = 512;

pub struct Tap {
    pub slot: Slot,
    pub fd: OwnedFd,
    /// A tap is made persistent only once it is configured, so a crash leaves none half made.
    is_persistent: bool,
}

/// `struct ifreq`, as the tun driver uses it.
#[repr(C, align(8))]
#[derive(Default)]
struct Request {
    name: [u8; libc::IFNAMSIZ],
    flags: u16,
    unused: [u8; 22],
}

const _: () = assert!(size_of::<Request>() == size_of::<libc::ifreq>());

/// Attaches to those of the slots' taps that nobody holds, and makes those that are missing.
pub fn attach_free(slots: impl IntoIterator<Item = Slot>) -> Result<Vec<Tap>> {
    let mut taps = Vec::new();
    let mut fd = open()?;
    for slot in slots {
        match attach(&fd, slot) {
            Ok(is_persistent) => {
                taps.push(Tap { slot, fd: std::mem::replace(&mut fd, open()?), is_persistent })
            }
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {}
            Err(error) => return Err(error).with_context(|| format!("cannot attach to {}", slot.name())),
        }
    }
    configure(&Vec::from_iter(taps.iter().filter(|tap| !tap.is_persistent))).context("cannot set up taps")?;
    Ok(taps)
}

fn open() -> Result<OwnedFd> {
    rustix::fs::open("/dev/net/tun", OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
        .context("cannot open /dev/net/tun; is the module tun loaded?")
}

/// Says whether the tap is persistent.
fn attach(fd: &OwnedFd, slot: Slot) -> io::Result<bool> {
    const FLAGS: libc::c_int = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR;
    let mut request = Request { flags: FLAGS.try_into().expect("the flags fit"), ..Request::default() };
    let name = slot.name();
    let fd = fd.as_raw_fd();
    let header = VIRTIO_HEADER;
    request.name[..name.len()].copy_from_slice(name.as_bytes());
    // SAFETY: the first two read and write an ifreq, the third reads an int, and the last takes a plain number.
    unsafe {
        check(libc::ioctl(fd, libc::TUNSETIFF, &raw mut request))?;
        check(libc::ioctl(fd, libc::TUNGETIFF, &raw mut request))?;
        check(libc::ioctl(fd, libc::TUNSETVNETHDRSZ, &raw const header))?;
        check(libc::ioctl(
            fd,
            libc::TUNSETOFFLOAD,
            libc::c_ulong::from(libc::TUN_F_CSUM | libc::TUN_F_TSO4),
        ))?;
    }
    Ok(libc::c_int::from(request.flags) & libc::IFF_PERSIST != 0)
}

fn configure(taps: &[&Tap]) -> Result<()> {
    if taps.is_empty() {
        return Ok(());
    }
    let tap_mac = mac(TAP_MAC);
    let guest_mac = mac(GUEST_MAC);
    ip(&String::from_iter(taps.iter().map(|tap| {
        let name = tap.slot.name();
        let address = tap.slot.address();
        format!(
            "link set {name} address {tap_mac} mtu {LINK_MTU} txqueuelen {QUEUE} up
             route replace {address}/32 dev {name}
             neighbour replace {address} lladdr {guest_mac} dev {name} nud permanent\n"
        )
    })))?;
    for tap in taps {
        // SAFETY: it takes a plain number.
        check(unsafe { libc::ioctl(tap.fd.as_raw_fd(), libc::TUNSETPERSIST, libc::c_ulong::from(true)) })?;
    }
    Ok(())
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

impl Tap {
    #[cfg(test)]
    pub fn stand_in(slot: Slot) -> Self {
        Self { slot, fd: tempfile::tempfile().unwrap().into(), is_persistent: true }
    }

    /// Discards the packets that came for an earlier guest.
    pub fn drain(&self) -> Result<()> {
        loop {
            match rustix::io::read(&self.fd, &mut [0; 64]) {
                Ok(_) => {}
                Err(Errno::AGAIN) => return Ok(()),
                Err(error) => return Err(error).with_context(|| format!("cannot read {}", self.slot.name())),
            }
        }
    }
}
