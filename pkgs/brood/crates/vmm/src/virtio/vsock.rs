//! virtio-vsock with one stream, whose host end is the VM's owner. Any other connection is reset.
//!
//! Both ends of the stream are inside the snapshot, so it carries on in each clone with no reset and
//! no handshake.

use super::chain::{Fault, QUEUE_SIZE, Ring};
use super::{Device, Virtio};
use crate::memory::Memory;
use crate::snapshot::Section;
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::num::Wrapping;
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const HOST_CID: u64 = 2;
const GUEST_CID: u64 = 3;
const RX: usize = 0;
const TX: usize = 1;
const STREAM: u16 = 1;

const REQUEST: u16 = 1;
const RESPONSE: u16 = 2;
const RESET: u16 = 3;
const SHUTDOWN: u16 = 4;
const DATA: u16 = 5;
const CREDIT_UPDATE: u16 = 6;
const CREDIT_REQUEST: u16 = 7;

/// Linux's largest packet.
pub(super) const MAX_PAYLOAD: usize = 64 << 10;
/// The credit that the guest gets, and about the most that one `receive` returns.
pub(super) const BUFFER: u32 = 256 << 10;
/// Past this many waiting resets, further stray packets go unanswered.
pub(super) const MAX_REPLIES: usize = 256;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    pub src_cid: U64,
    pub dst_cid: U64,
    pub src_port: U32,
    pub dst_port: U32,
    pub len: U32,
    pub kind: U16,
    pub op: U16,
    pub flags: U32,
    pub buf_alloc: U32,
    pub fwd_cnt: U32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Link {
    #[default]
    Listening,
    Connected,
    Closed,
}

/// A packet without payload that waits for a receive buffer.
#[derive(Clone, Serialize, Deserialize)]
struct Reply {
    host_port: u32,
    guest_port: u32,
    op: u16,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Vsock {
    port: u32,
    link: Link,
    guest_port: u32,
    replies: VecDeque<Reply>,
    backlog: VecDeque<u8>,
    guest_buffer: u32,
    guest_consumed: Wrapping<u32>,
    sent: Wrapping<u32>,
    consumed: Wrapping<u32>,
    /// The value of `consumed` that the guest last heard.
    announced: Wrapping<u32>,
    credit_requested: bool,
}

impl Section for Vsock {
    const VERSION: u32 = 1;
}

impl Virtio<Vsock> {
    pub fn receive(&self, received: &mut Vec<u8>) -> Link {
        let _ = self.kick.read();
        self.exchange(|vsock, rings| {
            let more = vsock.take_packets(&mut rings[TX], self.memory, received)?;
            Ok(vsock.give_packets(&mut rings[RX], self.memory)? || more)
        });
        self.with_device(|vsock| vsock.link)
    }

    pub fn send(&self, bytes: &[u8]) -> usize {
        self.with_device(|vsock| vsock.backlog.extend(bytes));
        self.exchange(|vsock, rings| vsock.give_packets(&mut rings[RX], self.memory));
        self.with_device(|vsock| vsock.backlog.len())
    }

    /// `work` says whether it stopped at its bound, in which case the owner is woken again.
    fn exchange(&self, work: impl FnOnce(&mut Vsock, &mut [Ring]) -> Result<bool, Fault>) {
        if self.with_rings(work) == Some(true) {
            let _ = self.kick.write(1);
        }
    }
}

impl Vsock {
    pub fn new(port: u32) -> Self {
        Self { port, ..Self::default() }
    }

    fn take_packets(
        &mut self,
        ring: &mut Ring,
        memory: &'static Memory,
        received: &mut Vec<u8>,
    ) -> Result<bool, Fault> {
        let limit = received.len() + BUFFER as usize;
        for _ in 0..QUEUE_SIZE {
            let Some(mut packet) = ring.pop(memory)? else {
                return Ok(false);
            };
            let mut header = Header::new_zeroed();
            packet.readable.read(header.as_mut_bytes())?;
            if self.accept(&header) {
                let start = received.len();
                let length = header.len.get() as usize;
                if length > MAX_PAYLOAD.min(packet.readable.len()) {
                    return Err(Fault);
                }
                received.resize(start + length, 0);
                packet.readable.read(&mut received[start..])?;
                self.consumed += header.len.get();
            }
            ring.complete_lazily(memory, &packet)?;
            if received.len() >= limit {
                break;
            }
        }
        Ok(true)
    }

