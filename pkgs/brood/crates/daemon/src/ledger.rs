//! What keys and sandboxes hold, counting work in progress: quotas, and each volume's one writer or many readers.
//!
//! All but the work in progress is counted afresh each time from what exists, so nothing can drift.

use crate::daemon::Daemon;
use crate::error::refuse;
use crate::keys::owner_of;
use crate::templates::Entry;
use crate::{lock, shortage, volumes};
use anyhow::Result;
use brood_api::{Mount, Quotas, SandboxState, Volume};
use brood_wire::zygote::Shape;
use std::collections::{BTreeSet, HashMap};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, Weak};

/// What an operation is about to add.
#[derive(Default)]
pub struct Intent {
    pub owner: Option<String>,
    pub sandboxes: u64,
    pub vcpus: u64,
    pub memory_mib: u64,
    pub storage_mib: u64,
    pub templates: u64,
    pub volumes: u64,
    /// Whether its storage is on the disk already, and is no estimate.
    pub is_written: bool,
    pub mounts: Vec<Mount>,
}

impl Intent {
    pub fn sandboxes(owner: Option<String>, count: u32, shape: Shape) -> Self {
        let sandboxes = u64::from(count);
        let [vcpus, memory_mib] =
            [shape.vcpus.into(), shape.memory_mib].map(|each| sandboxes * u64::from(each));
        Self { owner, sandboxes, vcpus, memory_mib, ..Self::default() }
    }

    pub fn storage(owner: Option<String>, storage_mib: u64) -> Self {
        Self { owner, storage_mib, ..Self::default() }
    }

    fn amounts(&self) -> [u64; 6] {
        [self.sandboxes, self.vcpus, self.memory_mib, self.storage_mib, self.templates, self.volumes]
    }
}

/// Counts until it is dropped, which is once what it was for exists.
pub type Reservation = Option<Arc<Intent>>;

/// What the disks of a key's VMs held when they were last measured.
#[derive(Clone, Copy, Default)]
pub struct AtWork {
    pub bytes: u64,
    pub is_over_quota: bool,
}

#[derive(Default)]
pub struct Ledger {
    intents: Mutex<Vec<Weak<Intent>>>,
    running_disks: Mutex<HashMap<String, AtWork>>,
}

impl Ledger {
    pub fn note_running_disks(&self, by_owner: HashMap<String, AtWork>) {
        *lock(&self.running_disks) = by_owner;
    }

    pub fn is_at_work(&self, owner: &str) -> bool {
        self.in_progress().iter().any(|intent| intent.owner.as_deref() == Some(owner))
    }

    fn in_progress(&self) -> Vec<Arc<Intent>> {
        let mut intents = lock(&self.intents);
        intents.retain(|intent| intent.strong_count() > 0);
        intents.iter().filter_map(Weak::upgrade).collect()
    }
}

impl Daemon {
    pub fn reserve(&self, intent: Intent) -> Result<Reservation> {
        let quotas = intent.owner.as_ref().and_then(|owner| self.keys.quotas(owner));
        if quotas.is_none() && intent.mounts.is_empty() {
            return Ok(None);
        }
        for Mount { volume, read_only, .. } in &intent.mounts {
            if let Some((holder, _)) =
                self.holders(volume).into_iter().find(|(_, reads)| !(*reads && *read_only))
            {
                refuse!(
                    Conflict,
                    "the volume {volume} has one writer or many readers, and is in use by {holder}"
                );
            }
        }
        quotas.map_or(Ok(()), |quotas| self.check_quotas(&intent, quotas))?;
        let intent = Arc::new(intent);
        lock(&self.ledger.intents).push(Arc::downgrade(&intent));
        Ok(Some(intent))
    }

    /// For a template whose files exist, so that their size is known.
    pub fn reserve_template(&self, new: &Entry) -> Result<Reservation> {
        let (name, old) = (&new.template.name, self.templates.get(&new.template.name).ok());
        let mib = new.storage_mib().saturating_sub(old.as_ref().map_or(0, Entry::storage_mib));
        let storage = Intent::storage(owner_of(name).map(String::from), mib);
        self.reserve(Intent { templates: old.is_none().into(), ..storage })
    }

    /// Who has the volume, and whether each only reads.
    pub fn holders(&self, volume: &str) -> Vec<(String, bool)> {
        let reads = |mounts: &[Mount]| mounts.iter().find(|it| it.volume == volume).map(|it| it.read_only);
        let sandboxes = self.sandboxes.list(|it| it.state.is_alive() && reads(&it.volumes).is_some());
        let coming = self.ledger.in_progress();
        (sandboxes.iter().map(|it| (&*it.id, &it.volumes)))
            .chain(coming.iter().map(|it| ("a sandbox that is being created", &it.mounts)))
            .filter_map(|(holder, mounts)| Some((holder.to_owned(), reads(mounts)?)))
            .collect()
    }

