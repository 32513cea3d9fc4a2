//! The devices as a driver sees them, honest or not.

use super::balloon::Balloon;
use super::block::Block;
use super::driver::*;
use super::entropy::Entropy;
use super::vsock::{Link, Vsock};
use super::*;
use zerocopy::IntoBytes;

/// Returns the status byte.
fn disk_request(driver: &Driver<Block>, write: bool, sector: u64, length: u32) -> u8 {
    offer_disk_request(driver, write, sector, length);
    assert!(driver.device.serve_one());
    driver.peek::<1>(DATA + 16)[0]
}

fn offer_disk_request(driver: &Driver<Block>, write: bool, sector: u64, length: u32) {
    driver.poke(DATA, [u64::from(write), sector].as_bytes());
    let direction = if write { 0 } else { WRITE };
    driver.offer(
        0,
        &[(DATA, 16, NEXT, 1), (DATA + 512, length, NEXT | direction, 2), (DATA + 16, 1, WRITE, 0)],
    );
}

fn disk_over(file: std::fs::File) -> (Driver<Block>, std::sync::Arc<crate::room::Room>) {
    let room = std::sync::Arc::<crate::room::Room>::default();
    let mut block = Block::new(false, room.clone());
    block.attach(file).unwrap();
    (Driver::new(block), room)
}

#[test]
fn a_write_waits_for_room_unless_its_guest_is_being_brought_to_rest() {
    let file = crate::memfd::file(&[7; 4096]);
    let (driver, room) = disk_over(file.try_clone().unwrap());
    let first_byte = || {
        let mut byte = [9];
        std::os::unix::fs::FileExt::read_exact_at(&file, &mut byte, 0).unwrap();
        byte[0]
    };
    room.set_floor(u64::MAX);
    driver.poke(DATA + 512, &[1; 512]);
    offer_disk_request(&driver, true, 0, 512);
    assert!(!driver.device.serve_one() && !driver.device.serve_one());
    assert_eq!(first_byte(), 7);

    room.set_allowance(1 << 20);
    assert!(driver.device.serve_one());
    assert_eq!(first_byte(), 1);
    assert!(room.allowance() < 1 << 20 && room.failure().is_none());
}

#[test]
fn a_write_that_the_host_fails_is_never_answered_and_ends_the_vm() {
    let file = crate::memfd::file(&[7; 4096]);
    let read_only = std::fs::File::open(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap();
    let (driver, room) = disk_over(read_only);
    offer_disk_request(&driver, true, 0, 512);
    assert!(!driver.device.serve_one());
    assert!(room.failure().unwrap().contains("could not write"));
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
fn only_whole_reported_pages_are_discarded() {
    let driver = Driver::new(Balloon::default());
    driver.poke(DATA, &[7; 0x4000]);
    driver.offer(2, &[(DATA, 0x1fff, WRITE | NEXT, 1), (DATA + 0x2001, 0x1000, WRITE, 0)]);
    assert!(driver.device.serve_one());
    assert_eq!([0xfff, 0x1000, 0x2001, 0x3000].map(|at| driver.peek::<1>(DATA + at)[0]), [0, 7, 7, 7]);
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

#[test]
fn a_frame_waits_for_enough_buffers_and_then_arrives_whole() {
    let (driver, wire) = network();
    let used = || u16::from_le_bytes(driver.peek(u64::from(table(0)) + 0x2002));
    wire.send(&[7; 100]).unwrap();
    driver.offer(0, &[(DATA, 64, WRITE, 0)]);
    driver.device.exchange();
    assert_eq!(used(), 0);
    // The second entry of the available ring names the second descriptor.
    driver.poke(u64::from(table(0)) + 0x1006, &[1, 0]);
    driver.offer(0, &[(DATA, 64, WRITE, 0), (DATA + 64, 64, WRITE, 0)]);
    driver.device.exchange();
    assert_eq!((used(), driver.peek(DATA + 10), driver.peek(DATA + 99)), (2, [2, 0, 7], [7, 0]));
    assert_eq!(driver.peek::<16>(u64::from(table(0)) + 0x2004), [0u32, 64, 1, 36].as_bytes());
}

#[test]
fn the_guest_is_interrupted_for_whichever_buffer_of_a_batch_it_awaits() {
    for awaited in 0..8u8 {
        let (driver, wire) = network();
        driver.set(VIRTIO_MMIO_STATUS, 0);
        driver.set(VIRTIO_MMIO_DRIVER_FEATURES, 1 << virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX);
        driver.configure();
        driver.set(VIRTIO_MMIO_STATUS, 0xf);
        // `used_event` follows the 16 entries of the available ring.
        driver.poke(u64::from(table(0)) + 0x1024, &[awaited, 0]);
        (0..8).for_each(|_| driver.offer(0, &[(DATA, 64, WRITE, 0)]));
        for buffers in [1, 2, 3] {
            wire.send(&vec![7; 64 * buffers]).unwrap();
        }
        driver.device.exchange();
        assert_eq!(driver.interrupts.try_recv().is_ok(), awaited < 6, "buffer {awaited}");
    }
}

#[test]
fn a_frame_leaves_in_one_piece_unless_it_is_too_long() {
    let (driver, wire) = network();
    driver.offer(1, &[(DATA, 0x1_1000, 0, 0)]);
    driver.device.exchange();
    driver.offer(1, &[(DATA, 12, NEXT, 1), (DATA + 100, 50, 0, 0)]);
    driver.device.exchange();
    assert_eq!(wire.recv(&mut [0; 100]).unwrap(), 62);
}

#[test]
fn a_frame_of_tiny_segments_counts_with_all_their_headers() {
    let (driver, _wire) = network();
    driver.poke(DATA, &[1, 1, 54, 0, 1, 0]);
    driver.offer(1, &[(DATA, 1012, 0, 0)]);
    driver.device.exchange();
    assert_eq!(driver.device.with_device(|net| net.traffic().written), 67_000);
}
