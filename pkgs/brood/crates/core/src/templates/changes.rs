//! Adding, replacing and removing templates, so that the catalog, the database and `kept/` agree.

use super::build::{self, spec_for};
use super::catalog::{Catalog, Entry, storage_mib};
use super::dockerfile::Steps;
use super::images::Finder;
use super::job::BuildJob;
use super::progress::BuildProgress;
use super::pulls;
use super::snapshots::Snapshots;
use super::template::Template;
use super::uploads::Uploads;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::host::keys::Caller;
use crate::host::quotas::{Amounts, Intent, Ledger, Reservation};
use crate::refuse;
use crate::state::db::{BuildRecord, TemplateRow};
use crate::state::kept::{KeptItem, template_subject};
use crate::state::names::{family_of, owner_of};
use crate::state::spec::Spec;
use crate::support::blocking;
use brood_api::limits::{self, MAX_TEMPLATES};
use brood_api::reference::Location;
use brood_api::{BuildTemplate, Built, ErrorCode, SetPool};
use brood_registry::Cache;
use std::sync::Arc;

/// How many other sizes of a template keep their snapshots.
const MAX_SIZES: usize = 8;

/// Who makes a change. The configuration and the API each leave the other's templates alone.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Author {
    Configuration,
    Api,
}

pub struct Templates {
    pub catalog: Arc<Catalog>,
    pub ledger: Arc<Ledger>,
    pub uploads: Uploads,
    pub pulls: Arc<Cache>,
    pub steps: Steps,
    pub(super) host: Arc<Host>,
    snapshots: Arc<Snapshots>,
    /// Keeps the catalog and the database in step. Lookups never wait for it.
    pub(super) writing: tokio::sync::Mutex<()>,
}

impl Templates {
    pub fn new(catalog: Arc<Catalog>, snapshots: Arc<Snapshots>, ledger: Arc<Ledger>) -> Result<Self> {
        let host = snapshots.launcher.host.clone();
        Ok(Self {
            uploads: Uploads::new(host.clone(), ledger.clone()),
            pulls: Arc::new(Cache::new(host.store.root().join(pulls::FOLDER), host.store.scratch())),
            steps: Steps::load(&host.store)?,
            writing: Default::default(),
            catalog,
            ledger,
            host,
            snapshots,
        })
    }

    /// Refuses a name that the API may not give to a new template.
    pub fn check_free(&self, name: &str) -> Result<()> {
        self.check_free_for(name, Author::Api)
    }

    fn check_free_for(&self, name: &str, author: Author) -> Result<()> {
        self.check_author(name, author)?;
        if self.catalog.count() >= MAX_TEMPLATES && !self.catalog.has(name) {
            refuse!(AtCapacity, "this host has its limit of {MAX_TEMPLATES} templates");
        }
        Ok(())
    }

    fn check_author(&self, name: &str, author: Author) -> Result<()> {
        let is_declared = match self.catalog.get(name) {
            Ok(entry) => entry.declared,
            Err(_) => {
                author == Author::Configuration
                    || self.host.settings.now().config.templates.contains_key(&family_of(name))
            }
        };
        match (is_declared, author) {
            (true, Author::Api) => {
                refuse!(Declared, "the template {name} is declared in the configuration; change it there")
            }
            (false, Author::Configuration) => refuse!(
                Declared,
                "a template of this name was made through the API; remove it with `brood template rm {name}`"
            ),
            _ => Ok(()),
        }
    }

