//! What a template is made of. Its row holds this, and its id is a hash of it.

use super::defaults::{Defaults, Origin};
use brood_api::lenient::Unknown;
use brood_api::{Env, ImageNotes, Network, Startup};
use brood_wire::zygote::Shape;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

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
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rehearse: Vec<Vec<String>>,
    #[serde(default, skip_serializing_if = "ImageNotes::is_empty")]
    pub notes: ImageNotes,
    /// The hash of the files that its Dockerfile was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context: Option<String>,
    /// The image's own id, where the root disk has another name because it is one key's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    /// See [`crate::state::record::check_supported`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requires: Vec<String>,
    #[serde(skip)]
    pub unknown: Unknown,
}

impl Spec {
    /// Makes the spec of an image with nothing added.
    pub fn new(image_id: String, config: brood_image::Config, shape: Shape, disk_mib: u32) -> Self {
        Self {
            image_id,
            config,
            shape,
            disk_mib,
            env: Env::new(),
            network: Network::default(),
            saved: None,
            kernel: None,
            startup: None,
            rehearse: Vec::new(),
            notes: ImageNotes::default(),
            context: None,
            digest: None,
            requires: Vec::new(),
            unknown: Unknown::default(),
        }
    }

    /// Returns what Docker shows as the image id.
    pub fn digest(&self) -> &str {
        self.digest.as_ref().unwrap_or(&self.image_id)
    }

    /// Returns the same spec, on the root disk of that name.
    pub fn on_root(self, root_id: String) -> Self {
        let digest = Some(self.digest().to_owned()).filter(|digest| *digest != root_id);
        Self { image_id: root_id, digest, ..self }
    }

    pub fn hash(&self, salt: &str) -> String {
        let canonical = serde_json::to_vec(&(salt, self)).expect("a spec is plain data");
        hex::encode(Sha256::digest(canonical))
    }

    /// Makes a name for a template that was given none. It is the same for every key.
    pub fn default_name(&self) -> String {
        let for_any_key = self.clone().on_root(self.digest().into());
        format!("image-{}", &for_any_key.hash("")[..12])
    }

    pub fn defaults(&self) -> Defaults {
        let Self { config, env, network, kernel, .. } = self.clone();
        Defaults::of_template(Origin { config, env, network, kernel })
    }
}
