//! The one way to bring a VM up. Creates, forks, resumes, refills and builds all take these steps, in this order:
//!
//! 1. [`Launcher::blank`] gives a jailed worker with no guest.
//! 2. [`Launcher::bring_up`] sets its network policy, and boots, restores or loads its guest.
//! 3. [`Launcher::equip`] adds what only some sandboxes have.
//! 4. [`Launcher::lease`] hands it to its tenant.
//!
//! A guest that was loaded stands still until [`Launcher::let_run`], which may come before or after the last two.

use super::builds::BuildVms;
use super::client::WorkerClient;
use super::platform::{Platform, Urgency};
use super::worker::Worker;
use super::workers::Workers;
use crate::error::{Context, Result};
use crate::host::boot_files::BootFiles;
use crate::host::capacity::scale;
use crate::host::{Host, policy};
use crate::refuse;
use crate::state::saved::{self, Machine, MemoryFiles};
use crate::support::blocking;
use brood_api::{Network, PrivateNetwork};
use brood_wire::agent;
use brood_wire::files::clone_into;
use brood_wire::worker::{Call, Lease, Phases};
use brood_wire::zygote::Shape;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub struct Launcher {
    pub host: Arc<Host>,
    pub workers: Workers,
    pub builds: BuildVms,
}

/// Where a guest comes from. It gets a private copy of the disk in each case.
pub enum Start<'a> {
    /// `kernel` names one of the host's kernels, in place of the usual one.
    Boot { files: &'a BootFiles, kernel: Option<&'a str>, disk: File },
    /// The state, memory and disk of a guest that was saved with no command running.
    Restore([File; 3]),
    /// The folder of a guest that was saved at work, and the volumes that it had mounted.
    Load { folder: &'a Path, volumes: &'a [OpenedVolume] },
}

pub struct BroughtUp {
    pub phases: Phases,
    /// The guest's writable disk, if it was booted.
    pub disk: Option<File>,
}

/// A volume's file with its lock, and where the guest is to have it.
pub struct OpenedVolume {
    pub mount: agent::Volume,
    pub file: File,
}

#[derive(Default)]
pub struct Equipment<'a> {
    /// Each key has private networks of its own.
    pub owner: Option<&'a str>,
    pub private_network: Option<&'a PrivateNetwork>,
    /// Those that the guest has yet to mount.
    pub volumes: &'a [OpenedVolume],
    pub cpus: Option<f64>,
}

impl Equipment<'_> {
    pub fn is_empty(&self) -> bool {
        self.private_network.is_none() && self.volumes.is_empty() && self.cpus.is_none()
    }
}

impl Launcher {
    pub fn new(host: Arc<Host>, platform: Arc<dyn Platform>) -> Self {
        Self { workers: Workers::new(host.clone(), platform), builds: BuildVms::default(), host }
    }

