//! Making, replacing and dropping entries while the daemon serves.

use super::entry::{self, KeptItem};
use crate::error::{Context, Result};
use crate::refuse;
use crate::state::db::Db;
use crate::state::store::{Artifact, ArtifactKind, Store};
use crate::state::{checkpoints, stamps};
use crate::support::{NamedLocks, blocking, lock, random_hex};
use brood_api::Unclaimed;
use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use tempfile::TempDir;
use tokio::sync::OwnedMutexGuard;

const FOLDER: &str = "kept";

/// The entry that a sandbox or template has now.
#[derive(Clone)]
pub struct Current {
    pub name: String,
    /// This is empty for a template.
    pub paused_at: String,
    owner: Option<String>,
    files_id: String,
    bytes: u64,
}

pub struct Keeper {
    pub(super) store: Arc<Store>,
    pub(super) db: Db,
    /// Changes to one subject's entry take turns.
    subject_locks: NamedLocks,
    /// Each subject's entry.
    current: Mutex<HashMap<String, Current>>,
    pub(super) unclaimed: Mutex<BTreeSet<String>>,
    /// The root disks that each unclaimed entry with no record may need.
    pub(super) roots_in_doubt: Mutex<HashMap<String, Vec<Arc<Artifact>>>>,
    /// Entries that are gone, and that the database still lists.
    pub(super) dropped: Mutex<BTreeSet<String>>,
}

