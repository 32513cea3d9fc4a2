//! The daemon's configuration file. docs/reference/configuration.md describes each key.
//!
//! Values are checked while they are parsed, so that an error shows its line.

pub mod docker;
pub mod fleet;
mod registries;

pub use registries::Registry;

use anyhow::{Context, Result, anyhow, ensure};
use brood_api::limits;
use brood_api::policy::Policy;
use brood_api::reference::Location;
use brood_api::{BuildTemplate, Env, Limits, Network, SetPool, Startup};
use serde::{Deserialize, Deserializer, de::Error};
use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub const DEFAULT_PATH: &str = "/etc/brood/config.toml";
const MAX_BYTES: usize = 16 << 20;

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "path")]
    pub kernel: PathBuf,
    /// Others, which templates can ask for by name.
    #[serde(deserialize_with = "kernels")]
    pub kernels: BTreeMap<String, PathBuf>,
    #[serde(deserialize_with = "path")]
    pub agent: PathBuf,
    #[serde(deserialize_with = "path")]
    pub state_dir: PathBuf,
    #[serde(deserialize_with = "path")]
    pub workers_dir: PathBuf,
    #[serde(deserialize_with = "path")]
    pub zygote_socket: PathBuf,
    #[serde(deserialize_with = "path")]
    pub net_socket: PathBuf,
    /// PEM files, for the sockets named `tls`. A relative path is a systemd credential.
    pub tls_certificate: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    /// Preview URLs are this with `PORT-ID.` before the name.
    #[serde(deserialize_with = "origin")]
    pub preview_url: String,
    /// Whether sandboxes of the E2B protocol can have previews that need no token, as they do there by default.
    pub e2b_public_traffic: bool,
    #[serde(deserialize_with = "path")]
    pub gc_roots_dir: PathBuf,
    #[serde(deserialize_with = "path")]
    pub gc_root: Option<PathBuf>,
    pub max_sandboxes: NonZeroUsize,
    #[serde(deserialize_with = "overcommit")]
    pub memory_overcommit: f64,
    pub memory_reserve_mib: u32,
    pub disk_reserve_mib: u32,
    pub history: u16,
    /// Empty for all.
    #[serde(deserialize_with = "cpus")]
    pub worker_cpus: Vec<u16>,
    pub blank_workers: u8,
    pub spawn_budget: NonZeroUsize,
    pub spawns_per_pool: NonZeroUsize,
    #[serde(deserialize_with = "duration")]
    pub ready_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub probe_interval: Duration,
    #[serde(deserialize_with = "duration")]
    pub probe_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub reattach_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub shrink_interval: Duration,
    /// How long a drain waits before it pauses what is left.
    #[serde(deserialize_with = "duration")]
    pub drain_timeout: Duration,
    #[serde(deserialize_with = "fleet::table")]
    pub fleet: Option<fleet::Fleet>,
    #[serde(deserialize_with = "fleet::keys")]
    pub keys: BTreeMap<String, fleet::Key>,
    /// By `HOST[:PORT]`.
    #[serde(deserialize_with = "registries::tables")]
    pub registries: BTreeMap<String, Registry>,
    /// The host's own credentials for registries. A relative path is a systemd credential.
    pub docker_config: Option<PathBuf>,
    /// For each silence of a registry.
    #[serde(deserialize_with = "duration")]
    pub pull_timeout: Duration,
    /// Beyond it, the oldest blobs that nothing needs are removed.
    pub pull_cache_mib: u32,
    pub step_cache_mib: u32,
    #[serde(deserialize_with = "templates")]
    pub templates: BTreeMap<String, Template>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Template {
    #[serde(deserialize_with = "image")]
    pub image: String,
    kernel: Option<String>,
    #[serde(default, deserialize_with = "startup")]
    startup: Option<Startup>,
    #[serde(default, deserialize_with = "vcpus")]
    vcpus: Option<u8>,
    #[serde(default, deserialize_with = "memory")]
    memory_mib: Option<u32>,
    #[serde(default, deserialize_with = "disk")]
    disk_mib: Option<u32>,
    hot: Option<u32>,
    parked: Option<u32>,
    max_hot: Option<u32>,
    max_parked: Option<u32>,
    #[serde(default, deserialize_with = "milliseconds")]
    max_age: Option<u64>,
    #[serde(default, deserialize_with = "milliseconds")]
    idle_timeout: Option<u64>,
    #[serde(default, deserialize_with = "sandbox_limits")]
    pub limits: Limits,
    #[serde(default, deserialize_with = "network")]
    network: Network,
    pub socket: Option<Socket>,
    #[serde(default, deserialize_with = "env")]
    env: Env,
    /// Each variable's systemd credential.
    #[serde(default, deserialize_with = "credentials")]
    pub secret_env: Env,
}

