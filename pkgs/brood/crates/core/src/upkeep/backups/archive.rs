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

/// The tests have a limit that they can reach quickly.
const MAX_FILES: usize = if cfg!(test) { 4 } else { 1_000_000 };
const MAX_FILE_BYTES: u64 = 1 << 40;
/// An entry's JSON files are read into memory, so they have a lower limit.
const MAX_JSON_BYTES: u64 = 16 << 20;

/// Later releases read it, so new fields need defaults.
#[derive(Serialize, Deserialize)]
pub struct Manifest {
    /// Each key comes after the hash of its secret. Declared ones are there only to say whose their belongings are.
    pub keys: Vec<(String, ApiKey)>,
}

/// Lists the paths of a tree's files. It refuses a tree that [`read`] would not take back.
pub fn list(tree: &Path) -> Result<Vec<String>> {
    let mut folders = vec![ROOTS.to_owned(), VOLUMES.to_owned()];
    folders.extend(names_in(&tree.join(ENTRIES))?.into_iter().map(|name| format!("{ENTRIES}/{name}")));
    let mut paths = Vec::new();
    for folder in folders {
        let names = names_in(&tree.join(&folder))?;
        paths.extend(names.iter().map(|name| format!("{folder}/{name}")));
    }
    if paths.len() > MAX_FILES {
        refuse!(
            TooLarge,
            "the backup would be over the limit of {MAX_FILES} files; remove some paused sandboxes"
        );
    }
    for path in &paths {
        let limit = size_limit(path);
        if fs::metadata(tree.join(path))?.len() > limit {
            refuse!(TooLarge, "the backup's file {path} would be over its limit of {limit} bytes");
        }
    }
    Ok(paths)
}

/// Packs the files that [`list`] found, and removes each from the tree.
pub fn write(out: &mut dyn Write, manifest: &Manifest, tree: &Path, paths: &[String]) -> Result<()> {
    let mut writer = Writer::new(out, StreamKind::Backup, &serde_json::to_string(manifest)?)?;
    for path in paths {
        writer.name(path)?;
        writer.file(&File::open(tree.join(path))?)?;
        // A volume's copy takes more room the longer it stays.
        fs::remove_file(tree.join(path))?;
    }
    writer.name("")?;
    writer.file(&tempfile::tempfile_in(tree)?)
}

/// Unpacks a backup into an empty folder. `check_room` is called before each piece is written.
pub fn read(source: &mut dyn BufRead, tree: &Path, check_room: impl Fn() -> Result<()>) -> Result<Manifest> {
    let (mut reader, manifest) = Reader::new(source, StreamKind::Backup)?;
    // One more pass reads the empty file that ends the stream.
    for _ in 0..=MAX_FILES {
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
        reader.file(&file, size_limit(&name), |_, _| check_room())?;
        file.sync_all()?;
    }
    refuse!(BadRequest, "it has over {MAX_FILES} files")
}

fn size_limit(path: &str) -> u64 {
    if path.starts_with(ENTRIES) && path.ends_with(".json") { MAX_JSON_BYTES } else { MAX_FILE_BYTES }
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

    fn tree_of(files: &[(&str, &str)]) -> tempfile::TempDir {
        let tree = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = tree.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        tree
    }

    fn pack(tree: &Path, paths: &[String]) -> Vec<u8> {
        let mut bytes = Vec::new();
        write(&mut bytes, &Manifest { keys: Vec::new() }, tree, paths).unwrap();
        bytes
    }

    fn backup_of(files: &[(&str, &str)]) -> Vec<u8> {
        let tree = tree_of(files);
        pack(tree.path(), &list(tree.path()).unwrap())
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
    fn a_backup_and_a_restore_refuse_the_same_number_of_files() {
        let paths: Vec<_> = (0..=MAX_FILES).map(|number| format!("volumes/v{number}")).collect();
        let files: Vec<_> = paths.iter().map(|path| (path.as_str(), "data")).collect();
        let restored = unpack(&backup_of(&files[..MAX_FILES])).unwrap();
        assert_eq!(list(restored.path()).unwrap().len(), MAX_FILES);

        let too_full = tree_of(&files);
        assert!(list(too_full.path()).unwrap_err().to_string().contains("over the limit of 4 files"));
        let refusal = unpack(&pack(too_full.path(), &paths)).unwrap_err();
        assert!(refusal.to_string().contains("over 4 files"));
    }

    #[test]
    fn a_record_that_is_too_large_to_restore_is_named_in_place_of_a_backup() {
        let path = "entries/a-1/template.json";
        let tree = tree_of(&[(path, "")]);
        let record = File::options().write(true).open(tree.path().join(path)).unwrap();
        record.set_len(MAX_JSON_BYTES).unwrap();
        assert_eq!(list(tree.path()).unwrap(), [path]);
        record.set_len(MAX_JSON_BYTES + 1).unwrap();
        assert!(list(tree.path()).unwrap_err().to_string().contains(path));
    }

    #[test]
    fn no_name_leads_out_of_the_tree() {
        for name in ["/etc/passwd", "roots/..", "entries/../x", "volumes/a/b", "state.db", "roots/"] {
            assert!(!is_in_layout(name), "{name}");
        }
    }
}
