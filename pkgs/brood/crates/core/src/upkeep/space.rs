//! What takes room in the state folder, what holds it, and the removal of what nothing does.
//!
//! The store deletes its own files as soon as nothing needs them. That leaves pulled blobs, cached steps and a damaged
//! snapshot.

use crate::error::Result;
use crate::host::keys::Caller;
use crate::parts::Core;
use crate::sandbox::{Handle, Sandbox};
use crate::state::checkpoints;
use crate::state::saved::ROOT_LINK;
use crate::state::store::{ArtifactKind, names_in};
use crate::support::{blocking, to_completion};
use crate::templates::requests;
use brood_api::{Collect, Collected, DiskItem, DiskKind};
use brood_registry::Blob;
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const WORK: &str = "work in progress";
/// This is shown as the holder of the roots that cached steps lie on.
const STEPS: &str = "cached steps";

/// Measures a file or a folder. A snapshot's link to its root disk counts as that disk, and not here.
fn bytes_at(path: &Path) -> u64 {
    let Ok(about) = path.symlink_metadata() else { return 0 };
    let mut bytes = about.blocks() * 512;
    if about.is_dir()
        && let Ok(children) = fs::read_dir(path)
    {
        for child in children.flatten().filter(|child| child.file_name() != ROOT_LINK) {
            bytes += bytes_at(&child.path());
        }
    }
    bytes
}

fn item(kind: DiskKind, path: &Path, holders: Vec<String>) -> DiskItem {
    let name = path.file_name().unwrap_or_default().to_string_lossy().into();
    DiskItem { kind, name, bytes: bytes_at(path), holders }
}

fn held_by_template(name: &str) -> String {
    format!("template {name}")
}

pub async fn disk_usage(core: &Arc<Core>) -> Result<Vec<DiskItem>> {
    let shared = core.clone();
    let mut items = blocking(move || {
        let mut items = files(&shared)?;
        items.extend(blobs(&shared)?.into_iter().map(|(_, item)| item));
        Ok(items)
    })
    .await?;
    let running = core.sandboxes.registry.handles(Sandbox::is_running);
    let measurements: Vec<_> = running.iter().map(|sandbox| running_disk(core, sandbox)).collect();
    items.extend(futures_util::future::join_all(measurements).await.into_iter().flatten());
    items.sort_by(|a, b| (a.kind, &a.name).cmp(&(b.kind, &b.name)));
    Ok(items)
}

/// Measures a running sandbox's disk. Returns `None` if the sandbox has just ended, or does not answer.
async fn running_disk(core: &Core, sandbox: &Handle) -> Option<DiskItem> {
    let id = sandbox.id();
    let worker = sandbox.worker().ok()?;
    let measured = core.launcher.in_probe_time(worker.disk_bytes()).await;
    let bytes =
        measured.inspect_err(|error| tracing::warn!(id, "cannot measure the disk of {id}: {error}")).ok()?;
    Some(DiskItem { kind: DiskKind::Sandbox, name: id.into(), bytes, holders: vec![format!("sandbox {id}")] })
}

fn holders_by_path(core: &Core) -> BTreeMap<PathBuf, Vec<String>> {
    let mut holders = BTreeMap::<_, Vec<_>>::new();
    for entry in core.catalog.all() {
        let template = &entry.template;
        let snapshots = entry.each_size().map(|size| &size.snapshot);
        for artifact in snapshots.chain([&template.image, &template.empty_disk]) {
            holders.entry(artifact.path.clone()).or_default().push(held_by_template(&template.name));
        }
    }
    let store = &core.host.store;
    for sandbox in core.sandboxes.registry.list(Sandbox::is_alive) {
        let root = store.path_of_image(&sandbox.profile.image_id);
        let saved = sandbox.pause().map(|pause| store.folder(ArtifactKind::Saved).join(&pause.files));
        for path in [root].into_iter().chain(saved) {
            holders.entry(path).or_default().push(format!("sandbox {}", sandbox.id()));
        }
    }
    for ([disk, root], in_use) in core.templates.steps.list() {
        let of_disk = holders.entry(disk.path.clone()).or_default();
        if in_use {
            of_disk.push(WORK.into());
        }
        let holder = if in_use { WORK } else { STEPS };
        let of_root = holders.entry(root.path.clone()).or_default();
        if !of_root.iter().any(|other| other == holder) {
            of_root.push(holder.into());
        }
    }
    holders
}

