//! The rules for templates, pools and sandboxes that the API and the configuration file share. Each error is a sentence.

use crate::{Env, Limits, Mount, PrivateNetwork, PublishedPort, SetPool, Startup};
use brood_wire::limits::within;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Component, Path};
use std::time::Duration;

pub use brood_wire::limits::{memory, vcpus};

pub const MAX_TEMPLATES: usize = 1024;
pub const MAX_KEYS: usize = 10_000;
pub const MAX_CONSOLE_KIB: u32 = 256;
/// For each of a template's, a sandbox's and a command's environments. It is also Linux's limit for
/// one variable.
pub const MAX_ENV_BYTES: usize = 128 << 10;
/// How long a command waits for its client, and the CLI for a gateway, when a stream through that breaks off.
pub const GATEWAY_PATIENCE: Duration = Duration::from_secs(15);

pub fn disk(mib: u32) -> Result<(), String> {
    within("the disk", mib, " MiB", 16..=1 << 20)
}

/// A year, which keeps sums of times far from overflow.
const MAX_TIME_MS: u64 = 366 * 24 * 60 * 60 * 1000;

pub fn timeout(ms: u64) -> Result<(), String> {
    let fits = (1..=MAX_TIME_MS).contains(&ms);
    fits.then_some(())
        .ok_or_else(|| format!("the sandbox's timeout is {ms} ms, and must be 1 ms to 366 days"))
}

pub fn pool(pool: &SetPool) -> Result<(), String> {
    let tiers = [("hot", pool.hot, pool.max_hot), ("parked", pool.parked, pool.max_parked)];
    if tiers.iter().map(|(_, min, max)| u64::from(min.max(max).unwrap_or(0))).sum::<u64>() > 1024 {
        return Err("a pool has at most 1024 members, hot and parked together".into());
    }
    for (tier, min, max) in tiers {
        if let (Some(min), Some(max @ 1..)) = (min, max)
            && max < min
        {
            return Err(format!("the {tier} tier's maximum of {max} is below its minimum of {min}"));
        }
    }
    let mut times = [pool.max_age_ms, pool.idle_timeout_ms].into_iter().flatten();
    let fit = times.all(|ms| ms == 0 || (1000..=MAX_TIME_MS).contains(&ms));
    fit.then_some(())
        .ok_or_else(|| "a pool's maximum age and idle timeout must be 0, or 1 s to 366 days".into())
}

pub fn sandbox(limits: &Limits) -> Result<(), String> {
    if let Some(cpus) = limits.cpus.filter(|cpus| !(0.01..=64.0).contains(cpus)) {
        return Err(format!("cpus is {cpus}, and must be 0.01 to 64"));
    }
    let each = [
        ("processes", limits.processes, 1 << 22),
        ("disk_mib_per_second", limits.disk_mib_per_second, 1 << 20),
        ("disk_iops", limits.disk_iops, 10_000_000),
        ("console_kib", limits.console_kib, MAX_CONSOLE_KIB),
    ];
    each.into_iter()
        .try_for_each(|(what, value, most)| value.map_or(Ok(()), |value| within(what, value, "", 1..=most)))
}

pub fn startup(Startup { command, ready, timeout_ms }: &Startup) -> Result<(), String> {
    let words = || command.iter().chain(ready);
    if words().next().is_none() {
        return Err("the start-up has neither a command nor a readiness check".into());
    }
    if words().any(|word| word.contains('\0')) || words().map(|word| word.len() + 1).sum::<usize>() > 64 << 10
    {
        return Err("the start-up's arguments have a NUL, or are over the limit of 65536 bytes".into());
    }
    let fits = timeout_ms.is_none_or(|ms| (1..=60 * 60 * 1000).contains(&ms));
    fits.then_some(()).ok_or_else(|| "the start-up's timeout must be 1 ms to an hour".into())
}

