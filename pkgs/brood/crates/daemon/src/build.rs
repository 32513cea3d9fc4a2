//! A template's build, up to its snapshot: from a request to a spec, and on to its disks.

use crate::daemon::Daemon;
use crate::db::{Db, TemplateRow};
use crate::dockerfile::{self, Recipe, Steps};
use crate::error::bad_request;
use crate::images::{self, Finder};
use crate::keys::{Caller, check_name};
use crate::launcher::Launcher;
use crate::ledger::Intent;
use crate::progress::Progress;
use crate::store::Store;
use crate::template::{Spec, Template};
use crate::templates::Entry;
use crate::{lock, network};
use anyhow::Result;
use brood_api::limits;
use brood_api::policy::Policy;
use brood_api::{BuildTemplate, Built, ImageNotes, Network};
use brood_image::{Config, Image};
use brood_wire::zygote::Shape;
use std::fs::File;
use std::path::Path;
use std::sync::{Arc, Mutex};

/// An archive that a client sent, and the tag to pick from it.
pub type Uploaded = (File, Option<String>);

/// A request for a template, and who waits for it.
pub struct Job<'a> {
    pub request: BuildTemplate,
    /// The image, or a Dockerfile's context.
    pub upload: Option<Uploaded>,
    /// In place of the Dockerfile's text and context.
    pub recipe: Option<Recipe>,
    pub caller: &'a Caller,
    pub progress: Progress,
    /// Charges the caller for so many bytes that are about to be written.
    pub charge: &'a (dyn Fn(u64) -> Result<()> + Sync),
}

impl Daemon {
    /// Holds a request to its key's rights and quotas, and carries it out. It should run as a task of its own.
    pub async fn build(
        self: Arc<Self>,
        caller: Caller,
        mut request: BuildTemplate,
        recipe: Option<Recipe>,
        progress: Progress,
    ) -> Result<Built> {
        self.launcher.capacity.check_open()?;
        network::check(&request.network, &Network::default(), caller.is_admin())?;
        request.name = request.name.map(|name| caller.qualify(&name));
        let (mut shape, mut reference) = (shape_of(&request), &*request.image);
        if let Some(options) = &request.dockerfile {
            dockerfile::check(&request, options, caller.is_admin())?;
            // Its VMs come one at a time, and before the template's.
            let steps = dockerfile::shape_of(options);
            shape = Shape {
                vcpus: shape.vcpus.max(steps.vcpus),
                memory_mib: shape.memory_mib.max(steps.memory_mib),
            };
            reference = options.context.as_deref().unwrap_or_default();
        }
        let upload = self.uploads.take(reference)?;
        // The size of the archive or the layers stands in for that of the root disk, which is not known yet.
        let mib =
            upload.as_ref().map(|(file, _)| file.metadata()).transpose()?.map_or(0, |it| it.len() >> 20);
        // The image's own programs run before the snapshot, in a VM of the template's size.
        let (vcpus, memory_mib) = (shape.vcpus.into(), shape.memory_mib.into());
        let templates = request.name.as_ref().is_none_or(|name| self.templates.get(name).is_err()).into();
        let intent = Intent { templates, vcpus, memory_mib, ..Intent::storage(caller.owner(), mib) };
        let estimates = Mutex::new(vec![self.reserve(intent)?]);
        let charge = |bytes: u64| {
            self.reserve(Intent::storage(caller.owner(), bytes >> 20))
                .map(|share| lock(&estimates).push(share))
        };
        let admit = |new: &Entry| {
            lock(&estimates).clear();
            self.reserve_template(new)
        };
        let job = Job { request, upload, recipe, caller: &caller, progress, charge: &charge };
        self.templates.build(job, false, admit).await
    }
}

pub async fn import_offline(state_dir: &Path, request: BuildTemplate) -> Result<()> {
    let (store, db) = (Store::open(state_dir)?, Db::open(state_dir)?);
    let image = images::open(request.image.parse().map_err(bad_request)?, &store).await?;
    let spec = spec_of(&request, &image)?;
    let name = name_for(&request, &spec)?;
    make_disks(image, &spec, &store).await?;
    let pool =
        db.templates().await?.readable.into_iter().find(|row| row.name == name).and_then(|row| row.pool);
    db.put_template(TemplateRow {
        name,
        image: request.image,
        spec,
        pool,
        declared: false,
        pool_declared: false,
        sizes: Vec::new(),
    })
    .await?;
    db.checkpoint().await
}

