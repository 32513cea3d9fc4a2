//! Guest memory, and its image in a snapshot: the regions back to back in one sparse file.

use crate::arch;
use anyhow::{Context, Result, ensure};
use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

pub type Memory = GuestMemoryMmap<()>;
const PAGE: usize = 4096;

/// Reserves the guest's memory and gives it to KVM. No page is touched.
pub fn create(vm: &VmFd, mib: u32) -> Result<&'static Memory> {
    let memory = Memory::from_ranges(&arch::ram_ranges((mib as usize) << 20))
        .with_context(|| format!("cannot reserve {mib} MiB of guest memory"))?;
    let memory: &'static Memory = Box::leak(Box::new(memory));
    for (slot, region) in (0..).zip(memory.iter()) {
        let slot = kvm_userspace_memory_region {
            slot,
            guest_phys_addr: region.start_addr().0,
            memory_size: region.len(),
            userspace_addr: region.as_ptr() as u64,
            flags: 0,
        };
        // SAFETY: the regions do not overlap, and being leaked they stay mapped for good.
        unsafe { vm.set_user_memory_region(slot) }.context("KVM refused the guest's memory")?;
    }
    Ok(memory)
}

/// A boot touches tens of MiB once each, which huge pages do in a few faults.
pub fn prefer_huge_pages(memory: &Memory) {
    for region in memory.iter() {
        // SAFETY: this advice changes no contents. A host without huge pages refuses it, harmlessly.
        let _ = unsafe { madvise(region.as_ptr().cast(), region.size(), Advice::LinuxHugepage) };
    }
}

/// Writes every page that is not all zeros. The vCPUs and devices must be stopped.
pub fn save(memory: &Memory, file: &File) -> Result<()> {
    let mut offset = 0;
    for region in memory.iter() {
        // SAFETY: the region is mapped and readable, and with the VM stopped nothing writes to it.
        let bytes = unsafe { std::slice::from_raw_parts(region.as_ptr(), region.size()) };
        write_sparse(bytes, file, offset)?;
        offset += region.len();
    }
    Ok(file.set_len(offset)?)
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

/// Maps a saved image privately over the guest's memory. Nothing is copied until the guest writes.
pub fn map_saved(memory: &Memory, file: &File) -> Result<()> {
    let (found, expected) = (file.metadata()?.len(), memory.iter().map(|r| r.len()).sum::<u64>());
    ensure!(found == expected, "its memory file is truncated: {found} bytes, not {expected}");
    let mut offset = 0;
    for region in memory.iter() {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: this replaces exactly the region's own mapping with an equally usable one. Guest
        // memory is only reached through volatile accesses, and KVM follows the change.
        unsafe { mmap(region.as_ptr().cast(), region.size(), protection, flags, file, offset) }
            .context("cannot map its memory file")?;
        offset += region.len();
    }
    Ok(())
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
        let (original, file) = (two_regions(), tempfile::tempfile().unwrap());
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
}
