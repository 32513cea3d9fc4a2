//! Start-up, reload and shutdown.

use crate::capacity::Capacity;
use crate::db::Db;
use crate::declared::Declared;
use crate::events::Events;
use crate::kept::Keeper;
use crate::keys::Keys;
use crate::launcher::Launcher;
use crate::ledger::Ledger;
use crate::pools::Pools;
use crate::recovery;
use crate::sandboxes::Sandboxes;
use crate::server::{self, Stopping};
use crate::service::Service;
use crate::settings::{Live, Settings};
use crate::store::Store;
use crate::templates::Templates;
use crate::uploads::Uploads;
use crate::volumes::Volumes;
use crate::worker::Workers;
use anyhow::{Context, Result, ensure};
use brood_config::Config;
use sd_notify::NotifyState;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{OnceCell, Semaphore, watch};

pub struct Daemon {
    pub host_id: String,
    pub db: Db,
    pub keys: Keys,
    pub service: Service,
    pub ledger: Ledger,
    pub volumes: Volumes,
    /// Signs preview tokens. It is read when the first is made or checked.
    pub preview_secret: OnceCell<String>,
    pub uploads: Uploads,
    pub stranded: crate::api::Stranded,
    pub e2b: crate::e2b::State,
    pub templates: Arc<Templates>,
    pub declared: Arc<Declared>,
    pub pools: Arc<Pools>,
    pub sandboxes: Arc<Sandboxes>,
    pub stopping: Stopping,
    pub launcher: Arc<Launcher>,

    settings: watch::Sender<Arc<Settings>>,
}

/// Returns only if it cannot start.
pub async fn serve(config: &Path) -> Result<()> {
    let listeners = server::take_listeners()?;
    let (mut terminate, mut hang_up) = (signal(SignalKind::terminate())?, signal(SignalKind::hangup())?);
    let daemon = match start(config).await {
        Ok(daemon) => daemon,
        Err(error) => {
            // Otherwise clients would wait in the socket's queue through every restart.
            let (why, stopping) = (format!("the daemon cannot start: {error:#}"), Stopping::default());
            let server = tokio::spawn(server::serve(listeners, Err(why), stopping.clone()));
            tokio::time::sleep(Duration::from_millis(500)).await;
            stopping.begin();
            return server.await.map_err(Into::into).and(Err(error));
        }
    };
    sd_notify::notify(&[NotifyState::Ready])?;
    let server = tokio::spawn(server::serve(listeners, Ok(daemon.clone()), daemon.stopping.clone()));
    loop {
        tokio::select! {
            _ = terminate.recv() => break,
            _ = hang_up.recv() => {
                let _ = NotifyState::monotonic_usec_now().and_then(|now| sd_notify::notify(&[NotifyState::Reloading, now]));
                let refusal = daemon.reload(config).await.err().map(|error| format!("{error:#}"));
                match &refusal {
                    Some(why) => tracing::error!("keeping the old configuration: {why}"),
                    None => tracing::info!("reloaded the configuration"),
                }
                daemon.declared.note_reload(refusal);
                let _ = sd_notify::notify(&[NotifyState::Ready]);
            }
        }
    }
    daemon.stopping.begin();
    daemon.pools.shut_down();
    let _ = server.await;
    if let Err(error) = recovery::sweep(&daemon).await {
        tracing::warn!("cannot sweep the workers: {error:#}");
    }
    if let Err(error) = daemon.db.checkpoint().await {
        tracing::warn!("state.db is whole only together with state.db-wal: {error:#}");
    }
    // Not by returning: dropping a worker's handle kills it, and these are to outlive us.
    std::process::exit(0)
}

async fn start(config: &Path) -> Result<Arc<Daemon>> {
    let config = Config::load(config)?;
    raise_descriptor_limit()?;
    let (store, db) = (Store::open(&config.state_dir)?, Db::open(&config.state_dir)?);
    let (settings, live) = watch::channel(Settings::load(config).await?);
    let (live, own_id) = (Live(live), db.host_id().await?);
    let host_id = live.now().config.fleet.as_ref().map_or(own_id, |fleet| fleet.own_id().into());
    let launcher = Arc::new(Launcher {
        workers: Workers::new(live.clone(), &host_id),
        store: store.clone(),
        builds: Default::default(),
        keeper: Keeper::new(store.clone(), db.clone()),
        capacity: Capacity::new(live.clone())?,
        events: Events::start(),
        snapshot_turns: Semaphore::new(live.now().config.spawn_budget.get().min(Semaphore::MAX_PERMITS)),
        settings: live.clone(),
    });
    let pools = Pools::new(launcher.clone());
    let rows = db.templates().await?;
    let templates =
        Templates::new(rows.readable.clone(), db.clone(), live.clone(), launcher.clone(), pools.clone())?;
    let templates = Arc::new(templates);
    let daemon = Arc::new(Daemon {
        uploads: Uploads::new(store.scratch()),
        stranded: Default::default(),
        declared: Arc::new(Declared::new(live.clone(), templates.clone())),
        sandboxes: Arc::new(Sandboxes::new(db.clone(), launcher.clone())),
        keys: Keys::new(db.clone()),
        service: Service::load(db.clone(), launcher.capacity.clone()).await?,
        ledger: Ledger::default(),
        e2b: Default::default(),
        volumes: Volumes::new(&live.now().config.state_dir),
        preview_secret: OnceCell::new(),
        stopping: Stopping::default(),
        host_id,
        db,
        templates,
        pools,
        launcher,
        settings,
    });
    let config = &live.now().config;
    recovery::recover(&daemon, config, &rows).await.context("cannot take over the running workers")?;
    daemon.declare_keys(config).await?;
    daemon.sandboxes.list(|it| it.state.is_alive()).into_iter().for_each(|it| daemon.publish_again(it));
    tokio::spawn(recovery::keep_everything(daemon.clone()));
    tokio::spawn(daemon.clone().guard_disk());
    tokio::spawn(daemon.clone().guard_memory());
    tokio::spawn(store.collect_forever());
    tokio::spawn(daemon.clone().pause_at_timeouts());
    tokio::spawn(daemon.pools.clone().reconcile_forever());
    tokio::spawn(daemon.declared.clone().reconcile_forever());
    tokio::spawn(daemon.clone().enter_service());
    Ok(daemon)
}

impl Daemon {
    /// On an error, nothing has changed.
    async fn reload(&self, path: &Path) -> Result<()> {
        let (new, old) = (Config::load(path)?, self.settings.borrow().clone());
        let fixed = |it: &Config| [&it.state_dir, &it.workers_dir, &it.zygote_socket].map(Clone::clone);
        ensure!(
            fixed(&new) == fixed(&old.config),
            "state_dir, workers_dir and zygote_socket change only on a restart"
        );
        ensure!(
            new.fleet.as_ref().is_none_or(|fleet| fleet.own_id() == self.host_id),
            "the host's id changes only on a restart"
        );
        let new = Settings::load(new).await?;
        self.declare_keys(&new.config).await?;
        self.settings.send_replace(new);
        self.templates.renew();
        Ok(())
    }
}

/// Each worker takes two descriptors, and each client one.
fn raise_descriptor_limit() -> Result<()> {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}
