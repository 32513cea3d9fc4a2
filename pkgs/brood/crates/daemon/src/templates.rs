//! The named templates and their pool sizes: building, replacing and removing them.

use crate::db::{Db, TemplateRow};
use crate::defaults::Defaults;
use crate::error::{blocking, coded, refuse};
use crate::launcher::Launcher;
use crate::pools::Pools;
use crate::store::{Artifact, Store};
use crate::template::{Guest, Spec, Template};
use crate::{disks, lock, snapshots};
use anyhow::{Context, Result};
use brood_image::{Image, Reference, Unavailable, Unreadable};
use brood_pool::Target;
use brood_proto::api::{self, BuildTemplate, Built, ErrorCode, SetPool};
use brood_proto::zygote::Shape;
use std::collections::BTreeMap;
use std::fs::File;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::{Arc, Mutex};
use tokio::sync::Semaphore;

const MAX_TEMPLATES: usize = 1024;
const MAX_POOL: u32 = 1024;
const DISK_MIB: RangeInclusive<u32> = 16..=1 << 20;
/// Further builds wait their turn to convert an image.
static CONVERSIONS: Semaphore = Semaphore::const_new(2);

#[derive(Clone)]
pub struct Entry {
    pub template: Arc<Template>,
    pub pool: Option<Target>,
}

/// An archive that a client sent, and the tag to pick from it.
pub type Uploaded = (File, Option<String>);

pub struct Templates {
    entries: Mutex<BTreeMap<String, Entry>>,
    /// Keeps the map and the database in step. Lookups never wait for it.
    writing: tokio::sync::Mutex<()>,
    db: Db,
    store: Arc<Store>,
    guest: Guest,
    launcher: Arc<Launcher>,
    pools: Arc<Pools>,
}

impl Templates {
    pub async fn load(
        db: Db,
        store: Arc<Store>,
        guest: Guest,
        launcher: Arc<Launcher>,
        pools: Arc<Pools>,
    ) -> Result<Self> {
        let entries = db.templates().await?.into_iter().map(|TemplateRow { name, image, spec, pool }| {
            (
                name.clone(),
                Entry { template: Arc::new(Template::new(name, image, spec, &guest, &store)), pool },
            )
        });
        let entries = Mutex::new(entries.collect());
        let templates = Self { entries, writing: Default::default(), db, store, guest, launcher, pools };
        templates.pools.declare(templates.all());
        Ok(templates)
    }

    pub fn all(&self) -> Vec<Entry> {
        lock(&self.entries).values().cloned().collect()
    }

    pub fn get(&self, name: &str) -> Result<Entry> {
        let Some(entry) = lock(&self.entries).get(name).cloned() else {
            refuse!(NotFound, "there is no template {name:?}; `brood template ls` lists them");
        };
        Ok(entry)
    }

    /// Returns once the snapshot exists. Until then, a template that had the name goes on serving.
    pub async fn build(&self, request: BuildTemplate, upload: Option<Uploaded>) -> Result<Built> {
        let (name, image, spec) = read_request(&request, upload, &self.store).await?;
        let template = Arc::new(Template::new(name, request.image, spec, &self.guest, &self.store));
        self.check_room(&template.name)?;
        let converted = make_disks(image, &template.spec, &self.store).await?;
        let snapshotted = snapshots::ensure(&self.launcher, &template).await?;

        let _writing = self.writing.lock().await;
        self.check_room(&template.name)?;
        let old = self.get(&template.name).ok();
        if let Some(Entry { template: same, .. }) = old.as_ref().filter(|old| old.template.id == template.id)
        {
            return Ok(Built { template: same.describe(), changed: converted || snapshotted });
        }
        self.put(Entry { template: template.clone(), pool: old.and_then(|old| old.pool) }).await?;
        Ok(Built { template: template.describe(), changed: true })
    }

    fn check_room(&self, name: &str) -> Result<()> {
        let entries = lock(&self.entries);
        if entries.len() >= MAX_TEMPLATES && !entries.contains_key(name) {
            refuse!(AtCapacity, "this host has its limit of {MAX_TEMPLATES} templates");
        }
        Ok(())
    }

