//! From an OCI index or a `docker save` manifest to one image's configuration and layers.

use crate::bundle::Bundle;
use crate::notes::{Extras, Written};
use crate::nullable::or_default;
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use sha2::{Digest, Sha256};
use std::collections::{BTreeMap, BTreeSet};

const ARCHITECTURE: &str = "amd64";
const MAX_LAYERS: usize = 256;
const MAX_INDEX_DEPTH: usize = 4;

/// The part of an image's configuration that commands inherit. Docker takes its keys in lower case too.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Config {
    #[serde(deserialize_with = "or_default", alias = "user")]
    pub user: String,
    #[serde(deserialize_with = "or_default", alias = "env")]
    pub env: Vec<String>,
    #[serde(deserialize_with = "or_default", alias = "entrypoint")]
    pub entrypoint: Vec<String>,
    #[serde(deserialize_with = "or_default", alias = "cmd")]
    pub cmd: Vec<String>,
    #[serde(deserialize_with = "or_default", alias = "workingDir")]
    pub working_dir: String,
}

pub struct Layer {
    pub name: String,
    pub size: Option<u64>,
    /// The SHA-256 of the uncompressed tar, in hex.
    pub diff_id: String,
}

pub struct Manifest {
    pub id: String,
    pub config: Config,
    pub extras: Extras,
    pub layers: Vec<Layer>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
}

impl Platform {
    fn is_ours(&self) -> bool {
        ["", "linux"].contains(&&*self.os) && ["", ARCHITECTURE].contains(&&*self.architecture)
    }
}

#[derive(Deserialize)]
struct Descriptor {
    digest: String,
    size: u64,
    #[serde(default, deserialize_with = "or_default")]
    platform: Platform,
    #[serde(default, deserialize_with = "or_default")]
    annotations: BTreeMap<String, String>,
}

/// An index or a manifest. Their fields tell them apart better than their media types do.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Node {
    #[serde(deserialize_with = "or_default")]
    manifests: Vec<Descriptor>,
    config: Option<Descriptor>,
    #[serde(deserialize_with = "or_default")]
    layers: Vec<Descriptor>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerImage {
    config: String,
    #[serde(default, deserialize_with = "or_default")]
    repo_tags: Vec<String>,
    #[serde(default, deserialize_with = "or_default")]
    layers: Vec<String>,
}

#[derive(Deserialize)]
struct ConfigFile {
    #[serde(flatten)]
    platform: Platform,
    #[serde(default, deserialize_with = "or_default")]
    config: Settings,
    rootfs: RootFs,
}

#[derive(Default, Deserialize)]
struct Settings {
    #[serde(flatten)]
    inherited: Config,
    #[serde(flatten)]
    extras: Written,
}

#[derive(Deserialize)]
struct RootFs {
    #[serde(default, deserialize_with = "or_default")]
    diff_ids: Vec<String>,
}

/// The configuration's bytes, and each layer's name and size.
type Parts = (Vec<u8>, Vec<(String, Option<u64>)>);

impl Manifest {
    pub fn read(bundle: &Bundle, tag: Option<&str>) -> Result<Self> {
        Self::of(if bundle.is_docker_archive() { docker(bundle, tag) } else { oci(bundle, tag) }?)
    }

    pub fn read_by_digest(bundle: &Bundle, digest: &str) -> Result<Self> {
        let size = bundle.open(&format!("blobs/sha256/{}", sha256_hex(digest)?), None)?.size();
        let (platform, annotations) = Default::default();
        Self::of(descend(bundle, vec![Descriptor { digest: digest.into(), size, platform, annotations }])?)
    }

    fn of((config, blobs): Parts) -> Result<Self> {
        let ConfigFile { platform, config: settings, rootfs } = parse(&config, "the configuration")?;
        ensure!(
            platform.is_ours(),
            "it is for {}/{}, not linux/{ARCHITECTURE}",
            platform.os,
            platform.architecture
        );
        ensure!(blobs.len() <= MAX_LAYERS, "it has {} layers, over the limit of {MAX_LAYERS}", blobs.len());
        ensure!(blobs.len() == rootfs.diff_ids.len(), "its manifest and configuration list different layers");
        let layers = (blobs.into_iter().zip(&rootfs.diff_ids))
            .map(|((name, size), digest)| Ok(Layer { name, size, diff_id: sha256_hex(digest)?.into() }));
        Ok(Self {
            id: hex::encode(Sha256::digest(&config)),
            config: settings.inherited,
            extras: settings.extras.read()?,
            layers: layers.collect::<Result<_>>()?,
        })
    }
}

fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
        .with_context(|| format!("{what} is truncated or malformed"))
}

fn sha256_hex(digest: &str) -> Result<&str> {
    let is_hex = |hex: &&str| hex.len() == 64 && hex.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'));
    digest
        .strip_prefix("sha256:")
        .filter(is_hex)
        .with_context(|| format!("{digest:?} is not a SHA-256 digest"))
}

