//! virtio-net over a tap. Frames pass unread, with their virtio header, so checksums and TCP segmentation are left to
//! the host's kernel. So is all filtering.

use super::chain::{Fault, QUEUE_SIZE, Ring};
use super::{Device, Virtio, borrow};
use crate::memory::Memory;
use crate::snapshot::Section;
use crate::throttle::{Throttle, Traffic};
use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, read};
use serde::{Deserialize, Serialize};
use std::num::NonZeroU64;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;

const RX: usize = 0;
const TX: usize = 1;
const HEADER: usize = 12;
/// Where the header says how many buffers a frame spans.
const NUM_BUFFERS: std::ops::Range<usize> = 10..12;
/// The largest IP packet, after the virtio header and a tagged Ethernet header.
const MAX_FRAME: usize = HEADER + 18 + 65535;
/// Ethernet, IP and TCP with timestamps.
const SEGMENT_HEADERS: usize = 66;
/// Frames in each direction before the guest is interrupted and the device is unlocked.
const BATCH: usize = 32;

#[derive(Default)]
struct Direction {
    traffic: Traffic,
    throttle: Option<Throttle>,
}

#[derive(Default)]
pub struct Net {
    mac: [u8; 6],
    tap: Option<BorrowedFd<'static>>,
    frame: Vec<u8>,
    /// The length of a frame that waits for the guest's buffers.
    waiting: usize,
    directions: [Direction; 2],
}

/// Frames in flight are dropped, as on a cable that is pulled.
#[derive(Serialize, Deserialize)]
pub struct Saved;

impl Section for Saved {
    const VERSION: u32 = 1;
}

/// What to wait for besides the guest's notification.
#[derive(Default)]
pub struct Wait {
    tap: Option<BorrowedFd<'static>>,
    time: Option<Duration>,
}

impl Virtio<Net> {
    /// The network's thread.
    pub fn serve(&self) -> ! {
        loop {
            let Wait { tap, time } = self.exchange();
            let fds = [borrow(&self.kick)].into_iter().chain(tap);
            let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            let _ = poll(&mut fds, time.and_then(|time| Timespec::try_from(time).ok()).as_ref());
            if !fds[0].revents().is_empty() {
                let _ = self.kick.read();
            }
        }
    }

    /// Moves a bounded number of frames each way.
    pub fn exchange(&self) -> Wait {
        let exchanged = self.with_rings(|net, rings| {
            let sending = net.repeat(TX, |net| net.transmit(&mut rings[TX], self.memory))?;
            let receiving = net.repeat(RX, |net| net.receive(&mut rings[RX], self.memory))?;
            let tap = net.tap.filter(|_| net.waiting == 0 && receiving.is_none());
            Ok(Wait { tap, time: sending.into_iter().chain(receiving).min() })
        });
        exchanged.unwrap_or_default()
    }

    /// A second, in each direction.
    pub fn limit(&self, bytes: Option<NonZeroU64>) {
        self.with_device(|net| {
            for Direction { traffic, throttle } in &mut net.directions {
                *throttle = bytes.map(|_| Throttle::new([bytes, None], *traffic, Instant::now()));
            }
        });
        // It may be waiting out the old limit.
        if bytes.is_some() || self.with_device(|net| net.traffic().requests > 0) {
            let _ = self.kick.write(1);
        }
    }
}

impl Net {
    pub fn new(mac: [u8; 6]) -> Self {
        Self { mac, ..Self::default() }
    }

    pub fn plug(&mut self, tap: BorrowedFd<'static>) {
        self.tap = Some(tap);
    }

    /// What the guest received counts as read, and what it sent as written.
    pub fn traffic(&self) -> Traffic {
        self.directions[RX].traffic + self.directions[TX].traffic
    }

    /// `step` says whether it moved a frame. Returns how soon to go on, unless there is nothing left.
    fn repeat(
        &mut self,
        direction: usize,
        mut step: impl FnMut(&mut Self) -> Result<bool, Fault>,
    ) -> Result<Option<Duration>, Fault> {
        for _ in 0..BATCH {
            let Direction { traffic, throttle } = &mut self.directions[direction];
            let delay = throttle.as_mut().map(|throttle| throttle.delay(*traffic, Instant::now()));
            if delay.is_some_and(|delay| !delay.is_zero()) {
                return Ok(delay);
            }
            if !step(self)? {
                return Ok(None);
            }
            self.directions[direction].traffic.requests += 1;
        }
        Ok(Some(Duration::ZERO))
    }

