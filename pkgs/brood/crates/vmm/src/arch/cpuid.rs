//! What the CPU tells the guest about itself: one socket, a core per vCPU, and only features whose
//! state a snapshot holds.

use anyhow::Result;
use kvm_bindings::{CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2};
use std::collections::BTreeMap;

pub const VMX: u32 = 1 << 5;
pub const SVM: u32 = 1 << 2;
const PERF_CAPABILITIES: u32 = 1 << 15;
const TSC_DEADLINE: u32 = 1 << 24;
const HYPERVISOR: u32 = 1 << 31;
const MACHINE_CHECK: u32 = 1 << 7 | 1 << 14;
const MTRR: u32 = 1 << 12;
const MULTI_CORE: u32 = 1 << 28;
const SGX: u32 = 1 << 2;
const MPX: u32 = 1 << 14;
const SHADOW_STACK: u32 = 1 << 7;
const BRANCH_TRACKING: u32 = 1 << 20;
const AMX: u32 = 1 << 22 | 1 << 24 | 1 << 25;
const AMX_FP16: u32 = 1 << 21;
const XSTATE_MPX: u32 = 1 << 3 | 1 << 4;
const XSTATE_CET: u32 = 1 << 11 | 1 << 12;
const XSTATE_AMX: u32 = 1 << 17 | 1 << 18;
const AMD_PERF_COUNTERS: u32 = 1 << 23;
const INVARIANT_TSC: u32 = 1 << 8;
/// A fault that the host has yet to answer would be lost in a snapshot.
const KVM_ASYNC_FAULTS: u32 = 1 << 4 | 1 << 10 | 1 << 14;

pub fn restrict(cpuid: &mut CpuId) {
    // Performance counters, SGX, AMX, SVM, and topology, which `for_vcpu` gives anew.
    cpuid.retain(|leaf| {
        !matches!(leaf.function, 0xa | 0xb | 0x12 | 0x1d..=0x1f | 0x8000_000a | 0x8000_0022 | 0x8000_0026)
    });
    for leaf in cpuid.as_mut_slice() {
        match (leaf.function, leaf.index) {
            (1, _) => {
                leaf.ecx = leaf.ecx & !(VMX | PERF_CAPABILITIES) | TSC_DEADLINE | HYPERVISOR;
                leaf.edx &= !(MACHINE_CHECK | MTRR);
            }
            (7, 0) => {
                leaf.ebx &= !SGX;
                leaf.ecx &= !SHADOW_STACK;
                leaf.edx &= !(BRANCH_TRACKING | AMX);
            }
            (7, 1) => leaf.eax &= !AMX_FP16,
            (0xd, 0) => leaf.eax &= !XSTATE_AMX,
            (0xd, 1) => leaf.ecx &= !XSTATE_CET,
            (0x4000_0001, _) => leaf.eax &= !KVM_ASYNC_FAULTS,
            (0x8000_0001, _) => {
                leaf.ecx &= !(SVM | AMD_PERF_COUNTERS);
                leaf.edx &= !(MACHINE_CHECK | MTRR);
            }
            _ => {}
        }
    }
}

/// Hides from new guests what earlier releases gave to theirs, which keep it. Newer CPUs lack MPX, so a guest that
/// has seen it could not resume on one.
pub fn retire(cpuid: &mut CpuId) {
    cpuid.retain(|leaf| !matches!((leaf.function, leaf.index), (0xd, 3 | 4)));
    for leaf in cpuid.as_mut_slice() {
        match (leaf.function, leaf.index) {
            (7, 0) => leaf.ebx &= !MPX,
            (0xd, 0) => leaf.eax &= !XSTATE_MPX,
            _ => {}
        }
    }
}

