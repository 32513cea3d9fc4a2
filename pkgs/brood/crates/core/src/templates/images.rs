//! Finding a build's images, and making the disks that guests boot from.

use super::uploads::Uploaded;
use crate::error::{Context, Detail, Error, Result};
use crate::host::disk_share;
use crate::host::settings::Settings;
use crate::refuse;
use crate::state::disks;
use crate::state::store::{Artifact, Store};
use crate::support::blocking;
use crate::templates::job::BuildJob;
use crate::templates::pulls;
use crate::vm::Launcher;
use brood_api::name::Name;
use brood_api::reference::{Location, Reference};
use brood_api::{BuildEvent, Credential, ErrorCode};
use brood_image::{Image, Target};
use brood_registry::{Access, Cache, Resolved};
use sha2::{Digest, Sha256};
use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use tokio::sync::Semaphore;

/// Further builds wait their turn to convert an image.
static CONVERSIONS: Semaphore = Semaphore::const_new(2);

/// Finds the images of one build, and makes their root disks.
pub struct Finder<'a> {
    pub job: &'a BuildJob<'a>,
    pub launcher: &'a Launcher,
    cache: &'a Cache,
    settings: Arc<Settings>,
    report: Box<dyn Fn(BuildEvent) + Send + Sync + 'a>,
    make_room: Box<dyn Fn(u64) -> anyhow::Result<()> + Send + Sync + 'a>,
}

/// An image of which no layer has been read yet.
pub struct Found<'a> {
    pub image: Image,
    /// An image from a registry has its pull here, with the name that it was given by.
    pulled: Option<(Resolved<'a>, String)>,
}

impl<'a> Finder<'a> {
    pub fn new(job: &'a BuildJob<'a>, launcher: &'a Launcher, cache: &'a Cache) -> Self {
        let report = Box::new(|event| job.progress.report(event));
        let make_room = Box::new(|bytes: u64| {
            launcher.host.capacity.check_disk_for(bytes >> 20)?;
            Ok(job.charge(bytes)?)
        });
        Self { job, launcher, cache, settings: launcher.host.settings.now(), report, make_room }
    }

    /// Finds the request's `image`.
    pub async fn requested(&self) -> Result<Found<'_>> {
        let BuildJob { request, caller, upload, .. } = self.job;
        let store = &self.launcher.host.store;
        let image = match (upload, request.image.parse()) {
            (Some(Uploaded { file, tag }), _) => self.unpack(file.try_clone()?, tag.clone()).await?,
            (None, Err(why)) => return Err(Error::bad_request(why)),
            (None, Ok(Location::Path(_))) if !caller.is_admin() => {
                refuse!(Forbidden, "only an admin key may name an image by a path on the host; upload it")
            }
            (None, Ok(Location::Path(reference))) => open(reference, store).await?,
            (None, Ok(Location::Registry(name))) => {
                return self.in_registry(&name, &request.image, request.credential.clone()).await;
            }
        };
        Ok(image.into())
    }

    /// Opens an uploaded archive. A compressed one can grow two hundredfold, so this stops at its share of the disk,
    /// or when the build is cancelled.
    async fn unpack(&self, archive: File, tag: Option<String>) -> Result<Image> {
        let scratch = self.launcher.host.store.scratch();
        let capacity = self.launcher.host.capacity.clone();
        let waiting = Arc::new(AtomicU64::new(0));
        let unpacked = Arc::downgrade(&waiting);
        let admit = move |bytes| {
            unpacked.upgrade().context("the build was cancelled")?.store(bytes, Relaxed);
            Ok(disk_share::check_share(&capacity, bytes)?)
        };
        let opened =
            in_turn(move || Ok(Image::open_archive(archive, tag.as_deref(), &scratch, &admit)?)).await;
        let image = opened.map_err(|error| match error.code {
            ErrorCode::AtCapacity => error,
            _ => blame_image(error),
        })?;
        self.job.charge(waiting.load(Relaxed))?;
        Ok(image)
    }

    pub async fn in_registry(
        &self,
        name: &Name,
        given: &str,
        credential: Option<Credential>,
    ) -> Result<Found<'_>> {
        let BuildJob { request, caller, .. } = self.job;
        let config = &self.settings.config;
        let credentials = pulls::credentials(name, credential, caller.is_admin(), &self.settings);
        let access = Access {
            registries: &config.registries,
            timeout: config.pull_timeout,
            tenant: caller.tenant(),
            pull: request.pull,
            credentials: credentials.await.with_context(|| cannot_pull(given))?,
            report: &*self.report,
            make_room: &*self.make_room,
        };
        let pulled = self.cache.resolve(name, access).await.with_context(|| cannot_pull(given))?;
        let folder = pulled.folder().to_owned();
        let digest = pulled.manifest().to_owned();
        let image =
            blocking(move || Ok(Image::open_manifest(&folder, &digest)?)).await.map_err(blame_image)?;
        Ok(Found { image, pulled: Some((pulled, given.into())) })
    }

    /// Returns the name of the image's root disk. An image's id takes only its configuration to know, so a key that is
    /// not an admin's has root disks of its own, made from layers that it brought itself.
    pub fn root_id(&self, image: &Image) -> String {
        root_id(self.job.caller.scope().as_deref(), image.id())
    }

    /// Pulls what the root disk takes, and makes it. The caller holds its artifact. Says whether it was missing.
    pub async fn make_root(&self, Found { image, pulled }: Found<'_>) -> Result<bool> {
        let store = &self.launcher.host.store;
        let root_id = self.root_id(&image);
        if store.image(&root_id).open_image().is_err() {
            if let Some((pulled, given)) = &pulled {
                pulled.fetch().await.with_context(|| cannot_pull(given))?;
            }
            self.job.progress.status("making the root disk");
        }
        let made = convert(image, &root_id, store).await;
        let is_bad_image = made.as_ref().is_err_and(|error| error.code == ErrorCode::BadImage);
        if is_bad_image && let Some((pulled, _)) = pulled {
            // The layers may have rotted in the cache.
            pulled.forget_layers();
        }
        made
    }
}

