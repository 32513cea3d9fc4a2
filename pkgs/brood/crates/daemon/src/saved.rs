//! The files of a sandbox that was saved at work: those of a snapshot, `names.json` if it had resolved any, and for a
//! paused one `defaults.json` and the [`crate::stamps`] of its volumes.
//!
//! They are the user's data. They need only a compatible CPU, are never set aside, and are not sealed, so that a copy
//! from a backup works.

use crate::defaults::Defaults;
use crate::error::{blocking, coded, refuse};
use crate::label::Record;
use crate::launcher::Launcher;
use crate::snapshots::{self, FILES, WRITE_TIMEOUT};
use crate::store::{Artifact, Kind};
use crate::volumes::{self, Opened};
use crate::worker::{Line, Worker};
use anyhow::{Context, Result};
use brood_api::ErrorCode;
use brood_wire::worker::{Call, Phases};
use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use tempfile::TempDir;

const DEFAULTS: &str = "defaults.json";
const NAMES: &str = "names.json";

/// Keeps a guest stopped where it was saved. Dropping it lets the guest go on, if it still has a worker.
pub struct Hold(Line);

impl Hold {
    pub fn new(line: &Line) -> Self {
        Self(line.clone())
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.tell(Call::Continue, Vec::new());
    }
}

/// Into a folder that goes when it is dropped.
pub async fn write(launcher: &Launcher, line: &Line, record: &Record) -> Result<(TempDir, Hold)> {
    let staging = launcher.store.staging()?;
    let hold = write_into(launcher, line, &record.sandbox.id, staging.path()).await?;
    Ok((staging, hold))
}

pub async fn write_into(launcher: &Launcher, line: &Line, id: &str, folder: &Path) -> Result<Hold> {
    let hold = Hold::new(line);
    let files = FILES.iter().map(|name| File::create_new(folder.join(name))).collect::<Result<_, _>>()?;
    let patience = launcher.settings.now().config.ready_timeout;
    let written = tokio::time::timeout(patience + WRITE_TIMEOUT, line.call(Call::Save { patience }, files));
    written.await.context("writing it took too long")??;
    // Its programs may have kept these addresses, which its policy opens or closes by their names.
    let (names, path) = (launcher.workers.net.names(id).await?, folder.join(NAMES));
    if !names.is_empty() {
        blocking(move || Ok(std::fs::write(path, serde_json::to_vec(&names)?)?)).await?;
    }
    Ok(hold)
}

pub fn copy_names(from: &Path, to: &Path) -> Result<()> {
    if from.join(NAMES).exists() {
        std::fs::copy(from.join(NAMES), to.join(NAMES))?;
    }
    Ok(())
}

pub fn read_names(folder: &Path) -> Option<String> {
    std::fs::read_to_string(folder.join(NAMES)).ok()
}

pub fn write_names(folder: &Path, names: &str) -> std::io::Result<()> {
    std::fs::write(folder.join(NAMES), names)
}

/// Makes the folder last, under a new name.
pub async fn publish(launcher: &Launcher, staging: TempDir, id: &str) -> Result<(String, Arc<Artifact>)> {
    let name = format!("{id}-{}", crate::random_hex::<4>());
    let artifact = launcher.store.hold(Kind::Saved, &name);
    launcher.keeper.announce(&name).await?;
    artifact.publish(staging.path().into(), staging).await?;
    Ok((name, artifact))
}

pub async fn write_defaults(folder: &Path, defaults: &Defaults) -> Result<()> {
    let (path, text) = (folder.join(DEFAULTS), serde_json::to_vec(defaults)?);
    blocking(move || Ok(std::fs::write(path, text)?)).await
}

pub async fn read_defaults(folder: &Path) -> Result<Defaults> {
    let path = folder.join(DEFAULTS);
    let read = blocking(move || Ok(brood_api::lenient::from_slice(&std::fs::read(path)?)?)).await;
    read.with_context(|| format!("cannot read {DEFAULTS} in {}", folder.display()))
}

/// The guest waits for `Call::Continue`.
pub async fn load(
    launcher: &Launcher,
    worker: &Worker,
    folder: &Path,
    image: &Artifact,
    mounted: &[Opened],
) -> Result<Phases> {
    let [state, memory, disk] = snapshots::open_folder(folder)?;
    if let Ok(names) = std::fs::read(folder.join(NAMES)) {
        let names = serde_json::from_slice(&names).map_err(|error| coded(ErrorCode::BadSnapshot, error));
        launcher.workers.net.remind(&worker.id, names.context(NAMES)?).await?;
    }
    let (volumes, volume_files) = volumes::for_worker(mounted)?;
    let mut files = vec![state, memory, image.open_image()?, launcher.private_copy(disk).await?];
    files.extend(volume_files);
    let call = worker.call_until_ready(Call::Load { hostname: worker.id.clone(), volumes }, files);
    launcher.in_time("loading the guest", call).await
}

pub fn open_disk(folder: &Path) -> Result<File> {
    File::open(folder.join(FILES[2])).context("cannot open its saved disk")
}

/// Leaves only the disk to boot from.
pub fn spoil_memory(folder: &Path) -> std::io::Result<()> {
    match std::fs::remove_file(folder.join(FILES[0])) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
        removed => removed.and_then(|()| File::open(folder)?.sync_all()),
    }
}

/// For a paused sandbox.
pub fn check_memory(record: &Record, files: &Artifact, launcher: &Launcher) -> Result<()> {
    crate::stamps::spoil_memory_if_stale(record, &launcher.store)?;
    if !record.sandbox.volumes.is_empty() && files.exists() && !files.path.join(FILES[0]).exists() {
        refuse!(BadSnapshot, "a volume of it has changed since it was paused");
    }
    Ok(())
}
