//! From nothing to a ready guest: a blank worker, then a boot or a restore.

use crate::capacity::{Capacity, scale};
use crate::defaults::Defaults;
use crate::error::{blocking, code_of, coded, refuse};
use crate::events::Events;
use crate::guest::Guest;
use crate::kept::Keeper;
use crate::label::Record;
use crate::settings::Live;
use crate::store::{Artifact, Store};
use crate::template::Template;
use crate::volumes::{self, Opened};
use crate::worker::{Line, Progress, Worker, Workers};
use crate::zygote::Urgency;
use crate::{network, saved, snapshots};
use anyhow::{Context, Result};
use brood_api::{Command, EndCause, ErrorCode, Limits, Network};
use brood_wire::command::{INTERPRETERS, REHEARSAL};
use brood_wire::files::clone_into;
use brood_wire::worker::{Call, Lease, Phases};
use brood_wire::zygote::Shape;
use std::fs::File;
use std::num::NonZeroU64;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// A restore that times out may only show a busy host. After this many in a row, the snapshot is blamed.
const MAX_STRIKES: u32 = 3;

pub struct Launcher {
    pub workers: Workers,
    pub store: Arc<Store>,
    pub keeper: Keeper,
    pub builds: crate::shortage::Builds,
    pub capacity: Arc<Capacity>,
    pub events: Arc<Events>,
    pub settings: Live,
    /// An update needs every snapshot made again. No more than the spawn budget are made at once.
    pub snapshot_turns: tokio::sync::Semaphore,
}

