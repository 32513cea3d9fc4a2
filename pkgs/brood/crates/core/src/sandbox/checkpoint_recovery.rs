//! Matching the folders of checkpoints with the sandboxes that a daemon finds.

use super::machine::Found;
use super::parts::Sandboxes;
use crate::error::Result;
use crate::state::checkpoints::files;
use crate::state::kept::{link_checkpoint_into_store, sandbox_subject};
use crate::state::record::Record;
use crate::state::store::Store;
use std::collections::BTreeSet;

/// Gives a stored sandbox its checkpoints, and finishes deleting those that its last rollback used up.
pub fn find_checkpoints(found: &mut Found, store: &Store) {
    let profile = &found.sandbox.profile;
    if let Some(rollback) = &profile.last_rollback
        && let Err(error) = files::delete(store, &profile.id, &rollback.spent_undo_steps)
    {
        tracing::warn!(id = profile.id, "cannot remove undo steps of {}: {error}", profile.id);
    }
    found.add_checkpoints(files::read_all(store, &profile.id));
}

/// A first checkpoint gets its entry in `kept/` just after its answer. If a power cut came between the two, only the
/// database knew of it, and that may since have been lost or replaced by an older copy. This links such a checkpoint
/// into `saved/`, and returns its name there.
pub async fn offer_for_rescue(
    shared: &Sandboxes,
    records: &[Record],
    unreadable: &BTreeSet<String>,
) -> Result<BTreeSet<String>> {
    let host = &shared.host;
    let mut known_ids: BTreeSet<_> = records.iter().map(|record| record.sandbox.id.as_str()).collect();
    // The database still lists the last entry of a sandbox whose removal a crash has cut short.
    let known_files = host.db.known_files().await?;
    known_ids.extend(known_files.iter().filter_map(|name| name.rsplit_once('-')).map(|(id, _)| id));

    let mut offered = BTreeSet::new();
    for id in files::sandbox_ids(&host.store)? {
        let is_known = known_ids.contains(id.as_str()) || unreadable.contains(&sandbox_subject(&id));
        if is_known || host.keeper.has_unclaimed_of(&id) {
            continue;
        }
        if let Some(newest) = files::read_all(&host.store, &id).last() {
            let name = newest.saved_name(&id);
            link_checkpoint_into_store(&name, &host.store)?;
            offered.insert(name);
        }
    }
    Ok(offered)
}

/// Deletes the checkpoints of sandboxes that were removed or have ended, as under a release that knows of none. Those of
/// an unclaimed sandbox stay, and so do those of the subjects whose rows are `unreadable`.
pub fn delete_orphans(shared: &Sandboxes, unreadable: &BTreeSet<String>) -> Result<()> {
    let host = &shared.host;
    for id in files::sandbox_ids(&host.store)? {
        let is_alive = shared.registry.get(&id).is_ok_and(|handle| handle.sandbox().is_alive());
        let is_unclaimed = host.keeper.has_unclaimed_of(&id);
        if !is_alive && !is_unclaimed && !unreadable.contains(&sandbox_subject(&id)) {
            files::delete_all(&host.store, &id);
        }
    }
    Ok(())
}
