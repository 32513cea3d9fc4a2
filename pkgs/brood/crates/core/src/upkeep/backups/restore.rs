//! Putting a backup onto a host.
//!
//! All of it is received and checked before any of it is added, and nothing that the host has is ever replaced. What
//! the host has already just as the backup does is passed over, so a restore that was cut off can be run again.

use super::archive::{self, ENTRIES, Manifest, ROOTS, VOLUMES, is_plain_name};
use crate::error::{Context, Error, Result};
use crate::parts::Core;
use crate::refuse;
use crate::sandbox::Sandbox;
use crate::sandbox::transfer::format::have_same_bytes;
use crate::sandbox::transfer::{export, take_in};
use crate::state::db::KeyHolder;
use crate::state::kept::KeptItem;
use crate::state::names::{check_name, check_template_name, owner_of};
use crate::state::store::names_in;
use crate::support::{blocking, to_completion};
use crate::upkeep::owners::{clear_name, first_belonging, note_keys};
use brood_api::{ApiKey, ErrorCode, Restored, SandboxState, limits};
use brood_wire::zygote::is_worker_id;
use bytes::Bytes;
use futures_util::Stream;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

/// Makes a paused sandbox from an export.
pub async fn import(
    core: &Arc<Core>,
    body: impl Stream<Item = Result<Bytes>> + Unpin + Send + 'static,
) -> Result<Sandbox> {
    let core = core.clone();
    to_completion(async move {
        let sandbox = export::import(&core.sandboxes, body).await?.sandbox();
        // Its owner may be a key that this host has never had, whose name is now taken.
        let _keys_stay = core.host.keys.writing.lock().await;
        note_keys(&core).await;
        Ok(sandbox)
    })
    .await
}

/// Adds all that a backup has to the host, unless one of its names is taken.
pub async fn restore(
    core: &Arc<Core>,
    body: impl Stream<Item = Result<Bytes>> + Unpin + Send + 'static,
) -> Result<Restored> {
    let core = core.clone();
    to_completion(async move { restore_now(&core, body).await }).await
}

async fn restore_now(
    core: &Core,
    body: impl Stream<Item = Result<Bytes>> + Unpin + Send + 'static,
) -> Result<Restored> {
    let staging = core.host.store.staging()?;
    let capacity = core.host.capacity.clone();
    let received = core.sandboxes.transfer_room.take_place()?.receive(body, move |source| {
        let manifest = archive::read(source, staging.path(), || capacity.check_disk())?;
        Ok((manifest, read_items(staging.path())?, staging))
    });
    let (manifest, items, staging) = received.await.context("cannot read the backup")?;
    let tree = staging.path();
    let volumes = names_in(&tree.join(VOLUMES))?;
    let restored = summarise(&manifest, &items, &volumes);

    let _keys_stay = core.host.keys.writing.lock().await;
    let owners =
        items.iter().filter_map(KeptItem::owner).chain(volumes.iter().filter_map(|name| owner_of(name)));
    let new_keys = new_keys(core, &manifest, owners.collect())?;
    let new_holders = new_holders(core, &manifest).await?;
    let new_volumes = new_volumes(core, volumes, tree).await?;
    let new_items = new_items(core, items)?;
    let new_templates = new_items.iter().filter(|item| matches!(item, KeptItem::Template(_)));
    check_room("templates", core.catalog.count(), new_templates.count(), limits::MAX_TEMPLATES)?;
    check_room("keys", core.host.keys.list().len(), new_keys.len(), limits::MAX_KEYS)?;

    for (hash, about) in new_keys {
        clear_name(core, &about.name).await?;
        core.host.keys.add(hash, about).await?;
    }
    core.host.db.put_key_holders(new_holders).await?;
    for name in new_volumes {
        core.host.volumes.add(&name, tree.join(VOLUMES).join(&name)).await?;
    }
    for item in new_items {
        let entry = tree.join(ENTRIES).join(item.entry_name());
        let root = tree.join(ROOTS).join(item.image_id());
        take_in::take_in(&core.sandboxes, item, entry, root).await?;
    }
    note_keys(core).await;
    Ok(restored)
}

