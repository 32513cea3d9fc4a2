//! The devices as a driver sees them, honest or not. No KVM is involved.

use super::block::Block;
use super::entropy::Entropy;
use super::vsock::{Header, Link, Vsock};
use super::*;
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use std::fs::File;
use std::os::unix::fs::FileExt;
use vm_memory::{Bytes, GuestAddress};
use zerocopy::{FromZeros, IntoBytes};

const MEMORY: usize = 0x4_0000;
const SIZE: u16 = 16;
const DATA: u64 = 0x2_0000;
const NEXT: u16 = 1;
const WRITE: u16 = 2;
const NEEDS_RESET: u32 = 0x40;

struct Driver<D> {
    device: Virtio<D>,
}

/// A queue's descriptor table. Its available and used rings follow, a page apart.
fn table(queue: u32) -> u32 {
    0x1000 + queue * 0x3000
}

impl<D: Device> Driver<D> {
    fn new(device: D) -> Self {
        let memory = Box::leak(Box::new(Memory::from_ranges(&[(GuestAddress(0), MEMORY)]).unwrap()));
        let driver = Self { device: Virtio::new(device, memory).unwrap() };
        driver.device.set_running(true);
        driver.set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, 1);
        driver.set(VIRTIO_MMIO_DRIVER_FEATURES, 1);
        for queue in 0..u32::try_from(D::QUEUES).unwrap() {
            driver.set(VIRTIO_MMIO_QUEUE_SEL, queue);
            driver.set(VIRTIO_MMIO_QUEUE_NUM, SIZE.into());
            driver.set(VIRTIO_MMIO_QUEUE_DESC_LOW, table(queue));
            driver.set(VIRTIO_MMIO_QUEUE_AVAIL_LOW, table(queue) + 0x1000);
            driver.set(VIRTIO_MMIO_QUEUE_USED_LOW, table(queue) + 0x2000);
            driver.set(VIRTIO_MMIO_QUEUE_READY, 1);
        }
        driver.set(VIRTIO_MMIO_STATUS, 0xf);
        driver
    }

    fn set(&self, register: u32, value: u32) {
        self.device.write(register.into(), &value.to_le_bytes());
    }

    fn status(&self) -> u32 {
        let mut word = [0; 4];
        self.device.read(VIRTIO_MMIO_STATUS.into(), &mut word);
        u32::from_le_bytes(word)
    }

    fn poke(&self, address: u64, bytes: &[u8]) {
        self.device.memory.write_slice(bytes, GuestAddress(address)).unwrap();
    }

    fn peek<const N: usize>(&self, address: u64) -> [u8; N] {
        let mut bytes = [0; N];
        self.device.memory.read_slice(&mut bytes, GuestAddress(address)).unwrap();
        bytes
    }

    /// Offers descriptors of (address, length, flags, next) with the first as the head.
    fn offer(&self, queue: u32, descriptors: &[(u64, u32, u16, u16)]) {
        let table = u64::from(table(queue));
        for (at, (address, length, flags, next)) in (table..).step_by(16).zip(descriptors) {
            let fields = [address.as_bytes(), length.as_bytes(), flags.as_bytes(), next.as_bytes()];
            self.poke(at, &fields.concat());
        }
        let index = u16::from_le_bytes(self.peek(table + 0x1002));
        self.poke(table + 0x1002, &index.wrapping_add(1).to_le_bytes());
    }
}

fn disk(read_only: bool) -> (Driver<Block>, File) {
    let (mut block, file) = (Block::new(read_only), tempfile::tempfile().unwrap());
    file.write_all_at(&[7; 4096], 0).unwrap();
    block.attach(file.try_clone().unwrap()).unwrap();
    (Driver::new(block), file)
}

/// Returns the status byte.
fn disk_request(driver: &Driver<Block>, write: bool, sector: u64, length: u32) -> u8 {
    driver.poke(DATA, [u64::from(write), sector].as_bytes());
    let direction = if write { 0 } else { WRITE };
    driver.offer(
        0,
        &[(DATA, 16, NEXT, 1), (DATA + 512, length, NEXT | direction, 2), (DATA + 16, 1, WRITE, 0)],
    );
    assert!(driver.device.serve_one());
    driver.peek::<1>(DATA + 16)[0]
}

fn send_packet(
    driver: &Driver<Vsock>,
    op: u16,
    guest_port: u32,
    payload: &[u8],
    credit: u32,
) -> (Link, Vec<u8>) {
    let length = u32::try_from(payload.len()).unwrap();
    let header = Header {
        src_cid: 3.into(),
        dst_cid: 2.into(),
        src_port: guest_port.into(),
        dst_port: 1.into(),
        len: length.into(),
        kind: 1.into(),
        op: op.into(),
        buf_alloc: credit.into(),
        ..Header::new_zeroed()
    };
    driver.poke(DATA, &[header.as_bytes(), payload].concat());
    driver.offer(1, &[(DATA, 44 + length, 0, 0)]);
    let mut received = Vec::new();
    (driver.device.receive(&mut received), received)
}