    /// Counts templates of one family against their key's quotas. Their files exist, so their size is known.
    fn reserve(&self, family: &str, new: &[TemplateRow]) -> Result<Reservation> {
        let before = self.catalog.family(family);
        let mut after = before.clone();
        after.retain(|old| new.iter().all(|row| row.name != old.template.name));
        after.extend(new.iter().map(|row| self.catalog.entry_for(row.clone())));
        let added = after.len() - before.len();
        if added > 0 && self.catalog.count() + added > MAX_TEMPLATES {
            refuse!(AtCapacity, "this host has its limit of {MAX_TEMPLATES} templates");
        }
        let total_mib = |entries: &[Entry]| storage_mib(entries).iter().sum::<u64>();
        let storage_mib = total_mib(&after).saturating_sub(total_mib(&before));
        let amounts = Amounts { storage_mib, templates: added.try_into()?, ..Amounts::default() };
        self.ledger.reserve(Intent::new(owner_of(family), amounts))
    }

    /// Stores one build under each of these names of its family. A template that had one of them is replaced, and its
    /// pool stays. The caller holds `writing`.
    pub(super) async fn put_build(&self, build: TemplateRow, names: &[String], author: Author) -> Result<()> {
        let mut rows = Vec::new();
        for name in names {
            self.check_free_for(name, author)?;
            let mut row = TemplateRow { name: name.clone(), ..build.clone() };
            if let Ok(old) = self.catalog.get(name) {
                row.pool = old.pool;
                row.pool_declared = old.pool_declared;
                if old.template.spec == row.spec {
                    row.sizes = old.row().sizes;
                }
            }
            rows.push(row);
        }
        let _reserved = self.reserve(&family_of(&build.name), &rows)?;
        for row in rows {
            self.put(row).await?;
        }
        Ok(())
    }

    /// Adds a template whose files were saved from a sandbox. One that had the name is replaced, and its pool stays.
    /// `estimate` has counted for the files until now.
    pub async fn add_saved(
        &self,
        name: &str,
        image: String,
        spec: Spec,
        estimate: Reservation,
    ) -> Result<Entry> {
        let _writing = self.writing.lock().await;
        let row =
            TemplateRow { build: Some(BuildRecord::begin()), ..TemplateRow::new(name.into(), image, spec) };
        drop(estimate);
        self.put_build(row, &[name.into()], Author::Api).await?;
        self.catalog.get(name)
    }

    /// Adds a template from a backup or from unclaimed files, whose files are in the store.
    pub async fn take_in(&self, row: TemplateRow) -> Result<()> {
        let _writing = self.writing.lock().await;
        self.check_free(&row.name)?;
        if self.catalog.has(&row.name) {
            refuse!(Conflict, "there is a template {} already; remove it first", row.name);
        }
        self.put(TemplateRow { declared: false, pool_declared: false, ..row }).await
    }

    /// Returns once the snapshot exists. Until then, a template that had the name goes on serving.
    pub(super) async fn build(&self, job: BuildJob<'_>, author: Author) -> Result<Built> {
        // A Dockerfile's steps may take hours, so what can be refused before them is.
        if let Some(name) = job.request.name.as_ref().filter(|_| job.request.dockerfile.is_some()) {
            self.check_free_for(name, author)?;
        }
        let record = job.recipe.as_ref().map_or_else(BuildRecord::begin, |recipe| recipe.record.clone());
        let outcome = tokio::select! {
            made = job.progress.unless_cancelled(self.make_files(&job, author)) => made,
            () = job.caller.revoked() => Err(Error::new(ErrorCode::Unauthorized, "the build's key was revoked")),
        };
        self.trim_pulls(outcome.as_ref().ok().map(|(new, _)| new)).await;
        self.steps.trim(self.host.settings.now().config.step_cache_mib).await;
        let (new, has_made_files) = outcome?;
        let name = &new.template.name;

        let _writing = self.writing.lock().await;
        self.check_free_for(name, author)?;
        let old = self.catalog.get(name).ok();
        // A declared template also follows its reference, by which `declare` knows it.
        let is_same = |old: &Entry| {
            old.template.spec == new.template.spec
                && (author == Author::Api || old.template.origin == new.template.origin)
        };
        let is_replaced = !old.as_ref().is_some_and(is_same);
        // The client of a recipe was told the build's id, and looks for that even if nothing else has changed.
        if is_replaced || job.recipe.is_some() {
            job.drop_estimates();
            let mut names = vec![name.clone()];
            names.extend(job.recipe.iter().flat_map(|recipe| recipe.other_names.clone()));
            let row = TemplateRow { build: Some(record.finished_now()), ..new.row() };
            self.put_build(row, &names, author).await?;
        } else if has_made_files {
            self.try_to_keep(name).await;
        }
        Ok(Built { template: self.catalog.get(name)?.describe(), changed: is_replaced || has_made_files })
    }

