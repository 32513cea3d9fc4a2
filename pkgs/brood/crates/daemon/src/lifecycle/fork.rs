//! Copies of a sandbox as it is now: forks, and templates. The original stops only while it is saved.

use crate::capacity::Promise;
use crate::daemon::Daemon;
use crate::defaults::Defaults;
use crate::error::{bad_request, blocking, refuse};
use crate::keys::{Caller, check_name};
use crate::label::{Purpose, Record, check_supported};
use crate::ladder::{Leased, timings};
use crate::ledger::Intent;
use crate::snapshots::{self, FILES};
use crate::store::link_or_clone;
use crate::template::Spec;
use crate::templates::Entry;
use crate::zygote::Urgency;
use crate::{network, saved};
use anyhow::{Context, Result};
use brood_api::limits;
use brood_api::{ForkSandbox, Sandbox, SandboxState, Source, Template};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tempfile::TempDir;

const MAX_CHILDREN: u32 = 64;

impl Daemon {
    /// The files of a sandbox that runs or is paused, in a folder of the caller's own.
    async fn capture(&self, record: &Record) -> Result<TempDir> {
        check_supported(&record.requires)?;
        record.check_uninterrupted()?;
        let Some(files) = self.saved_files(record) else {
            let line = self.sandboxes.line(&record.sandbox.id)?;
            self.launcher.capacity.check_disk_for(record.sandbox.memory_mib.into())?;
            let (staging, _hold) = saved::write(&self.launcher, &line, record).await?;
            return Ok(staging);
        };
        self.launcher.capacity.check_disk()?;
        saved::check_memory(record, &files, &self.launcher)?;
        let staging = self.launcher.store.staging()?;
        blocking(move || {
            snapshots::open_folder(&files.path)?;
            for name in FILES {
                link_or_clone(&files.path.join(name), &staging.path().join(name))?;
            }
            saved::copy_names(&files.path, staging.path()).map(|()| staging)
        })
        .await
    }

    /// All of the children, or none.
    pub async fn fork(
        self: Arc<Self>,
        id: String,
        request: ForkSandbox,
        arrival: Instant,
    ) -> Result<Vec<Sandbox>> {
        let count = request.count.unwrap_or(1);
        if !(1..=MAX_CHILDREN).contains(&count) {
            refuse!(BadRequest, "the count is {count}, and must be 1 to {MAX_CHILDREN}");
        }
        let (turn, parent) = self.turn_to_change(&id).await?;
        let defaults = self.defaults_of(&parent).await?;
        if let Some(mount) = parent.sandbox.volumes.iter().find(|mount| !mount.read_only) {
            refuse!(
                Conflict,
                "cannot fork {id}: it writes to the volume {}, which can have only one writer",
                mount.volume
            );
        }
        let mut model = Record { purpose: Purpose::Kept, key: None, saved: None, ..parent.clone() };
        model.timeout_ms = request.timeout_ms.or(parent.timeout_ms);
        let it = &mut model.sandbox;
        it.metadata.extend(request.metadata);
        (it.state, it.source, it.parent) = (SandboxState::Running, Source::Restore, Some(id.clone()));
        it.drained = false;
        (it.warning, it.paused_at, it.private_network, it.ports) = (None, None, None, Vec::new());
        request
            .timeout_ms
            .map_or(Ok(()), limits::timeout)
            .and(limits::metadata(&it.metadata))
            .map_err(bad_request)?;

        let shape = parent.shape();
        let _reserved = self.reserve(Intent {
            mounts: it.volumes.clone(),
            ..Intent::sandboxes(it.owner.clone(), count, shape)
        })?;
        let _image = self.launcher.store.image(&parent.image_id);
        let children = async {
            let promises = (0..count)
                .map(|_| self.launcher.capacity.admit_sandbox(shape, Purpose::Kept))
                .collect::<Result<Vec<_>>>()?;
            let files = self.capture(&parent).await?;
            drop(turn);
            let _ahead = self.pools.go_ahead_of_refills();
            let births = promises
                .into_iter()
                .map(|promise| self.bear(&model, &defaults, files.path(), promise, arrival));
            let children = futures_util::future::try_join_all(births).await?;
            // The next daemon kills a child that has no row.
            if let Err(error) = self.db.commit_new_sandboxes(children.iter().map(|it| &it.record)).await {
                children.iter().for_each(|child| self.db.delete_sandbox(child.worker.id.clone()));
                return Err(error);
            }
            Ok(children)
        };
        let children = children.await.with_context(|| format!("cannot fork {id}"))?;
        Ok(children.into_iter().map(|child| self.admit(child)).collect())
    }

    async fn bear(
        &self,
        model: &Record,
        defaults: &Defaults,
        files: &Path,
        promise: Promise,
        arrival: Instant,
    ) -> Result<Leased> {
        let (launcher, mut record) = (&*self.launcher, model.clone());
        let (worker, setup) = launcher.blank(record.shape(), Urgency::Request).await?;
        let volumes = self.volumes.open(&record.sandbox.volumes, launcher).await?;
        launcher.filter(&worker, &record.sandbox.network).await?;
        let loaded =
            saved::load(launcher, &worker, files, &launcher.store.image(&record.image_id), &volumes).await?;
        launcher.limit_cpu(&worker, &record.sandbox.limits).await?;
        let started = launcher.go_on(&worker).await?;
        record.set_timeout(record.timeout_ms);
        let it = &mut record.sandbox;
        (it.id, it.worker_pid, it.address) = (worker.id.clone(), Some(worker.pid), worker.address());
        (it.created_at, it.timings) =
            (crate::timestamp(Duration::ZERO), timings(arrival, setup, &[loaded, started]));
        launcher.in_time("handing over the guest", launcher.lease(&worker, &record, defaults)).await?;
        Ok(Leased { worker, record, defaults: defaults.clone(), promise })
    }

    pub async fn save(self: Arc<Self>, caller: Caller, id: String, name: String) -> Result<Template> {
        let name = caller.qualify(&name);
        check_name("template", &name).and_then(|()| self.templates.check_free(&name, false))?;
        let (turn, record) = self.turn_to_change(&id).await?;
        let (origin, shape) = (self.defaults_of(&record).await?.origin.clone(), record.shape());
        let Sandbox { disk_mib, network, volumes, .. } = record.sandbox.clone();
        if let Some(mount) = volumes.first() {
            refuse!(Conflict, "cannot save {id}: a template cannot hold the volume {}", mount.volume);
        }
        // An admin may have opened more for this one sandbox than its key may have for all.
        network::check(&network, &origin.network, caller.is_admin())?;
        let templates = self.templates.get(&name).is_err().into();
        let estimate = self.reserve(Intent {
            templates,
            ..Intent::storage(caller.owner(), u64::from(shape.memory_mib + disk_mib))
        })?;
        let _image = self.launcher.store.image(&record.image_id);
        let staging = self.capture(&record).await.with_context(|| format!("cannot save {id}"))?;
        drop(turn);
        let (saved, _files) = saved::publish(&self.launcher, staging, &id).await?;
        // The sandbox's own env stays behind, but for what its processes hold of it.
        let spec = Spec {
            image_id: record.image_id,
            config: origin.config,
            shape,
            disk_mib,
            env: origin.env,
            network,
            saved: Some(saved),
            kernel: origin.kernel,
            startup: None,
            notes: Default::default(),
            context: None,
            digest: None,
            requires: Vec::new(),
            unknown: Default::default(),
        };
        let admit = |new: &Entry| {
            drop(estimate);
            self.reserve_template(new)
        };
        self.templates.add_saved(&name, format!("sandbox:{id}"), spec, admit).await
    }
}
