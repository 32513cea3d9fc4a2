//! What keys and sandboxes hold, counting work in progress: quotas, and each volume's one writer or many readers.
//!
//! All but the work in progress is counted afresh each time from what exists, so nothing can drift.

use crate::daemon::Daemon;
use crate::error::refuse;
use crate::keys::owner_of;
use crate::lock;
use crate::templates::Entry;
use anyhow::Result;
use brood_proto::api::{Mount, Quotas, SandboxState};
use brood_proto::zygote::Shape;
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

    fn amounts(&self) -> [u64; 5] {
        [self.sandboxes, self.vcpus, self.memory_mib, self.storage_mib, self.templates]
    }
}

/// Counts until it is dropped, which is once what it was for exists.
pub type Reservation = Option<Arc<Intent>>;

#[derive(Default)]
pub struct Ledger(Mutex<Vec<Weak<Intent>>>);

impl Ledger {
    fn in_progress(&self) -> Vec<Arc<Intent>> {
        let mut intents = lock(&self.0);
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
        lock(&self.ledger.0).push(Arc::downgrade(&intent));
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

    fn check_quotas(&self, intent: &Intent, quotas: Quotas) -> Result<()> {
        let (owner, mut held) = (intent.owner.as_deref(), Intent::default());
        self.sandboxes.each(|it| match it.state {
            _ if it.owner.as_deref() != owner => {}
            SandboxState::Running => {
                held.sandboxes += 1;
                held.vcpus += u64::from(it.vcpus);
                held.memory_mib += u64::from(it.memory_mib);
            }
            SandboxState::Paused => held.storage_mib += u64::from(it.memory_mib + it.disk_mib),
            SandboxState::Ended | SandboxState::Lost => {}
        });
        if intent.storage_mib + intent.templates > 0 {
            for entry in self.templates.all().iter().filter(|it| owner_of(&it.template.name) == owner) {
                held.templates += 1;
                held.storage_mib += entry.storage_mib();
            }
            let volumes = self.volumes.list()?.into_iter().filter(|it| owner_of(&it.name) == owner);
            held.storage_mib += volumes.map(|it| u64::from(it.size_mib)).sum::<u64>();
        }
        let coming = self.ledger.in_progress();
        let Quotas { sandboxes, vcpus, memory_mib, storage_mib, templates } = quotas;
        let limits = [
            (sandboxes, "running sandboxes"),
            (vcpus, "vCPUs"),
            (memory_mib, "MiB of memory"),
            (storage_mib, "MiB of storage"),
            (templates, "templates"),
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