/// What each connection to the template's own socket gets.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Socket {
    #[serde(deserialize_with = "command")]
    pub command: Vec<String>,
    pub user: Option<String>,
    #[serde(default, deserialize_with = "timeout")]
    pub timeout: Option<u64>,
}

impl Default for Config {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        Self {
            kernel: "/usr/lib/brood/vmlinux".into(),
            kernels: [("full".into(), "/usr/lib/brood/vmlinux-full".into())].into(),
            agent: "/usr/lib/brood/brood-agent".into(),
            state_dir: "/var/lib/brood".into(),
            workers_dir: "/run/brood/workers".into(),
            zygote_socket: "/run/brood/zygote.sock".into(),
            net_socket: "/run/brood/net.sock".into(),
            tls_certificate: None,
            tls_key: None,
            preview_url: "http://localhost:7070".into(),
            e2b_public_traffic: true,
            gc_roots_dir: "/nix/var/nix/gcroots/brood".into(),
            gc_root: None,
            max_sandboxes: const { NonZeroUsize::new(1024).unwrap() },
            memory_overcommit: 1.0,
            memory_reserve_mib: 512,
            disk_reserve_mib: 1024,
            history: 1000,
            worker_cpus: Vec::new(),
            blank_workers: 1,
            spawn_budget: cores.saturating_add(1),
            spawns_per_pool: cores,
            ready_timeout: Duration::from_secs(30),
            probe_interval: Duration::from_secs(10),
            probe_timeout: Duration::from_secs(5),
            reattach_timeout: Duration::from_secs(60),
            shrink_interval: Duration::from_secs(60),
            drain_timeout: Duration::from_secs(60),
            fleet: None,
            keys: BTreeMap::new(),
            registries: BTreeMap::new(),
            docker_config: None,
            pull_timeout: Duration::from_secs(20),
            pull_cache_mib: 20 << 10,
            step_cache_mib: 20 << 10,
            templates: BTreeMap::new(),
        }
    }
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        (std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)))
            .with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(bytes.len() <= MAX_BYTES, "{} is over the limit of {MAX_BYTES} bytes", path.display());
        Self::parse(&bytes).map_err(|why| anyhow!("{}, {why}", path.display()))
    }

    /// An error is one line, and starts with the number of the line at fault.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let blame = |offset: usize, why: &str| {
            let line = bytes.iter().take(offset).filter(|byte| **byte == b'\n').count() + 1;
            format!("line {line}: {}", why.replace('\n', "; "))
        };
        let text = str::from_utf8(bytes)
            .map_err(|error| blame(error.valid_up_to(), "it is not UTF-8, as TOML must be"))?;
        toml::from_str(text)
            .map_err(|error| blame(error.span().map_or(0, |span| span.start), error.message()))
    }
}

impl Template {
    pub fn build_request(&self, name: &str) -> BuildTemplate {
        let Self { vcpus, memory_mib, disk_mib, .. } = *self;
        BuildTemplate {
            name: Some(name.into()),
            image: self.image.clone(),
            vcpus,
            memory_mib,
            disk_mib,
            env: self.env.clone(),
            network: self.network.clone(),
            kernel: self.kernel.clone(),
            startup: self.startup.clone(),
            ..BuildTemplate::default()
        }
    }