impl Keeper {
    pub fn new(store: Arc<Store>, db: Db) -> Self {
        Self {
            store,
            db,
            subject_locks: NamedLocks::default(),
            current: Mutex::default(),
            unclaimed: Mutex::default(),
            roots_in_doubt: Mutex::default(),
            dropped: Mutex::default(),
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.store.root().join(FOLDER).join(name)
    }

    pub fn current(&self, subject: &str) -> Option<Current> {
        lock(&self.current).get(subject).cloned()
    }

    /// Measures the room that a key's paused sandboxes and templates really take.
    pub fn bytes_of(&self, owner: &str) -> u64 {
        let current = lock(&self.current);
        let own = current.values().filter(|entry| entry.owner.as_deref() == Some(owner));
        let by_files: HashMap<_, _> = own.map(|entry| (&entry.files_id, entry.bytes)).collect();
        by_files.values().sum()
    }

    /// Tells the database of saved files before they get their name, so that what a crash leaves half-done is not taken
    /// for a user's.
    pub async fn announce(&self, name: &str) -> Result<()> {
        lock(&self.dropped).remove(name);
        let gone = lock(&self.dropped).extract_if(.., |name| !self.has_files(name)).collect();
        self.db.change_known_files(Some(name.into()), gone).await
    }

    pub(super) fn has_files(&self, name: &str) -> bool {
        self.path(name).exists() || self.store.folder(ArtifactKind::Saved).join(name).exists()
    }

    /// Makes the saved files of the sandbox `id` last, under a new name. Returns that, and their handle.
    pub async fn publish(&self, staging: TempDir, id: &str) -> Result<(String, Arc<Artifact>)> {
        let (name, artifact) = self.announce_new(id).await?;
        artifact.publish(staging.path().into(), staging).await?;
        Ok((name, artifact))
    }

    /// Like [`Self::publish`], for files that are synced already and that also stay where they are.
    pub async fn publish_links(&self, from: PathBuf, id: &str) -> Result<(String, Arc<Artifact>)> {
        let (name, artifact) = self.announce_new(id).await?;
        let store = self.store.clone();
        blocking(move || {
            entry::make_folder_of_links(&from, &artifact.path, &store).map(|()| (name, artifact))
        })
        .await
    }

    async fn announce_new(&self, id: &str) -> Result<(String, Arc<Artifact>)> {
        let name = format!("{id}-{}", random_hex::<4>());
        let artifact = self.store.hold(ArtifactKind::Saved, &name);
        self.announce(&name).await?;
        Ok((name, artifact))
    }

    /// Keeps the subject's entry as it is, until the result is dropped.
    pub async fn hold_still(&self, subject: &str) -> OwnedMutexGuard<()> {
        self.subject_locks.lock(subject).await
    }

    /// Makes or updates the entry of an item whose row is stored. Its earlier entry goes.
    pub async fn keep(&self, item: KeptItem) -> Result<()> {
        let subject = item.subject();
        let _still = self.hold_still(&subject).await;
        let name = item.entry_name();
        if self.current(&subject).is_none_or(|current| current.name != name) {
            self.announce(&name).await?;
        }
        let path = self.path(&name);
        let store = self.store.clone();
        let written = blocking(move || {
            if let KeptItem::Sandbox(record) = &item {
                link_checkpoint_into_store(&name, &store)?;
                if !path.exists() {
                    stamps::note(record, &store)?;
                }
            }
            item.write(&path, &store)?;
            Ok(item)
        });
        let item = written.await.with_context(|| format!("cannot keep the files of the {subject}"))?;
        self.claim(&item);
        Ok(())
    }

    /// Makes an entry that exists the item's current one, and drops its earlier one.
    pub(super) fn claim(&self, item: &KeptItem) {
        let name = item.entry_name();
        self.end_being_unclaimed(&name);
        let current = Current {
            paused_at: item.paused_at().unwrap_or_default().into(),
            owner: item.owner().map(Into::into),
            files_id: item.files_id(),
            // Saved memory may run on a root that all keys share.
            bytes: entry::bytes_of(&self.path(&name), item.saved().is_none()),
            name: name.clone(),
        };
        let earlier = lock(&self.current).insert(item.subject(), current);
        if let Some(earlier) = earlier
            && earlier.name != name
        {
            self.drop_entry(earlier.name);
        }
    }

    /// Drops the entry of a subject whose row is deleted.
    pub async fn forget(&self, subject: &str) {
        let _still = self.hold_still(subject).await;
        let current = lock(&self.current).remove(subject);
        if let Some(current) = current {
            self.drop_entry(current.name);
        }
    }

    pub(super) fn drop_entry(&self, name: String) {
        // The next daemon tries again.
        if let Err(error) = self.store.delete(&self.path(&name)) {
            tracing::warn!("cannot remove {}: {error}", self.path(&name).display());
        }
        lock(&self.dropped).insert(name);
    }

    pub fn unclaimed(&self) -> Vec<Unclaimed> {
        let describe = |name: String| {
            let path = self.path(&name);
            let item = KeptItem::read(&path).ok();
            Unclaimed {
                name,
                subject: item.as_ref().map(KeptItem::subject),
                owner: item.as_ref().and_then(KeptItem::owner).map(Into::into),
                bytes: entry::bytes_of(&path, true),
            }
        };
        let names = lock(&self.unclaimed).clone();
        names.into_iter().map(describe).collect()
    }

    pub fn has_unclaimed_of(&self, sandbox_id: &str) -> bool {
        !self.unclaimed_of(sandbox_id).is_empty()
    }

    /// Names the unclaimed entries that hold other states of the same sandbox. A template has none.
    pub fn other_unclaimed_states(&self, item: &KeptItem) -> Vec<String> {
        let KeptItem::Sandbox(record) = item else { return Vec::new() };
        let mut names = self.unclaimed_of(&record.sandbox.id);
        names.retain(|name| *name != item.entry_name());
        names
    }

    /// An entry's name begins with its sandbox's id.
    fn unclaimed_of(&self, sandbox_id: &str) -> Vec<String> {
        let start = format!("{sandbox_id}-");
        lock(&self.unclaimed).iter().filter(|name| name.starts_with(&start)).cloned().collect()
    }

    pub fn unclaimed_path(&self, name: &str) -> Result<PathBuf> {
        if !lock(&self.unclaimed).contains(name) {
            refuse!(NotFound, "there is no unclaimed {name:?}; `brood unclaimed ls` lists them");
        }
        Ok(self.path(name))
    }

    pub fn discard(&self, name: &str) -> Result<()> {
        self.store.delete(&self.unclaimed_path(name)?)?;
        self.end_being_unclaimed(name);
        Ok(())
    }

    fn end_being_unclaimed(&self, name: &str) {
        lock(&self.unclaimed).remove(name);
        lock(&self.roots_in_doubt).remove(name);
    }
}

/// A checkpoint gets its folder in `saved/` only with its entry, since taking it is not to wait for that.
pub fn link_checkpoint_into_store(name: &str, store: &Store) -> Result<()> {
    let saved = store.folder(ArtifactKind::Saved).join(name);
    match checkpoints::files::by_saved_name(store, name) {
        Some(checkpoint) if !saved.exists() => entry::make_folder_of_links(&checkpoint, &saved, store),
        _ => Ok(()),
    }
}
