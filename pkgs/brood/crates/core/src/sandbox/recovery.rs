//! Workers outlive the daemon. At start-up it adopts those that still have a purpose, and at both
//! start-up and shutdown it kills the rest.

use super::birth::{self, Inheritance};
use super::checkpoint_recovery;
use super::handle::Handle;
use super::machine::{Found, FoundWorker};
use super::model::{Pause, Sandbox};
use super::parts::Sandboxes;
use super::runs::RunGuard;
use super::stored::from_record;
use crate::clock::Now;
use crate::error::Result;
use crate::state::db::{Rows, TemplateRow};
use crate::state::kept::{KeptItem, sandbox_subject, template_subject};
use crate::state::label::Label;
use crate::state::pins;
use crate::state::record::{Purpose, Record};
use crate::state::store::ArtifactKind;
use crate::vm::{Claim, Ending, Worker, WorkerClient};
use brood_api::{EndCause, SandboxState};
use brood_wire::worker::Call;
use futures_util::future::join_all;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

/// A sandbox's record, from its row or else from its lease file.
struct Stored {
    record: Record,
    has_current_row: bool,
}

/// Gives a driver to each sandbox that is stored, and each member back to its pool.
pub async fn recover(shared: &Arc<Sandboxes>, templates: &Rows<TemplateRow>) -> Result<()> {
    let host = &shared.host;
    let rows = host.db.sandboxes().await?;
    let unreadable_sandboxes = rows.unreadable.iter().map(|id| sandbox_subject(id));
    let unreadable_templates = templates.unreadable.iter().map(|name| template_subject(name));
    let unreadable: BTreeSet<_> = unreadable_sandboxes.chain(unreadable_templates).collect();
    if !unreadable.is_empty() {
        // There is no telling which files they need.
        for kind in [ArtifactKind::Saved, ArtifactKind::Image, ArtifactKind::Disk] {
            host.store.keep_all(kind)?;
        }
    }
    let is_database_empty = rows.readable.is_empty() && templates.readable.is_empty();
    let stored = with_lease_files(shared, rows.readable)?;
    let records: Vec<_> = stored.iter().map(|stored| stored.record.clone()).collect();
    host.keeper.match_rows(&records, &templates.readable, &unreadable).await?;
    let stray_checkpoints = checkpoint_recovery::offer_for_rescue(shared, &records, &unreadable).await?;
    adopt_all(shared, stored).await?;
    host.keeper.rescue_strays(stray_checkpoints, is_database_empty).await?;
    host.keeper.hold_roots_in_doubt()?;
    checkpoint_recovery::delete_orphans(shared, &unreadable)?;
    let unclaimed = host.keeper.unclaimed().len();
    if unclaimed > 0 {
        tracing::warn!("the database does not know {unclaimed} stored things; see `brood unclaimed ls`");
    }
    Ok(())
}

/// Adds the sandboxes that have only a lease file, and corrects the rows that are out of date.
fn with_lease_files(shared: &Sandboxes, rows: Vec<Record>) -> Result<Vec<Stored>> {
    let workers = &shared.launcher.workers;
    let mut without_row = workers.ids_on_file()?;
    let mut stored = Vec::new();
    for record in rows {
        without_row.remove(&record.sandbox.id);
        stored.push(match resumed_since(shared, &record) {
            Some(running) => Stored { record: running, has_current_row: false },
            None => Stored { record, has_current_row: true },
        });
    }
    let leases = without_row.iter().filter_map(|id| workers.read_lease_file(id));
    stored.extend(leases.map(|record| Stored { record, has_current_row: false }));
    Ok(stored)
}