    fn transmit(&mut self, ring: &mut Ring, memory: &'static Memory) -> Result<bool, Fault> {
        let Some(mut frame) = ring.pop(memory)? else { return Ok(false) };
        let length = frame.readable.len();
        if let Some(tap) = self.tap.filter(|_| (HEADER..=MAX_FRAME).contains(&length)) {
            // A copy, so that the guest cannot change it once it has been counted.
            let mut header = [0; HEADER];
            frame.readable.read(&mut header)?;
            let mut vectors = frame.readable.vectors();
            vectors.insert(0, libc::iovec { iov_base: header.as_mut_ptr().cast(), iov_len: HEADER });
            // SAFETY: the first vector is a live local, and each other a checked slice of guest memory, which is mapped
            // for good. A frame that the tap refuses is lost, as on any link.
            unsafe { libc::writev(tap.as_raw_fd(), vectors.as_ptr(), vectors.len().try_into()?) };
            self.directions[TX].traffic.written += on_the_wire(header, length - HEADER) as u64;
        }
        ring.complete(memory, &frame, 0).map(|()| true)
    }

    fn receive(&mut self, ring: &mut Ring, memory: &'static Memory) -> Result<bool, Fault> {
        if self.waiting == 0 {
            let Some(tap) = self.tap else { return Ok(false) };
            if self.frame.is_empty() {
                self.frame = vec![0; MAX_FRAME];
            }
            match read(tap, &mut self.frame[..]) {
                Ok(length @ HEADER..=MAX_FRAME) => self.waiting = length,
                Ok(1..) => return Ok(true),
                Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
                // The tap has been deleted, and would be readable for ever.
                Ok(0) | Err(_) => {
                    self.tap = None;
                    return Ok(false);
                }
            }
        }
        let mut buffers = Vec::new();
        let mut missing = self.waiting;
        while missing > 0 {
            if buffers.len() == usize::from(QUEUE_SIZE) {
                return Err(Fault);
            }
            let Some(buffer) = ring.pop(memory)? else {
                ring.put_back(buffers.len());
                return Ok(false);
            };
            let share = buffer.writable.len().min(missing);
            missing -= share;
            buffers.push((buffer, share));
        }
        self.frame[NUM_BUFFERS].copy_from_slice(&u16::try_from(buffers.len())?.to_le_bytes());
        let mut rest = &self.frame[..];
        for (buffer, share) in &mut buffers {
            buffer.writable.write(rest.split_off(..*share).ok_or(Fault)?)?;
        }
        self.directions[RX].traffic.read += (std::mem::take(&mut self.waiting) - HEADER) as u64;
        ring.complete_together(memory, &buffers).map(|()| true)
    }
}

/// The guest chooses the size of the segments that the host cuts a frame into, and each has headers of its own.
fn on_the_wire([_, gso_type, _, _, low, high, ..]: [u8; HEADER], length: usize) -> usize {
    let segment = usize::from(u16::from_le_bytes([low, high])).max(1);
    length + if gso_type == 0 { 0 } else { length / segment * SEGMENT_HEADERS }
}

impl Device for Net {
    const ID: u32 = VIRTIO_ID_NET;
    const QUEUES: usize = 2;
    type Saved = Saved;

    /// Without merged buffers, a driver that takes whole segments would set 18 MiB aside for them.
    fn features(&self) -> u64 {
        let offloads =
            [VIRTIO_NET_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_GUEST_TSO4];
        offloads.iter().chain(&[VIRTIO_NET_F_MAC, VIRTIO_NET_F_MRG_RXBUF]).map(|bit| 1 << bit).sum()
    }

    fn config(&self) -> Vec<u8> {
        self.mac.into()
    }

    fn reset(&mut self) {
        self.waiting = 0;
    }

    fn save(&self) -> Saved {
        Saved
    }

    fn restore(&mut self, _: Saved) -> Result<()> {
        Ok(())
    }
}
