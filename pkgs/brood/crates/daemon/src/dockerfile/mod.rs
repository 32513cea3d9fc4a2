//! From a Dockerfile and its context to a root disk.
//!
//! Each step boots a VM on its base image's root and the writable disk that the step before it left. The last one's
//! files are then read out, and become a root disk like an image's.

mod builder;
mod machine;
mod recipe;
mod steps;

pub use recipe::{Foundation, Recipe};
pub use steps::Steps;

use crate::error::{bad_request, blocking, coded, refuse};
use crate::images::{self, Finder, Found};
use crate::network;
use crate::store::Artifact;
use anyhow::{Context, Result};
use brood_api::limits;
use brood_api::name::Name;
use brood_api::{BuildTemplate, Dockerfile, ErrorCode, ImageNotes, Network};
use brood_dockerfile::{Plan, Stage};
use brood_image::{Config, Extras, Image, Target};
use brood_wire::zygote::Shape;
use builder::{Builder, Files};
use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;

const MAX_CREDENTIALS: usize = 64;

pub struct Built {
    /// The name of the root disk.
    pub image_id: String,
    /// The same, or with no steps the id of the image that it is.
    pub digest: String,
    pub config: Config,
    pub notes: ImageNotes,
    /// The hash of the context.
    pub context: String,
    /// Whether the root disk was missing.
    pub made: bool,
    _root: Arc<Artifact>,
}

pub fn shape_of(options: &Dockerfile) -> Shape {
    Shape {
        vcpus: options.vcpus.unwrap_or(1),
        memory_mib: options.memory_mib.unwrap_or(Dockerfile::MEMORY_MIB),
    }
}

fn disk_mib(options: &Dockerfile) -> u32 {
    options.disk_mib.unwrap_or(Dockerfile::DISK_MIB)
}

/// All but the text.
pub fn check(request: &BuildTemplate, options: &Dockerfile, is_admin: bool) -> Result<()> {
    if !request.image.is_empty() || request.credential.is_some() {
        refuse!(BadRequest, "`dockerfile` stands in place of `image` and `credential`");
    }
    if options.context.as_ref().is_some_and(|context| !context.starts_with("upload:")) {
        refuse!(BadRequest, "the context is not `upload:ID`; send a tar to /v1/uploads first");
    }
    if options.credentials.len() > MAX_CREDENTIALS {
        refuse!(BadRequest, "`credentials` is over the limit of {MAX_CREDENTIALS} registries");
    }
    let sizes = shape_of(options).check().and(limits::disk(disk_mib(options))).map_err(bad_request);
    (sizes.and_then(|()| crate::defaults::check_env(&options.args)))
        .and_then(|()| network::check(&options.network, &Network::default(), is_admin))
        .context("in `dockerfile`")
}

pub async fn build(finder: &Finder<'_>, steps: &Steps, options: &Dockerfile) -> Result<Built> {
    let (job, store) = (finder.job, &finder.launcher.store);
    let (plan, found) = match &job.recipe {
        Some(recipe) => recipe.plan(finder, options).await?,
        None => plan(finder, options).await?,
    };
    for warning in &plan.warnings {
        job.progress.log(&format!("warning: {warning}\n")).await;
    }
    (job.charge)(u64::from(disk_mib(options)) << 20)?;

    let (context, context_hash) = unpack(finder, job.upload.as_ref().map(|(file, _)| file)).await?;
    let scratch = hold(finder, Image::empty().id());
    let (empty_disk, (images, stages, keys)) = (store.empty_disk(disk_mib(options)), Default::default());
    let mut builder = Builder { finder, steps, options, empty_disk, context, scratch, images, stages, keys };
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
        builder.images.extend(recipe.disks(finder).await?);
    }

    let (mut number, of) = (0, plan.stages.iter().map(|stage| stage.steps.len()).sum::<usize>().try_into()?);
    for stage in &plan.stages {
        // What the stage before wrote is held to the end, beside what this one may write.
        builder.stages.last().map_or(Ok(()), |before| (job.charge)(before.written_bytes()?))?;
        let mut files = builder.files(&stage.base).clone();
        for step in &stage.steps {
            number += 1;
            files = builder.take(step, files, [number, of]).await?;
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

fn at(finder: &Finder, line: usize) -> String {
    match (&finder.job.recipe, line) {
        (None, _) => format!("Dockerfile line {line}"),
        (Some(_), 0) => "the base".into(),
        (Some(_), _) => format!("step {line}"),
    }
}

fn hold(finder: &Finder, image_id: &str) -> Files {
    Files { image_id: image_id.into(), root: finder.launcher.store.image(image_id), step: None }
}

/// With the images that it names, each after its line and its name.
type Planned<'a> = (Plan, Vec<(usize, String, Found<'a>)>);

/// All that the text can get wrong shows before a layer is pulled.
async fn plan<'a>(finder: &'a Finder<'_>, options: &Dockerfile) -> Result<Planned<'a>> {
    let (given, refusal) = (options.clone(), |error| coded(ErrorCode::BadRequest, error));
    let (given, parsed, named) = blocking(move || {
        let parsed = brood_dockerfile::Dockerfile::parse(&given.text).map_err(refusal)?;
        let named = parsed.images(&given.args, given.target.as_deref()).map_err(refusal)?;
        Ok((given, parsed, named))
    })
    .await?;
    let (mut configs, mut all) = (BTreeMap::new(), Vec::new());
    for (line, text) in named {
        let name: Name = text.parse().map_err(bad_request).with_context(|| at(finder, line))?;
        let credential = options.credentials.get(&name.registry).cloned();
        let found = finder.in_registry(&name, &text, credential).await.with_context(|| at(finder, line))?;
        configs.insert(text.clone(), inherit(found.image.config().clone(), found.image.extras().clone()));
        all.push((line, text, found));
    }
    let plan = blocking(move || parsed.plan(&given.args, given.target.as_deref(), &configs).map_err(refusal));
    Ok((plan.await?, all))
}

fn inherit(config: Config, Extras { shell, on_build, notes }: Extras) -> brood_dockerfile::Config {
    let Config { user, env, entrypoint, cmd, working_dir } = config;
    brood_dockerfile::Config { user, env, entrypoint, cmd, working_dir, shell, on_build, notes }
}

/// A context as a root disk, with the hash of its files.
async fn unpack(finder: &Finder<'_>, tar: Option<&File>) -> Result<(Files, String)> {
    let files = hold(finder, &crate::random_hex::<32>());
    let tar = tar.map(File::try_clone).transpose()?;
    if let Some(tar) = &tar {
        // Its contents set aside, and the disk.
        finder.launcher.capacity.check_disk_for((2 * tar.metadata()?.len()) >> 20)?;
    }
    let write = move |target: Target| {
        let written = target.write_context(tar.as_ref()).context("cannot use the context");
        written.map_err(|error| images::blame(ErrorCode::BadRequest, error))
    };
    let hash = images::write_root(&files.image_id, &finder.launcher.store, write).await?;
    Ok((files, hash.context("the context's disk has a name that is taken")?))
}
