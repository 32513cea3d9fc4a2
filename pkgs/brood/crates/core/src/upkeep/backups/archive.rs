//! A backup as a tree of files, and as a stream in the [`crate::sandbox::transfer::format`].
//!
//! | path | |
//! |---|---|
//! | `entries/NAME/FILE` | a paused sandbox or a template, as [`crate::state::kept`] has it but without its root disk |
//! | `roots/ID` | each root disk, once |
//! | `volumes/NAME` | |
//!
//! The manifest has the keys. An empty file with an empty name ends the stream.

use crate::error::{Error, Result};
use crate::refuse;
use crate::sandbox::transfer::format::{Reader, StreamKind, Writer};
use crate::state::store::names_in;
use brood_api::{ApiKey, lenient};
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::io::{BufRead, Write};
use std::path::Path;

pub const ENTRIES: &str = "entries";
pub const ROOTS: &str = "roots";
pub const VOLUMES: &str = "volumes";

const MAX_FILES: usize = 1_000_000;
const MAX_FILE_BYTES: u64 = 1 << 40;
/// An entry's JSON files are read into memory, so they have a lower limit.
const MAX_JSON_BYTES: u64 = 16 << 20;

/// Later releases read it, so new fields need defaults.
#[derive(Serialize, Deserialize)]
pub struct Manifest {
    /// Each key comes after the hash of its secret. Declared ones are there only to say whose their belongings are.
    pub keys: Vec<(String, ApiKey)>,
}

pub fn write(out: &mut dyn Write, manifest: &Manifest, tree: &Path) -> Result<()> {
    let mut folders = vec![ROOTS.to_owned(), VOLUMES.to_owned()];
    folders.extend(names_in(&tree.join(ENTRIES))?.into_iter().map(|name| format!("{ENTRIES}/{name}")));
    let mut writer = Writer::new(out, StreamKind::Backup, &serde_json::to_string(manifest)?)?;
    for folder in folders {
        for name in names_in(&tree.join(&folder))? {
            let path = format!("{folder}/{name}");
            writer.name(&path)?;
            writer.file(&File::open(tree.join(&path))?)?;
            // A volume's copy takes more room the longer it stays.
            fs::remove_file(tree.join(&path))?;
        }
    }
    writer.name("")?;
    writer.file(&tempfile::tempfile_in(tree)?)
}

/// Unpacks a backup into an empty folder. `check_room` is called before each piece is written.
pub fn read(source: &mut dyn BufRead, tree: &Path, check_room: impl Fn() -> Result<()>) -> Result<Manifest> {
    let (mut reader, manifest) = Reader::new(source, StreamKind::Backup)?;
    for _ in 0..MAX_FILES {
        let name = reader.name()?;
        if name.is_empty() {
            reader.file(&tempfile::tempfile_in(tree)?, 0, |_, _| Ok(()))?;
            reader.finish()?;
            return lenient::from_slice(&manifest)
                .map_err(|error| Error::bad_request(format!("its manifest: {error}")));
        }
        let path = tree.join(&name);
        if !is_in_layout(&name) || path.exists() {
            refuse!(BadRequest, "it is corrupt: it has a file {name:?}");
        }
        check_room()?;
        fs::create_dir_all(path.parent().unwrap_or(tree))?;
        let file = File::create_new(path)?;
        let limit = if name.ends_with(".json") && name.starts_with(ENTRIES) {
            MAX_JSON_BYTES
        } else {
            MAX_FILE_BYTES
        };
        reader.file(&file, limit, |_, _| check_room())?;
        file.sync_all()?;
    }
    refuse!(BadRequest, "it has over {MAX_FILES} files")
}

fn is_in_layout(path: &str) -> bool {
    match path.split('/').collect::<Vec<_>>()[..] {
        [ROOTS | VOLUMES, name] => is_plain_name(name),
        [ENTRIES, entry, name] => is_plain_name(entry) && is_plain_name(name),
        _ => false,
    }
}

/// Says whether the name is that of a file within its folder.
pub fn is_plain_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-@".contains(c);
    (1..=200).contains(&name.len()) && !name.starts_with('.') && name.chars().all(is_plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn backup_of(files: &[(&str, &str)]) -> Vec<u8> {
        let tree = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = tree.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let mut bytes = Vec::new();
        write(&mut bytes, &Manifest { keys: Vec::new() }, tree.path()).unwrap();
        bytes
    }

    fn unpack(mut bytes: &[u8]) -> Result<tempfile::TempDir> {
        let tree = tempfile::tempdir()?;
        read(&mut bytes, tree.path(), || Ok(()))?;
        Ok(tree)
    }

    #[test]
    fn a_tree_comes_back_whole_and_every_cut_or_changed_byte_is_noticed() {
        let files = [("volumes/v@ann", "data"), ("entries/a-1/state", "state")];
        let whole = backup_of(&files);
        let tree = unpack(&whole).unwrap();
        for (name, text) in files {
            assert_eq!(fs::read_to_string(tree.path().join(name)).unwrap(), text);
        }
        for at in 0..whole.len() {
            let mut changed = whole.clone();
            changed[at] ^= 0x01;
            for bytes in [&whole[..at], &changed] {
                assert!(unpack(bytes).unwrap_err().code == brood_api::ErrorCode::BadRequest, "{at}");
            }
        }
    }

    #[test]
    fn no_name_leads_out_of_the_tree() {
        for name in ["/etc/passwd", "roots/..", "entries/../x", "volumes/a/b", "state.db", "roots/"] {
            assert!(!is_in_layout(name), "{name}");
        }
    }
}
