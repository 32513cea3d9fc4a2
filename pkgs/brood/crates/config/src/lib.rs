//! The daemon's configuration file. docs/reference/configuration.md describes each key.
//!
//! Values are checked while they are parsed, so that an error shows its line.

pub mod docker;
pub mod fleet;
mod include;
mod registries;
mod values;

pub use registries::Registry;
pub use values::{parse_cpu_list, parse_duration};

use anyhow::{Context, Result, anyhow, ensure};
use brood_api::limits;
use brood_api::{BuildTemplate, Env, Limits, Network, SetPool, Startup};
use include::Included;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use std::collections::{BTreeMap, HashSet};
use std::io::Read;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;
use values::checked;

pub const DEFAULT_PATH: &str = "/etc/brood/config.toml";
const MAX_BYTES: usize = 16 << 20;

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// A further file, which need not exist. `load` adds what it says.
    #[serde(deserialize_with = "values::path")]
    pub include: Option<PathBuf>,
    #[serde(deserialize_with = "values::path")]
    pub kernel: PathBuf,
    /// Others, which templates can ask for by name.
    #[serde(deserialize_with = "values::kernels")]
    pub kernels: BTreeMap<String, PathBuf>,
    #[serde(deserialize_with = "values::path")]
    pub agent: PathBuf,
    #[serde(deserialize_with = "values::path")]
    pub state_dir: PathBuf,
    #[serde(deserialize_with = "values::path")]
    pub workers_dir: PathBuf,
    #[serde(deserialize_with = "values::path")]
    pub zygote_socket: PathBuf,
    #[serde(deserialize_with = "values::path")]
    pub net_socket: PathBuf,
    /// PEM files, for the sockets named `tls`. A relative path is a systemd credential.
    pub tls_certificate: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    /// Preview URLs are this with `PORT-ID.` before the name.
    #[serde(deserialize_with = "values::origin")]
    pub preview_url: String,
    /// Whether sandboxes of the E2B protocol can have previews that need no token, as they do there by default.
    pub e2b_public_traffic: bool,
    #[serde(deserialize_with = "values::path")]
    pub gc_roots_dir: PathBuf,
    #[serde(deserialize_with = "values::path")]
    pub gc_root: Option<PathBuf>,
    pub max_sandboxes: NonZeroUsize,
    #[serde(deserialize_with = "values::overcommit")]
    pub memory_overcommit: f64,
    pub memory_reserve_mib: u32,
    pub disk_reserve_mib: u32,
    pub history: u16,
    /// Empty for all.
    #[serde(deserialize_with = "values::cpus")]
    pub worker_cpus: Vec<u16>,
    pub blank_workers: u8,
    pub spawn_budget: NonZeroUsize,
    pub spawns_per_pool: NonZeroUsize,
    #[serde(deserialize_with = "values::duration")]
    pub ready_timeout: Duration,
    #[serde(deserialize_with = "values::duration")]
    pub probe_interval: Duration,
    #[serde(deserialize_with = "values::duration")]
    pub probe_timeout: Duration,
    #[serde(deserialize_with = "values::duration")]
    pub reattach_timeout: Duration,
    #[serde(deserialize_with = "values::duration")]
    pub shrink_interval: Duration,
    /// How long a drain waits before it pauses what is left.
    #[serde(deserialize_with = "values::duration")]
    pub drain_timeout: Duration,
    #[serde(deserialize_with = "fleet::table")]
    pub fleet: Option<fleet::Fleet>,
    #[serde(deserialize_with = "fleet::keys")]
    pub keys: BTreeMap<String, fleet::DeclaredKey>,
    /// By `HOST[:PORT]`.
    #[serde(deserialize_with = "registries::tables")]
    pub registries: BTreeMap<String, Registry>,
    /// The host's own credentials for registries. A relative path is a systemd credential.
    pub docker_config: Option<PathBuf>,
    /// For each silence of a registry.
    #[serde(deserialize_with = "values::duration")]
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
    #[serde(deserialize_with = "values::image")]
    pub image: String,
    kernel: Option<String>,
    #[serde(default, deserialize_with = "values::startup")]
    startup: Option<Startup>,
    #[serde(default, deserialize_with = "values::rehearsals")]
    rehearse: Vec<Vec<String>>,
    #[serde(default, deserialize_with = "values::vcpus")]
    vcpus: Option<u8>,
    #[serde(default, deserialize_with = "values::memory")]
    memory_mib: Option<u32>,
    #[serde(default, deserialize_with = "values::disk")]
    disk_mib: Option<u32>,
    hot: Option<u32>,
    parked: Option<u32>,
    max_hot: Option<u32>,
    max_parked: Option<u32>,
    #[serde(default, deserialize_with = "values::milliseconds")]
    max_age: Option<u64>,
    #[serde(default, deserialize_with = "values::milliseconds")]
    idle_timeout: Option<u64>,
    #[serde(default, deserialize_with = "values::sandbox_limits")]
    pub limits: Limits,
    #[serde(default, deserialize_with = "values::network")]
    network: Network,
    pub socket: Option<Socket>,
    #[serde(default, deserialize_with = "values::env")]
    env: Env,
    /// Each variable's systemd credential.
    #[serde(default, deserialize_with = "values::credentials")]
    pub secret_env: Env,
}

