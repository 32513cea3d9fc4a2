//! The guests' table in the kernel. `nft` loads it whole, and each later change touches only that guest's elements.

use crate::elements::{self, CONNECTED, Element, LIMITED, OWN_REACH, REACH_NUMBERS};
use crate::layout::Slot;
use crate::limit_rules;
use crate::nftables::{Nftables, Transaction};
use crate::reach::{DEFAULT, Reach};
use crate::rules;
use crate::tools::nft;
use anyhow::{Context, Result};
use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

/// A transaction takes no further guest once it has this many bytes. Until it ends, the kernel holds an event of a
/// page or two for each element.
const FULL_TRANSACTION: usize = 64 << 10;

pub struct Change {
    pub slot: Slot,
    pub old: Reach,
    pub new: Reach,
    /// The number of its private network.
    pub old_network: Option<u32>,
    pub new_network: Option<u32>,
}

/// All that the table is to know of guests.
pub struct Contents {
    pub guests: Vec<Slot>,
    /// Where they are not the default.
    pub reaches: BTreeMap<Slot, Reach>,
    pub networks: BTreeMap<Slot, u32>,
}

pub struct Table {
    nftables: &'static Nftables,
    /// Of each slot's reach.
    revisions: Vec<u16>,
    limits_with_rules: BTreeSet<u32>,
}

impl Table {
    /// Replaces whatever is there, in one step.
    pub fn load(nftables: &'static Nftables, contents: &Contents, keep_meters: bool) -> Result<Self> {
        let mut limits_with_rules = BTreeSet::new();
        let mut revisions = vec![0; Slot::COUNT as usize];
        // Any of them may have connections that this table has not seen.
        let mut all = Vec::from_iter(contents.guests.iter().map(|&slot| elements::of_guest(CONNECTED, slot)));
        for (&slot, reach) in &contents.reaches {
            let revision = unused_revision(nftables, slot)?;
            revisions[slot.0 as usize] = revision;
            all.extend(elements::of_reach(slot, revision, reach));
            if let Some(limit) = elements::of_limit(slot, reach.connections) {
                all.push(limit);
                limits_with_rules.insert(reach.connections);
            }
        }
        for (&slot, &network) in &contents.networks {
            all.extend(elements::of_member(slot, network));
        }

        let mut script = rules::reset(keep_meters);
        if keep_meters {
            script += &rules::delete(stale_own_reaches(nftables, contents)?);
        }
        script.extend(limits_with_rules.iter().map(|&limit| limit_rules::script(limit)));
        script += &rules::add(all);
        nft(&rules::signed("inet", &script)).context("cannot load the guests' filter")?;
        Ok(Self { nftables, revisions, limits_with_rules })
    }

    /// Each guest's change takes effect in one step.
    pub fn apply(&mut self, changes: &[Change]) -> Result<()> {
        let mut transaction = Transaction::default();
        for change in changes {
            self.change_addresses(&mut transaction, change);
            self.change_limit(&mut transaction, change);
            change_network(&mut transaction, change);
            if transaction.size() >= FULL_TRANSACTION {
                self.commit(&take(&mut transaction))?;
            }
        }
        self.commit(&transaction)
    }

    fn commit(&self, transaction: &Transaction) -> Result<()> {
        self.nftables.commit(transaction).context("cannot change the guests' filter")
    }

    fn change_addresses(&mut self, transaction: &mut Transaction, Change { slot, old, new, .. }: &Change) {
        if new.has_addresses_of(old) {
            return;
        }
        let revision = &mut self.revisions[slot.0 as usize];
        if new.has_lists_of(old) && has_own_reach(old) && has_own_reach(new) {
            change_named(transaction, *slot, *revision, old, new);
            return;
        }
        let mut going = elements::of_reach(*slot, *revision, old);
        *revision = revision.wrapping_add(1);
        let mut coming = elements::of_reach(*slot, *revision, new);

        // Before Linux 6.17, a packet can miss an element while it is replaced. This one keeps off the default policy.
        let own_reach = elements::of_guest(OWN_REACH, *slot);
        if going.contains(&own_reach) && coming.contains(&own_reach) {
            going.retain(|it| *it != own_reach);
            coming.retain(|it| *it != own_reach);
        }
        transaction.delete(&going);
        transaction.add(&coming);
    }

    fn change_limit(&mut self, transaction: &mut Transaction, Change { slot, old, new, .. }: &Change) {
        if new.connections == old.connections {
            return;
        }
        transaction.delete(elements::of_limit(*slot, old.connections).as_slice());
        // A count keeps the limit that it began with, so a new limit needs a new count.
        transaction.delete_if_there(&[elements::of_guest(LIMITED, *slot)]);
        let Some(limit) = elements::of_limit(*slot, new.connections) else { return };
        transaction.add(&[limit]);
        if self.limits_with_rules.insert(new.connections) {
            limit_rules::add(transaction, new.connections);
        }
    }
}

fn has_own_reach(reach: &Reach) -> bool {
    !reach.has_addresses_of(&DEFAULT)
}

/// One that a packet which is being judged by the table in the kernel does not carry.
fn unused_revision(nftables: &Nftables, slot: Slot) -> Result<u16> {
    let number = nftables.find(elements::of_guest(REACH_NUMBERS, slot))?.and_then(|it| it.value);
    Ok(number.map_or(0, |number| elements::revision_of(number).wrapping_add(1)))
}

/// A load deletes only these from `own_reach`. It cannot flush the set, since a packet could then miss an element that
/// is added again, and get the default policy.
fn stale_own_reaches(nftables: &Nftables, contents: &Contents) -> Result<Vec<Element>> {
    let mut stale = Vec::new();
    for slot in (0..Slot::COUNT).map(Slot) {
        let element = elements::of_guest(OWN_REACH, slot);
        let is_wanted = contents.reaches.get(&slot).is_some_and(has_own_reach);
        if !is_wanted && nftables.contains(element)? {
            stale.push(element);
        }
    }
    Ok(stale)
}

/// This needs no new revision. The prefixes stay, and one lookup tells a packet either the old answer or the new.
fn change_named(transaction: &mut Transaction, slot: Slot, revision: u16, old: &Reach, new: &Reach) {
    let only_in = |one: &Reach, other: &Reach| {
        let addresses = one.named.difference(&other.named);
        Vec::from_iter(addresses.map(|&address| elements::of_named(slot, revision, one, address)))
    };
    transaction.delete(&only_in(old, new));
    transaction.add(&only_in(new, old));
}

fn change_network(transaction: &mut Transaction, change: &Change) {
    if change.old_network == change.new_network {
        return;
    }
    if let Some(network) = change.old_network {
        transaction.delete(&elements::of_member(change.slot, network));
    }
    if let Some(network) = change.new_network {
        transaction.add(&elements::of_member(change.slot, network));
    }
}
