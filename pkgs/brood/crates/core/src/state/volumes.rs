//! Named volumes. Each is a sparse file `volumes/NAME.ext4` in the state folder, and nothing more.

use super::names::check_name;
use super::store::{Store, names_in};
use crate::clock::format_date;
use crate::error::Result;
use crate::refuse;
use crate::support::blocking;
use brood_api::Volume;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;
use std::fs::{self, File, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

const FOLDER: &str = "volumes";
const SUFFIX: &str = ".ext4";

/// The name must have been checked.
pub fn path_in(state_dir: &Path, name: &str) -> PathBuf {
    state_dir.join(FOLDER).join(format!("{name}{SUFFIX}"))
}

pub struct VolumeFiles {
    store: Arc<Store>,
}

impl VolumeFiles {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store }
    }

    fn folder(&self) -> PathBuf {
        self.store.root().join(FOLDER)
    }

    pub fn path(&self, name: &str) -> Result<PathBuf> {
        check_name("volume", name)?;
        Ok(path_in(self.store.root(), name))
    }

    fn metadata(&self, name: &str) -> Result<Metadata> {
        match self.path(name).map(fs::metadata) {
            Ok(Ok(about)) => Ok(about),
            Ok(Err(error)) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            _ => refuse!(NotFound, "there is no volume {name:?}; `brood volume ls` lists them"),
        }
    }

    /// Returns a text that sets the volume apart from any other that has its name, earlier or later. No guest can
    /// change it.
    pub fn identity(&self, name: &str) -> Result<String> {
        let about = self.metadata(name)?;
        let born = about.created().ok().and_then(|date| date.duration_since(UNIX_EPOCH).ok());
        Ok(format!("{} {}", about.ino(), born.unwrap_or_default().as_nanos()))
    }

    /// The file does not say which sandboxes have it, so `sandboxes` is empty.
    pub fn get(&self, name: &str) -> Result<Volume> {
        let about = self.metadata(name)?;
        Ok(Volume {
            name: name.into(),
            size_mib: (about.len() >> 20).try_into()?,
            used_bytes: about.blocks() * 512,
            created_at: format_date(about.created().or(about.modified())?),
            sandboxes: Vec::new(),
        })
    }

    pub fn list(&self) -> Result<Vec<Volume>> {
        let files = names_in(&self.folder())?;
        let names = files.iter().filter_map(|file| file.strip_suffix(SUFFIX));
        let mut all: Vec<_> = names.filter_map(|name| self.get(name).ok()).collect();
        all.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(all)
    }

    /// Gives the name to a finished file in the state folder.
    pub async fn add(&self, name: &str, staged: PathBuf) -> Result<()> {
        let path = self.path(name)?;
        let folder = self.folder();
        let name = name.to_owned();
        blocking(move || {
            File::open(&staged)?.sync_all()?;
            fs::create_dir_all(&folder)?;
            match renameat_with(CWD, staged, CWD, path, RenameFlags::NOREPLACE) {
                Err(Errno::EXIST) => refuse!(Conflict, "there is a volume {name} already"),
                renamed => renamed?,
            }
            Ok(File::open(folder)?.sync_all()?)
        })
        .await
    }

    /// The name is free at once, and the blocks soon after.
    pub fn remove(&self, name: &str) -> Result<()> {
        self.get(name)?;
        self.store.delete(&self.path(name)?)?;
        // So that a power cut does not bring it back.
        Ok(File::open(self.folder())?.sync_all()?)
    }
}