impl From<Image> for Found<'_> {
    fn from(image: Image) -> Self {
        Self { image, pulled: None }
    }
}

/// Names an image's root disk for a key's scope. What is hashed is no JSON, so the result is the id of no image.
pub fn root_id(scope: Option<&str>, image_id: &str) -> String {
    match scope {
        Some(scope) => hex::encode(Sha256::digest(format!("root {image_id} of {scope}"))),
        None => image_id.into(),
    }
}

fn cannot_pull(name: &str) -> String {
    format!("cannot pull {name}")
}

pub async fn open(reference: Reference, store: &Store) -> Result<Image> {
    if !reference.path.is_absolute() {
        refuse!(BadRequest, "the path in {:?} is not absolute", reference.to_string());
    }
    let scratch = store.scratch();
    blocking(move || Ok(Image::open(&reference, &scratch)?)).await.map_err(blame_image)
}

fn blame_image(error: Error) -> Error {
    blame(ErrorCode::BadImage, error.context("cannot use the image"))
}

/// Gives the code to a failure to convert files, unless the host is at fault.
pub fn blame(code: ErrorCode, error: Error) -> Error {
    let code = match error.detail {
        Some(Detail::ImageUnreadable) => ErrorCode::ImageUnreadable,
        Some(Detail::HostAtFault) => ErrorCode::Internal,
        _ => code,
    };
    Error::new(code, error)
}

/// Makes the image's root disk if that is missing or damaged, and says whether it was.
pub async fn convert(image: Image, root_id: &str, store: &Arc<Store>) -> Result<bool> {
    let write = move |target: Target| {
        image
            .write_disk(target.disk, target.scratch, target.wanted)
            .map_err(|error| blame_image(error.into()))
    };
    Ok(write_root(root_id, store, write).await?.is_some())
}

/// Makes the root disk of that id with `write`. Returns `None` if the disk is whole already.
pub async fn write_root<T: Send + 'static>(
    id: &str,
    store: &Arc<Store>,
    write: impl FnOnce(Target) -> Result<T> + Send + 'static,
) -> Result<Option<T>> {
    let root = store.image(id);
    let id = id.to_owned();
    let scratch = store.scratch();
    // The thread that writes stops once this is dropped.
    let waiting = Arc::new(());
    let wanted = Arc::downgrade(&waiting);
    let write = move |disk: &Path| write(Target { id: &id, disk, scratch: &scratch, wanted: &wanted });
    make(&root, store, |disk| brood_image::check_disk(disk).is_ok(), write).await
}

/// Makes the empty disk of that size if it is missing or damaged, and says whether it was.
pub async fn make_empty_disk(mib: u32, store: &Arc<Store>) -> Result<bool> {
    let is_whole = |disk: &File| disk.metadata().is_ok_and(|about| about.len() == u64::from(mib) << 20);
    let made =
        make(&store.empty_disk(mib), store, is_whole, move |path| disks::format(path, mib, false)).await;
    Ok(made.context("cannot make the writable disk")?.is_some())
}

async fn make<T: Send + 'static>(
    artifact: &Arc<Artifact>,
    store: &Store,
    is_whole: impl Fn(&File) -> bool,
    write: impl FnOnce(&Path) -> Result<T> + Send + 'static,
) -> Result<Option<T>> {
    let _making = artifact.making.lock().await;
    if File::open(&artifact.path).is_ok_and(|file| is_whole(&file)) {
        return Ok(None);
    }
    let staging = store.staging()?;
    // The thread owns the folder, since it may outlive a build that is cancelled.
    let (written, staging) = in_turn(move || Ok((write(&staging.path().join("disk"))?, staging))).await?;
    artifact.publish(staging.path().join("disk"), staging).await?;
    Ok(Some(written))
}

/// Runs work that takes a core and much memory, once it has its turn.
pub async fn in_turn<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let turn = CONVERSIONS.acquire().await?;
    blocking(move || {
        let _turn = turn;
        work()
    })
    .await
}
