//! What keys and sandboxes hold, counting work in progress: quotas, and each volume's one writer or many readers.
//!
//! All but the work in progress is counted afresh each time from what exists, so nothing can drift.

use super::disk_share;
use super::parts::Host;
use crate::error::Result;
use crate::refuse;
use crate::state::names::owner_of;
use crate::support::lock;
use brood_api::{Mount, Quotas, Volume};
use brood_wire::zygote::Shape;
use std::collections::{BTreeSet, HashMap};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, Weak};

/// For one key that is not an admin's.
const MAX_VOLUMES: u32 = 1024;

/// What one running or paused sandbox holds.
pub struct SandboxHolding<'a> {
    pub id: &'a str,
    pub owner: Option<&'a str>,
    pub is_running: bool,
    pub shape: Shape,
    /// What its files count for while it is paused.
    pub storage_mib: u64,
    /// The room that its checkpoints take.
    pub checkpoint_bytes: u64,
    pub image_id: &'a str,
    pub volumes: &'a [Mount],
}

/// How the ledger sees the sandboxes, which lie in a layer above it.
pub trait SandboxCensus: Send + Sync {
    fn each_holding(&self, visit: &mut dyn FnMut(SandboxHolding));
}

/// How the ledger sees the templates, which lie in a layer above it.
pub trait TemplateCensus: Send + Sync {
    /// Returns what each of the key's templates counts for, in MiB.
    fn sizes_of(&self, owner: &str) -> Vec<u64>;
    /// Returns the root disks under the templates that the key has saved from sandboxes.
    fn roots_saved_by(&self, owner: &str) -> Vec<String>;
    /// Returns the root disks of the templates that anybody has built.
    fn built_roots(&self) -> Vec<String>;
}

/// How much there is of each thing that has a quota.
#[derive(Clone, Copy, Default)]
pub struct Amounts {
    pub sandboxes: u64,
    pub vcpus: u64,
    pub memory_mib: u64,
    pub storage_mib: u64,
    pub templates: u64,
    pub volumes: u64,
}

impl Amounts {
    pub fn running(count: u32, shape: Shape) -> Self {
        let sandboxes = u64::from(count);
        let vcpus = sandboxes * u64::from(shape.vcpus);
        let memory_mib = sandboxes * u64::from(shape.memory_mib);
        Self { sandboxes, vcpus, memory_mib, ..Self::default() }
    }

    pub fn storage(storage_mib: u64) -> Self {
        Self { storage_mib, ..Self::default() }
    }

    fn add(&mut self, other: Self) {
        self.sandboxes += other.sandboxes;
        self.vcpus += other.vcpus;
        self.memory_mib += other.memory_mib;
        self.storage_mib += other.storage_mib;
        self.templates += other.templates;
        self.volumes += other.volumes;
    }
}

/// What an operation is about to add.
pub struct Intent {
    pub owner: Option<String>,
    pub amounts: Amounts,
    /// Whether its storage is on the disk already, and is no estimate.
    pub is_written: bool,
    pub mounts: Vec<Mount>,
}

impl Intent {
    pub fn new(owner: Option<&str>, amounts: Amounts) -> Self {
        Self { owner: owner.map(Into::into), amounts, is_written: false, mounts: Vec::new() }
    }

    pub fn with_mounts(self, mounts: &[Mount]) -> Self {
        Self { mounts: mounts.into(), ..self }
    }
}

/// An intent counts until the last copy of this is dropped, which is once what it was for exists.
#[derive(Clone, Default)]
pub struct Reservation {
    _intent: Option<Arc<Intent>>,
}

/// What the disks of a key's VMs held when they were last measured.
#[derive(Clone, Copy, Default)]
pub struct RunningDisks {
    pub bytes: u64,
    pub is_over_quota: bool,
}

pub struct VolumeUser {
    /// A sandbox's id, or words for one that has none yet.
    pub name: String,
    pub only_reads: bool,
}

pub struct Ledger {
    host: Arc<Host>,
    sandboxes: Arc<dyn SandboxCensus>,
    templates: Arc<dyn TemplateCensus>,
    intents: Mutex<Vec<Weak<Intent>>>,
    running_disks: Mutex<HashMap<String, RunningDisks>>,
}

