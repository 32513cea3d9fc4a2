//! The bounds on a VM's size, which the zygote checks as well as the API. Each error is a sentence.

use std::ops::RangeInclusive;

/// Checks that `value` lies in `range`. The error calls the value `what`, and puts `unit` after each number.
pub fn within(what: &str, value: u32, unit: &str, range: RangeInclusive<u32>) -> Result<(), String> {
    let complaint =
        || format!("{what} is {value}{unit}, and must be {} to {}{unit}", range.start(), range.end());
    range.contains(&value).then_some(()).ok_or_else(complaint)
}

pub fn vcpus(count: u8) -> Result<(), String> {
    within("vcpus", count.into(), "", 1..=32)
}

pub fn memory(mib: u32) -> Result<(), String> {
    within("memory", mib, " MiB", 64..=512 << 10)
}