    /// Makes the disks and the snapshot. Also says whether any of them was missing.
    async fn make_files(&self, job: &BuildJob<'_>, author: Author) -> Result<(Entry, bool)> {
        let accept = |name: String, spec| {
            self.check_free_for(&name, author)?;
            self.host.capacity.check_disk()?;
            let image = if job.request.dockerfile.is_some() { "dockerfile" } else { &job.request.image };
            let declared = author == Author::Configuration;
            Ok(self.catalog.entry_for(TemplateRow { declared, ..TemplateRow::new(name, image.into(), spec) }))
        };
        let finder = Finder::new(job, &self.snapshots.launcher, &self.pulls);
        let (new, has_made_disks) = build::prepare(&finder, &self.steps, accept).await?;
        if !new.template.snapshot.exists() {
            job.progress.status("making the snapshot");
        }
        let has_made_snapshot = self.snapshots.ensure(&new.template).await?;
        Ok((new, has_made_disks || has_made_snapshot))
    }

    async fn trim_pulls(&self, coming: Option<&Entry>) {
        let entries = self.catalog.all();
        let images = entries.iter().chain(coming).map(|entry| entry.template.spec.digest().into()).collect();
        let cache = self.pulls.clone();
        let mib = self.host.settings.now().config.pull_cache_mib;
        if let Err(error) = blocking(move || pulls::trim(&cache, mib, &images)).await {
            tracing::warn!("cannot trim the cache of pulls: {error}");
        }
    }

    /// Makes a template what the configuration says, doing nothing if it is that already.
    pub(super) async fn declare(&self, name: &str, wanted: &brood_config::Template) -> Result<()> {
        let request = wanted.build_request(name);
        self.check_author(name, Author::Configuration)?;
        match self.catalog.get(name).ok().filter(|old| is_known_to_match(&old.template, &request)) {
            Some(old) => {
                // First, because with a broken kernel the old members are all that the pool has.
                self.put_pool(name, wanted.pool(), Author::Configuration).await?;
                self.snapshots.ensure(&old.template).await.map(drop)
            }
            None => {
                let job = BuildJob::new(request, &Caller::Local, BuildProgress::default(), &self.ledger);
                self.build(job, Author::Configuration).await?;
                self.put_pool(name, wanted.pool(), Author::Configuration).await
            }
        }
    }

    /// Keeps the snapshot of a size that a create has asked for.
    pub async fn remember_size(self: Arc<Self>, resized: Arc<Template>) {
        let _writing = self.writing.lock().await;
        let name = &resized.name;
        let shape = resized.spec.shape;
        let Ok(mut row) = self.catalog.get(name).map(|entry| entry.row()) else { return };
        let is_same_template = Spec { shape, ..row.spec.clone() } == resized.spec;
        if !is_same_template || row.sizes.contains(&shape) {
            return;
        }
        row.sizes.push(shape);
        row.sizes.drain(..row.sizes.len().saturating_sub(MAX_SIZES));
        if let Err(error) = self.put(row).await {
            tracing::warn!(template = name, "cannot keep another size of {name}: {error}");
        }
    }

