//! Having a guest at work write itself, or its volumes, to disk.

use super::client::WorkerClient;
use super::launcher::Launcher;
use crate::error::{Context, Result};
use crate::refuse;
use crate::state::pins;
use crate::state::saved::{self, BASE, DISK, FILES, MAP, MEMORY, STATE, diff_name};
use crate::support::blocking;
use brood_memory::MAX_DIFFS;
use brood_wire::worker::{Call, Reply};
use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};

/// Enough to scan and write the largest guest's memory.
pub const WRITE_TIMEOUT: Duration = Duration::from_mins(10);

/// Keeps a guest stopped where it was saved or sealed. Dropping it lets the guest go on, if it still has a worker.
pub struct Hold(WorkerClient);

impl Hold {
    pub fn new(worker: &WorkerClient) -> Self {
        Self(worker.clone())
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.tell(Call::Continue, Vec::new());
    }
}

/// Writes the guest of the worker `id`, with its commands, into an empty folder. Of its memory it writes only what has
/// changed, and links the rest.
pub async fn save_into(launcher: &Launcher, worker: &WorkerClient, id: &str, folder: &Path) -> Result<Hold> {
    let patience = launcher.host.settings.now().config.ready_timeout;
    // An adopted worker may have yet to say which calls it knows.
    launcher.in_time("reaching the worker", worker.hello()).await?;
    let pinned = worker.pins.current();
    let call = Call::SaveChanges { patience, pinned: pinned.keys().copied().collect() };
    if !worker.knows(&call) {
        return save_whole_into(launcher, worker, id, folder).await;
    }
    let mut files = create(folder, &[STATE, MEMORY, DISK, MAP])?;
    files.push(File::open(folder.join(MEMORY))?);
    let (hold, reply) = save(worker, call, files, patience).await?;
    let Reply::Inodes(inodes) = reply else { refuse!(Internal, "the worker answered {reply:?}") };
    let pins = worker.pins.clone();
    let saved_into = folder.to_owned();
    blocking(move || {
        pins.add(&File::open(saved_into.join(MEMORY))?);
        pins.keep_only(&inodes);
        link_memory(&saved_into, &inodes, &pinned)
    })
    .await?;
    save_names(launcher, id, folder).await?;
    Ok(hold)
}

/// Completes a folder in which `memory` is the last of these files.
fn link_memory(folder: &Path, inodes: &[u64], pinned: &pins::Held) -> Result<()> {
    let [base, earlier_diffs @ .., _] = inodes else {
        // The worker had nothing to build on, so `memory` is whole.
        return Ok(fs::remove_file(folder.join(MAP))?);
    };
    if earlier_diffs.len() >= MAX_DIFFS {
        refuse!(Internal, "its worker named over {MAX_DIFFS} diffs");
    }
    pins::link(pinned, *base, &folder.join(BASE))?;
    for (number, inode) in earlier_diffs.iter().enumerate() {
        pins::link(pinned, *inode, &folder.join(diff_name(number)))?;
    }
    Ok(fs::rename(folder.join(MEMORY), folder.join(diff_name(earlier_diffs.len())))?)
}

/// Like [`save_into`], with all of the memory in one file, which every release can load.
pub async fn save_whole_into(
    launcher: &Launcher,
    worker: &WorkerClient,
    id: &str,
    folder: &Path,
) -> Result<Hold> {
    let patience = launcher.host.settings.now().config.ready_timeout;
    let (hold, _) = save(worker, Call::Save { patience }, create(folder, &FILES)?, patience).await?;
    save_names(launcher, id, folder).await?;
    Ok(hold)
}

fn create(folder: &Path, names: &[&str]) -> Result<Vec<File>> {
    names.iter().map(|name| Ok(File::create_new(folder.join(name))?)).collect()
}

/// The guest's programs may have kept the addresses that it has resolved, which its policy opens or closes by their names.
async fn save_names(launcher: &Launcher, id: &str, folder: &Path) -> Result<()> {
    let names = launcher.workers.network.names(id).await?;
    if names.is_empty() {
        return Ok(());
    }
    let folder = folder.to_owned();
    blocking(move || saved::write_names_json(&folder, &serde_json::to_string(&names)?)).await
}

/// Writes only the guest's disk into an empty folder. The guest first writes out all that it has cached.
pub async fn save_disk_into(launcher: &Launcher, worker: &WorkerClient, folder: &Path) -> Result<Hold> {
    let disk = File::create_new(folder.join(DISK))?;
    let patience = launcher.host.settings.now().config.ready_timeout;
    let (hold, _) = if worker.knows(&Call::SaveDisk { patience }) {
        save(worker, Call::SaveDisk { patience }, vec![disk], patience).await?
    } else {
        // An earlier release's worker saves all of a guest. The state and the memory go to files without a name.
        let files = vec![tempfile::tempfile_in(folder)?, tempfile::tempfile_in(folder)?, disk];
        save(worker, Call::Save { patience }, files, patience).await?
    };
    saved::mark_as_disk_only(folder)?;
    Ok(hold)
}

async fn save(
    worker: &WorkerClient,
    call: Call,
    files: Vec<File>,
    patience: Duration,
) -> Result<(Hold, Reply)> {
    let hold = Hold::new(worker);
    let written = tokio::time::timeout(patience + WRITE_TIMEOUT, worker.call(call, files));
    let reply = written.await.context("writing it took too long")??;
    Ok((hold, reply))
}

/// Has a guest write out its volumes, and waits for as long as it makes progress. It then writes no more to them.
pub async fn write_out_volumes(launcher: &Launcher, worker: &WorkerClient) -> Result<()> {
    let patience = launcher.host.settings.now().config.ready_timeout;
    let bytes_written = async || {
        launcher.in_time("reaching the worker", worker.usage()).await.map(|usage| usage.disk_written)
    };
    let last_look = Instant::now() + WRITE_TIMEOUT;
    let mut before = bytes_written().await?;
    let mut sealed = std::pin::pin!(worker.call(Call::Seal, Vec::new()));
    loop {
        if let Ok(outcome) = tokio::time::timeout(patience, &mut sealed).await {
            return outcome.map(drop);
        }
        let now = bytes_written().await?;
        if now == before || Instant::now() > last_look {
            refuse!(GuestFailed, "the guest does not answer, or the host's disk is full");
        }
        before = now;
    }
}
