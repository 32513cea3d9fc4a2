//! Making a template's snapshot. It is a cache, which is made again whenever it is missing.

use super::launch;
use super::rehearsals;
use super::startup;
use super::template::Template;
use crate::error::{Context, Result};
use crate::state::names::owner_of;
use crate::state::saved::{DISK, FILES, MEMORY, ROOT_LINK, WORKING_SET};
use crate::state::store::Artifact;
use crate::support::{blocking, lock};
use crate::vm::saving::{self, WRITE_TIMEOUT};
use crate::vm::{Launcher, Urgency, Worker};
use brood_wire::files::clone_into;
use brood_wire::worker::{Call, SEALED};
use std::collections::BTreeSet;
use std::fs::File;
use std::path::Path;
use std::sync::{Arc, Mutex};
use tokio::sync::Semaphore;

pub struct Snapshots {
    pub launcher: Arc<Launcher>,
    /// An update needs every snapshot made again. No more than the spawn budget are made at once.
    turns: Semaphore,
    /// The keys for which one is being made in the background.
    busy_keys: Mutex<BTreeSet<String>>,
}

impl Snapshots {
    pub fn new(launcher: Arc<Launcher>) -> Self {
        let budget = launcher.host.settings.now().config.spawn_budget.get();
        Self {
            launcher,
            turns: Semaphore::new(budget.min(Semaphore::MAX_PERMITS)),
            busy_keys: Mutex::default(),
        }
    }

    /// Says whether it had to be made. Concurrent callers share one attempt if it succeeds.
    pub async fn ensure(&self, template: &Template) -> Result<bool> {
        if let Some(working_set) = &template.saved_working_set {
            self.ensure_working_set(template, working_set).await;
            return Ok(false);
        }
        let snapshot = &template.snapshot;
        let _making = snapshot.making.lock().await;
        if snapshot.exists() {
            if launch::has_current_root(template) || !template.image.exists() {
                return Ok(false);
            }
            snapshot.discard();
        }
        let outcome = self.make(template).await.context("cannot make the template's snapshot");
        match &outcome {
            Ok(()) => tracing::info!(template = template.name, "made a snapshot of {}", template.name),
            Err(error) => *lock(&snapshot.last_error) = Some(error.to_string()),
        }
        outcome.map(|()| true)
    }

    /// No quota counts these, so a key has one at a time. The next create that finds one missing asks again.
    pub fn ensure_in_background(self: Arc<Self>, template: Arc<Template>) {
        let is_being_made = template.snapshot.making.try_lock().is_err();
        let is_whole = template.snapshot.exists() && !lacks_working_set(&template);
        if is_whole || is_being_made {
            return;
        }
        if let Some(owner) = owner_of(&template.name)
            && !lock(&self.busy_keys).insert(owner.into())
        {
            return;
        }
        tokio::spawn(async move {
            if let Err(error) = self.ensure(&template).await {
                tracing::warn!(template = template.name, "{}: {error}", template.name);
            }
            if let Some(owner) = owner_of(&template.name) {
                lock(&self.busy_keys).remove(owner);
            }
        });
    }

    /// A saved template works without one, so a failure is only logged, and this daemon does not try again.
    async fn ensure_working_set(&self, template: &Template, working_set: &Arc<Artifact>) {
        let _making = working_set.making.lock().await;
        if !lacks_working_set(template) {
            return;
        }
        let launcher = &*self.launcher;
        // On a full host, the next create or refill asks again.
        let Ok(_promise) = launcher.host.capacity.admit_snapshot(Some(template.spec.shape)) else { return };
        let recorded = async {
            let staging = launcher.host.store.staging()?;
            let file = staging.path().join(WORKING_SET);
            rehearsals::record(launcher, template, &template.snapshot.path, &file).await?;
            working_set.publish(file, staging).await
        };
        if let Err(error) = recorded.await {
            tracing::warn!(template = template.name, "{} has no working set: {error}", template.name);
            *lock(&working_set.last_error) = Some(error.to_string());
        }
    }

    /// It uses a VM of its own, which no tenant ever gets.
    async fn make(&self, template: &Template) -> Result<()> {
        let launcher = &*self.launcher;
        let spec = &template.spec;
        let owner = owner_of(&template.name);
        let mut turn = Some(self.turns.acquire().await?);
        let has_own_commands = spec.startup.is_some() || !spec.rehearse.is_empty();
        let is_untrusted = owner.is_some() || has_own_commands;
        let _promise = launcher.host.capacity.admit_snapshot(is_untrusted.then_some(spec.shape))?;
        let (worker, _) = launcher.blank(spec.shape, Urgency::Refill).await?;
        launcher.workers.network.set_owner_soon(&worker.id, owner);
        let _watched = launcher.builds.watch(&worker, owner, spec.shape, spec.disk_mib);
        let (_, live_disk) = launch::boot(launcher, &worker, template, &spec.network).await?;
        // Those may take an hour, and other templates must not wait for them.
        drop(turn.take_if(|_| has_own_commands));
        rehearsals::warm_up(launcher, &worker, template).await?;
        startup::run(launcher, &worker, template).await?;

        let staging = launcher.host.store.staging()?;
        let folder = staging.path().to_owned();
        std::fs::hard_link(&template.image.path, folder.join(ROOT_LINK))?;
        if has_own_commands {
            launcher.host.capacity.check_disk_for(spec.shape.memory_mib.into())?;
        }
        if spec.startup.is_some() {
            let _hold = saving::save_whole_into(launcher, &worker, &worker.id, &folder).await?;
            finish(&worker).await;
        } else {
            write_idle_guest(&worker, live_disk, &folder).await?;
        }
        for name in [MEMORY, DISK] {
            File::open(folder.join(name))?.set_modified(SEALED)?;
        }
        startup::try_clone(launcher, template, &folder).await?;
        let working_set = folder.join(WORKING_SET);
        rehearsals::record(launcher, template, &folder, &working_set)
            .await
            .context("its first clone failed")?;
        template.snapshot.publish(folder, staging).await
    }
}

/// Writes a guest that runs no command, and ends its worker.
async fn write_idle_guest(worker: &Worker, live_disk: File, folder: &Path) -> Result<()> {
    let [state, memory, disk] = FILES.map(|name| File::create_new(folder.join(name)));
    let written = tokio::time::timeout(WRITE_TIMEOUT, worker.call(Call::Snapshot, vec![state?, memory?]));
    written.await.context("writing it took too long")??;
    finish(worker).await;
    blocking(move || {
        // The host may have lost a write that it had taken.
        live_disk.sync_data()?;
        Ok(clone_into(&live_disk, &disk?)?)
    })
    .await
}

/// Says whether the template was saved with its memory, and nobody has tried to record its working set.
fn lacks_working_set(template: &Template) -> bool {
    let is_untried = |it: &Arc<Artifact>| !it.exists() && lock(&it.last_error).is_none();
    template.saved_working_set.as_ref().is_some_and(is_untried) && template.has_snapshot()
}

/// Once the worker is gone, nobody can write to the files that it was given.
async fn finish(worker: &Worker) {
    worker.kill("its snapshot is made");
    worker.exited().await;
}
