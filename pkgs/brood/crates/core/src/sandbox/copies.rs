//! Copies of a sandbox as it is now: forks, and templates. The original stops only while it is saved.

use super::birth::{self, Newborn};
use super::handle::{Handle, Turn};
use super::lease::lease_of;
use super::model::{Profile, Running, Sandbox, Status};
use super::parts::Sandboxes;
use super::stored::to_record;
use crate::clock::Now;
use crate::error::{Context, Error, Result};
use crate::host::capacity::Promise;
use crate::host::keys::Caller;
use crate::host::policy;
use crate::host::quotas::{Amounts, Intent};
use crate::pools::ladder::timings;
use crate::refuse;
use crate::state::defaults::Defaults;
use crate::state::names::{check_template_name, owner_of};
use crate::state::record::{Purpose, check_supported};
use crate::state::spec::Spec;
use crate::state::{saved, stamps};
use crate::support::{blocking, to_completion};
use crate::templates::Entry;
use crate::vm::{Equipment, Start, saving};
use brood_api::{ForkSandbox, Source, limits};
use futures_util::future::try_join_all;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tempfile::TempDir;

const MAX_CHILDREN: u32 = 64;

/// Makes all of the children, or none.
pub async fn fork(
    shared: &Arc<Sandboxes>,
    parent: Handle,
    request: ForkSandbox,
    arrival: Instant,
) -> Result<Vec<Sandbox>> {
    to_completion(fork_now(shared.clone(), parent, request, arrival)).await
}

/// A template that had the name is replaced. With `disk_only`, its sandboxes boot from the original's disk.
pub async fn save_as_template(
    shared: &Arc<Sandboxes>,
    caller: Caller,
    original: Handle,
    name: &str,
    disk_only: bool,
) -> Result<Entry> {
    let name = caller.qualify(name);
    to_completion(save_now(shared.clone(), caller, original, name, disk_only)).await
}

async fn fork_now(
    shared: Arc<Sandboxes>,
    parent: Handle,
    request: ForkSandbox,
    arrival: Instant,
) -> Result<Vec<Sandbox>> {
    let id = parent.id();
    let count = request.count.unwrap_or(1);
    if !(1..=MAX_CHILDREN).contains(&count) {
        refuse!(BadRequest, "the count is {count}, and must be 1 to {MAX_CHILDREN}");
    }
    let turn = parent.take_turn().await?;
    let defaults = turn.defaults().await?;
    let model = model_for_children(&turn.sandbox.profile, request)?;
    let intent = Intent::new(model.owner.as_deref(), Amounts::running(count, model.shape));
    let _reserved = shared.ledger.reserve(intent.with_mounts(&model.volumes))?;
    // The parent may be removed before the children hold it.
    let _root = shared.host.store.image(&model.image_id);
    let children = fork_children(&shared, turn, &model, &defaults, count, arrival).await;
    let children = children.with_context(|| format!("cannot fork {id}"))?;
    Ok(children.into_iter().map(|child| birth::admit_new(&shared, child).sandbox()).collect())
}

/// Each child has this profile, but for its id, its rung and its times.
fn model_for_children(parent: &Profile, request: ForkSandbox) -> Result<Profile> {
    if let Some(mount) = parent.volumes.iter().find(|mount| !mount.read_only) {
        let Profile { id, .. } = parent;
        let volume = &mount.volume;
        refuse!(
            Conflict,
            "cannot fork {id}: it writes to the volume {volume}, which can have only one writer"
        );
    }
    let mut model = Profile {
        parent: Some(parent.id.clone()),
        purpose: Purpose::Kept,
        idempotency_key: None,
        timeout_ms: request.timeout_ms.or(parent.timeout_ms),
        private_network: None,
        ports: Vec::new(),
        closed_ports: None,
        checkpoints: Default::default(),
        last_rollback: None,
        next_command: None,
        ..parent.clone()
    };
    model.metadata.extend(request.metadata);
    request.timeout_ms.map_or(Ok(()), limits::timeout).map_err(Error::bad_request)?;
    limits::metadata(&model.metadata).map_err(Error::bad_request)?;
    Ok(model)
}

async fn fork_children(
    shared: &Sandboxes,
    turn: Turn,
    model: &Profile,
    defaults: &Arc<Defaults>,
    count: u32,
    arrival: Instant,
) -> Result<Vec<Newborn>> {
    let admit = |_| shared.host.capacity.admit_sandbox(model.shape, Purpose::Kept);
    let promises = (0..count).map(admit).collect::<Result<Vec<_>>>()?;
    let files = capture(shared, turn, false).await?;
    let _refill = shared.pools.note_request_for_blank(model.shape);
    let _ahead = shared.pools.go_ahead_of_refills();
    let fork_one = |promise| fork_child(shared, model, defaults, files.path(), promise, arrival);
    let children = try_join_all(promises.into_iter().map(fork_one)).await?;
    // The next daemon kills a child that has no row, so it adopts all of them or none.
    let records: Vec<_> = children.iter().map(|child| to_record(&child.sandbox)).collect();
    shared.host.db.commit_new_sandboxes(&records).await?;
    Ok(children)
}

