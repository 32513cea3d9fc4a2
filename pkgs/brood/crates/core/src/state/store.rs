//! The files under the state folder that templates are made of, each named by its content.
//!
//! An artifact appears by a rename, so it is whole or absent. It stays for as long as somebody holds
//! its handle, so a failed build or a removed template leaves nothing behind. VMs hold descriptors,
//! and do not mind their files being deleted. Users' data has a second name in [`crate::state::kept`], which outlasts
//! this one.

use crate::error::{Context, Error, Result};
use crate::support::{blocking, keep_until_exit, lock, random_hex};
use brood_api::ErrorCode;
use std::collections::HashMap;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use tempfile::TempDir;
use tokio::sync::Notify;

#[derive(Clone, Copy)]
pub enum ArtifactKind {
    /// A read-only root.
    Image,
    /// An empty writable disk.
    Disk,
    /// A folder of `state`, `memory` and `disk`.
    Snapshot,
    /// The same folder for a sandbox that was at work, which cannot be made again.
    Saved,
    /// The writable disk that a step of a Dockerfile left.
    Step,
    /// A further name for a file of a running guest's memory. See [`crate::state::pins`].
    Pin,
    /// The pages that a saved template's clones use. It is a cache, so it lies apart from that template's files.
    WorkingSet,
}

const FOLDERS: [&str; 7] = ["images", "disks", "snapshots", "saved", "steps", "pins", "working-sets"];
/// The first release lacks these, and what they hold only saves time.
const OPTIONAL_FOLDERS: [&str; 2] = ["pins", "working-sets"];

/// The state folder, which one daemon at a time has locked.
pub struct Store {
    root: PathBuf,
    held: Mutex<HashMap<PathBuf, Weak<Artifact>>>,
    /// The paths whose handles have gone since the last collection.
    released: Mutex<Vec<PathBuf>>,
    has_released: Notify,
    _exclusive: File,
}

/// The handle of a file or folder in the store. The store deletes that once the last handle is dropped.
pub struct Artifact {
    pub path: PathBuf,
    /// Whoever is making the artifact holds this lock.
    pub making: tokio::sync::Mutex<()>,
    pub last_error: Mutex<Option<String>>,
    /// How many uses in a row have failed without saying why.
    pub strikes: AtomicU32,
    generation: AtomicU64,
    store: Arc<Store>,
}

impl Store {
    pub fn open(root: &Path) -> Result<Arc<Self>> {
        let open = || -> Result<_> {
            let exclusive = File::open(root)?;
            exclusive.try_lock().map_err(|_| Error::internal("a daemon is using it"))?;
            let store = Self {
                root: root.into(),
                held: Mutex::default(),
                released: Mutex::default(),
                has_released: Notify::new(),
                _exclusive: exclusive,
            };
            // The folder itself stays, since a full disk would not let us make it again.
            for entry in fs::read_dir(store.scratch()).into_iter().flatten() {
                let _ = remove(&entry?.path());
            }
            for folder in FOLDERS.iter().chain(&["tmp"]) {
                let made = fs::create_dir_all(root.join(folder));
                if !OPTIONAL_FOLDERS.contains(folder) {
                    made?;
                }
            }
            // An update must start on a full disk too. The first checkpoint then makes the folder.
            let _ = fs::create_dir(store.checkpoints());
            Ok(Arc::new(store))
        };
        open().with_context(|| format!("cannot open the state folder {}", root.display()))
    }

