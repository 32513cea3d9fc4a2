//! Giving the host back the memory that a guest has freed.

use crate::memory::Memory;
use brood_memory::{PAGE, PAGES_PER_PIECE, PageSet};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};
use std::collections::BTreeSet;
use vm_memory::{GuestMemoryBackend, VolatileSlice};

const PIECE: usize = PAGES_PER_PIECE * PAGE;

/// Discards pages and remembers where, since the page tables show no sign of that change.
#[derive(Default)]
pub struct Discards {
    /// Addresses in this process, divided by `PIECE`. So the set stays small, whatever a guest reports.
    pieces: BTreeSet<usize>,
}

impl Discards {
    /// The whole pages of this part of guest memory read as zeros from now on.
    ///
    /// `MADV_DONTNEED` would bring back the bytes of a mapped file, and with them a secret that the guest has wiped.
    pub fn discard(&mut self, slice: &VolatileSlice) {
        let start = slice.ptr_guard_mut().as_ptr();
        let length = slice.len() / PAGE * PAGE;
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: this replaces a checked slice of guest memory, whose contents may change at any time, with an equally
        // usable mapping. KVM follows the change. The kernel refuses a start that is not a page's, and a length of 0.
        let Ok(mapping) = (unsafe { mmap_anonymous(start.cast(), length, protection, flags) }) else {
            // SAFETY: this advice changes no contents. It fails with ENOMEM where nothing is mapped.
            let probe = unsafe { madvise(start.cast(), length, Advice::Normal) };
            // The worker's own memory could come to fill a hole, in the guest's sight.
            assert_ne!(probe, Err(Errno::NOMEM), "a failed discard has left a hole in guest memory");
            return;
        };
        // SAFETY: this advice changes no contents. A host without huge pages refuses it, harmlessly.
        let _ = unsafe { madvise(mapping, length, Advice::LinuxHugepage) };
        self.pieces.extend(start.addr() / PIECE..(start.addr() + length).div_ceil(PIECE));
    }

    /// Returns the pages that were discarded, and some around them.
    pub fn pages(&self, memory: &Memory) -> PageSet {
        let mut found = Vec::new();
        let mut first_page = 0;
        for region in memory.iter() {
            let start = region.as_ptr().addr();
            let end = start + region.size();
            let page_at = |address: usize| first_page + (address.clamp(start, end) - start) / PAGE;
            let pieces = self.pieces.range(start / PIECE..end.div_ceil(PIECE));
            found.extend(pieces.map(|piece| page_at(piece * PIECE)..page_at((piece + 1) * PIECE)));
            first_page += region.size() / PAGE;
        }
        found.into_iter().collect()
    }
}
