//! Workers outlive the daemon. At start-up it adopts those that still have a purpose, and at both
//! start-up and shutdown it kills the rest.

use crate::daemon::Daemon;
use crate::db::Db;
use crate::label::Label;
use anyhow::Result;
use brood_proto::api::SandboxState;
use std::collections::HashMap;
use std::time::Duration;

pub async fn recover(daemon: &Daemon, db: &Db, patience: Duration) -> Result<()> {
    let (workers, sandboxes) = (&daemon.workers, &daemon.sandboxes);
    let mut living: HashMap<_, _> = workers.zygote.list().await?.into_iter().collect();
    let dead: Vec<_> = workers.ids_on_file()?.into_iter().filter(|id| !living.contains_key(id)).collect();
    // No answer is awaited from these: a sandbox is never killed for being slow.
    for record in db.sandboxes().await? {
        let worker = match living.remove(&record.id) {
            Some(pid) => workers.adopt(&record.id, pid).await.map_err(Some),
            None if record.state == SandboxState::Ended => Err(None),
            None => Err(Some(workers.claim(&record.id).ending())),
        };
        sandboxes.adopt(record, worker);
    }
    dead.iter().for_each(|id| drop(workers.claim(id)));

    let others = living.into_iter().map(|(id, pid)| async move {
        let worker = workers.adopt(&id, pid).await.ok()?;
        let label = Label::of(tokio::time::timeout(patience, worker.hello()).await.ok()?.ok()?)?;
        Some((worker, label))
    });
    for (worker, label) in futures_util::future::join_all(others).await.into_iter().flatten() {
        match label {
            Label::Member { template, template_id, parked } => {
                daemon.pools.adopt(worker, template, template_id, parked)
            }
            // The last daemon died between the lease and its record.
            Label::Lease { sandbox, keep: true, .. } => {
                db.put_sandbox(sandbox.clone(), Vec::new());
                sandboxes.adopt(sandbox, Ok(worker));
            }
            // The client of this `run` went with the last daemon.
            Label::Lease { keep: false, .. } => {}
        }
    }
    Ok(())
}

pub async fn sweep(daemon: &Daemon) -> Result<()> {
    for id in daemon.workers.ids_on_file()? {
        if !daemon.pools.keeps(&id) && !daemon.sandboxes.keeps(&id) {
            drop(daemon.workers.claim(&id));
        }
    }
    daemon.workers.zygote.list().await.map(drop)
}