    /// Returns a folder that is on the artifacts' file system, and is emptied at start-up.
    pub fn scratch(&self) -> PathBuf {
        self.root.join("tmp")
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn folder(&self, kind: ArtifactKind) -> PathBuf {
        self.root.join(FOLDERS[kind as usize])
    }

    /// Returns the folder of [`crate::state::checkpoints`]. They are no artifacts, and stay whether or not they are held.
    pub fn checkpoints(&self) -> PathBuf {
        self.root.join("checkpoints")
    }

    /// Returns where the last artifact that was set aside lies.
    pub fn damaged(&self) -> PathBuf {
        self.root.join("damaged")
    }

    pub fn staging(&self) -> Result<TempDir> {
        Ok(tempfile::tempdir_in(self.scratch())?)
    }

    /// Returns the handle of an artifact, which need not exist yet.
    pub fn hold(self: &Arc<Self>, kind: ArtifactKind, name: &str) -> Arc<Artifact> {
        let path = self.folder(kind).join(name);
        let mut held = lock(&self.held);
        if let Some(artifact) = held.get(&path).and_then(Weak::upgrade) {
            return artifact;
        }
        let artifact = Arc::new(Artifact {
            path: path.clone(),
            making: tokio::sync::Mutex::default(),
            last_error: Mutex::default(),
            strikes: AtomicU32::new(0),
            generation: AtomicU64::new(0),
            store: self.clone(),
        });
        held.insert(path, Arc::downgrade(&artifact));
        artifact
    }

    /// Lists the names of the artifacts that exist and that nobody holds.
    pub fn unheld(&self, kind: ArtifactKind) -> Result<Vec<String>> {
        let folder = self.folder(kind);
        let mut names = names_in(&folder)?;
        let held = lock(&self.held);
        names.retain(|name| held.get(&folder.join(name)).is_none_or(|handle| handle.strong_count() == 0));
        Ok(names)
    }

    /// Keeps all artifacts of a kind for as long as this daemon runs, for when it cannot tell which are in use.
    pub fn keep_all(self: &Arc<Self>, kind: ArtifactKind) -> Result<()> {
        for entry in fs::read_dir(self.folder(kind))? {
            keep_until_exit(self.hold(kind, &entry?.file_name().to_string_lossy()));
        }
        Ok(())
    }

    pub fn image(self: &Arc<Self>, id: &str) -> Arc<Artifact> {
        self.hold(ArtifactKind::Image, &image_name(id))
    }

    /// Returns where a root disk lies, without holding it.
    pub fn path_of_image(&self, id: &str) -> PathBuf {
        self.folder(ArtifactKind::Image).join(image_name(id))
    }

    pub fn empty_disk(self: &Arc<Self>, mib: u32) -> Arc<Artifact> {
        self.hold(ArtifactKind::Disk, &format!("{mib}.ext4"))
    }

    /// Deletes artifacts as they are released. Start it only once every template and sandbox holds its own.
    pub async fn collect_forever(self: Arc<Self>) {
        for folder in FOLDERS.map(|name| self.root.join(name)) {
            match names_in(&folder) {
                Ok(names) => lock(&self.released).extend(names.iter().map(|name| folder.join(name))),
                Err(error) => tracing::warn!("cannot remove unused files: {error}"),
            }
        }
        loop {
            let released = std::mem::take(&mut *lock(&self.released));
            for path in released {
                if let Err(error) = self.collect(&path) {
                    tracing::warn!("cannot remove the unused {}: {error}", path.display());
                    lock(&self.released).push(path);
                }
            }
            self.has_released.notified().await;
        }
    }

    fn collect(&self, path: &Path) -> Result<()> {
        let mut held = lock(&self.held);
        if held.get(path).is_some_and(|handle| handle.strong_count() > 0) {
            return Ok(());
        }
        held.remove(path);
        match path.symlink_metadata() {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            // With another name left, there are no blocks to free, so this is quick.
            Ok(about) if about.is_file() && about.nlink() > 1 => Ok(fs::remove_file(path)?),
            _ => self.delete(path),
        }
    }

    /// Syncs a folder and the files in it, or a single file. It blocks.
    pub fn sync_folder(&self, folder: &Path) -> Result<()> {
        let mut files = Vec::new();
        for entry in fs::read_dir(folder).into_iter().flatten() {
            let path = entry?.path();
            let file = File::open(&path)?;
            start_writing_back(&file);
            files.push((path, file));
        }
        for (path, file) in files {
            // Linux reports a lost write only once, so the next sync of this file would succeed.
            file.sync_all().inspect_err(|_| self.unpin(&path))?;
        }
        Ok(File::open(folder)?.sync_all()?)
    }

    /// Removes the pins of a file that may have lost a write, so that no later save builds on it.
    fn unpin(&self, file: &Path) {
        let folder = self.folder(ArtifactKind::Pin);
        let pins = names_in(&folder).unwrap_or_default().into_iter().map(|name| folder.join(name));
        for pin in pins.filter(|pin| is_same_file(pin, file)) {
            let _ = fs::remove_file(pin);
        }
    }

    /// Frees the name at once, and the blocks soon after. It works on a full disk too.
    pub fn delete(&self, path: &Path) -> Result<()> {
        let doomed = self.scratch().join(random_hex::<8>());
        fs::rename(path, &doomed)?;
        tokio::task::spawn_blocking(move || remove(&doomed));
        Ok(())
    }
}

/// With this, the disk writes several files at once, and one commit of the file system's journal can serve them all.
/// It waits for nothing, so a failure is left for the sync to report.
fn start_writing_back(file: &File) {
    // SAFETY: the call takes no pointer, and the descriptor is open.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}

fn image_name(id: &str) -> String {
    format!("{id}.erofs")
}

/// Gives a file a second name, or copies it where that fails. The file must never change, since it may be shared.
pub fn link_or_clone(from: &Path, to: &Path) -> Result<()> {
    if fs::hard_link(from, to).is_err() {
        let source = File::open(from).with_context(|| format!("cannot read {}", from.display()))?;
        let copy = File::create_new(to)?;
        brood_wire::files::clone_into(&source, &copy)?;
        copy.sync_all()?;
    }
    Ok(())
}

/// Makes a folder unless it is there. Its parent must exist, so that a state folder that has gone is not made anew.
pub fn ensure_folder(path: &Path) -> Result<()> {
    match fs::create_dir(path) {
        Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => Ok(()),
        made => Ok(made?),
    }
}

pub fn is_same_file(a: &Path, b: &Path) -> bool {
    let inode = |path: &Path| path.metadata().map(|about| about.ino()).ok();
    inode(a).is_some() && inode(a) == inode(b)
}

/// Lists the names in a folder. A missing folder has none.
pub fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("cannot list {}", folder.display()))?,
    };
    entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
}

