//! A backup of a host that serves: its keys, templates, paused sandboxes and volumes.
//!
//! First each thing is linked or cloned into a folder of the backup's own, which is quick and holds up only that thing.
//! Then that folder is sent, however long the client takes.

use super::archive::{self, ENTRIES, Manifest, ROOTS, VOLUMES};
use crate::error::{Context, Result};
use crate::parts::Core;
use crate::refuse;
use crate::sandbox::{Handle, Sandbox};
use crate::state::kept::{KeptItem, sandbox_subject, template_subject};
use crate::state::saved::ROOT_LINK;
use crate::state::store::{link_or_clone, names_in};
use crate::support::{blocking, to_completion};
use crate::vm::saving;
use crate::vm::saving::Hold;
use brood_api::ErrorCode;
use brood_wire::files::clone_into;
use bytes::Bytes;
use futures_util::Stream;
use std::collections::HashMap;
use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub async fn back_up(core: &Arc<Core>) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
    let core = core.clone();
    to_completion(async move { gather_all(&core).await }).await
}

async fn gather_all(core: &Core) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
    let place = core.sandboxes.transfer_room.take_place()?;
    let staging = core.host.store.staging()?;
    let tree = staging.path();
    for folder in [ENTRIES, ROOTS, VOLUMES] {
        fs::create_dir(tree.join(folder))?;
    }
    let keys_before = core.host.keys.with_hashes();
    for sandbox in core.sandboxes.registry.handles(Sandbox::is_alive) {
        let gathered = gather_sandbox(core, &sandbox, tree).await;
        gathered.with_context(|| format!("cannot back up the sandbox {}", sandbox.id()))?;
    }
    for entry in core.catalog.all() {
        let name = &entry.template.name;
        core.templates.refresh_entry(name).await?;
        let gathered = gather_entry(core, &template_subject(name), tree).await;
        gathered.with_context(|| format!("cannot back up the template {name}"))?;
    }
    for volume in core.host.volumes.list()? {
        unless_removed(gather_volume(core, &volume.name, None, tree).await)?;
    }
    let manifest = Manifest { keys: core.host.keys.with_hashes() };
    // A key's name may have changed hands, and the backup would then give one key's things to another.
    let hashes: HashMap<_, _> = manifest.keys.iter().map(|(hash, key)| (&key.name, hash)).collect();
    for (old_hash, key) in &keys_before {
        if hashes.get(&key.name).is_some_and(|hash| *hash != old_hash) {
            refuse!(Conflict, "the key {} was replaced meanwhile; try again", key.name);
        }
    }
    let tree = tree.to_owned();
    let paths = blocking(move || archive::list(&tree)).await?;
    Ok(place.send(move |out| archive::write(out, &manifest, staging.path(), &paths)))
}

/// Adds a sandbox's last pause and its volumes to the tree.
///
/// In its turn it is neither paused nor resumed, so its memory fits its volumes. Its owner must not be able to hold
/// the backup up by keeping that turn, so without it, the stamps decide whether they fit. A volume that it
/// writes can then be copied only by a reflink, and the backup fails where there is none.
async fn gather_sandbox(core: &Core, handle: &Handle, tree: &Path) -> Result<()> {
    let patience = core.host.settings.now().config.ready_timeout;
    let turn = tokio::time::timeout(patience, handle.take_turn()).await.ok().and_then(Result::ok);
    let sandbox = handle.sandbox();
    // Whoever has the turn may be saving the guest, which would run on too early at the end of a hold of ours.
    let may_hold = turn.is_some() && sandbox.is_running();
    for mount in &sandbox.profile.volumes {
        let writer = (may_hold && !mount.read_only).then_some(handle);
        unless_removed(gather_volume(core, &mount.volume, writer, tree).await)?;
    }
    let subject = sandbox_subject(handle.id());
    if turn.is_some() {
        unless_removed(handle.refresh_entry().await)?;
    } else {
        refresh_entry_of_busy_sandbox(core, handle, patience).await?;
    }
    gather_entry(core, &subject, tree).await
}

/// A step that its guest drags out would hold up the refresh, so an entry that has the last pause is good enough.
async fn refresh_entry_of_busy_sandbox(core: &Core, handle: &Handle, patience: Duration) -> Result<()> {
    let kept_files = core.host.keeper.current(&sandbox_subject(handle.id())).map(|entry| entry.name);
    if kept_files == handle.sandbox().pause().map(|pause| pause.files.clone()) {
        return Ok(());
    }
    let Ok(refreshed) = tokio::time::timeout(patience, handle.refresh_entry()).await else {
        refuse!(Conflict, "it is being changed; try again");
    };
    unless_removed(refreshed)
}

async fn gather_entry(core: &Core, subject: &str, tree: &Path) -> Result<()> {
    let _still = core.host.keeper.hold_still(subject).await;
    let Some(current) = core.host.keeper.current(subject) else { return Ok(()) };
    let entry = core.host.keeper.path(&current.name);
    let copy = tree.join(ENTRIES).join(&current.name);
    let roots = tree.join(ROOTS);
    blocking(move || {
        fs::create_dir(&copy)?;
        for name in names_in(&entry)?.iter().filter(|name| *name != ROOT_LINK) {
            link_or_clone(&entry.join(name), &copy.join(name))?;
        }
        let root = roots.join(KeptItem::read(&entry)?.image_id());
        if root.exists() { Ok(()) } else { link_or_clone(&entry.join(ROOT_LINK), &root) }
    })
    .await
}

/// Copies a volume into the tree. The copy has all that was synced, as after a power cut.
async fn gather_volume(core: &Core, name: &str, writer: Option<&Handle>, tree: &Path) -> Result<()> {
    let path = tree.join(VOLUMES).join(name);
    if path.exists() {
        return Ok(());
    }
    let used_mib = core.host.volumes.get(name)?.used_bytes >> 20;
    let volume = File::open(core.host.volumes.path(name)?)?;
    let draft = tempfile::NamedTempFile::new_in(tree)?;
    // No write comes in the middle of a reflink.
    let (is_cloned, volume, draft) =
        blocking(move || Ok((rustix::fs::ioctl_ficlone(&draft, &volume).is_ok(), volume, draft))).await?;
    let draft = if is_cloned {
        draft
    } else {
        core.host.capacity.check_disk_for(used_mib)?;
        let copy = blocking(move || {
            clone_into(&volume, draft.as_file())?;
            Ok(draft)
        });
        while_volume_is_still(core, name, writer, copy).await?
    };
    draft.persist(path).with_context(|| format!("cannot back up the volume {name}")).map(drop)
}

async fn while_volume_is_still<T>(
    core: &Core,
    name: &str,
    writer: Option<&Handle>,
    copy: impl Future<Output = Result<T>>,
) -> Result<T> {
    let Some(worker) = writer.and_then(|sandbox| sandbox.worker().ok()) else {
        let _lock = core.sandboxes.volumes.lock(name, true).await?;
        return copy.await;
    };
    let _hold = Hold::new(&worker);
    saving::write_out_volumes(&core.launcher, &worker).await?;
    let copied = copy.await?;
    // Its lock on the volume went with it, so another may have written.
    if worker.ending().is_some() {
        refuse!(Conflict, "the writer of the volume {name} ended while that was copied; try again");
    }
    Ok(copied)
}

fn unless_removed(gathered: Result<()>) -> Result<()> {
    match gathered {
        Err(error) if error.code == ErrorCode::NotFound => Ok(()),
        gathered => gathered,
    }
}
