//! Named volumes: each is a sparse file `volumes/NAME.ext4` in the state folder, and nothing more.
//!
//! The ledger says who may have one. A lock on the file, which a worker holds until it is gone, keeps the next
//! sandbox from mounting it while the last is still writing it out.

use crate::build::bare_template;
use crate::disks;
use crate::error::{blocking, refuse};
use crate::keys::check_name;
use crate::launcher::Launcher;
use crate::snapshots::WRITE_TIMEOUT;
use crate::worker::Line;
use crate::zygote::Urgency;
use anyhow::{Context, Result};
use brood_api::{Mount, Volume};
use brood_wire::agent;
use brood_wire::worker::Call;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub const DEFAULT_MIB: u32 = 10 << 10;
const MAX_VOLUMES: usize = 4096;
/// Of those, for one key that is not an admin's.
pub const MAX_OF_A_KEY: u32 = 1024;
const FOLDER: &str = "volumes";
const SUFFIX: &str = ".ext4";

/// For a name that has been checked.
pub fn path_in(state_dir: &Path, name: &str) -> PathBuf {
    state_dir.join(FOLDER).join(format!("{name}{SUFFIX}"))
}

/// Has a guest write out its volumes, and waits for as long as it makes progress. It then writes no more to them.
pub async fn write_out(line: &Line, launcher: &Launcher) -> Result<()> {
    let patience = launcher.settings.now().config.ready_timeout;
    let written =
        async || anyhow::Ok(launcher.in_time("reaching the worker", line.usage()).await?.disk_written);
    let last_look = Instant::now() + WRITE_TIMEOUT;
    let mut before = written().await?;
    let mut sealed = std::pin::pin!(line.call(Call::Seal, Vec::new()));
    loop {
        if let Ok(outcome) = tokio::time::timeout(patience, &mut sealed).await {
            return outcome.map(drop);
        }
        let now = written().await?;
        if now == before || Instant::now() > last_look {
            refuse!(GuestFailed, "the guest does not answer, or the host's disk is full");
        }
        before = now;
    }
}

pub struct Volumes {
    folder: PathBuf,
    replaying: tokio::sync::Mutex<()>,
}

/// A locked volume, and where it goes.
pub struct Opened(agent::Volume, File);

pub fn for_worker(opened: &[Opened]) -> Result<(Vec<agent::Volume>, Vec<File>)> {
    opened.iter().map(|Opened(volume, file)| Ok((volume.clone(), file.try_clone()?))).collect()
}

impl Volumes {
    pub fn new(state_dir: &Path) -> Self {
        Self { folder: state_dir.join(FOLDER), replaying: Default::default() }
    }

    pub fn path(&self, name: &str) -> Result<PathBuf> {
        check_name("volume", name).map(|()| self.folder.join(format!("{name}{SUFFIX}")))
    }

    /// Without its sandboxes.
    pub fn get(&self, name: &str) -> Result<Volume> {
        let about = match self.path(name).map(fs::metadata) {
            Ok(Ok(about)) => about,
            Ok(Err(error)) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
            _ => refuse!(NotFound, "there is no volume {name:?}; `brood volume ls` lists them"),
        };
        Ok(Volume {
            name: name.into(),
            size_mib: (about.len() >> 20).try_into()?,
            used_bytes: about.blocks() * 512,
            created_at: humantime::format_rfc3339_millis(about.created().or(about.modified())?).to_string(),
            sandboxes: Vec::new(),
        })
    }

    pub fn list(&self) -> Result<Vec<Volume>> {
        let entries = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let volume = |entry: fs::DirEntry| self.get(entry.file_name().to_str()?.strip_suffix(SUFFIX)?).ok();
        let mut all: Vec<_> = entries.flatten().filter_map(volume).collect();
        all.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(all)
    }