impl Launcher {
    /// For a VM that should answer at once. One that is too slow for a probe is not worth waiting for.
    pub async fn in_probe_time<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        let timeout = self.settings.now().config.probe_timeout;
        let Ok(outcome) = tokio::time::timeout(timeout, step).await else {
            refuse!(GuestFailed, "it did not answer within the probe_timeout of {timeout:?}");
        };
        outcome
    }

    /// Puts the `ready_timeout` on a step.
    pub async fn in_time<T>(&self, what: &str, step: impl Future<Output = Result<T>>) -> Result<T> {
        let timeout = self.settings.now().config.ready_timeout;
        let Ok(outcome) = tokio::time::timeout(timeout, step).await else {
            refuse!(GuestFailed, "{what} took longer than the ready_timeout of {timeout:?}");
        };
        outcome
    }

    /// A jailed worker with its KVM objects made, and how long making those took.
    pub async fn blank(&self, shape: Shape, urgency: Urgency) -> Result<(Worker, Duration)> {
        let worker = self.workers.spawn(shape, urgency).await?;
        let setup = self.in_time("starting the worker", worker.hello()).await?.setup;
        Ok((worker, setup))
    }

    /// A private copy with no name, so that it goes when its worker does.
    pub async fn private_copy(&self, disk: File) -> Result<File> {
        let scratch = self.store.scratch();
        let copy = blocking(move || {
            let copy = tempfile::tempfile_in(scratch)?;
            Ok(clone_into(&disk, &copy).map(|()| copy)?)
        });
        copy.await.context("cannot clone the writable disk")
    }

    /// For a worker whose guest has yet to run.
    pub async fn filter(&self, worker: &Worker, network: &Network) -> Result<()> {
        match network::filters_differ(network, &Network::default()) {
            true => self.workers.net.set_policy(&worker.id, network).await,
            false => Ok(()),
        }
    }

    /// Also returns the guest's disk.
    pub async fn boot(
        &self,
        worker: &Worker,
        template: &Template,
        network: &Network,
    ) -> Result<(Phases, File)> {
        self.filter(worker, network).await?;
        let disk = match template.spec.saved {
            Some(_) => saved::open_disk(&template.snapshot.path)?,
            None => {
                File::open(&template.empty_disk.path).context("its empty disk is missing; build it again")?
            }
        };
        self.boot_from(worker, &template.guest, template.spec.kernel.as_deref(), &template.image, disk).await
    }

    /// From a copy of `disk`, which it returns.
    pub async fn boot_from(
        &self,
        worker: &Worker,
        guest: &Guest,
        kernel: Option<&str>,
        image: &Artifact,
        disk: File,
    ) -> Result<(Phases, File)> {
        let kernel = guest.open_kernel(kernel)?;
        let (image, disk) = (image.open_image()?, self.private_copy(disk).await?);
        let files = vec![kernel, guest.open_initramfs()?, image, disk.try_clone()?];
        let boot = worker.call_until_ready(Call::Boot { hostname: worker.id.clone() }, files);
        Ok((self.in_time("booting the guest", boot).await?, disk))
    }

    /// A snapshot that turns out to be unusable is set aside, so that the next attempt rebuilds it.
    pub async fn restore(
        &self,
        worker: &Worker,
        template: &Template,
        network: &Network,
        rehearse: bool,
    ) -> Result<Phases> {
        self.filter(worker, network).await?;
        if template.spec.saved.is_some() {
            let revived = self.revive(worker, &template.snapshot.path, &template.image).await;
            return revived.context("the template's saved memory is unusable");
        }
        let (image, snapshot) = (template.image.open_image()?, &template.snapshot);
        let generation = snapshot.generation();
        let restore = async {
            let files = snapshots::open(template)?;
            let phases = if template.spec.startup.is_some() {
                self.revive(worker, &snapshot.path, &template.image).await?
            } else {
                self.restore_from(worker, files, image).await?
            };
            if rehearse {
                self.rehearse(worker, template).await?;
            }
            snapshot.strikes.store(0, Relaxed);
            anyhow::Ok(phases)
        };
        restore.await.map_err(|error| {
            // Rot inside the memory file shows only when the guest trips over it.
            let is_to_blame = match (code_of(&error), worker.ending()) {
                (ErrorCode::BadSnapshot, _) => true,
                (_, Some(ending)) => matches!(ending.cause, EndCause::Panicked | EndCause::Failed),
                (code, None) => {
                    code == ErrorCode::GuestFailed
                        && snapshot.strikes.fetch_add(1, Relaxed) + 1 >= MAX_STRIKES
                }
            };
            if !is_to_blame {
                return error;
            }
            let error = coded(ErrorCode::BadSnapshot, error.context("the template's snapshot is unusable"));
            if snapshot.set_aside(generation, format!("{error:#}")) {
                self.events.snapshot_set_aside(&template.name, &format!("{error:#}"));
            }
            error
        })
    }

    /// Restores a guest that was saved with no command running.
    pub async fn restore_from(
        &self,
        worker: &Worker,
        [state, memory, disk]: [File; 3],
        image: File,
    ) -> Result<Phases> {
        let files = vec![state, memory, image, self.private_copy(disk).await?];
        let call = worker.call_until_ready(Call::Restore { hostname: worker.id.clone() }, files);
        self.in_time("restoring the guest", call).await
    }

    /// Restores a guest that was saved with its commands, and has no volumes.
    pub async fn revive(&self, worker: &Worker, folder: &Path, image: &Artifact) -> Result<Phases> {
        let loaded = saved::load(self, worker, folder, image, &[]).await?;
        Ok(Phases { vmm_setup: loaded.vmm_setup, ..self.go_on(worker).await? })
    }

    /// For a guest that was loaded from saved files.
    pub async fn go_on(&self, worker: &Line) -> Result<Phases> {
        self.in_time("resuming the guest", worker.call_until_ready(Call::Continue, Vec::new())).await
    }

    pub async fn mount(&self, worker: &Line, opened: &[Opened]) -> Result<()> {
        if opened.is_empty() {
            return Ok(());
        }
        let (volumes, files) = volumes::for_worker(opened)?;
        self.in_time("mounting the volumes", worker.call(Call::Mount(volumes), files)).await.map(drop)
    }

    pub async fn limit_cpu(&self, worker: &Worker, limits: &Limits) -> Result<()> {
        let Some(cpus) = limits.cpus else { return Ok(()) };
        self.workers.zygote.limit_cpu(&worker.id, scale(1000, cpus).try_into()?).await
    }

    /// Gives the worker the record and the limits that it enforces.
    pub async fn lease(&self, worker: &Line, record: &Record, defaults: &Defaults) -> Result<Phases> {
        let limits = &record.sandbox.limits;
        let lease = Lease {
            label: record.label(defaults),
            timeout: record.worker_timeout(),
            processes: limits.processes,
            disk_bytes_per_second: limits
                .disk_mib_per_second
                .and_then(|mib| NonZeroU64::new(u64::from(mib) << 20)),
            disk_requests_per_second: limits.disk_iops.and_then(|count| NonZeroU64::new(count.into())),
            console_bytes: limits.console_kib.map(|kib| kib << 10),
            network_bytes_per_second: network::bytes_per_second(&record.sandbox.network),
        };
        worker.call_until_ready(Call::Lease(lease), Vec::new()).await
    }

    /// Takes a guest once through starting a process. Before a snapshot, that brings the shell and
    /// its libraries into the page cache; in a pool member, it takes the page faults ahead of the
    /// tenant. An image without a shell rehearses as far as the failed `exec`.
    pub async fn rehearse(&self, worker: &Line, template: &Template) -> Result<()> {
        self.in_time("running `/bin/sh -c :` in the guest", run_unheard(worker, template, REHEARSAL, None))
            .await
    }

    /// Before a snapshot. An interpreter that is missing, fails or hangs is no fault of the template.
    pub async fn warm_up(&self, worker: &Line, template: &Template) -> Result<()> {
        let patience = Some(self.settings.now().config.ready_timeout / 4);
        for argv in INTERPRETERS {
            self.in_time("starting the image's interpreters", run_unheard(worker, template, argv, patience))
                .await?;
        }
        self.rehearse(worker, template).await
    }
}

async fn run_unheard(
    worker: &Line,
    template: &Template,
    argv: &[&str],
    timeout: Option<Duration>,
) -> Result<()> {
    let command = Command {
        argv: argv.iter().map(|&word| word.into()).collect(),
        workdir: Some("/".into()),
        timeout_ms: timeout.map(|timeout| u64::try_from(timeout.as_millis().max(1))).transpose()?,
        ..Command::default()
    };
    let mut running = worker.start(template.defaults.resolve(&command, false)?).await?;
    while let Progress::Output(..) = running.next().await? {}
    Ok(())
}
