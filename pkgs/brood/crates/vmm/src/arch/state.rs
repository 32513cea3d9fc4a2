//! Saving and restoring the vCPUs, the interrupt controllers and the clock.

use super::host::Host;
use super::io_apic::IoApic;
use super::msrs::{self, Registers};
use super::{cpuid, tsc};
use crate::snapshot::{Section, Sections};
use anyhow::{Context, Result, ensure};
use kvm_bindings::*;
use kvm_ioctls::{Cap, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};
use std::sync::MutexGuard;

const MSR_TSC: u32 = 0x10;
const MSR_DEBUGCTL: u32 = 0x1d9;
const MSR_TSC_DEADLINE: u32 = 0x6e0;

const fn request<T>(direction: u32, number: u32) -> u32 {
    #[expect(clippy::cast_possible_truncation, reason = "KVM's structures are a few KiB")]
    let size = size_of::<T>() as u32;
    direction << 30 | size << 16 | KVMIO << 8 | number
}
const SET: u32 = 1;
const GET: u32 = 2;

pub const PRE_FAULT_MEMORY: u32 = request::<kvm_pre_fault_memory>(GET | SET, 0xd5);

pub const IOCTLS: &[u32] = &[
    PRE_FAULT_MEMORY,
    request::<()>(0, 0x80), // KVM_RUN
    request::<()>(0, 0x03), // KVM_CHECK_EXTENSION
    request::<()>(0, 0xa2), // KVM_SET_TSC_KHZ
    request::<()>(0, 0xa3), // KVM_GET_TSC_KHZ
    request::<()>(0, 0xad), // KVM_KVMCLOCK_CTRL
    request::<kvm_msi>(SET, 0xa5),
    request::<kvm_ioeventfd>(SET, 0x79),
    request::<kvm_cpuid2>(SET, 0x90),
    request::<kvm_clock_data>(SET, 0x7b),
    request::<kvm_clock_data>(GET, 0x7c),
    request::<kvm_regs>(GET, 0x81),
    request::<kvm_regs>(SET, 0x82),
    request::<kvm_sregs>(GET, 0x83),
    request::<kvm_sregs>(SET, 0x84),
    request::<kvm_msrs>(GET | SET, 0x88),
    request::<kvm_msrs>(SET, 0x89),
    request::<kvm_lapic_state>(GET, 0x8e),
    request::<kvm_lapic_state>(SET, 0x8f),
    request::<kvm_mp_state>(GET, 0x98),
    request::<kvm_mp_state>(SET, 0x99),
    request::<kvm_vcpu_events>(GET, 0x9f),
    request::<kvm_vcpu_events>(SET, 0xa0),
    request::<kvm_debugregs>(GET, 0xa1),
    request::<kvm_debugregs>(SET, 0xa2),
    request::<kvm_xsave>(GET, 0xcf),
    request::<kvm_xsave>(SET, 0xa5),
    request::<kvm_xcrs>(GET, 0xa6),
    request::<kvm_xcrs>(SET, 0xa7),
];

#[derive(Serialize, Deserialize)]
pub(super) struct Machine {
    pub irqchips: Vec<kvm_irqchip>,
    pub clock_nanos: u64,
    /// One value for all vCPUs, so that KVM gives them one offset and time never runs backwards.
    pub tsc: u64,
    pub tsc_khz: u32,
}

impl Section for Machine {
    const VERSION: u32 = 1;
}

#[derive(Serialize, Deserialize)]
pub(super) struct Cpu {
    pub mp_state: kvm_mp_state,
    pub regs: kvm_regs,
    pub sregs: kvm_sregs,
    pub xsave: Xsave,
    pub xcrs: kvm_xcrs,
    pub debug_regs: kvm_debugregs,
    pub lapic: kvm_lapic_state,
    pub msrs: Vec<(u32, u64)>,
    pub tsc_deadline: u64,
    pub events: kvm_vcpu_events,
}

impl Section for Cpu {
    const VERSION: u32 = 1;
}

impl Section for CpuId {
    const VERSION: u32 = 1;
}

impl Host {
    pub fn save(
        &self,
        vm: &VmFd,
        vcpus: &[MutexGuard<VcpuFd>],
        io_apic: &IoApic,
        sections: &mut Sections,
    ) -> Result<()> {
        for (index, vcpu) in vcpus.iter().enumerate() {
            sections.put(&format!("vcpu{index}"), &self.save_cpu(vm, vcpu)?)?;
        }
        let machine = Machine {
            irqchips: io_apic.save(),
            clock_nanos: vm.get_clock()?.clock,
            tsc: vcpus[0].read(MSR_TSC)?.context("KVM hides the TSC")?,
            tsc_khz: vcpus[0].get_tsc_khz()?,
        };
        sections.put("cpuid", &self.cpuid)?;
        sections.put("machine", &machine)
    }

    fn save_cpu(&self, vm: &VmFd, vcpu: &VcpuFd) -> Result<Cpu> {
        // First, because reading it lets KVM accept pending start-up interrupts, which change the rest.
        let mp_state = vcpu.get_mp_state()?;
        let mut xsave = Xsave::new(extra_xsave_words(vm)?)?;
        // SAFETY: the buffer has the size that KVM just asked for.
        unsafe { vcpu.get_xsave2(&mut xsave) }?;
        let mut msrs = Vec::new();
        for &index in self.msrs.iter().filter(|index| ![MSR_TSC, MSR_TSC_DEADLINE].contains(index)) {
            // KVM's list includes registers of features that this guest was not given.
            msrs.extend(vcpu.read(index)?.map(|value| (index, value)));
        }
        // Zero is its reset value, and AMD's KVM logs a warning for every write to it.
        msrs.retain(|msr| *msr != (MSR_DEBUGCTL, 0));
        Ok(Cpu {
            mp_state,
            regs: vcpu.get_regs()?,
            sregs: vcpu.get_sregs()?,
            xsave,
            xcrs: vcpu.get_xcrs()?,
            debug_regs: vcpu.get_debug_regs()?,
            lapic: vcpu.get_lapic()?,
            msrs,
            tsc_deadline: vcpu.read(MSR_TSC_DEADLINE)?.context("KVM hides the TSC deadline")?,
            events: vcpu.get_vcpu_events()?,
        })
    }