pub fn rehearsals(commands: &[Vec<String>]) -> Result<(), String> {
    if commands.len() > 8 || commands.iter().any(Vec::is_empty) {
        return Err("a template rehearses at most 8 commands, and none may be empty".into());
    }
    let words = || commands.iter().flatten();
    if words().any(|word| word.contains('\0')) || words().map(|word| word.len() + 1).sum::<usize>() > 16 << 10
    {
        return Err("the rehearsals' arguments have a NUL, or are over the limit of 16384 bytes".into());
    }
    Ok(())
}

pub fn metadata(metadata: &Env) -> Result<(), String> {
    let fits = metadata.len() <= 64 && env_bytes(metadata) <= 4096 && !metadata.contains_key("");
    fits.then_some(())
        .ok_or_else(|| "metadata has at most 64 entries and 4096 bytes, and no empty name".into())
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

pub const MAX_MOUNTS: usize = 8;

/// The name of a volume or an API key.
pub fn name(what: &str, name: &str) -> Result<(), String> {
    template_name(name).map_err(|why| why.replace("is not a template name", &format!("is not a {what} name")))
}

pub fn mounts(mounts: &[Mount]) -> Result<(), String> {
    if mounts.len() > MAX_MOUNTS {
        return Err(format!("a sandbox has at most {MAX_MOUNTS} volumes"));
    }
    for (index, Mount { volume, path, .. }) in mounts.iter().enumerate() {
        let parts = Path::new(path).components();
        let is_short = path.len() <= 1024 && !path.contains('\0');
        if !(is_short && path.starts_with('/') && parts.clone().count() > 1)
            || parts.clone().any(|part| part == Component::ParentDir)
        {
            return Err(format!(
                "the path for the volume {volume:?} is not an absolute one below /, of up to 1024 bytes"
            ));
        }
        if mounts[..index]
            .iter()
            .any(|other| other.volume == *volume || Path::new(&other.path) == Path::new(path))
        {
            return Err(format!("the volume {volume:?} or the path {path:?} is named twice"));
        }
    }
    Ok(())
}

pub const MAX_ALIASES: usize = 16;

pub fn private_network(PrivateNetwork { name, aliases }: &PrivateNetwork) -> Result<(), String> {
    let is_word = |word: &str, most: usize| {
        (1..=most).contains(&word.len())
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    if !is_word(name, 128) {
        return Err(format!("{name:?} is not a network name: 1 to 128 letters, digits, '-', '_' and '.'"));
    }
    if aliases.len() > MAX_ALIASES {
        return Err(format!("a sandbox has at most {MAX_ALIASES} aliases"));
    }
    // The lengths are those that DNS can carry.
    match aliases.iter().find(|it| it.len() > 253 || !it.split('.').all(|label| is_word(label, 63))) {
        Some(alias) => Err(format!(
            "the alias {alias:?} is not a host name: up to 253 letters, digits, '-' and '_', with '.' between parts of 1 to 63"
        )),
        None => Ok(()),
    }
}

pub const MAX_PORTS: usize = 64;

pub fn ports(ports: &[PublishedPort]) -> Result<(), String> {
    if ports.len() > MAX_PORTS {
        return Err(format!("a sandbox has at most {MAX_PORTS} published ports"));
    }
    let mut seen = Vec::new();
    for port in ports {
        within("the sandbox's port", port.port.into(), "", 1..=65535)?;
        if port.port == crate::INTERPRETER_PORT {
            return Err(format!("port {} is the code interpreter's, and cannot be published", port.port));
        }
        let address = host_side(port)?;
        if address.port() != 0 && seen.contains(&address) {
            return Err(format!("{address} is published twice"));
        }
        seen.push(address);
    }
    Ok(())
}

/// Where the host is to listen.
pub fn host_side(
    PublishedPort { host_port, host_address, .. }: &PublishedPort,
) -> Result<SocketAddr, String> {
    let text = host_address.as_deref().unwrap_or("0.0.0.0");
    match text.parse().map(|address: IpAddr| address.to_canonical()) {
        Ok(address) if !address.is_multicast() && address != Ipv4Addr::BROADCAST => {
            Ok((address, *host_port).into())
        }
        _ => Err(format!("{text:?} is not an IP address to listen on, such as 0.0.0.0, 127.0.0.1 or ::1")),
    }
}