/// A database that was put back from a copy may say "paused" of a sandbox that has been resumed since.
fn resumed_since(shared: &Sandboxes, row: &Record) -> Option<Record> {
    let host = &shared.host;
    let saved = row.saved.as_ref().filter(|_| !row.sandbox.interrupted)?;
    let lease = || shared.launcher.workers.read_lease_file(&row.sandbox.id);
    let as_running = || {
        let mut running = Record { saved: None, ..row.clone() };
        running.sandbox.state = SandboxState::Running;
        running
    };
    match KeptItem::read(&host.keeper.path(saved)) {
        // Its entry is marked like this from the resume on.
        Ok(KeptItem::Sandbox(kept)) if kept.sandbox.interrupted => Some(lease().unwrap_or_else(as_running)),
        // A later pause has replaced its files.
        Err(_) if !host.store.folder(ArtifactKind::Saved).join(saved).exists() => lease(),
        _ => None,
    }
}

async fn adopt_all(shared: &Arc<Sandboxes>, stored: Vec<Stored>) -> Result<()> {
    let workers = &shared.launcher.workers;
    let mut living: HashMap<_, _> = workers.platform.list().await?.into_iter().collect();
    let mut on_file = workers.ids_on_file()?;
    let mut all_pins = pins::find_all(&shared.host.store)?;
    let mut pins_of = |id: &str| all_pins.remove(id).unwrap_or_default();
    for Stored { record, has_current_row } in stored {
        let id = record.sandbox.id.clone();
        let pid = living.remove(&id);
        if record.sandbox.state != SandboxState::Running {
            // The last daemon may have died before it had killed the worker.
            if pid.is_some() {
                workers.discard(&id);
            }
            adopt(shared, &record, FoundWorker::NotNeeded, Inheritance::Nothing);
            continue;
        }
        on_file.remove(&id);
        // No answer is awaited: a sandbox is never killed for being slow.
        let worker = match pid {
            Some(pid) => workers.adopt(&id, pid, pins_of(&id)).await,
            None => Err(workers.claim(&id)),
        };
        // The file is never behind the database.
        let lease = workers.read_lease_file(&id);
        let has_file_and_row = lease.is_some() && has_current_row;
        adopt_running(shared, &lease.unwrap_or(record), worker, has_file_and_row);
    }
    for id in on_file.iter().filter(|id| !living.contains_key(*id)) {
        workers.discard(id);
    }
    let labelled = join_all(living.iter().map(|(id, pid)| read_label(shared, id, *pid, pins_of(id)))).await;
    for (worker, label) in labelled.into_iter().flatten() {
        adopt_by_label(shared, worker, label);
    }
    Ok(())
}

/// A worker that gives no label in time is dropped, which kills it.
async fn read_label(shared: &Sandboxes, id: &str, pid: u32, pins: pins::Held) -> Option<(Worker, Label)> {
    let launcher = &shared.launcher;
    let worker = launcher.workers.adopt(id, pid, pins).await.ok()?;
    let label = Label::of(launcher.in_probe_time(worker.hello()).await.ok()?)?;
    Some((worker, label))
}

/// For a worker that no row and no lease file names. One that nobody takes is dropped, which kills it.
fn adopt_by_label(shared: &Arc<Sandboxes>, worker: Worker, label: Label) {
    match label {
        // It is from before the host had its id in a fleet, so no gateway would find its sandbox.
        Label::Member(_) if !worker.id.starts_with(&shared.host.id) => {}
        Label::Member(membership) => shared.pools.adopt(worker, membership),
        // The children of a fork get their rows together, so this fork was cut off.
        Label::Lease(record, _) if record.sandbox.parent.is_some() => {}
        // The last daemon died between the lease and its record.
        Label::Lease(record, _) => adopt_running(shared, &record, Ok(worker), false),
    }
}