fn files(core: &Core) -> Result<Vec<DiskItem>> {
    let store = &core.host.store;
    let mut holders = holders_by_path(core);
    let mut items = Vec::new();
    for (kind, shown) in [
        (ArtifactKind::Image, DiskKind::Root),
        (ArtifactKind::Disk, DiskKind::EmptyDisk),
        (ArtifactKind::Snapshot, DiskKind::Snapshot),
        (ArtifactKind::Saved, DiskKind::Saved),
        (ArtifactKind::Step, DiskKind::Step),
    ] {
        for entry in fs::read_dir(store.folder(kind))? {
            let path = entry?.path();
            items.push(item(shown, &path, holders.remove(&path).unwrap_or_else(|| vec![WORK.into()])));
        }
    }
    for id in checkpoints::files::sandbox_ids(store)? {
        let bytes = checkpoints::files::read_all(store, &id).bytes();
        let holders = vec![format!("sandbox {id}")];
        items.push(DiskItem { kind: DiskKind::Checkpoints, name: id, bytes, holders });
    }
    for volume in core.host.volumes.list()? {
        let holders = vec![format!("volume {}", volume.name)];
        items.push(DiskItem { kind: DiskKind::Volume, name: volume.name, bytes: volume.used_bytes, holders });
    }
    for unclaimed in core.host.keeper.unclaimed() {
        let holders = vec![unclaimed.subject.unwrap_or_else(|| "another database".into())];
        items.push(DiskItem {
            kind: DiskKind::Unclaimed,
            name: unclaimed.name,
            bytes: unclaimed.bytes,
            holders,
        });
    }
    if store.damaged().exists() {
        items.push(item(DiskKind::Damaged, &store.damaged(), Vec::new()));
    }
    items.extend(pinned_memory(&store.folder(ArtifactKind::Pin))?);
    items.push(item(DiskKind::Other, &store.scratch(), vec![WORK.into()]));
    let database = ["state.db", "state.db-wal"].map(|name| store.root().join(name));
    items.extend(database.iter().map(|path| item(DiskKind::Other, path, vec!["the daemon".into()])));
    Ok(items)
}

/// Measures the files of running guests' memory that are in no snapshot or saved guest, if there are any.
fn pinned_memory(folder: &Path) -> Result<Option<DiskItem>> {
    let mut pins_by_inode = BTreeMap::new();
    let mut bytes = 0;
    for about in names_in(folder)?.iter().flat_map(|name| folder.join(name).metadata()) {
        let pins = pins_by_inode.entry(about.ino()).or_insert(0);
        *pins += 1;
        if *pins == about.nlink() {
            bytes += about.blocks() * 512;
        }
    }
    let holders = vec!["running sandboxes".into()];
    Ok((bytes > 0).then(|| DiskItem { kind: DiskKind::Other, name: "pins".into(), bytes, holders }))
}

fn blobs(core: &Core) -> Result<Vec<(Blob, DiskItem)>> {
    let templates = core.catalog.all();
    let describe = |blob: Blob| {
        let needing = templates
            .iter()
            .filter(|entry| blob.image_ids.iter().any(|id| id == entry.template.spec.digest()));
        let mut holders: Vec<_> = needing.map(|entry| held_by_template(&entry.template.name)).collect();
        if blob.in_use {
            holders.push(WORK.into());
        }
        let item = DiskItem { kind: DiskKind::Blob, name: blob.name.clone(), bytes: blob.bytes, holders };
        (blob, item)
    };
    Ok(core.templates.pulls.list()?.into_iter().map(describe).collect())
}

/// Removes what nothing holds.
pub async fn collect(core: &Arc<Core>, request: Collect) -> Result<Collected> {
    to_completion(collect_now(core.clone(), request)).await
}

async fn collect_now(core: Arc<Core>, Collect { unnamed }: Collect) -> Result<Collected> {
    let shared = core.clone();
    let mut removed = blocking(move || files(&shared)).await?;
    let mut templates = Vec::new();
    for entry in core.catalog.all() {
        if !unnamed || entry.pool.is_some() || entry.declared {
            continue;
        }
        let name = &entry.template.name;
        let uses_it = |sandbox: &Sandbox| sandbox.is_alive() && sandbox.profile.template == *name;
        let is_used = !core.sandboxes.registry.list(uses_it).is_empty();
        if !is_used && name.split('@').next() == Some(&entry.template.spec.default_name()) {
            requests::remove(&core.templates, &Caller::Local, name).await?;
            templates.push(name.clone());
        }
    }
    core.templates.steps.clear();
    let gone: Vec<_> = templates.iter().map(|name| held_by_template(name)).chain([STEPS.into()]).collect();
    removed.retain(|item| item.holders.iter().all(|holder| gone.contains(holder)));
    if removed.iter().any(|item| item.kind == DiskKind::Damaged) {
        core.host.store.delete(&core.host.store.damaged())?;
    }
    blocking(move || {
        for (blob, item) in blobs(&core)? {
            if item.holders.is_empty() && core.templates.pulls.remove(&blob)? {
                removed.push(item);
            }
        }
        Ok(Collected { templates, removed })
    })
    .await
}
