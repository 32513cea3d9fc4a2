//! Giving a row to a paused sandbox or a template whose files come from a backup, or are unclaimed.

use super::format::have_same_bytes;
use crate::clock::Now;
use crate::error::{Context, Result};
use crate::host::events::Subject;
use crate::refuse;
use crate::sandbox::birth::{self, Inheritance};
use crate::sandbox::handle::Handle;
use crate::sandbox::machine::{Found, FoundWorker};
use crate::sandbox::parts::Sandboxes;
use crate::sandbox::stored::from_record;
use crate::state::checkpoints;
use crate::state::kept::entry::put_root_back;
use crate::state::kept::{Keeper, KeptItem};
use crate::state::record::{Record, Retention};
use crate::state::saved::ROOT_LINK;
use crate::state::stamps;
use crate::state::store::{Artifact, ArtifactKind, Store, is_same_file};
use crate::support::{blocking, to_completion};
use crate::templates::images;
use sha2::{Digest, Sha256};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub async fn recover_unclaimed(shared: &Arc<Sandboxes>, name: String) -> Result<()> {
    let shared = shared.clone();
    to_completion(async move {
        let _only_one = shared.take_in_locks.lock(&format!("unclaimed {name}")).await;
        let entry = shared.host.keeper.unclaimed_path(&name)?;
        let Ok(item) = KeptItem::read(&entry) else {
            refuse!(
                Conflict,
                "{name} has no record; it comes back with the state.db that it was stored with"
            );
        };
        check_is_latest_state(&shared.host.keeper, &item)?;
        take_in(&shared, item, entry.clone(), entry.join(ROOT_LINK)).await
    })
    .await
}

/// A crash can leave a sandbox with two pauses. The daemon's next start would put the later in place of the earlier.
fn check_is_latest_state(keeper: &Keeper, item: &KeptItem) -> Result<()> {
    for name in keeper.other_unclaimed_states(item) {
        let other = KeptItem::read(&keeper.path(&name));
        if other.is_ok_and(|other| other.paused_at() > item.paused_at()) {
            refuse!(Conflict, "{name} is a later state of the {}; recover or remove that", item.subject());
        }
    }
    Ok(())
}

pub async fn discard_unclaimed(shared: &Sandboxes, name: &str) -> Result<()> {
    let host = &shared.host;
    let _only_one = shared.take_in_locks.lock(&format!("unclaimed {name}")).await;
    host.keeper.discard(name)?;
    if let Some(id) = checkpoints::files::sandbox_of(&host.store, name)? {
        let _only_one = shared.take_in_locks.lock(&sandbox_lock_name(&id)).await;
        // The entry may be an earlier pause of a sandbox that is still there, if only as a row that cannot be read.
        let is_known = shared.registry.get(&id).is_ok() || host.db.has_sandbox(id.clone()).await?;
        if !is_known && !host.keeper.has_unclaimed_of(&id) {
            checkpoints::files::delete_all(&host.store, &id);
        }
    }
    Ok(())
}

/// `entry` is the thing's folder, laid out as in `kept/`, and `root` its root disk.
pub async fn take_in(
    shared: &Arc<Sandboxes>,
    mut item: KeptItem,
    entry: PathBuf,
    root: PathBuf,
) -> Result<()> {
    let store = shared.host.store.clone();
    let subject = item.subject();
    let _saved = item.saved().map(|name| store.hold(ArtifactKind::Saved, name));
    let (item, _root) = blocking(move || {
        let (image_id, held_root) = place_for_root(&store, &item, &root)?;
        item.move_to_root(image_id);
        put_root_back(&root, item.image_id(), &store)?;
        item.put_back(&entry, &store)?;
        Ok((item, held_root))
    })
    .await?;
    let taken = match item {
        KeptItem::Sandbox(record) => take_in_sandbox(shared, *record).await,
        KeptItem::Template(row) => {
            let store = &shared.host.store;
            let _disk = store.empty_disk(row.spec.disk_mib);
            images::make_empty_disk(row.spec.disk_mib, store).await?;
            shared.templates.take_in(*row).await
        }
    };
    taken.with_context(|| format!("cannot bring back the {subject}"))
}

/// Saved memory fits only the very root that it ran on, and this host may have laid the same image out otherwise.
/// Returns the name that the root is to have here, and its handle.
fn place_for_root(store: &Arc<Store>, item: &KeptItem, root: &Path) -> Result<(String, Arc<Artifact>)> {
    let image_id = item.image_id();
    let ours = store.image(image_id);
    let fits = item.saved().is_none()
        || !ours.exists()
        || is_same_file(&ours.path, root)
        || have_same_bytes(&File::open(&ours.path)?, &File::open(root)?)?;
    if fits {
        return Ok((image_id.into(), ours));
    }
    let mut hash = Sha256::new_with_prefix(format!("another layout of {image_id}"));
    std::io::copy(&mut File::open(root)?, &mut hash)?;
    let other_id = hex::encode(hash.finalize());
    let other = store.image(&other_id);
    Ok((other_id, other))
}

async fn take_in_sandbox(shared: &Arc<Sandboxes>, mut record: Record) -> Result<()> {
    let id = record.sandbox.id.clone();
    let _only_one = shared.take_in_locks.lock(&sandbox_lock_name(&id)).await;
    if let Ok(other) = shared.registry.get(&id) {
        if other.sandbox().is_alive() {
            refuse!(Conflict, "there is a sandbox {id} already; remove it first");
        }
        // It fails only if the history has dropped it meanwhile.
        let _ = other.remove().await;
    }
    record.sandbox.drained = false;
    // Otherwise a sandbox from an old backup would be removed as soon as it is back.
    record.retention = record.retention.and_then(|retention| Retention::new(retention.seconds).ok());
    stamps::spoil_memory_if_stale(&record, &shared.host.store)?;
    admit_paused(shared, record).await?.refresh_entry().await
}

fn sandbox_lock_name(id: &str) -> String {
    format!("sandbox {id}")
}

/// Gives a row and a driver to a paused sandbox whose files are in the store.
pub(super) async fn admit_paused(shared: &Arc<Sandboxes>, record: Record) -> Result<Handle> {
    shared.host.db.commit_new_sandboxes(std::slice::from_ref(&record)).await?;
    let sandbox = from_record(&record, Now::read());
    let found = Found { sandbox, last_pause: None, worker: FoundWorker::NotNeeded };
    let handle = birth::admit_stored(shared, found, Inheritance::Nothing);
    let stored = &record.sandbox;
    let subject = Subject { id: &stored.id, template: &stored.template, owner: stored.owner.as_deref() };
    shared.host.events.changed(subject, "imported");
    Ok(handle)
}
