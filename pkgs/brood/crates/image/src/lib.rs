//! Turns a container image into a read-only root disk.
//!
//! Layers are flattened in memory, with file contents set aside in one unnamed file, and the result
//! streams into `mkfs.erofs`. No path from an image is ever opened or created on the host.

mod built;
mod bundle;
mod cancel;
mod copy;
mod erofs;
mod flatten;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod layer;
mod manifest;
mod notes;
mod nullable;
#[cfg(test)]
mod tests;
mod tree;

pub use built::CONTEXT_FOLDER;
pub use bundle::Unreadable;
pub use copy::{Packed, Packer, Treatment};
pub use erofs::{Target, Unavailable, check_disk};
pub use manifest::Config;
pub use notes::Extras;

use anyhow::{Context, Result};
use brood_api::reference::{Reference, Transport};
use bundle::Bundle;
use cancel::WhileWanted;
use manifest::Manifest;
use std::fs::File;
use std::path::Path;
use std::sync::Weak;

/// An image whose manifest and configuration have been read, and none of its layers.
pub struct Image {
    bundle: Bundle,
    manifest: Manifest,
}

impl Image {
    /// `scratch` is a folder for unnamed temporary files.
    pub fn open(reference: &Reference, scratch: &Path) -> Result<Self> {
        let tag = reference.tag.as_deref();
        match reference.transport {
            Transport::Oci => Self::read(Bundle::folder(&reference.path), tag),
            _ => Self::open_archive(bundle::open_file(&reference.path)?, tag, scratch, &|_| Ok(())),
        }
    }

    /// Takes either kind of archive, compressed or not. While it unpacks, `admit` hears how many bytes it has so far.
    pub fn open_archive(
        file: File,
        tag: Option<&str>,
        scratch: &Path,
        admit: &dyn Fn(u64) -> Result<()>,
    ) -> Result<Self> {
        Self::read(Bundle::archive(file, scratch, admit)?, tag)
    }

    /// From a folder that has `blobs/sha256` and no index. The layers need not be there yet.
    pub fn open_manifest(folder: &Path, digest: &str) -> Result<Self> {
        let bundle = Bundle::folder(folder);
        Ok(Self { manifest: Manifest::read_by_digest(&bundle, digest)?, bundle })
    }

    /// An image of no layers, as Docker's `scratch` is.
    pub fn empty() -> Self {
        let manifest = Manifest {
            id: "0".repeat(64),
            config: Config::default(),
            extras: Extras::default(),
            layers: Vec::new(),
        };
        Self { bundle: Bundle::folder(Path::new("/")), manifest }
    }

    fn read(bundle: Bundle, tag: Option<&str>) -> Result<Self> {
        Ok(Self { manifest: Manifest::read(&bundle, tag)?, bundle })
    }

    /// The SHA-256 of its configuration, in hex. That lists the layers' uncompressed digests, so the
    /// id is the same however the image is packed.
    pub fn id(&self) -> &str {
        &self.manifest.id
    }

    pub fn config(&self) -> &Config {
        &self.manifest.config
    }

    pub fn extras(&self) -> &Extras {
        &self.manifest.extras
    }

    /// Writes the root file system to `disk` as EROFS. The same image gives the same bytes. It stops
    /// once nobody holds what `wanted` points to.
    pub fn write_disk(&self, disk: &Path, scratch: &Path, wanted: &Weak<()>) -> Result<()> {
        let layers = &self.manifest.layers;
        let which = |index: usize| format!("layer {} of {}", index + 1, layers.len());
        let open = |(index, layer): (_, &manifest::Layer)| {
            self.bundle.open(&layer.name, layer.size).context(which(index))
        };
        let blobs = layers.iter().enumerate().map(open).collect::<Result<Vec<_>>>()?;
        let mut flattener =
            flatten::Flattener::new(scratch)?.expecting(blobs.iter().map(bundle::Blob::size).sum());
        for (index, (blob, layer)) in blobs.into_iter().zip(layers).enumerate() {
            flattener.apply(WhileWanted::new(blob, wanted), &layer.diff_id).context(which(index))?;
        }
        let (tree, contents) = flattener.finish()?;
        erofs::write(&tree, &contents, &Target { id: self.id(), disk, scratch, wanted })
    }
}
