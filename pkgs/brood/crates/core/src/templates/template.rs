//! One template: its spec, the id that follows from it, and its files.

use crate::host::boot_files::BootFiles;
use crate::state::defaults::Defaults;
use crate::state::names::owner_of;
use crate::state::saved;
use crate::state::spec::Spec;
use crate::state::store::{Artifact, ArtifactKind, Store};
use crate::support::lock;
use brood_wire::zygote::Shape;
use std::path::PathBuf;
use std::sync::Arc;

pub struct Template {
    pub name: String,
    /// The reference that it was built from.
    pub origin: String,
    pub id: String,
    pub spec: Spec,
    /// Unlike the id, it stays the same under a new kernel or agent.
    pub spec_hash: String,
    pub boot_files: Arc<BootFiles>,
    pub defaults: Defaults,
    pub image: Arc<Artifact>,
    pub empty_disk: Arc<Artifact>,
    pub snapshot: Arc<Artifact>,
    /// Only a template that was saved has one. Any other has its working set in its snapshot.
    pub saved_working_set: Option<Arc<Artifact>>,
}

impl Template {
    pub fn new(
        name: String,
        origin: String,
        spec: Spec,
        boot_files: Arc<BootFiles>,
        store: &Arc<Store>,
    ) -> Self {
        let id = match spec.saved {
            // A saved guest has its kernel and agent inside.
            Some(_) => spec.hash("saved"),
            None => {
                // If its kernel has gone, the next boot says so.
                let guest = boot_files.digest(spec.kernel.as_deref()).unwrap_or_else(|_| "no kernel".into());
                // A snapshot holds whatever secrets its start-up made, so no two keys may share one.
                match owner_of(&name) {
                    Some(owner) => spec.hash(&format!("{guest} of {owner}")),
                    None => spec.hash(&guest),
                }
            }
        };
        let snapshot = match &spec.saved {
            Some(saved) => store.hold(ArtifactKind::Saved, saved),
            None => store.hold(ArtifactKind::Snapshot, &id),
        };
        Self {
            spec_hash: spec.hash(""),
            defaults: spec.defaults(),
            image: store.image(&spec.image_id),
            empty_disk: store.empty_disk(spec.disk_mib),
            saved_working_set: spec.saved.as_ref().map(|saved| store.hold(ArtifactKind::WorkingSet, saved)),
            snapshot,
            name,
            origin,
            id,
            spec,
            boot_files,
        }
    }

    /// Returns the same template with other vCPUs and memory, and so with a snapshot of its own.
    pub fn resized(&self, shape: Shape, store: &Arc<Store>) -> Self {
        let spec = Spec { shape, ..self.spec.clone() };
        Self::new(self.name.clone(), self.origin.clone(), spec, self.boot_files.clone(), store)
    }

    /// Says whether it was saved from a sandbox without that one's memory, so that each of its guests boots.
    pub fn is_disk_only(&self) -> bool {
        self.spec.saved.is_some() && saved::is_disk_only(&self.snapshot.path)
    }

    /// Says whether there is memory to restore a guest from.
    pub fn has_snapshot(&self) -> bool {
        self.snapshot.exists() && !self.is_disk_only()
    }

    /// The file may be missing.
    pub fn working_set_path(&self) -> PathBuf {
        match &self.saved_working_set {
            Some(working_set) => working_set.path.clone(),
            None => self.snapshot.path.join(saved::WORKING_SET),
        }
    }

    pub fn describe(&self) -> brood_api::Template {
        brood_api::Template {
            name: self.name.clone(),
            id: self.id.clone(),
            image: self.origin.clone(),
            image_id: format!("sha256:{}", self.spec.digest()),
            vcpus: self.spec.shape.vcpus,
            memory_mib: self.spec.shape.memory_mib,
            disk_mib: self.spec.disk_mib,
            declared: false,
            snapshot: self.has_snapshot(),
            last_error: lock(&self.snapshot.last_error).clone(),
            network: self.spec.network.clone(),
            saved: self.spec.saved.is_some(),
            disk_only: self.is_disk_only(),
            sizes: Vec::new(),
            kernel: self.spec.kernel.clone(),
            startup: self.spec.startup.clone(),
            rehearse: self.spec.rehearse.clone(),
            notes: self.spec.notes.clone(),
        }
    }
}
