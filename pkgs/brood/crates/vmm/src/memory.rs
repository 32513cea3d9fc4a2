//! Guest memory, and its image in a snapshot: the regions back to back in one sparse file.

use crate::arch;
use crate::error::KvmUnusable;
use anyhow::{Context, Result, ensure};
use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

pub type Memory = GuestMemoryMmap<()>;
pub const PAGE: usize = 4096;
const HUGE_PAGE: usize = 2 << 20;

/// Reserves the guest's memory and gives it to KVM. No page is touched.
pub fn create(vm: &VmFd, mib: u32, logs_writes: bool) -> Result<&'static Memory> {
    let memory = Memory::from_ranges(&arch::ram_ranges((mib as usize) << 20))
        .with_context(|| format!("cannot reserve {mib} MiB of guest memory"))?;
    let memory: &'static Memory = Box::leak(Box::new(memory));
    for (slot, region) in (0..).zip(memory.iter()) {
        let slot = kvm_userspace_memory_region {
            slot,
            guest_phys_addr: region.start_addr().0,
            memory_size: region.len(),
            userspace_addr: region.as_ptr() as u64,
            flags: if logs_writes { KVM_MEM_LOG_DIRTY_PAGES } else { 0 },
        };
        // SAFETY: the regions do not overlap, and being leaked they stay mapped for good.
        unsafe { vm.set_user_memory_region(slot) }
            .context(KvmUnusable::new("KVM refused the guest's memory"))?;
    }
    Ok(memory)
}

/// A guest touches its memory in runs, which huge pages do in a few faults.
pub fn prefer_huge_pages(memory: &Memory) {
    for region in memory.iter() {
        // SAFETY: this advice changes no contents. A host without huge pages refuses it, harmlessly.
        let _ = unsafe { madvise(region.as_ptr().cast(), region.size(), Advice::LinuxHugepage) };
    }
}

/// Writes every page that is not all zeros. The vCPUs and devices must be stopped.
pub fn save(memory: &Memory, file: &File) -> Result<()> {
    // First, because a file system may break up a write that makes the file longer.
    file.set_len(memory.iter().map(|region| region.len()).sum())?;
    let mut offset = 0;
    for region in memory.iter() {
        // SAFETY: the region is mapped and readable, and with the VM stopped nothing writes to it.
        let bytes = unsafe { std::slice::from_raw_parts(region.as_ptr(), region.size()) };
        for piece in bytes.chunks(HUGE_PAGE) {
            write_piece(piece, file, offset)?;
            offset += piece.len() as u64;
        }
    }
    Ok(())
}

/// One that is a quarter full goes out in one write, so that the page cache holds it as a huge page.
fn write_piece(bytes: &[u8], file: &File, offset: u64) -> std::io::Result<()> {
    match bytes.chunks(PAGE).filter(|page| *page != [0; PAGE]).count() {
        0 => Ok(()),
        used if 4 * used * PAGE >= bytes.len() => file.write_all_at(bytes, offset),
        _ => write_sparse(bytes, file, offset),
    }
}

fn write_sparse(bytes: &[u8], file: &File, offset: u64) -> std::io::Result<()> {
    let mut start = 0;
    for end in (0..=bytes.len()).step_by(PAGE) {
        if bytes.get(end..end + PAGE).is_none_or(|page| page == [0; PAGE]) {
            file.write_all_at(&bytes[start..end], offset + start as u64)?;
            start = end + PAGE;
        }
    }
    Ok(())
}