fn adopt_running(
    shared: &Arc<Sandboxes>,
    record: &Record,
    worker: Result<Worker, Claim>,
    has_file_and_row: bool,
) {
    match worker {
        Ok(worker) => {
            let client = worker.client();
            let found = FoundWorker::Alive { pid: worker.pid, has_file_and_row };
            let sandbox = adopt(shared, record, found, Inheritance::Worker(worker));
            sandbox.mark_as_orphan();
            tokio::spawn(give_up_on_clients(shared.clone(), sandbox, client));
        }
        Err(claim) => {
            _ = adopt(shared, record, FoundWorker::Ended(claim.ending()), Inheritance::Remains(claim))
        }
    }
}

fn adopt(shared: &Arc<Sandboxes>, record: &Record, worker: FoundWorker, inheritance: Inheritance) -> Handle {
    let entry = shared.host.keeper.current(&sandbox_subject(&record.sandbox.id));
    let mut sandbox = from_record(record, Now::read());
    if entry.as_ref().is_some_and(|entry| is_retention_in_doubt(shared, record, &entry.name)) {
        tracing::warn!(id = record.sandbox.id, "its records disagree on its retention, so it now has none");
        Arc::make_mut(&mut sandbox.profile).retention = None;
    }
    let last_pause =
        entry.map(|entry| Pause { files: entry.name, paused_at: entry.paused_at, is_disk_only: false });
    birth::admit_stored(shared, Found { sandbox, last_pause, worker }, inheritance)
}

/// A database that was put back from a copy may have a retention that its owner has changed since.
fn is_retention_in_doubt(shared: &Sandboxes, record: &Record, entry: &str) -> bool {
    if record.retention.is_none() {
        return false;
    }
    match KeptItem::read(&shared.host.keeper.path(entry)) {
        Ok(KeptItem::Sandbox(kept)) => kept.retention != record.retention,
        _ => true,
    }
}

/// Kills the commands, and the run, of an earlier daemon whose clients do not come back in time.
async fn give_up_on_clients(shared: Arc<Sandboxes>, sandbox: Handle, worker: WorkerClient) -> Result<()> {
    let patience = shared.host.settings.now().config.reattach_timeout;
    tokio::time::sleep(patience).await;
    drop(RunGuard::for_orphan(&sandbox));
    // Its daemon may have died before it had passed the connection on.
    let has_no_command = worker.hello().await?.leased_at == Some(worker.next_command());
    if has_no_command && sandbox.profile().purpose == Purpose::Connection {
        sandbox.end(Ending::new(EndCause::Abandoned, "its connection was lost"));
    }
    worker.call(Call::AbandonDetached, Vec::new()).await.map(drop)
}

/// Gives an entry in `kept/` to each sandbox that an earlier release has paused or changed.
pub async fn refresh_entries(shared: &Sandboxes) {
    for sandbox in shared.registry.handles(|sandbox| sandbox.pause().is_some()) {
        if let Err(error) = sandbox.refresh_entry().await {
            tracing::warn!(id = sandbox.id(), "{error}");
        }
    }
}

/// Kills the workers that the next daemon would have no use for. It comes last before the daemon exits.
pub async fn sweep(shared: &Sandboxes) -> Result<()> {
    // The consoles of those that have just ended must first be on their way to the database.
    for sandbox in shared.registry.handles(|_: &Sandbox| true) {
        let _ = sandbox.inspect().await;
    }
    // A pause and a checkpoint are answered before they have their entries.
    let lacks_entry = |sandbox: &Sandbox| {
        let entry = || shared.host.keeper.current(&sandbox_subject(sandbox.id()));
        sandbox.pause().is_some_and(|pause| entry().is_none_or(|entry| entry.name != pause.files))
    };
    let behind = shared.registry.handles(lacks_entry);
    join_all(behind.iter().map(|sandbox| shared.launcher.in_probe_time(sandbox.refresh_entry()))).await;
    let workers = &shared.launcher.workers;
    for id in workers.ids_on_file()? {
        if !shared.pools.keeps(&id) && shared.registry.get(&id).is_err() {
            workers.discard(&id);
        }
    }
    // Its answer shows that the kills have been sent.
    workers.platform.list().await.map(drop)
}
