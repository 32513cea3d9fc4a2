//! The named templates and their pool sizes: building, replacing and removing them.

use crate::build::{self, Job, spec_for};
use crate::db::{Db, TemplateRow};
use crate::dockerfile::Steps;
use crate::error::{bad_request, blocking, coded, refuse};
use crate::images::Finder;
use crate::kept::{Thing, template_subject};
use crate::keys::{Caller, owner_of};
use crate::launcher::Launcher;
use crate::ledger::Reservation;
use crate::pools::Pools;
use crate::progress::Progress;
use crate::settings::Live;
use crate::template::{Spec, Template};
use crate::{lock, pulls, snapshots};
use anyhow::Result;

use brood_api::limits::{self, MAX_TEMPLATES};
use brood_api::reference::Location;
use brood_api::{self as api, BuildTemplate, Built, ErrorCode, SetPool};
use brood_registry::Cache;
use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};

/// How many other sizes of a template keep their snapshots.
const MAX_SIZES: usize = 8;

#[derive(Clone)]
pub struct Entry {
    pub template: Arc<Template>,
    pub pool: Option<SetPool>,
    /// Whether the configuration made it, and not the API.
    pub declared: bool,
    /// The same for its pool.
    pool_declared: bool,
    sizes: Vec<Arc<Template>>,
}

impl Entry {
    pub fn describe(&self) -> api::Template {
        let size = |it: &Arc<Template>| {
            let api::Template { id, vcpus, memory_mib, snapshot, .. } = it.describe();
            api::TemplateSize { id, vcpus, memory_mib, snapshot }
        };
        api::Template {
            declared: self.declared,
            sizes: self.sizes.iter().map(size).collect(),
            ..self.template.describe()
        }
    }

    /// What it counts for in a quota.
    pub fn storage_mib(&self) -> u64 {
        let Template { spec, image, .. } = &*self.template;
        if spec.saved.is_some() {
            return u64::from(spec.shape.memory_mib + spec.disk_mib);
        }
        let snapshots = self.each_size().map(|it| &it.snapshot.path);
        let files = snapshots.flat_map(|folder| snapshots::FILES.map(|name| folder.join(name)));
        let blocks = files.chain([image.path.clone()]).flat_map(std::fs::metadata).map(|it| it.blocks());
        blocks.sum::<u64>().div_ceil(2048)
    }

    /// Its own size first.
    pub fn each_size(&self) -> impl Iterator<Item = &Arc<Template>> {
        [&self.template].into_iter().chain(&self.sizes)
    }

    pub fn row(&self) -> TemplateRow {
        let Template { name, origin, spec, .. } = &*self.template;
        TemplateRow {
            name: name.clone(),
            image: origin.clone(),
            spec: spec.clone(),
            pool: self.pool,
            declared: self.declared,
            pool_declared: self.pool_declared,
            sizes: self.sizes.iter().map(|it| it.spec.shape).collect(),
        }
    }
}

/// Has the last word on a template whose files exist, when no other can come or go.
pub trait Admit: FnOnce(&Entry) -> Result<Reservation> {}
impl<F: FnOnce(&Entry) -> Result<Reservation>> Admit for F {}

pub struct Templates {
    entries: Mutex<BTreeMap<String, Entry>>,
    /// Keeps the map and the database in step. Lookups never wait for it.
    writing: tokio::sync::Mutex<()>,
    db: Db,
    settings: Live,
    launcher: Arc<Launcher>,
    pools: Arc<Pools>,
    pub pulls: Arc<Cache>,
    pub steps: Steps,
}

impl Templates {
    pub fn new(
        rows: Vec<TemplateRow>,
        db: Db,
        settings: Live,
        launcher: Arc<Launcher>,
        pools: Arc<Pools>,
    ) -> Result<Self> {
        let pulls = Cache::new(launcher.store.root().join(pulls::FOLDER), launcher.store.scratch()).into();
        let ((entries, writing), steps) = (Default::default(), Steps::load(&launcher.store)?);
        let templates = Self { entries, writing, db, settings, launcher, pools, pulls, steps };
        templates.insert(rows);
        Ok(templates)
    }