/// What each connection to the template's own socket gets.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Socket {
    #[serde(deserialize_with = "values::command")]
    pub command: Vec<String>,
    pub user: Option<String>,
    #[serde(default, deserialize_with = "values::timeout")]
    pub timeout: Option<u64>,
}

impl Default for Config {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        Self {
            include: None,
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
        let mut config: Self = load_toml(path)?;
        let Some(included) = config.include.clone() else { return Ok(config) };
        // A file that is only out of reach must not pass for a missing one, since that would revoke its keys.
        if included.try_exists().with_context(|| format!("cannot read {}", included.display()))? {
            config.add(load_toml(&included)?);
        }
        Ok(config)
    }

    fn add(&mut self, included: Included) {
        if included.tls_certificate.is_some() || included.tls_key.is_some() {
            self.tls_certificate = included.tls_certificate;
            self.tls_key = included.tls_key;
        }
        if let Some(url) = included.preview_url {
            self.preview_url = url;
        }
        // A key moves into the main file by being declared there, under its old name or a new one.
        let hashes: HashSet<String> = self.keys.values().map(|key| key.sha256.clone()).collect();
        for (name, key) in included.keys {
            if !hashes.contains(&key.sha256) {
                self.keys.entry(name).or_insert(key);
            }
        }
    }

    /// An error is one line, and starts with the number of the line at fault.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        parse_toml(bytes)
    }
}

fn load_toml<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let mut bytes = Vec::new();
    (std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() <= MAX_BYTES, "{} is over the limit of {MAX_BYTES} bytes", path.display());
    parse_toml(&bytes).map_err(|why| anyhow!("{}, {why}", path.display()))
}

fn parse_toml<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    let blame = |offset: usize, why: &str| {
        let line = bytes.iter().take(offset).filter(|byte| **byte == b'\n').count() + 1;
        format!("line {line}: {}", why.replace('\n', "; "))
    };
    let text = str::from_utf8(bytes)
        .map_err(|error| blame(error.valid_up_to(), "it is not UTF-8, as TOML must be"))?;
    toml::from_str(text).map_err(|error| blame(error.span().map_or(0, |span| span.start), error.message()))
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
            rehearse: self.rehearse.clone(),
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
            (good, "rehearse = [[]]", "none may be empty"),
            (good, "startup = { timeout = '1m' }", "neither a command nor"),
            ("\n[registries.'r.test']\n", "mirrors = ['https://m.test']", "with no scheme"),
        ] {
            let error = Config::parse(format!("{before}{mistake}").as_bytes()).unwrap_err();
            assert!(error.starts_with("line 3: ") && error.contains(cause), "{error}");
        }
    }
}
