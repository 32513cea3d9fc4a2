//! Model-specific registers, of which each host kernel knows and allows another set.
//!
//! KVM lists all that it could give to any guest, and fills some with facts about the host. Only those that hold
//! something of this guest's may keep it from resuming.

use anyhow::{Result, ensure};
use kvm_bindings::{KVM_MAX_MSR_ENTRIES, Msrs, kvm_msr_entry};
use kvm_ioctls::VcpuFd;
use std::ops::RangeInclusive;

/// An index and a value.
pub type Msr = (u32, u64);

const MISC_ENABLE: u32 = 0x1a0;
const FAST_STRINGS: u64 = 1;

/// Of features that no guest is offered, by this release or an earlier one. They are neither saved nor restored.
const HIDDEN: &[RangeInclusive<u32>] = &[
    // System management mode: its count and its base.
    0x34..=0x34,
    0x9e..=0x9e,
    // Intel's counters: general, their events, fixed, capabilities, control, and sampling.
    0xc1..=0xc8,
    0x186..=0x18d,
    0x309..=0x30c,
    0x345..=0x345,
    0x38d..=0x391,
    0x3f1..=0x3f2,
    0x600..=0x600,
    // AMD's counters: legacy, core, and control.
    0xc001_0000..=0xc001_0007,
    0xc001_0200..=0xc001_020b,
    0xc000_0300..=0xc000_0303,
    // Machine checks.
    0x17a..=0x17b,
    0x4d0..=0x4d0,
    // AMX's first-use trap.
    0x1c4..=0x1c5,
    // Shadow stacks and branch tracking.
    0x6a0..=0x6a8,
    // Nesting: VMX's capabilities, and SVM's TSC ratio and save area.
    0x480..=0x493,
    0xc000_0104..=0xc000_0104,
    0xc001_0117..=0xc001_0117,
    // Hyper-V.
    0x4000_0000..=0x4000_01ff,
    // KVM's asynchronous faults.
    0x4b56_4d02..=0x4b56_4d02,
    0x4b56_4d06..=0x4b56_4d07,
];

pub fn is_hidden(index: u32) -> bool {
    HIDDEN.iter().any(|range| range.contains(&index))
}

/// A vCPU's. Tests stand in for the KVMs that they cannot run.
pub trait Registers {
    /// `None` if KVM has no such register for this guest.
    fn read(&self, index: u32) -> Result<Option<u64>>;
    /// Stops at the first that KVM refuses, and returns how many it took.
    fn write_some(&self, msrs: &[Msr]) -> Result<usize>;
}

impl Registers for VcpuFd {
    fn read(&self, index: u32) -> Result<Option<u64>> {
        let mut msrs = Msrs::from_entries(&[kvm_msr_entry { index, ..Default::default() }])?;
        Ok((self.get_msrs(&mut msrs)? == 1).then(|| msrs.as_slice()[0].data))
    }

    fn write_some(&self, msrs: &[Msr]) -> Result<usize> {
        let entries = msrs.iter().map(|&(index, data)| kvm_msr_entry { index, data, ..Default::default() });
        Ok(self.set_msrs(&Msrs::from_entries(&Vec::from_iter(entries))?)?)
    }
}

/// Firmware does this on hardware. Without it, Linux on Intel's CPUs copies and clears memory with slower loops.
pub fn enable_fast_strings(vcpu: &impl Registers) -> Result<()> {
    let others = vcpu.read(MISC_ENABLE)?.unwrap_or(0);
    let taken = vcpu.write_some(&[(MISC_ENABLE, others | FAST_STRINGS)])?;
    ensure!(taken == 1, "KVM refused to turn on fast strings");
    Ok(())
}

/// Writes them in order. It fails only if the guest would lose something.
pub fn restore(vcpu: &impl Registers, saved: &[Msr]) -> Result<()> {
    // The first release saved hidden ones too.
    let visible = Vec::from_iter(saved.iter().copied().filter(|&(index, _)| !is_hidden(index)));
    for mut pending in visible.chunks(KVM_MAX_MSR_ENTRIES - 1) {
        while let Some((&refused, rest)) = pending[vcpu.write_some(pending)?..].split_first() {
            check_nothing_is_lost(vcpu, refused)?;
            pending = rest;
        }
    }
    Ok(())
}

