//! What this host's KVM offers a guest.

use super::{cpuid, io_apic, msrs};
use crate::error::KvmUnusable;
use crate::snapshot::Header;
use anyhow::{Context, Result, ensure};
use kvm_bindings::{CpuId, KVM_CAP_SPLIT_IRQCHIP, KVM_MAX_CPUID_ENTRIES, kvm_enable_cap};
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use std::collections::BTreeMap;

/// Three pages that Intel's KVM wants for itself.
const TSS_ADDRESS: usize = 0xfffb_d000;

pub struct Host {
    kernel: String,
    /// What a new guest gets. A restored guest keeps the CPUID that it was saved with.
    pub(super) cpuid: CpuId,
    /// What a restored guest may have, which is more than a new one gets.
    restorable_features: BTreeMap<String, u32>,
    pub(super) msrs: Vec<u32>,
}

impl Host {
    pub fn probe(kvm: &Kvm) -> Result<Self> {
        for cap in [
            Cap::SplitIrqchip,
            Cap::SignalMsi,
            Cap::Ioeventfd,
            Cap::ImmediateExit,
            Cap::TscDeadlineTimer,
            Cap::Xsave2,
        ] {
            ensure!(
                kvm.check_extension(cap),
                KvmUnusable::new(format!("KVM lacks {cap:?}; brood needs Linux 5.17 or later"))
            );
        }
        let cpuid = kvm
            .get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)
            .context(KvmUnusable::new("KVM lists no CPU features"))?;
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

    /// Makes the vCPUs with their local APICs. They can add memory slots, so this comes before any ioeventfd, for the
    /// reason that heads [`io_apic`].
    pub fn create_machine(&self, vm: &VmFd, count: u8) -> Result<Vec<VcpuFd>> {
        vm.set_tss_address(TSS_ADDRESS)?;
        let args = [io_apic::PINS.into(), 0, 0, 0];
        vm.enable_cap(&kvm_enable_cap { cap: KVM_CAP_SPLIT_IRQCHIP, args, ..Default::default() })?;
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
