//! A volume's flush, with the test's own thread in the place of the I/O thread.

use super::Port;
use super::block::Block;
use super::driver::*;
use crate::room::Room;
use crate::snapshot::Sections;
use std::io;
use std::sync::{Arc, mpsc};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_STATUS;
use zerocopy::IntoBytes;

const STATUS: u64 = DATA + 16;
const UNANSWERED: u8 = 0xff;

/// Each has a guest memory of its own, since it is made on a thread of its own.
fn driver_of(mut block: Block) -> Driver<Block> {
    block.attach(crate::memfd::file(&[7; 4096])).unwrap();
    std::thread::spawn(|| Driver::new(block)).join().unwrap()
}

fn volume(room: &Arc<Room>) -> Driver<Block> {
    driver_of(Block::volume(false, room.clone()))
}

/// Offers a request for the first sector, and says whether it succeeded at once.
fn request(driver: &Driver<Block>, kind: u32) -> bool {
    driver.poke(DATA, [u64::from(kind), 0].as_bytes());
    driver.poke(STATUS, &[UNANSWERED]);
    let direction = if kind == VIRTIO_BLK_T_IN { WRITE } else { 0 };
    let length = if kind == VIRTIO_BLK_T_FLUSH { 0 } else { 512 };
    driver.offer(0, &[(DATA, 16, NEXT, 1), (DATA + 512, length, NEXT | direction, 2), (STATUS, 1, WRITE, 0)]);
    is_answered(driver)
}

fn is_answered(driver: &Driver<Block>) -> bool {
    let served = driver.device.serve_one();
    assert_eq!(driver.peek(STATUS), [if served { 0 } else { UNANSWERED }]);
    served
}

/// Runs `meanwhile` while another thread is held up in the sync of the wanted flush, which then has this outcome.
fn during_flush(driver: &Driver<Block>, outcome: io::Result<()>, meanwhile: impl FnOnce()) {
    let device = &driver.device;
    std::thread::scope(|scope| {
        let (begin, begun) = mpsc::channel();
        let (release, released) = mpsc::channel::<()>();
        scope.spawn(move || {
            device.serve_flush(|_| {
                begin.send(()).unwrap();
                let _ = released.recv();
                outcome
            });
        });
        begun.recv().expect("no flush was wanted");
        meanwhile();
        drop(release);
    });
}

#[test]
fn other_disks_go_on_while_a_flush_is_held_up() {
    let room = Arc::default();
    let flushing = volume(&room);
    let others = [volume(&room), driver_of(Block::new(false, room.clone()))];
    assert!(!request(&flushing, VIRTIO_BLK_T_FLUSH));
    during_flush(&flushing, Ok(()), || {
        assert!(!is_answered(&flushing));
        for other in &others {
            assert!(request(other, VIRTIO_BLK_T_OUT));
            assert!(request(other, VIRTIO_BLK_T_IN));
        }
        // It forgets earlier kicks.
        flushing.device.kick().read().unwrap();
    });
    flushing.device.kick().read().expect("the I/O thread was not woken");
    assert!(is_answered(&flushing));
    assert_eq!(flushing.device.with_device(|block| block.traffic.requests), 1);
}

#[test]
fn a_flush_is_answered_only_by_a_sync_that_began_after_the_last_write() {
    let driver = volume(&Arc::default());
    assert!(!request(&driver, VIRTIO_BLK_T_FLUSH));
    during_flush(&driver, Ok(()), || {
        // Only a reset gets a write past the flush at the head of the queue.
        driver.set(VIRTIO_MMIO_STATUS, 0);
        driver.poke(table(0).into(), &[0; 0x3000]);
        driver.configure();
        driver.set(VIRTIO_MMIO_STATUS, 0xf);
        assert!(request(&driver, VIRTIO_BLK_T_OUT));
        assert!(!request(&driver, VIRTIO_BLK_T_FLUSH));
    });
    assert!(!is_answered(&driver));
    during_flush(&driver, Ok(()), || {});
    assert!(is_answered(&driver));

    assert!(request(&driver, VIRTIO_BLK_T_OUT));
    assert!(!request(&driver, VIRTIO_BLK_T_FLUSH));
}

#[test]
fn a_vm_that_is_saved_during_a_flush_flushes_again_when_it_is_restored() {
    let room = Arc::default();
    let driver = volume(&room);
    let mut sections = Sections::default();
    assert!(!request(&driver, VIRTIO_BLK_T_FLUSH));
    during_flush(&driver, Ok(()), || {
        driver.device.set_running(false);
        driver.device.save("volume0", &mut sections).unwrap();
    });
    assert!(!is_answered(&driver));

    let mut fresh = Block::volume(false, room);
    fresh.attach(crate::memfd::file(&[7; 4096])).unwrap();
    driver.device.replace(fresh);
    driver.device.restore("volume0", &sections).unwrap();
    driver.device.set_running(true);
    assert!(!is_answered(&driver));
    during_flush(&driver, Ok(()), || {});
    assert!(is_answered(&driver));
}

#[test]
fn a_failed_flush_is_never_answered_and_fails_a_save_that_overlaps_it() {
    let room = Arc::default();
    let driver = volume(&room);
    let device = &driver.device;
    assert!(!request(&driver, VIRTIO_BLK_T_FLUSH));
    std::thread::scope(|scope| {
        let mut saving = None;
        during_flush(&driver, Err(io::Error::other("a write was lost")), || {
            saving = Some(scope.spawn(|| device.with_device(|block| block.flush())));
        });
        let error = saving.unwrap().join().unwrap().unwrap_err();
        assert!(error.to_string().contains("a write was lost"));
    });
    assert!(!is_answered(&driver));
    assert!(room.failure().unwrap().contains("a write was lost"));
}

#[test]
fn a_read_only_volume_has_nothing_to_flush() {
    let driver = driver_of(Block::volume(true, Arc::default()));
    assert!(request(&driver, VIRTIO_BLK_T_FLUSH));
}
