//! Which key may have a name.
//!
//! What a key makes belongs to its name, and stays when the key ends. So a new key gets a name that still has
//! belongings only when an admin says that it takes them over.

use crate::error::Result;
use crate::parts::Core;
use crate::refuse;
use crate::state::db::KeyHolder;
use crate::state::names::owner_of;
use crate::support::{blocking, lock, to_completion};
use crate::templates::pulls;
use brood_api::{ApiKey, CreateKey};
use brood_config::Config;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// Makes a key, and returns it with its secret.
pub async fn create_key(core: &Arc<Core>, request: CreateKey) -> Result<ApiKey> {
    let core = core.clone();
    to_completion(async move {
        let keys = &core.host.keys;
        let _writing = keys.writing.lock().await;
        keys.check_free(&request.name)?;
        if !request.take_over {
            clear_name(&core, &request.name).await?;
        }
        let key = keys.create(request).await?;
        note_keys(&core).await;
        Ok(key)
    })
    .await
}

pub async fn rotate_key(core: &Arc<Core>, name: String) -> Result<ApiKey> {
    let core = core.clone();
    to_completion(async move {
        let _writing = core.host.keys.writing.lock().await;
        let key = core.host.keys.rotate(&name).await?;
        note_keys(&core).await;
        Ok(key)
    })
    .await
}

pub async fn revoke_key(core: &Arc<Core>, name: String) -> Result<()> {
    let core = core.clone();
    to_completion(async move {
        let _writing = core.host.keys.writing.lock().await;
        core.host.keys.revoke(&name).await?;
        note_keys(&core).await;
        Ok(())
    })
    .await
}

/// Puts the configuration's keys in force. A new hash for a key that is declared is a rotation. Any other new key on
/// an old name is withheld.
pub(super) async fn declare_keys(core: &Core, config: &Config) -> Result<()> {
    let _writing = core.host.keys.writing.lock().await;
    let holders = core.host.db.key_holders().await?;
    let mut withheld = BTreeSet::new();
    for (name, key) in &config.keys {
        let follows_another =
            holders.get(name).is_some_and(|last| !last.is_declared && last.hash != key.sha256);
        if follows_another
            && !key.take_over
            && let Err(error) = clear_name(core, name).await
        {
            tracing::error!("the declared key {name} is not in force: {error}");
            withheld.insert(name.clone());
        }
    }
    let mut stored = Vec::new();
    for (hash, key) in core.host.db.keys().await? {
        let was_hidden = holders.get(&key.name).is_some_and(|last| last.was_declared && last.hash != hash);
        let is_hidden = config.keys.contains_key(&key.name) && !withheld.contains(&key.name);
        if was_hidden
            && !is_hidden
            && let Err(error) = clear_name(core, &key.name).await
        {
            tracing::warn!("the stored key {} is not in force: {error}", key.name);
        } else {
            stored.push((hash, key));
        }
    }
    core.host.keys.declare(config, stored, withheld);
    note_keys(core).await;
    Ok(())
}

/// Refuses a name that has belongings. Otherwise it forgets what is left of earlier keys in histories and caches.
pub(super) async fn clear_name(core: &Core, name: &str) -> Result<()> {
    if let Some(belonging) = first_belonging(core, name)? {
        refuse!(
            Conflict,
            "an earlier key named {name} has left {belonging}; remove all that it left, or take that over with --take-over"
        );
    }
    for ended in core.sandboxes.registry.handles(|sandbox| sandbox.owner() == Some(name)) {
        // It fails only if the history has dropped it meanwhile.
        let _ = ended.remove().await;
    }
    for forget in &*lock(&core.key_forgetters) {
        forget(name);
    }
    let cache = core.templates.pulls.clone();
    let key = name.to_owned();
    if !blocking(move || pulls::forget_key(&cache, &key)).await? {
        refuse!(Conflict, "a pull of an earlier key named {name} is still under way; try again");
    }
    Ok(())
}

pub(super) fn first_belonging(core: &Core, name: &str) -> Result<Option<String>> {
    let at_work = core.ledger.has_work_in_progress(name).then(|| "work in progress".into());
    Ok(belongings(core)?.remove(name).or(at_work))
}

/// Names one belonging for each key's name that has any.
fn belongings(core: &Core) -> Result<BTreeMap<String, String>> {
    let mut belongings = BTreeMap::new();
    let mut note = |owner: Option<&str>, kind: &str, name: &str| {
        if let Some(owner) = owner {
            belongings.insert(owner.to_owned(), format!("the {kind} {name}"));
        }
    };
    for unclaimed in core.host.keeper.unclaimed() {
        note(unclaimed.owner.as_deref(), "unclaimed", &unclaimed.name);
    }
    for volume in core.host.volumes.list()? {
        note(owner_of(&volume.name), "volume", &volume.name);
    }
    for entry in core.catalog.all() {
        note(owner_of(&entry.template.name), "template", &entry.template.name);
    }
    core.sandboxes.registry.each(|sandbox| {
        if sandbox.is_alive() {
            note(sandbox.owner(), "sandbox", sandbox.id());
        }
    });
    Ok(belongings)
}

/// Records which key has which name, after any change to the keys. It only warns if that fails, since a full disk is
/// no reason to undo the change.
pub(super) async fn note_keys(core: &Core) {
    let holder = |hash, is_declared| KeyHolder { hash, was_declared: is_declared, is_declared };
    let keys = core.host.keys.with_hashes().into_iter();
    let now: BTreeMap<_, _> = keys.map(|(hash, key)| (key.name, holder(hash, key.declared))).collect();
    core.sandboxes.registry.retire_history(|owner| !now.contains_key(owner));
    if let Err(error) = store_holders(core, now).await {
        tracing::warn!("cannot note which key has which name: {error}");
    }
}

async fn store_holders(core: &Core, mut now: BTreeMap<String, KeyHolder>) -> Result<()> {
    let before = core.host.db.key_holders().await?;
    for (name, holder) in &before {
        now.entry(name.clone()).or_insert_with(|| KeyHolder { is_declared: false, ..holder.clone() });
    }
    // Some owners' keys ended unseen: under the first release, with a lost database, or on another host.
    let mut owners = BTreeSet::from_iter(belongings(core)?.into_keys());
    core.sandboxes.registry.each(|sandbox| owners.extend(sandbox.profile.owner.clone()));
    for owner in owners {
        now.entry(owner).or_insert(KeyHolder {
            hash: String::new(),
            was_declared: false,
            is_declared: false,
        });
    }
    now.retain(|name, holder| before.get(name) != Some(holder));
    if now.is_empty() { Ok(()) } else { core.host.db.put_key_holders(now).await }
}