/// Lists the keys that the backup's host declared, so that each gets its things once this host declares it too.
async fn new_holders(core: &Core, manifest: &Manifest) -> Result<BTreeMap<String, KeyHolder>> {
    let ours = core.host.db.key_holders().await?;
    let mut new = BTreeMap::new();
    for (hash, key) in &manifest.keys {
        if !key.declared || core.host.keys.named(&key.name).is_some() {
            continue;
        }
        if ours.get(&key.name).is_none_or(|last| last.hash != *hash) {
            check_nothing_is_inherited(core, &key.name)?;
        }
        new.insert(
            key.name.clone(),
            KeyHolder { hash: hash.clone(), was_declared: true, is_declared: false },
        );
    }
    Ok(new)
}

fn check_nothing_is_inherited(core: &Core, key: &str) -> Result<()> {
    if let Some(belonging) = first_belonging(core, key)? {
        refuse!(Conflict, "nothing was restored: the backup's key {key} would get {belonging}");
    }
    Ok(())
}

/// Lists the backup's keys that this host lacks. No key may get what another of its name had, on either side.
fn new_keys(core: &Core, manifest: &Manifest, owners: BTreeSet<&str>) -> Result<Vec<(String, ApiKey)>> {
    let stored = manifest.keys.iter().filter(|(_, about)| !about.declared);
    let ours = core.host.keys.with_hashes();
    for (hash, key) in &ours {
        let theirs = manifest.keys.iter().find(|(_, about)| about.name == key.name);
        let is_same = theirs.is_some_and(|(other, about)| other == hash || (about.declared && key.declared));
        let is_in_backup = owners.contains(&*key.name) || theirs.is_some_and(|(_, about)| !about.declared);
        if is_in_backup && !is_same {
            return Err(taken(format!("key {}", key.name)));
        }
    }
    let new: Vec<_> =
        stored.filter(|(hash, _)| ours.iter().all(|(other, _)| other != hash)).cloned().collect();
    for (_, about) in &new {
        core.host.keys.check_free(&about.name)?;
        check_nothing_is_inherited(core, &about.name)?;
    }
    Ok(new)
}

async fn new_volumes(core: &Core, names: Vec<String>, tree: &Path) -> Result<Vec<String>> {
    let mut new = Vec::new();
    for name in names {
        let ours = core.host.volumes.path(&name)?;
        let theirs = tree.join(VOLUMES).join(&name);
        if !ours.exists() {
            new.push(name);
        } else if !blocking(move || have_same_bytes(&File::open(ours)?, &File::open(theirs)?)).await? {
            return Err(taken(format!("volume {name}")));
        }
    }
    Ok(new)
}

fn new_items(core: &Core, items: Vec<KeptItem>) -> Result<Vec<KeptItem>> {
    let mut new = Vec::new();
    for item in items {
        let is_name_taken = match &item {
            KeptItem::Sandbox(record) => {
                let ours = core.sandboxes.registry.get(&record.sandbox.id);
                ours.is_ok_and(|sandbox| sandbox.look(Sandbox::is_alive))
            }
            KeptItem::Template(row) => {
                core.templates.check_free(&row.name)?;
                core.catalog.get(&row.name).is_ok()
            }
        };
        if !is_name_taken {
            check_no_other_state_is_unclaimed(core, &item)?;
            new.push(item);
        } else if core.host.keeper.current(&item.subject()).is_none_or(|ours| ours.name != item.entry_name())
        {
            return Err(taken(item.subject()));
        }
    }
    Ok(new)
}

/// Pauses and checkpoints are filed under their sandbox's id, and the latest counts. With two histories under one id, one
/// would replace the other.
fn check_no_other_state_is_unclaimed(core: &Core, item: &KeptItem) -> Result<()> {
    if !core.host.keeper.other_unclaimed_states(item).is_empty() {
        let subject = item.subject();
        refuse!(
            Conflict,
            "nothing was restored: this host has another state of the {subject}; \
             recover or remove that with `brood unclaimed`, or use an empty host"
        );
    }
    Ok(())
}

