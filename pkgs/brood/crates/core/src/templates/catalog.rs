//! The templates that exist now, by name. Looking one up never waits.

use super::template::Template;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::host::keys::Caller;
use crate::host::quotas::TemplateCensus;
use crate::state::db::TemplateRow;
use crate::state::names::owner_of;
use crate::state::saved;
use crate::support::lock;
use brood_api::{ErrorCode, SetPool, TemplateSize};
use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};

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

    /// What it counts for in a quota.
    pub fn storage_mib(&self) -> u64 {
        let Template { spec, image, .. } = &*self.template;
        if spec.saved.is_some() {
            return u64::from(spec.shape.memory_mib + spec.disk_mib);
        }
        let snapshots = self.each_size().map(|size| &size.snapshot.path);
        let files = snapshots.flat_map(|folder| saved::FILES.map(|name| folder.join(name)));
        let blocks =
            files.chain([image.path.clone()]).flat_map(std::fs::metadata).map(|about| about.blocks());
        blocks.sum::<u64>().div_ceil(2048)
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
        }
    }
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
        let TemplateRow { name, image, spec, pool, declared, pool_declared, sizes } = row;
        let store = &self.host.store;
        let template = Template::new(name, image, spec, self.host.settings.now().boot_files.clone(), store);
        let sizes = sizes.into_iter().map(|shape| template.resized(shape, store).into()).collect();
        Entry { template: Arc::new(template), pool, declared, pool_declared, sizes }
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
        let own = caller.qualify(name);
        if caller.is_admin() || self.has(&own) {
            Ok(own)
        } else if owner_of(name).is_none() {
            Ok(name.into())
        } else {
            Err(unknown(name))
        }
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
        self.owned_by(owner).map(|entry| entry.storage_mib()).collect()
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

fn unknown(name: &str) -> Error {
    Error::new(ErrorCode::NotFound, format!("there is no template {name:?}; `brood template ls` lists them"))
}
