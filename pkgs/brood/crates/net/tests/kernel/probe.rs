//! Sends a datagram from a tap, as its guest would, and tells from the answer what the filter did.

use super::host::{Guest, wait_until_readable};
use brood_wire::net::{GUEST_MAC, TAP_MAC};
use std::net::Ipv4Addr;

const VIRTIO_HEADER: [u8; 12] = [0; 12];
const IP_START: usize = VIRTIO_HEADER.len() + 14;
const IPV4: [u8; 2] = [8, 0];
const ICMP: u8 = 1;
const UDP: u8 = 17;
/// The type and code of an ICMP message: from the host, and from the filter.
const PORT_UNREACHABLE: [u8; 2] = [3, 3];
const PROHIBITED: [u8; 2] = [3, 13];

/// Each `port` makes a connection of its own.
pub fn send(guest: &Guest, port: u16, to: Ipv4Addr) {
    let start = [0x45, 0, 0, 28, 0, 0, 0, 0, 64, UDP, 0, 0];
    let mut header = [&start[..], &guest.address.octets(), &to.octets()].concat();
    let sum = checksum(&header);
    header[10..12].copy_from_slice(&sum.to_be_bytes());
    let datagram = [port, 9, 8, 0].map(u16::to_be_bytes).concat();
    let frame = [&VIRTIO_HEADER[..], &TAP_MAC, &GUEST_MAC, &IPV4, &header, &datagram].concat();
    rustix::io::write(&guest.tap, &frame).unwrap();
}

/// Whether the datagram got through to the host, and its answer got back.
pub fn reaches(guest: &Guest, port: u16, to: Ipv4Addr) -> bool {
    send(guest, port, to);
    let packet = receive(guest);
    assert_eq!(packet[9], ICMP);
    match [packet[20], packet[21]] {
        PORT_UNREACHABLE => true,
        PROHIBITED => false,
        other => panic!("an answer of the type and code {other:?}"),
    }
}

/// The next IP packet.
pub fn receive(guest: &Guest) -> Vec<u8> {
    let mut frame = [0; 256];
    wait_until_readable(&guest.tap);
    let length = rustix::io::read(&guest.tap, &mut frame).unwrap();
    frame[IP_START..length].to_vec()
}

fn checksum(bytes: &[u8]) -> u16 {
    !bytes.as_chunks().0.iter().fold(0u16, |sum, &word| {
        let (sum, carried) = sum.overflowing_add(u16::from_be_bytes(word));
        sum + u16::from(carried)
    })
}