    pub fn restore(
        &mut self,
        vm: &VmFd,
        vcpus: &[MutexGuard<VcpuFd>],
        io_apic: &IoApic,
        sections: &Sections,
    ) -> Result<()> {
        let saved: CpuId = sections.get("cpuid")?;
        let has_other_clock = cpuid::has_invariant_tsc(&saved) != cpuid::has_invariant_tsc(&self.cpuid);
        if has_other_clock || cpuid::fingerprint(&saved) != cpuid::fingerprint(&self.cpuid) {
            for (index, vcpu) in (0..).zip(vcpus) {
                let cpuid = cpuid::for_vcpu(&saved, index, vcpus.len().try_into()?)?;
                vcpu.set_cpuid2(&cpuid).context("KVM refused its CPU's features")?;
            }
            self.cpuid = saved;
        }
        let machine: Machine = sections.get("machine")?;
        // Older kernels drop a TSC that is within a second of the vCPU's own, as a young guest's is.
        msrs::restore(&*vcpus[0], &[(MSR_TSC, machine.tsc.wrapping_add(1 << 40))])?;
        for (index, vcpu) in vcpus.iter().enumerate() {
            let cpu = sections.get(&format!("vcpu{index}"))?;
            restore_cpu(vm, vcpu, &cpu, &machine, &self.cpuid)
                .with_context(|| format!("KVM refused its vCPU {index}"))?;
        }
        io_apic.restore(&machine.irqchips)?;
        Ok(vm.set_clock(&kvm_clock_data { clock: machine.clock_nanos, ..Default::default() })?)
    }
}

fn restore_cpu(vm: &VmFd, vcpu: &VcpuFd, cpu: &Cpu, machine: &Machine, guest: &CpuId) -> Result<()> {
    tsc::restore_rate(vm, vcpu, machine.tsc_khz, guest).context("its TSC frequency")?;
    vcpu.set_mp_state(cpu.mp_state)?;
    vcpu.set_regs(&cpu.regs)?;
    vcpu.set_sregs(&cpu.sregs)?;
    ensure!(cpu.xsave.as_slice().len() == extra_xsave_words(vm)?, "its extended state has another size");
    // SAFETY: the buffer has the size that KVM will read, as just checked.
    unsafe { vcpu.set_xsave2(&cpu.xsave) }?;
    vcpu.set_xcrs(&cpu.xcrs)?;
    vcpu.set_debug_regs(&cpu.debug_regs)?;
    vcpu.set_lapic(&cpu.lapic)?;
    // The deadline goes last: KVM drops it unless the APIC is in deadline mode, and arms it against
    // the TSC as it stands. Zero can mean that it expired during the pause, so then it fires at once.
    let deadline = if cpu.tsc_deadline == 0 { machine.tsc } else { cpu.tsc_deadline };
    msrs::restore(
        vcpu,
        &[&[(MSR_TSC, machine.tsc)], &cpu.msrs[..], &[(MSR_TSC_DEADLINE, deadline)]].concat(),
    )?;
    // After the registers, whose setters clear pending exceptions.
    Ok(vcpu.set_vcpu_events(&cpu.events)?)
}

fn extra_xsave_words(vm: &VmFd) -> Result<usize> {
    let bytes = usize::try_from(vm.check_extension_int(Cap::Xsave2))?;
    Ok(bytes.saturating_sub(size_of::<kvm_xsave>()).div_ceil(size_of::<u32>()))
}

/// These sections as far as they go without KVM, which checks their values itself.
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz {
    use super::*;

    pub fn save(sections: &mut Sections) -> Result<()> {
        let cpu = Cpu {
            mp_state: Default::default(),
            regs: Default::default(),
            sregs: Default::default(),
            xsave: Xsave::new(2)?,
            xcrs: Default::default(),
            debug_regs: Default::default(),
            lapic: Default::default(),
            msrs: vec![(MSR_DEBUGCTL, 1)],
            tsc_deadline: 1,
            events: Default::default(),
        };
        sections.put("vcpu0", &cpu)?;
        sections.put(
            "machine",
            &Machine { irqchips: vec![Default::default()], clock_nanos: 1, tsc: 1, tsc_khz: 1 },
        )
    }

    pub fn decode(sections: &Sections) -> Result<()> {
        let cpu: Cpu = sections.get("vcpu0")?;
        let machine: Machine = sections.get("machine")?;
        let _ = IoApic::new(|_| {}).restore(&machine.irqchips);
        // KVM reads as much extended state as this length promises.
        assert_eq!(cpu.xsave.as_fam_struct_ref().len, cpu.xsave.as_slice().len());
        let mut again = Sections::default();
        again.put("vcpu0", &cpu).and(again.put("machine", &machine)).unwrap();
        assert_eq!(again.get::<Cpu>("vcpu0").unwrap().xsave.as_slice(), cpu.xsave.as_slice());
        assert_eq!(again.get::<Machine>("machine").unwrap().irqchips.len(), machine.irqchips.len());
        Ok(())
    }
}
