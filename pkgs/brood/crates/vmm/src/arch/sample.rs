//! What KVM might hold, with values that tell the fields apart.

use super::state::{Cpu, Machine};
use crate::snapshot::Sections;
use anyhow::Result;
use kvm_bindings::*;

pub fn save(sections: &mut Sections) -> Result<()> {
    let mut xsave = Xsave::new(2)?;
    xsave.as_mut_slice().copy_from_slice(&[4, 5]);
    let mut lapic = kvm_lapic_state::default();
    lapic.regs[1] = 8;
    let cpu = Cpu {
        mp_state: kvm_mp_state { mp_state: 1 },
        regs: kvm_regs { rip: 2, ..Default::default() },
        sregs: kvm_sregs { cr3: 3, ..Default::default() },
        xsave,
        xcrs: kvm_xcrs { nr_xcrs: 6, ..Default::default() },
        debug_regs: kvm_debugregs { dr7: 7, ..Default::default() },
        lapic,
        msrs: vec![(0xc000_0082, 9)],
        tsc_deadline: 10,
        events: kvm_vcpu_events { flags: 11, ..Default::default() },
    };
    let chip = kvm_irqchip { chip_id: KVM_IRQCHIP_IOAPIC, ..Default::default() };
    let machine = Machine { irqchips: vec![chip], clock_nanos: 12, tsc: 13, tsc_khz: 14 };
    let leaf = kvm_cpuid_entry2 { function: 7, ebx: 15, ..Default::default() };
    sections.put("vcpu0", &cpu)?;
    sections.put("machine", &machine)?;
    sections.put("cpuid", &CpuId::from_entries(&[leaf])?)
}

/// Reads each of those sections, and writes it again.
pub fn copy(from: &Sections, to: &mut Sections) -> Result<()> {
    to.put("vcpu0", &from.get::<Cpu>("vcpu0")?)?;
    to.put("machine", &from.get::<Machine>("machine")?)?;
    to.put("cpuid", &from.get::<CpuId>("cpuid")?)
}
