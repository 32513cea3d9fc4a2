//! The configuration with all that it refers to, which a reload replaces in one step.

use crate::error::{Context, Error, Result};
use crate::host::boot_files::BootFiles;
use crate::host::placement::Topology;
use crate::support::blocking;
use brood_api::Env;
use brood_api::limits::{self, MAX_ENV_BYTES};
use brood_config::Config;
use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tokio::sync::watch;

pub struct Settings {
    pub config: Config,
    pub boot_files: Arc<BootFiles>,
    pub topology: Topology,
    /// Each declared template's secret environment, by the template's name.
    pub secrets: BTreeMap<String, Env>,
}

/// The settings now in force.
#[derive(Clone)]
pub struct LiveSettings(pub watch::Receiver<Arc<Settings>>);

impl LiveSettings {
    pub fn now(&self) -> Arc<Settings> {
        self.0.borrow().clone()
    }
}

impl Settings {
    pub async fn load(config: Config) -> Result<Arc<Self>> {
        blocking(move || {
            let mut secrets = BTreeMap::new();
            for (name, template) in &config.templates {
                let env =
                    read_secrets(&template.secret_env).with_context(|| format!("the template {name}"))?;
                secrets.insert(name.clone(), env);
            }
            Ok(Arc::new(Self {
                boot_files: Arc::new(BootFiles::load(&config)?),
                topology: Topology::read(&config.worker_cpus)?,
                config,
                secrets,
            }))
        })
        .await
    }
}

/// Finds a file that the configuration names. A relative path is a systemd credential.
pub fn locate(name: &Path) -> Result<PathBuf> {
    if name.is_absolute() {
        return Ok(name.into());
    }
    let folder = std::env::var_os("CREDENTIALS_DIRECTORY").context("the unit has no LoadCredential=")?;
    Ok(PathBuf::from(folder).join(name))
}

/// Reads a file that the configuration names, up to `limit` bytes.
pub fn read_text(name: &Path, limit: usize) -> Result<String> {
    let text = std::io::read_to_string(std::fs::File::open(locate(name)?)?.take(limit as u64))?;
    // Editors and `echo` add these, and they are never part of a secret.
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into())
}

fn read_secrets(credentials: &Env) -> Result<Env> {
    let mut env = Env::new();
    for (variable, name) in credentials {
        let value = read_text(name.as_ref(), 2 * MAX_ENV_BYTES)
            .with_context(|| format!("cannot read the credential {name}"))?;
        env.insert(variable.clone(), value);
    }
    limits::env(&env).map_err(Error::internal)?;
    Ok(env)
}
