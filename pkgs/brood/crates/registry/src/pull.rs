//! From a name to an image in the cache.

use crate::access::Access;
use crate::blocking::blocking;
use crate::cache::{Cache, Claim, RECORD_VERSION, Record, Shelf};
use crate::client::Client;
use crate::fault::Fault;
use crate::manifest::{self, Descriptor, Image, MAX_INDEX_DEPTH, MAX_JSON, Node};
use crate::scratch::Scratch;
use crate::session::{Kind, Session, Wanted};
use brood_api::Pull;
use brood_api::name::Name;
use futures_util::stream::{FuturesUnordered, StreamExt};
use sha2::{Digest, Sha256};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use tokio::sync::Semaphore;

const LAYERS_AT_ONCE: usize = 3;

/// An image whose manifest and configuration are in the cache. While it lives, none of its blobs can be removed.
pub struct Resolved<'a> {
    cache: &'a Cache,
    name: Name,
    shelf: Shelf,
    session: Session<'a>,
    manifest: String,
    layers: Vec<Descriptor>,
    claims: Vec<Claim>,
}

impl Cache {
    /// Finds the linux/amd64 manifest and the configuration, from the cache or the registry, and stores them.
    pub async fn resolve<'a>(&'a self, name: &Name, access: Access<'a>) -> anyhow::Result<Resolved<'a>> {
        let mut resolved = Resolved {
            cache: self,
            name: name.clone(),
            shelf: self.shelf(access.tenant),
            session: Session::new(name, Client::new(access, &self.network), &self.scratch),
            manifest: String::new(),
            layers: Vec::new(),
            claims: Vec::new(),
        };
        resolved.layers = resolved.find().await.map_err(|fault| fault.into_error(name))?.layers;
        resolved
            .claims
            .extend(resolved.layers.iter().map(|layer| self.claim(&resolved.shelf.blob(&layer.digest))));
        Ok(resolved)
    }
}