async fn fork_child(
    shared: &Sandboxes,
    model: &Profile,
    defaults: &Arc<Defaults>,
    folder: &Path,
    promise: Promise,
    arrival: Instant,
) -> Result<Newborn> {
    let launcher = &shared.launcher;
    let (worker, setup) = shared.pools.blank_worker(model.shape).await?;
    let volumes = &shared.volumes.open(&model.volumes).await?;
    let root = shared.host.store.image(&model.image_id).open_image()?;
    let equipment = Equipment { cpus: model.limits.cpus, ..Equipment::default() };
    let (source, phases) = if saved::is_disk_only(folder) {
        let files = &shared.host.settings.now().boot_files;
        let start =
            Start::Boot { files, kernel: defaults.origin.kernel.as_deref(), disk: saved::open_disk(folder)? };
        let booted = launcher.bring_up(&worker, &model.network, root, start).await?;
        launcher.equip(&worker, &Equipment { volumes, ..equipment }).await?;
        (Source::Cold, vec![booted.phases])
    } else {
        let loaded =
            launcher.bring_up(&worker, &model.network, root, Start::Load { folder, volumes }).await?;
        launcher.equip(&worker, &equipment).await?;
        (Source::Restore, vec![loaded.phases, launcher.let_run(&worker).await?])
    };

    let now = Now::read();
    let profile = Profile {
        id: worker.id.clone(),
        created_at: now.timestamp(Duration::ZERO),
        source,
        timings: timings(arrival, setup, &phases),
        ..model.clone()
    };
    let running = Running::new(worker.pid, worker.address(), profile.deadline_from(now));
    let sandbox = Sandbox { profile: Arc::new(profile), status: Status::Running(running) };
    launcher.lease(&worker, lease_of(&sandbox, defaults)?).await?;
    Ok(Newborn { sandbox, worker, promise, defaults: defaults.clone(), listeners: Vec::new() })
}

async fn save_now(
    shared: Arc<Sandboxes>,
    caller: Caller,
    original: Handle,
    name: String,
    disk_only: bool,
) -> Result<Entry> {
    let Sandboxes { host, templates, ledger, .. } = &*shared;
    let id = original.id();
    check_template_name(&name)?;
    templates.check_free(&name)?;
    let turn = original.take_turn().await?;
    let origin = turn.defaults().await?.origin.clone();
    let profile = turn.sandbox.profile.clone();
    if let Some(mount) = profile.volumes.first() {
        refuse!(Conflict, "cannot save {id}: a template cannot hold the volume {}", mount.volume);
    }
    // An admin may have opened more for this one sandbox than its key may have for all.
    policy::check(&profile.network, &origin.network, caller.is_admin())?;
    let amounts = Amounts {
        templates: (!templates.catalog.has(&name)).into(),
        ..Amounts::storage(profile.storage_mib())
    };
    let estimate = ledger.reserve(Intent::new(caller.owner().as_deref(), amounts))?;
    // The original may be removed before the template holds it.
    let _root = host.store.image(&profile.image_id);
    let staging = capture(&shared, turn, disk_only).await.with_context(|| format!("cannot save {id}"))?;
    // The workers of each key that may use the template get its files.
    let stays_with_its_key = owner_of(&name).is_some() && owner_of(&name) == profile.owner.as_deref();
    let staging = if stays_with_its_key {
        staging
    } else {
        let is_snapshot_public = owner_of(&profile.template).is_none();
        blocking(move || saved::forget_earlier_saves(staging.path(), is_snapshot_public).map(|()| staging))
            .await?
    };
    let (saved, _files) = host.keeper.publish(staging, id).await?;
    let spec = Spec {
        // The sandbox's own env stays behind, but for what its processes hold of it.
        env: origin.env,
        network: profile.network.clone(),
        saved: Some(saved),
        kernel: origin.kernel,
        ..Spec::new(profile.image_id.clone(), origin.config, profile.shape, profile.disk_mib)
    };
    templates.add_saved(&name, format!("sandbox:{id}"), spec, estimate).await
}

/// Puts the files of a running or paused sandbox into a folder of the caller's own, and ends the turn. They lack the
/// memory if `disk_only` is set, or if the sandbox is paused without it.
async fn capture(shared: &Sandboxes, turn: Turn, disk_only: bool) -> Result<TempDir> {
    let host = &shared.host;
    let sandbox = &turn.sandbox;
    check_supported(&sandbox.profile.requires)?;
    let Some(files) = turn.current_files()? else {
        let worker = turn.handle().worker()?;
        host.capacity.check_disk_for(sandbox.profile.shape.memory_mib.into())?;
        let staging = host.store.staging()?;
        let _hold = if disk_only {
            saving::save_disk_into(&shared.launcher, &worker, staging.path()).await?
        } else {
            saving::save_into(&shared.launcher, &worker, sandbox.id(), staging.path()).await?
        };
        return Ok(staging);
    };
    host.capacity.check_disk()?;
    stamps::check_memory(&to_record(sandbox), &host.store)?;
    let staging = host.store.staging()?;
    let link = if disk_only { saved::link_disk } else { saved::link_machine };
    blocking(move || link(&files.path, staging.path()).map(|()| staging)).await
}
