//! The volumes that a service has with no name: those of the file, and each `VOLUME` of its image.
//!
//! A volume has no metadata, and outlives the service's sandbox. So its name alone says whose it is.

use crate::client::{Client, code_of, segment};
use anyhow::{Context, Result};
use brood_api::{CreateVolume, ErrorCode, Mount, Volume};
use hyper::Method;
use sha2::{Digest, Sha256};
use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

/// What a named volume gets.
const USUAL_MIB: u32 = 10 << 10;
/// Images that run systemd ask for a volume at `/sys/fs/cgroup`, where it would hide the kernel's own files.
const KERNEL_FOLDERS: [&str; 3] = ["/dev", "/proc", "/sys"];

/// One for each of `paths` that has no volume among `named`.
pub fn mounts<'a>(
    project: &str,
    service: &str,
    paths: impl IntoIterator<Item = &'a String>,
    named: &[Mount],
) -> Vec<Mount> {
    let mut paths: BTreeSet<_> = paths.into_iter().map(|path| tidy(path)).collect();
    paths.retain(|path| path != "/" && !KERNEL_FOLDERS.iter().any(|folder| path.starts_with(folder)));
    paths.retain(|path| named.iter().all(|mount| Path::new(&mount.path) != path));
    let mount = |path: PathBuf| {
        let path = path.to_string_lossy().into_owned();
        Mount { volume: name(project, service, &path), path, read_only: false }
    };
    paths.into_iter().map(mount).collect()
}

/// So that each folder has one spelling, and so one volume.
fn tidy(path: &str) -> PathBuf {
    let mut tidy = PathBuf::from("/");
    for part in Path::new(path).components() {
        match part {
            Component::Normal(name) => tidy.push(name),
            Component::ParentDir => _ = tidy.pop(),
            _ => {}
        }
    }
    tidy
}

/// Users' files are found by it, so it can never change. The words are for people, and are cut to fit.
fn name(project: &str, service: &str, path: &str) -> String {
    let place = digest(&format!("{service}:{path}"));
    let words = service.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    format!("{project:.20}_{words:.16}.{place}{}", suffix(project))
}

fn suffix(project: &str) -> String {
    format!(".{}", digest(project))
}

fn digest(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..6])
}

/// Whether or not the project still has a sandbox or a file that mentions them.
pub async fn of_project(client: &Client, project: &str) -> Result<Vec<String>> {
    let volumes: Vec<Volume> = client.get("/v1/volumes").await?;
    // Without its owner, a name can stand only for a volume of our own.
    let names = volumes.iter().filter_map(|volume| volume.name.split('@').next());
    Ok(names.filter(|name| name.ends_with(&suffix(project))).map(String::from).collect())
}

pub async fn exists(client: &Client, mount: &Mount) -> Result<bool> {
    match client.get::<Volume>(&route(mount)).await {
        Err(error) if code_of(&error) == Some(ErrorCode::NotFound) => Ok(false),
        found => found.map(|_| true),
    }
}

/// It holds at least as much as the service's own disk.
pub async fn create(client: &Client, mount: &Mount, disk_mib: u32) -> Result<()> {
    let request = CreateVolume { name: mount.volume.clone(), size_mib: Some(disk_mib.max(USUAL_MIB)) };
    let created = client.call::<Volume>(Method::POST, "/v1/volumes", &request).await;
    created.map(drop).with_context(|| format!("cannot create a volume for {}", mount.path))
}

pub async fn remove(client: &Client, mount: &Mount) -> Result<()> {
    client.delete(&route(mount), true).await
}

fn route(mount: &Mount) -> String {
    format!("/v1/volumes/{}", segment(&mount.volume))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_folder_gets_one_volume_unless_it_has_a_named_one_or_is_the_kernels() {
        let paths = ["/data/", "data", "/x/../data", "/named", "/", "/sys/fs/cgroup", "/devices"];
        let named = [Mount { volume: "mine".into(), path: "/named/".into(), read_only: true }];
        let found = mounts("shop", "db", &paths.map(String::from), &named);
        assert_eq!(Vec::from_iter(found.iter().map(|mount| &mount.path)), ["/data", "/devices"]);
    }

    #[test]
    fn a_name_never_changes_and_is_valid_and_distinct_however_long_its_parts() {
        assert_eq!(name("shop", "db", "/data"), "shop_db.f3a7f6937971.8d9001d32c6a");
        let long = |last| format!("{}{last}", "x".repeat(62));
        let names = [('a', 'A'), ('a', 'a'), ('b', 'a')].map(|(p, s)| name(&long(p), &long(s), "/data"));
        assert_eq!(BTreeSet::from_iter(&names).len(), 3);
        assert!(names.iter().all(|name| brood_api::limits::name("volume", name).is_ok()));
    }
}
