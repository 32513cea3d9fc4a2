//! The rules for templates that the API and the configuration file share. Each error is a sentence.

use crate::api::Env;
use std::ops::RangeInclusive;

pub const MAX_TEMPLATES: usize = 1024;
/// For each of a template's, a sandbox's and a command's environments. It is also Linux's limit for
/// one variable.
pub const MAX_ENV_BYTES: usize = 128 << 10;

fn within(what: &str, value: u32, unit: &str, range: RangeInclusive<u32>) -> Result<(), String> {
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

pub fn disk(mib: u32) -> Result<(), String> {
    within("the disk", mib, " MiB", 16..=1 << 20)
}

pub fn pool(hot: u32, parked: u32) -> Result<(), String> {
    let fits = hot.saturating_add(parked) <= 1024;
    fits.then_some(()).ok_or_else(|| "a pool has at most 1024 members, hot and parked together".into())
}

pub fn template_name(name: &str) -> Result<(), String> {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    if name.len() <= 64 && name.starts_with(plain) && name.chars().all(|c| plain(c) || "._-".contains(c)) {
        return Ok(());
    }
    Err(format!(
        "{name:?} is not a template name: 1 to 64 of a-z, 0-9, '.', '_' and '-', starting with a letter or digit"
    ))
}

pub fn env(env: &Env) -> Result<(), String> {
    for (name, value) in env {
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            return Err(format!("the variable {name:?} has an empty name, = in its name, or a NUL"));
        }
    }
    let fits = env_bytes(env) <= MAX_ENV_BYTES;
    fits.then_some(()).ok_or_else(|| format!("the environment is over the limit of {MAX_ENV_BYTES} bytes"))
}

pub fn env_bytes(env: &Env) -> usize {
    env.iter().map(|(name, value)| name.len() + value.len() + 2).sum()
}
