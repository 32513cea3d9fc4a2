//! Carrying out a plan, step by step.

use super::files::Files;
use super::machine::Machine;
use super::options::{disk_mib, shape_of};
use super::planning::at;
use super::steps::{Cached, Steps};
use crate::error::{Context, Error, Result};
use crate::refuse;
use crate::state::store::Artifact;
use crate::templates::images;
use crate::templates::images::Finder;
use brood_api::{BuildEvent, Dockerfile, ErrorCode, Network};
use brood_dockerfile::{Action, Base, Copy, Step};
use brood_image::{CONTEXT_FOLDER, Packed, Packer, Treatment};
use brood_wire::task::{Placement, Task};
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

/// This goes up when the same step would give other files.
const KEY_VERSION: u32 = 1;
const STEP_TIMEOUT: Duration = Duration::from_hours(6);
/// In a parcel, names and xattrs may take more room than on a disk.
const SLACK_BYTES: u64 = 256 << 20;

pub struct Builder<'a> {
    pub finder: &'a Finder<'a>,
    pub steps: &'a Steps,
    pub options: &'a Dockerfile,
    pub empty_disk: Arc<Artifact>,
    pub context: Files,
    pub scratch: Files,
    pub images: BTreeMap<String, Files>,
    /// The files of the stages that are done.
    pub stages: Vec<Files>,
    /// The cache keys of the steps so far.
    pub keys: Vec<String>,
}

impl Drop for Builder<'_> {
    fn drop(&mut self) {
        self.steps.touch(&self.keys);
    }
}