    /// Puts the `probe_timeout` on a step that a VM should answer at once.
    pub async fn in_probe_time<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        let timeout = self.host.settings.now().config.probe_timeout;
        let Ok(outcome) = tokio::time::timeout(timeout, step).await else {
            refuse!(GuestFailed, "it did not answer within the probe_timeout of {timeout:?}");
        };
        outcome
    }

    /// Puts the `ready_timeout` on a step. `what` names the step in the error.
    pub async fn in_time<T>(&self, what: &str, step: impl Future<Output = Result<T>>) -> Result<T> {
        let timeout = self.host.settings.now().config.ready_timeout;
        let Ok(outcome) = tokio::time::timeout(timeout, step).await else {
            refuse!(GuestFailed, "{what} took longer than the ready_timeout of {timeout:?}");
        };
        outcome
    }

    /// Returns a jailed worker with its KVM objects made, and how long making those took.
    pub async fn blank(&self, shape: Shape, urgency: Urgency) -> Result<(Worker, Duration)> {
        let worker = self.workers.spawn(shape, urgency).await?;
        let setup = self.in_time("starting the worker", worker.hello()).await?.setup;
        Ok((worker, setup))
    }

    /// Gives a blank worker its guest, on this root disk. The policy is in force before the guest first runs.
    pub async fn bring_up(
        &self,
        worker: &Worker,
        network: &Network,
        root: File,
        start: Start<'_>,
    ) -> Result<BroughtUp> {
        if policy::filters_differ(network, &Network::default()) {
            self.workers.network.set_policy(&worker.id, network).await?;
        }
        let hostname = worker.id.clone();
        match start {
            Start::Boot { files, kernel, disk } => {
                let kernel = files.open_kernel(kernel)?;
                let scratch = self.host.store.scratch();
                let disk = blocking(move || private_copy(&disk, &scratch)).await?;
                let files = vec![kernel, files.open_initramfs()?, root, disk.try_clone()?];
                let boot = worker.call_until_ready(Call::Boot { hostname }, files);
                Ok(BroughtUp { phases: self.in_time("booting the guest", boot).await?, disk: Some(disk) })
            }
            Start::Restore([state, memory, disk]) => {
                let memory = MemoryFiles { base: memory, diffs: Vec::new(), map: None };
                let files = self.prepare(worker, Machine { state, memory, disk }, root).await?;
                let restore = worker.call_until_ready(Call::Restore { hostname }, files);
                Ok(BroughtUp { phases: self.in_time("restoring the guest", restore).await?, disk: None })
            }
            Start::Load { folder, volumes } => {
                let machine = saved::open_machine(folder)?;
                if let Some(names) = saved::read_names(folder)? {
                    self.workers.network.remind(&worker.id, names).await?;
                }
                let (volumes, volume_files) = for_worker(volumes)?;
                let call = match machine.memory.map {
                    Some(_) => Call::LoadWithDiffs { hostname, volumes, diffs: machine.memory.diffs.len() },
                    None => Call::Load { hostname, volumes },
                };
                let mut files = self.prepare(worker, machine, root).await?;
                files.extend(volume_files);
                let load = worker.call_until_ready(call, files);
                Ok(BroughtUp { phases: self.in_time("loading the guest", load).await?, disk: None })
            }
        }
    }

    /// With empty equipment, it calls nobody.
    pub async fn equip(&self, worker: &Worker, equipment: &Equipment<'_>) -> Result<()> {
        if let Some(private_network) = equipment.private_network {
            self.workers.network.join(&worker.id, equipment.owner, private_network).await?;
        }
        if !equipment.volumes.is_empty() {
            let (volumes, files) = for_worker(equipment.volumes)?;
            self.in_time("mounting the volumes", worker.call(Call::Mount(volumes), files)).await?;
        }
        if let Some(cpus) = equipment.cpus {
            self.workers.platform.limit_cpu(&worker.id, scale(1000, cpus).try_into()?).await?;
        }
        Ok(())
    }

    pub async fn lease(&self, worker: &WorkerClient, lease: Lease) -> Result<Phases> {
        self.in_time("handing over the guest", worker.call_until_ready(Call::Lease(lease), Vec::new())).await
    }

    pub async fn let_run(&self, worker: &WorkerClient) -> Result<Phases> {
        self.in_time("resuming the guest", worker.call_until_ready(Call::Continue, Vec::new())).await
    }

    /// Pins a saved guest's memory and copies its disk. Returns the files in the order in which its worker takes them.
    async fn prepare(&self, worker: &Worker, machine: Machine, root: File) -> Result<Vec<File>> {
        let scratch = self.host.store.scratch();
        let pins = worker.pins.clone();
        blocking(move || {
            let Machine { state, memory, disk } = machine;
            pins.add(&memory.base);
            memory.diffs.iter().for_each(|diff| pins.add(diff));
            let mut files = vec![state, memory.base, root, private_copy(&disk, &scratch)?];
            files.extend(memory.map);
            files.extend(memory.diffs);
            Ok(files)
        })
        .await
    }
}

/// The copy has no name, so that it goes when its worker does.
fn private_copy(disk: &File, scratch: &Path) -> Result<File> {
    let copy = tempfile::tempfile_in(scratch).and_then(|copy| clone_into(disk, &copy).map(|()| copy));
    copy.context("cannot clone the writable disk")
}

fn for_worker(volumes: &[OpenedVolume]) -> Result<(Vec<agent::Volume>, Vec<File>)> {
    volumes.iter().map(|volume| Ok((volume.mount.clone(), volume.file.try_clone()?))).collect()
}