pub fn for_vcpu(host: &CpuId, index: u8, count: u8) -> Result<CpuId> {
    let id = u32::from(index);
    let count = u32::from(count);
    let id_bits = count.next_power_of_two().ilog2();
    let mut cpuid = host.clone();
    for leaf in cpuid.as_mut_slice() {
        match leaf.function {
            1 => {
                leaf.ebx = leaf.ebx & 0xffff | count << 16 | id << 24;
                leaf.edx |= MULTI_CORE;
            }
            // Caches: the third level is shared, and the others are each core's own.
            4 | 0x8000_001d if leaf.eax & 0x1f != 0 => {
                let sharers = if leaf.eax >> 5 & 7 >= 3 { count - 1 } else { 0 };
                let cores = if leaf.function == 4 { count - 1 } else { 0 };
                leaf.eax = leaf.eax & 0x3fff | sharers << 14 | cores << 26;
            }
            0x8000_0008 => leaf.ecx = id_bits << 12 | (count - 1),
            0x8000_001e => {
                leaf.eax = id;
                leaf.ebx = id;
                leaf.ecx = 0;
            }
            _ => {}
        }
    }
    // Extended topology: the thread level, the core level, and the end of the list.
    for (index, eax, ebx, kind) in [(0, 0, 1, 1), (1, id_bits, count, 2), (2, 0, 0, 0)] {
        cpuid.push(kvm_cpuid_entry2 {
            function: 0xb,
            index,
            flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
            eax,
            ebx,
            ecx: kind << 8 | index,
            edx: id,
            ..Default::default()
        })?;
    }
    Ok(cpuid)
}

/// The model and feature registers, leaving out those that depend on which core was asked.
pub fn fingerprint(cpuid: &CpuId) -> String {
    let registers = cpuid.as_slice().iter().flat_map(|leaf| match (leaf.function, leaf.index) {
        (0 | 7 | 0x4000_0001 | 0x8000_0001, _) => vec![leaf.eax, leaf.ebx, leaf.ecx, leaf.edx],
        (1, _) | (0xd, 0 | 1) => vec![leaf.eax, leaf.ecx, leaf.edx],
        (0x8000_0008, _) => vec![leaf.eax, leaf.ebx],
        // New microcode announces AMD's mitigations here, and a guest picks its own only as it boots.
        (0x8000_0021, _) => vec![leaf.eax, leaf.ecx],
        _ => vec![],
    });
    registers.map(|register| format!("{register:x}")).collect::<Vec<_>>().join(".")
}

pub fn has_invariant_tsc(cpuid: &CpuId) -> bool {
    cpuid.as_slice().iter().any(|leaf| leaf.function == 0x8000_0007 && leaf.edx & INVARIANT_TSC != 0)
}

pub fn vendor(cpuid: &CpuId) -> String {
    let first = cpuid.as_slice().iter().filter(|leaf| leaf.function == 0);
    let bytes: Vec<_> =
        first.flat_map(|leaf| [leaf.ebx, leaf.edx, leaf.ecx]).flat_map(u32::to_le_bytes).collect();
    String::from_utf8_lossy(&bytes).into()
}

/// The registers in which each bit is something that a guest may have come to rely on.
pub fn features(cpuid: &CpuId) -> BTreeMap<String, u32> {
    let registers = cpuid.as_slice().iter().flat_map(|leaf| {
        let registers = match (leaf.function, leaf.index) {
            (1 | 0x8000_0001, _) => vec![("ecx", leaf.ecx), ("edx", leaf.edx)],
            (7, 0) => vec![("ebx", leaf.ebx), ("ecx", leaf.ecx), ("edx", leaf.edx)],
            (7, 1) | (0xd, 0 | 1) | (0x4000_0001, _) => vec![("eax", leaf.eax)],
            (0x8000_0008, _) => vec![("ebx", leaf.ebx)],
            _ => vec![],
        };
        registers.into_iter().map(|(name, bits)| (format!("{:x}.{}.{name}", leaf.function, leaf.index), bits))
    });
    registers.collect()
}
