//! A build from its plan to its root disk.

use super::builder::Builder;
use super::files::{Files, hold, unpack};
use super::options::disk_mib;
use super::planning::{self, at};
use super::steps::Steps;
use crate::error::{Context, Result};
use crate::state::store::Artifact;
use crate::templates::images::{self, Finder};
use brood_api::{Dockerfile, ImageNotes};
use brood_dockerfile::Stage;
use brood_image::{Config, Image};
use std::collections::BTreeMap;
use std::sync::Arc;

pub struct Built {
    /// The name of the root disk.
    pub image_id: String,
    /// This is the same as `image_id`, or for a build with no steps the id of its base image.
    pub digest: String,
    pub config: Config,
    pub notes: ImageNotes,
    /// The hash of the context.
    pub context: String,
    /// Whether the root disk was missing.
    pub made: bool,
    _root: Arc<Artifact>,
}

pub async fn build(finder: &Finder<'_>, steps: &Steps, options: &Dockerfile) -> Result<Built> {
    let job = finder.job;
    let store = &finder.launcher.host.store;
    let (plan, found) = match &job.recipe {
        Some(recipe) => planning::plan_recipe(recipe, finder, options).await?,
        None => planning::plan_text(finder, options).await?,
    };
    for warning in &plan.warnings {
        job.progress.log(&format!("warning: {warning}\n")).await;
    }
    job.charge(u64::from(disk_mib(options)) << 20)?;

    let (context, context_hash) = unpack(finder, job.upload.as_ref().map(|upload| &upload.file)).await?;
    let scratch = hold(finder, Image::empty().id());
    let mut builder = Builder {
        finder,
        steps,
        options,
        empty_disk: store.empty_disk(disk_mib(options)),
        context,
        scratch,
        images: BTreeMap::new(),
        stages: Vec::new(),
        keys: Vec::new(),
    };
    images::convert(Image::empty(), Image::empty().id(), store).await?;
    images::make_empty_disk(disk_mib(options), store).await?;
    let mut digests = BTreeMap::new();
    for (line, name, found) in found {
        let root_id = finder.root_id(&found.image);
        builder.images.insert(name, hold(finder, &root_id));
        digests.insert(root_id, found.image.id().to_owned());
        finder.make_root(found).await.with_context(|| at(finder, line))?;
    }
    if let Some(recipe) = &job.recipe {
        builder.images.extend(planning::disks_of_recipe(recipe, finder).await?);
    }

    let step_count = plan.stages.iter().map(|stage| stage.steps.len()).sum::<usize>().try_into()?;
    let mut number = 0;
    for stage in &plan.stages {
        // What the stage before wrote is held to the end, beside what this one may write.
        if let Some(before) = builder.stages.last() {
            job.charge(before.written_bytes()?)?;
        }
        let mut files = builder.files(&stage.base).clone();
        for step in &stage.steps {
            number += 1;
            files = builder.take(step, files, number, step_count).await?;
        }
        builder.stages.push(files);
    }
    let (Stage { config, .. }, files) =
        plan.stages.into_iter().zip(&builder.stages).next_back().context("it has no stage")?;
    let (Files { image_id, root, .. }, made) = builder.flatten(files).await?;
    let brood_dockerfile::Config { user, env, entrypoint, cmd, working_dir, notes, .. } = config;
    let config = Config { user, env, entrypoint, cmd, working_dir };
    let digest = digests.remove(&image_id).unwrap_or_else(|| image_id.clone());
    Ok(Built { image_id, digest, config, notes, context: context_hash, made, _root: root })
}