    /// With none of its keys declared, the pool is left to the API.
    pub fn pool(&self) -> Option<SetPool> {
        let Self { hot, parked, max_hot, max_parked, max_age, idle_timeout, .. } = *self;
        let pool =
            SetPool { hot, parked, max_hot, max_parked, max_age_ms: max_age, idle_timeout_ms: idle_timeout };
        (pool != SetPool::default()).then_some(pool)
    }
}

/// As the kernel and systemd write it, such as `0-3,8`.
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

/// Such as `1h 30m`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    // humantime panics on a sum of exactly 2^64 seconds. These limits keep every sum below that.
    let digits = |number: &str| number.bytes().filter(u8::is_ascii_digit).count();
    if text.len() > 64 || text.split(char::is_alphabetic).any(|number| digits(number) > 11) {
        return Err("a duration has at most 64 characters, and 11 digits in each number".into());
    }
    humantime::parse_duration(text).map_err(|error| error.to_string())
}

fn checked<'de, D: Deserializer<'de>, T: Deserialize<'de>, Field: From<T>>(
    from: D,
    check: impl FnOnce(&T) -> Result<(), String>,
) -> Result<Field, D::Error> {
    let value = T::deserialize(from)?;
    check(&value).map(|()| value.into()).map_err(Error::custom)
}

fn absolute(path: &Path) -> Result<(), String> {
    path.is_absolute().then_some(()).ok_or_else(|| format!("{path:?} is not an absolute path"))
}

fn path<'de, D: Deserializer<'de>, Field: From<PathBuf>>(from: D) -> Result<Field, D::Error> {
    checked(from, |path: &PathBuf| absolute(path))
}

fn image<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    checked(from, |text: &String| match text.parse()? {
        Location::Path(reference) => absolute(&reference.path),
        Location::Registry(_) => Ok(()),
    })
}

fn kernels<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<String, PathBuf>, D::Error> {
    checked(from, |kernels: &BTreeMap<String, PathBuf>| {
        kernels.iter().try_for_each(|(name, path)| limits::name("kernel", name).and(absolute(path)))
    })
}

fn startup<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Startup>, D::Error> {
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

fn vcpus<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u8>, D::Error> {
    checked(from, |count: &u8| limits::vcpus(*count))
}

fn memory<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u32>, D::Error> {
    checked(from, |mib: &u32| limits::memory(*mib))
}

fn disk<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u32>, D::Error> {
    checked(from, |mib: &u32| limits::disk(*mib))
}

fn env<'de, D: Deserializer<'de>>(from: D) -> Result<Env, D::Error> {
    checked(from, limits::env)
}

fn credentials<'de, D: Deserializer<'de>>(from: D) -> Result<Env, D::Error> {
    let is_name = |name: &str| {
        let plain = name.bytes().all(|c| c.is_ascii_alphanumeric() || b"_.-".contains(&c));
        plain && name.len() <= 200 && !name.trim_matches('.').is_empty()
    };
    checked(from, |names: &Env| match names.values().find(|name| !is_name(name)) {
        Some(name) => Err(format!("{name:?} is not the name of a systemd credential")),
        None => limits::env(names),
    })
}

fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    let duration = parse_duration(&String::deserialize(from)?).map_err(Error::custom)?;
    let sane = Duration::from_millis(1)..=Duration::from_hours(24);
    sane.contains(&duration).then_some(duration).ok_or_else(|| Error::custom("it must be 1ms to 24h"))
}

fn milliseconds<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    let duration = parse_duration(&String::deserialize(from)?).map_err(Error::custom)?;
    Ok(Some(duration.as_millis().try_into().unwrap_or(u64::MAX)))
}

fn timeout<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    let ms = milliseconds(from)?;
    ms.map_or(Ok(()), limits::timeout).map(|()| ms).map_err(Error::custom)
}

fn overcommit<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
    checked(from, |it: &f64| {
        (0.01..=100.0).contains(it).then_some(()).ok_or_else(|| "it must be 0.01 to 100".into())
    })
}

