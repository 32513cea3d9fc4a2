//! The slow work of taking a checkpoint, of removing some, and of preparing a rollback.

use super::model::{Profile, Sandbox};
use super::parts::Sandboxes;
use super::view::Guest;
use crate::error::{Context, Error, Result};
use crate::host::quotas::{Amounts, Intent};
use crate::refuse;
use crate::state::checkpoints::{Checkpoints, files};
use crate::state::record::check_supported;
use crate::state::store::Artifact;
use crate::state::{saved, stamps};
use crate::support::blocking;
use crate::vm::{Start, Urgency, saving};
use brood_api::{ErrorCode, Network};
use std::path::Path;
use std::sync::Arc;
use tempfile::TempDir;

/// Saves the guest into a folder of its own, and lets it go on.
pub async fn capture(shared: &Sandboxes, guest: Guest, profile: &Profile) -> Result<TempDir> {
    let Sandboxes { host, launcher, ledger, .. } = shared;
    check_supported(&profile.requires)?;
    ledger.check_may_save(profile.owner.as_deref())?;
    host.capacity.check_disk_for(profile.shape.memory_mib.into())?;
    let defaults = guest.defaults(launcher).await?;
    let draft = host.store.staging()?;
    drop(saving::save_into(launcher, &guest.worker, &profile.id, draft.path()).await?);
    saved::write_defaults(draft.path(), &defaults).await?;
    Ok(draft)
}

/// Makes `draft` the newest of `checkpoints`, and returns them with their sizes.
pub async fn publish(
    shared: &Sandboxes,
    profile: Arc<Profile>,
    checkpoints: Checkpoints,
    draft: TempDir,
) -> Result<Checkpoints> {
    let Sandboxes { host, ledger, .. } = shared;
    let measuring = {
        let store = host.store.clone();
        let profile = profile.clone();
        let draft = draft.path().to_owned();
        blocking(move || {
            stamps::write_into(&draft, &profile.volumes, &store)?;
            Ok(files::measure_with_draft(&store, &profile.id, checkpoints, &draft))
        })
    };
    let checkpoints = measuring.await?;
    let growth_mib = checkpoints.bytes().saturating_sub(profile.checkpoints.bytes()).div_ceil(1 << 20);
    let _reserved = ledger.reserve(Intent::new(profile.owner.as_deref(), Amounts::storage(growth_mib)))?;
    // A create does not wait for its row, and after a power cut only that leads to the checkpoints.
    if profile.checkpoints.is_empty() && !host.db.has_sandbox(profile.id.clone()).await? {
        refuse!(Internal, "the database has not stored the sandbox {}", profile.id);
    }
    let store = host.store.clone();
    blocking(move || {
        let newest = checkpoints.last().context("there is no checkpoint to store")?;
        files::publish(&store, &profile.id, newest, draft.path())?;
        Ok(checkpoints)
    })
    .await
}

/// Returns the rest with their new sizes.
pub async fn remove(
    shared: &Sandboxes,
    sandbox_id: &str,
    ids: Vec<String>,
    rest: Checkpoints,
) -> Result<Checkpoints> {
    let store = shared.host.store.clone();
    let sandbox_id = sandbox_id.to_owned();
    blocking(move || {
        files::delete(&store, &sandbox_id, &ids)?;
        files::sync_deletions(&store, &sandbox_id)?;
        Ok(files::measure(&store, &sandbox_id, rest))
    })
    .await
}

pub struct Prepared {
    /// The name of the checkpoint's files in `saved/`.
    pub name: String,
    pub files: Arc<Artifact>,
    /// The checkpoints that are to stay, with their new sizes.
    pub rest: Checkpoints,
}

/// Does all of a rollback that can fail without a loss. The sandbox itself is not touched.
pub async fn prepare_rollback(
    shared: &Sandboxes,
    sandbox: &Sandbox,
    checkpoint: &str,
    rest: Checkpoints,
) -> Result<Prepared> {
    let host = &shared.host;
    let profile = &sandbox.profile;
    host.capacity.check_open()?;
    check_supported(&profile.requires)?;
    let folder = files::folder(&host.store, &profile.id, checkpoint);
    try_loading(shared, profile, &folder).await.map_err(|error| match error.code {
        ErrorCode::BadSnapshot | ErrorCode::GuestFailed => Error::new(
            ErrorCode::CannotRestore,
            format!("its checkpoint {checkpoint} cannot be restored: {error}"),
        ),
        _ => error,
    })?;
    let (name, files) = host.keeper.publish_links(folder, &profile.id).await?;
    let store = host.store.clone();
    let sandbox_id = profile.id.clone();
    let rest = blocking(move || Ok(files::measure(&store, &sandbox_id, rest))).await?;
    Ok(Prepared { name, files, rest })
}

/// Loads the files into a worker that is killed before its guest runs. Only a worker can tell whether they are whole
/// and fit this CPU, and the sandbox's next one needs the id that its present one still has.
async fn try_loading(shared: &Sandboxes, profile: &Profile, folder: &Path) -> Result<()> {
    let Sandboxes { host, launcher, .. } = shared;
    saved::read_defaults(folder).await?;
    stamps::check_unchanged(folder, &profile.volumes, &host.store)?;
    let volumes = &shared.volumes.open(&profile.volumes).await?;
    let root = host.store.image(&profile.image_id).open_image()?;
    let (worker, _) = launcher.blank(profile.shape, Urgency::Request).await?;
    launcher.bring_up(&worker, &Network::default(), root, Start::Load { folder, volumes }).await.map(drop)
}
