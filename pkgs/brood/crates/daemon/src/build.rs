//! The steps of a template's build that need no VM: from a request to a spec, and on to its disks.

use crate::db::{Db, TemplateRow};
use crate::error::{bad_request, blocking, code_of, coded, refuse};
use crate::keys::{Caller, check_name};
use crate::launcher::Launcher;
use crate::progress::Progress;
use crate::store::{Artifact, Store};
use crate::template::{Spec, Template};
use crate::{disks, pulls};
use anyhow::{Context, Result};
use brood_image::{Image, Unavailable, Unreadable};
use brood_proto::api::{BuildTemplate, ErrorCode};
use brood_proto::limits;
use brood_proto::policy::Policy;
use brood_proto::reference::{Location, Reference};
use brood_proto::zygote::Shape;
use brood_registry::{Access, Cache};
use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use tokio::sync::Semaphore;

/// Further builds wait their turn to convert an image.
static CONVERSIONS: Semaphore = Semaphore::const_new(2);

/// An archive that a client sent, and the tag to pick from it.
pub type Uploaded = (File, Option<String>);

/// A request for a template, and who waits for it.
pub struct Job<'a> {
    pub request: BuildTemplate,
    pub upload: Option<Uploaded>,
    pub caller: &'a Caller,
    pub progress: Progress,
    /// Charges the caller for so many bytes that are about to be pulled.
    pub charge: &'a (dyn Fn(u64) -> Result<()> + Sync),
}

pub async fn import_offline(state_dir: &Path, request: BuildTemplate) -> Result<()> {
    let (store, db) = (Store::open(state_dir)?, Db::open(state_dir)?);
    let image = open(request.image.parse().map_err(bad_request)?, &store).await?;
    let (name, spec) = identify(&request, &image)?;
    make_disks(image, &spec, &store).await?;
    let pool = db.templates().await?.into_iter().find(|row| row.name == name).and_then(|row| row.pool);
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
    db.run(|db| Ok(db.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?)).await
}

/// From an image with no files, for guests in which only the agent runs. Its files go when it is dropped.
pub async fn bare_template(launcher: &Launcher, name: &str) -> Result<Template> {
    let request = BuildTemplate { memory_mib: Some(64), disk_mib: Some(16), ..BuildTemplate::default() };
    let image = Image::empty();
    let (spec, guest) =
        (spec_for(&request, image.id(), image.config())?, launcher.settings.now().guest.clone());
    let template = Template::new(name.into(), String::new(), spec, guest, &launcher.store);
    make_disks(image, &template.spec, &launcher.store).await.map(|_| template)
}

pub fn shape_of(request: &BuildTemplate) -> Shape {
    Shape { vcpus: request.vcpus.unwrap_or(1), memory_mib: request.memory_mib.unwrap_or(256) }
}

/// The spec that a request asks for, given what its image says.
pub fn spec_for(request: &BuildTemplate, image_id: &str, config: &brood_image::Config) -> Result<Spec> {
    let (shape, disk_mib) = (shape_of(request), request.disk_mib.unwrap_or(1024));
    shape.check().and(limits::disk(disk_mib)).map_err(bad_request)?;
    Policy::parse(&request.network).map_err(bad_request)?;
    request.startup.as_ref().map_or(Ok(()), limits::startup).map_err(bad_request)?;
    let BuildTemplate { env, network, kernel, startup, .. } = request.clone();
    let (image_id, config) = (image_id.into(), config.clone());
    let spec = Spec { image_id, config, shape, disk_mib, env, network, saved: None, kernel, startup };
    spec.defaults().check().map(|()| spec)
}

/// The template's name, and its spec.
fn identify(request: &BuildTemplate, image: &Image) -> Result<(String, Spec)> {
    request.name.as_deref().map_or(Ok(()), |name| check_name("template", name))?;
    let spec = spec_for(request, image.id(), image.config())?;
    Ok((request.name.clone().unwrap_or_else(|| spec.default_name()), spec))
}

async fn open(reference: Reference, store: &Store) -> Result<Image> {
    if !reference.path.is_absolute() {
        refuse!(BadRequest, "the path in {:?} is not absolute", reference.to_string());
    }
    let scratch = store.scratch();
    blocking(move || Image::open(&reference, &scratch)).await.map_err(blame_image)
}

