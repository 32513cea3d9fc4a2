//! The files of a guest that was saved: those of a snapshot, and what a sandbox has beside them.
//!
//! | file | holds |
//! |---|---|
//! | `state`, `memory`, `disk` | the machine |
//! | `names.json` | the addresses that it had resolved, if any |
//! | `defaults.json` | of a paused sandbox, what its commands inherit |
//! | `volumes.json` | of a paused sandbox, the stamps of its volumes |
//!
//! A sandbox's files are its user's data. They need only a compatible CPU, are never set aside, and are not sealed, so
//! that a copy from a backup works.

use super::defaults::Defaults;
use super::store::link_or_clone;
use crate::error::{Context, Error, Result};
use crate::support::blocking;
use brood_api::{ErrorCode, lenient};
use brood_wire::net::Learned;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

pub const STATE: &str = "state";
pub const MEMORY: &str = "memory";
pub const DISK: &str = "disk";
/// In the order in which a worker takes their descriptors.
pub const FILES: [&str; 3] = [STATE, MEMORY, DISK];
/// A hard link to the root disk, in a snapshot or in an entry of `kept/`.
pub const ROOT_LINK: &str = "root";
const DEFAULTS: &str = "defaults.json";
const NAMES: &str = "names.json";

/// Opens the [`FILES`].
pub fn open_machine(folder: &Path) -> Result<[File; 3]> {
    let [state, memory, disk] = FILES.map(|name| open_part(folder, name));
    Ok([state?, memory?, disk?])
}

fn open_part(folder: &Path, name: &str) -> Result<File> {
    File::open(folder.join(name)).map_err(|error| {
        // Running out of descriptors, say, is no reason to discard a snapshot.
        let is_missing = error.kind() == ErrorKind::NotFound;
        let code = if is_missing { ErrorCode::BadSnapshot } else { ErrorCode::Internal };
        Error::new(code, format!("its {name} file: {error}"))
    })
}

pub fn open_disk(folder: &Path) -> Result<File> {
    File::open(folder.join(DISK)).context("cannot open its saved disk")
}

/// Gives another folder all that a copy of the guest needs.
pub fn link_machine(from: &Path, to: &Path) -> Result<()> {
    // Opening them first gives a missing file its usual error.
    open_machine(from)?;
    for name in FILES {
        link_or_clone(&from.join(name), &to.join(name))?;
    }
    if from.join(NAMES).exists() {
        fs::copy(from.join(NAMES), to.join(NAMES))?;
    }
    Ok(())
}

/// Leaves only the disk to boot from.
pub fn spoil_memory(folder: &Path) -> std::io::Result<()> {
    match fs::remove_file(folder.join(STATE)) {
        Ok(()) => File::open(folder)?.sync_all(),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}

pub fn is_memory_spoilt(folder: &Path) -> bool {
    folder.exists() && !folder.join(STATE).exists()
}

/// `None` if the guest had resolved no name.
pub fn read_names_json(folder: &Path) -> Option<String> {
    fs::read_to_string(folder.join(NAMES)).ok()
}

pub fn write_names_json(folder: &Path, json: &str) -> Result<()> {
    Ok(fs::write(folder.join(NAMES), json)?)
}

pub fn read_names(folder: &Path) -> Result<Option<Vec<Learned>>> {
    let Ok(json) = fs::read(folder.join(NAMES)) else { return Ok(None) };
    serde_json::from_slice(&json).map_err(|error| Error::new(ErrorCode::BadSnapshot, error).context(NAMES))
}

pub async fn write_defaults(folder: &Path, defaults: &Defaults) -> Result<()> {
    let path = folder.join(DEFAULTS);
    let json = serde_json::to_vec(defaults)?;
    blocking(move || Ok(fs::write(path, json)?)).await
}

pub async fn read_defaults(folder: &Path) -> Result<Defaults> {
    let path = folder.join(DEFAULTS);
    let read = blocking(move || Ok(lenient::from_slice(&fs::read(path)?)?)).await;
    read.with_context(|| format!("cannot read {DEFAULTS} in {}", folder.display()))
}
