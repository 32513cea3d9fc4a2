//! The templates that exist now, by name. Looking one up never waits.

use super::template::Template;
use crate::clock::format_date;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::host::keys::Caller;
use crate::host::quotas::TemplateCensus;
use crate::state::db::{BuildRecord, TemplateRow};
use crate::state::names::{family_of, owner_of, tag_of, with_tag};
use crate::state::saved;
use crate::support::lock;
use brood_api::{ErrorCode, SetPool, TemplateSize};
use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::UNIX_EPOCH;

#[derive(Clone)]
pub struct Entry {
    pub template: Arc<Template>,
    pub pool: Option<SetPool>,
    /// Whether the configuration made the template, and not the API.
    pub declared: bool,
    /// Whether the configuration gave it its pool.
    pub(super) pool_declared: bool,
    /// The other sizes whose snapshots are kept.
    sizes: Vec<Arc<Template>>,
    build: Option<BuildRecord>,
}

impl Entry {
    pub fn describe(&self) -> brood_api::Template {
        let describe_size = |size: &Arc<Template>| {
            let brood_api::Template { id, vcpus, memory_mib, snapshot, .. } = size.describe();
            TemplateSize { id, vcpus, memory_mib, snapshot }
        };
        let sizes = self.sizes.iter().map(describe_size).collect();
        brood_api::Template { declared: self.declared, sizes, ..self.template.describe() }
    }

    /// Says which build it came from. One with no record is known by its spec, and dated by its root disk.
    pub fn build(&self) -> BuildRecord {
        self.build.clone().unwrap_or_else(|| {
            let about = self.template.image.path.metadata();
            let date = about.and_then(|about| about.created().or(about.modified()));
            BuildRecord::at(&self.template.spec_hash, format_date(date.unwrap_or(UNIX_EPOCH)))
        })
    }

    /// Returns its files, each with the bytes that it counts for in a quota.
    fn counted_files(&self) -> Vec<(PathBuf, u64)> {
        let Template { spec, image, snapshot, .. } = &*self.template;
        if spec.saved.is_some() {
            return vec![(snapshot.path.clone(), u64::from(spec.shape.memory_mib + spec.disk_mib) << 20)];
        }
        let snapshots = self.each_size().map(|size| &size.snapshot.path);
        let files = snapshots.flat_map(|folder| saved::FILES.map(|name| folder.join(name)));
        let measure = |path: PathBuf| {
            let bytes = path.metadata().ok()?.blocks() * 512;
            Some((path, bytes))
        };
        files.chain([image.path.clone()]).filter_map(measure).collect()
    }

    /// Its own size comes first.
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
            sizes: self.sizes.iter().map(|size| size.spec.shape).collect(),
            build: self.build.clone(),
        }
    }
}

/// Returns what each template counts for in a quota, in MiB. Files that the built tags of a family share count once.
/// Each saved tag counts in full, because a backup and its restore make a copy for each.
pub(super) fn storage_mib(entries: &[Entry]) -> Vec<u64> {
    let mut counted = BTreeSet::new();
    let size_of = |entry: &Entry| {
        let family = family_of(&entry.template.name);
        let mut files = entry.counted_files();
        if entry.template.spec.saved.is_none() {
            files.retain(|(path, _)| counted.insert((family.clone(), path.clone())));
        }
        files.iter().map(|(_, bytes)| bytes).sum::<u64>().div_ceil(1 << 20)
    };
    entries.iter().map(size_of).collect()
}

type Subscriber = Box<dyn Fn(&[Entry]) + Send + Sync>;

pub struct Catalog {
    entries: Mutex<BTreeMap<String, Entry>>,
    subscribers: Mutex<Vec<Subscriber>>,
    host: Arc<Host>,
}

impl Catalog {
    pub fn new(host: Arc<Host>, rows: Vec<TemplateRow>) -> Self {
        let catalog = Self { entries: Mutex::default(), subscribers: Mutex::default(), host };
        catalog.insert(rows);
        catalog
    }

    /// The subscriber is given all the entries, now and after each change.
    pub fn subscribe(&self, subscriber: impl Fn(&[Entry]) + Send + Sync + 'static) {
        subscriber(&self.all());
        lock(&self.subscribers).push(Box::new(subscriber));
    }

    /// Makes an entry with the kernel and agent now in force. It holds its files, and is not yet in the catalog.
    pub(super) fn entry_for(&self, row: TemplateRow) -> Entry {
        let TemplateRow { name, image, spec, pool, declared, pool_declared, sizes, build } = row;
        let store = &self.host.store;
        let template = Template::new(name, image, spec, self.host.settings.now().boot_files.clone(), store);
        let sizes = sizes.into_iter().map(|shape| template.resized(shape, store).into()).collect();
        Entry { template: Arc::new(template), pool, declared, pool_declared, sizes, build }
    }