    /// Acts on a packet's header, and says whether its payload belongs to the stream.
    fn accept(&mut self, header: &Header) -> bool {
        if header.src_cid != GUEST_CID || header.dst_cid != HOST_CID {
            return false;
        }
        let host_port = header.dst_port.get();
        let guest_port = header.src_port.get();
        let op = header.op.get();
        let ours = header.kind == STREAM && host_port == self.port;
        let mut answer = None;
        if ours && op == REQUEST && self.link == Link::Listening {
            self.link = Link::Connected;
            self.guest_port = guest_port;
            answer = Some(RESPONSE);
        } else if !(ours && self.link == Link::Connected && guest_port == self.guest_port) {
            if op != RESET {
                self.reply(host_port, guest_port, RESET);
            }
            return false;
        }
        self.guest_buffer = header.buf_alloc.get();
        self.guest_consumed = Wrapping(header.fwd_cnt.get());
        match op {
            CREDIT_REQUEST => self.credit_requested = true,
            RESET => self.link = Link::Closed,
            SHUTDOWN => {
                self.link = Link::Closed;
                answer = Some(RESET);
            }
            _ => {}
        }
        if let Some(op) = answer {
            self.reply(host_port, guest_port, op);
        }
        op == DATA
    }

    fn reply(&mut self, host_port: u32, guest_port: u32, op: u16) {
        if self.replies.len() < MAX_REPLIES {
            self.replies.push_back(Reply { host_port, guest_port, op });
        }
    }

    /// The next packet for the guest, and how much payload it may have.
    fn next_packet(&self) -> Option<(Reply, usize)> {
        if let Some(reply) = self.replies.front() {
            return Some((reply.clone(), 0));
        }
        let credit = self.guest_buffer.saturating_sub((self.sent - self.guest_consumed).0);
        let payload = self.backlog.as_slices().0.len().min(credit as usize).min(MAX_PAYLOAD);
        let credit_due = self.credit_requested || (self.consumed - self.announced).0 >= BUFFER / 4;
        let op = if payload > 0 { DATA } else { CREDIT_UPDATE };
        (self.link == Link::Connected && (payload > 0 || credit_due))
            .then_some((Reply { host_port: self.port, guest_port: self.guest_port, op }, payload))
    }

    fn give_packets(&mut self, ring: &mut Ring, memory: &'static Memory) -> Result<bool, Fault> {
        for _ in 0..QUEUE_SIZE {
            let Some((packet, payload)) = self.next_packet() else {
                return Ok(false);
            };
            let Some(mut buffer) = ring.pop(memory)? else {
                return Ok(false);
            };
            let room = buffer.writable.len().checked_sub(size_of::<Header>()).ok_or(Fault)?;
            let length = payload.min(room);
            let header = Header {
                src_cid: HOST_CID.into(),
                dst_cid: GUEST_CID.into(),
                src_port: packet.host_port.into(),
                dst_port: packet.guest_port.into(),
                len: u32::try_from(length)?.into(),
                kind: STREAM.into(),
                op: packet.op.into(),
                flags: 0.into(),
                buf_alloc: BUFFER.into(),
                fwd_cnt: self.consumed.0.into(),
            };
            buffer.writable.write(header.as_bytes())?;
            buffer.writable.write(&self.backlog.as_slices().0[..length])?;
            ring.complete(memory, &buffer, size_of::<Header>() + length)?;
            if self.replies.pop_front().is_none() {
                self.backlog.drain(..length);
                self.sent += header.len.get();
                self.announced = self.consumed;
                self.credit_requested = false;
            }
        }
        Ok(true)
    }

    #[cfg(any(test, feature = "fuzz"))]
    pub(super) fn waiting_replies(&self) -> usize {
        self.replies.len()
    }
}

impl Device for Vsock {
    const ID: u32 = VIRTIO_ID_VSOCK;
    /// The third is for transport events, of which we send none.
    const QUEUES: usize = 3;
    type Saved = Self;

    fn features(&self) -> u64 {
        0
    }

    fn config(&self) -> Vec<u8> {
        GUEST_CID.to_le_bytes().to_vec()
    }

    fn reset(&mut self) {
        self.replies.clear();
        if self.link == Link::Connected {
            self.link = Link::Closed;
        }
    }

    fn save(&self) -> Self {
        self.clone()
    }

    fn restore(&mut self, saved: Self) -> Result<()> {
        *self = saved;
        Ok(())
    }
}