    pub async fn set_pool(&self, name: &str, sizes: SetPool) -> Result<api::Pool> {
        let _writing = self.writing.lock().await;
        let Entry { template, pool } = self.get(name)?;
        let old = pool.unwrap_or_default();
        let target = Target { hot: sizes.hot.unwrap_or(old.hot), parked: sizes.parked.unwrap_or(old.parked) };
        if target.hot.saturating_add(target.parked) > MAX_POOL {
            refuse!(BadRequest, "a pool has at most {MAX_POOL} members, hot and parked together");
        }
        self.put(Entry { template: template.clone(), pool: Some(target) }).await?;
        Ok(self.pools.describe(&template, target))
    }

    async fn put(&self, entry: Entry) -> Result<()> {
        let Template { name, origin, spec, .. } = &*entry.template;
        let row =
            TemplateRow { name: name.clone(), image: origin.clone(), spec: spec.clone(), pool: entry.pool };
        self.db.put_template(row).await?;
        lock(&self.entries).insert(name.clone(), entry);
        self.pools.declare(self.all());
        Ok(())
    }

    /// Its pool goes with it. Its sandboxes run on.
    pub async fn remove(&self, name: &str) -> Result<()> {
        let _writing = self.writing.lock().await;
        self.get(name)?;
        self.db.delete_template(name.into()).await?;
        lock(&self.entries).remove(name);
        self.pools.declare(self.all());
        Ok(())
    }
}

pub async fn import_offline(state_dir: &Path, request: BuildTemplate) -> Result<()> {
    let (store, db) = (Store::open(state_dir)?, Db::open(state_dir)?);
    let (name, image, spec) = read_request(&request, None, &store).await?;
    make_disks(image, &spec, &store).await?;
    let pool = db.templates().await?.into_iter().find(|row| row.name == name).and_then(|row| row.pool);
    db.put_template(TemplateRow { name, image: request.image, spec, pool }).await?;
    db.run(|db| Ok(db.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?)).await
}

/// Checks the request and reads its image's manifest.
async fn read_request(
    request: &BuildTemplate,
    upload: Option<Uploaded>,
    store: &Store,
) -> Result<(String, Image, Spec)> {
    if let Some(name) = request.name.as_ref().filter(|name| !is_name(name)) {
        refuse!(
            BadRequest,
            "{name:?} is not a template name: 1 to 64 of a-z, 0-9, '.', '_' and '-', starting with a letter or digit"
        );
    }
    let shape = Shape { vcpus: request.vcpus.unwrap_or(1), memory_mib: request.memory_mib.unwrap_or(256) };
    shape.check().map_err(|why| coded(ErrorCode::BadRequest, why))?;
    let disk_mib = request.disk_mib.unwrap_or(1024);
    if !DISK_MIB.contains(&disk_mib) {
        refuse!(
            BadRequest,
            "the disk is {disk_mib} MiB, and must be {} to {} MiB",
            DISK_MIB.start(),
            DISK_MIB.end()
        );
    }
    let scratch = store.scratch();
    let image = if let Some((file, tag)) = upload {
        blocking(move || Image::open_archive(file, tag.as_deref(), &scratch)).await
    } else {
        let reference: Reference = request.image.parse().map_err(|why| coded(ErrorCode::BadRequest, why))?;
        if !reference.path.is_absolute() {
            refuse!(BadRequest, "the path in {:?} is not absolute", request.image);
        }
        blocking(move || Image::open(&reference, &scratch)).await
    };
    let image = image.map_err(blame_image)?;
    let (image_id, config, env) = (image.id().into(), image.config().clone(), request.env.clone());
    Defaults::of_template(&config, &env).check()?;
    let spec = Spec { image_id, config, shape, disk_mib, env };
    Ok((request.name.clone().unwrap_or_else(|| format!("image-{}", &spec.hash("")[..12])), image, spec))
}

fn is_name(name: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    name.len() <= 64 && name.starts_with(plain) && name.chars().all(|c| plain(c) || "._-".contains(c))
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
async fn make_disks(image: Image, spec: &Spec, store: &Arc<Store>) -> Result<bool> {
    let (scratch, mib) = (store.scratch(), spec.disk_mib);
    let is_whole = |disk: &File| brood_image::check_disk(disk).is_ok();
    let convert = move |path: &Path| image.write_disk(path, &scratch).map_err(blame_image);
    let root = make(&spec.image(store), store, is_whole, convert).await?;
    let is_whole = |disk: &File| disk.metadata().is_ok_and(|about| about.len() == u64::from(mib) << 20);
    let empty = make(&spec.empty_disk(store), store, is_whole, move |path| disks::format(path, mib)).await;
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
