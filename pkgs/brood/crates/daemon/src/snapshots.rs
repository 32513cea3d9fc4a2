//! A template's snapshot. It is a cache: made when missing, and set aside on any mismatch.

use crate::error::{blocking, coded, refuse};
use crate::keys::owner_of;
use crate::launcher::Launcher;
use crate::template::Template;
use crate::worker::Worker;
use crate::zygote::Urgency;
use crate::{lock, saved, startup};
use anyhow::{Context, Result};
use brood_api::ErrorCode;
use brood_wire::files::clone_into;
use brood_wire::worker::{Call, SEALED};
use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub const FILES: [&str; 3] = ["state", "memory", "disk"];
/// Enough to scan and write the largest guest's memory.
pub const WRITE_TIMEOUT: Duration = Duration::from_mins(10);
pub const ROOT_LINK: &str = "root";

/// The state, memory and disk.
pub fn open(template: &Template) -> Result<[File; 3]> {
    let files = open_folder(&template.snapshot.path)?;
    for (name, file) in FILES.iter().zip(&files).skip(1) {
        if file.metadata()?.modified()? != SEALED {
            refuse!(BadSnapshot, "its {name} file has been truncated or overwritten");
        }
    }
    if !has_current_root(template) {
        refuse!(BadSnapshot, "the root disk has been made again since");
    }
    Ok(files)
}

pub fn open_folder(folder: &Path) -> Result<[File; 3]> {
    let [state, memory, disk] = FILES.map(|name| {
        File::open(folder.join(name)).map_err(|error| {
            // Running out of descriptors, say, is no reason to discard a snapshot.
            let missing = error.kind() == std::io::ErrorKind::NotFound;
            coded(
                if missing { ErrorCode::BadSnapshot } else { ErrorCode::Internal },
                format!("its {name} file: {error}"),
            )
        })
    });
    Ok([state?, memory?, disk?])
}

/// The guest's page cache describes the very file that it booted from, which another version of
/// `mkfs.erofs` may lay out differently. So a snapshot holds a hard link to that file.
fn has_current_root(template: &Template) -> bool {
    let inode = |path: &Path| path.metadata().map(|about| about.ino()).ok();
    inode(&template.snapshot.path.join(ROOT_LINK)) == inode(&template.image.path)
}

/// Says whether it had to be made. Concurrent callers share one attempt if it succeeds.
pub async fn ensure(launcher: &Launcher, template: &Template) -> Result<bool> {
    if template.spec.saved.is_some() {
        return Ok(false);
    }
    let snapshot = &template.snapshot;
    let _making = snapshot.making.lock().await;
    if snapshot.exists() {
        if has_current_root(template) || !template.image.exists() {
            return Ok(false);
        }
        snapshot.discard();
    }
    let outcome = make(launcher, template).await.context("cannot make the template's snapshot");
    match &outcome {
        Ok(()) => tracing::info!(template = template.name, "made a snapshot of {}", template.name),
        Err(error) => *lock(&snapshot.last_error) = Some(format!("{error:#}")),
    }
    outcome.map(|()| true)
}

/// No quota counts these, so a key has one at a time. The next cold boot asks again.
pub fn ensure_in_background(launcher: Arc<Launcher>, template: Arc<Template>) {
    static BUSY_KEYS: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let owner = owner_of(&template.name).map(String::from);
    let is_wanted = !template.snapshot.exists() && template.snapshot.making.try_lock().is_ok();
    if is_wanted && owner.as_ref().is_none_or(|owner| lock(&BUSY_KEYS).insert(owner.clone())) {
        tokio::spawn(async move {
            if let Err(error) = ensure(&launcher, &template).await {
                tracing::warn!(template = template.name, "{}: {error:#}", template.name);
            }
            owner.into_iter().for_each(|owner| _ = lock(&BUSY_KEYS).remove(&owner));
        });
    }
}

/// In a VM of its own, which no tenant ever uses.
async fn make(launcher: &Launcher, template: &Template) -> Result<()> {
    let (spec, mut turn) = (&template.spec, Some(launcher.snapshot_turns.acquire().await?));
    let is_untrusted = owner_of(&template.name).is_some() || spec.startup.is_some();
    let _promise = launcher.capacity.admit_snapshot(is_untrusted.then_some(spec.shape))?;
    let (worker, _) = launcher.blank(spec.shape, Urgency::Refill).await?;
    launcher.workers.net.set_owner_soon(&worker.id, owner_of(&template.name));
    let _watched = launcher.builds.watch(&worker, owner_of(&template.name), spec.shape, spec.disk_mib);
    let (_, live_disk) = launcher.boot(&worker, template, &spec.network).await?;
    launcher.warm_up(&worker, template).await?;
    // A start-up may take an hour, and other templates must not wait for it.
    drop(turn.take_if(|_| spec.startup.is_some()));
    startup::run(launcher, &worker, template).await?;

    let staging = launcher.store.staging()?;
    let folder = staging.path().to_owned();
    std::fs::hard_link(&template.image.path, folder.join(ROOT_LINK))?;
    if spec.startup.is_some() {
        launcher.capacity.check_disk_for(spec.shape.memory_mib.into())?;
        let _hold = saved::write_into(launcher, &worker, &worker.id, &folder).await?;
        finish(&worker).await;
    } else {
        let [state, memory, disk] = FILES.map(|name| File::create_new(folder.join(name)));
        let written = tokio::time::timeout(WRITE_TIMEOUT, worker.call(Call::Snapshot, vec![state?, memory?]));
        written.await.context("writing it took too long")??;
        finish(&worker).await;
        blocking(move || {
            // The host may have lost a write that it had taken.
            live_disk.sync_data()?;
            Ok(clone_into(&live_disk, &disk?)?)
        })
        .await?;
    }
    for name in &FILES[1..] {
        File::open(folder.join(name))?.set_modified(SEALED)?;
    }
    match &spec.startup {
        Some(_) => startup::try_clone(launcher, template, &folder).await?,
        None => record_working_set(launcher, template, &folder).await.context("its first clone failed")?,
    }
    template.snapshot.publish(folder, staging).await
}

/// A first clone does what each will, and notes in the state which pages it has written.
async fn record_working_set(launcher: &Launcher, template: &Template, folder: &Path) -> Result<()> {
    let (worker, _) = launcher.blank(template.spec.shape, Urgency::Recording).await?;
    launcher.filter(&worker, &template.spec.network).await?;
    launcher.restore_from(&worker, open_folder(folder)?, template.image.open_image()?).await?;
    launcher.rehearse(&worker, template).await?;
    let state = File::options().read(true).write(true).open(folder.join(FILES[0]))?;
    launcher.in_time("recording its working set", worker.call(Call::RecordWorkingSet, vec![state])).await?;
    finish(&worker).await;
    Ok(())
}

/// Once the worker is gone, nobody can write to the files that it was given.
async fn finish(worker: &Worker) {
    worker.kill("its snapshot is made");
    worker.exited().await;
}
