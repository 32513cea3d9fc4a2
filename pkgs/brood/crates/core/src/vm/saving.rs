//! Having a guest at work write itself, or its volumes, to disk.

use super::client::WorkerClient;
use super::launcher::Launcher;
use crate::error::{Context, Result};
use crate::refuse;
use crate::state::saved::{self, DISK, FILES};
use crate::support::blocking;
use brood_wire::worker::Call;
use std::fs::File;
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

/// Writes the guest of the worker `id`, with its commands, into an empty folder.
pub async fn save_into(launcher: &Launcher, worker: &WorkerClient, id: &str, folder: &Path) -> Result<Hold> {
    let files = FILES.iter().map(|name| File::create_new(folder.join(name))).collect::<Result<_, _>>()?;
    let patience = launcher.host.settings.now().config.ready_timeout;
    let hold = save(worker, Call::Save { patience }, files, patience).await?;
    // Its programs may have kept these addresses, which its policy opens or closes by their names.
    let names = launcher.workers.network.names(id).await?;
    if !names.is_empty() {
        let folder = folder.to_owned();
        blocking(move || saved::write_names_json(&folder, &serde_json::to_string(&names)?)).await?;
    }
    Ok(hold)
}

/// Writes only the guest's disk into an empty folder. The guest first writes out all that it has cached.
pub async fn save_disk_into(launcher: &Launcher, worker: &WorkerClient, folder: &Path) -> Result<Hold> {
    let disk = File::create_new(folder.join(DISK))?;
    let patience = launcher.host.settings.now().config.ready_timeout;
    let hold = if worker.knows(&Call::SaveDisk { patience }) {
        save(worker, Call::SaveDisk { patience }, vec![disk], patience).await?
    } else {
        // An earlier release's worker saves all of a guest. The state and the memory go to files without a name.
        let files = vec![tempfile::tempfile_in(folder)?, tempfile::tempfile_in(folder)?, disk];
        save(worker, Call::Save { patience }, files, patience).await?
    };
    saved::mark_as_disk_only(folder)?;
    Ok(hold)
}

async fn save(worker: &WorkerClient, call: Call, files: Vec<File>, patience: Duration) -> Result<Hold> {
    let hold = Hold::new(worker);
    let written = tokio::time::timeout(patience + WRITE_TIMEOUT, worker.call(call, files));
    written.await.context("writing it took too long")??;
    Ok(hold)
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