    /// With the kernel and agent now in force.
    fn entry(
        &self,
        TemplateRow { name, image, spec, pool, declared, pool_declared, sizes }: TemplateRow,
    ) -> Entry {
        let template =
            Template::new(name, image, spec, self.settings.now().guest.clone(), &self.launcher.store);
        let sizes =
            sizes.into_iter().map(|shape| template.resized(shape, &self.launcher.store).into()).collect();
        Entry { template: Arc::new(template), pool, declared, pool_declared, sizes }
    }

    fn insert(&self, rows: Vec<TemplateRow>) {
        lock(&self.entries).extend(rows.into_iter().map(|row| (row.name.clone(), self.entry(row))));
        self.pools.declare(self.all());
    }

    /// After a reload: gives every template the new kernel and agent, and so its pool new members.
    pub fn renew(&self) {
        self.insert(self.all().iter().map(Entry::row).collect());
    }

    pub fn all(&self) -> Vec<Entry> {
        lock(&self.entries).values().cloned().collect()
    }

    pub fn get(&self, name: &str) -> Result<Entry> {
        let Some(entry) = lock(&self.entries).get(name).cloned() else {
            return Err(unknown(name));
        };
        Ok(entry)
    }

    /// A key's own template comes before one of that name that all keys share. Other keys' do not exist for it.
    pub fn name_for(&self, caller: &Caller, name: &str) -> Result<String> {
        let own = caller.qualify(name);
        match owner_of(name) {
            _ if caller.is_admin() || lock(&self.entries).contains_key(&own) => Ok(own),
            None => Ok(name.into()),
            Some(_) => Err(unknown(name)),
        }
    }

    /// Keeps the snapshot of a size that a create has asked for.
    pub async fn remember_size(self: Arc<Self>, resized: Arc<Template>) {
        let (_writing, shape) = (self.writing.lock().await, resized.spec.shape);
        let Ok(mut row) = self.get(&resized.name).map(|entry| entry.row()) else { return };
        if row.sizes.contains(&shape) || (Spec { shape, ..row.spec.clone() }) != resized.spec {
            return;
        }
        row.sizes.push(shape);
        row.sizes.drain(..row.sizes.len().saturating_sub(MAX_SIZES));
        if let Err(error) = self.put(row).await {
            tracing::warn!(
                template = resized.name,
                "cannot keep another size of {}: {error:#}",
                resized.name
            );
        }
    }

    pub fn check_free(&self, name: &str, declaring: bool) -> Result<()> {
        self.check_owner(name, declaring).and(self.check_room(name))
    }

    /// For a spec whose files exist. A template that had the name is replaced, and its pool stays.
    pub async fn add_saved(
        &self,
        name: &str,
        image: String,
        spec: Spec,
        admit: impl Admit,
    ) -> Result<api::Template> {
        let _writing = self.writing.lock().await;
        self.check_free(name, false)?;
        let (name, pool) = (name.to_owned(), self.get(name).ok().and_then(|old| old.pool));
        let row = TemplateRow {
            name: name.clone(),
            image,
            spec,
            pool,
            declared: false,
            pool_declared: false,
            sizes: Vec::new(),
        };
        let _reserved = admit(&self.entry(row.clone()))?;
        self.put(row).await?;
        Ok(self.get(&name)?.describe())
    }

    /// The configuration and the API each leave the other's templates alone.
    fn check_owner(&self, name: &str, declaring: bool) -> Result<()> {
        let in_config = || !declaring && self.settings.now().config.templates.contains_key(name);
        match (self.get(name).map_or_else(|_| declaring || in_config(), |entry| entry.declared), declaring) {
            (true, false) => {
                refuse!(Declared, "the template {name} is declared in the configuration; change it there")
            }
            (false, true) => refuse!(
                Declared,
                "a template of this name was made through the API; remove it with `brood template rm {name}`"
            ),
            _ => Ok(()),
        }
    }

    fn check_room(&self, name: &str) -> Result<()> {
        let entries = lock(&self.entries);
        if entries.len() >= MAX_TEMPLATES && !entries.contains_key(name) {
            refuse!(AtCapacity, "this host has its limit of {MAX_TEMPLATES} templates");
        }
        Ok(())
    }

