//! The configuration with all that it refers to, which a reload replaces in one step.

use crate::error::blocking;
use crate::placement::Topology;
use crate::template::Guest;
use anyhow::{Context, Result, anyhow};
use brood_config::Config;
use brood_proto::api::Env;
use brood_proto::limits::{self, MAX_ENV_BYTES};
use std::collections::BTreeMap;
use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;
use tokio::sync::watch;

pub struct Settings {
    pub config: Config,
    pub guest: Arc<Guest>,
    pub topology: Topology,
    /// By template.
    pub secrets: BTreeMap<String, Env>,
}

/// The settings now in force.
#[derive(Clone)]
pub struct Live(pub watch::Receiver<Arc<Settings>>);

impl Live {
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
                guest: Arc::new(Guest::load(&config)?),
                topology: Topology::read(&config.worker_cpus)?,
                config,
                secrets,
            }))
        })
        .await
    }
}

fn read_secrets(credentials: &Env) -> Result<Env> {
    let read = |name: &str| -> Result<String> {
        let folder = std::env::var_os("CREDENTIALS_DIRECTORY").context("the unit has no LoadCredential=")?;
        let file = std::fs::File::open(PathBuf::from(folder).join(name))?;
        let text = std::io::read_to_string(file.take(2 * MAX_ENV_BYTES as u64))?;
        // Editors and `echo` add these, and they are never part of a secret.
        Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into())
    };
    let values = credentials.iter().map(|(variable, name)| {
        Ok((variable.clone(), read(name).with_context(|| format!("cannot read the credential {name}"))?))
    });
    let env = values.collect::<Result<_>>()?;
    limits::env(&env).map(|()| env).map_err(|why| anyhow!(why))
}