fn check_nothing_is_lost(vcpu: &impl Registers, (index, saved): Msr) -> Result<()> {
    // Zero is what KVM saves of a register that the guest lacks or has not used.
    let held = vcpu.read(index)?.unwrap_or(0);
    ensure!(held == saved, "the guest has {saved:#x} in MSR {index:#x}, which this host's KVM does not take");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::cell::RefCell;
    use std::collections::BTreeMap;

    const LSTAR: Msr = (0xc000_0082, 0xffff_ffff_8100_0000);
    const PAT: Msr = (0x277, 0x0407_0506_0007_0106);
    const SPEC_CTRL: u32 = 0x48;
    const XSS: u32 = 0xda0;

    /// It knows no other registers.
    struct Kvm {
        writable: RefCell<BTreeMap<u32, u64>>,
        fixed: BTreeMap<u32, u64>,
    }

    impl Kvm {
        fn with(fixed: &[Msr]) -> Self {
            let writable = RefCell::new([(LSTAR.0, 0), (PAT.0, 0)].into());
            Self { writable, fixed: fixed.iter().copied().collect() }
        }
    }

    impl Registers for Kvm {
        fn read(&self, index: u32) -> Result<Option<u64>> {
            Ok(self.writable.borrow().get(&index).or(self.fixed.get(&index)).copied())
        }

        fn write_some(&self, msrs: &[Msr]) -> Result<usize> {
            assert!(msrs.len() < KVM_MAX_MSR_ENTRIES);
            let mut writable = self.writable.borrow_mut();
            let taken = msrs.iter().take_while(|(index, _)| writable.contains_key(index)).count();
            writable.extend(msrs[..taken].iter().copied());
            Ok(taken)
        }
    }

    /// Restores those between two of the guest's own, which must arrive.
    fn restore_around(kvm: &Kvm, others: &[Msr]) -> Result<()> {
        restore(kvm, &[&[LSTAR], others, &[PAT]].concat())?;
        assert_eq!(*kvm.writable.borrow(), [LSTAR, PAT].into());
        Ok(())
    }

    #[test]
    fn fast_strings_join_the_bits_that_kvm_has_set() {
        let kvm = Kvm::with(&[]);
        kvm.writable.borrow_mut().insert(MISC_ENABLE, 0x1800);
        enable_fast_strings(&kvm).unwrap();
        assert_eq!(kvm.read(MISC_ENABLE).unwrap(), Some(0x1801));
    }

    #[test]
    fn a_hidden_features_register_is_left_out_whatever_it_holds() {
        // Linux 6.12 fills the first with the host's capabilities. Later ones read it as zero, and take only that.
        let saved = [(0x345, 0x32c5), (0x309, 1), (0x6a0, 4), (0x480, 0xda_0400), (0x4000_0010, 99)];
        restore_around(&Kvm::with(&[(0x345, 0)]), &saved).unwrap();
    }

    #[test]
    fn an_unknown_zero_and_a_value_that_is_there_already_are_no_loss() {
        restore_around(&Kvm::with(&[(SPEC_CTRL, 1)]), &[(XSS, 0), (SPEC_CTRL, 1)]).unwrap();
        restore_around(&Kvm::with(&[]), &[(XSS, 0); 3 * KVM_MAX_MSR_ENTRIES]).unwrap();
    }

    #[test]
    fn state_that_cannot_be_set_fails_the_restore_by_name() {
        let refusal =
            |fixed: &[Msr], saved| restore_around(&Kvm::with(fixed), &[saved]).unwrap_err().to_string();
        let expected = "the guest has 0x1 in MSR 0x48, which this host's KVM does not take";
        assert_eq!(refusal(&[], (SPEC_CTRL, 1)), expected);
        assert_eq!(refusal(&[(SPEC_CTRL, 0)], (SPEC_CTRL, 1)), expected);
        assert!(refusal(&[(SPEC_CTRL, 1)], (SPEC_CTRL, 0)).contains("0x0 in MSR 0x48"));
    }
}
