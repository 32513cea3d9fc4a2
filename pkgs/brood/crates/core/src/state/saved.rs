//! The files of a guest that was saved: those of a snapshot, and what a sandbox has beside them.
//!
//! | file | holds |
//! |---|---|
//! | `state`, `memory`, `disk` | the machine |
//! | `memory.base`, `memory.diff-N`, `memory.map` | in place of `memory`, the same as [`brood_memory`] lays it out |
//! | `names.json` | the addresses that it had resolved, if any |
//! | `defaults.json` | of a paused sandbox, what its commands inherit |
//! | `volumes.json` | of a paused sandbox, the stamps of its volumes |
//!
//! A sandbox's files are its user's data. They need only a compatible CPU, are never set aside, and are not sealed, so
//! that a copy from a backup works.
//!
//! The base and the diffs are hard links to files that other folders share. The first release looks for `memory` before it
//! resumes, forks, saves or exports a sandbox, so it refuses them all for such a folder.
//!
//! Where only the disk was saved, `state` says so and `memory` is empty. No record repeats this. So it holds wherever
//! the files go, even by way of the first release, which finds the memory unusable and offers to boot from the disk.

use super::defaults::Defaults;
use super::store::link_or_clone;
use crate::error::{Context, Error, Result};
use crate::support::blocking;
use brood_api::{ErrorCode, lenient};
use brood_memory::{MAX_DIFFS, SavedMemory};
use brood_wire::net::Learned;
use brood_wire::worker::SEALED;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

pub const STATE: &str = "state";
pub const MEMORY: &str = "memory";
pub const DISK: &str = "disk";
pub const BASE: &str = "memory.base";
pub const MAP: &str = "memory.map";
/// In the order in which a worker takes their descriptors.
pub const FILES: [&str; 3] = [STATE, MEMORY, DISK];
/// A hard link to the root disk, in a snapshot or in an entry of `kept/`.
pub const ROOT_LINK: &str = "root";
/// The record of a checkpoint, beside its files.
pub const CHECKPOINT_RECORD: &str = "checkpoint.json";
/// In a snapshot, the list of the pages that its clones use.
pub const WORKING_SET: &str = "working-set";
const DEFAULTS: &str = "defaults.json";
const NAMES: &str = "names.json";
/// All of `state` where only the disk was saved. It is more than an empty file, which could also be a damaged one.
const DISK_ONLY: &[u8] = b"brood-snapshot disk-only\n{}\nThis guest was saved without its memory.\n";

pub struct Machine {
    pub state: File,
    pub memory: MemoryFiles,
    pub disk: File,
}

pub struct MemoryFiles {
    pub base: File,
    pub diffs: Vec<File>,
    /// `None` if the base is the whole memory.
    pub map: Option<File>,
}

impl MemoryFiles {
    pub fn read(self) -> Result<SavedMemory> {
        let memory = match &self.map {
            Some(map) => SavedMemory::open_with_diffs(self.base, self.diffs, map),
            None => SavedMemory::open_whole(self.base),
        };
        memory.map_err(|error| Error::new(ErrorCode::BadSnapshot, error))
    }
}

pub fn diff_name(number: usize) -> String {
    format!("memory.diff-{number}")
}

/// Opens the [`FILES`] of a guest whose memory was saved whole.
pub fn open_whole(folder: &Path) -> Result<[File; 3]> {
    let [state, memory, disk] = FILES.map(|name| open_part(folder, name));
    Ok([state?, memory?, disk?])
}

pub fn open_machine(folder: &Path) -> Result<Machine> {
    let state = open_part(folder, STATE)?;
    let memory = match &memory_names(folder)[..] {
        [map, base, diffs @ ..] => MemoryFiles {
            base: open_part(folder, base)?,
            diffs: diffs.iter().map(|name| open_part(folder, name)).collect::<Result<_>>()?,
            map: Some(open_part(folder, map)?),
        },
        _ => MemoryFiles { base: open_part(folder, MEMORY)?, diffs: Vec::new(), map: None },
    };
    Ok(Machine { state, memory, disk: open_part(folder, DISK)? })
}

/// Lists the map, the base and the diffs, or else just the whole memory.
fn memory_names(folder: &Path) -> Vec<String> {
    if !folder.join(MAP).exists() {
        return vec![MEMORY.into()];
    }
    let diffs = (0..MAX_DIFFS).map(diff_name).take_while(|name| folder.join(name).exists());
    [MAP.into(), BASE.into()].into_iter().chain(diffs).collect()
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
    for name in memory_names(from).into_iter().chain([STATE.into(), DISK.into()]) {
        link_or_clone(&from.join(&name), &to.join(&name))?;
    }
    if from.join(NAMES).exists() {
        fs::copy(from.join(NAMES), to.join(NAMES))?;
    }
    Ok(())
}

/// Makes the memory whole if its files hold pages that the guest once had and has since overwritten. One diff over a
/// template's snapshot gives nothing away, if every key may use that template.
pub fn forget_earlier_saves(folder: &Path, is_snapshot_public: bool) -> Result<()> {
    let files = open_machine(folder)?.memory;
    let is_over_snapshot = files.base.metadata()?.modified()? == SEALED;
    if files.map.is_none() || (is_over_snapshot && is_snapshot_public && files.diffs.len() == 1) {
        return Ok(());
    }
    let memory = files.read()?;
    let whole = File::create_new(folder.join(MEMORY))?;
    whole.set_len(memory.base().metadata()?.len())?;
    memory.flatten(|offset, bytes| whole.write_all_at(bytes, offset))?;
    memory_names(folder).iter().try_for_each(|name| Ok(fs::remove_file(folder.join(name))?))
}

/// Like [`link_machine`], for a copy that is to boot.
pub fn link_disk(from: &Path, to: &Path) -> Result<()> {
    link_or_clone(&from.join(DISK), &to.join(DISK))?;
    mark_as_disk_only(to)
}

/// Completes a folder that has a disk and no other part of a machine.
pub fn mark_as_disk_only(folder: &Path) -> Result<()> {
    File::create_new(folder.join(MEMORY))?;
    Ok(File::create_new(folder.join(STATE))?.write_all(DISK_ONLY)?)
}

/// Says whether the guest was saved without its memory, and so has to boot.
pub fn is_disk_only(folder: &Path) -> bool {
    let path = folder.join(STATE);
    // A real state can be large, so the length is compared first.
    path.metadata().is_ok_and(|about| about.len() == DISK_ONLY.len() as u64)
        && fs::read(path).is_ok_and(|state| state == DISK_ONLY)
}

/// Leaves only the disk to boot from, and only for an owner who agrees to lose the memory.
pub fn spoil_memory(folder: &Path) -> std::io::Result<()> {
    if is_disk_only(folder) {
        return Ok(());
    }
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
