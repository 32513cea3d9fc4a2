//! Workers outlive the daemon. At start-up it adopts those that still have a purpose, and at both
//! start-up and shutdown it kills the rest.

use crate::daemon::Daemon;
use crate::label::Label;
use crate::store::Kind;
use anyhow::Result;
use brood_config::Config;
use brood_proto::api::SandboxState;
use std::collections::{HashMap, HashSet};

pub async fn recover(daemon: &Daemon, config: &Config) -> Result<()> {
    let (Daemon { sandboxes, db, .. }, workers) = (daemon, &daemon.launcher.workers);
    let mut living: HashMap<_, _> = workers.zygote.list().await?.into_iter().collect();
    let (mut on_file, (mut records, skipped)) = (workers.ids_on_file()?, db.sandboxes().await?);
    if skipped {
        // It may be that of a paused sandbox.
        [Kind::Saved, Kind::Image].into_iter().try_for_each(|kind| daemon.launcher.store.keep_all(kind))?;
    }
    let stored: HashSet<_> = records.iter().map(|record| record.sandbox.id.clone()).collect();
    records
        .extend(on_file.iter().filter(|id| !stored.contains(*id)).filter_map(|id| workers.lease_on_file(id)));
    for record in records {
        let id = record.sandbox.id.clone();
        if record.sandbox.state != SandboxState::Running {
            // The last daemon may have died before it had killed the worker.
            drop(living.remove(&id).map(|_| workers.claim(&id)));
            sandboxes.adopt(record, Err(None));
            continue;
        }
        on_file.remove(&id);
        // No answer is awaited: a sandbox is never killed for being slow.
        let worker = match living.remove(&id) {
            Some(pid) => workers.adopt(&id, pid).await,
            None => Err(workers.claim(&id)),
        };
        // The file is never behind the database.
        let record = workers.lease_on_file(&id).unwrap_or(record);
        worker.iter().filter(|_| !stored.contains(&id)).for_each(|worker| sandboxes.store(&record, worker));
        sandboxes.adopt(record, worker.map_err(Some));
    }
    on_file.iter().filter(|id| !living.contains_key(*id)).for_each(|id| drop(workers.claim(id)));

    let others = living.into_iter().map(|(id, pid)| async move {
        let worker = workers.adopt(&id, pid).await.ok()?;
        let label = Label::of(tokio::time::timeout(config.probe_timeout, worker.hello()).await.ok()?.ok()?)?;
        Some((worker, label))
    });
    for (worker, label) in futures_util::future::join_all(others).await.into_iter().flatten() {
        match label {
            // From before the host had its id in a fleet. No gateway would find its sandbox.
            Label::Member(_) if !worker.id.starts_with(&daemon.host_id) => {}
            Label::Member(membership) => daemon.pools.adopt(worker, membership),
            // The last daemon died between the lease and its record.
            Label::Lease(record, _) => {
                sandboxes.store(&record, &worker);
                sandboxes.adopt(*record, Ok(worker));
            }
        }
    }
    let (sandboxes, patience) = (sandboxes.clone(), config.reattach_timeout);
    tokio::spawn(async move {
        tokio::time::sleep(patience).await;
        sandboxes.give_up_on_clients();
    });
    Ok(())
}

pub async fn sweep(daemon: &Daemon) -> Result<()> {
    daemon.sandboxes.settle().await;
    for id in daemon.launcher.workers.ids_on_file()? {
        if !daemon.pools.keeps(&id) && daemon.sandboxes.get(&id).is_err() {
            drop(daemon.launcher.workers.claim(&id));
        }
    }
    daemon.launcher.workers.zygote.list().await.map(drop)
}
