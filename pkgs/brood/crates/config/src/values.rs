//! Reads single values. Each function that takes a `Deserializer` checks its value while it is parsed, so that an
//! error shows its line.

use brood_api::limits;
use brood_api::policy::Policy;
use brood_api::reference::Location;
use brood_api::{Env, Limits, Network, Startup};
use serde::{Deserialize, Deserializer, de::Error};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Parses a list of CPUs as the kernel and systemd write it, such as `0-3,8`.
pub fn parse_cpu_list(text: &str) -> Result<Vec<u16>, String> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
            .filter(|range| !range.is_empty() && *range.end() < 1024)
    };
    let mut cpus = BTreeSet::new();
    for part in text.split([',', ' ', '\n']).filter(|part| !part.is_empty()) {
        cpus.extend(
            range(part).ok_or_else(|| format!("{part:?} is not a CPU below 1024, or a range such as 2-7"))?,
        );
    }
    Ok(cpus.into_iter().collect())
}

/// Parses a duration such as `1h 30m`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    // humantime panics on a sum of exactly 2^64 seconds. These limits keep every sum below that.
    let digits = |number: &str| number.bytes().filter(u8::is_ascii_digit).count();
    if text.len() > 64 || text.split(char::is_alphabetic).any(|number| digits(number) > 11) {
        return Err("a duration has at most 64 characters, and 11 digits in each number".into());
    }
    humantime::parse_duration(text).map_err(|error| error.to_string())
}

/// Reads a `T`, and refuses it if `check` does.
pub fn checked<'de, D: Deserializer<'de>, T: Deserialize<'de>, Field: From<T>>(
    from: D,
    check: impl FnOnce(&T) -> Result<(), String>,
) -> Result<Field, D::Error> {
    let value = T::deserialize(from)?;
    check(&value).map(|()| value.into()).map_err(Error::custom)
}

fn absolute(path: &Path) -> Result<(), String> {
    path.is_absolute().then_some(()).ok_or_else(|| format!("{path:?} is not an absolute path"))
}

pub fn path<'de, D: Deserializer<'de>, Field: From<PathBuf>>(from: D) -> Result<Field, D::Error> {
    checked(from, |path: &PathBuf| absolute(path))
}

pub fn image<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    checked(from, |text: &String| match text.parse()? {
        Location::Path(reference) => absolute(&reference.path),
        Location::Registry(_) => Ok(()),
    })
}

pub fn kernels<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<String, PathBuf>, D::Error> {
    checked(from, |kernels: &BTreeMap<String, PathBuf>| {
        kernels.iter().try_for_each(|(name, path)| limits::name("kernel", name).and(absolute(path)))
    })
}

pub fn startup<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Startup>, D::Error> {
    #[derive(Default, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Table {
        command: Vec<String>,
        ready: Vec<String>,
        #[serde(deserialize_with = "milliseconds")]
        timeout: Option<u64>,
    }
    let Table { command, ready, timeout } = Table::deserialize(from)?;
    let startup = Startup { command, ready, timeout_ms: timeout };
    limits::startup(&startup).map(|()| Some(startup)).map_err(Error::custom)
}

pub fn rehearsals<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Vec<String>>, D::Error> {
    checked(from, |commands: &Vec<Vec<String>>| limits::rehearsals(commands))
}

pub fn vcpus<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u8>, D::Error> {
    checked(from, |count: &u8| limits::vcpus(*count))
}

pub fn memory<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u32>, D::Error> {
    checked(from, |mib: &u32| limits::memory(*mib))
}

pub fn disk<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u32>, D::Error> {
    checked(from, |mib: &u32| limits::disk(*mib))
}

pub fn env<'de, D: Deserializer<'de>>(from: D) -> Result<Env, D::Error> {
    checked(from, limits::env)
}

pub fn credentials<'de, D: Deserializer<'de>>(from: D) -> Result<Env, D::Error> {
    let is_name = |name: &str| {
        let plain = name.bytes().all(|c| c.is_ascii_alphanumeric() || b"_.-".contains(&c));
        plain && name.len() <= 200 && !name.trim_matches('.').is_empty()
    };
    checked(from, |names: &Env| match names.values().find(|name| !is_name(name)) {
        Some(name) => Err(format!("{name:?} is not the name of a systemd credential")),
        None => limits::env(names),
    })
}

pub fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    let duration = parse_duration(&String::deserialize(from)?).map_err(Error::custom)?;
    let sane = Duration::from_millis(1)..=Duration::from_hours(24);
    sane.contains(&duration).then_some(duration).ok_or_else(|| Error::custom("it must be 1ms to 24h"))
}

pub fn milliseconds<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    let duration = parse_duration(&String::deserialize(from)?).map_err(Error::custom)?;
    Ok(Some(duration.as_millis().try_into().unwrap_or(u64::MAX)))
}

pub fn timeout<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    let ms = milliseconds(from)?;
    ms.map_or(Ok(()), limits::timeout).map(|()| ms).map_err(Error::custom)
}

pub fn overcommit<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
    checked(from, |it: &f64| {
        (0.01..=100.0).contains(it).then_some(()).ok_or_else(|| "it must be 0.01 to 100".into())
    })
}

pub fn cpus<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<u16>, D::Error> {
    parse_cpu_list(&String::deserialize(from)?).map_err(Error::custom)
}

pub fn sandbox_limits<'de, D: Deserializer<'de>>(from: D) -> Result<Limits, D::Error> {
    checked(from, limits::sandbox)
}

pub fn network<'de, D: Deserializer<'de>>(from: D) -> Result<Network, D::Error> {
    checked(from, |network: &Network| Policy::parse(network).map(drop))
}

pub fn origin<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    checked(from, |url: &String| {
        let authority = url.strip_prefix("https://").or(url.strip_prefix("http://")).unwrap_or_default();
        let (host, port) = authority.split_once(':').unwrap_or((authority, "1"));
        let is_plain = |c: u8| c.is_ascii_lowercase() || c.is_ascii_digit() || b".-".contains(&c);
        let is_name = host.bytes().all(is_plain) && host.ends_with(|c: char| c.is_ascii_lowercase());
        (is_name && port.parse::<u16>().is_ok()).then_some(()).ok_or_else(|| {
            format!(
                "{url:?} is not a URL with a lower-case name and no path, such as https://example.com:7443"
            )
        })
    })
}

pub fn command<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    checked(from, |argv: &Vec<String>| match argv.is_empty() || argv.iter().any(|it| it.contains('\0')) {
        true => Err("the command is empty, or has a NUL in it".into()),
        false => Ok(()),
    })
}