impl Ledger {
    pub fn new(
        host: Arc<Host>,
        sandboxes: Arc<dyn SandboxCensus>,
        templates: Arc<dyn TemplateCensus>,
    ) -> Self {
        Self { host, sandboxes, templates, intents: Mutex::default(), running_disks: Mutex::default() }
    }

    pub fn note_running_disks(&self, by_owner: HashMap<String, RunningDisks>) {
        *lock(&self.running_disks) = by_owner;
    }

    pub fn has_work_in_progress(&self, owner: &str) -> bool {
        !self.intents_of(owner).is_empty()
    }

    fn intents(&self) -> Vec<Arc<Intent>> {
        let mut intents = lock(&self.intents);
        intents.retain(|intent| intent.strong_count() > 0);
        intents.iter().filter_map(Weak::upgrade).collect()
    }

    fn intents_of(&self, owner: &str) -> Vec<Arc<Intent>> {
        self.intents().into_iter().filter(|intent| intent.owner.as_deref() == Some(owner)).collect()
    }

    /// Refuses an intent that would go over a quota, or that wants a volume that is in use.
    pub fn reserve(&self, intent: Intent) -> Result<Reservation> {
        let quotas = intent.owner.as_ref().and_then(|owner| self.host.keys.quotas(owner));
        if quotas.is_none() && intent.mounts.is_empty() {
            return Ok(Reservation::default());
        }
        intent.mounts.iter().try_for_each(|mount| self.check_mount(mount))?;
        if let (Some(owner), Some(quotas)) = (&intent.owner, quotas) {
            self.check_quotas(owner, intent.amounts, quotas)?;
        }
        let intent = Arc::new(intent);
        lock(&self.intents).push(Arc::downgrade(&intent));
        Ok(Reservation { _intent: Some(intent) })
    }

    /// Refuses a key that has no room left. Ask before a save that stores nothing if it is refused afterwards, since each
    /// save lets its guest write out all that it has cached.
    pub fn check_may_save(&self, owner: Option<&str>) -> Result<()> {
        let Some(owner) = owner else { return Ok(()) };
        let Some(quotas) = self.host.keys.quotas(owner) else { return Ok(()) };
        check_running_disks(lock(&self.running_disks).get(owner).copied().unwrap_or_default(), quotas)?;
        self.check_quotas(owner, Amounts::storage(1), quotas)
    }

    fn check_mount(&self, Mount { volume, read_only, .. }: &Mount) -> Result<()> {
        let can_share = |user: &VolumeUser| user.only_reads && *read_only;
        if let Some(VolumeUser { name, .. }) = self.users_of(volume).into_iter().find(|user| !can_share(user))
        {
            refuse!(Conflict, "the volume {volume} has one writer or many readers, and is in use by {name}");
        }
        Ok(())
    }

    pub fn users_of(&self, volume: &str) -> Vec<VolumeUser> {
        let mut users = Vec::new();
        let mut note = |name: &str, mounts: &[Mount]| {
            let mount = mounts.iter().find(|mount| mount.volume == volume);
            users.extend(mount.map(|mount| VolumeUser { name: name.into(), only_reads: mount.read_only }));
        };
        self.sandboxes.each_holding(&mut |sandbox| note(sandbox.id, sandbox.volumes));
        for intent in self.intents() {
            note("a sandbox that is being created", &intent.mounts);
        }
        users
    }

    /// Returns what a key has stored, as its quota counts that. `volumes` are all of the host's.
    pub fn stored_by(&self, owner: &str, volumes: &[Volume]) -> Amounts {
        let mut stored = Amounts::default();
        self.sandboxes.each_holding(&mut |sandbox| {
            if !sandbox.is_running && sandbox.owner == Some(owner) {
                stored.storage_mib += sandbox.storage_mib;
            }
        });
        stored.storage_mib += self.bytes_in_checkpoints_of(owner).div_ceil(1 << 20);
        for mib in self.templates.sizes_of(owner) {
            stored.templates += 1;
            stored.storage_mib += mib;
        }
        for volume in volumes.iter().filter(|volume| owner_of(&volume.name) == Some(owner)) {
            stored.volumes += 1;
            stored.storage_mib += u64::from(volume.size_mib);
        }
        stored
    }