#[test]
fn a_disk_moves_bytes_within_its_size_only() {
    let (driver, file) = disk(false);
    assert_eq!(disk_request(&driver, true, 7, 512), 0);
    assert_eq!(disk_request(&driver, false, 6, 1024), 0);
    assert_eq!(driver.peek(DATA + 1023), [7, 0]);
    for (sector, length) in [(8, 512), (7, 1024), (u64::MAX, 512), (1 << 55, 512), (0, 100)] {
        assert_eq!(disk_request(&driver, true, sector, length), 1);
    }
    assert_eq!(file.metadata().unwrap().len(), 4096);
    assert_eq!(disk_request(&disk(true).0, true, 0, 512), 1);
}

#[test]
fn a_looping_or_stray_chain_stops_the_device() {
    for descriptor in
        [(DATA, 16, NEXT, 0), (DATA, 16, NEXT, 999), (1 << 40, 16, 0, 0), (DATA, u32::MAX, WRITE, 0)]
    {
        let (driver, _) = disk(false);
        driver.offer(0, &[descriptor]);
        assert!(!driver.device.serve_one());
        assert_ne!(driver.status() & NEEDS_RESET, 0);
    }
}

#[test]
fn a_stopped_device_leaves_requests_for_later() {
    let driver = Driver::new(Entropy);
    driver.device.set_running(false);
    driver.offer(0, &[(DATA, 0x1_0000, WRITE, 0)]);
    assert!(!driver.device.serve_one());
    driver.device.set_running(true);
    assert!(driver.device.serve_one());
    assert_ne!(driver.peek(DATA), [0; 32]);
    assert_eq!(driver.peek(DATA + 4096), [0; 32]);
}

#[test]
fn vsock_keeps_one_stream_and_honours_its_credit() {
    let driver = Driver::new(Vsock::new(1));
    assert_eq!(send_packet(&driver, 1, 50, b"", 3), (Link::Connected, vec![]));
    assert_eq!(send_packet(&driver, 5, 50, b"agent", 3).1, b"agent");
    for stranger in 100..1000 {
        assert_eq!(send_packet(&driver, 5, stranger, b"stranger", 99), (Link::Connected, vec![]));
    }
    assert_eq!(driver.device.with_device(|vsock| vsock.waiting_replies()), 256);
    for _ in 0..257 {
        driver.offer(0, &[(DATA + 0x1000, 4096, WRITE, 0)]);
        driver.device.receive(&mut Vec::new());
    }
    assert_eq!(driver.device.send(b"hello"), 2);
    assert_eq!(&driver.peek(DATA + 0x1000 + 44), b"hel\0");
    assert_eq!(send_packet(&driver, 4, 50, b"", 3).0, Link::Closed);
    assert_eq!(send_packet(&driver, 1, 51, b"", 3).0, Link::Closed);
}

#[derive(Clone, Debug)]
enum Move {
    Register(u32, u32),
    Offer(u32, Vec<(u64, u32, u16, u16)>),
    Scribble(u64, Vec<u8>),
}

fn moves() -> impl Strategy<Value = Vec<Move>> {
    let address = prop_oneof![4 => Just(DATA), 4 => 0..MEMORY as u64, 1 => any::<u64>()];
    let length = prop_oneof![4 => 0..64u32, 4 => (0..9u32).prop_map(|n| n * 512), 1 => any::<u32>()];
    let descriptor = (address, length, 0..8u16, 0..6u16);
    let scribbled = prop_oneof![DATA..DATA + 44, (1..10u64).prop_map(|page| page * 0x1000)];
    let one = prop_oneof![
        1 => ((0..0x48u32).prop_map(|n| n * 4), prop_oneof![0..20u32, any::<u32>()]).prop_map(|(r, v)| Move::Register(r, v)),
        4 => (0..2u32, vec(descriptor, 1..6)).prop_map(|(queue, chain)| Move::Offer(queue, chain)),
        2 => (scribbled, vec(prop_oneof![0..8u8, any::<u8>()], 1..48)).prop_map(|(at, bytes)| Move::Scribble(at, bytes)),
    ];
    vec(one, 1..12)
}

fn play<D: Device>(driver: &Driver<D>, moves: &[Move], mut serve: impl FnMut()) {
    for step in moves {
        match step {
            Move::Register(register, value) => {
                driver.set(*register, *value);
                driver.device.read((*register).into(), &mut [0; 8][..*value as usize % 9]);
            }
            Move::Offer(queue, chain) => driver.offer(*queue, chain),
            Move::Scribble(address, bytes) => driver.poke(*address, bytes),
        }
        serve();
    }
    driver.set(VIRTIO_MMIO_STATUS, 0);
    assert_eq!(driver.status(), 0);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_guest_crashes_a_device_or_grows_what_it_holds(moves in moves()) {
        let (driver, file) = disk(false);
        play(&driver, &moves, || _ = driver.device.serve_one());
        prop_assert_eq!(file.metadata().unwrap().len(), 4096);

        let driver = Driver::new(Entropy);
        play(&driver, &moves, || _ = driver.device.serve_one());

        let driver = Driver::new(Vsock::new(1));
        send_packet(&driver, 1, 50, b"", 1000);
        play(&driver, &moves, || {
            let mut received = Vec::new();
            driver.device.send(b"ping");
            driver.device.receive(&mut received);
            assert!(received.len() <= 320 << 10);
        });
    }
}