    pub async fn create(&self, name: &str, mib: u32, launcher: &Launcher) -> Result<Volume> {
        self.path(name)?;
        launcher.capacity.check_disk()?;
        if self.list()?.len() >= MAX_VOLUMES {
            refuse!(AtCapacity, "this host has its limit of {MAX_VOLUMES} volumes");
        }
        let staging = launcher.store.staging()?;
        let staged = staging.path().join("volume");
        let formatted = blocking(move || disks::format(&staged, mib, true).map(|()| staged));
        self.add(name, formatted.await?).await?;
        self.get(name)
    }

    /// Gives the name to a finished file in the state folder.
    pub async fn add(&self, name: &str, staged: PathBuf) -> Result<()> {
        let path = self.path(name)?;
        let folder = self.folder.clone();
        let taken = format!("there is a volume {name} already");
        blocking(move || {
            File::open(&staged)?.sync_all()?;
            fs::create_dir_all(&folder)?;
            match renameat_with(CWD, staged, CWD, path, RenameFlags::NOREPLACE) {
                Err(Errno::EXIST) => refuse!(Conflict, "{taken}"),
                renamed => renamed?,
            }
            Ok(File::open(folder)?.sync_all()?)
        })
        .await
    }

    /// The name is free at once, and the blocks soon after.
    pub fn remove(&self, name: &str, launcher: &Launcher) -> Result<()> {
        self.get(name)?;
        launcher.store.delete(&self.path(name)?)?;
        // So that a power cut does not bring it back.
        Ok(File::open(&self.folder)?.sync_all()?)
    }

    pub async fn open(&self, mounts: &[Mount], launcher: &Launcher) -> Result<Vec<Opened>> {
        let mut opened = Vec::new();
        for Mount { volume, path, read_only } in mounts {
            let mut file = self.lock(volume, *read_only, launcher).await?;
            if *read_only && needs_replay(&file)? {
                drop(file);
                let replayed = self.replay(volume, launcher).await;
                replayed.with_context(|| {
                    format!("cannot recover the volume {volume}, whose last writer crashed")
                })?;
                file = self.lock(volume, true, launcher).await?;
            }
            opened.push(Opened(agent::Volume { path: path.clone(), read_only: *read_only }, file));
        }
        Ok(opened)
    }

    pub async fn lock(&self, name: &str, read_only: bool, launcher: &Launcher) -> Result<File> {
        self.get(name)?;
        let file = File::options().read(true).write(!read_only).open(self.path(name)?);
        let file = file.with_context(|| format!("cannot open the volume {name}"))?;
        let lock = async {
            loop {
                match if read_only { file.try_lock_shared() } else { file.try_lock() } {
                    Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(5)).await,
                    locked => return Ok(locked?),
                }
            }
        };
        launcher
            .in_time(&format!("waiting for the last sandbox to let go of the volume {name}"), lock)
            .await?;
        Ok(file)
    }

    /// A reader cannot replay a journal, and the host must not parse what a guest wrote. So a VM of our own does it.
    async fn replay(&self, name: &str, launcher: &Launcher) -> Result<()> {
        let _turn = self.replaying.lock().await;
        if !needs_replay(&self.lock(name, true, launcher).await?)? {
            return Ok(());
        }
        let volume = Opened(
            agent::Volume { path: "/volume".into(), read_only: false },
            self.lock(name, false, launcher).await?,
        );
        let template = bare_template(launcher, "(recovery)").await?;
        let (worker, _) = launcher.blank(template.spec.shape, Urgency::Request).await?;
        launcher.boot(&worker, &template, &template.spec.network).await?;
        launcher.mount(&worker, &[volume]).await?;
        launcher.in_time("writing it out", worker.call(Call::Seal, Vec::new())).await.map(drop)
    }
}

/// Whether ext4's superblock says that it is mounted for writing, as it does after a crash.
fn needs_replay(volume: &File) -> Result<bool> {
    const INCOMPATIBLE_FEATURES: u64 = 1024 + 0x60;
    const RECOVER: u8 = 4;
    let mut features = [0];
    volume.read_exact_at(&mut features, INCOMPATIBLE_FEATURES)?;
    Ok(features[0] & RECOVER != 0)
}
