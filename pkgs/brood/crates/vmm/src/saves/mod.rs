//! Loading a guest's memory from files, and saving it whole or as what has changed.

use crate::discards::Discards;
use crate::memory::{self, Memory};
use crate::private_pages;
use anyhow::{Context, Result, ensure};
use brood_memory::{LiveMemory, PAGE, PageSet, Plan, SavedMemory, write_whole};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use std::fs::File;
use std::ops::Range;
use vm_memory::GuestMemoryBackend;

/// The empty files that a save of changes goes into.
pub struct ChangeFiles {
    /// It becomes a diff or a new base.
    pub memory: File,
    /// The same file, read-only. Only this is kept, so that a guest that breaks out later cannot alter the save.
    pub memory_to_read: File,
    /// It stays empty if the file is a new base.
    pub map: File,
}

pub struct Saves {
    page_map: File,
    /// What the guest was loaded from, or last saved its changes into.
    last: Option<SavedMemory>,
    /// The pages that were private then, or were discarded since. One that is not private now may have become zeros.
    maybe_zeroed: PageSet,
}

impl Saves {
    pub fn new(page_map: File) -> Self {
        Self { page_map, last: None, maybe_zeroed: PageSet::default() }
    }

    pub fn page_map(&self) -> &File {
        &self.page_map
    }

    pub fn base(&self) -> Option<&File> {
        self.last.as_ref().map(SavedMemory::base)
    }

    pub fn pages_in_files(&self) -> PageSet {
        self.last.as_ref().map(SavedMemory::pages_in_use).unwrap_or_default()
    }

    /// Maps saved memory privately over the guest's untouched memory. Nothing is copied until the guest writes.
    ///
    /// A file's pages are copied 4 KiB at a time, so where the base has a hole of a huge page, memory stays anonymous.
    pub fn load(&mut self, memory: &Memory, saved: SavedMemory) -> Result<()> {
        let found = saved.page_count() * PAGE;
        let expected: usize = memory.iter().map(|region| region.size()).sum();
        ensure!(found == expected, "its memory file is truncated: {found} bytes, not {expected}");
        for pages in saved.base_data().ranges() {
            map(memory, pages.clone(), saved.base(), pages.start)?;
        }
        // Before the diffs, since advice costs time for each mapping.
        memory::prefer_huge_pages(memory);
        for run in saved.runs() {
            map(memory, run.pages(), &saved.diffs()[run.diff], run.first_page_in_diff)?;
        }
        self.last = Some(saved);
        Ok(())
    }

    /// Has the next save of changes look at these pages too.
    pub fn note_discards(&mut self, memory: &Memory, discards: &Discards) {
        self.maybe_zeroed = self.maybe_zeroed.union(&discards.pages(memory));
    }

    /// The vCPUs and devices must be stopped. Later saves do not build on this one.
    pub fn save_whole(&self, memory: &Memory, file: &File) -> Result<()> {
        self.write_whole(memory, &private_pages::find(&self.page_map, memory)?, file)
    }

    /// The vCPUs and devices must be stopped. It builds on the files of the last save that `can_share` accepts, and
    /// writes a new base if it has none to build on.
    pub fn save_changes(
        &mut self,
        memory: &Memory,
        files: ChangeFiles,
        can_share: impl Fn(&File) -> bool,
    ) -> Result<&SavedMemory> {
        let private = private_pages::find(&self.page_map, memory)?;
        // A page that no file has was zeros already.
        let suspects = private.union(&self.maybe_zeroed.intersection(&self.pages_in_files()));
        let live = live(memory);
        if let Some(last) = self.last.as_mut().filter(|last| can_share(last.base()))
            && let Some(plan) = Plan::new(last, &live, &suspects, can_share)?
        {
            plan.write(&live, &files.memory, &files.map)?;
            plan.apply(last, files.memory_to_read);
        } else {
            self.write_whole(memory, &private, &files.memory)?;
            self.last = Some(SavedMemory::open_whole(files.memory_to_read)?);
        }
        self.maybe_zeroed = private;
        self.last.as_ref().context("the memory has just been saved")
    }

    fn write_whole(&self, memory: &Memory, private: &PageSet, file: &File) -> Result<()> {
        Ok(write_whole(&live(memory), &private.union(&self.pages_in_files()), file)?)
    }
}

fn live(memory: &Memory) -> LiveMemory<'_> {
    // SAFETY: each region is mapped and readable, and with the VM stopped nothing writes to it.
    LiveMemory(
        memory.iter().map(|it| unsafe { std::slice::from_raw_parts(it.as_ptr(), it.size()) }).collect(),
    )
}

/// Some of a range of pages, within one region.
struct Span {
    address: *mut u8,
    length: usize,
    /// How far into the range it starts, in bytes.
    offset: usize,
}

fn spans(memory: &Memory, pages: Range<usize>) -> impl Iterator<Item = Span> {
    let wanted = pages.start * PAGE..pages.end * PAGE;
    let mut next_region = 0;
    memory.iter().filter_map(move |region| {
        let region_start = next_region;
        next_region += region.size();
        let start = wanted.start.max(region_start);
        let end = wanted.end.min(next_region);
        let address = region.as_ptr().wrapping_add(start - region_start);
        (start < end).then(|| Span { address, length: end - start, offset: start - wanted.start })
    })
}

fn map(memory: &Memory, pages: Range<usize>, file: &File, first_page_in_file: usize) -> Result<()> {
    let protection = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
    for span in spans(memory, pages) {
        let offset = (first_page_in_file * PAGE + span.offset) as u64;
        // SAFETY: this replaces a part of a region's own mapping with an equally usable one. Guest memory is only
        // reached through volatile accesses, and KVM follows the change.
        unsafe { mmap(span.address.cast(), span.length, protection, flags, file, offset) }
            .context("cannot map its memory file")?;
    }
    Ok(())
}

#[cfg(test)]
pub mod tests;
