//! The steps of a template's build that need no VM: from a request to a spec, and on to its disks.

use crate::db::{Db, TemplateRow};
use crate::defaults::Defaults;
use crate::disks;
use crate::error::{bad_request, blocking, coded, refuse};
use crate::keys::check_name;
use crate::launcher::Launcher;
use crate::store::{Artifact, Store};
use crate::template::{Spec, Template};
use anyhow::{Context, Result};
use brood_image::{Image, Unavailable, Unreadable};
use brood_proto::api::{BuildTemplate, ErrorCode};
use brood_proto::limits;
use brood_proto::policy::Policy;
use brood_proto::reference::Reference;
use brood_proto::zygote::Shape;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use tokio::sync::Semaphore;

/// Further builds wait their turn to convert an image.
static CONVERSIONS: Semaphore = Semaphore::const_new(2);

/// An archive that a client sent, and the tag to pick from it.
pub type Uploaded = (File, Option<String>);

pub async fn import_offline(state_dir: &Path, request: BuildTemplate) -> Result<()> {
    let (store, db) = (Store::open(state_dir)?, Db::open(state_dir)?);
    let (name, image, spec) = read_request(&request, None, &store).await?;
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
    Defaults::of_template(config, &request.env, &request.network).check()?;
    let (env, network) = (request.env.clone(), request.network.clone());
    Ok(Spec { image_id: image_id.into(), config: config.clone(), shape, disk_mib, env, network, saved: None })
}

/// Checks the request and reads its image's manifest. Returns the template's name first.
pub async fn read_request(
    request: &BuildTemplate,
    upload: Option<Uploaded>,
    store: &Store,
) -> Result<(String, Image, Spec)> {
    request.name.as_deref().map_or(Ok(()), |name| check_name("template", name))?;
    let scratch = store.scratch();
    let image = if let Some((file, tag)) = upload {
        blocking(move || Image::open_archive(file, tag.as_deref(), &scratch)).await
    } else {
        let reference: Reference = request.image.parse().map_err(bad_request)?;
        if !reference.path.is_absolute() {
            refuse!(BadRequest, "the path in {:?} is not absolute", request.image);
        }
        blocking(move || Image::open(&reference, &scratch)).await
    };
    let image = image.map_err(blame_image)?;
    let spec = spec_for(request, image.id(), image.config())?;
    Ok((request.name.clone().unwrap_or_else(|| format!("image-{}", &spec.hash("")[..12])), image, spec))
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
    let convert = move |path: &Path| image.write_disk(path, &scratch).map_err(blame_image);
    let root = make(&spec.image(store), store, is_whole, convert).await?;
    let is_whole = |disk: &File| disk.metadata().is_ok_and(|about| about.len() == u64::from(mib) << 20);
    let empty =
        make(&spec.empty_disk(store), store, is_whole, move |path| disks::format(path, mib, false)).await;
    Ok(empty.context("cannot make the writable disk")? || root)
}

async fn make(
    artifact: &Artifact,
    store: &Store,
    is_whole: impl Fn(&File) -> bool,
    write: impl FnOnce(&Path) -> Result<()> + Send + 'static,
) -> Result<bool> {
    let _making = artifact.making.lock().await;
    if File::open(&artifact.path).is_ok_and(|file| is_whole(&file)) {
        return Ok(false);
    }
    let (_turn, staging) = (CONVERSIONS.acquire().await?, store.staging()?);
    let path = staging.path().join("disk");
    blocking(move || write(&path)).await?;
    artifact.publish(staging.path().join("disk")).await?;
    Ok(true)
}
