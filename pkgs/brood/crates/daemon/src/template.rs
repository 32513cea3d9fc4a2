//! One template: its spec, the id that follows from it, and its files.

use crate::defaults::Defaults;

use crate::lock;
use crate::store::{Artifact, Kind, Store};
use anyhow::{Context, Result};
use brood_config::Config;
use brood_proto::api::{self, Env, Network};
use brood_proto::zygote::Shape;
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::Arc;

/// Goes up when the VMM's devices change, or what is done to a guest before its snapshot.
const LAYOUT: u32 = 2;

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
}

impl Spec {
    pub fn hash(&self, salt: &str) -> String {
        let canonical = serde_json::to_vec(&(salt, self)).expect("a spec is plain data");
        hex::encode(Sha256::digest(canonical))
    }

    pub fn image(&self, store: &Arc<Store>) -> Arc<Artifact> {
        store.image(&self.image_id)
    }

    pub fn empty_disk(&self, store: &Arc<Store>) -> Arc<Artifact> {
        store.hold(Kind::Disk, &format!("{}.ext4", self.disk_mib))
    }
}

/// The kernel and agent that this daemon gives its guests.
pub struct Guest {
    pub kernel: PathBuf,
    /// In memory, so that a full disk cannot keep the daemon from starting.
    initramfs: File,
    digest: String,
}

impl Guest {
    pub fn load(config: &Config) -> Result<Self> {
        let mut kernel = Sha256::new();
        (File::open(&config.kernel).and_then(|mut file| io::copy(&mut file, &mut kernel)))
            .with_context(|| format!("cannot read the guest kernel {}", config.kernel.display()))?;
        let agent = std::fs::read(&config.agent)
            .with_context(|| format!("cannot read the guest agent {}", config.agent.display()))?;
        let initramfs = File::from(memfd_create("initramfs", MemfdFlags::CLOEXEC)?);
        let mut init =
            cpio::NewcBuilder::new("init").mode(0o100_755).write(&initramfs, agent.len().try_into()?);
        init.write_all(&agent)?;
        cpio::newc::trailer(init.finish()?)?;
        let digest = format!("{LAYOUT} {:x} {:x}", kernel.finalize(), Sha256::digest(agent));
        Ok(Self { kernel: config.kernel.clone(), initramfs, digest })
    }

    /// With a file offset of its own.
    pub fn open_initramfs(&self) -> io::Result<File> {
        File::open(format!("/proc/self/fd/{}", self.initramfs.as_raw_fd()))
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
        // A saved one has its kernel and agent inside.
        let id = spec.hash(if spec.saved.is_some() { "saved" } else { &guest.digest });
        let snapshot = spec.saved.as_ref().map_or((Kind::Snapshot, &id), |name| (Kind::Saved, name));
        Self {
            spec_hash: spec.hash(""),
            defaults: Defaults::of_template(&spec.config, &spec.env, &spec.network),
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
        }
    }
}
