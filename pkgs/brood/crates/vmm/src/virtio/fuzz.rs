//! A hostile driver, and what must hold of each device whatever it does.

use super::balloon::Balloon;
use super::driver::*;
use super::entropy::Entropy;
use super::vsock::{BUFFER, MAX_PAYLOAD, MAX_REPLIES, Vsock};
use super::*;
use brood_tape::Tape;
use std::io::read_to_string;
use zerocopy::IntoBytes;

/// Lets `prepare` at a working device, which says whether to go on, and then plays the rest of the tape
/// against it. Returns whether it went on, and whether the device still works.
pub fn with_any_device(tape: &mut Tape, prepare: impl FnOnce(&mut Tape, &dyn Port) -> bool) -> Option<bool> {
    match tape.below(6) {
        kind @ (0 | 1) => {
            let read_only = kind == 1;
            let (driver, file) = disk(read_only);
            let works = play(tape, &driver, prepare, || serve(&driver));
            assert_eq!(file.metadata().unwrap().len(), 4096);
            assert!(!read_only || read_to_string(file).unwrap().as_bytes() == [7; 4096]);
            works
        }
        2 => {
            let driver = Driver::new(Balloon::default());
            play(tape, &driver, prepare, || serve(&driver))
        }
        3 => {
            let driver = Driver::new(Entropy);
            play(tape, &driver, prepare, || serve(&driver))
        }
        4 => {
            let (driver, wire) = network();
            let frame = vec![7; tape.pick(&[60, 11, 1514, 9000])];
            play(tape, &driver, prepare, || {
                let _ = wire.send(&frame);
                driver.device.exchange();
            })
        }
        _ => {
            let driver = Driver::new(Vsock::new(1));
            send_packet(&driver, 1, 50, b"", 1000);
            play(tape, &driver, prepare, || {
                let waiting = || driver.device.with_device(|vsock| vsock.waiting_replies());
                let mut received = Vec::new();
                let before = waiting();
                driver.device.send(b"ping");
                driver.device.receive(&mut received);
                assert!(received.len() <= BUFFER as usize + MAX_PAYLOAD);
                assert!(waiting() <= MAX_REPLIES.max(before));
            })
        }
    }
}

fn serve<D: Responder>(driver: &Driver<D>) {
    let stopped = driver.status() & NEEDS_RESET != 0;
    assert!(!(driver.device.serve_one() && stopped), "a stopped device served a request");
}

fn saved(port: &dyn Port) -> Sections {
    let mut sections = Sections::default();
    port.save("it", &mut sections).unwrap();
    sections
}

fn play<D: Device>(
    tape: &mut Tape,
    driver: &Driver<D>,
    prepare: impl FnOnce(&mut Tape, &dyn Port) -> bool,
    serve: impl Fn(),
) -> Option<bool> {
    prepare(tape, &driver.device).then_some(())?;
    for _ in 0..=tape.below(32) {
        make_a_move(tape, driver);
        serve();
    }
    let works = driver.status() & NEEDS_RESET == 0;

    // A snapshot may be taken in any state that a guest can bring about, and nothing moves meanwhile.
    driver.device.set_running(false);
    let sections = saved(&driver.device);
    let queues = driver.peek::<0xa000>(0);
    driver.device.restore("it", &sections).unwrap();
    assert_eq!(saved(&driver.device), sections);
    serve();
    assert!(driver.peek(0) == queues, "a paused device wrote to its queues");

    driver.set(VIRTIO_MMIO_STATUS, 0);
    assert_eq!(driver.status(), 0);
    Some(works)
}

fn make_a_move<D: Device>(tape: &mut Tape, driver: &Driver<D>) {
    let queue = tape.pick(&[0, 1, 2]);
    match tape.below(12) {
        0 => {
            let offset = u64::from(tape.byte() % 0x48) * 4;
            let width = tape.pick(&[4, 4, 4, 0, 1, 2, 8]);
            driver.device.write(offset, &u64::from(tape.number()).to_le_bytes()[..width]);
            driver.device.read(offset + tape.pick(&[0, 1, 0xe00]), &mut [0; 8][..width]);
        }
        // Queues are fixed once the driver is ready, so only a new start reaches their registers.
        1 => {
            driver.set(VIRTIO_MMIO_STATUS, 0);
            driver.configure();
            driver.set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, 0);
            driver.set(VIRTIO_MMIO_DRIVER_FEATURES, tape.pick(&[0, 1, 2, 3]) << 28);
            driver.set(VIRTIO_MMIO_QUEUE_SEL, queue);
            driver.set(u32::from(tape.byte() % 0x2c) * 4, tape.number());
            driver.set(VIRTIO_MMIO_STATUS, 0xf);
        }
        2 => {
            let place = u64::from(table(queue)) + tape.pick(&[0, 0x1000, 0x2000]);
            let place = tape.pick(&[DATA, place]) + u64::from(tape.byte() % 48);
            driver.poke(place, &tape.bytes(32));
        }
        3..6 => {
            let chain: Vec<_> = (0..=tape.below(5)).map(|_| descriptor(tape)).collect();
            driver.offer(queue, &chain);
        }
        // A disk request, whose middle also suits the other devices.
        6..9 => {
            let kind = tape.pick(&[0, 1, 4]);
            let sector = u64::from(tape.number()) << tape.pick(&[0, 0, 32]);
            driver.poke(DATA, [kind, sector].as_bytes());
            let length = u32::from(tape.byte() % 10) * 512;
            let direction = if kind == 1 { 0 } else { WRITE };
            let middle = (DATA + 0x1000, length, NEXT | direction, 2);
            driver.offer(queue, &[(DATA, 16, NEXT, 1), middle, (DATA + 16, 1, WRITE, 0)]);
        }
        _ => {
            let mut header =
                header(tape.pick(&[5, 5, 1, 2, 3, 4, 6, 7]), tape.pick(&[50, 50, 51]), tape.number());
            header.len = tape.number().into();
            header.fwd_cnt = tape.number().into();
            driver.poke(DATA, header.as_bytes());
            driver.offer(1, &[(DATA, tape.pick(&[64, 44, 0x2_0000]), 0, 0)]);
        }
    }
}

fn descriptor(tape: &mut Tape) -> (u64, u32, u16, u16) {
    let address = match tape.below(8) {
        0..4 => DATA,
        4..7 => tape.below(MEMORY) as u64,
        _ => u64::from_le_bytes(tape.array()),
    };
    let length = if tape.one_in(2) { u32::from(tape.byte() % 65) * 16 } else { tape.number() };
    (address, length, u16::from(tape.byte() % 8), u16::from(tape.byte() % 6))
}