fn cpus<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<u16>, D::Error> {
    parse_cpu_list(&String::deserialize(from)?).map_err(Error::custom)
}

fn sandbox_limits<'de, D: Deserializer<'de>>(from: D) -> Result<Limits, D::Error> {
    checked(from, limits::sandbox)
}

fn network<'de, D: Deserializer<'de>>(from: D) -> Result<Network, D::Error> {
    checked(from, |network: &Network| Policy::parse(network).map(drop))
}

fn origin<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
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

fn command<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    checked(from, |argv: &Vec<String>| match argv.is_empty() || argv.iter().any(|it| it.contains('\0')) {
        true => Err("the command is empty, or has a NUL in it".into()),
        false => Ok(()),
    })
}

fn templates<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<String, Template>, D::Error> {
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    struct Name(String);
    impl<'de> Deserialize<'de> for Name {
        fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
            checked(from, |name: &String| limits::template_name(name)).map(Self)
        }
    }

    struct Table(Template);
    impl<'de> Deserialize<'de> for Table {
        fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
            checked(from, |it: &Template| it.pool().as_ref().map_or(Ok(()), limits::pool)).map(Self)
        }
    }

    let tables = BTreeMap::<Name, Table>::deserialize(from)?;
    if tables.len() > limits::MAX_TEMPLATES {
        return Err(Error::custom(format!("a host has at most {} templates", limits::MAX_TEMPLATES)));
    }
    Ok(tables.into_iter().map(|(Name(name), Table(template))| (name, template)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_from_windows_reads_the_same() {
        let text =
            "\u{feff}# Mine.\r\nready_timeout = \"2m\"\r\n[templates.\"a.b\"]\r\nimage = 'oci:/a'\r\nhot = 3";
        let config = Config::parse(text.as_bytes()).unwrap();
        assert_eq!(
            (config.ready_timeout.as_secs(), config.templates["a.b"].pool().unwrap().hot),
            (120, Some(3))
        );
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        let good = "[templates.good]\nimage = 'oci:/a'\n";
        for (before, mistake, cause) in [
            ("\n\n", "kernal = '/k'", "unknown field"),
            ("\n\n", "kernel = 'k'", "not an absolute path"),
            ("\n\n", "probe_interval = '0s'", "1ms to 24h"),
            ("\n\n", "ready_timeout = 5", "expected a string"),
            ("\n\n", "spawn_budget = 0", "nonzero"),
            ("\n\n", "worker_cpus = '0,7-2'", "\"7-2\" is not a CPU"),
            ("\n\n", "memory_overcommit = nan", "0.01 to 100"),
            (good, "limits = { cpus = 0 }", "cpus is 0"),
            (good, "socket = { command = [] }", "the command is empty"),
            (good, "[templates.b]\nimage = 'oci:/a'\nhot = 3\nmax_hot = 2", "below its minimum"),
            (good, "network = { allow = ['a b'] }", "\"a b\" in `allow`"),
            ("\n\n", "preview_url = 'http://192.0.2.1'", "not a URL with a lower-case name"),
            (good, "vcpus = 33", "must be 1 to 32"),
            (good, "memory_mib = 1", "must be 64 to"),
            (good, "env = { 'A=B' = '' }", "\"A=B\""),
            (good, "secret_env = { A = '../x' }", "not the name of a systemd credential"),
            (good, "[templates.Bad]\nimage = 'oci:/a'", "not a template name"),
            (good, "[templates.big]\nimage = 'oci:/a'\nhot = 1000\nparked = 25", "at most 1024 members"),
            (good, "[templates.empty]", "missing field `image`"),
            ("\n[templates.a]\n", "image = 'Python:3'", "not the name of an image"),
            (good, "startup = { timeout = '1m' }", "neither a command nor"),
            ("\n[registries.'r.test']\n", "mirrors = ['https://m.test']", "with no scheme"),
        ] {
            let error = Config::parse(format!("{before}{mistake}").as_bytes()).unwrap_err();
            assert!(error.starts_with("line 3: ") && error.contains(cause), "{error}");
        }
    }
}
