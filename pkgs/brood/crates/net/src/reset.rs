//! Lets a guest know at once that a connection of its own has been cut.
//!
//! The filter answers a forbidden packet with a reset, but a program that waits for data sends none, and would
//! wait for ever. We cannot send the reset, since only the guest knows the sequence number that it must have.
//! So we send what a keep-alive does: an empty segment outside the window. The guest acknowledges that, and
//! the filter resets it.

use crate::conntrack::TCP;
use anyhow::{Context, Result};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, ipproto, sendto, socket_with};
use std::net::SocketAddrV4;
use std::os::fd::OwnedFd;

pub struct Resetter(OwnedFd);

impl Resetter {
    /// To be called in the namespace.
    pub fn open() -> Result<Self> {
        socket_with(AddressFamily::INET, SocketType::RAW, SocketFlags::CLOEXEC, Some(ipproto::RAW))
            .map(Self)
            .context("cannot open a raw socket; brood-net needs CAP_NET_RAW")
    }

    pub fn provoke(&self, protocol: u8, guest: SocketAddrV4, remote: SocketAddrV4) {
        if protocol != TCP {
            return;
        }
        // The connection is cut in any case, and the guest's next packet gets the reset.
        if let Err(error) = sendto(&self.0, &keep_alive(remote, guest), SendFlags::DONTWAIT, &guest) {
            eprintln!("cannot tell {guest} that its connection to {remote} is cut: {error}");
        }
    }
}

fn keep_alive(from: SocketAddrV4, to: SocketAddrV4) -> Vec<u8> {
    const ACK: u8 = 0x10;
    let addresses = [from.ip().octets(), to.ip().octets()].concat();
    let ports = [from.port().to_be_bytes(), to.port().to_be_bytes()].concat();
    let mut segment = [&ports[..], &[0; 8], &[5 << 4, ACK], &[0; 6]].concat();
    let sum = checksum(&[&addresses[..], &[0, TCP, 0, 20], &segment].concat());
    segment[16..18].copy_from_slice(&sum.to_be_bytes());
    // The kernel fills in the IP header's id and checksum.
    [&[0x45, 0, 0, 40, 0, 0, 0, 0, 64, TCP, 0, 0], &addresses[..], &segment].concat()
}

fn checksum(bytes: &[u8]) -> u16 {
    !bytes.as_chunks().0.iter().fold(0u16, |sum, &word| {
        let (sum, carried) = sum.overflowing_add(u16::from_be_bytes(word));
        sum + u16::from(carried)
    })
}
