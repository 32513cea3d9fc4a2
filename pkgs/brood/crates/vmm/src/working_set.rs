//! The pages of a snapshot that its clones are likely to use.
//!
//! Left to the guest, each page that it reads is a nested fault. Copying one takes up to three: for the first read, for
//! the write, and for the write again, since the copy has cancelled the second. Copying and mapping pages beforehand
//! leaves none. Neither changes what a page holds, so a list that is wrong costs only time and memory.
//!
//! ```text
//! brood-working-set 1\n     the format's version
//! payload                   postcard: a `WorkingSet`
//! ```

use crate::arch;
use crate::memory::Memory;
use anyhow::{Context, Result, ensure};
use brood_memory::{PAGE, PAGES_PER_PIECE, PageSet};
use kvm_ioctls::VcpuFd;
use rustix::mm::{Advice, madvise};
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

const HEADER: &[u8] = b"brood-working-set 1\n";
const MAX_BYTES: u64 = 1 << 20;
/// Over twice what a guest writes to get its identity and start a shell.
const MAX_AT_START: usize = 1024;
/// Each member has its own copy of these, which makes 32 MiB.
const MAX_WRITTEN: usize = 8192;
const MAX_TOUCHED: usize = 32768;
/// A lease waits for at most one batch, which takes some hundreds of microseconds.
const PAGES_PER_BATCH: usize = 128;

/// Pages are numbered as in [`brood_memory`].
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WorkingSet {
    /// What every clone writes as it starts. Only these are worth the time while a request waits.
    at_start: Vec<Range<usize>>,
    /// What the rehearsals wrote.
    written: Vec<Range<usize>>,
    /// What they read or wrote.
    touched: Vec<Range<usize>>,
}

impl WorkingSet {
    pub fn write(&self, file: &File) -> Result<()> {
        let bytes = postcard::to_extend(self, HEADER.to_vec())?;
        file.write_all_at(&bytes, 0)?;
        Ok(file.set_len(bytes.len() as u64)?)
    }

    /// The file may be hostile.
    pub fn read(file: &File) -> Result<Self> {
        let length = file.metadata()?.len();
        ensure!(length <= MAX_BYTES, "the working set is over the limit of {MAX_BYTES} bytes");
        let mut bytes = vec![0; usize::try_from(length)?];
        file.read_exact_at(&mut bytes, 0)?;
        let payload = bytes.strip_prefix(HEADER).context("the working set has another format")?;
        let set: Self = postcard::from_bytes(payload).context("the working set is malformed")?;
        for (runs, limit) in
            [(&set.at_start, MAX_AT_START), (&set.written, MAX_WRITTEN), (&set.touched, MAX_TOUCHED)]
        {
            let pages = runs.iter().fold(0, |sum: usize, run| sum.saturating_add(run.len().max(1)));
            ensure!(pages <= limit, "the working set is over the limit of {limit} pages");
        }
        Ok(set)
    }

    /// `in_files` are the pages that the snapshot's files have. The others are anonymous memory.
    pub fn chores_at_start(&self, in_files: &PageSet) -> Chores {
        Chores::new(&affordable(&self.at_start, in_files, MAX_AT_START), &self.at_start)
    }

    pub fn chores_when_idle(&self, in_files: &PageSet) -> Chores {
        Chores::new(&affordable(&self.written, in_files, MAX_WRITTEN), &self.touched)
    }
}

/// Picks the pages whose copies take at most `limit` pages of the host's. One that is in no file takes a whole huge page.
fn affordable(runs: &[Range<usize>], in_files: &PageSet, limit: usize) -> Vec<Range<usize>> {
    let pages = runs.iter().cloned().flatten();
    let (mut picked, anonymous): (Vec<_>, Vec<_>) = pages.partition(|page| in_files.contains(*page));
    let huge_pages = limit.saturating_sub(picked.len()) / PAGES_PER_PIECE;
    let by_huge_page = anonymous.chunk_by(|page, next| page / PAGES_PER_PIECE == next / PAGES_PER_PIECE);
    picked.extend(by_huge_page.take(huge_pages).flatten());
    PageSet::from_iter(picked.into_iter().map(|page| page..page + 1)).ranges().collect()
}