fn remove(path: &Path) -> std::io::Result<()> {
    fs::remove_file(path).or_else(|_| fs::remove_dir_all(path))
}

impl Artifact {
    pub fn exists(&self) -> bool {
        self.path.exists()
    }

    /// Opens the artifact as a root disk, and checks that it is whole.
    pub fn open_image(&self) -> Result<File> {
        let checked = File::open(&self.path).map_err(Error::from).and_then(|image| {
            brood_image::check_disk(&image)?;
            Ok(image)
        });
        checked.map_err(|error: Error| {
            Error::new(
                ErrorCode::BadImage,
                format!("its root disk is unusable: {error}; build the template again"),
            )
        })
    }

    /// Syncs a finished file or folder in `staging`, and gives it this artifact's name. Once begun, it is not
    /// cancelled.
    pub async fn publish(self: &Arc<Self>, staged: PathBuf, staging: TempDir) -> Result<()> {
        let artifact = self.clone();
        blocking(move || {
            let _staging = staging;
            let path = &artifact.path;
            artifact.store.sync_folder(&staged)?;
            fs::rename(staged, path)?;
            Ok(File::open(path.parent().context("an artifact lies in a folder")?)?.sync_all()?)
        })
        .await
    }

    /// Returns a number that changes whenever the artifact is discarded or set aside.
    pub fn generation(&self) -> u64 {
        self.generation.load(Relaxed)
    }

    pub fn discard(&self) {
        self.generation.fetch_add(1, Relaxed);
        self.strikes.store(0, Relaxed);
        let _ = self.store.delete(&self.path);
    }

    /// Moves a damaged artifact to `damaged`, for the operator to examine, in place of the last one. It
    /// says no if the one that the caller saw has gone already.
    pub fn set_aside(&self, generation: u64, why: String) -> bool {
        if self.generation() != generation || !self.exists() {
            return false;
        }
        *lock(&self.last_error) = Some(why);
        let aside = self.store.damaged();
        let _ = self.store.delete(&aside);
        let _ = fs::rename(&self.path, aside);
        self.discard();
        true
    }
}

impl Drop for Artifact {
    fn drop(&mut self) {
        lock(&self.store.released).push(std::mem::take(&mut self.path));
        self.store.has_released.notify_one();
    }
}
