//! The archives that builds copy from, and the tokens by which clients may send them.

use brood_core::host::keys::Caller;
use brood_core::host::tokens::is_same;
use brood_core::support::lock;
use brood_core::templates::uploads::Archive;
use brood_core::{Result, refuse};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

const MAX_OF_A_KEY: usize = 256;

/// The hash is the client's word and is never checked, so each key has hashes of its own.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct ArchiveName {
    owner: Option<String>,
    hash: String,
}

/// The place for one archive, which is empty until the client has sent it.
#[derive(Clone)]
pub struct Slot {
    name: ArchiveName,
    pub caller: Caller,
    /// The secret part of the upload's URL.
    pub token: String,
    /// A request holds this lock while it sends the archive, so that only one sends at a time.
    pub turn: Arc<tokio::sync::Mutex<()>>,
}

struct Entry {
    slot: Slot,
    archive: Option<Archive>,
}

#[derive(Default)]
pub struct Archives(Mutex<BTreeMap<ArchiveName, Entry>>);

impl Archives {
    /// Makes a slot with `new_token`, unless the hash has one. Returns the slot's token, and whether it is filled.
    pub fn reserve(&self, caller: Caller, hash: String, new_token: String) -> Result<(String, bool)> {
        let name = ArchiveName { owner: caller.owner(), hash };
        let mut entries = lock(&self.0);
        if let Some(entry) = entries.get(&name) {
            return Ok((entry.slot.token.clone(), entry.archive.is_some()));
        }
        if entries.keys().filter(|other| other.owner == name.owner).count() >= MAX_OF_A_KEY {
            refuse!(OverQuota, "the key's builds are waiting with their limit of {MAX_OF_A_KEY} archives");
        }
        let slot = Slot { name: name.clone(), caller, token: new_token.clone(), turn: Arc::default() };
        entries.insert(name, Entry { slot, archive: None });
        Ok((new_token, false))
    }

    pub fn slot_for(&self, token: &str) -> Option<Slot> {
        let entries = lock(&self.0);
        let mut slots = entries.values().map(|entry| &entry.slot);
        slots.find(|slot| is_same(slot.token.as_bytes(), token.as_bytes())).cloned()
    }

    /// Fails if the slot was forgotten while its archive was on its way.
    pub fn fill(&self, slot: &Slot, archive: Archive) -> Result<()> {
        match lock(&self.0).get_mut(&slot.name) {
            Some(entry) => entry.archive = Some(archive),
            None => refuse!(NotFound, "the key has no build that waits for files"),
        }
        Ok(())
    }

    /// Returns each hash with its archive.
    pub fn open(&self, owner: &Option<String>, hashes: BTreeSet<String>) -> Result<Vec<(String, Archive)>> {
        let entries = lock(&self.0);
        let mut archives = Vec::new();
        for hash in hashes {
            let name = ArchiveName { owner: owner.clone(), hash: hash.clone() };
            let Some(archive) = entries.get(&name).and_then(|entry| entry.archive.clone()) else {
                refuse!(BadRequest, "the files with the hash {hash:?} have not been uploaded");
            };
            archives.push((hash, archive));
        }
        Ok(archives)
    }

    pub fn forget(&self, owner: &Option<String>) {
        lock(&self.0).retain(|name, _| name.owner != *owner);
    }
}