/// Finds a working set in the page tables of a clone's process.
#[derive(Default)]
pub struct Recorder {
    /// Loading has copied these, and does so in every clone.
    private_at_first: PageSet,
    set: WorkingSet,
}

impl Recorder {
    pub fn new(private_at_first: PageSet) -> Self {
        Self { private_at_first, set: WorkingSet::default() }
    }

    /// Adds the pages that are now `private` and `mapped`. Past a limit, those of earlier calls are kept.
    pub fn add(&mut self, private: &PageSet, mapped: &PageSet) -> &WorkingSet {
        let written = || private.ranges().flatten().filter(|page| !self.private_at_first.contains(*page));
        if self.set.touched.is_empty() {
            grow(&mut self.set.at_start, written(), MAX_AT_START);
        }
        grow(&mut self.set.written, written(), MAX_WRITTEN);
        grow(&mut self.set.touched, mapped.ranges().flatten(), MAX_TOUCHED);
        &self.set
    }
}

fn grow(runs: &mut Vec<Range<usize>>, pages: impl Iterator<Item = usize>, limit: usize) {
    let known = PageSet::from_iter(runs.iter().cloned());
    let room = limit - runs.iter().map(Range::len).sum::<usize>();
    let added = pages.filter(|page| !known.contains(*page)).take(room).map(|page| page..page + 1);
    *runs = PageSet::from_iter(added.chain(known.ranges())).ranges().collect();
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Chore {
    Copy,
    Map,
}

/// What is left to do to which pages.
#[derive(Default)]
pub struct Chores(VecDeque<(Chore, Range<usize>)>);

impl Chores {
    /// All copies come first, since a copy unmaps the huge page around it.
    fn new(to_copy: &[Range<usize>], to_map: &[Range<usize>]) -> Self {
        let copies = to_copy.iter().map(|pages| (Chore::Copy, pages.clone()));
        let mappings = to_map.iter().map(|pages| (Chore::Map, pages.clone()));
        Self(copies.chain(mappings).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The vCPU must be stopped, and have its restored state.
    pub fn do_batch(&mut self, memory: &Memory, vcpu: &VcpuFd) {
        for (chore, pages) in self.take_batch() {
            let Some(address) = address_of(memory, pages.start) else { continue };
            match chore {
                Chore::Copy => copy_ahead(memory, address, pages.len() * PAGE),
                Chore::Map => arch::map_ahead(vcpu, address.0, pages.len() * PAGE),
            }
        }
    }

    fn take_batch(&mut self) -> Vec<(Chore, Range<usize>)> {
        let mut batch = Vec::new();
        let mut room = PAGES_PER_BATCH;
        while room > 0
            && let Some((chore, mut pages)) = self.0.pop_front()
        {
            if pages.len() > room {
                self.0.push_front((chore, pages.start + room..pages.end));
                pages.end = pages.start + room;
            }
            room -= pages.len();
            batch.push((chore, pages));
        }
        batch
    }
}

/// `None` if the guest has no such page.
fn address_of(memory: &Memory, mut page: usize) -> Option<GuestAddress> {
    for region in memory.iter() {
        let page_count = region.size() / PAGE;
        if page < page_count {
            return Some(GuestAddress(region.start_addr().0 + (page * PAGE) as u64));
        }
        page -= page_count;
    }
    None
}

/// Gives the guest its own copy of these bytes. If that fails, the guest takes the faults itself.
fn copy_ahead(memory: &Memory, address: GuestAddress, bytes: usize) {
    let Ok(run) = memory.get_slice(address, bytes) else { return };
    // SAFETY: this advice changes no contents.
    let _ = unsafe { madvise(run.ptr_guard_mut().as_ptr().cast(), run.len(), Advice::LinuxPopulateWrite) };
}

#[cfg(test)]
#[expect(clippy::single_range_in_vec_init, reason = "these are lists of runs")]
mod tests {
    use super::*;
    use crate::saves::tests::saves;
    use brood_memory::SavedMemory;
    use vm_memory::Bytes;

    fn memory() -> Memory {
        Memory::from_ranges(&[(GuestAddress(0), 6 << 20), (GuestAddress(1 << 32), 2 << 20)]).unwrap()
    }

    fn pages(runs: &[Range<usize>]) -> PageSet {
        runs.iter().cloned().collect()
    }

    fn through_a_file(set: &WorkingSet) -> Result<WorkingSet> {
        let file = tempfile::tempfile().unwrap();
        set.write(&file).unwrap();
        WorkingSet::read(&file)
    }

    #[test]
    fn the_first_writes_are_for_the_start_and_discarded_pages_are_not_forgotten() {
        let mut recorder = Recorder::new(pages(&[2..3]));
        recorder.add(&pages(&[1..4]), &pages(&[0..16]));
        let set = recorder.add(&pages(&[2..6]), &pages(&[2..16, 32..48]));
        assert_eq!(set.at_start, [1..2, 3..4]);
        assert_eq!(set.written, [1..2, 3..6]);
        assert_eq!(set.touched, [0..16, 32..48]);
        assert_eq!(&through_a_file(set).unwrap(), set);
    }

    #[test]
    fn past_a_limit_the_earlier_rehearsals_keep_their_pages() {
        let mut recorder = Recorder::new(PageSet::default());
        let first = pages(&[100_000..102_000]);
        recorder.add(&first, &first);
        let everything = pages(&[0..200_000]);
        let set = recorder.add(&everything, &everything);
        assert_eq!(set.at_start, [100_000..100_000 + MAX_AT_START]);
        assert_eq!(set.written, [0..MAX_WRITTEN - 2000, 100_000..102_000]);
        assert_eq!(set.touched, [0..MAX_TOUCHED - 2000, 100_000..102_000]);
        assert!(through_a_file(set).is_ok());
    }

    #[test]
    fn a_file_that_is_damaged_or_lists_too_much_is_refused() {
        for at_start in [vec![0..1025], vec![0..0; 1025], vec![0..usize::MAX, 0..2]] {
            assert!(through_a_file(&WorkingSet { at_start, ..WorkingSet::default() }).is_err());
        }
        for bytes in [&b""[..], HEADER, b"brood-working-set 2\n\0\0\0"] {
            assert!(WorkingSet::read(&crate::memfd::file(bytes)).is_err());
        }
    }

    #[test]
    fn an_anonymous_page_counts_as_the_huge_page_that_it_takes() {
        let scattered = [0..100, 600..602, 700..701, 1100..1101, 2000..2001];
        assert_eq!(affordable(&scattered, &pages(&[0..512]), 1024), [0..100, 600..602, 700..701]);
    }

    #[test]
    fn batches_are_bounded_and_all_copies_come_first() {
        let mut chores = Chores::new(&[0..100, 200..300], &[0..60]);
        assert_eq!(chores.take_batch(), [(Chore::Copy, 0..100), (Chore::Copy, 200..228)]);
        assert_eq!(chores.take_batch(), [(Chore::Copy, 228..300), (Chore::Map, 0..56)]);
        assert_eq!(chores.take_batch(), [(Chore::Map, 56..60)]);
        assert!(chores.is_empty());
    }

    #[test]
    fn pages_are_numbered_across_the_gap_and_not_beyond_the_guest() {
        let addresses = [1535, 1536, 2048, usize::MAX].map(|page| address_of(&memory(), page).map(|it| it.0));
        assert_eq!(addresses, [Some(0x5f_f000), Some(1 << 32), None, None]);
    }

    #[test]
    fn the_pages_asked_for_and_no_others_are_copied() {
        let original = memory();
        let clone = memory();
        let image = tempfile::tempfile().unwrap();
        original.write_slice(&[1; 3 * PAGE], GuestAddress(0)).unwrap();
        saves().save_whole(&original, &image).unwrap();
        saves().load(&clone, SavedMemory::open_whole(image.try_clone().unwrap()).unwrap()).unwrap();
        copy_ahead(&clone, GuestAddress(0), PAGE);
        copy_ahead(&clone, GuestAddress(0x2000), PAGE);
        image.write_all_at(&[9; 3 * PAGE], 0).unwrap();
        assert_eq!([0, 0x1000, 0x2000].map(|at| clone.read_obj::<u8>(GuestAddress(at)).unwrap()), [1, 9, 1]);
    }
}