impl Descriptor {
    fn name(&self) -> Result<String> {
        Ok(format!("blobs/sha256/{}", sha256_hex(&self.digest)?))
    }

    fn read(&self, bundle: &Bundle) -> Result<Vec<u8>> {
        let bytes = bundle.read_small(&self.name()?, Some(self.size))?;
        let intact = hex::encode(Sha256::digest(&bytes)) == sha256_hex(&self.digest)?;
        ensure!(intact, "the blob {} does not match its digest", self.digest);
        Ok(bytes)
    }

    fn tags(&self) -> Vec<String> {
        let keys = ["org.opencontainers.image.ref.name", "io.containerd.image.name"];
        keys.iter().filter_map(|key| self.annotations.get(*key).cloned()).collect()
    }
}

/// Those of `images` that `tag` names. With no tag: all, unless they go by different names, and then
/// the one called `latest`.
fn choose<T>(mut images: Vec<T>, tag: Option<&str>, tags: impl Fn(&T) -> Vec<String>) -> Result<Vec<T>> {
    let mut names: Vec<_> = images.iter().map(&tags).filter(|tags| !tags.is_empty()).collect();
    names.dedup();
    // Copying over a tag leaves the image that had it in the index, untagged.
    images.retain(|image| names.is_empty() || !tags(image).is_empty());
    if tag.is_some() || names.len() > 1 {
        let wanted = tag.unwrap_or("latest");
        let endings = [format!("/{wanted}"), format!(":{wanted}"), format!("/{wanted}:latest")];
        let matches = |name: &String| endings.iter().any(|ending| format!("/{name}").ends_with(ending));
        images.retain(|image| tags(image).iter().any(matches));
        let found = images.iter().map(&tags).collect::<BTreeSet<_>>().len();
        let known: Vec<_> = names.concat().into_iter().take(20).collect();
        ensure!(
            found == 1,
            "it has {found} images tagged {wanted:?}; add one of these after a colon: {known:?}"
        );
    }
    Ok(images)
}

fn oci(bundle: &Bundle, tag: Option<&str>) -> Result<Parts> {
    let index: Node = parse(&bundle.read_small("index.json", None)?, "index.json")?;
    let candidates = choose(index.manifests, tag, Descriptor::tags)?;
    let unexplained = candidates.iter().filter(|candidate| candidate.platform.architecture.is_empty());
    let count = unexplained.map(|candidate| &candidate.digest).collect::<BTreeSet<_>>().len();
    ensure!(count <= 1, "it holds {count} images, with no tag or platform to tell them apart");
    descend(bundle, candidates)
}

fn descend(bundle: &Bundle, mut candidates: Vec<Descriptor>) -> Result<Parts> {
    for _ in 0..MAX_INDEX_DEPTH {
        // Attestations are listed as the platform unknown/unknown.
        let ours = candidates.iter().find(|candidate| candidate.platform.is_ours());
        let chosen = ours.with_context(|| format!("it holds no image for linux/{ARCHITECTURE}"))?;
        let node: Node = parse(&chosen.read(bundle)?, &chosen.digest)?;
        if let Some(config) = node.config {
            let layers = node.layers.iter().map(|layer| Ok((layer.name()?, Some(layer.size))));
            return Ok((config.read(bundle)?, layers.collect::<Result<_>>()?));
        }
        candidates = node.manifests;
    }
    bail!("its indexes nest more than {MAX_INDEX_DEPTH} deep")
}

fn docker(bundle: &Bundle, tag: Option<&str>) -> Result<Parts> {
    let images: Vec<DockerImage> = parse(&bundle.read_small("manifest.json", None)?, "manifest.json")?;
    let image = choose(images, tag, |image| image.repo_tags.clone())?.into_iter().next();
    let DockerImage { config, layers, .. } = image.context("it holds no image")?;
    Ok((bundle.read_small(&config, None)?, layers.into_iter().map(|name| (name, None)).collect()))
}

#[test]
fn a_tag_picks_its_image_and_an_untagged_leftover_is_never_picked() {
    let pick = |images: &[&'static str], tag| {
        let tags = |image: &&str| image.split_whitespace().map(String::from).collect();
        choose(images.to_vec(), tag, tags).ok()
    };
    assert_eq!(pick(&["", "v1"], None), Some(vec!["v1"]));
    assert_eq!(pick(&["v1", "latest"], None), Some(vec!["latest"]));
    assert_eq!(pick(&["r.test/a:1", "r.test/ba:1"], Some("a:1")), Some(vec!["r.test/a:1"]));
    assert_eq!(pick(&["a:latest", "b:latest"], Some("b")), Some(vec!["b:latest"]));
    assert_eq!(pick(&["v1", "v2"], None), None);
    assert_eq!(pick(&["v1"], Some("v2")), None);
}
