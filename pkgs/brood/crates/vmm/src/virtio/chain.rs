//! Taking requests from a queue. Each descriptor is read once, so the guest cannot change it between
//! the check and the use.

use crate::memory::Memory;
use std::collections::VecDeque;
use std::sync::atomic::{Ordering::SeqCst, fence};
use virtio_queue::{Queue, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, VolatileSlice};

pub const QUEUE_SIZE: u16 = 256;
/// Lazy completions leave a guest waiting for less than one in so many of a queue's entries.
const LAZY_SHARE: u16 = 32;

/// The guest broke the rules of a queue.
#[derive(Debug)]
pub struct Fault;

impl<E: std::error::Error> From<E> for Fault {
    fn from(_: E) -> Self {
        Self
    }
}

pub struct Ring {
    pub queue: Queue,
    /// Since the last look at whether to interrupt. `Queue`'s own count misses those completed together.
    completed: usize,
    is_overdue: bool,
}

pub struct Chain {
    head: u16,
    pub readable: Buffers,
    pub writable: Buffers,
}

/// Pieces of guest memory, consumed from the front.
#[derive(Default)]
pub struct Buffers(VecDeque<VolatileSlice<'static>>);

impl Ring {
    pub fn new(queue: Queue) -> Self {
        Self { queue, completed: 0, is_overdue: false }
    }

    /// After `None`, the guest will notify us of its next request.
    pub fn pop(&mut self, memory: &'static Memory) -> Result<Option<Chain>, Fault> {
        let mut next = self.queue.iter(memory)?.next();
        if next.is_none() && self.queue.enable_notification(memory)? {
            next = self.queue.iter(memory)?.next();
        }
        let Some(descriptors) = next else {
            return Ok(None);
        };
        let mut chain = Chain {
            head: descriptors.head_index(),
            readable: Buffers::default(),
            writable: Buffers::default(),
        };
        let mut whole = false;
        for descriptor in descriptors.take(QUEUE_SIZE.into()) {
            let buffers = if descriptor.is_write_only() { &mut chain.writable } else { &mut chain.readable };
            if descriptor.len() > 0 {
                buffers.0.push_back(memory.get_slice(descriptor.addr(), descriptor.len() as usize)?);
            }
            whole = !descriptor.has_next();
        }
        // A chain that loops, leaves its table or is too long ends on a descriptor that promised more.
        if whole { Ok(Some(chain)) } else { Err(Fault) }
    }

    pub fn complete(&mut self, memory: &Memory, chain: &Chain, written: usize) -> Result<(), Fault> {
        self.completed += 1;
        Ok(self.queue.add_used(memory, chain.head, written.try_into()?)?)
    }

    /// For a queue whose guest waits for no answer, only for room. It is interrupted for one in so many, asked or not.
    pub fn complete_lazily(&mut self, memory: &Memory, chain: &Chain) -> Result<(), Fault> {
        self.queue.add_used(memory, chain.head, 0)?;
        self.is_overdue |= self.queue.next_used().is_multiple_of((self.queue.size() / LAZY_SHARE).max(1));
        Ok(())
    }

    /// Shows the guest all of them in one step, as a frame that spans several needs.
    pub fn complete_together(&mut self, memory: &Memory, chains: &[(Chain, usize)]) -> Result<(), Fault> {
        let Some(((last, written), others)) = chains.split_last() else { return Ok(()) };
        let size = self.queue.size();
        for (chain, written) in others {
            let index = self.queue.next_used();
            let place = GuestAddress(self.queue.used_ring() + 4 + 8 * u64::from(index % size));
            memory.write_obj([u32::from(chain.head), u32::try_from(*written)?].map(u32::to_le), place)?;
            self.queue.set_next_used(index.wrapping_add(1));
        }
        self.completed += others.len();
        self.complete(memory, last, *written)
    }

    /// Returns the last requests that were taken, untouched.
    pub fn put_back(&mut self, count: usize) {
        (0..count).for_each(|_| self.queue.go_to_previous_position());
    }

    pub fn interrupt_due(&mut self, memory: &Memory) -> Result<bool, Fault> {
        let completed = std::mem::take(&mut self.completed);
        if std::mem::take(&mut self.is_overdue) {
            return Ok(true);
        }
        if completed == 0 || !self.queue.event_idx_enabled() {
            return Ok(completed > 0);
        }
        fence(SeqCst);
        let used_event = GuestAddress(self.queue.avail_ring() + 4 + 2 * u64::from(self.queue.size()));
        let awaited = u16::from_le(memory.load(used_event, SeqCst)?);
        Ok(usize::from(self.queue.next_used().wrapping_sub(awaited).wrapping_sub(1)) < completed)
    }
}

impl Buffers {
    pub fn len(&self) -> usize {
        self.0.iter().map(VolatileSlice::len).sum()
    }

    pub fn slices(&self) -> impl Iterator<Item = &VolatileSlice<'static>> {
        self.0.iter()
    }

    pub fn vectors(&self) -> Vec<libc::iovec> {
        let vector = |slice: &VolatileSlice| libc::iovec {
            iov_base: slice.ptr_guard_mut().as_ptr().cast(),
            iov_len: slice.len(),
        };
        self.0.iter().map(vector).collect()
    }

    /// Calls `each` with consecutive pieces of the first `count` bytes and their offsets.
    pub fn consume(&mut self, count: usize, mut each: impl FnMut(VolatileSlice, usize)) -> Result<(), Fault> {
        let mut done = 0;
        while done < count {
            let slice = self.0.pop_front().ok_or(Fault)?;
            let (piece, rest) = slice.split_at(slice.len().min(count - done))?;
            if !rest.is_empty() {
                self.0.push_front(rest);
            }
            each(piece, done);
            done += piece.len();
        }
        Ok(())
    }

    pub fn read(&mut self, into: &mut [u8]) -> Result<(), Fault> {
        self.consume(into.len(), |piece, at| _ = piece.copy_to(&mut into[at..]))
    }

    pub fn write(&mut self, from: &[u8]) -> Result<(), Fault> {
        self.consume(from.len(), |piece, at| piece.copy_from(&from[at..]))
    }

    pub fn take_last_byte(&mut self) -> Result<VolatileSlice<'static>, Fault> {
        let slice = self.0.pop_back().ok_or(Fault)?;
        let (rest, last) = slice.split_at(slice.len() - 1)?;
        if !rest.is_empty() {
            self.0.push_back(rest);
        }
        Ok(last)
    }
}
