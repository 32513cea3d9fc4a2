//! What takes room in the state folder, what holds it, and the removal of what nothing does.
//!
//! The store deletes its own files as soon as nothing needs them. That leaves pulled blobs, cached steps and a damaged
//! snapshot.

use crate::daemon::Daemon;
use crate::error::blocking;
use crate::snapshots::ROOT_LINK;
use crate::store::Kind;
use anyhow::Result;
use brood_api::{Collect, Collected, DiskItem, DiskKind, SandboxState};
use brood_registry::Blob;
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const WORK: &str = "work in progress";
/// Holds the roots that cached steps lie on.
const STEPS: &str = "cached steps";

/// A snapshot's link to its root disk counts as that disk.
fn bytes_at(path: &Path) -> u64 {
    let Ok(about) = path.symlink_metadata() else { return 0 };
    let children = about.is_dir().then(|| fs::read_dir(path)).into_iter().flatten().flatten().flatten();
    about.blocks() * 512
        + children.filter(|it| it.file_name() != ROOT_LINK).map(|it| bytes_at(&it.path())).sum::<u64>()
}

fn item(kind: DiskKind, path: &Path, holders: Vec<String>) -> DiskItem {
    let name = path.file_name().unwrap_or_default().to_string_lossy().into();
    DiskItem { kind, name, bytes: bytes_at(path), holders }
}

fn held_by_template(name: &str) -> String {
    format!("template {name}")
}

impl Daemon {
    pub async fn disk_usage(self: &Arc<Self>) -> Result<Vec<DiskItem>> {
        let daemon = self.clone();
        let mut items = blocking(move || {
            let blobs = daemon.blobs()?.into_iter().map(|(_, item)| item);
            Ok(daemon.files()?.into_iter().chain(blobs).collect::<Vec<_>>())
        })
        .await?;
        let running =
            self.sandboxes.list(|it| it.state == SandboxState::Running).into_iter().map(async |it| {
                // One that has just ended has no disk.
                let line = self.sandboxes.line(&it.id).ok()?;
                let bytes = self.launcher.in_probe_time(line.disk_bytes()).await;
                let bytes = bytes
                    .inspect_err(|error| {
                        tracing::warn!(id = it.id, "cannot measure the disk of {}: {error:#}", it.id)
                    })
                    .ok()?;
                Some(DiskItem {
                    kind: DiskKind::Sandbox,
                    holders: vec![format!("sandbox {}", it.id)],
                    name: it.id,
                    bytes,
                })
            });
        items.extend(futures_util::future::join_all(running.collect::<Vec<_>>()).await.into_iter().flatten());
        items.sort_by(|a, b| (a.kind, &a.name).cmp(&(b.kind, &b.name)));
        Ok(items)
    }

    fn holders_by_path(&self) -> BTreeMap<PathBuf, Vec<String>> {
        let mut holders = BTreeMap::<_, Vec<_>>::new();
        for entry in self.templates.all() {
            let template = &entry.template;
            for artifact in
                entry.each_size().map(|it| &it.snapshot).chain([&template.image, &template.empty_disk])
            {
                holders.entry(artifact.path.clone()).or_default().push(held_by_template(&template.name));
            }
        }
        for (id, path) in self.sandboxes.pinned() {
            holders.entry(path).or_default().push(format!("sandbox {id}"));
        }
        for ([disk, root], in_use) in self.templates.steps.list() {
            holders.entry(disk.path.clone()).or_default().extend(in_use.then(|| WORK.into()));
            let (holders, holder) =
                (holders.entry(root.path.clone()).or_default(), if in_use { WORK } else { STEPS });
            holders.extend(holders.iter().all(|it| it != holder).then(|| holder.into()));
        }
        holders
    }

    fn files(&self) -> Result<Vec<DiskItem>> {
        let (store, mut holders, mut items) = (&self.launcher.store, self.holders_by_path(), Vec::new());
        for (kind, shown) in [
            (Kind::Image, DiskKind::Root),
            (Kind::Disk, DiskKind::EmptyDisk),
            (Kind::Snapshot, DiskKind::Snapshot),
            (Kind::Saved, DiskKind::Saved),
            (Kind::Step, DiskKind::Step),
        ] {
            for entry in fs::read_dir(store.folder(kind))? {
                let path = entry?.path();
                items.push(item(shown, &path, holders.remove(&path).unwrap_or_else(|| vec![WORK.into()])));
            }
        }
        for volume in self.volumes.list()? {
            let holders = vec![format!("volume {}", volume.name)];
            items.push(DiskItem {
                kind: DiskKind::Volume,
                name: volume.name,
                bytes: volume.used_bytes,
                holders,
            });
        }
        for unclaimed in self.launcher.keeper.unclaimed() {
            let holders = vec![unclaimed.subject.unwrap_or_else(|| "another database".into())];
            items.push(DiskItem {
                kind: DiskKind::Unclaimed,
                name: unclaimed.name,
                bytes: unclaimed.bytes,
                holders,
            });
        }
        items.extend(store.damaged().exists().then(|| item(DiskKind::Damaged, &store.damaged(), Vec::new())));
        items.push(item(DiskKind::Other, &store.scratch(), vec![WORK.into()]));
        let database = ["state.db", "state.db-wal"].map(|name| store.root().join(name));
        items.extend(database.iter().map(|path| item(DiskKind::Other, path, vec!["the daemon".into()])));
        Ok(items)
    }

    fn blobs(&self) -> Result<Vec<(Blob, DiskItem)>> {
        let templates = self.templates.all();
        let describe = |blob: Blob| {
            let needing =
                templates.iter().filter(|it| blob.image_ids.iter().any(|id| id == it.template.spec.digest()));
            let holders =
                needing.map(|it| held_by_template(&it.template.name)).chain(blob.in_use.then(|| WORK.into()));
            let item = DiskItem {
                kind: DiskKind::Blob,
                name: blob.name.clone(),
                bytes: blob.bytes,
                holders: holders.collect(),
            };
            (blob, item)
        };
        Ok(self.templates.pulls.list()?.into_iter().map(describe).collect())
    }

    pub async fn collect(self: Arc<Self>, Collect { unnamed }: Collect) -> Result<Collected> {
        let daemon = self.clone();
        let (mut removed, mut templates) = (blocking(move || daemon.files()).await?, Vec::new());
        for entry in
            self.templates.all().into_iter().filter(|it| unnamed && it.pool.is_none() && !it.declared)
        {
            let name = &entry.template.name;
            let is_used = !self.sandboxes.list(|it| it.state.is_alive() && it.template == *name).is_empty();
            if !is_used && name.split('@').next() == Some(&entry.template.spec.default_name()) {
                self.templates.remove(name, false).await?;
                templates.push(name.clone());
            }
        }
        self.templates.steps.clear();
        let gone: Vec<_> =
            templates.iter().map(|name| held_by_template(name)).chain([STEPS.into()]).collect();
        removed.retain(|item| item.holders.iter().all(|holder| gone.contains(holder)));
        if removed.iter().any(|item| item.kind == DiskKind::Damaged) {
            self.launcher.store.delete(&self.launcher.store.damaged())?;
        }
        blocking(move || {
            for (blob, item) in self.blobs()? {
                if item.holders.is_empty() && self.templates.pulls.remove(&blob)? {
                    removed.push(item);
                }
            }
            Ok(Collected { templates, removed })
        })
        .await
    }
}
