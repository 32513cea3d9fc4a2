//! The daemon's settings. docs/configuration.md describes each one.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Deserializer, de::Error};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub kernel: PathBuf,
    pub agent: PathBuf,
    pub state_dir: PathBuf,
    pub workers_dir: PathBuf,
    pub zygote_socket: PathBuf,
    pub max_sandboxes: usize,
    pub blank_workers: u8,
    pub spawn_budget: NonZeroUsize,
    pub spawns_per_pool: NonZeroUsize,
    #[serde(deserialize_with = "duration")]
    pub ready_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub probe_interval: Duration,
    #[serde(deserialize_with = "duration")]
    pub probe_timeout: Duration,
}

impl Default for Config {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        Self {
            kernel: "/usr/lib/brood/vmlinux".into(),
            agent: "/usr/lib/brood/brood-agent".into(),
            state_dir: "/var/lib/brood".into(),
            workers_dir: "/run/brood/workers".into(),
            zygote_socket: "/run/brood/zygote.sock".into(),
            max_sandboxes: 1024,
            blank_workers: 1,
            spawn_budget: cores.saturating_add(1),
            spawns_per_pool: cores,
            ready_timeout: Duration::from_secs(30),
            probe_interval: Duration::from_secs(10),
            probe_timeout: Duration::from_secs(5),
        }
    }
}

fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    let duration = humantime::parse_duration(&String::deserialize(from)?).map_err(Error::custom)?;
    let sane = Duration::from_millis(1)..=Duration::from_hours(24);
    sane.contains(&duration).then_some(duration).ok_or_else(|| Error::custom("it must be 1ms to 24h"))
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        let text =
            std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        Self::parse(&text).with_context(|| format!("{} is invalid", path.display()))
    }

    fn parse(text: &str) -> Result<Self> {
        let config: Self = toml::from_str(text)?;
        for path in
            [&config.kernel, &config.agent, &config.state_dir, &config.workers_dir, &config.zygote_socket]
        {
            ensure!(path.is_absolute(), "{path:?} is not an absolute path");
        }
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_from_windows_reads_the_same() {
        let config = Config::parse("\u{feff}# Mine.\r\nready_timeout = \"2m\"\r\nblank_workers = 3").unwrap();
        assert_eq!((config.ready_timeout.as_secs(), config.blank_workers), (120, 3));
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for mistake in ["kernal = '/k'", "probe_interval = '0s'", "ready_timeout = 5", "spawn_budget = 0"] {
            let error = Config::parse(&format!("\n{mistake}")).unwrap_err().to_string();
            assert!(error.contains("line 2") && error.contains(mistake), "{error}");
        }
    }
}
