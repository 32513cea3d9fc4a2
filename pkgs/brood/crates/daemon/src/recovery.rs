//! Workers outlive the daemon. At start-up it adopts those that still have a purpose, and at both
//! start-up and shutdown it kills the rest.

use crate::daemon::Daemon;
use crate::label::Label;
use anyhow::Result;
use brood_config::Config;
use brood_proto::api::SandboxState;
use std::collections::HashMap;

pub async fn recover(daemon: &Daemon, config: &Config) -> Result<()> {
    let Daemon { workers, sandboxes, db, .. } = daemon;
    let mut living: HashMap<_, _> = workers.zygote.list().await?.into_iter().collect();
    let dead: Vec<_> = workers.ids_on_file()?.into_iter().filter(|id| !living.contains_key(id)).collect();
    // No answer is awaited from these: a sandbox is never killed for being slow.
    for record in db.sandboxes().await? {
        let worker = match living.remove(&record.id) {
            Some(pid) => workers.adopt(&record.id, pid).await.map_err(Some),
            None if record.state == SandboxState::Ended => Err(None),
            None => Err(Some(workers.claim(&record.id).ending())),
        };
        sandboxes.adopt(record, worker, true);
    }
    dead.iter().for_each(|id| drop(workers.claim(id)));

    let others = living.into_iter().map(|(id, pid)| async move {
        let worker = workers.adopt(&id, pid).await.ok()?;
        let label = Label::of(tokio::time::timeout(config.probe_timeout, worker.hello()).await.ok()?.ok()?)?;
        Some((worker, label))
    });
    for (worker, label) in futures_util::future::join_all(others).await.into_iter().flatten() {
        match label {
            Label::Member { template, spec, edition, parked } => {
                daemon.pools.adopt(worker, template, spec, &edition, parked)
            }
            Label::Lease { sandbox, keep, .. } => {
                // The last daemon died between the lease and its record.
                if keep {
                    db.put_sandbox(sandbox.clone(), Vec::new());
                }
                sandboxes.adopt(sandbox, Ok(worker), keep);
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
    for id in daemon.workers.ids_on_file()? {
        if !daemon.pools.keeps(&id) && daemon.sandboxes.get(&id).is_err() {
            drop(daemon.workers.claim(&id));
        }
    }
    daemon.workers.zygote.list().await.map(drop)
}
