//! The daemon as a process under systemd: its signals, its notifications and its exit.

use super::daemon::Daemon;
use super::listeners::take_listeners;
use super::sockets;
use anyhow::{Context, Result};
use brood_core::host::bulk::BulkThreads;
use brood_core::vm::System;
use sd_notify::NotifyState;
use std::path::Path;
use tokio::signal::unix::{SignalKind, signal};

/// Serves the sockets that systemd passes in. It returns only if it fails before it has touched a worker.
pub fn run(config: &Path) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(serve(config))
}

async fn serve(config: &Path) -> Result<()> {
    let listeners = take_listeners()?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hang_up = signal(SignalKind::hangup())?;
    raise_descriptor_limit()?;
    let bulk = BulkThreads::for_spare_cpus().context("cannot start the bulk threads")?;
    let daemon = match Daemon::start(config, bulk, System::platform).await {
        Ok(daemon) => daemon,
        Err(error) => {
            sockets::refuse_briefly(listeners, format!("the daemon cannot start: {error}")).await;
            eprintln!("brood-daemon: {error}");
            // It may have adopted workers by now, which must outlive it just as below.
            std::process::exit(1)
        }
    };
    if let Err(error) = sd_notify::notify(&[NotifyState::Ready]) {
        tracing::warn!("cannot tell systemd that the daemon is ready: {error}");
    }
    let serving = tokio::spawn(sockets::serve(listeners, daemon.clone()));
    loop {
        tokio::select! {
            _ = terminate.recv() => break,
            _ = hang_up.recv() => {
                let _ = NotifyState::monotonic_usec_now().and_then(|now| sd_notify::notify(&[NotifyState::Reloading, now]));
                daemon.reload().await;
                let _ = sd_notify::notify(&[NotifyState::Ready]);
            }
        }
    }
    daemon.stop(serving).await;
    // Not by returning: dropping a worker's handle kills it, and these are to outlive us.
    std::process::exit(0)
}

/// Each worker takes two descriptors, and each client one.
fn raise_descriptor_limit() -> Result<()> {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}
