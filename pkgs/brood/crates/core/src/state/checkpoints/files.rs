//! Writing, finding and deleting the folders of checkpoints. All of it blocks.

use super::list::{Checkpoint, Checkpoints};
use super::room::bytes_added;
use crate::error::{Context, Result};
use crate::state::saved::CHECKPOINT_RECORD;
use crate::state::store::{Store, ensure_folder, names_in};
use brood_api::lenient;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

pub fn folder(store: &Store, sandbox_id: &str, id: &str) -> PathBuf {
    store.checkpoints().join(sandbox_id).join(id)
}

/// Returns the folder of the checkpoint whose files have this name in `saved/`, if there is one.
pub fn by_saved_name(store: &Store, name: &str) -> Option<PathBuf> {
    let (sandbox_id, id) = name.rsplit_once('-')?;
    Some(folder(store, sandbox_id, id)).filter(|folder| folder.is_dir())
}

/// Returns the id of the sandbox that the files with this name in `saved/` were saved from, if it has checkpoints.
pub fn sandbox_of(store: &Store, name: &str) -> Result<Option<String>> {
    Ok(sandbox_ids(store)?.into_iter().find(|id| name.starts_with(&format!("{id}-"))))
}

/// Lists the sandboxes that have a folder.
pub fn sandbox_ids(store: &Store) -> Result<Vec<String>> {
    names_in(&store.checkpoints())
}

/// Reads a sandbox's checkpoints. One whose record cannot be read is left out, and stays until the sandbox goes.
pub fn read_all(store: &Store, sandbox_id: &str) -> Checkpoints {
    let warn =
        |error: &_| tracing::warn!(id = sandbox_id, "cannot read a checkpoint of {sandbox_id}: {error}");
    let ids = names_in(&store.checkpoints().join(sandbox_id)).inspect_err(warn).unwrap_or_default();
    let read = |id: String| -> Result<Checkpoint> {
        let path = folder(store, sandbox_id, &id).join(CHECKPOINT_RECORD);
        let json = fs::read(&path).with_context(|| path.display())?;
        Ok(Checkpoint { id, ..lenient::from_slice(&json).with_context(|| path.display())? })
    };
    let found = ids.into_iter().filter_map(|id| read(id).inspect_err(warn).ok()).collect();
    measure(store, sandbox_id, found)
}

/// Measures again each checkpoint that now follows another than it did.
pub fn measure(store: &Store, sandbox_id: &str, mut checkpoints: Checkpoints) -> Checkpoints {
    let mut previous = None;
    for checkpoint in &mut checkpoints.0 {
        if checkpoint.measured_after != previous {
            measure_one(store, sandbox_id, checkpoint, &folder(store, sandbox_id, &checkpoint.id), previous);
        }
        previous = Some(checkpoint.id.clone());
    }
    checkpoints
}

/// Like [`measure`], where the files of the newest are still in `draft`.
pub fn measure_with_draft(
    store: &Store,
    sandbox_id: &str,
    mut checkpoints: Checkpoints,
    draft: &Path,
) -> Checkpoints {
    let Some(mut newest) = checkpoints.0.pop() else { return checkpoints };
    let mut checkpoints = measure(store, sandbox_id, checkpoints);
    let previous = checkpoints.last().map(|checkpoint| checkpoint.id.clone());
    measure_one(store, sandbox_id, &mut newest, draft, previous);
    checkpoints.0.push(newest);
    checkpoints
}

fn measure_one(
    store: &Store,
    sandbox_id: &str,
    checkpoint: &mut Checkpoint,
    files: &Path,
    previous: Option<String>,
) {
    let previous_files = previous.as_ref().map(|id| folder(store, sandbox_id, id));
    checkpoint.bytes = bytes_added(files, previous_files.as_deref());
    checkpoint.measured_after = previous;
}

/// Makes the saved guest in `draft` a checkpoint that would survive a power cut.
pub fn publish(store: &Store, sandbox_id: &str, checkpoint: &Checkpoint, draft: &Path) -> Result<()> {
    fs::write(draft.join(CHECKPOINT_RECORD), serde_json::to_vec(checkpoint)?)?;
    let of_sandbox = store.checkpoints().join(sandbox_id);
    ensure_folder(&store.checkpoints())?;
    ensure_folder(&of_sandbox)?;
    store.sync_folder(draft)?;
    let path = of_sandbox.join(&checkpoint.id);
    fs::rename(draft, &path)?;
    let sync_names = || {
        File::open(&of_sandbox)?.sync_all()?;
        let is_first = checkpoint.measured_after.is_none();
        if is_first { File::open(store.checkpoints())?.sync_all() } else { Ok(()) }
    };
    Ok(sync_names().inspect_err(|_| _ = store.delete(&path))?)
}

/// Deletes these checkpoints in their order. A power cut can bring them back until [`sync_deletions`].
pub fn delete(store: &Store, sandbox_id: &str, ids: &[String]) -> Result<()> {
    let folders = ids.iter().map(|id| folder(store, sandbox_id, id));
    folders.filter(|folder| folder.exists()).try_for_each(|folder| store.delete(&folder))
}

pub fn sync_deletions(store: &Store, sandbox_id: &str) -> Result<()> {
    Ok(File::open(store.checkpoints().join(sandbox_id))?.sync_all()?)
}

/// Deletes all that a sandbox has. After a failure, the next daemon tries again.
pub fn delete_all(store: &Store, sandbox_id: &str) {
    let of_sandbox = store.checkpoints().join(sandbox_id);
    if of_sandbox.exists()
        && let Err(error) = store.delete(&of_sandbox)
    {
        tracing::warn!(id = sandbox_id, "cannot remove the checkpoints of {sandbox_id}: {error}");
    }
}
