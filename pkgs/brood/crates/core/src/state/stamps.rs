//! Keeping saved memory from running over a volume that has changed since.
//!
//! The guest's kernel holds parts of a mounted volume in its memory, and would write them over what is there now. So a
//! paused sandbox's `volumes.json` has a stamp for each of its volumes: a hash of the superblock. That changes with
//! each mount for writing, and survives a copy of the file.

use crate::error::Result;
use crate::refuse;
use crate::state::record::Record;
use crate::state::store::{ArtifactKind, Store};
use crate::state::{saved, volumes};
use brood_api::Mount;
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

const FILE: &str = "volumes.json";
const SUPERBLOCK_OFFSET: u64 = 1024;

/// Returns a volume's stamp, or `None` if the volume is gone.
fn of_volume(path: &Path) -> Result<Option<String>> {
    let volume = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        volume => volume?,
    };
    let mut superblock = [0; 1024];
    volume.read_exact_at(&mut superblock, SUPERBLOCK_OFFSET)?;
    Ok(Some(hex::encode(Sha256::digest(superblock))))
}

fn of_mounts(mounts: &[Mount], store: &Store) -> Result<BTreeMap<String, Option<String>>> {
    let mut stamps = BTreeMap::new();
    for mount in mounts {
        let path = volumes::path_in(store.root(), &mount.volume);
        stamps.insert(mount.volume.clone(), of_volume(&path)?);
    }
    Ok(stamps)
}

/// Returns the folder of a sandbox's saved files, unless it has none or has no volumes.
fn folder_to_stamp(record: &Record, store: &Store) -> Option<PathBuf> {
    if record.sandbox.volumes.is_empty() {
        return None;
    }
    let name = record.saved.as_ref()?;
    Some(store.folder(ArtifactKind::Saved).join(name))
}

/// Writes the stamps of a sandbox that is paused, and has held its volumes ever since.
pub fn note(record: &Record, store: &Store) -> Result<()> {
    let Some(folder) = folder_to_stamp(record, store) else { return Ok(()) };
    let path = folder.join(FILE);
    if !path.exists() {
        let mut draft = tempfile::NamedTempFile::new_in(store.scratch())?;
        draft.write_all(&serde_json::to_vec(&of_mounts(&record.sandbox.volumes, store)?)?)?;
        draft.as_file().sync_all()?;
        draft.persist(path)?;
    }
    Ok(())
}

/// Writes the stamps of a checkpoint into its folder, which has yet to be synced.
pub fn write_into(folder: &Path, mounts: &[Mount], store: &Store) -> Result<()> {
    if !mounts.is_empty() {
        fs::write(folder.join(FILE), serde_json::to_vec(&of_mounts(mounts, store)?)?)?;
    }
    Ok(())
}

/// Refuses the memory of a checkpoint if one of its volumes has changed.
pub fn check_unchanged(folder: &Path, mounts: &[Mount], store: &Store) -> Result<()> {
    if has_changed(folder, mounts, store)? {
        refuse!(BadSnapshot, "a volume of it has changed since");
    }
    Ok(())
}

fn has_changed(folder: &Path, mounts: &[Mount], store: &Store) -> Result<bool> {
    Ok(match fs::read(folder.join(FILE)) {
        Err(error) if error.kind() == ErrorKind::NotFound => false,
        noted => serde_json::from_slice(&noted?).ok() != Some(of_mounts(mounts, store)?),
    })
}

/// Leaves a paused sandbox only its disk if a volume has changed. Then no release can restore its memory.
pub fn spoil_memory_if_stale(record: &Record, store: &Store) -> Result<()> {
    let Some(folder) = folder_to_stamp(record, store) else { return Ok(()) };
    let has_changed = has_changed(&folder, &record.sandbox.volumes, store)?;
    let has_written_since = record.sandbox.interrupted && record.writes_to_volumes();
    if has_changed || has_written_since {
        saved::spoil_memory(&folder)?;
    }
    Ok(())
}

/// Refuses the saved memory of a paused sandbox if one of its volumes has changed.
pub fn check_memory(record: &Record, store: &Store) -> Result<()> {
    spoil_memory_if_stale(record, store)?;
    let Some(folder) = folder_to_stamp(record, store) else { return Ok(()) };
    if saved::is_memory_spoilt(&folder) {
        refuse!(BadSnapshot, "a volume of it has changed since it was paused");
    }
    Ok(())
}
