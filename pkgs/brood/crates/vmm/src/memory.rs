//! Guest memory.

use crate::arch;
use crate::error::KvmUnusable;
use anyhow::{Context, Result};
use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
use rustix::mm::{Advice, madvise};
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

pub type Memory = GuestMemoryMmap<()>;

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
        unsafe { vm.set_user_memory_region(slot) }
            .context(KvmUnusable::new("KVM refused the guest's memory"))?;
    }
    Ok(memory)
}

/// A guest touches its memory in runs, which huge pages do in a few faults.
pub fn prefer_huge_pages(memory: &Memory) {
    advise_on_huge_pages(memory, Advice::LinuxHugepage);
}

/// The page tables then show which small pages the guest has used.
pub fn avoid_huge_pages(memory: &Memory) {
    advise_on_huge_pages(memory, Advice::LinuxNoHugepage);
}

fn advise_on_huge_pages(memory: &Memory, advice: Advice) {
    for region in memory.iter() {
        // SAFETY: this advice changes no contents. A host without huge pages refuses it, harmlessly.
        let _ = unsafe { madvise(region.as_ptr().cast(), region.size(), advice) };
    }
}
