//! The pages of a snapshot that every clone writes as it starts.
//!
//! Left to the guest, copying one takes up to three nested faults: for the first read, for the write, and for the write
//! again, since the copy has cancelled the second. Copying and mapping them all beforehand leaves none.

use crate::memory::Memory;
use crate::snapshot::Section;
use anyhow::{Context, Result, ensure};
use brood_memory::PAGE;
use kvm_ioctls::VmFd;
use rustix::mm::{Advice, madvise};
use serde::{Deserialize, Serialize};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

/// Over twice what a guest writes to get its identity and start a shell.
const MAX_PAGES: usize = 1024;

/// Runs of pages, by guest address and count.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WorkingSet(Vec<(u64, u16)>);

impl Section for WorkingSet {
    const VERSION: u32 = 1;
}

impl WorkingSet {
    /// From KVM's log, which also has the pages that were written and hold what they did before.
    pub fn record(vm: &VmFd, memory: &Memory) -> Result<Self> {
        let logs = (0..).zip(memory.iter()).map(|(slot, region)| {
            let log = vm.get_dirty_log(slot, region.size()).context("KVM has no log of its writes")?;
            Ok((region.start_addr().0, log))
        });
        Self::of(&logs.collect::<Result<Vec<_>>>()?)
    }

    /// Each log has a bit for each page from its address on.
    pub fn of(logs: &[(u64, Vec<u64>)]) -> Result<Self> {
        let pages = logs.iter().flat_map(|(start, log)| {
            let bits = log.iter().flat_map(|word| (0..u64::BITS).map(move |bit| word >> bit & 1 == 1));
            (*start..).step_by(PAGE).zip(bits).filter_map(|(address, is_set)| is_set.then_some(address))
        });
        let pages = Vec::from_iter(pages.take(MAX_PAGES));
        let runs = pages.chunk_by(|page, next| page + PAGE as u64 == *next);
        Ok(Self(runs.map(|run| Ok((run[0], run.len().try_into()?))).collect::<Result<_>>()?))
    }

    /// Each run's guest address and length in bytes.
    pub fn runs(&self) -> impl Iterator<Item = (u64, usize)> {
        self.0.iter().map(|&(address, count)| (address, usize::from(count) * PAGE))
    }

    /// Gives the guest its own copy of each page.
    pub fn copy_ahead(&self, memory: &Memory) -> Result<()> {
        let pages: usize = self.0.iter().map(|(_, count)| usize::from(*count).max(1)).sum();
        ensure!(pages <= MAX_PAGES, "its working set is over the limit of {MAX_PAGES} pages");
        for (address, bytes) in self.runs() {
            let run = memory.get_slice(GuestAddress(address), bytes)?;
            // SAFETY: this advice changes no contents. If it fails, the guest takes the faults itself.
            let _ = unsafe {
                madvise(run.ptr_guard_mut().as_ptr().cast(), run.len(), Advice::LinuxPopulateWrite)
            };
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::saves::tests::saves;
    use brood_memory::SavedMemory;
    use std::os::unix::fs::FileExt;
    use vm_memory::Bytes;

    fn memory() -> Memory {
        Memory::from_ranges(&[(GuestAddress(0), 6 << 20)]).unwrap()
    }

    #[test]
    fn a_log_becomes_a_bounded_list_of_runs() {
        let set = WorkingSet::of(&[(0, vec![1 << 63, 0b101]), (1 << 32, vec![0b10])]).unwrap();
        assert_eq!(set.0, [(0x3_f000, 2), (0x4_2000, 1), ((1 << 32) + 0x1000, 1)]);
        assert_eq!(WorkingSet::of(&[(0, vec![u64::MAX; 100])]).unwrap().0, [(0, 1024)]);
    }

    #[test]
    fn its_pages_and_no_others_are_copied() {
        let original = memory();
        let clone = memory();
        let image = tempfile::tempfile().unwrap();
        original.write_slice(&[1; 3 * PAGE], GuestAddress(0)).unwrap();
        saves().save_whole(&original, &image).unwrap();
        saves().load(&clone, SavedMemory::open_whole(image.try_clone().unwrap()).unwrap()).unwrap();
        WorkingSet(vec![(0, 1), (0x2000, 1)]).copy_ahead(&clone).unwrap();
        image.write_all_at(&[9; 3 * PAGE], 0).unwrap();
        assert_eq!([0, 0x1000, 0x2000].map(|at| clone.read_obj::<u8>(GuestAddress(at)).unwrap()), [1, 9, 1]);
    }

    #[test]
    fn a_set_that_is_too_large_or_leaves_the_guest_is_refused() {
        for runs in [vec![(0, 1025)], vec![(0, 0); 1025], vec![(0x5f_f000, 2)], vec![(u64::MAX, 1)]] {
            assert!(WorkingSet(runs).copy_ahead(&memory()).is_err());
        }
    }
}