    /// Returns the room that what a key has stored really takes. `volumes` are all of the host's.
    pub fn bytes_stored_by(&self, owner: &str, volumes: &[Volume]) -> u64 {
        let own_volumes = volumes.iter().filter(|volume| owner_of(&volume.name) == Some(owner));
        let in_volumes: u64 = own_volumes.map(|volume| volume.used_bytes).sum();
        let uploads = self.intents_of(owner).into_iter().filter(|intent| intent.is_written);
        let in_uploads: u64 = uploads.map(|intent| intent.amounts.storage_mib << 20).sum();
        let in_sandboxes = self.bytes_in_checkpoints_of(owner) + self.bytes_pinned_by(owner);
        self.host.keeper.bytes_of(owner) + in_volumes + in_uploads + in_sandboxes
    }

    fn bytes_in_checkpoints_of(&self, owner: &str) -> u64 {
        let mut bytes = 0;
        self.sandboxes.each_holding(&mut |sandbox| {
            if sandbox.owner == Some(owner) {
                bytes += sandbox.checkpoint_bytes;
            }
        });
        bytes
    }

    /// Counts the root disks that stay only for the key's sandboxes and saved templates, since their templates are gone.
    fn bytes_pinned_by(&self, owner: &str) -> u64 {
        let mut roots = BTreeSet::from_iter(self.templates.roots_saved_by(owner));
        self.sandboxes.each_holding(&mut |sandbox| {
            if sandbox.owner == Some(owner) {
                roots.insert(sandbox.image_id.into());
            }
        });
        for root in self.templates.built_roots() {
            roots.remove(&root);
        }
        let files = roots.iter().flat_map(|id| self.host.store.path_of_image(id).metadata());
        files.map(|about| about.blocks() * 512).sum()
    }

    fn check_quotas(&self, owner: &str, wanted: Amounts, quotas: Quotas) -> Result<()> {
        let running_disks = lock(&self.running_disks).get(owner).copied().unwrap_or_default();
        // A new sandbox could not write either, and each fork would let the key write some more.
        if wanted.sandboxes > 0 {
            check_running_disks(running_disks, quotas)?;
        }
        let mut used = Amounts::default();
        // Counting what is stored reads the disk, which a create need not wait for.
        if wanted.storage_mib > 0 || wanted.templates > 0 {
            let volumes = self.host.volumes.list()?;
            used = self.stored_by(owner, &volumes);
            used.storage_mib += self.bytes_pinned_by(owner) >> 20;
            let bytes = self.bytes_stored_by(owner, &volumes) + running_disks.bytes;
            disk_share::check_share(&self.host.capacity, bytes)?;
        }
        self.sandboxes.each_holding(&mut |sandbox| {
            if sandbox.is_running && sandbox.owner == Some(owner) {
                used.add(Amounts::running(1, sandbox.shape));
            }
        });
        self.intents_of(owner).iter().for_each(|intent| used.add(intent.amounts));

        check_quota("running sandboxes", used.sandboxes, wanted.sandboxes, quotas.sandboxes)?;
        check_quota("vCPUs", used.vcpus, wanted.vcpus, quotas.vcpus)?;
        check_quota("MiB of memory", used.memory_mib, wanted.memory_mib, quotas.memory_mib)?;
        check_quota("MiB of storage", used.storage_mib, wanted.storage_mib, quotas.storage_mib)?;
        check_quota("templates", used.templates, wanted.templates, quotas.templates)?;
        check_quota("volumes", used.volumes, wanted.volumes, MAX_VOLUMES)
    }
}

fn check_running_disks(running_disks: RunningDisks, quotas: Quotas) -> Result<()> {
    if running_disks.is_over_quota {
        let quota = quotas.storage_mib;
        refuse!(
            OverQuota,
            "the key's running sandboxes have taken it over its quota of {quota} MiB of storage"
        );
    }
    Ok(())
}

/// A key that is over one quota can still do what takes none of that.
fn check_quota(what: &str, used: u64, wanted: u64, quota: u32) -> Result<()> {
    if wanted > 0 && used + wanted > quota.into() {
        refuse!(OverQuota, "the key has {used} of its quota of {quota} {what}, and this takes {wanted} more");
    }
    Ok(())
}
