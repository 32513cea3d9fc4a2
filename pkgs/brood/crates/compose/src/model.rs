//! A project as it comes out of its files, with every default filled in.

use brood_api::{Env, Healthcheck, Mount, PublishedPort, Pull};
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::PathBuf;

#[derive(Debug, Serialize)]
pub struct Project {
    pub name: String,
    pub services: BTreeMap<String, Service>,
    pub volumes: BTreeMap<String, Volume>,
    /// The services, each after those that it depends on.
    #[serde(skip)]
    pub order: Vec<String>,
    /// Also those that were not chosen.
    #[serde(skip)]
    pub defined: Vec<String>,
    #[serde(skip)]
    pub warnings: Vec<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct Service {
    /// It counts only without `build`.
    pub image: Option<String>,
    pub build: Option<Build>,
    pub pull: Pull,
    pub entrypoint: Option<Vec<String>>,
    pub command: Vec<String>,
    pub environment: Env,
    pub user: Option<String>,
    pub working_dir: Option<String>,
    pub tty: bool,
    pub stdin_open: bool,
    /// Its host names.
    pub aliases: Vec<String>,
    pub ports: Vec<PublishedPort>,
    /// By the names that the daemon knows.
    pub volumes: Vec<Mount>,
    /// The paths of the volumes that have no name.
    pub unnamed_volumes: Vec<String>,
    pub healthcheck: Health,
    pub depends_on: BTreeMap<String, Dependency>,
    pub stop_signal: Option<String>,
    pub stop_grace_period_ms: u64,
    pub kernel: Option<String>,
    pub cpus: Option<f64>,
    pub vcpus: u8,
    pub memory_mib: u32,
    pub disk_mib: u32,
}

#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Build {
    pub context: PathBuf,
    /// It counts only without `dockerfile_inline`.
    pub dockerfile: PathBuf,
    pub dockerfile_inline: Option<String>,
    pub args: Env,
    pub target: Option<String>,
    pub no_cache: bool,
}

#[derive(Debug, Default, Serialize)]
pub struct Health {
    pub disable: bool,
    #[serde(flatten)]
    pub check: Healthcheck,
}

impl Health {
    /// The check that is in force: each part is the service's, or else the image's.
    pub fn over(&self, image: Option<Healthcheck>) -> Option<Healthcheck> {
        let own = self.check.clone();
        let image = image.unwrap_or_default();
        let check = Healthcheck {
            command: if own.command.is_empty() { image.command } else { own.command },
            interval_ms: own.interval_ms.or(image.interval_ms),
            timeout_ms: own.timeout_ms.or(image.timeout_ms),
            start_period_ms: own.start_period_ms.or(image.start_period_ms),
            start_interval_ms: own.start_interval_ms.or(image.start_interval_ms),
            retries: own.retries.or(image.retries),
        };
        (!self.disable && !check.command.is_empty()).then_some(check)
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Dependency {
    pub condition: Condition,
    /// Without it, a failure is only a warning.
    pub required: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    ServiceStarted,
    ServiceHealthy,
    ServiceCompletedSuccessfully,
}

#[derive(Debug, Serialize)]
pub struct Volume {
    pub name: String,
    /// It is neither created nor removed with the project.
    pub external: bool,
}
