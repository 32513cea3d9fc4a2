//! One template: its spec, the id that follows from it, and its files.

use crate::defaults::{Defaults, Origin};
use crate::guest::Guest;
use crate::lock;
use crate::store::{Artifact, Kind, Store};
use brood_proto::api::{self, Env, ImageNotes, Network, Startup};
use brood_proto::zygote::Shape;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::sync::Arc;

/// What the user asked for. It is stored as JSON, so new fields need defaults.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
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
}

impl Spec {
    pub fn hash(&self, salt: &str) -> String {
        let canonical = serde_json::to_vec(&(salt, self)).expect("a spec is plain data");
        hex::encode(Sha256::digest(canonical))
    }

    /// For a template that was given none.
    pub fn default_name(&self) -> String {
        format!("image-{}", &self.hash("")[..12])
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
            // If its kernel has gone, the next boot says so.
            None => spec.hash(&guest.digest(spec.kernel.as_deref()).unwrap_or_else(|_| "no kernel".into())),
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
            image_id: format!("sha256:{}", self.spec.image_id),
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