    /// Changes those of a pool's sizes that are given. Returns the template and all of its pool's sizes.
    pub(super) async fn set_pool(&self, name: &str, sizes: SetPool) -> Result<(Arc<Template>, SetPool)> {
        let Entry { template, pool, declared, .. } = self.catalog.get(name)?;
        let config = &self.host.settings.now().config;
        if declared && config.templates.get(name).is_some_and(|wanted| wanted.pool().is_some()) {
            refuse!(Declared, "the pool of {name} is declared in the configuration; change it there");
        }
        // An old maximum gives way to a new minimum above it.
        let unless_below =
            |max: Option<u32>, min: Option<u32>| max.filter(|max| min.is_none_or(|min| *max >= min));
        let mut old = pool.unwrap_or_default();
        old.max_hot = unless_below(old.max_hot, sizes.hot);
        old.max_parked = unless_below(old.max_parked, sizes.parked);
        let new = sizes.or(old);
        limits::pool(&new).map_err(Error::bad_request)?;
        self.put_pool(name, Some(new), Author::Api).await?;
        Ok((template, new))
    }

    async fn put_pool(&self, name: &str, pool: Option<SetPool>, author: Author) -> Result<()> {
        let _writing = self.writing.lock().await;
        let old = self.catalog.get(name)?;
        let pool_declared = author == Author::Configuration && pool.is_some();
        let is_same = pool == old.pool && pool_declared == old.pool_declared;
        // A declaration without a pool removes the one that it had, but not one from the API.
        let leaves_api_pool = pool.is_none() && !old.pool_declared;
        if is_same || leaves_api_pool {
            return Ok(());
        }
        self.put(TemplateRow { pool, pool_declared, ..old.row() }).await
    }

    /// Its pool goes with it. Its sandboxes run on.
    pub(super) async fn remove(&self, name: &str, author: Author) -> Result<()> {
        let _writing = self.writing.lock().await;
        self.delete(name, author).await
    }

    /// The caller holds `writing`.
    pub(super) async fn delete(&self, name: &str, author: Author) -> Result<()> {
        self.check_author(name, author)?;
        self.catalog.get(name)?;
        self.host.db.delete_template(name.into()).await?;
        self.catalog.remove(name);
        self.try_to_keep(name).await;
        Ok(())
    }

    async fn put(&self, row: TemplateRow) -> Result<()> {
        self.host.db.put_template(row.clone()).await?;
        let name = row.name.clone();
        self.catalog.insert(vec![row]);
        self.try_to_keep(&name).await;
        Ok(())
    }

    /// Makes the template's entry in `kept/` follow its row. A declared one has none, since it can be made again.
    async fn keep(&self, name: &str) -> Result<()> {
        match self.catalog.get(name).ok().filter(|entry| !entry.declared) {
            Some(entry) => self.host.keeper.keep(KeptItem::Template(entry.row().into())).await,
            None => {
                self.host.keeper.forget(&template_subject(name)).await;
                Ok(())
            }
        }
    }

    /// The row alone is enough for now. The next change, backup or daemon tries again.
    async fn try_to_keep(&self, name: &str) {
        if let Err(error) = self.keep(name).await {
            tracing::warn!(template = name, "{error}");
        }
    }

    /// Brings the template's entry in `kept/` up to date.
    pub async fn refresh_entry(&self, name: &str) -> Result<()> {
        let _writing = self.writing.lock().await;
        self.keep(name).await
    }
}

/// A path in the Nix store never changes, so its image need not be read again at every start. A name in a registry
/// keeps the image that it first stood for.
fn is_known_to_match(template: &Template, request: &BuildTemplate) -> bool {
    let is_immutable = request.image.parse().is_ok_and(|location| match location {
        Location::Path(reference) => reference.path.starts_with("/nix/store"),
        Location::Registry(_) => true,
    });
    let spec = spec_for(request, &template.spec.image_id, &template.spec.config, &template.spec.notes);
    let is_same = template.origin == request.image && spec.is_ok_and(|spec| spec == template.spec);
    let has_disks = template.empty_disk.exists() && template.image.open_image().is_ok();
    is_immutable && is_same && has_disks
}
