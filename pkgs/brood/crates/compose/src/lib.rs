//! Reads a Compose file into the services of a project.
//!
//! `files` finds the files and the variables. Each file goes through `yaml`, `variables` and `merge` into one tree,
//! from which `project` takes the chosen services.

mod env_file;
mod field;
mod files;
mod machine;
mod merge;
mod networks;
mod ports;
mod project;
mod service;
mod values;
mod variables;
mod volumes;
mod yaml;

use brood_api::{Env, Healthcheck, Mount, PublishedPort, Pull};
use files::Sources;
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::PathBuf;

/// What the command line and the process say.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub files: Vec<PathBuf>,
    pub name: Option<String>,
    pub env_files: Vec<PathBuf>,
    pub project_directory: Option<PathBuf>,
    pub profiles: Vec<String>,
    /// Only these, and what they depend on. By default, all that the profiles allow.
    pub services: Vec<String>,
    pub current_directory: PathBuf,
    pub environment: Env,
}

/// Everything that is wrong, each with its place.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.join("; "))]
pub struct Problems(pub Vec<String>);

impl From<String> for Problems {
    fn from(problem: String) -> Self {
        Self(vec![problem])
    }
}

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
        let (own, image) = (self.check.clone(), image.unwrap_or_default());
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

pub fn load(options: &Options) -> Result<Project, Problems> {
    let mut sources = Sources::find(options)?;
    let documents = sources.documents()?;
    let name = sources.name(options, || Ok(documents.clone()))?;
    sources.variables.values.insert("COMPOSE_PROJECT_NAME".into(), name.clone());
    let tree = sources.merged(documents).map_err(Problems)?;
    project::read(name, &tree, &sources, options).map_err(Problems)
}

/// It reads no more than it must, so that a project can be taken down whatever has become of its file.
pub fn name(options: &Options) -> Result<String, Problems> {
    if let Some(name) = &options.name {
        return Ok(files::check_name(name)?);
    }
    let sources = Sources::find(options)?;
    Ok(sources.name(options, || sources.documents())?)
}

/// The top-level volumes, whatever the services say. There are none without a file.
pub fn volumes(options: &Options, project: &str) -> Result<Vec<Volume>, Problems> {
    let mut sources = Sources::find(options)?;
    if sources.files.is_empty() {
        return Ok(Vec::new());
    }
    sources.variables.values.insert("COMPOSE_PROJECT_NAME".into(), project.into());
    let parts = sources.documents()?.into_iter().map(|it| serde_json::json!({ "volumes": it["volumes"] }));
    let (tree, report) = (sources.merged(parts.collect()).map_err(Problems)?, field::Report::default());
    let volumes = volumes::declared(&field::Field::root(&tree, &report).get("volumes"), project);
    let errors = report.errors.take();
    if errors.is_empty() { Ok(volumes.into_values().collect()) } else { Err(Problems(errors)) }
}
