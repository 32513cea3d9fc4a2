//! The cache on disk, and which of its files are in use.
//!
//! Admins share the shelf `shared`, and each tenant has `keys/NAME`.
//! A shelf has `blobs/sha256/HEX` and `names/HASH`.

use crate::network::Network;
use anyhow::{Context, Result};
use brood_api::name::{Name, is_digest};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::{fs, io};

pub(crate) const RECORD_VERSION: u32 = 1;

/// Keeps a file from being removed. Whoever makes the file holds the lock.
pub(crate) type Claim = Arc<tokio::sync::Mutex<()>>;
type Claims = BTreeMap<PathBuf, Weak<tokio::sync::Mutex<()>>>;

pub struct Cache {
    folder: PathBuf,
    pub(crate) scratch: PathBuf,
    pub(crate) network: Network,
    claims: Mutex<Claims>,
}

#[derive(Clone, Debug)]
pub struct Blob {
    pub path: PathBuf,
    /// `sha256:HEX`, with `@KEY` for a tenant's.
    pub name: String,
    /// What it takes on the disk.
    pub bytes: u64,
    pub in_use: bool,
    /// For a manifest or configuration that a name leads to: the id of that image.
    pub image_ids: Vec<String>,
}

/// What a name stood for when the registry was last asked.
#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    pub version: u32,
    pub name: String,
    pub manifest: String,
    pub config: String,
}

impl Record {
    pub fn read(path: &Path) -> Option<Self> {
        let record: Self = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
        (record.version == RECORD_VERSION && is_digest(&record.manifest)).then_some(record)
    }
}

pub(crate) struct Shelf(pub PathBuf);

impl Shelf {
    pub fn blob(&self, digest: &str) -> PathBuf {
        self.0.join("blobs/sha256").join(hex_of(digest))
    }

    pub fn record(&self, name: &Name) -> PathBuf {
        let name = Name { tag: name.tag.clone().filter(|_| name.digest.is_none()), ..name.clone() };
        self.0.join("names").join(hex::encode(Sha256::digest(name.to_string())))
    }

    fn records(&self) -> Result<Vec<(PathBuf, Record)>> {
        let files = entries(&self.0.join("names"))?.into_iter();
        Ok(files.filter_map(|(_, path)| Record::read(&path).map(|record| (path, record))).collect())
    }
}

impl Cache {
    /// `folder` is made when it is first needed.
    /// `scratch` is on the same file system, and the caller empties it at start-up.
    pub fn new(folder: PathBuf, scratch: PathBuf) -> Self {
        Self::with_network(folder, scratch, Network::of_this_host())
    }

    /// Makes a cache whose pulls use the given proxies and resolver in place of the host's.
    pub fn with_network(folder: PathBuf, scratch: PathBuf, network: Network) -> Self {
        Self { folder, scratch, network, claims: Mutex::default() }
    }

    /// Every blob in the cache, of all keys.
    pub fn list(&self) -> Result<Vec<Blob>> {
        let mut shelves = vec![(self.shelf(None), String::new())];
        for (key, path) in entries(&self.folder.join("keys"))? {
            shelves.push((Shelf(path), format!("@{}", percent_decode_str(&key).decode_utf8_lossy())));
        }
        let mut blobs = Vec::new();
        for (shelf, suffix) in shelves {
            let mut images = BTreeMap::<_, BTreeSet<_>>::new();
            for (_, Record { manifest, config, .. }) in shelf.records()? {
                let id = hex_of(&config).to_owned();
                for digest in [manifest, config] {
                    images.entry(digest).or_default().insert(id.clone());
                }
            }
            for (hex, path) in entries(&shelf.0.join("blobs/sha256"))? {
                let Ok(metadata) = path.symlink_metadata() else { continue };
                let digest = format!("sha256:{hex}");
                blobs.push(Blob {
                    name: format!("{digest}{suffix}"),
                    bytes: metadata.blocks() * 512,
                    in_use: users(&self.claims(), &path) > 0,
                    image_ids: images.remove(&digest).into_iter().flatten().collect(),
                    path,
                });
            }
        }
        Ok(blobs)
    }

    /// False if a pull uses it. The names that led to it go too.
    pub fn remove(&self, blob: &Blob) -> Result<bool> {
        if !self.unlink(&blob.path, 0)? {
            return Ok(false);
        }
        if let Some(folder) = blob.path.ancestors().nth(3).filter(|_| !blob.image_ids.is_empty()) {
            let shelf = Shelf(folder.into());
            for (path, record) in shelf.records()? {
                if !shelf.blob(&record.manifest).exists() {
                    self.unlink(&path, 0)?;
                }
            }
        }
        Ok(true)
    }

    /// Removes a file, unless it has more claims than the caller's `own`.
    pub(crate) fn unlink(&self, path: &Path, own: usize) -> Result<bool> {
        // Freeing a large file is slow. While it is open, that waits until the lock is released.
        let _open = fs::File::open(path);
        let claims = self.claims();
        if users(&claims, path) > own {
            return Ok(false);
        }
        match fs::remove_file(path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(error).with_context(|| format!("cannot remove {path:?}"))
            }
            _ => Ok(true),
        }
    }

    pub(crate) fn shelf(&self, tenant: Option<&str>) -> Shelf {
        let own = tenant.map(|key| format!("keys/{}", utf8_percent_encode(key, NON_ALPHANUMERIC)));
        Shelf(self.folder.join(own.as_deref().unwrap_or("shared")))
    }

    pub(crate) fn claim(&self, path: &Path) -> Claim {
        let mut claims = self.claims();
        claims.retain(|_, claim| claim.strong_count() > 0);
        let claim = claims.get(path).and_then(Weak::upgrade).unwrap_or_default();
        claims.insert(path.into(), Arc::downgrade(&claim));
        claim
    }

    fn claims(&self) -> MutexGuard<'_, Claims> {
        self.claims.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn users(claims: &Claims, path: &Path) -> usize {
    claims.get(path).map_or(0, Weak::strong_count)
}

fn hex_of(digest: &str) -> &str {
    digest.trim_start_matches("sha256:")
}

/// Names and paths. A folder that is not there has none.
fn entries(folder: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let named = |entry: fs::DirEntry| (entry.file_name().to_string_lossy().into_owned(), entry.path());
    match fs::read_dir(folder).and_then(|entries| entries.map(|entry| entry.map(named)).collect()) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            Ok(BTreeMap::new())
        }
        other => other.with_context(|| format!("cannot list {folder:?}")),
    }
}

#[test]
fn the_first_releases_record_is_read_and_written_alike() {
    let digest = format!("sha256:{}", "a".repeat(64));
    let released = format!(
        r#"{{"version":1,"name":"docker.io/library/python:3.12","manifest":"{digest}","config":"{digest}"}}"#
    );
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, &released).unwrap();
    assert_eq!(serde_json::to_string(&Record::read(file.path()).unwrap()).unwrap(), released);
}
