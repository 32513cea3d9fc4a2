//! What the threads share. Nobody holds the lock while a program runs.
//!
//! ```text
//! spares ──attach──▶ guests ──closed──▶ (retired ──elements removed──▶) released ──cleaned──▶ spares
//! ```

use crate::backlog::{Backlog, Urgency, Waiter};
use crate::guest::{Guest, Owner};
use crate::layout::Slot;
use crate::private::{MAX_MEMBERS, Membership, Network, Networks};
use crate::reach::Reach;
use crate::tap::Tap;
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;

/// What a change that is in force has left for the cutter to do.
#[derive(Clone)]
pub struct Cut {
    /// The guest's reach, if it has lost some addresses.
    pub tightened_to: Option<Reach>,
    pub has_left_network: bool,
}

#[derive(Default)]
pub struct State {
    /// The one that has rested longest is first.
    pub spares: VecDeque<Tap>,
    pub guests: BTreeMap<Slot, Guest>,
    /// An index of the guests' ids.
    slots_by_id: HashMap<String, BTreeSet<Slot>>,
    /// Of the guests that have gone, until their taps are cleaned.
    former_owners: BTreeMap<Slot, Owner>,
    /// What nftables has, where that is not the default.
    pub in_force: BTreeMap<Slot, Reach>,
    /// An index of the guests' memberships.
    pub networks: Networks,
    /// The members that nftables has, with their networks' numbers.
    pub joined: BTreeMap<Slot, u32>,
    /// Guests that the keeper is to look at now, in case they have ended.
    pub doubted: BTreeSet<Slot>,
    pub backlog: Backlog,
    /// Those that the filter is working on.
    pub in_round: BTreeSet<Slot>,
    /// Each stays until the cutter has finished with it.
    pub cuts: BTreeMap<Slot, Cut>,
    pub retired: Vec<Tap>,
    pub released: Vec<Tap>,
    /// The table is damaged, and this waits for the filter's next round to load it again.
    pub repair: Option<Waiter>,
    pub wants_spares: bool,
    pub wants_cleaning: bool,
    /// The taps handed out since the keeper last looked at all guests.
    pub attaches_since_look: usize,
}

impl State {
    pub fn add_guest(&mut self, slot: Slot, guest: Guest) {
        if let Some(membership) = &guest.membership {
            self.networks.add(slot, membership);
        }
        self.slots_by_id.entry(guest.id.clone()).or_default().insert(slot);
        self.guests.insert(slot, guest);
    }

    pub fn remove_guest(&mut self, slot: Slot) {
        self.leave(slot);
        self.doubted.remove(&slot);
        let Some(guest) = self.guests.remove(&slot) else { return };
        let slots = self.slots_by_id.get_mut(&guest.id).expect("every guest is in the index");
        slots.remove(&slot);
        if slots.is_empty() {
            self.slots_by_id.remove(&guest.id);
        }
        self.former_owners.insert(slot, guest.owner);
    }

    pub fn add_spare(&mut self, tap: Tap) {
        self.former_owners.remove(&tap.slot);
        self.spares.push_back(tap);
    }

    /// Of the slot's guest, or of its last one if the tap is not clean yet.
    pub fn owner_of(&self, slot: Slot) -> Option<&Owner> {
        self.guests.get(&slot).map(|guest| &guest.owner).or_else(|| self.former_owners.get(&slot))
    }

    pub fn note_change(&mut self, slot: Slot, urgency: Urgency) {
        let owner = self.owner_of(slot).cloned().flatten();
        self.backlog.add(slot, owner, urgency);
    }

    /// A resumed sandbox has its old id, and its old tap may not have been taken back yet.
    pub fn slot_of(&self, id: &str) -> Option<Slot> {
        self.slots_by_id.get(id)?.iter().copied().max_by_key(|slot| self.guests[slot].since)
    }

    pub fn network_of(&self, slot: Slot) -> Option<&Network> {
        self.networks.get(self.guests.get(&slot)?.membership.as_ref()?)
    }