    /// What a key has stored, as its quota counts that. `volumes` are the host's.
    pub fn stored_by(&self, owner: &str, volumes: &[Volume]) -> Intent {
        let owner = Some(owner);
        let mut stored = Intent::default();
        self.sandboxes.each(|it| {
            if it.state == SandboxState::Paused && it.owner.as_deref() == owner {
                stored.storage_mib += u64::from(it.memory_mib + it.disk_mib);
            }
        });
        for entry in self.templates.all().iter().filter(|it| owner_of(&it.template.name) == owner) {
            stored.templates += 1;
            stored.storage_mib += entry.storage_mib();
        }
        for volume in volumes.iter().filter(|it| owner_of(&it.name) == owner) {
            stored.volumes += 1;
            stored.storage_mib += u64::from(volume.size_mib);
        }
        stored
    }

    /// The room that what a key has stored really takes.
    pub fn bytes_stored_by(&self, owner: &str, volumes: &[Volume]) -> u64 {
        let own = volumes.iter().filter(|it| owner_of(&it.name) == Some(owner));
        let uploads = self
            .ledger
            .in_progress()
            .into_iter()
            .filter(|it| it.is_written && it.owner.as_deref() == Some(owner));
        self.launcher.keeper.bytes_of(owner)
            + own.map(|it| it.used_bytes).sum::<u64>()
            + uploads.map(|it| it.storage_mib << 20).sum::<u64>()
            + self.bytes_pinned_by(owner)
    }

    /// The root disks that stay only for the key's sandboxes and saved templates, since their templates are gone.
    fn bytes_pinned_by(&self, owner: &str) -> u64 {
        let templates = self.templates.all();
        let (saved, built): (Vec<_>, Vec<_>) =
            templates.iter().map(|it| &it.template).partition(|it| it.spec.saved.is_some());
        let mut roots = BTreeSet::from_iter(self.sandboxes.roots_of(owner));
        roots.extend(
            saved.iter().filter(|it| owner_of(&it.name) == Some(owner)).map(|it| it.spec.image_id.clone()),
        );
        built.iter().for_each(|it| _ = roots.remove(&it.spec.image_id));
        let files = roots.iter().flat_map(|id| self.launcher.store.path_of_image(id).metadata());
        files.map(|about| about.blocks() * 512).sum()
    }

    fn check_quotas(&self, intent: &Intent, quotas: Quotas) -> Result<()> {
        let owner = intent.owner.as_deref().unwrap_or_default();
        let at_work = lock(&self.ledger.running_disks).get(owner).copied().unwrap_or_default();
        // A new sandbox could not write either, and each fork would let the key write some more.
        if at_work.is_over_quota && intent.sandboxes > 0 {
            refuse!(
                OverQuota,
                "the key's running sandboxes have taken it over its quota of {} MiB of storage",
                quotas.storage_mib
            );
        }
        let mut held = Intent::default();
        if intent.storage_mib + intent.templates > 0 {
            let volumes = self.volumes.list()?;
            held = self.stored_by(owner, &volumes);
            held.storage_mib += self.bytes_pinned_by(owner) >> 20;
            shortage::check_share(
                &self.launcher.capacity,
                self.bytes_stored_by(owner, &volumes) + at_work.bytes,
            )?;
        }
        self.sandboxes.each(|it| {
            if it.state == SandboxState::Running && it.owner.as_deref() == Some(owner) {
                held.sandboxes += 1;
                held.vcpus += u64::from(it.vcpus);
                held.memory_mib += u64::from(it.memory_mib);
            }
        });
        let coming = self.ledger.in_progress();
        let Quotas { sandboxes, vcpus, memory_mib, storage_mib, templates } = quotas;
        let limits = [
            (sandboxes, "running sandboxes"),
            (vcpus, "vCPUs"),
            (memory_mib, "MiB of memory"),
            (storage_mib, "MiB of storage"),
            (templates, "templates"),
            (volumes::MAX_OF_A_KEY, "volumes"),
        ];
        for (index, (quota, what)) in limits.into_iter().enumerate() {
            let theirs = coming.iter().filter(|it| it.owner == intent.owner).map(|it| it.amounts()[index]);
            let (used, wanted) = (held.amounts()[index] + theirs.sum::<u64>(), intent.amounts()[index]);
            if wanted > 0 && used + wanted > quota.into() {
                refuse!(
                    OverQuota,
                    "the key has {used} of its quota of {quota} {what}, and this takes {wanted} more"
                );
            }
        }
        Ok(())
    }
}
