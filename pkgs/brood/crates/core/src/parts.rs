//! The parts of the core, and the order in which they are made.

use crate::error::Result;
use crate::host::Host;
use crate::host::keys::ActiveKey;
use crate::host::quotas::Ledger;
use crate::host::service::Service;
use crate::host::settings::{LiveSettings, Settings};
use crate::host::tokens::Signer;
use crate::pools::Pools;
use crate::sandbox::{Handle, Registry, Sandboxes};
use crate::state::db::TemplateRow;
use crate::templates::{Catalog, Declared, Snapshots, Templates};
use crate::vm::{Launcher, Platform};
use std::sync::{Arc, Mutex};
use tokio::sync::watch;

/// Is told the name of a key that is gone, before another key may take that name.
pub type KeyForgetter = Box<dyn Fn(&str) + Send + Sync>;

/// It only holds the parts. Each does its own work, and [`crate::upkeep`] does the work that spans them.
pub struct Core {
    pub host: Arc<Host>,
    pub service: Service,
    pub ledger: Arc<Ledger>,
    pub launcher: Arc<Launcher>,
    pub catalog: Arc<Catalog>,
    pub snapshots: Arc<Snapshots>,
    pub templates: Arc<Templates>,
    pub declared: Arc<Declared>,
    pub pools: Arc<Pools>,
    pub sandboxes: Arc<Sandboxes>,
    /// An adapter that remembers things by a key's name adds one.
    pub key_forgetters: Mutex<Vec<KeyForgetter>>,
    pub(crate) new_settings: watch::Sender<Arc<Settings>>,
}

impl Core {
    pub fn sandbox(&self, id: &str) -> Result<Handle> {
        self.sandboxes.registry.get(id)
    }

    /// Returns the key that a sandbox belongs to, if both exist.
    pub fn owner_key(&self, id: &str) -> Option<Arc<ActiveKey>> {
        self.sandbox(id).ok()?.owner_key()
    }

    /// Returns what signs a sandbox's tokens. An unknown id gets one too, so that a wrong token tells nothing of it.
    pub async fn signer_for(&self, id: &str) -> Result<Signer> {
        self.host.tokens.signer(self.owner_key(id).as_deref()).await
    }

    /// It knows the templates of these rows. It has no sandbox yet, and fills no pool.
    pub(crate) async fn assemble(
        host: Arc<Host>,
        platform: Arc<dyn Platform>,
        new_settings: watch::Sender<Arc<Settings>>,
        template_rows: Vec<TemplateRow>,
    ) -> Result<Self> {
        let registry = Arc::new(Registry::default());
        let catalog = Arc::new(Catalog::new(host.clone(), template_rows));
        let ledger = Arc::new(Ledger::new(host.clone(), registry.clone(), catalog.clone()));
        let launcher = Arc::new(Launcher::new(host.clone(), platform));
        let snapshots = Arc::new(Snapshots::new(launcher.clone()));
        let templates = Arc::new(Templates::new(catalog.clone(), snapshots.clone(), ledger.clone())?);
        let declared = Arc::new(Declared::new(LiveSettings::clone(&host.settings), templates.clone()));
        let pools = Pools::new(snapshots.clone(), &catalog);
        let sandboxes =
            Arc::new(Sandboxes::new(registry, templates.clone(), declared.clone(), pools.clone()));
        Ok(Self {
            service: Service::load(host.db.clone(), host.capacity.clone(), host.boot_id.clone()).await?,
            key_forgetters: Mutex::default(),
            host,
            ledger,
            launcher,
            catalog,
            snapshots,
            templates,
            declared,
            pools,
            sandboxes,
            new_settings,
        })
    }
}