/// Finds the job's image and makes its disks, and says whether any was missing. `accept` is given the name and the
/// spec before any layer is read, and returns what holds the disks.
pub async fn prepare<T>(
    job: &Job<'_>,
    launcher: &Launcher,
    cache: &Cache,
    accept: impl FnOnce(String, Spec) -> Result<T>,
) -> Result<(T, bool)> {
    let (Job { request, caller, progress, .. }, store, settings) =
        (job, &launcher.store, launcher.settings.now());
    // What is wrong whatever the image holds is refused before a registry is asked.
    identify(request, &Image::empty())?;
    settings.guest.digest(request.kernel.as_deref())?;
    let report = |event| progress.report(event);
    let make_room =
        |bytes: u64| launcher.capacity.check_disk_for(bytes >> 20).and_then(|()| (job.charge)(bytes));
    let cannot_pull = || format!("cannot pull {}", request.image);
    let (image, pulled) = match (&job.upload, request.image.parse()) {
        (Some((file, tag)), _) => {
            let (file, tag, scratch) = (file.try_clone()?, tag.clone(), store.scratch());
            let image = blocking(move || Image::open_archive(file, tag.as_deref(), &scratch)).await;
            (image.map_err(blame_image)?, None)
        }
        (None, Err(why)) => return Err(bad_request(why)),
        (None, Ok(Location::Path(_))) if !caller.is_admin() => {
            refuse!(Forbidden, "only an admin key may name an image by a path on the host; upload it")
        }
        (None, Ok(Location::Path(reference))) => (open(reference, store).await?, None),
        (None, Ok(Location::Registry(name))) => {
            let credentials =
                pulls::credentials(&name, request.credential.clone(), caller.is_admin(), &settings);
            let access = Access {
                registries: &settings.config.registries,
                timeout: settings.config.pull_timeout,
                tenant: caller.tenant(),
                pull: request.pull,
                credentials: credentials.await.with_context(cannot_pull)?,
                report: &report,
                make_room: &make_room,
            };
            let pulled = cache.resolve(&name, access).await.with_context(cannot_pull)?;
            let (folder, digest) = (pulled.folder().to_owned(), pulled.manifest().to_owned());
            (
                blocking(move || Image::open_manifest(&folder, &digest)).await.map_err(blame_image)?,
                Some(pulled),
            )
        }
    };
    let (name, spec) = identify(request, &image)?;
    let holder = accept(caller.qualify(&name), spec.clone())?;
    if spec.image(store).open_image().is_err() {
        if let Some(pulled) = &pulled {
            pulled.fetch().await.with_context(cannot_pull)?;
        }
        progress.status("making the root disk");
    }
    let made = make_disks(image, &spec, store).await;
    if let Some(pulled) = pulled.filter(|_| made.as_ref().is_err_and(|it| code_of(it) == ErrorCode::BadImage))
    {
        // They may have rotted in the cache.
        pulled.forget_layers();
    }
    Ok((holder, made?))
}

fn blame_image(error: anyhow::Error) -> anyhow::Error {
    let disk_full =
        error.downcast_ref::<std::io::Error>().is_some_and(|io| io.kind() == std::io::ErrorKind::StorageFull);
    let code = match () {
        () if error.is::<Unreadable>() => ErrorCode::ImageUnreadable,
        () if error.is::<Unavailable>() || disk_full => ErrorCode::Internal,
        () => ErrorCode::BadImage,
    };
    coded(code, error.context("cannot use the image"))
}

/// Makes the root and the empty disk where they are missing or damaged, and says whether any was.
pub async fn make_disks(image: Image, spec: &Spec, store: &Arc<Store>) -> Result<bool> {
    let (scratch, mib) = (store.scratch(), spec.disk_mib);
    let is_whole = |disk: &File| brood_image::check_disk(disk).is_ok();
    let waiting = Arc::new(());
    let wanted = Arc::downgrade(&waiting);
    let convert = move |path: &Path| image.write_disk(path, &scratch, &wanted).map_err(blame_image);
    let root = make(&spec.image(store), store, is_whole, convert).await?;
    let is_whole = |disk: &File| disk.metadata().is_ok_and(|about| about.len() == u64::from(mib) << 20);
    let empty =
        make(&spec.empty_disk(store), store, is_whole, move |path| disks::format(path, mib, false)).await;
    Ok(empty.context("cannot make the writable disk")? || root)
}

async fn make(
    artifact: &Arc<Artifact>,
    store: &Store,
    is_whole: impl Fn(&File) -> bool,
    write: impl FnOnce(&Path) -> Result<()> + Send + 'static,
) -> Result<bool> {
    let _making = artifact.making.lock().await;
    if File::open(&artifact.path).is_ok_and(|file| is_whole(&file)) {
        return Ok(false);
    }
    let (turn, staging) = (CONVERSIONS.acquire().await?, store.staging()?);
    // The thread has both, since it may outlive a build that is cancelled.
    let (staging, _) =
        blocking(move || write(&staging.path().join("disk")).map(|()| (staging, turn))).await?;
    artifact.publish(staging.path().join("disk"), staging).await?;
    Ok(true)
}
