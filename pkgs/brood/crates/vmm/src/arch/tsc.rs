//! The rate of a restored guest's time stamp counter (TSC).
//!
//! Linux measures that rate at each boot, so it differs even on one machine. Where the CPU cannot scale the TSC, as in
//! many nested hosts, KVM refuses a rate that is over 250 ppm below the host's.

use super::cpuid;
use anyhow::{Result, ensure};
use kvm_bindings::CpuId;
use kvm_ioctls::{Cap, VcpuFd, VmFd};

/// Linux's measurement at boot may be off by 500 ppm either way.
const MEASURING_ERROR_PPM: u64 = 1000;

pub fn restore_rate(vm: &VmFd, vcpu: &VcpuFd, saved_khz: u32, guest: &CpuId) -> Result<()> {
    let host_khz = vcpu.get_tsc_khz()?;
    if saved_khz == host_khz {
        return Ok(());
    }
    if saved_khz < host_khz && !vm.check_extension(Cap::TscControl) {
        return check_clock_stays_right(saved_khz, host_khz, cpuid::has_invariant_tsc(guest));
    }
    Ok(vcpu.set_tsc_khz(saved_khz)?)
}

/// For a guest that has to run at the host's higher rate. Its timers then fire early, and it sets them again.
fn check_clock_stays_right(saved_khz: u32, host_khz: u32, has_invariant_tsc: bool) -> Result<()> {
    let excess_ppm = u64::from(host_khz - saved_khz) * 1_000_000 / u64::from(host_khz);
    // Without an invariant TSC, the guest keeps time by kvm-clock, which follows the host's rate.
    ensure!(
        !has_invariant_tsc || excess_ppm <= MEASURING_ERROR_PPM,
        "its clock needs {saved_khz} kHz, and this host's CPU cannot slow down from {host_khz} kHz"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_measurement_of_the_same_counter_is_accepted() {
        check_clock_stays_right(2_594_278, 2_596_140, true).unwrap();
    }

    #[test]
    fn a_faster_counter_is_refused_only_if_the_guest_keeps_time_by_it() {
        check_clock_stays_right(2_000_000, 2_600_000, false).unwrap();
        for saved_khz in [0, 2_000_000, 2_594_000] {
            let error = check_clock_stays_right(saved_khz, 2_600_000, true).unwrap_err();
            assert!(error.to_string().contains("cannot slow down from 2600000 kHz"), "{error}");
        }
    }
}
