//! The files under the state folder that templates are made of, each named by its content.
//!
//! An artifact appears by a rename, so it is whole or absent. It stays for as long as somebody holds
//! its handle, so a failed build or a removed template leaves nothing behind. VMs hold descriptors,
//! and do not mind their files being deleted. Users' data has a second name in [`crate::state::kept`], which outlasts this one.

use crate::error::{Context, Error, Result};
use crate::support::{blocking, lock};
use brood_api::ErrorCode;
use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use tempfile::TempDir;
use tokio::sync::Notify;

#[derive(Clone, Copy)]
pub enum Kind {
    /// A read-only root.
    Image,
    /// An empty writable disk.
    Disk,
    /// A folder of `state`, `memory` and `disk`.
    Snapshot,
    /// The same of a sandbox at work, which cannot be made again.
    Saved,
    /// The writable disk that a step of a Dockerfile left.
    Step,
}

const FOLDERS: [&str; 5] = ["images", "disks", "snapshots", "saved", "steps"];

pub struct Store {
    root: PathBuf,
    held: Mutex<HashMap<PathBuf, Weak<Artifact>>>,
    released: Notify,
    _exclusive: File,
}

pub struct Artifact {
    pub path: PathBuf,
    /// Held by whoever is making it.
    pub making: tokio::sync::Mutex<()>,
    pub last_error: Mutex<Option<String>>,
    /// Uses in a row that failed without saying why.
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
                released: Notify::new(),
                _exclusive: exclusive,
            };
            // The folder itself stays, since a full disk would not let us make it again.
            for entry in fs::read_dir(store.scratch()).into_iter().flatten() {
                let _ = remove(&entry?.path());
            }
            for folder in FOLDERS.iter().chain(&["tmp"]) {
                fs::create_dir_all(root.join(folder))?;
            }
            Ok(Arc::new(store))
        };
        open().with_context(|| format!("cannot open the state folder {}", root.display()))
    }

    /// On the artifacts' file system, and emptied at start-up.
    pub fn scratch(&self) -> PathBuf {
        self.root.join("tmp")
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn folder(&self, kind: Kind) -> PathBuf {
        self.root.join(FOLDERS[kind as usize])
    }

    /// Where the last artifact that was set aside lies.
    pub fn damaged(&self) -> PathBuf {
        self.root.join("damaged")
    }

    pub fn staging(&self) -> Result<TempDir> {
        Ok(tempfile::tempdir_in(self.scratch())?)
    }

    /// The handle of an artifact, which need not exist yet.
    pub fn hold(self: &Arc<Self>, kind: Kind, name: &str) -> Arc<Artifact> {
        let (path, mut held) = (self.folder(kind).join(name), lock(&self.held));
        held.get(&path).and_then(Weak::upgrade).unwrap_or_else(|| {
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
        })
    }

    /// The names of those that exist and that nobody holds.
    pub fn unheld(&self, kind: Kind) -> Result<Vec<String>> {
        let folder = self.folder(kind);
        let mut names = names_in(&folder)?;
        let held = lock(&self.held);
        names.retain(|name| held.get(&folder.join(name)).is_none_or(|it| it.strong_count() == 0));
        Ok(names)
    }

    /// For when we cannot tell which are in use: all that exist stay for as long as this daemon runs.
    pub fn keep_all(self: &Arc<Self>, kind: Kind) -> Result<()> {
        for entry in fs::read_dir(self.folder(kind))? {
            std::mem::forget(self.hold(kind, &entry?.file_name().to_string_lossy()));
        }
        Ok(())
    }

    pub fn image(self: &Arc<Self>, id: &str) -> Arc<Artifact> {
        self.hold(Kind::Image, &image_name(id))
    }

    /// It does not hold the file.
    pub fn path_of_image(&self, id: &str) -> PathBuf {
        self.folder(Kind::Image).join(image_name(id))
    }

    pub fn empty_disk(self: &Arc<Self>, mib: u32) -> Arc<Artifact> {
        self.hold(Kind::Disk, &format!("{mib}.ext4"))
    }

    /// Start it only once every template and sandbox holds its artifacts.
    pub async fn collect_forever(self: Arc<Self>) {
        loop {
            if let Err(error) = self.collect() {
                tracing::warn!("cannot remove unused files: {error}");
            }
            self.released.notified().await;
        }
    }

    fn collect(&self) -> Result<()> {
        let mut held = lock(&self.held);
        held.retain(|_, artifact| artifact.strong_count() > 0);
        for folder in FOLDERS {
            for entry in fs::read_dir(self.root.join(folder))? {
                let path = entry?.path();
                if !held.contains_key(&path) {
                    self.delete(&path)?;
                }
            }
        }
        Ok(())
    }

    /// The name is free at once, and the blocks soon after. It needs no free space.
    pub fn delete(&self, path: &Path) -> Result<()> {
        let doomed = self.scratch().join(crate::support::random_hex::<8>());
        fs::rename(path, &doomed)?;
        tokio::task::spawn_blocking(move || remove(&doomed));
        Ok(())
    }
}

fn image_name(id: &str) -> String {
    format!("{id}.erofs")
}

/// For files that never change, and so can be shared.
pub fn link_or_clone(from: &Path, to: &Path) -> Result<()> {
    if fs::hard_link(from, to).is_err() {
        let source = File::open(from).with_context(|| format!("cannot read {}", from.display()))?;
        let copy = File::create_new(to)?;
        brood_wire::files::clone_into(&source, &copy)?;
        copy.sync_all()?;
    }
    Ok(())
}

pub fn is_same_file(a: &Path, b: &Path) -> bool {
    let inode = |path: &Path| path.metadata().map(|about| about.ino()).ok();
    inode(a).is_some() && inode(a) == inode(b)
}

/// The names in a folder. One that is missing has none.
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

    /// For a root disk.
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

    /// Syncs a finished file or folder in `staging`, and gives it this artifact's name. Once begun, it is not cancelled.
    pub async fn publish(self: &Arc<Self>, staged: PathBuf, staging: TempDir) -> Result<()> {
        let artifact = self.clone();
        blocking(move || {
            let (path, _staging) = (&artifact.path, staging);
            for entry in fs::read_dir(&staged).into_iter().flatten() {
                File::open(entry?.path())?.sync_all()?;
            }
            File::open(&staged)?.sync_all()?;
            fs::rename(staged, path)?;
            Ok(File::open(path.parent().context("an artifact lies in a folder")?)?.sync_all()?)
        })
        .await
    }

    /// Changes whenever the artifact is discarded or set aside.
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
        let (is_current, aside) = (self.generation() == generation && self.exists(), self.store.damaged());
        if is_current {
            *lock(&self.last_error) = Some(why);
            let _ = self.store.delete(&aside);
            let _ = fs::rename(&self.path, aside);
            self.discard();
        }
        is_current
    }
}

impl Drop for Artifact {
    fn drop(&mut self) {
        self.store.released.notify_one();
    }
}
