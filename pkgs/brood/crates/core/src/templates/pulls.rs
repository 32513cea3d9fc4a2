//! The daemon's side of registries: whose credentials a pull has, and how much of it is kept.

use crate::error::{Context, Result};
use crate::host::settings::{Settings, locate};
use crate::state::names::owner_of;
use crate::support::blocking;
use brood_api::Credential;
use brood_api::name::Name;
use brood_registry::{Blob, Cache};
use std::collections::{BTreeMap, BTreeSet};

/// The cache's folder, in the state folder.
pub const FOLDER: &str = "pulls";

/// Finds the credentials for a registry and its mirrors. A key that is not an admin's has only what it gave.
pub async fn credentials(
    name: &Name,
    given: Option<Credential>,
    is_admin: bool,
    Settings { config, .. }: &Settings,
) -> Result<BTreeMap<String, Credential>> {
    let mut found = BTreeMap::from_iter(given.map(|given| (name.registry.clone(), given)));
    let Some(file) = config.docker_config.as_deref().filter(|_| is_admin) else { return Ok(found) };
    let mirrors = config.registries.get(&name.registry).into_iter().flat_map(|registry| &registry.mirrors);
    let hosts = mirrors.chain([&name.registry]).filter_map(|mirror| mirror.split('/').next());
    let hosts: Vec<_> = hosts.filter(|host| !found.contains_key(*host)).map(String::from).collect();
    let file = locate(file).context("cannot find the docker_config")?;
    blocking(move || {
        for host in hosts {
            if let Some(credential) = brood_config::docker::credential(&file, &host)? {
                found.insert(host, credential);
            }
        }
        Ok(found)
    })
    .await
}

/// Removes all that a key has pulled. Says whether none of it was in use.
pub fn forget_key(cache: &Cache, key: &str) -> Result<bool> {
    let mut is_all_gone = true;
    for blob in cache.list()?.iter().filter(|blob| owner_of(&blob.name) == Some(key)) {
        is_all_gone &= cache.remove(blob)?;
    }
    Ok(is_all_gone)
}

/// Removes the oldest blobs until the cache fits. The manifests of `images` stay, so that their names resolve offline.
pub fn trim(cache: &Cache, mib: u32, images: &BTreeSet<String>) -> Result<()> {
    let mut blobs = cache.list()?;
    let mut excess = blobs.iter().map(|blob| blob.bytes).sum::<u64>().saturating_sub(u64::from(mib) << 20);
    blobs.retain(|blob| excess > 0 && !blob.image_ids.iter().any(|id| images.contains(id)));
    blobs.sort_by_cached_key(|Blob { path, .. }| path.metadata().and_then(|about| about.modified()).ok());
    for blob in &blobs {
        if excess > 0 && cache.remove(blob)? {
            excess = excess.saturating_sub(blob.bytes);
        }
    }
    Ok(())
}
