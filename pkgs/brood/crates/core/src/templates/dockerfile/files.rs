//! The files that a step starts from, or copies from.

use super::steps::Cached;
use crate::error::{Context, Result};
use crate::state::store::Artifact;
use crate::support::random_hex;
use crate::templates::images::{self, Finder};
use brood_api::ErrorCode;
use brood_image::Target;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

/// A root disk, and what steps have written over it.
#[derive(Clone)]
pub struct Files {
    pub image_id: String,
    pub root: Arc<Artifact>,
    pub step: Option<Arc<Cached>>,
}

impl Files {
    pub fn written_bytes(&self) -> Result<u64> {
        let Some(step) = &self.step else { return Ok(0) };
        Ok(step.disk.path.metadata()?.blocks() * 512)
    }

    pub fn bytes(&self) -> Result<u64> {
        Ok(self.root.path.metadata()?.len() + self.written_bytes()?)
    }
}

pub fn hold(finder: &Finder, image_id: &str) -> Files {
    Files { image_id: image_id.into(), root: finder.launcher.host.store.image(image_id), step: None }
}

/// Makes a root disk of a context, and also returns the hash of its files.
pub async fn unpack(finder: &Finder<'_>, tar: Option<&File>) -> Result<(Files, String)> {
    let files = hold(finder, &random_hex::<32>());
    let tar = tar.map(File::try_clone).transpose()?;
    if let Some(tar) = &tar {
        // The files take room twice: as the tar's contents set aside, and as the disk.
        finder.launcher.host.capacity.check_disk_for((2 * tar.metadata()?.len()) >> 20)?;
    }
    let write = move |target: Target| {
        let written = target.write_context(tar.as_ref()).context("cannot use the context");
        written.map_err(|error| images::blame(ErrorCode::BadRequest, error))
    };
    let hash = images::write_root(&files.image_id, &finder.launcher.host.store, write).await?;
    Ok((files, hash.context("the context's disk has a name that is taken")?))
}