/// Maps a saved image privately over the guest's untouched memory. Nothing is copied until the guest writes.
///
/// A file's pages are copied 4 KiB at a time, so where the image has a hole of a huge page, memory stays anonymous.
pub fn map_saved(memory: &Memory, file: &File) -> Result<()> {
    let found = file.metadata()?.len();
    let expected = memory.iter().map(|r| r.len()).sum::<u64>();
    ensure!(found == expected, "its memory file is truncated: {found} bytes, not {expected}");
    let mut offset = 0;
    for region in memory.iter() {
        for run in written_runs(file, offset, region.size())? {
            let protection = ProtFlags::READ | ProtFlags::WRITE;
            let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
            let start = region.as_ptr().wrapping_add(run.start).cast();
            // SAFETY: this replaces a part of the region's own mapping with an equally usable one. Guest
            // memory is only reached through volatile accesses, and KVM follows the change.
            unsafe { mmap(start, run.len(), protection, flags, file, offset + run.start as u64) }
                .context("cannot map its memory file")?;
        }
        offset += region.len();
    }
    prefer_huge_pages(memory);
    Ok(())
}

/// Where the `length` bytes from `offset` on have data, counted from there and rounded out to huge pages.
fn written_runs(file: &File, offset: u64, length: usize) -> Result<Vec<Range<usize>>> {
    let mut runs = Vec::<Range<usize>>::new();
    let mut next = 0;
    while next < length {
        let data = match seek(file, SeekFrom::Data(offset + next as u64)) {
            Err(Errno::NXIO) => break,
            data => usize::try_from(data.context("cannot read its memory file")? - offset)?,
        };
        if data >= length {
            break;
        }
        let start = data - data % HUGE_PAGE;
        next = length.min(start + HUGE_PAGE);
        match runs.last_mut() {
            Some(last) if last.end == start => last.end = next,
            _ => runs.push(start..next),
        }
    }
    Ok(runs)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::MetadataExt;
    use vm_memory::{Bytes, GuestAddress};

    fn two_regions() -> Memory {
        Memory::from_ranges(&[(GuestAddress(0), 4 << 20), (GuestAddress(1 << 32), 4 << 20)]).unwrap()
    }

    #[test]
    fn a_saved_image_is_sparse_and_its_clones_are_private() {
        let addresses = [0, 0x1fff, 0x3f_ffff, 1 << 32, (1 << 32) + 0x3f_ffff].map(GuestAddress);
        let original = two_regions();
        let file = tempfile::tempfile().unwrap();
        for address in addresses {
            original.write_obj(7u8, address).unwrap();
        }
        save(&original, &file).unwrap();
        assert!(file.metadata().unwrap().blocks() * 512 < 1 << 20);

        for clone in [two_regions(), two_regions()] {
            map_saved(&clone, &file).unwrap();
            for address in addresses {
                assert_eq!(clone.read_obj::<u8>(address).unwrap(), 7);
                clone.write_obj(9u8, address).unwrap();
            }
        }
        file.set_len(4096).unwrap();
        assert!(map_saved(&two_regions(), &file).unwrap_err().to_string().contains("truncated"));
    }

    #[test]
    fn full_sparse_and_empty_pieces_all_come_back() {
        // The first region ends half-way through a huge page.
        let ranges = [(GuestAddress(0), 9 << 20), (GuestAddress(1 << 32), 7 << 20)];
        let [original, clone] = [(); 2].map(|()| Memory::from_ranges(&ranges).unwrap());
        let written =
            [(0x20_1000, 3 << 19), (0x8f_ffff, 1), ((1 << 32) + 0x40_0000, 1), ((1 << 32) + 0x6f_ffff, 1)];
        for (address, length) in written {
            original.write_slice(&vec![7; length], GuestAddress(address)).unwrap();
        }
        let file = tempfile::tempfile().unwrap();
        save(&original, &file).unwrap();
        assert_eq!(written_runs(&file, 0, 9 << 20).unwrap(), [2 << 20..4 << 20, 8 << 20..9 << 20]);
        map_saved(&clone, &file).unwrap();
        for (address, length) in ranges {
            let [before, after] = [&original, &clone].map(|memory| {
                let mut bytes = vec![0; length];
                memory.read_slice(&mut bytes, address).unwrap();
                bytes
            });
            assert!(before == after);
        }
    }
}
