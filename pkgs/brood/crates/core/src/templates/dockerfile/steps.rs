//! The cache of steps: for each, the writable disk that it left over its base image's root.
//!
//! A file's name is `KEY-RESULT-BASE`, which is all the index that there is. A step may give other files each time that
//! it runs, so each run has a random result id, and the next step's key follows from that.

use crate::error::Result;
use crate::state::store::{Artifact, ArtifactKind, Store};
use crate::support::{blocking, lock, random_hex};
use brood_wire::files::clone_into;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

const MAX_STEPS: usize = 10_000;

/// A step in the cache. A build that holds one keeps it there.
pub struct Cached {
    pub result: String,
    pub disk: Arc<Artifact>,
    /// The root is held, so that the next build need not pull and convert it again.
    pub root: Arc<Artifact>,
}

pub struct Steps {
    /// The steps, by their cache keys.
    entries: Mutex<BTreeMap<String, Arc<Cached>>>,
    store: Arc<Store>,
}

fn is_idle(step: &Arc<Cached>) -> bool {
    Arc::strong_count(step) == 1
}

impl Steps {
    pub fn load(store: &Arc<Store>) -> Result<Self> {
        let steps = Self { entries: Mutex::default(), store: store.clone() };
        for entry in fs::read_dir(store.folder(ArtifactKind::Step))? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            if let [key, result, base] = name.split('-').collect::<Vec<_>>()[..] {
                lock(&steps.entries).insert(key.into(), steps.hold(key, result, base));
            }
        }
        Ok(steps)
    }

    fn hold(&self, key: &str, result: &str, base: &str) -> Arc<Cached> {
        let disk = self.store.hold(ArtifactKind::Step, &format!("{key}-{result}-{base}"));
        Arc::new(Cached { result: result.into(), disk, root: self.store.image(base) })
    }

    /// Returns a handle at whose `making` the builds that want one step at once take turns.
    pub fn turn(&self, key: &str) -> Arc<Artifact> {
        self.store.hold(ArtifactKind::Step, key)
    }

    pub fn get(&self, key: &str) -> Option<Arc<Cached>> {
        let step = lock(&self.entries).get(key)?.clone();
        let disk = File::open(&step.disk.path).ok()?;
        // The time of its file says when a step was last used.
        disk.set_modified(SystemTime::now()).ok()?;
        Some(step)
    }

    /// Makes a build's first step the last to go, since the others cannot be found without it.
    pub fn touch(&self, keys: &[String]) {
        for key in keys.iter().rev() {
            self.get(key);
        }
    }

    /// Adds a step to the cache. Nobody may be able to write to `disk` any more.
    pub async fn put(&self, key: &str, base: &str, disk: File) -> Result<Arc<Cached>> {
        let step = self.hold(key, &random_hex::<32>(), base);
        let staging = self.store.staging()?;
        let staged = staging.path().join("disk");
        let copy = File::create_new(&staged)?;
        blocking(move || Ok(clone_into(&disk, &copy)?)).await?;
        step.disk.publish(staged, staging).await?;
        lock(&self.entries).insert(key.into(), step.clone());
        Ok(step)
    }

    /// Lists each step's disk and root, and whether a build is using it.
    pub fn list(&self) -> Vec<([Arc<Artifact>; 2], bool)> {
        lock(&self.entries)
            .values()
            .map(|step| ([step.disk.clone(), step.root.clone()], !is_idle(step)))
            .collect()
    }

    pub fn clear(&self) {
        lock(&self.entries).retain(|_, step| !is_idle(step));
    }

    /// Drops those that were used longest ago, until the rest and their roots fit.
    pub async fn trim(&self, mib: u32) {
        let paths = |(key, step): (&String, &Arc<Cached>)| {
            (key.clone(), [step.disk.path.clone(), step.root.path.clone()])
        };
        let steps = lock(&self.entries).iter().map(paths).collect();
        let surplus = blocking(move || Ok(surplus(steps, u64::from(mib) << 20))).await.unwrap_or_default();
        lock(&self.entries).retain(|key, step| !(surplus.contains(key) && is_idle(step)));
    }
}

/// Takes each step's key, with the paths of its disk and its root. Returns the keys of those that do not fit.
fn surplus(steps: Vec<(String, [PathBuf; 2])>, room: u64) -> BTreeSet<String> {
    let about = |path: &PathBuf| match path.metadata() {
        Ok(metadata) => (metadata.modified().ok(), metadata.blocks() * 512),
        Err(_) => (None, 0),
    };
    let mut newest: Vec<_> = steps.into_iter().map(|(key, [disk, root])| (about(&disk), key, root)).collect();
    newest.sort_by(|a, b| b.cmp(a));
    let mut bytes = 0;
    let mut roots = BTreeSet::new();
    let mut surplus = BTreeSet::new();
    for (count, ((_, size), key, root)) in newest.into_iter().enumerate() {
        if roots.insert(root.clone()) {
            bytes += about(&root).1;
        }
        bytes += size;
        if bytes > room || count >= MAX_STEPS {
            surplus.insert(key);
        }
    }
    surplus
}
