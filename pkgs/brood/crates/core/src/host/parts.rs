//! What every layer above needs of the host, in one place.

use super::bulk::BulkThreads;
use super::capacity::Capacity;
use super::events::Events;
use super::gauges::Gauges;
use super::keys::Keys;
use super::settings::LiveSettings;
use super::stopping::Stopping;
use super::tokens::Tokens;
use crate::error::Result;
use crate::state::db::Db;
use crate::state::kept::Keeper;
use crate::state::store::Store;
use crate::state::volumes::VolumeFiles;
use std::sync::Arc;
use tokio::sync::SetOnce;

pub struct Host {
    /// It starts the id of each sandbox, which is how a gateway finds the host.
    pub id: String,
    pub boot_id: String,
    pub settings: LiveSettings,
    pub db: Db,
    pub store: Arc<Store>,
    pub keeper: Keeper,
    pub volumes: VolumeFiles,
    pub capacity: Arc<Capacity>,
    pub keys: Keys,
    pub tokens: Tokens,
    pub events: Arc<Events>,
    /// It is set once all sandboxes are adopted and all keys are in force. Until then, none may pause or wake itself.
    pub has_started: Arc<SetOnce<()>>,
    pub stopping: Stopping,
    pub bulk: BulkThreads,
}

impl Host {
    /// Opens the state folder, which only one daemon can have at a time.
    pub async fn open(settings: LiveSettings, gauges: Arc<dyn Gauges>, bulk: BulkThreads) -> Result<Self> {
        let config = &settings.now().config;
        let store = Store::open(&config.state_dir)?;
        let db = Db::open(&config.state_dir)?;
        let own_id = db.host_id().await?;
        Ok(Self {
            id: config.fleet.as_ref().map_or(own_id, |fleet| fleet.own_id().into()),
            boot_id: gauges.boot_id()?,
            keeper: Keeper::new(store.clone(), db.clone()),
            volumes: VolumeFiles::new(store.clone()),
            capacity: Capacity::new(settings.clone(), gauges.clone()),
            keys: Keys::new(db.clone()),
            tokens: Tokens::new(db.clone()),
            events: Events::start(),
            has_started: Arc::default(),
            stopping: Stopping::default(),
            bulk,
            settings,
            db,
            store,
        })
    }
}
