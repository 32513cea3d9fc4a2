//! Keeps clean taps ready. Nobody says when a worker ends, so no message can be lost: it looks.

use crate::conntrack::Conntrack;
use crate::guest::Guest;
use crate::layout::{STATE_FOLDER, Slot, interfaces};
use crate::meters;
use crate::state::Shared;
use crate::tap::{Tap, attach_free};
use anyhow::Result;
use std::collections::BTreeSet;
use std::mem::take;
use std::time::{Duration, Instant};

/// With this many spares left, the server asks for more.
pub const LOW_SPARES: usize = 16;
/// How many spares are enough, and how many are made at once.
const BATCH: usize = 32;
/// On a quiet host, a dead guest's connections and chain stay for this long at most.
const SCAN_INTERVAL: Duration = Duration::from_secs(30);
/// Members of private networks are looked at more often, since a dead one's aliases still resolve.
const MEMBER_INTERVAL: Duration = Duration::from_secs(1);

pub struct Keeper {
    shared: &'static Shared,
    conntrack: Conntrack,
    unmade: BTreeSet<Slot>,
}

impl Keeper {
    /// Takes over the taps of the process before this one.
    pub fn recover(shared: &'static Shared, conntrack: Conntrack) -> Result<Self> {
        let made = BTreeSet::from_iter(interfaces()?.iter().filter_map(|name| Slot::of_name(name)));
        let mut state = shared.lock();
        state.released = attach_free(made.iter().copied())?;
        for &slot in made.difference(&state.released.iter().map(|tap| tap.slot).collect()) {
            let guest = Guest::load(STATE_FOLDER.as_ref(), slot).unwrap_or_else(|error| {
                eprintln!("cutting off the guest at {}: {error:#}", slot.address());
                Guest::unknown()
            });
            guest.membership.iter().for_each(|it| state.networks.add(slot, it));
            state.guests.insert(slot, guest);
        }
        state.wants_spares = true;
        let unmade = (0..Slot::COUNT).map(Slot).filter(|slot| !made.contains(slot)).collect();
        Ok(Self { shared, conntrack, unmade })
    }

    pub fn run(mut self) -> Result<()> {
        let shared = self.shared;
        let mut all_due = Instant::now();
        let mut members_due = Instant::now();
        loop {
            let due = if shared.lock().networks.is_empty() { all_due } else { all_due.min(members_due) };
            let patience = due.saturating_duration_since(Instant::now());
            let mut state = shared.lock_when(&shared.for_keeper, patience, |state| {
                state.wants_spares || !state.released.is_empty() || !state.doubted.is_empty()
            });
            // Scanning whenever the filter returns taps would send them to it one by one.
            let now = Instant::now();
            let mut doubted = take(&mut state.doubted);
            if take(&mut state.wants_spares) || now >= all_due {
                doubted.extend(state.guests.keys());
                all_due = now + SCAN_INTERVAL;
            } else if now >= members_due {
                doubted.extend(state.networks.members());
                members_due = now + MEMBER_INTERVAL;
            }
            drop(state);
            let released = self.take_back(attach_free(doubted)?);
            self.make_spare(released)?;
            if self.is_short() {
                let slots = Vec::from_iter(std::iter::from_fn(|| self.unmade.pop_first()).take(BATCH));
                self.make_spare(attach_free(slots)?)?;
            }
        }
    }

    /// Returns the taps that the filter has nothing more to do with.
    fn take_back(&self, free: Vec<Tap>) -> Vec<Tap> {
        let mut state = self.shared.lock();
        for tap in free {
            state.leave(tap.slot);
            state.guests.remove(&tap.slot);
            state.doubted.remove(&tap.slot);
            let is_in_filter = state.in_force.contains_key(&tap.slot) || state.joined.contains_key(&tap.slot);
            if is_in_filter || state.in_round.contains(&tap.slot) {
                state.retired.push(tap);
                state.is_urgent = true;
                self.shared.for_filter.notify_one();
            } else {
                state.changed.remove(&tap.slot);
                state.released.push(tap);
            }
        }
        take(&mut state.released)
    }

    fn is_short(&self) -> bool {
        let state = self.shared.lock();
        state.spares.len() < LOW_SPARES / 2 || state.spares.len() + state.retired.len() < BATCH
    }

    /// The next guest at an address inherits nothing.
    fn make_spare(&mut self, taps: Vec<Tap>) -> Result<()> {
        if taps.is_empty() {
            return Ok(());
        }
        let addresses = BTreeSet::from_iter(taps.iter().map(|tap| tap.slot.address()));
        for connection in self.conntrack.of_or_to_guests(&addresses)? {
            self.conntrack.forget_on_host(&connection)?;
            self.conntrack.forget_in_namespace(&connection)?;
        }
        meters::forget(&addresses)?;
        for tap in &taps {
            tap.drain()?;
            Guest::remove(STATE_FOLDER.as_ref(), tap.slot)?;
        }
        self.shared.lock().spares.extend(taps);
        self.shared.for_server.notify_one();
        Ok(())
    }
}
