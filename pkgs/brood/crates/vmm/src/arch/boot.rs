//! Linux's 64-bit boot protocol, with no firmware before it.

use super::mptable;
use crate::memory::Memory;
use anyhow::{Context, Result};
use kvm_bindings::{kvm_dtable, kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use linux_loader::bootparam::{boot_e820_entry, boot_params};
use linux_loader::loader::{Elf, KernelLoader};
use std::fs::File;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

const GDT: u64 = 0x500;
const ZERO_PAGE: u64 = 0x7000;
const STACK_TOP: u64 = 0x9000;
const PML4: u64 = 0x9000;
const PDPT: u64 = 0xa000;
const PAGE_DIRECTORY: u64 = 0xb000;
const COMMAND_LINE: u32 = 0x2_0000;
const HIGH_MEMORY: u64 = 0x10_0000;
const E820_RAM: u32 = 1;

/// Returns the kernel's entry point.
pub fn load_linux(
    memory: &Memory,
    kernel: &mut File,
    initramfs: &mut File,
    command_line: &str,
    vcpus: u8,
) -> Result<u64> {
    let loaded = Elf::load(memory, None, kernel, Some(GuestAddress(HIGH_MEMORY)))
        .context("the guest kernel is not a whole, uncompressed ELF vmlinux that fits in memory")?;

    let low_end = memory.iter().next().context("the guest has no memory")?.len();
    let size = initramfs.metadata()?.len();
    let address = (low_end.checked_sub(size).map(|address| address & !0xfff))
        .filter(|address| *address >= loaded.kernel_end)
        .context("the kernel and the agent do not fit in the guest's memory")?;
    memory
        .read_exact_volatile_from(GuestAddress(address), initramfs, usize::try_from(size)?)
        .context("cannot read the agent's initramfs")?;

    memory.write_slice(command_line.as_bytes(), GuestAddress(COMMAND_LINE.into()))?;
    memory.write_slice(&mptable::build(vcpus), GuestAddress(mptable::ADDRESS.into()))?;

    let mut params = boot_params::default();
    params.hdr.boot_flag = 0xaa55;
    params.hdr.header = u32::from_le_bytes(*b"HdrS");
    params.hdr.type_of_loader = 0xff;
    params.hdr.cmd_line_ptr = COMMAND_LINE;
    params.hdr.ramdisk_image = address.try_into()?;
    params.hdr.ramdisk_size = size.try_into()?;
    let low = [(0, mptable::ADDRESS.into()), (HIGH_MEMORY, low_end - HIGH_MEMORY)];
    let high = memory.iter().skip(1).map(|region| (region.start_addr().0, region.len()));
    for (addr, size) in low.into_iter().chain(high) {
        params.e820_table[usize::from(params.e820_entries)] =
            boot_e820_entry { addr, size, r#type: E820_RAM };
        params.e820_entries += 1;
    }
    memory.write_obj(params, GuestAddress(ZERO_PAGE))?;
    Ok(loaded.kernel_load.0)
}

/// Points the first vCPU at `entry`, in long mode with the first GiB mapped to itself.
pub fn enter_long_mode(memory: &Memory, vcpu: &VcpuFd, entry: u64) -> Result<()> {
    const PRESENT_WRITABLE: u64 = 3;
    const HUGE: u64 = 1 << 7;
    memory.write_obj(PDPT | PRESENT_WRITABLE, GuestAddress(PML4))?;
    memory.write_obj(PAGE_DIRECTORY | PRESENT_WRITABLE, GuestAddress(PDPT))?;
    let pages: Vec<u8> =
        (0..512).flat_map(|page| (page << 21 | HUGE | PRESENT_WRITABLE).to_le_bytes()).collect();
    memory.write_slice(&pages, GuestAddress(PAGE_DIRECTORY))?;

    // The protocol wants flat code at selector 0x10 and flat data at 0x18.
    memory.write_obj([0, 0, 0x00af_9b00_0000_ffff_u64, 0x00cf_9300_0000_ffff], GuestAddress(GDT))?;
    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() };
    let data = kvm_segment { selector: 0x18, type_: 3, db: 1, ..flat };

    let mut sregs = vcpu.get_sregs()?;
    sregs.gdt = kvm_dtable { base: GDT, limit: 31, ..Default::default() };
    sregs.idt = kvm_dtable::default();
    sregs.cs = kvm_segment { selector: 0x10, type_: 11, l: 1, ..flat };
    sregs.ds = data;
    sregs.es = data;
    sregs.fs = data;
    sregs.gs = data;
    sregs.ss = data;
    // Intel refuses to enter long mode without a busy 64-bit task segment.
    sregs.tr = kvm_segment { limit: 0x67, type_: 11, present: 1, ..Default::default() };
    // Protection and paging with the caches on; physical address extension; long mode, active.
    sregs.cr0 = 0x8000_0011;
    sregs.cr3 = PML4;
    sregs.cr4 = 0x20;
    sregs.efer = 0x500;
    vcpu.set_sregs(&sregs)?;
    Ok(vcpu.set_regs(&kvm_regs {
        rip: entry,
        rsi: ZERO_PAGE,
        rsp: STACK_TOP,
        rflags: 2,
        ..Default::default()
    })?)
}
