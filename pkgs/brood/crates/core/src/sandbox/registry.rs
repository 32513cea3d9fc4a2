//! The sandboxes that run or are paused, and the latest of those that have ended.

use super::handle::{Handle, Message};
use super::history::{History, List};
use super::model::{Profile, Sandbox, unknown};
use crate::error::Result;
use crate::host::keys::Caller;
use crate::host::quotas::{SandboxCensus, SandboxHolding};
use crate::refuse;
use crate::state::record::{IdempotencyKey, Purpose};
use crate::support::lock;
use std::collections::HashMap;
use std::sync::Mutex;

#[derive(Default)]
pub struct Registry(Mutex<Tables>);

#[derive(Default)]
struct Tables {
    by_id: HashMap<String, Handle>,
    /// The id of each idempotency key's sandbox.
    by_idempotency_key: HashMap<String, String>,
    ended: History,
}

fn history_list(profile: &Profile) -> List {
    List { owner: profile.owner.clone(), is_kept: profile.purpose == Purpose::Kept }
}

impl Registry {
    pub fn get(&self, id: &str) -> Result<Handle> {
        lock(&self.0).by_id.get(id).cloned().ok_or_else(|| unknown(id))
    }

    /// Another key's sandbox looks just like one that does not exist.
    pub fn get_for(&self, caller: &Caller, id: &str) -> Result<Handle> {
        let handle = self.get(id)?;
        if handle.look(|sandbox| caller.sees(sandbox.owner())) { Ok(handle) } else { Err(unknown(id)) }
    }

    /// Returns the sandbox that an earlier create with this idempotency key made.
    pub fn find(&self, key: &IdempotencyKey) -> Result<Option<Handle>> {
        let tables = lock(&self.0);
        let Some(handle) = tables.by_idempotency_key.get(&key.name).and_then(|id| tables.by_id.get(id))
        else {
            return Ok(None);
        };
        if handle.profile().idempotency_key.as_ref() != Some(key) {
            refuse!(KeyInUse, "the idempotency key made the sandbox {} for another request", handle.id());
        }
        Ok(Some(handle.clone()))
    }

    /// `visit` must not call the registry.
    pub fn each(&self, mut visit: impl FnMut(&Sandbox)) {
        lock(&self.0).by_id.values().for_each(|handle| handle.look(&mut visit));
    }

    /// Returns the oldest first.
    pub fn handles(&self, is_wanted: impl Fn(&Sandbox) -> bool) -> Vec<Handle> {
        let mut handles: Vec<_> =
            lock(&self.0).by_id.values().filter(|handle| handle.look(&is_wanted)).cloned().collect();
        handles.sort_by_cached_key(|handle| (handle.profile().created_at.clone(), handle.id().to_owned()));
        handles
    }

    /// Returns the oldest first.
    pub fn list(&self, is_wanted: impl Fn(&Sandbox) -> bool) -> Vec<Sandbox> {
        self.handles(is_wanted).iter().map(Handle::sandbox).collect()
    }

    /// Moves what keys that are gone have left in the history to the host's own lists.
    pub fn retire_history(&self, is_key_gone: impl Fn(&str) -> bool) {
        lock(&self.0).ended.retire(is_key_gone);
    }

    pub(super) fn insert(&self, handle: Handle) {
        let mut tables = lock(&self.0);
        if let Some(key) = &handle.profile().idempotency_key {
            tables.by_idempotency_key.insert(key.name.clone(), handle.id().into());
        }
        tables.by_id.insert(handle.id().into(), handle);
    }

    /// Adds an ended sandbox to the history, and has those removed that it crowds out.
    pub(super) fn join_history(&self, profile: &Profile, limit: usize) {
        let mut tables = lock(&self.0);
        for oldest in tables.ended.add(history_list(profile), profile.id.clone(), limit) {
            if let Some(handle) = tables.by_id.get(&oldest) {
                handle.send(Message::CrowdedOut);
            }
        }
    }

    pub(super) fn leave_history(&self, profile: &Profile) {
        lock(&self.0).ended.remove(history_list(profile), &profile.id);
    }

    pub(super) fn remove(&self, profile: &Profile) {
        let mut tables = lock(&self.0);
        tables.by_id.remove(&profile.id);
        // A sandbox from a backup may have taken its idempotency key.
        if let Some(key) = &profile.idempotency_key
            && tables.by_idempotency_key.get(&key.name) == Some(&profile.id)
        {
            tables.by_idempotency_key.remove(&key.name);
        }
    }
}

impl SandboxCensus for Registry {
    fn each_holding(&self, visit: &mut dyn FnMut(SandboxHolding)) {
        self.each(|sandbox| {
            let profile = &*sandbox.profile;
            if sandbox.is_alive() {
                visit(SandboxHolding {
                    id: &profile.id,
                    owner: sandbox.owner(),
                    is_running: sandbox.is_running(),
                    shape: profile.shape,
                    storage_mib: profile.storage_mib(),
                    checkpoint_bytes: profile.checkpoints.bytes(),
                    image_id: &profile.image_id,
                    volumes: &profile.volumes,
                });
            }
        });
    }
}
