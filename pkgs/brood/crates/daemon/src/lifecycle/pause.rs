//! Pausing a sandbox to disk, and resuming it.
//!
//! The database decides which of the two it is. The guest is held from before it is saved until its row says paused,
//! and from when it is loaded until its row says running. So whenever a daemon dies, the next one finds either files
//! that are current, or a worker to let go on. The files stay after a resume, for the sandbox to go back to if it crashes.

use super::drain::STILL_PAUSED;
use crate::daemon::Daemon;
use crate::error::{bad_request, code_of, coded, refuse};
use crate::label::{Purpose, Record, check_supported};
use crate::ladder::Leased;
use crate::ledger::Intent;
use crate::store::Artifact;
use crate::worker::Worker;
use crate::{defaults::Defaults, published, saved};
use anyhow::{Context, Result};
use brood_api::limits;
use brood_api::{ErrorCode, ResumeSandbox, Sandbox, SandboxState};
use std::sync::Arc;
use std::time::Duration;

#[derive(Clone, Copy, PartialEq)]
pub enum Pauser {
    /// Also by a timeout that it has set.
    Owner,
    /// No quota stops it, and no reserve.
    Drain,
}

impl Daemon {
    pub async fn pause(self: Arc<Self>, id: String) -> Result<Sandbox> {
        let _turn = self.sandboxes.turn(&id).await;
        self.pause_in_turn(&id, Pauser::Owner).await.with_context(|| format!("cannot pause {id}"))
    }

    pub(super) async fn pause_in_turn(&self, id: &str, by: Pauser) -> Result<Sandbox> {
        let (launcher, running) = (&*self.launcher, self.sandboxes.record(id)?);
        let Sandbox { state, owner, memory_mib, disk_mib, drained, .. } = running.sandbox.clone();
        // What it had when it was last seen running is not what is saved.
        running.check_uninterrupted()?;
        if drained && by == Pauser::Owner {
            return self.sandboxes.update(id, |record| record.sandbox.drained = false).await;
        }
        if state == SandboxState::Paused {
            return Ok(running.sandbox);
        }
        let (line, defaults) = (self.sandboxes.line(id)?, self.sandboxes.defaults(id).await?);
        if running.purpose != Purpose::Kept {
            refuse!(
                Conflict,
                "it ends with its command; only a sandbox from `create` or `run --keep` can be paused"
            );
        }
        let _reserved = self.reserve(Intent::storage(
            owner.filter(|_| by == Pauser::Owner),
            u64::from(memory_mib + disk_mib),
        ))?;
        if by == Pauser::Owner {
            launcher.capacity.check_disk_for_pause(running.shape())?;
        }
        let (staging, _hold) = saved::write(launcher, &line, &running).await?;
        saved::write_defaults(staging.path(), &defaults).await?;
        let (name, _files) = saved::publish(launcher, staging, id).await?;
        let console = launcher.in_time("reaching the worker", line.console()).await?;

        let mut paused = running.paused(name, crate::timestamp(Duration::ZERO));
        paused.sandbox.drained = by == Pauser::Drain;
        paused.sandbox.warning.take_if(|warning| !published::is_about_ports(warning));
        // If it ends or is deleted from here on, that is written after this.
        self.sandboxes.line(id)?;
        if let Err(error) = self.db.commit_sandbox(&paused, console).await {
            self.sandboxes.update(id, |_| {}).await?;
            return Err(error);
        }
        let Some(worker) = self.sandboxes.put_to_sleep(paused.clone()) else {
            // Its row must stop naming these files before they go.
            self.db.flush().await;
            refuse!(GuestFailed, "it ended meanwhile");
        };
        worker.retire(&format!("the sandbox {id} was paused")).await;
        self.sandboxes.try_to_keep(id).await;
        launcher.events.changed(&paused.sandbox, "paused");
        Ok(paused.sandbox)
    }

    pub async fn resume(self: Arc<Self>, id: String, request: ResumeSandbox) -> Result<Sandbox> {
        request.timeout_ms.map_or(Ok(()), limits::timeout).map_err(bad_request)?;
        let (_turn, record) = self.turn_to_change(&id).await?;
        match (self.saved_files(&record), request.timeout_ms) {
            (Some(files), _) => self
                .resume_in_turn(record, &files, &request)
                .await
                .with_context(|| format!("cannot resume {id}")),
            (None, Some(ms)) => self.extend(&id, ms).await,
            (None, None) => self.sandboxes.line(&id).map(|_| record.sandbox),
        }
    }

    /// For a request that needs the guest. By its turn, the sandbox may run or may have been interrupted.
    pub(super) async fn wake(self: Arc<Self>, id: String) -> Result<()> {
        let (_turn, record) = self.turn_to_change(&id).await?;
        if let Some(files) =
            self.saved_files(&record).filter(|_| record.sandbox.wake || record.sandbox.drained)
        {
            let resumed = self.resume_in_turn(record, &files, &ResumeSandbox::default()).await;
            resumed.with_context(|| format!("cannot resume {id}"))?;
        }
        Ok(())
    }

