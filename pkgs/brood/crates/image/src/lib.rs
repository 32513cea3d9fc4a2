//! Turns a container image into a read-only root disk.
//!
//! Layers are flattened in memory, with file contents set aside in one unnamed file, and the result
//! streams into `mkfs.erofs`. No path from an image is ever opened or created on the host.

mod bundle;
mod erofs;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod layer;
mod manifest;
#[cfg(test)]
mod tests;
mod tree;

pub use bundle::Unreadable;
pub use erofs::{Unavailable, check_disk};
pub use manifest::Config;

use anyhow::{Context, Result};
use brood_proto::reference::{Reference, Transport};
use bundle::Bundle;
use manifest::Manifest;
use std::fs::File;
use std::path::Path;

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
            _ => Self::open_archive(bundle::open_file(&reference.path)?, tag, scratch),
        }
    }

    /// Takes either kind of archive, compressed or not.
    pub fn open_archive(file: File, tag: Option<&str>, scratch: &Path) -> Result<Self> {
        Self::read(Bundle::archive(file, scratch)?, tag)
    }

    /// An image of no layers, as Docker's `scratch` is.
    pub fn empty() -> Self {
        let manifest = Manifest { id: "0".repeat(64), config: Config::default(), layers: Vec::new() };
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

    /// Writes the root file system to `disk` as EROFS. The same image gives the same bytes.
    pub fn write_disk(&self, disk: &Path, scratch: &Path) -> Result<()> {
        let mut flattener = layer::Flattener::new(scratch)?;
        let count = self.manifest.layers.len();
        for (number, layer) in (1..).zip(&self.manifest.layers) {
            (self.bundle.open(&layer.name, layer.size))
                .and_then(|blob| flattener.apply(blob, &layer.diff_id))
                .with_context(|| format!("layer {number} of {count}"))?;
        }
        let (tree, contents) = flattener.finish()?;
        erofs::write(&tree, &contents, self.id(), disk, scratch)
    }
}