impl Builder<'_> {
    pub fn files(&self, base: &Base) -> &Files {
        match base {
            Base::Scratch => &self.scratch,
            Base::Image(name) => &self.images[name],
            Base::Stage(index) => &self.stages[*index],
        }
    }

    async fn boot(&self, files: &Files, has_network: bool) -> Result<Machine> {
        let network =
            &Network { enabled: has_network && self.options.network.enabled, ..self.options.network.clone() };
        let disk = files.step.as_ref().map_or(&self.empty_disk, |step| &step.disk);
        Machine::boot(self.finder, shape_of(self.options), network, &files.root, disk).await
    }

    /// Carries out a step on `files`, or finds it in the cache. `number` counts from 1, up to `of`.
    pub async fn take(&mut self, step: &Step, files: Files, number: u32, of: u32) -> Result<Files> {
        let line = step.line.try_into()?;
        let text = &step.text;
        let begin = |cached| BuildEvent::Step { number, of, line, text: text.clone(), cached };
        let fresh_from = self.finder.job.recipe.as_ref().and_then(|recipe| recipe.fresh_from);
        let is_fresh = self.options.no_cache || fresh_from.is_some_and(|first| first <= step.line);
        let taken = in_time(self.find_or_run(&step.action, &files, is_fresh, begin)).await;
        let step = taken.with_context(|| format!("{}: {text}", at(self.finder, step.line)))?;
        Ok(Files { step: Some(step), ..files })
    }

    async fn find_or_run(
        &mut self,
        action: &Action,
        files: &Files,
        is_fresh: bool,
        begin: impl Fn(bool) -> BuildEvent,
    ) -> Result<Arc<Cached>> {
        let Finder { job, launcher, .. } = self.finder;
        let scratch = launcher.host.store.scratch();
        let packed = if let Action::Copy(copy) = action { Some(self.gather(copy).await?) } else { None };
        let key = self.key(action, files, packed.as_ref())?;
        self.keys.push(key.clone());
        let turn = self.steps.turn(&key);
        let _turn = turn.making.lock().await;
        let cached = self.steps.get(&key).filter(|_| !is_fresh);
        job.progress.deliver(begin(cached.is_some())).await;
        if let Some(cached) = cached {
            return Ok(cached);
        }
        let machine = self.boot(files, matches!(action, Action::Run(run) if run.network)).await?;
        match (action, packed) {
            (Action::Run(run), _) => machine.run(run, &job.progress).await?,
            (Action::Copy(copy), Some(packed)) => {
                let placement = Placement {
                    destination: copy.destination.clone(),
                    rename: renames(copy, &packed),
                    owner: copy.chown.clone(),
                    mode: copy.chmod,
                };
                machine.place(placement, packed.parcel).await?
            }
            (Action::Copy(_), None) => unreachable!("its files were gathered"),
            (Action::MakeFolder { path, user }, _) => {
                let owner = Some(user.clone()).filter(|user| !user.is_empty());
                let placement = Placement { destination: path.clone(), owner, ..Placement::default() };
                machine.place(placement, Packer::new(&scratch, 0)?.finish()?.parcel).await?
            }
        }
        let step = self.steps.put(&key, &files.image_id, machine.into_disk().await?).await?;
        self.steps.touch(&self.keys);
        self.steps.trim(launcher.host.settings.now().config.step_cache_mib).await;
        Ok(step)
    }

    /// Makes a step's cache key. API keys share no step, since what one leaves depends on what its network gave it.
    fn key(&self, action: &Action, files: &Files, packed: Option<&Packed>) -> Result<String> {
        let mut action = action.clone();
        let root = files.root.path.metadata()?;
        let mut content = None;
        if let (Action::Copy(copy), Some(packed)) = (&mut action, packed) {
            // Only the files that the sources gave matter, and not where they came from.
            content = Some((&packed.digest, renames(copy, packed)));
            copy.from = None;
            copy.sources = Vec::new();
        }
        // A writable disk fits only the very root file that it was made over.
        let last_result = files.step.as_ref().map(|step| &step.result);
        let before = (&files.image_id, root.mtime(), root.mtime_nsec(), last_result);
        let tenant = self.finder.job.caller.scope();
        let all = (KEY_VERSION, tenant, disk_mib(self.options), before, action, content);
        Ok(hex::encode(Sha256::digest(serde_json::to_vec(&all)?)))
    }

    /// Sources are read in a VM, the context's too, so no path or link of theirs is ever followed on the host.
    async fn gather(&self, Copy { from, sources, inline, unpack, .. }: &Copy) -> Result<Packed> {
        let (files, root) = match from {
            Some(base) => (self.files(base), "/".into()),
            None => (&self.context, format!("/{CONTEXT_FOLDER}")),
        };
        let mut exported = None;
        if !sources.is_empty() {
            exported = Some(self.export(files, root, sources.clone()).await?);
        }
        let scratch = self.finder.launcher.host.store.scratch();
        let room = u64::from(disk_mib(self.options)) << 20;
        let treatment = Treatment { as_root: from.is_none(), unpack: *unpack };
        let inline = inline.clone();
        let waiting = Arc::new(());
        let wanted = Arc::downgrade(&waiting);
        let pack = move || {
            let mut packer = Packer::new(&scratch, room)?;
            if let Some(parcel) = exported {
                packer.add_parcel(&parcel, treatment, &wanted)?;
            }
            for (name, text) in &inline {
                packer.add_text(name, text)?;
            }
            Ok(packer.finish()?)
        };
        images::in_turn(pack).await.map_err(|error| images::blame(ErrorCode::StepFailed, error))
    }

    async fn export(&self, files: &Files, root: String, sources: Vec<String>) -> Result<File> {
        let launcher = self.finder.launcher;
        let held = files.bytes()?;
        let most = held + SLACK_BYTES;
        launcher.host.capacity.check_disk_for(held >> 20)?;
        let machine = self.boot(files, false).await?;
        machine.export(Task::Export { root, sources }, most, &launcher.host.store.scratch()).await
    }

    /// Makes one root disk of the files. Also says whether it was missing.
    pub async fn flatten(&self, files: &Files) -> Result<(Files, bool)> {
        let Some(step) = &files.step else { return Ok((files.clone(), false)) };
        let store = &self.finder.launcher.host.store;
        let flat = Files { image_id: step.result.clone(), root: store.image(&step.result), step: None };
        if flat.root.open_image().is_ok() {
            return Ok((flat, false));
        }
        self.finder.job.progress.status("making the root disk from the last step");
        // The files take room three times: as the parcel, as its contents set aside, and as the disk.
        self.finder.launcher.host.capacity.check_disk_for((3 * files.bytes()?) >> 20)?;
        let make = async {
            let parcel = self.export(files, "/".into(), vec![".".into()]).await?;
            let write = move |target: brood_image::Target| {
                target
                    .write_parcel(&parcel)
                    .map_err(|error| images::blame(ErrorCode::StepFailed, error.into()))
            };
            images::write_root(&flat.image_id, store, write).await
        };
        in_time(make).await.context("cannot make a root disk of the build's files")?;
        Ok((flat, true))
    }
}

/// Says whether the destination may be a file. As in Docker, the last of several wins, and patterns that match nothing
/// make no folder.
fn renames(Copy { sources, destination, .. }: &Copy, packed: &Packed) -> bool {
    match packed.items {
        0 => sources.iter().all(|source| source.contains(['*', '?', '['])),
        items => items == packed.sources && !destination.ends_with('/'),
    }
}

/// Limits the time of a step's work, and blames the step for whatever goes wrong inside its guest.
async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let Ok(outcome) = tokio::time::timeout(STEP_TIMEOUT, work).await else {
        refuse!(StepFailed, "it took longer than the limit of {} hours", STEP_TIMEOUT.as_secs() / 3600);
    };
    outcome.map_err(|error| match error.code {
        ErrorCode::FileRefused | ErrorCode::NotFound | ErrorCode::GuestFailed => {
            Error::new(ErrorCode::StepFailed, error)
        }
        _ => error,
    })
}