    pub(super) async fn resume_in_turn(
        &self,
        paused: Record,
        files: &Artifact,
        request: &ResumeSandbox,
    ) -> Result<Sandbox> {
        let (launcher, id, shape) = (&*self.launcher, &paused.sandbox.id, paused.shape());
        let _reserved = self.reserve(Intent::sandboxes(paused.sandbox.owner.clone(), 1, shape))?;
        check_supported(&paused.requires)?;
        let promise = match paused.sandbox.drained {
            true => launcher.capacity.admit_drained_sandbox(shape)?,
            false => launcher.capacity.admit_sandbox(shape, paused.purpose)?,
        };
        // Once it runs, only its entry there says which files are its last pause.
        self.sandboxes.keep(id).await?;
        if !request.boot {
            saved::check_memory(&paused, files, launcher).map_err(|error| advise_to_boot(id, error))?;
        }
        let defaults = saved::read_defaults(&files.path).await?;
        let worker = launcher.in_time("starting the worker", launcher.workers.spawn_again(id, shape)).await?;
        let mut record = Record { saved: None, ..paused.clone() };
        let it = &mut record.sandbox;
        (it.state, it.paused_at, it.worker_pid, it.address) =
            (SandboxState::Running, None, Some(worker.pid), worker.address());
        it.drained = false;
        it.warning.take_if(|warning| warning.starts_with(STILL_PAUSED));
        record.clear_interruption();
        record.set_timeout(request.timeout_ms.or(paused.timeout_ms));

        let console = self.db.console(id.clone()).await?;
        let revived = self.revive(&worker, &record, &defaults, files, request.boot).await;
        if let Err(error) = revived.and_then(|()| self.sandboxes.get(id)) {
            match self.sandboxes.get(id) {
                Ok(_) => drop(self.db.commit_sandbox(&paused, console).await),
                Err(_) => self.db.delete_sandbox(id.clone()),
            }
            worker.retire("it could not be resumed").await;
            return Err(if request.boot { error } else { advise_to_boot(id, error) });
        }
        let sandbox = record.sandbox.clone();
        self.sandboxes.insert(Leased { worker, record, defaults, promise });
        launcher.events.changed(&sandbox, "resumed");
        let sandboxes = self.sandboxes.clone();
        let id = id.clone();
        tokio::spawn(async move { sandboxes.try_to_keep(&id).await });
        Ok(sandbox)
    }

    async fn revive(
        &self,
        worker: &Worker,
        record: &Record,
        defaults: &Defaults,
        files: &Artifact,
        boot: bool,
    ) -> Result<()> {
        let (launcher, sandbox) = (&*self.launcher, &record.sandbox);
        let (volumes, image) =
            (self.volumes.open(&sandbox.volumes, launcher).await?, launcher.store.image(&record.image_id));
        launcher.filter(worker, &sandbox.network).await?;
        if let Some(private) = &sandbox.private_network {
            launcher.workers.net.join(&worker.id, sandbox.owner.as_deref(), private).await?;
        }
        // Once a guest may have written to the volumes, what the saved memory knows of them is wrong.
        let spoil = || _ = saved::spoil_memory(&files.path);
        if boot {
            let (guest, kernel) = (&launcher.settings.now().guest, defaults.origin.kernel.as_deref());
            launcher.boot_from(worker, guest, kernel, &image, saved::open_disk(&files.path)?).await?;
            if record.writes_to_volumes() {
                spoil();
            }
            // Before the row says that it runs, since no later daemon would mount them.
            launcher.mount(worker, &volumes).await?;
        } else {
            saved::load(launcher, worker, &files.path, &image, &volumes).await?;
        }
        launcher.limit_cpu(worker, &sandbox.limits).await?;
        launcher.in_time("handing over the guest", launcher.lease(worker, record, defaults)).await?;
        self.sandboxes.get(&sandbox.id)?;
        worker.note_lease(record);
        self.db.commit_sandbox(record, Vec::new()).await?;
        let started = if boot { Ok(()) } else { launcher.go_on(worker).await.map(drop) };
        if started.is_err() && record.writes_to_volumes() {
            spoil();
        }
        started
    }
}

fn advise_to_boot(id: &str, error: anyhow::Error) -> anyhow::Error {
    if !matches!(code_of(&error), ErrorCode::BadSnapshot | ErrorCode::GuestFailed) {
        return error;
    }
    let advice =
        format!("`brood resume --boot {id}` boots from its disk, with its files but not its processes");
    coded(ErrorCode::CannotRestore, format!("its memory cannot be restored: {error:#}; {advice}"))
}
