//! The guests whose policy, membership or file is behind, and the order in which the filter takes them.
//!
//! Each owner has a queue, and a round takes one guest from each. So an owner with many busy guests waits for its own
//! work, and holds up nobody else for long.

use crate::guest::Owner;
use crate::layout::Slot;
use std::collections::BTreeMap;

/// Hears the outcome of a round.
pub type Waiter = Box<dyn FnOnce(&anyhow::Result<()>) + Send>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// It is due at once, and goes before its owner's other changes.
    Urgent,
    /// It is held back until [`Backlog::make_all_due`].
    Paced,
}

/// In a queue. The lowest is first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    urgency: Urgency,
    ticket: u64,
}

struct Entry {
    owner: Owner,
    place: Place,
    waiters: Vec<Waiter>,
}

#[derive(Default)]
pub struct Backlog {
    entries: BTreeMap<Slot, Entry>,
    /// An index of the entries. No queue is empty.
    queues: BTreeMap<Owner, BTreeMap<Place, Slot>>,
    last_ticket: u64,
    last_due_ticket: u64,
}

impl Backlog {
    /// A guest that is here already keeps its waiters, and never moves back.
    pub fn add(&mut self, slot: Slot, owner: Owner, urgency: Urgency) {
        self.last_ticket += 1;
        let mut place = Place { urgency, ticket: self.last_ticket };
        if let Some(earlier) = self.entries.get(&slot) {
            place = place.min(earlier.place);
        }
        let waiters = self.remove(slot);
        self.queues.entry(owner.clone()).or_default().insert(place, slot);
        self.entries.insert(slot, Entry { owner, place, waiters });
    }

    /// The waiter hears of the round that takes this guest, which has to be added first.
    pub fn wait_for(&mut self, slot: Slot, waiter: Waiter) {
        self.entries.get_mut(&slot).expect("it was added under this lock").waiters.push(waiter);
    }

    pub fn has_waiters(&self, slot: Slot) -> bool {
        self.entries.get(&slot).is_some_and(|entry| !entry.waiters.is_empty())
    }

    /// Returns the guest's waiters.
    pub fn remove(&mut self, slot: Slot) -> Vec<Waiter> {
        let Some(entry) = self.entries.remove(&slot) else { return Vec::new() };
        let queue = self.queues.get_mut(&entry.owner).expect("every entry is in the index");
        queue.remove(&entry.place);
        if queue.is_empty() {
            self.queues.remove(&entry.owner);
        }
        entry.waiters
    }

    pub fn make_all_due(&mut self) {
        self.last_due_ticket = self.last_ticket;
    }

    /// Whether they are due or not.
    pub fn slots(&self) -> impl Iterator<Item = Slot> {
        self.entries.keys().copied()
    }

    /// Of each owner, the first guest that is due and not blocked.
    pub fn next_round(&self, is_blocked: impl Fn(Slot) -> bool) -> impl Iterator<Item = Slot> {
        self.queues.values().filter_map(move |queue| {
            let (place, &slot) = queue.iter().find(|&(_, &slot)| !is_blocked(slot))?;
            let is_due = place.urgency == Urgency::Urgent || place.ticket <= self.last_due_ticket;
            is_due.then_some(slot)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Urgency::{Paced, Urgent};
    use super::*;

    fn add(backlog: &mut Backlog, slot: u32, owner: &str, urgency: Urgency) {
        backlog.add(Slot(slot), Some(owner.into()), urgency);
    }

    fn take_round(backlog: &mut Backlog, blocked: &[u32]) -> Vec<u32> {
        let slots = Vec::from_iter(backlog.next_round(|slot| blocked.contains(&slot.0)));
        for &slot in &slots {
            backlog.remove(slot);
        }
        slots.iter().map(|slot| slot.0).collect()
    }

    #[test]
    fn an_owner_with_many_changes_has_one_in_each_round_and_its_guests_take_turns() {
        let mut backlog = Backlog::default();
        for slot in 0..100 {
            add(&mut backlog, slot, "ann", Paced);
        }
        backlog.make_all_due();
        add(&mut backlog, 500, "bob", Urgent);
        assert_eq!(take_round(&mut backlog, &[]), [0, 500]);

        add(&mut backlog, 0, "ann", Paced);
        add(&mut backlog, 1, "ann", Paced);
        add(&mut backlog, 70, "ann", Urgent);
        assert_eq!([(); 3].map(|()| take_round(&mut backlog, &[])), [[70], [1], [2]]);
    }

    #[test]
    fn a_paced_change_is_not_hurried_by_an_urgent_one() {
        let mut backlog = Backlog::default();
        add(&mut backlog, 1, "ann", Paced);
        add(&mut backlog, 2, "bob", Urgent);
        assert_eq!(take_round(&mut backlog, &[]), [2]);
        backlog.make_all_due();
        assert_eq!(take_round(&mut backlog, &[]), [1]);
        assert!(backlog.queues.is_empty());
    }

    #[test]
    fn a_blocked_guest_keeps_its_waiters_and_holds_up_no_other() {
        let mut backlog = Backlog::default();
        backlog.add(Slot(1), None, Urgent);
        backlog.wait_for(Slot(1), Box::new(|_| {}));
        // Its owner is told late.
        add(&mut backlog, 1, "ann", Paced);
        add(&mut backlog, 2, "ann", Urgent);
        add(&mut backlog, 3, "bob", Urgent);
        assert_eq!(take_round(&mut backlog, &[1]), [2, 3]);
        assert!(take_round(&mut backlog, &[1]).is_empty());
        assert!(backlog.has_waiters(Slot(1)));
        assert_eq!(take_round(&mut backlog, &[]), [1]);
    }
}