/// From an image with no files, for guests in which only the agent runs. Its files go when it is dropped.
pub async fn bare_template(launcher: &Launcher, name: &str) -> Result<Template> {
    let request = BuildTemplate { memory_mib: Some(64), disk_mib: Some(16), ..BuildTemplate::default() };
    let image = Image::empty();
    let (spec, guest) = (spec_of(&request, &image)?, launcher.settings.now().guest.clone());
    let template = Template::new(name.into(), String::new(), spec, guest, &launcher.store);
    make_disks(image, &template.spec, &launcher.store).await.map(|()| template)
}

pub fn shape_of(request: &BuildTemplate) -> Shape {
    Shape { vcpus: request.vcpus.unwrap_or(1), memory_mib: request.memory_mib.unwrap_or(256) }
}

fn disk_mib(request: &BuildTemplate) -> u32 {
    request.disk_mib.unwrap_or(1024)
}

/// The spec that a request asks for, given what its image says.
pub fn spec_for(
    request: &BuildTemplate,
    image_id: &str,
    config: &Config,
    notes: &ImageNotes,
) -> Result<Spec> {
    let (shape, disk_mib) = (shape_of(request), disk_mib(request));
    shape.check().and(limits::disk(disk_mib)).map_err(bad_request)?;
    Policy::parse(&request.network).map_err(bad_request)?;
    request.startup.as_ref().map_or(Ok(()), limits::startup).map_err(bad_request)?;
    let spec = Spec {
        image_id: image_id.into(),
        config: config.clone(),
        shape,
        disk_mib,
        env: request.env.clone(),
        network: request.network.clone(),
        saved: None,
        kernel: request.kernel.clone(),
        startup: request.startup.clone(),
        notes: notes.clone(),
        context: None,
        digest: None,
        requires: Vec::new(),
        unknown: Default::default(),
    };
    spec.defaults().check().map(|()| spec)
}

fn spec_of(request: &BuildTemplate, image: &Image) -> Result<Spec> {
    spec_for(request, image.id(), image.config(), &image.extras().notes)
}

fn name_for(request: &BuildTemplate, spec: &Spec) -> Result<String> {
    request.name.as_deref().map_or(Ok(()), |name| check_name("template", name))?;
    Ok(request.name.clone().unwrap_or_else(|| spec.default_name()))
}

/// Finds or builds the job's image and makes its disks, and says whether any was missing. `accept` is given the name
/// and the spec, before any layer is read if that can be, and returns what holds the disks.
pub async fn prepare<T>(
    finder: &Finder<'_>,
    steps: &Steps,
    accept: impl FnOnce(String, Spec) -> Result<T>,
) -> Result<(T, bool)> {
    let (Job { request, caller, .. }, launcher) = (finder.job, finder.launcher);
    // What is wrong whatever the image holds is refused before a registry is asked.
    spec_of(request, &Image::empty()).and_then(|spec| name_for(request, &spec))?;
    launcher.settings.now().guest.digest(request.kernel.as_deref())?;
    let accept = |spec: Spec| accept(caller.qualify(&name_for(request, &spec)?), spec);
    let (holder, made) = match &request.dockerfile {
        Some(options) => {
            let built = dockerfile::build(finder, steps, options).await?;
            let spec = spec_for(request, &built.digest, &built.config, &built.notes)?
                .on_root(built.image_id.clone());
            (accept(Spec { context: Some(built.context), ..spec })?, built.made)
        }
        None => {
            let found = finder.requested().await?;
            let holder = accept(spec_of(request, &found.image)?.on_root(finder.root_id(&found.image)))?;
            (holder, finder.make_root(found).await?)
        }
    };
    Ok((holder, images::make_empty_disk(disk_mib(request), &launcher.store).await? || made))
}

async fn make_disks(image: Image, spec: &Spec, store: &Arc<Store>) -> Result<()> {
    images::convert(image, &spec.image_id, store).await?;
    images::make_empty_disk(spec.disk_mib, store).await.map(drop)
}
