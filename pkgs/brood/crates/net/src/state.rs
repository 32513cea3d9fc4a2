//! What the threads share. Nobody holds the lock while a program runs.
//!
//! ```text
//! spares ──attach──▶ guests ──closed──▶ (retired ──elements removed──▶) released ──cleaned──▶ spares
//! ```

use crate::guest::Guest;
use crate::layout::Slot;
use crate::private::{MAX_MEMBERS, Membership, Network, Networks};
use crate::reach::Reach;
use crate::tap::Tap;
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;

/// Hears the outcome of the filter's next round.
pub type Waiter = Box<dyn FnOnce(&anyhow::Result<()>) + Send>;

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
    /// What nftables has, where that is not the default.
    pub in_force: BTreeMap<Slot, Reach>,
    /// An index of the guests' memberships.
    pub networks: Networks,
    /// The members that nftables has, with their networks' numbers.
    pub joined: BTreeMap<Slot, u32>,
    /// Guests that the keeper is to look at now, in case they have ended.
    pub doubted: BTreeSet<Slot>,
    /// Guests whose policy, membership or file is behind.
    pub changed: BTreeSet<Slot>,
    /// Those that the filter is working on.
    pub in_round: BTreeSet<Slot>,
    /// Each stays until the cutter has finished with it.
    pub cuts: BTreeMap<Slot, Cut>,
    pub retired: Vec<Tap>,
    pub released: Vec<Tap>,
    pub waiters: Vec<Waiter>,
    /// The filter's next round is for more than names, so it is not held back.
    pub is_urgent: bool,
    pub table_is_damaged: bool,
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
        self.changed.insert(slot);
        Ok(())
    }

    pub fn leave(&mut self, slot: Slot) {
        if let Some(membership) = self.guests.get_mut(&slot).and_then(|guest| guest.membership.take()) {
            self.networks.remove(slot, &membership);
            self.changed.insert(slot);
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
    fn a_full_network_takes_only_a_member_that_comes_back() {
        let mut state = State::default();
        for slot in 0..256 {
            join(&mut state, slot, &slot.to_string(), "x").unwrap();
        }
        join(&mut state, 300, "late", "y").unwrap();
        assert!(join(&mut state, 300, "late", "x").unwrap_err().contains("at most 256 members"));
        assert_eq!(state.network_of(Slot(300)).unwrap().members.len(), 1);

        state.changed.clear();
        join(&mut state, 301, "7", "x").unwrap();
        assert!(state.network_of(Slot(7)).is_none());
        assert_eq!(state.changed, [Slot(7), Slot(301)].into());

        join(&mut state, 8, "8", "y").unwrap();
        join(&mut state, 300, "late", "x").unwrap();
        assert_eq!(state.network_of(Slot(8)).unwrap().members, [Slot(8)].into());
        assert_eq!(state.networks.members().count(), 257);
    }
}