    pub(super) fn insert(&self, rows: Vec<TemplateRow>) {
        let entries: Vec<_> = rows.into_iter().map(|row| (row.name.clone(), self.entry_for(row))).collect();
        lock(&self.entries).extend(entries);
        self.announce();
    }

    pub(super) fn remove(&self, name: &str) {
        lock(&self.entries).remove(name);
        self.announce();
    }

    /// Gives every template the kernel and agent of a new configuration, and so its pool new members.
    pub fn renew(&self) {
        self.insert(self.all().iter().map(Entry::row).collect());
    }

    fn announce(&self) {
        let all = self.all();
        self.host.events.metrics.set_templates(all.iter().map(|entry| entry.template.name.clone()).collect());
        lock(&self.subscribers).iter().for_each(|subscriber| subscriber(&all));
    }

    pub fn all(&self) -> Vec<Entry> {
        lock(&self.entries).values().cloned().collect()
    }

    pub fn count(&self) -> usize {
        lock(&self.entries).len()
    }

    pub fn has(&self, name: &str) -> bool {
        lock(&self.entries).contains_key(name)
    }

    pub fn get(&self, name: &str) -> Result<Entry> {
        lock(&self.entries).get(name).cloned().ok_or_else(|| unknown(name))
    }

    /// Returns the host's name for what the caller calls `name`. A key's own template comes before one of that name
    /// that all keys share. Other keys' do not exist for it.
    pub fn name_for(&self, caller: &Caller, name: &str) -> Result<String> {
        let Some(tag) = tag_of(name) else { return own_or_shared(caller, name, |own| self.has(own)) };
        let family = self.family_for(caller, &family_of(name))?;
        let tagged = with_tag(&family, tag);
        if self.has(&tagged) {
            return Ok(tagged);
        }
        // The id of a build serves as a tag too.
        let built = self.family(&family).into_iter().find(|entry| entry.build().id == tag);
        Ok(built.map_or(tagged, |entry| entry.template.name.clone()))
    }

    /// Like [`Self::name_for`], for a name with all its tags.
    pub fn family_for(&self, caller: &Caller, name: &str) -> Result<String> {
        own_or_shared(caller, name, |own| !self.family(own).is_empty())
    }

    /// Returns the template of this name and its tags.
    pub fn family(&self, family: &str) -> Vec<Entry> {
        let short = family.split('@').next().unwrap_or_default();
        let entries = lock(&self.entries);
        // A tag stands between the short name and the owner, so only the short name is a prefix of them all.
        let from_short = entries.range(short.to_owned()..);
        let candidates = from_short.take_while(|(name, _)| name.starts_with(short));
        let members = candidates.filter(|(name, _)| family_of(name) == family);
        members.map(|(_, entry)| entry.clone()).collect()
    }

    pub fn get_for(&self, caller: &Caller, name: &str) -> Result<Entry> {
        self.get(&self.name_for(caller, name)?)
    }

    fn owned_by(&self, owner: &str) -> impl Iterator<Item = Entry> {
        self.all().into_iter().filter(move |entry| owner_of(&entry.template.name) == Some(owner))
    }
}

impl TemplateCensus for Catalog {
    fn sizes_of(&self, owner: &str) -> Vec<u64> {
        storage_mib(&Vec::from_iter(self.owned_by(owner)))
    }

    fn roots_saved_by(&self, owner: &str) -> Vec<String> {
        let saved = self.owned_by(owner).filter(|entry| entry.template.spec.saved.is_some());
        saved.map(|entry| entry.template.spec.image_id.clone()).collect()
    }

    fn built_roots(&self) -> Vec<String> {
        let built = self.all().into_iter().filter(|entry| entry.template.spec.saved.is_none());
        built.map(|entry| entry.template.spec.image_id.clone()).collect()
    }
}

fn own_or_shared(caller: &Caller, name: &str, exists: impl Fn(&str) -> bool) -> Result<String> {
    let own = caller.qualify(name);
    if caller.is_admin() || exists(&own) {
        Ok(own)
    } else if owner_of(name).is_none() {
        Ok(name.into())
    } else {
        Err(unknown(name))
    }
}

pub(super) fn unknown(name: &str) -> Error {
    Error::new(ErrorCode::NotFound, format!("there is no template {name:?}; `brood template ls` lists them"))
}
