//! A template's build, up to its snapshot: from a request to a spec, and on to its disks.

use super::dockerfile::{self, Steps};
use super::images::{self, Finder};
use super::job::BuildJob;
use super::template::Template;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::state::db::{Db, TemplateRow};
use crate::state::names::check_template_name;
use crate::state::spec::Spec;
use crate::state::store::Store;
use brood_api::policy::Policy;
use brood_api::{BuildTemplate, ImageNotes, limits};
use brood_image::{Config, Image};
use brood_wire::zygote::Shape;
use std::path::Path;
use std::sync::Arc;

/// Adds a template to a state folder that no daemon is using. It makes no snapshot.
pub async fn import_offline(state_dir: &Path, request: BuildTemplate) -> Result<()> {
    let store = Store::open(state_dir)?;
    let db = Db::open(state_dir)?;
    let image = images::open(request.image.parse().map_err(Error::bad_request)?, &store).await?;
    let spec = spec_of(&request, &image)?;
    let name = name_for(&request, &spec)?;
    make_disks(image, &spec, &store).await?;
    let old = db.templates().await?.readable.into_iter().find(|row| row.name == name);
    let pool = old.and_then(|row| row.pool);
    db.put_template(TemplateRow { pool, ..TemplateRow::new(name, request.image, spec) }).await?;
    db.checkpoint().await
}

/// Makes a template of an image with no files, for guests in which only the agent runs. Its files go when it is
/// dropped.
pub async fn bare_template(host: &Host, name: &str) -> Result<Template> {
    let request = BuildTemplate { memory_mib: Some(64), disk_mib: Some(16), ..BuildTemplate::default() };
    let image = Image::empty();
    let spec = spec_of(&request, &image)?;
    let boot_files = host.settings.now().boot_files.clone();
    let template = Template::new(name.into(), String::new(), spec, boot_files, &host.store);
    make_disks(image, &template.spec, &host.store).await?;
    Ok(template)
}

pub fn shape_of(request: &BuildTemplate) -> Shape {
    Shape { vcpus: request.vcpus.unwrap_or(1), memory_mib: request.memory_mib.unwrap_or(256) }
}

fn disk_mib(request: &BuildTemplate) -> u32 {
    request.disk_mib.unwrap_or(1024)
}

/// Makes the spec that a request asks for, given what its image says.
pub fn spec_for(
    request: &BuildTemplate,
    image_id: &str,
    config: &Config,
    notes: &ImageNotes,
) -> Result<Spec> {
    let shape = shape_of(request);
    let disk_mib = disk_mib(request);
    shape.check().map_err(Error::bad_request)?;
    limits::disk(disk_mib).map_err(Error::bad_request)?;
    Policy::parse(&request.network).map_err(Error::bad_request)?;
    if let Some(startup) = &request.startup {
        limits::startup(startup).map_err(Error::bad_request)?;
    }
    limits::rehearsals(&request.rehearse).map_err(Error::bad_request)?;
    let spec = Spec {
        env: request.env.clone(),
        network: request.network.clone(),
        kernel: request.kernel.clone(),
        startup: request.startup.clone(),
        rehearse: request.rehearse.clone(),
        notes: notes.clone(),
        ..Spec::new(image_id.into(), config.clone(), shape, disk_mib)
    };
    let defaults = spec.defaults();
    defaults.check()?;
    defaults.check_size_for_template()?;
    Ok(spec)
}

fn spec_of(request: &BuildTemplate, image: &Image) -> Result<Spec> {
    spec_for(request, image.id(), image.config(), &image.extras().notes)
}

fn name_for(request: &BuildTemplate, spec: &Spec) -> Result<String> {
    let Some(name) = &request.name else { return Ok(spec.default_name()) };
    check_template_name(name)?;
    Ok(name.clone())
}

/// Finds or builds the job's image and makes its disks, and says whether any was missing. `accept` is given the name
/// and the spec, before any layer is read if that can be, and returns what holds the disks.
pub async fn prepare<T>(
    finder: &Finder<'_>,
    steps: &Steps,
    accept: impl FnOnce(String, Spec) -> Result<T>,
) -> Result<(T, bool)> {
    let BuildJob { request, caller, .. } = finder.job;
    let launcher = finder.launcher;
    // What is wrong whatever the image holds is refused before a registry is asked.
    name_for(request, &spec_of(request, &Image::empty())?)?;
    launcher.host.settings.now().boot_files.digest(request.kernel.as_deref())?;
    let accept = |spec: Spec| accept(caller.qualify(&name_for(request, &spec)?), spec);
    let (holder, made_root) = match &request.dockerfile {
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
    let made_disk = images::make_empty_disk(disk_mib(request), &launcher.host.store).await?;
    Ok((holder, made_root || made_disk))
}

async fn make_disks(image: Image, spec: &Spec, store: &Arc<Store>) -> Result<()> {
    images::convert(image, &spec.image_id, store).await?;
    images::make_empty_disk(spec.disk_mib, store).await?;
    Ok(())
}