    /// Returns once the snapshot exists. Until then, a template that had the name goes on serving.
    pub async fn build(&self, job: Job<'_>, declared: bool, admit: impl Admit) -> Result<Built> {
        // A Dockerfile's steps may take hours, so what can be refused before them is.
        if let Some(name) = job.request.name.as_ref().filter(|_| job.request.dockerfile.is_some()) {
            self.check_free(name, declared)?;
        }
        let accept = |name: String, spec| {
            self.check_free(&name, declared).and(self.launcher.capacity.check_disk())?;
            let image = if job.request.dockerfile.is_some() { "dockerfile" } else { &job.request.image };
            let (image, sizes) = (image.into(), Vec::new());
            Ok(self.entry(TemplateRow {
                name,
                image,
                spec,
                pool: None,
                declared,
                pool_declared: false,
                sizes,
            }))
        };
        let make = async {
            let finder = Finder::new(&job, &self.launcher, &self.pulls);
            let (new, converted) = build::prepare(&finder, &self.steps, accept).await?;
            if !new.template.snapshot.exists() {
                job.progress.status("making the snapshot");
            }
            let snapshotted = snapshots::ensure(&self.launcher, &new.template).await?;
            Ok((new, converted || snapshotted))
        };
        let made = tokio::select! {
            made = job.progress.unless_cancelled(make) => made,
            () = job.caller.revoked() => Err(coded(ErrorCode::Unauthorized, "the build's key was revoked")),
        };
        self.trim_pulls(made.as_ref().ok().map(|(new, _)| new)).await;
        self.steps.trim(self.settings.now().config.step_cache_mib).await;
        let (new, made) = made?;
        let name = new.template.name.clone();

        let _writing = self.writing.lock().await;
        self.check_free(&name, declared)?;
        let old = self.get(&name).ok();
        // A declared template also follows its reference, by which `declare` knows it.
        let is_same = |old: &Entry| {
            old.template.spec == new.template.spec
                && (!declared || old.template.origin == new.template.origin)
        };
        let replaced = !old.as_ref().is_some_and(is_same);
        if replaced {
            let _reserved = admit(&new)?;
            let (pool, pool_declared) = old.map_or((None, false), |old| (old.pool, old.pool_declared));
            self.put(TemplateRow { pool, pool_declared, ..new.row() }).await?;
        } else if made {
            self.try_to_keep(&name).await;
        }
        Ok(Built { template: self.get(&name)?.describe(), changed: replaced || made })
    }

    async fn trim_pulls(&self, coming: Option<&Entry>) {
        let images = self.all().iter().chain(coming).map(|it| it.template.spec.digest().into()).collect();
        let cache = self.pulls.clone();
        let mib = self.settings.now().config.pull_cache_mib;
        if let Err(error) = blocking(move || pulls::trim(&cache, mib, &images)).await {
            tracing::warn!("cannot trim the cache of pulls: {error:#}");
        }
    }

    /// Makes a template what the configuration says, doing nothing if it is that already.
    pub async fn declare(&self, name: &str, wanted: &brood_config::Template) -> Result<()> {
        let request = wanted.build_request(name);
        self.check_owner(name, true)?;
        match self.get(name).ok().filter(|old| is_known_to_match(&old.template, &request)) {
            Some(old) => {
                // First, because with a broken kernel the old members are all that the pool has.
                self.resize(name, wanted.pool(), true).await?;
                snapshots::ensure(&self.launcher, &old.template).await.map(drop)
            }
            None => {
                let (caller, progress) = (&Caller::Local, Progress::default());
                let job = Job { request, upload: None, recipe: None, caller, progress, charge: &|_| Ok(()) };
                self.build(job, true, |_: &Entry| Ok(None)).await?;
                self.resize(name, wanted.pool(), true).await
            }
        }
    }

    pub async fn set_pool(&self, name: &str, sizes: SetPool) -> Result<api::Pool> {
        let Entry { template, pool, declared, .. } = self.get(name)?;
        if declared && self.settings.now().config.templates.get(name).is_some_and(|it| it.pool().is_some()) {
            refuse!(Declared, "the pool of {name} is declared in the configuration; change it there");
        }
        // An old maximum gives way to a new minimum above it.
        let old = pool.unwrap_or_default();
        let raised = |max: Option<u32>, min: Option<u32>| max.filter(|max| min.is_none_or(|min| *max >= min));
        let old = SetPool {
            max_hot: raised(old.max_hot, sizes.hot),
            max_parked: raised(old.max_parked, sizes.parked),
            ..old
        };
        let new = sizes.or(old);
        limits::pool(&new).map_err(bad_request)?;
        self.resize(name, Some(new), false).await?;
        Ok(self.pools.describe(&template, new))
    }

