//! Everything specific to x86-64.

mod boot;
mod cpuid;
mod mptable;
mod msrs;
#[cfg(test)]
pub mod sample;
mod state;
mod tsc;

pub use boot::{enter_long_mode, load_linux};
#[cfg(any(test, feature = "fuzz"))]
pub use state::fuzz;

use crate::snapshot::Header;
use anyhow::{Context, Result, ensure};
use kvm_bindings::{
    CpuId, KVM_CAP_PMU_CAPABILITY, KVM_MAX_CPUID_ENTRIES, KVM_PMU_CAP_DISABLE, kvm_enable_cap,
    kvm_pre_fault_memory,
};
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use rustix::io::{Errno, retry_on_intr};
use std::collections::BTreeMap;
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
/// Three pages that Intel's KVM wants for itself.
const TSS_ADDRESS: usize = 0xfffb_d000;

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
    let (vmx, svm) = (__cpuid(1).ecx & cpuid::VMX, __cpuid(0x8000_0001).ecx & cpuid::SVM);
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

/// What this host's KVM offers.
pub struct Host {
    kernel: String,
    /// A restored guest keeps the one that it was saved with.
    cpuid: CpuId,
    /// What a restored guest may have, which is more than a new one gets.
    restorable_features: BTreeMap<String, u32>,
    msrs: Vec<u32>,
}

impl Host {
    pub fn probe(kvm: &Kvm) -> Result<Self> {
        for cap in
            [Cap::Irqchip, Cap::Irqfd, Cap::Ioeventfd, Cap::ImmediateExit, Cap::TscDeadlineTimer, Cap::Xsave2]
        {
            ensure!(kvm.check_extension(cap), "KVM lacks {cap:?}; brood needs Linux 5.17 or later");
        }
        let cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).context("KVM lists no CPU features")?;
        Ok(Self::new(cpuid, kvm.get_msr_index_list()?.as_slice().to_vec()))
    }

    fn new(mut cpuid: CpuId, mut msrs: Vec<u32>) -> Self {
        cpuid::restrict(&mut cpuid);
        let restorable_features = cpuid::features(&cpuid);
        cpuid::retire(&mut cpuid);
        msrs.retain(|&index| !msrs::is_hidden(index));
        let kernel = rustix::system::uname().release().to_string_lossy().into();
        Self { kernel, cpuid, restorable_features, msrs }
    }

    pub fn header(&self, vcpus: u8, memory_mib: u32) -> Header {
        Header {
            vmm: env!("CARGO_PKG_VERSION").into(),
            host_kernel: self.kernel.clone(),
            cpu_vendor: cpuid::vendor(&self.cpuid),
            cpu_features: cpuid::features(&self.cpuid),
            cpu_model: cpuid::fingerprint(&self.cpuid),
            vcpus,
            memory_mib,
        }
    }

    /// What a snapshot is checked against, for a VM with that header.
    pub fn most_restorable(&self, header: &Header) -> Header {
        Header { cpu_features: self.restorable_features.clone(), ..header.clone() }
    }

    /// Makes the interrupt controllers and the vCPUs.
    pub fn create_machine(&self, vm: &VmFd, count: u8) -> Result<Vec<VcpuFd>> {
        vm.set_tss_address(TSS_ADDRESS)?;
        vm.create_irq_chip()?;
        (0..count)
            .map(|index| {
                let vcpu = vm.create_vcpu(index.into())?;
                vcpu.set_cpuid2(&cpuid::for_vcpu(&self.cpuid, index, count)?)?;
                Ok(vcpu)
            })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::snapshot::{Likeness, Sections};
    use kvm_bindings::kvm_cpuid_entry2;

    /// With AVX2, and the x87, SSE and AVX state.
    fn cpu(has_mpx: bool) -> CpuId {
        let mpx = u32::from(has_mpx);
        let features = kvm_cpuid_entry2 { function: 7, ebx: 0x20 | mpx << 14, ..Default::default() };
        let state = kvm_cpuid_entry2 { function: 0xd, eax: 0b111 | (mpx * 0b11000), ..Default::default() };
        CpuId::from_entries(&[features, state]).unwrap()
    }

    fn resume(saved: &Header, cpu: CpuId) -> Result<Sections> {
        let file = tempfile::tempfile().unwrap();
        Sections::default().write(saved, &file).unwrap();
        let host = Host::new(cpu, Vec::new());
        Sections::read(&file, &host.most_restorable(&host.header(1, 64)), Likeness::Compatible)
    }

    #[test]
    fn a_new_guest_has_no_mpx_and_so_resumes_on_a_cpu_without_it() {
        let saved = Host::new(cpu(true), Vec::new()).header(1, 64);
        assert_eq!(saved.cpu_features, cpuid::features(&cpu(false)));
        resume(&saved, cpu(false)).unwrap();
    }

    #[test]
    fn a_guest_that_was_given_mpx_resumes_where_the_cpu_has_it() {
        let header = Host::new(cpu(true), Vec::new()).header(1, 64);
        let saved = Header { cpu_features: cpuid::features(&cpu(true)), ..header };
        resume(&saved, cpu(true)).unwrap();
        assert!(
            resume(&saved, cpu(false)).unwrap_err().to_string().ends_with("lacks 0x4000 in CPUID 7.0.ebx")
        );
    }
}
