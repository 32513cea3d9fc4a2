//! Which pages of guest memory are the process's own, and not a file's.
//!
//! Saved memory is mapped privately, so any write gives the process its own copy of the page, whether the guest, a
//! device or KVM makes it. The page tables therefore already list all that may have changed. KVM's log of writes would
//! cost the guest its huge pages, and would miss the writes of devices.

use crate::memory::Memory;
use brood_memory::{PAGE, PageSet};
use rustix::io::Errno;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use vm_memory::GuestMemoryBackend;

#[expect(clippy::cast_possible_truncation, reason = "the kernel reads 32 bits of a request")]
pub const IOCTL: u32 = libc::PAGEMAP_SCAN as u32;
const RANGES_PER_CALL: usize = 512;

/// `page_map` is the process's `/proc/self/pagemap`.
pub fn find(page_map: &File, memory: &Memory) -> io::Result<PageSet> {
    find_all_but(libc::PAGE_IS_FILE.into(), page_map, memory)
}

/// Also finds the pages that were only read, and those of a file that Linux has mapped along with them.
pub fn find_mapped(page_map: &File, memory: &Memory) -> io::Result<PageSet> {
    find_all_but(0, page_map, memory)
}

/// `unwanted` has the kernel's bits for the categories of pages to leave out.
fn find_all_but(unwanted: u64, page_map: &File, memory: &Memory) -> io::Result<PageSet> {
    let mut found = Vec::new();
    let mut first_page = 0;
    for region in memory.iter() {
        let start = region.as_ptr() as usize;
        let page_at = |address: usize| first_page + (address - start) / PAGE;
        let ranges = scan(unwanted, page_map, start..start + region.size())?;
        found.extend(ranges.into_iter().map(|range| page_at(range.start)..page_at(range.end)));
        first_page += region.size() / PAGE;
    }
    Ok(found.into_iter().collect())
}

fn scan(unwanted: u64, page_map: &File, mut addresses: Range<usize>) -> io::Result<Vec<Range<usize>>> {
    let mut found = Vec::new();
    loop {
        let batch = match scan_once(unwanted, page_map, &addresses) {
            // Before Linux 6.7 there is no telling, so any page may have changed.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NOTTY) => return Ok(vec![addresses]),
            batch => batch?,
        };
        found.extend_from_slice(&batch);
        match batch.last() {
            Some(last) if batch.len() == RANGES_PER_CALL => addresses.start = last.end,
            _ => return Ok(found),
        }
    }
}

/// Returns the first ranges that are in memory or in swap, and are not unwanted.
fn scan_once(unwanted: u64, page_map: &File, addresses: &Range<usize>) -> io::Result<Vec<Range<usize>>> {
    // SAFETY: both are made of numbers alone, so all zeros is valid.
    let (empty_range, mut request): (libc::page_region, libc::pm_scan_arg) = unsafe { std::mem::zeroed() };
    let mut ranges = vec![empty_range; RANGES_PER_CALL];
    request.size = size_of_val(&request) as u64;
    request.start = addresses.start as u64;
    request.end = addresses.end as u64;
    request.vec = ranges.as_mut_ptr() as u64;
    request.vec_len = RANGES_PER_CALL as u64;
    request.category_mask = unwanted;
    request.category_inverted = unwanted;
    request.category_anyof_mask = (libc::PAGE_IS_PRESENT | libc::PAGE_IS_SWAPPED).into();
    // SAFETY: the kernel writes only to `request` and to `ranges`, which has room for `vec_len` entries.
    let count = unsafe { libc::ioctl(page_map.as_raw_fd(), libc::PAGEMAP_SCAN, &raw mut request) };
    let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
    let address = |number: u64| usize::try_from(number).map_err(io::Error::other);
    ranges[..count].iter().map(|range| Ok(address(range.start)?..address(range.end)?)).collect()
}
