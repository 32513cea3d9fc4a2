//! The core together with the certificates, which start, reload and stop as one.

use super::certificates::Certificates;
use brood_config::Config;
use brood_core::host::bulk::BulkThreads;
use brood_core::host::settings::LiveSettings;
use brood_core::support::lock;
use brood_core::upkeep::uptime;
use brood_core::vm::Platform;
use brood_core::{Core, Result};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use tokio::task::JoinHandle;

pub struct Daemon {
    pub core: Arc<Core>,
    config_path: PathBuf,
    certificates: Mutex<Arc<Certificates>>,
}

impl Daemon {
    pub async fn start(
        config_path: &Path,
        bulk: BulkThreads,
        platform: impl FnOnce(LiveSettings) -> Arc<dyn Platform>,
    ) -> Result<Arc<Self>> {
        let config = Config::load(config_path)?;
        let (config, certificates) = Certificates::load(config).await?;
        let core = uptime::start(config, bulk, platform).await?;
        Ok(Arc::new(Self { core, config_path: config_path.into(), certificates: Mutex::new(certificates) }))
    }

    pub(super) fn certificates(&self) -> Arc<Certificates> {
        lock(&self.certificates).clone()
    }

    /// Reads the configuration again. If any of it is wrong, all of the old one stays in force.
    pub async fn reload(&self) {
        let refusal = self.try_to_reload().await.err().map(|error| error.to_string());
        match &refusal {
            Some(why) => tracing::error!("keeping the old configuration: {why}"),
            None => tracing::info!("reloaded the configuration"),
        }
        self.core.declared.note_reload(refusal);
    }

    async fn try_to_reload(&self) -> Result<()> {
        let config = Config::load(&self.config_path)?;
        let (config, certificates) = Certificates::load(config).await?;
        uptime::reload(&self.core, config).await?;
        *lock(&self.certificates) = certificates;
        Ok(())
    }

    /// Lets the requests of the server's task finish, and leaves all in order for the next daemon.
    pub async fn stop(&self, serving: JoinHandle<()>) {
        uptime::begin_to_stop(&self.core);
        let _ = serving.await;
        uptime::finish_stopping(&self.core).await;
    }
}
