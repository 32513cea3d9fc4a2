//! Workers outlive the daemon. At start-up it adopts those that still have a purpose, and at both
//! start-up and shutdown it kills the rest.

use crate::daemon::Daemon;
use crate::db::{Rows, TemplateRow};
use crate::images;
use crate::kept::{Thing, sandbox_subject, template_subject};
use crate::label::{Label, Record};
use crate::launcher::Launcher;
use crate::store::Kind;
use anyhow::Result;
use brood_api::{Sandbox, SandboxState};
use brood_config::Config;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

pub async fn recover(daemon: &Daemon, config: &Config, templates: &Rows<TemplateRow>) -> Result<()> {
    let launcher = &daemon.launcher;
    let Rows { readable: mut records, unreadable } = daemon.db.sandboxes().await?;
    let unreadable_templates = templates.unreadable.iter().map(|name| template_subject(name));
    let unreadable: BTreeSet<_> =
        unreadable.iter().map(|id| sandbox_subject(id)).chain(unreadable_templates).collect();
    if !unreadable.is_empty() {
        // There is no telling which files they need.
        [Kind::Saved, Kind::Image, Kind::Disk]
            .into_iter()
            .try_for_each(|kind| launcher.store.keep_all(kind))?;
    }
    let mut stored: HashSet<_> = records.iter().map(|record| record.sandbox.id.clone()).collect();
    let is_database_empty = stored.is_empty() && templates.readable.is_empty();
    let unstored = launcher.workers.ids_on_file()?.into_iter().filter(|id| !stored.contains(id));
    records.extend(unstored.filter_map(|id| launcher.workers.lease_on_file(&id)));
    for record in &mut records {
        if let Some(running) = resumed_since(record, launcher) {
            stored.remove(&running.sandbox.id);
            *record = running;
        }
    }

    launcher.keeper.match_rows(&records, &templates.readable, &unreadable).await?;
    adopt(daemon, config, records, &stored).await?;
    launcher.keeper.rescue_strays(is_database_empty).await?;
    let unclaimed = launcher.keeper.unclaimed().len();
    if unclaimed > 0 {
        tracing::warn!("the database does not know {unclaimed} stored things; see `brood unclaimed ls`");
    }
    for row in &templates.readable {
        // It went with the template's other files if the database was away.
        if let Err(error) = images::make_empty_disk(row.spec.disk_mib, &launcher.store).await {
            tracing::warn!(template = row.name, "{}: {error:#}", row.name);
        }
    }
    Ok(())
}

/// A database that was put back from a copy may say "paused" of a sandbox that has been resumed since.
fn resumed_since(record: &Record, launcher: &Launcher) -> Option<Record> {
    let saved = record.saved.as_ref().filter(|_| !record.sandbox.interrupted)?;
    let lease = || launcher.workers.lease_on_file(&record.sandbox.id);
    match Thing::read(&launcher.keeper.path(saved)) {
        Ok(Thing::Sandbox(kept)) if kept.sandbox.interrupted => lease().or_else(|| {
            let sandbox = Sandbox { state: SandboxState::Running, drained: false, ..record.sandbox.clone() };
            Some(Record { sandbox, saved: None, ..record.clone() })
        }),
        // A later pause has replaced its files.
        Err(_) if !launcher.store.folder(Kind::Saved).join(saved).exists() => lease(),
        _ => None,
    }
}

/// Gives an entry in [`crate::kept`] to whatever an earlier release has stored or changed.
pub async fn keep_everything(daemon: Arc<Daemon>) {
    for sandbox in daemon.sandboxes.list(|it| it.state.is_alive()) {
        daemon.sandboxes.try_to_keep(&sandbox.id).await;
    }
    for entry in daemon.templates.all() {
        if let Err(error) = daemon.templates.hold_still(&entry.template.name).await {
            tracing::warn!(template = entry.template.name, "{error:#}");
        }
    }
}

/// `stored` has the ids of the records that are from the database.
async fn adopt(
    daemon: &Daemon,
    config: &Config,
    records: Vec<Record>,
    stored: &HashSet<String>,
) -> Result<()> {
    let sandboxes = &daemon.sandboxes;
    let workers = &daemon.launcher.workers;
    let mut living: HashMap<_, _> = workers.zygote.list().await?.into_iter().collect();
    let mut on_file = workers.ids_on_file()?;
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
        let lease = workers.lease_on_file(&id);
        // A crash can leave either without the other: a fork writes its rows first, a create its file.
        let has_file_and_row = lease.is_some() && stored.contains(&id);
        let record = lease.unwrap_or(record);
        if let Ok(worker) = &worker
            && !has_file_and_row
        {
            sandboxes.store(&record, worker);
        }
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
            // The children of a fork get their rows together, so this fork was cut off.
            Label::Lease(record, _) if record.sandbox.parent.is_some() => {}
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
