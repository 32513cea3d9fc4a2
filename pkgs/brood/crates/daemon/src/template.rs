//! One template: its spec, the id that follows from it, and its files.

use crate::defaults::{Defaults, Origin};
use crate::guest::Guest;
use crate::keys::owner_of;
use crate::lock;
use crate::store::{Artifact, Kind, Store};
use brood_api::lenient::Unknown;
use brood_api::{self as api, Env, ImageNotes, Network, Startup};
use brood_wire::zygote::Shape;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::sync::Arc;

/// What the user asked for. It is stored as JSON, so new fields need defaults.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    /// The name of its root disk.
    pub image_id: String,
    pub config: brood_image::Config,
    pub shape: Shape,
    pub disk_mib: u32,
    pub env: Env,
    #[serde(default, skip_serializing_if = "Network::is_default")]
    pub network: Network,
    /// The name of the files of the sandbox that it was saved from, which are then its snapshot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub saved: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kernel: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub startup: Option<Startup>,
    #[serde(default, skip_serializing_if = "ImageNotes::is_empty")]
    pub notes: ImageNotes,
    /// The hash of the files that its Dockerfile was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context: Option<String>,
    /// The image's own id, where the root disk has another name because it is one key's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    /// See [`crate::label::check_supported`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requires: Vec<String>,
    #[serde(skip)]
    pub unknown: Unknown,
}

impl Spec {
    /// What Docker shows as the image id.
    pub fn digest(&self) -> &str {
        self.digest.as_ref().unwrap_or(&self.image_id)
    }

    /// The same, on the root disk of that name.
    pub fn on_root(self, root_id: String) -> Self {
        let digest = Some(self.digest().to_owned()).filter(|digest| *digest != root_id);
        Self { image_id: root_id, digest, ..self }
    }

    pub fn hash(&self, salt: &str) -> String {
        let canonical = serde_json::to_vec(&(salt, self)).expect("a spec is plain data");
        hex::encode(Sha256::digest(canonical))
    }

    /// For a template that was given none.
    pub fn default_name(&self) -> String {
        let for_any_key = self.clone().on_root(self.digest().into());
        format!("image-{}", &for_any_key.hash("")[..12])
    }

    pub fn defaults(&self) -> Defaults {
        let Self { config, env, network, kernel, .. } = self.clone();
        Defaults::of_template(Origin { config, env, network, kernel })
    }

    pub fn image(&self, store: &Arc<Store>) -> Arc<Artifact> {
        store.image(&self.image_id)
    }

    pub fn empty_disk(&self, store: &Arc<Store>) -> Arc<Artifact> {
        store.empty_disk(self.disk_mib)
    }
}

pub struct Template {
    pub name: String,
    /// The reference that it was built from.
    pub origin: String,
    pub id: String,
    pub spec: Spec,
    /// Unlike the id, it stays the same under a new kernel or agent.
    pub spec_hash: String,
    pub guest: Arc<Guest>,
    pub defaults: Defaults,
    pub image: Arc<Artifact>,
    pub empty_disk: Arc<Artifact>,
    pub snapshot: Arc<Artifact>,
}

impl Template {
    pub fn new(name: String, origin: String, spec: Spec, guest: Arc<Guest>, store: &Arc<Store>) -> Self {
        let id = match spec.saved {
            // It has its kernel and agent inside.
            Some(_) => spec.hash("saved"),
            None => {
                // If its kernel has gone, the next boot says so.
                let guest = guest.digest(spec.kernel.as_deref()).unwrap_or_else(|_| "no kernel".into());
                // A snapshot holds whatever secrets its start-up made, so no two keys may share one.
                spec.hash(&owner_of(&name).map_or(guest.clone(), |owner| format!("{guest} of {owner}")))
            }
        };
        let snapshot = spec.saved.as_ref().map_or((Kind::Snapshot, &id), |name| (Kind::Saved, name));
        Self {
            spec_hash: spec.hash(""),
            defaults: spec.defaults(),
            image: spec.image(store),
            empty_disk: spec.empty_disk(store),
            snapshot: store.hold(snapshot.0, snapshot.1),
            name,
            origin,
            id,
            spec,
            guest,
        }
    }

    /// The same with other vCPUs and memory, and so with a snapshot of its own.
    pub fn resized(&self, shape: Shape, store: &Arc<Store>) -> Self {
        let spec = Spec { shape, ..self.spec.clone() };
        Self::new(self.name.clone(), self.origin.clone(), spec, self.guest.clone(), store)
    }

    pub fn describe(&self) -> api::Template {
        api::Template {
            name: self.name.clone(),
            id: self.id.clone(),
            image: self.origin.clone(),
            image_id: format!("sha256:{}", self.spec.digest()),
            vcpus: self.spec.shape.vcpus,
            memory_mib: self.spec.shape.memory_mib,
            disk_mib: self.spec.disk_mib,
            declared: false,
            snapshot: self.snapshot.exists(),
            last_error: lock(&self.snapshot.last_error).clone(),
            network: self.spec.network.clone(),
            saved: self.spec.saved.is_some(),
            sizes: Vec::new(),
            kernel: self.spec.kernel.clone(),
            startup: self.spec.startup.clone(),
            notes: self.spec.notes.clone(),
        }
    }
}
