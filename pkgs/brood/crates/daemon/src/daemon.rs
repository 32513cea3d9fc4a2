//! Start-up and shutdown.

use crate::config::Config;
use crate::db::Db;
use crate::launcher::Launcher;
use crate::pools::Pools;
use crate::sandboxes::Sandboxes;
use crate::store::Store;
use crate::template::Guest;
use crate::templates::Templates;
use crate::uploads::Uploads;
use crate::worker::Workers;
use crate::{api, recovery};
use anyhow::{Context, Result};
use std::os::fd::FromRawFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

/// How long requests in progress get to finish once the daemon is told to stop.
const GRACE: Duration = Duration::from_secs(5);

pub struct Daemon {
    pub host_id: String,
    pub workers: Arc<Workers>,
    pub uploads: Uploads,
    pub templates: Templates,
    pub pools: Arc<Pools>,
    pub sandboxes: Arc<Sandboxes>,
}

/// Returns only if it cannot start.
pub async fn serve(config: &Path) -> Result<()> {
    let listener = take_listener()?;
    let mut terminate = signal(SignalKind::terminate())?;
    let (daemon, db) = match start(config).await {
        Ok(started) => started,
        Err(error) => {
            // Otherwise clients would wait in the socket's queue through every restart.
            let refusals =
                axum::serve(listener, api::refuse_all(format!("the daemon cannot start: {error:#}")));
            let _ = tokio::time::timeout(Duration::from_secs(1), refusals.into_future()).await;
            return Err(error);
        }
    };
    sd_notify::notify(&[sd_notify::NotifyState::Ready])?;

    let (stop, mut stopping) = watch::channel(false);
    let server = axum::serve(listener, api::router(daemon.clone()))
        .with_graceful_shutdown(async move { _ = stopping.changed().await });
    let server = tokio::spawn(server.into_future());
    terminate.recv().await;
    stop.send_replace(true);
    daemon.pools.shut_down();
    let _ = tokio::time::timeout(GRACE, server).await;
    if let Err(error) = recovery::sweep(&daemon).await {
        tracing::warn!("cannot sweep the workers: {error:#}");
    }
    db.run(|_| Ok(())).await?;
    // Not by returning: dropping a worker's handle kills it, and these are to outlive us.
    std::process::exit(0)
}

async fn start(config: &Path) -> Result<(Arc<Daemon>, Db)> {
    let config = Config::load(config)?;
    raise_descriptor_limit()?;
    let store = Store::open(&config.state_dir)?;
    let db = Db::open(&config.state_dir)?;
    let guest = Guest::load(&config, &store)?;
    let host_id = db.host_id().await?;
    let workers = Arc::new(Workers::new(&config, &host_id));
    let launcher =
        Arc::new(Launcher::new(workers.clone(), store.clone(), guest.clone(), config.ready_timeout));
    let pools = Pools::new(&config, launcher.clone());
    let daemon = Arc::new(Daemon {
        host_id,
        workers,
        uploads: Uploads::new(store.scratch()),
        templates: Templates::load(db.clone(), store.clone(), guest, launcher.clone(), pools.clone()).await?,
        sandboxes: Arc::new(Sandboxes::new(&config, db.clone(), launcher, pools.clone())),
        pools,
    });
    recovery::recover(&daemon, &db, config.probe_timeout)
        .await
        .context("cannot take over the running workers")?;
    tokio::spawn(store.collect_forever());
    tokio::spawn(daemon.pools.clone().reconcile_forever());
    Ok((daemon, db))
}

fn take_listener() -> Result<UnixListener> {
    let fd =
        sd_notify::listen_fds()?.next().context("no socket was passed in; start brood.socket instead")?;
    // SAFETY: systemd left this descriptor open for us alone.
    let listener = unsafe { std::os::unix::net::UnixListener::from_raw_fd(fd) };
    listener.set_nonblocking(true)?;
    Ok(UnixListener::from_std(listener)?)
}

/// Each worker takes two descriptors, and each client one.
fn raise_descriptor_limit() -> Result<()> {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}
