//! A stand-in for a guest's driver, for tests and fuzzing. No KVM is involved.

use super::block::Block;
use super::net::Net;
use super::vsock::{Header, Link, Vsock};
use super::*;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use vm_memory::{Bytes, GuestAddress};
use zerocopy::{FromZeros, IntoBytes};

pub const MEMORY: usize = 0x4_0000;
const SIZE: u16 = 16;
pub const DATA: u64 = 0x2_0000;
pub const NEXT: u16 = 1;
pub const WRITE: u16 = 2;
pub const NEEDS_RESET: u32 = 0x40;

pub struct Driver<D> {
    pub device: Virtio<D>,
    #[cfg(test)]
    pub interrupts: std::sync::mpsc::Receiver<()>,
}

/// A queue's descriptor table. Its available and used rings follow, a page apart.
pub fn table(queue: u32) -> u32 {
    0x1000 + queue * 0x3000
}

impl<D: Device> Driver<D> {
    /// A thread's drivers share one guest memory, which each new driver clears.
    pub fn new(device: D) -> Self {
        thread_local! {
            static GUEST: &'static Memory =
                Box::leak(Box::new(Memory::from_ranges(&[(GuestAddress(0), MEMORY)]).unwrap()));
        }
        let memory = GUEST.with(|memory| *memory);
        memory.write_slice(&vec![0; MEMORY], GuestAddress(0)).unwrap();
        let (raise, _interrupts) = std::sync::mpsc::sync_channel(1);
        let driver = Self {
            device: Virtio::new(device, memory, Box::new(move || _ = raise.try_send(()))).unwrap(),
            #[cfg(test)]
            interrupts: _interrupts,
        };
        driver.device.set_running(true);
        driver.configure();
        driver.set(VIRTIO_MMIO_STATUS, 0xf);
        driver
    }

    /// All of the set-up but saying that it is done.
    pub fn configure(&self) {
        self.set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, 1);
        self.set(VIRTIO_MMIO_DRIVER_FEATURES, 1);
        for queue in 0..u32::try_from(D::QUEUES).unwrap() {
            self.set(VIRTIO_MMIO_QUEUE_SEL, queue);
            self.set(VIRTIO_MMIO_QUEUE_NUM, SIZE.into());
            self.set(VIRTIO_MMIO_QUEUE_DESC_LOW, table(queue));
            self.set(VIRTIO_MMIO_QUEUE_AVAIL_LOW, table(queue) + 0x1000);
            self.set(VIRTIO_MMIO_QUEUE_USED_LOW, table(queue) + 0x2000);
            self.set(VIRTIO_MMIO_QUEUE_READY, 1);
        }
    }

    pub fn set(&self, register: u32, value: u32) {
        self.device.write(register.into(), &value.to_le_bytes());
    }

    pub fn status(&self) -> u32 {
        let mut word = [0; 4];
        self.device.read(VIRTIO_MMIO_STATUS.into(), &mut word);
        u32::from_le_bytes(word)
    }

    pub fn poke(&self, address: u64, bytes: &[u8]) {
        self.device.memory.write_slice(bytes, GuestAddress(address)).unwrap();
    }

    pub fn peek<const N: usize>(&self, address: u64) -> [u8; N] {
        let mut bytes = [0; N];
        self.device.memory.read_slice(&mut bytes, GuestAddress(address)).unwrap();
        bytes
    }

    /// Offers descriptors of (address, length, flags, next) with the first as the head.
    pub fn offer(&self, queue: u32, descriptors: &[(u64, u32, u16, u16)]) {
        let table = u64::from(table(queue));
        for (at, (address, length, flags, next)) in (table..).step_by(16).zip(descriptors) {
            let fields = [address.as_bytes(), length.as_bytes(), flags.as_bytes(), next.as_bytes()];
            self.poke(at, &fields.concat());
        }
        let index = u16::from_le_bytes(self.peek(table + 0x1002));
        self.poke(table + 0x1002, &index.wrapping_add(1).to_le_bytes());
    }
}

pub fn disk(read_only: bool) -> (Driver<Block>, File) {
    let mut block = Block::new(read_only, Default::default());
    let file = crate::memfd::file(&[7; 4096]);
    block.attach(file.try_clone().unwrap()).unwrap();
    (Driver::new(block), file)
}

pub(super) fn header(op: u16, guest_port: u32, credit: u32) -> Header {
    Header {
        src_cid: 3.into(),
        dst_cid: 2.into(),
        src_port: guest_port.into(),
        dst_port: 1.into(),
        kind: 1.into(),
        op: op.into(),
        buf_alloc: credit.into(),
        ..Header::new_zeroed()
    }
}

pub fn send_packet(
    driver: &Driver<Vsock>,
    op: u16,
    guest_port: u32,
    payload: &[u8],
    credit: u32,
) -> (Link, Vec<u8>) {
    let length = u32::try_from(payload.len()).unwrap();
    let header = Header { len: length.into(), ..header(op, guest_port, credit) };
    driver.poke(DATA, &[header.as_bytes(), payload].concat());
    driver.offer(1, &[(DATA, 44 + length, 0, 0)]);
    let mut received = Vec::new();
    (driver.device.receive(&mut received), received)
}

/// With the other end of its stand-in for a tap, which a thread's drivers share.
pub fn network() -> (Driver<Net>, &'static UnixDatagram) {
    thread_local! {
        static ENDS: &'static (UnixDatagram, UnixDatagram) = Box::leak(Box::new(UnixDatagram::pair().unwrap()));
    }
    let (tap, wire) = ENDS.with(|ends| *ends);
    let mut net = Net::new([2; 6]);
    for end in [tap, wire] {
        end.set_nonblocking(true).unwrap();
        while end.recv(&mut []).is_ok() {}
    }
    net.plug(tap.as_fd());
    (Driver::new(net), wire)
}
