//! Reads indexes, manifests and configurations, as far as a pull needs them.

use crate::fault::{Fault, quote};
use brood_api::name::is_digest;
use serde::{Deserialize, de::DeserializeOwned};
use std::collections::BTreeSet;

pub const MAX_JSON: u64 = 4 << 20;
pub const MAX_INDEX_DEPTH: usize = 4;
const MAX_LAYERS: usize = 256;
const MAX_TOTAL: u64 = 64 << 30;
pub const ACCEPT: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
}

impl Platform {
    fn is_ours(&self) -> bool {
        ["", "linux"].contains(&&*self.os) && ["", "amd64"].contains(&&*self.architecture)
    }
}

#[derive(Deserialize)]
pub struct Descriptor {
    pub digest: String,
    pub size: u64,
    platform: Option<Platform>,
}

#[derive(Deserialize)]
struct Document {
    #[serde(rename = "schemaVersion")]
    schema_version: Option<u64>,
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

pub struct Image {
    pub config: Descriptor,
    /// Each only once.
    pub layers: Vec<Descriptor>,
}

/// Every digest in it is well formed, and so is safe in a path.
pub enum Node {
    /// The entry for our platform.
    Index(Descriptor),
    Image(Image),
}

impl Node {
    pub fn parse(bytes: &[u8]) -> Result<Self, Fault> {
        let document: Document = parse(bytes, "manifest")?;
        if document.schema_version == Some(1) {
            return Err(schema_1());
        }
        let Some(config) = document.config else {
            let mut entries = document.manifests.unwrap_or_default();
            let ours = entries.iter().position(|entry| entry.platform.as_ref().is_none_or(Platform::is_ours));
            let ours =
                ours.ok_or_else(|| foreign(entries.iter().filter_map(|entry| entry.platform.as_ref())))?;
            check(&entries[ours], MAX_JSON)?;
            return Ok(Self::Index(entries.swap_remove(ours)));
        };
        check(&config, MAX_JSON)?;
        let mut layers = document.layers.unwrap_or_default();
        if layers.len() > MAX_LAYERS {
            return Err(Fault::Lasting(format!(
                "it has {} layers, over the limit of {MAX_LAYERS}",
                layers.len()
            )));
        }
        if layers.iter().fold(0, |total, layer| layer.size.saturating_add(total)) > MAX_TOTAL {
            return Err(Fault::Lasting("its layers are over the limit of 64 GiB".into()));
        }
        layers.iter().try_for_each(|layer| check(layer, MAX_TOTAL))?;
        let mut seen = BTreeSet::new();
        layers.retain(|layer| seen.insert(layer.digest.clone()));
        Ok(Self::Image(Image { config, layers }))
    }
}

/// A manifest with no index says nothing of its platform, but its configuration does.
pub fn check_config(bytes: &[u8]) -> Result<(), Fault> {
    let platform: Platform = parse(bytes, "configuration")?;
    if platform.is_ours() { Ok(()) } else { Err(foreign([&platform].into_iter())) }
}

pub fn is_schema_1(content_type: &str) -> bool {
    content_type.starts_with("application/vnd.docker.distribution.manifest.v1+")
}

pub fn schema_1() -> Fault {
    Fault::Lasting("its manifest is in Docker's obsolete schema 1; push it again with a current tool".into())
}

fn check(descriptor: &Descriptor, limit: u64) -> Result<(), Fault> {
    let Descriptor { digest, size, .. } = descriptor;
    if !is_digest(digest) {
        return Err(Fault::Lasting(format!("{:?} in its manifest is not a SHA-256 digest", quote(digest))));
    }
    if *size > limit {
        return Err(Fault::Lasting(format!("{digest} is over the limit of {} MiB", limit >> 20)));
    }
    Ok(())
}

fn foreign<'a>(platforms: impl Iterator<Item = &'a Platform>) -> Fault {
    // Attestations are listed as the platform unknown/unknown.
    let real = platforms.filter(|platform| platform.os != "unknown");
    let names: BTreeSet<_> = real.map(|it| format!("{}/{}", it.os, it.architecture)).collect();
    let others = quote(&Vec::from_iter(names).join(", "));
    let only = if others.is_empty() { "" } else { ", only " };
    Fault::Lasting(format!("it has no image for linux/amd64{only}{others}"))
}

fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T, Fault> {
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
        .map_err(|error| Fault::Lasting(format!("its {what} is malformed: {}", quote(&error.to_string()))))
}
