//! Everything specific to x86-64.

mod boot;
mod cpuid;
mod host;
mod io_apic;
mod mptable;
mod msrs;
#[cfg(test)]
pub mod sample;
mod state;
mod tsc;

pub use boot::{enter_long_mode, load_linux};
pub use host::Host;
pub use io_apic::IoApic;
pub use msrs::enable_fast_strings;
#[cfg(any(test, feature = "fuzz"))]
pub use state::fuzz;

use anyhow::{Context, Result, ensure};
use kvm_bindings::{KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE, kvm_enable_cap, kvm_pre_fault_memory};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use rustix::io::{Errno, retry_on_intr};
use std::os::fd::AsRawFd;
use vm_memory::GuestAddress;

pub const SERIAL_PORT: u16 = 0x3f8;
pub const SERIAL_IRQ: u32 = 4;
pub const VIRTIO_BASE: u64 = 0xd000_0000;
pub const VIRTIO_FIRST_IRQ: u32 = 5;

/// A reboot or panic is a triple fault, which ends the VM. There is no PIT to check the I/O APIC
/// against, and a restore moves the TSC and kvm-clock by slightly different amounts.
pub const KERNEL_PARAMETERS: &str = "reboot=t no_timer_check tsc=nowatchdog";

/// RAM stops here, for devices, and goes on at 4 GiB.
const LOW_RAM_END: usize = 3 << 30;

pub const IOCTLS: &[u32] = state::IOCTLS;

pub fn ram_ranges(bytes: usize) -> Vec<(GuestAddress, usize)> {
    let mut ranges = vec![(GuestAddress(0), bytes.min(LOW_RAM_END))];
    if bytes > LOW_RAM_END {
        ranges.push((GuestAddress(1 << 32), bytes - LOW_RAM_END));
    }
    ranges
}

/// `/dev/kvm` can exist on a CPU without hardware virtualisation, and then cannot boot Linux.
pub fn check_cpu() -> Result<()> {
    use std::arch::x86_64::__cpuid;
    let vmx = __cpuid(1).ecx & cpuid::VMX;
    let svm = __cpuid(0x8000_0001).ecx & cpuid::SVM;
    ensure!(
        vmx | svm != 0,
        "the CPU has neither vmx nor svm; enable virtualisation in the firmware, or nesting in the hypervisor"
    );
    Ok(())
}

pub fn create_vm(kvm: &Kvm) -> Result<VmFd> {
    // KVM locks each mapping of the process, and gives up at any signal, even that of a cgroup's freezer.
    let vm = retry_on_intr(|| kvm.create_vm().map_err(|error| Errno::from_raw_os_error(error.errno())))?;
    // Four of AMD's counters have no bit in CPUID to hide them by. Linux 5.17 cannot turn them off for one VM.
    if kvm.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into()) > 0 {
        let args = [KVM_PMU_CAP_DISABLE.into(), 0, 0, 0];
        vm.enable_cap(&kvm_enable_cap { cap: KVM_CAP_PMU_CAPABILITY, args, ..Default::default() })
            .context("it cannot turn off the performance counters")?;
    }
    Ok(vm)
}

/// Keeps the guest's lockup detectors from blaming it for the time that it was stopped.
pub fn announce_pause(vcpu: &VcpuFd) {
    // Fails only on a vCPU that has not turned kvm-clock on, and so has nobody to tell.
    let _ = vcpu.kvmclock_ctrl();
}

/// Maps guest memory into the nested page tables, so that the guest need not fault on it.
pub fn map_ahead(vcpu: &VcpuFd, address: u64, bytes: usize) {
    let mut range = kvm_pre_fault_memory { gpa: address, size: bytes as u64, ..Default::default() };
    // SAFETY: the request reads and writes one live local of its type. Linux before 6.11 refuses it, harmlessly.
    unsafe { libc::ioctl(vcpu.as_raw_fd(), state::PRE_FAULT_MEMORY.into(), &raw mut range) };
}
