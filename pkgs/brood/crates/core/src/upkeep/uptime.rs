//! The core's start-up, its reloads and its shutdown.

use super::{owners, readiness, shortage};
use crate::error::{Context, Result};
use crate::host::Host;
use crate::host::bulk::BulkThreads;
use crate::host::settings::{LiveSettings, Settings};
use crate::parts::Core;
use crate::refuse;
use crate::sandbox::{measuring, recovery};
use crate::templates::images;
use crate::vm::Platform;
use brood_config::Config;
use std::sync::Arc;
use tokio::sync::watch;

/// Opens the state folder, takes over what the last daemon left, and starts the tasks that run for ever.
pub async fn start(
    config: Config,
    bulk: BulkThreads,
    platform: impl FnOnce(LiveSettings) -> Arc<dyn Platform>,
) -> Result<Arc<Core>> {
    let (new_settings, settings) = watch::channel(Settings::load(config).await?);
    let settings = LiveSettings(settings);
    let platform = platform(settings.clone());
    let host = Arc::new(Host::open(settings, platform.open_gauges()?, bulk).await?);
    let template_rows = host.db.templates().await?;
    let core =
        Arc::new(Core::assemble(host.clone(), platform, new_settings, template_rows.readable.clone()).await?);
    recovery::recover(&core.sandboxes, &template_rows)
        .await
        .context("cannot take over the running workers")?;
    for row in &template_rows.readable {
        // It went with the template's other files if the database was away.
        if let Err(error) = images::make_empty_disk(row.spec.disk_mib, &host.store).await {
            tracing::warn!(template = row.name, "{}: {error}", row.name);
        }
    }
    owners::declare_keys(&core, &host.settings.now().config).await?;
    let _ = host.has_started.set(());

    tokio::spawn(refresh_entries(core.clone()));
    tokio::spawn(shortage::guard_disk(core.clone()));
    tokio::spawn(shortage::guard_memory(core.clone()));
    tokio::spawn(measuring::sample_forever(core.sandboxes.clone()));
    tokio::spawn(host.store.clone().collect_forever());
    tokio::spawn(core.pools.clone().reconcile_forever());
    tokio::spawn(core.declared.clone().reconcile_forever());
    tokio::spawn(readiness::enter_service(core.clone()));
    Ok(core)
}

/// Gives an entry in `kept/` to whatever an earlier release has stored or changed.
async fn refresh_entries(core: Arc<Core>) {
    recovery::refresh_entries(&core.sandboxes).await;
    for entry in core.catalog.all() {
        if let Err(error) = core.templates.refresh_entry(&entry.template.name).await {
            tracing::warn!(template = entry.template.name, "{error}");
        }
    }
}

/// Puts a new configuration in force. On an error, nothing has changed.
pub async fn reload(core: &Core, new: Config) -> Result<()> {
    let old = &core.host.settings.now().config;
    if new.state_dir != old.state_dir
        || new.workers_dir != old.workers_dir
        || new.zygote_socket != old.zygote_socket
    {
        refuse!(Internal, "state_dir, workers_dir and zygote_socket change only on a restart");
    }
    if new.fleet.as_ref().is_some_and(|fleet| fleet.own_id() != core.host.id) {
        refuse!(Internal, "the host's id changes only on a restart");
    }
    let new = Settings::load(new).await?;
    owners::declare_keys(core, &new.config).await?;
    core.new_settings.send_replace(new);
    core.catalog.renew();
    Ok(())
}

/// Tells requests to wind up, and stops filling the pools.
pub fn begin_to_stop(core: &Core) {
    core.host.stopping.begin();
    core.pools.shut_down();
}

/// Leaves all in order for the next daemon, once the last request is over. The process must then exit without
/// dropping the core, since that would kill the workers, which are to outlive it.
pub async fn finish_stopping(core: &Core) {
    if let Err(error) = recovery::sweep(&core.sandboxes).await {
        tracing::warn!("cannot sweep the workers: {error}");
    }
    if let Err(error) = core.host.db.checkpoint().await {
        tracing::warn!("state.db is whole only together with state.db-wal: {error}");
    }
}