/// A host's configuration may have put it over the limit already, which stops no restore that adds nothing.
fn check_room(what: &str, present: usize, added: usize, limit: usize) -> Result<()> {
    let total = present + added;
    if added > 0 && total > limit {
        refuse!(
            AtCapacity,
            "nothing was restored: this host would have {total} {what}, and its limit is {limit}"
        );
    }
    Ok(())
}

fn taken(subject: String) -> Error {
    let message =
        format!("nothing was restored: this host has another {subject}; remove it, or use an empty host");
    Error::new(ErrorCode::Conflict, message)
}

fn read_items(tree: &Path) -> Result<Vec<KeptItem>> {
    let mut items = Vec::new();
    for name in names_in(&tree.join(ENTRIES))? {
        let blame = |error: Error| Error::bad_request(format!("its entry {name}: {error}"));
        let item = KeptItem::read(&tree.join(ENTRIES).join(&name)).map_err(blame)?;
        check(&item, &name, tree).map_err(blame)?;
        items.push(item);
    }
    Ok(items)
}

/// Checks an entry's record, which comes from outside, and whose names become paths.
fn check(item: &KeptItem, entry_name: &str, tree: &Path) -> Result<()> {
    if item.entry_name() != entry_name {
        refuse!(Internal, "its record is another's");
    }
    // A tag's entry is not named after its saved files, so the check above says nothing of them.
    if !item.saved().is_none_or(is_plain_name) {
        refuse!(Internal, "it names no saved files");
    }
    if !is_plain_name(item.image_id()) {
        refuse!(Internal, "it names no root disk");
    }
    brood_image::check_disk(&File::open(tree.join(ROOTS).join(item.image_id()))?).context("its root disk")?;
    match item {
        KeptItem::Sandbox(record) => {
            let sandbox = &record.sandbox;
            if !is_worker_id(&sandbox.id) {
                refuse!(Internal, "its id is malformed");
            }
            if sandbox.state != SandboxState::Paused {
                refuse!(Internal, "it is not paused");
            }
            record.shape().check().map_err(Error::bad_request)?;
            limits::disk(sandbox.disk_mib).map_err(Error::bad_request)?;
            sandbox.volumes.iter().try_for_each(|mount| check_name("volume", &mount.volume))
        }
        KeptItem::Template(row) => {
            row.spec.shape.check().map_err(Error::bad_request)?;
            limits::disk(row.spec.disk_mib).map_err(Error::bad_request)?;
            if let Some(pool) = &row.pool {
                limits::pool(pool).map_err(Error::bad_request)?;
            }
            check_template_name(&row.name)
        }
    }
}

fn summarise(manifest: &Manifest, items: &[KeptItem], volumes: &[String]) -> Restored {
    let stored = manifest.keys.iter().filter(|(_, about)| !about.declared);
    let keys = stored.map(|(_, about)| about.name.clone()).collect();
    let mut restored = Restored { keys, volumes: volumes.into(), ..Restored::default() };
    for item in items {
        match item {
            KeptItem::Sandbox(record) => restored.sandboxes.push(record.sandbox.id.clone()),
            KeptItem::Template(row) => restored.templates.push(row.name.clone()),
        }
    }
    restored.keys.sort();
    restored.volumes.sort();
    restored.templates.sort();
    restored.sandboxes.sort();
    restored
}

#[test]
fn a_tags_saved_files_cannot_lie_outside_the_store() {
    use crate::state::{db::TemplateRow, spec::Spec};

    let shape = brood_wire::zygote::Shape { vcpus: 1, memory_mib: 64 };
    let spec =
        Spec { saved: Some("../kept".into()), ..Spec::new("root".into(), Default::default(), shape, 16) };
    let item = KeptItem::Template(TemplateRow::new("app:v1".into(), String::new(), spec).into());
    let tree = tempfile::tempdir().unwrap();
    let error = check(&item, &item.entry_name(), tree.path()).unwrap_err();
    assert_eq!(error.to_string(), "it names no saved files");
}
