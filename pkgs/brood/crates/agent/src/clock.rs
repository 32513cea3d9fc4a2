//! The guest's date, which follows the host's. The worker sends that at a lease, at a resume, and regularly after those.

use anyhow::{Context, Result};
use rustix::time::{ClockId, Timespec, clock_gettime, clock_settime};
use std::io;
use std::ops::RangeInclusive;
use std::time::Duration;

/// Corrections that are made gradually, so that programs see no jump. A message that arrives late makes the guest seem
/// ahead, and a limit on its CPU can delay one by 100 ms.
const GRADUAL_MICROS: RangeInclusive<i64> = -100_000..=20_000;

pub fn follow(unix_nanos: u64) -> Result<()> {
    let hosts = Timespec::try_from(Duration::from_nanos(unix_nanos))?;
    match gradual_correction(clock_gettime(ClockId::Realtime), hosts) {
        Some(micros) => slew(micros).context("cannot slew the clock"),
        None => clock_settime(ClockId::Realtime, hosts).context("cannot set the clock"),
    }
}

/// The microseconds to add to our clock, unless it is so far off that it has to jump.
fn gradual_correction(ours: Timespec, hosts: Timespec) -> Option<i64> {
    let micros = |time: Timespec| time.tv_sec * 1_000_000 + time.tv_nsec / 1_000;
    Some(micros(hosts) - micros(ours)).filter(|correction| GRADUAL_MICROS.contains(correction))
}

/// Linux spreads the correction at 0.5 ms a second. A later slew or jump replaces what is left of it.
fn slew(micros: i64) -> io::Result<()> {
    // SAFETY: the structure holds only integers, for which zero is valid.
    let mut request: libc::timex = unsafe { std::mem::zeroed() };
    request.modes = libc::ADJ_OFFSET_SINGLESHOT;
    request.offset = micros;
    // SAFETY: the call reads and writes one live local.
    if unsafe { libc::adjtimex(&mut request) } < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

#[test]
fn a_small_error_is_corrected_gradually_and_a_large_one_by_a_jump() {
    let at = |millis| Timespec::try_from(Duration::from_millis(millis)).unwrap();
    assert_eq!(gradual_correction(at(9_995), at(10_010)), Some(15_000));
    assert_eq!(gradual_correction(at(10_080), at(9_990)), Some(-90_000));
    assert_eq!(gradual_correction(at(10_000), at(10_030)), None);
    assert_eq!(gradual_correction(at(3_610_000), at(10_000)), None);
}