    pub fn pools(&self) -> Vec<api::Pool> {
        self.all()
            .iter()
            .filter_map(|entry| Some(self.pools.describe(&entry.template, entry.pool?)))
            .collect()
    }

    /// A declaration without a pool removes the one that it had, but not one from the API.
    async fn resize(&self, name: &str, pool: Option<SetPool>, declaring: bool) -> Result<()> {
        let _writing = self.writing.lock().await;
        let (old, pool_declared) = (self.get(name)?, declaring && pool.is_some());
        let unchanged =
            (pool, pool_declared) == (old.pool, old.pool_declared) || (pool.is_none() && !old.pool_declared);
        if unchanged { Ok(()) } else { self.put(TemplateRow { pool, pool_declared, ..old.row() }).await }
    }

    async fn put(&self, row: TemplateRow) -> Result<()> {
        self.db.put_template(row.clone()).await?;
        let name = row.name.clone();
        self.insert(vec![row]);
        self.try_to_keep(&name).await;
        Ok(())
    }

    /// Makes the template's entry in [`crate::kept`] follow its row. The configuration can make a declared one again.
    async fn keep(&self, name: &str) -> Result<()> {
        match self.get(name).ok().filter(|entry| !entry.declared) {
            Some(entry) => self.launcher.keeper.keep(Thing::Template(entry.row().into())).await,
            None => {
                self.launcher.keeper.forget(&template_subject(name));
                Ok(())
            }
        }
    }

    /// Where the row alone is enough for now. The next change, backup or daemon tries again.
    async fn try_to_keep(&self, name: &str) {
        if let Err(error) = self.keep(name).await {
            tracing::warn!(template = name, "{error:#}");
        }
    }

    /// Brings the template's entry up to date. It stays so until the result is dropped.
    pub async fn hold_still(&self, name: &str) -> Result<tokio::sync::MutexGuard<'_, ()>> {
        let writing = self.writing.lock().await;
        self.keep(name).await.map(|()| writing)
    }

    /// For a template from a backup or from unclaimed files, whose files are in the store.
    pub async fn take_in(&self, row: TemplateRow) -> Result<()> {
        let _writing = self.writing.lock().await;
        self.check_free(&row.name, false)?;
        if self.get(&row.name).is_ok() {
            refuse!(Conflict, "there is a template {} already; remove it first", row.name);
        }
        self.put(TemplateRow { declared: false, pool_declared: false, ..row }).await
    }

    pub async fn remove_for(&self, caller: &Caller, name: &str) -> Result<()> {
        let name = self.name_for(caller, name)?;
        if !caller.sees(owner_of(&name)) {
            self.get(&name)?;
            refuse!(Forbidden, "all keys share the template {name}, so removing it takes an admin key");
        }
        self.remove(&name, false).await
    }

    /// Its pool goes with it. Its sandboxes run on.
    pub async fn remove(&self, name: &str, declared: bool) -> Result<()> {
        let _writing = self.writing.lock().await;
        self.check_owner(name, declared)?;
        self.get(name)?;
        self.db.delete_template(name.into()).await?;
        lock(&self.entries).remove(name);
        self.pools.declare(self.all());
        self.try_to_keep(name).await;
        Ok(())
    }
}

fn unknown(name: &str) -> anyhow::Error {
    coded(api::ErrorCode::NotFound, format!("there is no template {name:?}; `brood template ls` lists them"))
}

/// A path in the Nix store never changes, so its image need not be read again at every start. A name in a registry
/// keeps the image that it first stood for.
fn is_known_to_match(template: &Template, request: &BuildTemplate) -> bool {
    let immutable = request.image.parse().is_ok_and(|location| match location {
        Location::Path(reference) => reference.path.starts_with("/nix/store"),
        Location::Registry(_) => true,
    });
    let spec = spec_for(request, &template.spec.image_id, &template.spec.config, &template.spec.notes);
    let whole = template.empty_disk.exists() && template.image.open_image().is_ok();
    immutable && whole && template.origin == request.image && spec.is_ok_and(|spec| spec == template.spec)
}
