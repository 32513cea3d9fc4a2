//! Bringing a VM up from a template.

use super::template::Template;
use crate::error::{Context, Error, Result};
use crate::refuse;
use crate::state::saved::{self, FILES, ROOT_LINK};
use crate::state::store::is_same_file;
use crate::vm::{Launcher, Start, Worker};
use brood_api::{EndCause, ErrorCode, Network};
use brood_wire::worker::{Call, Phases, SEALED};
use std::fs::File;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

/// A restore that times out may only show a busy host. After this many in a row, the snapshot is blamed.
const MAX_STRIKES: u32 = 3;

/// Also returns the guest's writable disk.
pub async fn boot(
    launcher: &Launcher,
    worker: &Worker,
    template: &Template,
    network: &Network,
) -> Result<(Phases, File)> {
    let disk = match template.spec.saved {
        Some(_) => saved::open_disk(&template.snapshot.path)?,
        None => File::open(&template.empty_disk.path).context("its empty disk is missing; build it again")?,
    };
    let start = Start::Boot { files: &template.boot_files, kernel: template.spec.kernel.as_deref(), disk };
    let booted = launcher.bring_up(worker, network, template.image.open_image()?, start).await?;
    Ok((booted.phases, booted.disk.context("a booted guest has a disk")?))
}

/// A snapshot that turns out to be unusable is set aside, so that the next attempt makes it again.
pub async fn restore(
    launcher: &Launcher,
    worker: &Worker,
    template: &Template,
    network: &Network,
) -> Result<Phases> {
    // Only a pool comes here with such a template, since a create takes the cold rung.
    if template.is_disk_only() {
        return Ok(boot(launcher, worker, template, network).await?.0);
    }
    let root = template.image.open_image()?;
    // A guest whose working set is missing or damaged only takes more page faults.
    if let Ok(working_set) = File::open(template.working_set_path()) {
        worker.tell(Call::UseWorkingSet, vec![working_set]);
    }
    let snapshot = &template.snapshot;
    if template.spec.saved.is_some() {
        let loaded = load_and_run(launcher, worker, network, root, &snapshot.path).await;
        return loaded.context("the template's saved memory is unusable");
    }
    let generation = snapshot.generation();
    let restored: Result<Phases> = async {
        let files = open_snapshot(template)?;
        let phases = match template.spec.startup {
            Some(_) => load_and_run(launcher, worker, network, root, &snapshot.path).await?,
            None => launcher.bring_up(worker, network, root, Start::Restore(files)).await?.phases,
        };
        snapshot.strikes.store(0, Relaxed);
        Ok(phases)
    }
    .await;
    match restored {
        Err(error) if is_snapshot_to_blame(&error, worker, template) => {
            let error =
                Error::new(ErrorCode::BadSnapshot, error.context("the template's snapshot is unusable"));
            if snapshot.set_aside(generation, error.to_string()) {
                launcher.host.events.snapshot_set_aside(&template.name, &error.to_string());
            }
            Err(error)
        }
        restored => restored,
    }
}

/// Rot inside the memory file shows only when the guest trips over it. A restore that timed out counts as a strike.
fn is_snapshot_to_blame(error: &Error, worker: &Worker, template: &Template) -> bool {
    match (error.code, worker.ending()) {
        (ErrorCode::BadSnapshot, _) => true,
        (_, Some(ending)) => matches!(ending.cause, EndCause::Panicked | EndCause::Failed),
        (ErrorCode::GuestFailed, None) => template.snapshot.strikes.fetch_add(1, Relaxed) + 1 >= MAX_STRIKES,
        (_, None) => false,
    }
}

/// Brings up a guest that was saved with its commands, and has no volumes.
pub(super) async fn load_and_run(
    launcher: &Launcher,
    worker: &Worker,
    network: &Network,
    root: File,
    folder: &Path,
) -> Result<Phases> {
    let loaded = launcher.bring_up(worker, network, root, Start::Load { folder, volumes: &[] }).await?;
    let started = launcher.let_run(worker).await?;
    Ok(Phases { vmm_setup: loaded.phases.vmm_setup, ..started })
}

/// Opens the state, memory and disk, and checks that nothing has changed under them.
fn open_snapshot(template: &Template) -> Result<[File; 3]> {
    let files = saved::open_whole(&template.snapshot.path)?;
    // The state has a checksum instead.
    for (name, file) in FILES.iter().zip(&files).skip(1) {
        if file.metadata()?.modified()? != SEALED {
            refuse!(BadSnapshot, "its {name} file has been truncated or overwritten");
        }
    }
    if !has_current_root(template) {
        refuse!(BadSnapshot, "the root disk has been made again since");
    }
    Ok(files)
}

/// The guest's page cache describes the very file that it booted from, which another version of
/// `mkfs.erofs` may lay out differently. So a snapshot holds a hard link to that file.
pub(super) fn has_current_root(template: &Template) -> bool {
    is_same_file(&template.snapshot.path.join(ROOT_LINK), &template.image.path)
}