    pub fn join(&mut self, slot: Slot, membership: Membership) -> Result<(), String> {
        let members = self.networks.get(&membership).map(|it| it.members.clone()).unwrap_or_default();
        // It may be here already, or still have the tap from before its pause.
        let (own, others): (Vec<_>, Vec<_>) =
            members.into_iter().partition(|it| self.guests[it].id == self.guests[&slot].id);
        // It may take the place of one that has just ended.
        self.doubted.extend(others.iter().chain([&slot]));
        if others.len() >= MAX_MEMBERS {
            return Err(format!("a private network has at most {MAX_MEMBERS} members; remove or pause some"));
        }
        own.into_iter().chain([slot]).for_each(|it| self.leave(it));
        self.networks.add(slot, &membership);
        self.guests.get_mut(&slot).expect("only a guest joins").membership = Some(membership);
        self.note_change(slot, Urgency::Urgent);
        Ok(())
    }

    pub fn leave(&mut self, slot: Slot) {
        if let Some(membership) = self.guests.get_mut(&slot).and_then(|guest| guest.membership.take()) {
            self.networks.remove(slot, &membership);
            self.note_change(slot, Urgency::Urgent);
        }
    }
}

#[derive(Default)]
pub struct Shared {
    state: Mutex<State>,
    pub for_server: Condvar,
    pub for_keeper: Condvar,
    pub for_filter: Condvar,
    pub for_cutter: Condvar,
}

pub const POISONED: &str = "a panic ends the process";

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect(POISONED)
    }

    /// Locks once `is_ready` holds, or once `patience` has run out.
    pub fn lock_when(
        &self,
        signal: &Condvar,
        patience: Duration,
        is_ready: impl Fn(&State) -> bool,
    ) -> MutexGuard<'_, State> {
        signal.wait_timeout_while(self.lock(), patience, |state| !is_ready(state)).expect(POISONED).0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn join(state: &mut State, slot: u32, id: &str, network: &str) -> Result<(), String> {
        state.guests.entry(Slot(slot)).or_insert_with(|| Guest::new(id.into()));
        state.join(Slot(slot), Membership::new(network.into(), Vec::new())?)
    }

    #[test]
    fn an_id_leads_to_its_latest_tap() {
        let mut state = State::default();
        for (slot, since) in [(5, 1), (2, 2)] {
            let mut guest = Guest::new("a".into());
            guest.since = since;
            state.add_guest(Slot(slot), guest);
        }
        assert_eq!(state.slot_of("a"), Some(Slot(2)));
        state.remove_guest(Slot(2));
        assert_eq!(state.slot_of("a"), Some(Slot(5)));
        state.remove_guest(Slot(5));
        assert!(state.slots_by_id.is_empty());
    }

    #[test]
    fn a_slot_is_its_last_owners_until_its_tap_is_clean() {
        let mut state = State::default();
        let mut guest = Guest::new("a".into());
        guest.owner = Some("ann".into());
        state.add_guest(Slot(1), guest);
        state.remove_guest(Slot(1));
        assert_eq!(state.owner_of(Slot(1)), Some(&Some("ann".into())));
        state.add_spare(Tap::stand_in(Slot(1)));
        assert_eq!(state.owner_of(Slot(1)), None);
    }

    #[test]
    fn a_full_network_takes_only_a_member_that_comes_back() {
        let mut state = State::default();
        for slot in 0..256 {
            join(&mut state, slot, &slot.to_string(), "x").unwrap();
        }
        join(&mut state, 300, "late", "y").unwrap();
        assert!(join(&mut state, 300, "late", "x").unwrap_err().contains("at most 256 members"));
        assert_eq!(state.network_of(Slot(300)).unwrap().members.len(), 1);

        state.backlog = Backlog::default();
        join(&mut state, 301, "7", "x").unwrap();
        assert!(state.network_of(Slot(7)).is_none());
        assert!(state.backlog.slots().eq([Slot(7), Slot(301)]));

        join(&mut state, 8, "8", "y").unwrap();
        join(&mut state, 300, "late", "x").unwrap();
        assert_eq!(state.network_of(Slot(8)).unwrap().members, [Slot(8)].into());
        assert_eq!(state.networks.members().count(), 257);
    }
}
