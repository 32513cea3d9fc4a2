//! From nothing to a ready guest: a blank worker, then a boot or a restore.

use crate::error::{blocking, code_of, coded, refuse};
use crate::settings::Live;
use crate::store::Store;
use crate::template::Template;
use crate::worker::{Line, Progress, Worker, Workers};
use crate::{disks, snapshots};
use anyhow::{Context, Result};
use brood_proto::api::{Command, ErrorCode};
use brood_proto::worker::{Call, Phases};
use brood_proto::zygote::Shape;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

pub struct Launcher {
    workers: Arc<Workers>,
    pub store: Arc<Store>,
    settings: Live,
}

impl Launcher {
    pub fn new(workers: Arc<Workers>, store: Arc<Store>, settings: Live) -> Self {
        Self { workers, store, settings }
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
    pub async fn blank(&self, shape: Shape) -> Result<(Worker, Duration)> {
        let worker = self.workers.spawn(shape).await?;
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
        let files = vec![kernel, File::open(&template.guest.initramfs)?, image, disk.try_clone()?];
        let boot = worker.call_until_ready(Call::Boot { hostname: worker.id.clone() }, files);
        Ok((self.in_time("booting the guest", boot).await?, disk))
    }

    /// A snapshot that turns out to be unusable is discarded, so that the next attempt rebuilds it.
    pub async fn restore(&self, worker: &Worker, template: &Template) -> Result<Phases> {
        let (image, generation) = (template.open_image()?, template.snapshot.generation());
        let restore = async {
            let [state, memory, disk] = snapshots::open(template)?;
            let files = vec![state, memory, image, self.private_copy(disk).await?];
            worker.call_until_ready(Call::Restore { hostname: worker.id.clone() }, files).await
        };
        self.in_time("restoring the guest", restore).await.map_err(|error| {
            // Damage inside the memory file shows only when the guest trips over it.
            if code_of(&error) != ErrorCode::BadSnapshot && !worker.failed_by_itself() {
                return error;
            }
            let error = coded(ErrorCode::BadSnapshot, error.context("the template's snapshot is unusable"));
            template.snapshot.discard(generation, format!("{error:#}"));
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
