//! Which key may have a name.
//!
//! What a key makes belongs to its name, and stays when the key ends. So a new key gets a name that still has
//! belongings only when an admin says that it takes them over.

use crate::daemon::Daemon;
use crate::db::Holder;
use crate::error::{blocking, refuse};
use crate::keys::owner_of;
use crate::pulls;
use anyhow::Result;
use brood_api::{ApiKey, CreateKey};
use brood_config::Config;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

impl Daemon {
    pub async fn create_key(self: Arc<Self>, request: CreateKey) -> Result<ApiKey> {
        let _writing = self.keys.writing.lock().await;
        self.keys.check_free(&request.name)?;
        if !request.take_over {
            self.clear_name(&request.name).await?;
        }
        let key = self.keys.create(request).await?;
        self.note_keys().await;
        Ok(key)
    }

    pub async fn rotate_key(self: Arc<Self>, name: String) -> Result<ApiKey> {
        let _writing = self.keys.writing.lock().await;
        let key = self.keys.rotate(&name).await?;
        self.note_keys().await;
        Ok(key)
    }

    pub async fn revoke_key(self: Arc<Self>, name: String) -> Result<()> {
        let _writing = self.keys.writing.lock().await;
        self.keys.revoke(&name).await?;
        self.note_keys().await;
        Ok(())
    }

    /// A new hash for a key that is declared is a rotation. Any other new key on an old name is withheld.
    pub async fn declare_keys(&self, config: &Config) -> Result<()> {
        let _writing = self.keys.writing.lock().await;
        let holders = self.db.key_holders().await?;
        let mut withheld = BTreeSet::new();
        for (name, key) in &config.keys {
            let follows_another =
                holders.get(name).is_some_and(|last| !last.is_declared && last.hash != key.sha256);
            if follows_another
                && !key.take_over
                && let Err(error) = self.clear_name(name).await
            {
                tracing::error!("the declared key {name} is not in force: {error:#}");
                withheld.insert(name.clone());
            }
        }
        let mut stored = Vec::new();
        for (hash, key) in self.db.keys().await? {
            let was_hidden =
                holders.get(&key.name).is_some_and(|last| last.was_declared && last.hash != hash);
            let is_hidden = config.keys.contains_key(&key.name) && !withheld.contains(&key.name);
            if was_hidden
                && !is_hidden
                && let Err(error) = self.clear_name(&key.name).await
            {
                tracing::warn!("the stored key {} is not in force: {error:#}", key.name);
            } else {
                stored.push((hash, key));
            }
        }
        self.keys.declare(config, stored, withheld);
        self.note_keys().await;
        Ok(())
    }

    /// Refuses a name that has belongings. Otherwise it forgets what is left of earlier keys in histories and caches.
    pub async fn clear_name(&self, name: &str) -> Result<()> {
        if let Some(belonging) = self.first_belonging(name)? {
            refuse!(
                Conflict,
                "an earlier key named {name} has left {belonging}; remove all that it left, or take that over with --take-over"
            );
        }
        for ended in self.sandboxes.list(|it| it.owner.as_deref() == Some(name)) {
            // It fails only if the history has dropped it meanwhile.
            let _ = self.sandboxes.remove(&ended.id).await;
        }
        self.e2b.builds.forget_key(name);
        let cache = self.templates.pulls.clone();
        let key = name.to_owned();
        if !blocking(move || pulls::forget_key(&cache, &key)).await? {
            refuse!(Conflict, "a pull of an earlier key named {name} is still under way; try again");
        }
        Ok(())
    }

    pub fn first_belonging(&self, name: &str) -> Result<Option<String>> {
        let at_work = self.ledger.is_at_work(name).then(|| "work in progress".into());
        Ok(self.belongings()?.remove(name).or(at_work))
    }

    /// One for each name that has any.
    fn belongings(&self) -> Result<BTreeMap<String, String>> {
        let mut belongings = BTreeMap::new();
        let mut note = |owner: Option<&str>, kind: &str, name: &str| {
            belongings.extend(owner.map(|owner| (owner.to_owned(), format!("the {kind} {name}"))));
        };
        self.launcher
            .keeper
            .unclaimed()
            .iter()
            .for_each(|it| note(it.owner.as_deref(), "unclaimed", &it.name));
        self.volumes.list()?.iter().for_each(|it| note(owner_of(&it.name), "volume", &it.name));
        self.templates
            .all()
            .iter()
            .for_each(|it| note(owner_of(&it.template.name), "template", &it.template.name));
        self.sandboxes
            .each(|it| note(it.owner.as_deref().filter(|_| it.state.is_alive()), "sandbox", &it.id));
        Ok(belongings)
    }

    /// After any change to the keys. A full disk is no reason to undo that.
    pub async fn note_keys(&self) {
        let holder = |hash, is_declared| Holder { hash, was_declared: is_declared, is_declared };
        let keys = self.keys.with_hashes().into_iter();
        let now: BTreeMap<_, _> = keys.map(|(hash, key)| (key.name, holder(hash, key.declared))).collect();
        self.sandboxes.retire_history(|owner| !now.contains_key(owner));
        if let Err(error) = self.store_holders(now).await {
            tracing::warn!("cannot note which key has which name: {error:#}");
        }
    }

    async fn store_holders(&self, mut now: BTreeMap<String, Holder>) -> Result<()> {
        let before = self.db.key_holders().await?;
        for (name, holder) in &before {
            now.entry(name.clone()).or_insert_with(|| Holder { is_declared: false, ..holder.clone() });
        }
        // Their keys ended unseen: under the first release, with a lost database, or on another host.
        let mut owners = BTreeSet::from_iter(self.belongings()?.into_keys());
        self.sandboxes.each(|it| owners.extend(it.owner.clone()));
        for owner in owners {
            now.entry(owner).or_insert(Holder {
                hash: String::new(),
                was_declared: false,
                is_declared: false,
            });
        }
        now.retain(|name, holder| before.get(name) != Some(holder));
        if now.is_empty() { Ok(()) } else { self.db.put_key_holders(now).await }
    }
}
