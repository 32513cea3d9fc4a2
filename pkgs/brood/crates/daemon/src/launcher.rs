//! From nothing to a ready guest: a blank worker, then a boot or a restore.

use crate::capacity::Capacity;
use crate::error::{blocking, code_of, coded, refuse};
use crate::events::Events;
use crate::settings::Live;
use crate::store::Store;
use crate::template::Template;
use crate::worker::{Line, Progress, Worker, Workers};
use crate::zygote::Urgency;
use crate::{disks, snapshots};
use anyhow::{Context, Result};
use brood_proto::api::{Command, EndCause, ErrorCode};
use brood_proto::worker::{Call, Phases};
use brood_proto::zygote::Shape;
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// A restore that times out may only show a busy host. After this many in a row, the snapshot is blamed.
const MAX_STRIKES: u32 = 3;

pub struct Launcher {
    pub workers: Workers,
    pub store: Arc<Store>,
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
    async fn private_copy(&self, disk: File) -> Result<File> {
        let scratch = self.store.scratch();
        let copy = blocking(move || {
            let copy = tempfile::tempfile_in(scratch)?;
            disks::clone_into(&disk, &copy).map(|()| copy)
        });
        copy.await.context("cannot clone the writable disk")
    }

    /// Also returns the guest's disk.
    pub async fn boot(&self, worker: &Worker, template: &Template) -> Result<(Phases, File)> {
        let kernel = File::open(&template.guest.kernel).context("cannot open the guest kernel")?;
        let image = template.open_image()?;
        let empty =
            File::open(&template.empty_disk.path).context("its empty disk is missing; build it again")?;
        let disk = self.private_copy(empty).await?;
        let files = vec![kernel, template.guest.open_initramfs()?, image, disk.try_clone()?];
        let boot = worker.call_until_ready(Call::Boot { hostname: worker.id.clone() }, files);
        Ok((self.in_time("booting the guest", boot).await?, disk))
    }

    /// A snapshot that turns out to be unusable is set aside, so that the next attempt rebuilds it.
    pub async fn restore(&self, worker: &Worker, template: &Template, rehearse: bool) -> Result<Phases> {
        let (image, snapshot) = (template.open_image()?, &template.snapshot);
        let generation = snapshot.generation();
        let restore = async {
            let [state, memory, disk] = snapshots::open(template)?;
            let files = vec![state, memory, image, self.private_copy(disk).await?];
            let call = worker.call_until_ready(Call::Restore { hostname: worker.id.clone() }, files);
            let phases = self.in_time("restoring the guest", call).await?;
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

    /// Takes a guest once through starting a process. Before a snapshot, that brings the shell and
    /// its libraries into the page cache; in a pool member, it takes the page faults ahead of the
    /// tenant. An image without a shell rehearses as far as the failed `exec`.
    pub async fn rehearse(&self, worker: &Line, template: &Template) -> Result<()> {
        let command = Command {
            argv: ["/bin/sh", "-c", ":"].map(String::from).into(),
            workdir: Some("/".into()),
            ..Command::default()
        };
        let rehearsal = async {
            let mut running = worker.start(template.defaults.resolve(&command, false)?).await?;
            while let Progress::Output(..) = running.next().await? {}
            Ok(())
        };
        self.in_time("running `/bin/sh -c :` in the guest", rehearsal).await
    }
}