impl Resolved<'_> {
    /// It has `blobs/sha256/HEX`.
    pub fn folder(&self) -> &Path {
        &self.shelf.0
    }

    /// The digest of the one image's manifest, not of an index.
    pub fn manifest(&self) -> &str {
        &self.manifest
    }

    /// Downloads the layers that are missing.
    pub async fn fetch(&self) -> anyhow::Result<()> {
        let missing: Vec<_> = self.layers.iter().filter(|layer| !self.has(layer)).collect();
        if missing.is_empty() {
            return Ok(());
        }
        self.session.check_online().map_err(|fault| fault.into_error(&self.name))?;
        (self.session.access().make_room)(missing.iter().map(|layer| layer.size).sum())?;
        let turns = Semaphore::new(LAYERS_AT_ONCE);
        let mut downloads = FuturesUnordered::new();
        for layer in missing {
            downloads.push(self.fetch_layer(layer, &turns));
        }
        while let Some(outcome) = downloads.next().await {
            outcome.map_err(|fault| fault.into_error(&self.name))?;
        }
        Ok(())
    }

    /// Removes its layers from the cache, but for those that another pull uses.
    pub fn forget_layers(&self) {
        for layer in &self.layers {
            // What cannot be removed now is left to the next clean-up.
            let _ = self.cache.unlink(&self.shelf.blob(&layer.digest), 1);
        }
    }

    fn has(&self, layer: &Descriptor) -> bool {
        self.shelf.blob(&layer.digest).metadata().is_ok_and(|metadata| metadata.len() == layer.size)
    }

    async fn fetch_layer(&self, layer: &Descriptor, turns: &Semaphore) -> Result<(), Fault> {
        let _turn = turns.acquire().await;
        let path = self.shelf.blob(&layer.digest);
        let claim = self.cache.claim(&path);
        if claim.try_lock().is_err() {
            self.session.status(format!("waiting for another pull of the layer {}", layer.digest));
        }
        let _making = claim.lock().await;
        if !self.has(layer) {
            self.session.progress(&layer.digest, 0, layer.size);
            self.session.download(&Wanted::new(Kind::Layer, layer)).await?.keep(path).await?;
            self.session.progress(&layer.digest, layer.size, layer.size);
        }
        Ok(())
    }

    async fn find(&mut self) -> Result<Image, Fault> {
        let may_recall = self.session.access().pull != Pull::Always;
        // This comes before the lock, so that a known name never waits for a slow registry.
        if may_recall && let Some(image) = self.recall().await {
            return Ok(image);
        }
        self.session.check_online()?;
        let path = self.shelf.record(&self.name);
        let claim = self.cache.claim(&path);
        let _asking = claim.lock().await;
        if may_recall && let Some(image) = self.recall().await {
            return Ok(image);
        }
        let image = self.ask().await?;
        let record = Record {
            version: RECORD_VERSION,
            name: self.name.to_string(),
            manifest: self.manifest.clone(),
            config: image.config.digest.clone(),
        };
        let mut file = Scratch::new(&self.cache.scratch);
        file.write(&serde_json::to_vec(&record).map_err(io::Error::other)?).await?;
        file.keep(path).await?;
        Ok(image)
    }

    async fn recall(&mut self) -> Option<Image> {
        let record = Record::read(&self.shelf.record(&self.name))?;
        self.hold(&record.manifest);
        let Node::Image(image) = Node::parse(&self.read(&record.manifest).await?).ok()? else { return None };
        self.hold(&image.config.digest);
        self.read(&image.config.digest).await?;
        self.manifest = record.manifest;
        Some(image)
    }

    async fn ask(&mut self) -> Result<Image, Fault> {
        let reference = self.name.digest.as_deref().or(self.name.tag.as_deref()).unwrap_or("latest");
        let mut file = self.session.download(&Wanted { kind: Kind::Manifest, reference, size: None }).await?;
        let mut digest = file.digest().await?;
        let mut bytes = file.read().await?;
        let mut file = Some(file);
        // One more pass reads the image that the deepest index names.
        for _ in 0..=MAX_INDEX_DEPTH {
            match Node::parse(&bytes)? {
                Node::Index(entry) => {
                    (bytes, file) = self.obtain(Kind::Manifest, &entry).await?;
                    digest = entry.digest;
                }
                Node::Image(image) => {
                    let claim = self.cache.claim(&self.shelf.blob(&image.config.digest));
                    let _making = claim.lock().await;
                    let (config, config_file) = self.obtain(Kind::Config, &image.config).await?;
                    manifest::check_config(&config)?;
                    self.hold(&digest);
                    for (file, digest) in [(config_file, &image.config.digest), (file, &digest)] {
                        if let Some(file) = file {
                            file.keep(self.shelf.blob(digest)).await?;
                        }
                    }
                    self.manifest = digest;
                    return Ok(image);
                }
            }
        }
        Err(Fault::Lasting(format!("its indexes nest more than {MAX_INDEX_DEPTH} deep")))
    }

    /// A manifest or configuration, with its file if it had to be downloaded.
    async fn obtain(&mut self, kind: Kind, wanted: &Descriptor) -> Result<(Vec<u8>, Option<Scratch>), Fault> {
        self.hold(&wanted.digest);
        if let Some(bytes) = self.read(&wanted.digest).await {
            return Ok((bytes, None));
        }
        let mut file = self.session.download(&Wanted::new(kind, wanted)).await?;
        Ok((file.read().await?, Some(file)))
    }

    fn hold(&mut self, digest: &str) {
        self.claims.push(self.cache.claim(&self.shelf.blob(digest)));
    }

    /// A small blob, if the cache has it intact.
    async fn read(&self, digest: &str) -> Option<Vec<u8>> {
        let path = self.shelf.blob(digest);
        let read = blocking(move || {
            let mut bytes = Vec::new();
            File::open(path)?.take(MAX_JSON).read_to_end(&mut bytes)?;
            Ok((hex::encode(Sha256::digest(&bytes)), bytes))
        });
        let (hex, bytes) = read.await.ok()?;
        digest.ends_with(&hex).then_some(bytes)
    }
}
