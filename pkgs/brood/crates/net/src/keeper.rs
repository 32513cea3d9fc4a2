//! Keeps clean taps ready. Nobody tells it when a worker ends, so no message can be lost: it hears of
//! [closed taps](crate::closings) from the kernel, and looks for itself before it trusts that.

use crate::backlog::Urgency;
use crate::conntrack::Conntrack;
use crate::elements::{self, NETWORKS};
use crate::guest::Guest;
use crate::layout::{STATE_FOLDER, Slot, interfaces};
use crate::meters;
use crate::nftables::Nftables;
use crate::state::{Shared, State};
use crate::tap::{Tap, attach_free};
use anyhow::Result;
use std::collections::BTreeSet;
use std::mem::take;
use std::time::{Duration, Instant};

/// With this many spares left, the server asks for more.
pub const LOW_SPARES: usize = 16;
/// How many spares are enough. The more there are, the more taps share one cleaning.
const ENOUGH: usize = 64;
/// How many are made at once.
const BATCH: usize = 32;
/// Cleaning walks the kernel's whole table of connections, so taps wait to be cleaned together. On a quiet host, a
/// dead guest's connections stay for this long at most.
const CLEANING_INTERVAL: Duration = Duration::from_secs(30);
/// A look at all guests has to be earned: each tap that is handed out pays for a look at this many.
const LOOKS_PER_ATTACH: usize = 8;
/// The kernel's reports can lag, and a dead member's aliases still resolve. So while taps are being closed, the
/// members of private networks are looked at too, but no more often than this.
const MEMBER_INTERVAL: Duration = Duration::from_millis(500);

pub struct Keeper {
    shared: &'static Shared,
    nftables: &'static Nftables,
    conntrack: Conntrack,
    unmade: BTreeSet<Slot>,
    cleaning_due: Instant,
    members_due: Instant,
}

impl Keeper {
    /// Takes over the taps of the process before this one.
    pub fn recover(
        shared: &'static Shared,
        nftables: &'static Nftables,
        conntrack: Conntrack,
    ) -> Result<Self> {
        let made = BTreeSet::from_iter(interfaces()?.iter().filter_map(|name| Slot::of_name(name)));
        let mut state = shared.lock();
        for &slot in &made {
            if let Some(number) = nftables.find(elements::of_guest(NETWORKS, slot))?.and_then(|it| it.value) {
                state.networks.avoid(number);
            }
        }
        state.released = attach_free(made.iter().copied())?;
        for &slot in made.difference(&state.released.iter().map(|tap| tap.slot).collect()) {
            let guest = Guest::load(STATE_FOLDER.as_ref(), slot).unwrap_or_else(|error| {
                eprintln!("cutting off the guest at {}: {error:#}", slot.address());
                Guest::unknown()
            });
            state.add_guest(slot, guest);
        }
        state.wants_spares = true;
        let unmade = (0..Slot::COUNT).map(Slot).filter(|slot| !made.contains(slot)).collect();
        let now = Instant::now();
        Ok(Self { shared, nftables, conntrack, unmade, cleaning_due: now, members_due: now })
    }

    pub fn run(mut self) -> Result<()> {
        let shared = self.shared;
        loop {
            let patience = self.cleaning_due.saturating_duration_since(Instant::now());
            let mut state = shared.lock_when(&shared.for_keeper, patience, |state| {
                state.wants_spares
                    || state.wants_cleaning
                    || !state.doubted.is_empty()
                    || needs_released(state)
            });
            let wants_spares = take(&mut state.wants_spares);
            let doubted = self.take_doubted(&mut state);
            drop(state);

            self.take_back(doubted)?;
            if wants_spares && self.is_short() {
                self.take_back(self.all_guests_if_earned())?;
            }
            self.clean_if_due()?;
            if wants_spares && self.is_short() {
                let slots = Vec::from_iter(std::iter::from_fn(|| self.unmade.pop_first()).take(BATCH));
                self.make_spare(attach_free(slots)?)?;
            }
        }
    }

    fn take_doubted(&mut self, state: &mut State) -> BTreeSet<Slot> {
        let mut doubted = take(&mut state.doubted);
        let now = Instant::now();
        if !doubted.is_empty() && now >= self.members_due {
            doubted.extend(state.networks.members());
            self.members_due = now + MEMBER_INTERVAL;
        }
        doubted
    }

    /// Until then it makes new taps instead, for as long as it can.
    fn all_guests_if_earned(&self) -> BTreeSet<Slot> {
        let mut state = self.shared.lock();
        if state.attaches_since_look * LOOKS_PER_ATTACH < state.guests.len() && !self.unmade.is_empty() {
            return BTreeSet::new();
        }
        state.attaches_since_look = 0;
        state.guests.keys().copied().collect()
    }

    /// Takes back those of these guests' taps that have been closed.
    fn take_back(&self, slots: BTreeSet<Slot>) -> Result<()> {
        if slots.is_empty() {
            return Ok(());
        }
        let free = attach_free(slots)?;
        let mut state = self.shared.lock();
        for tap in free {
            state.remove_guest(tap.slot);
            let is_in_filter = state.in_force.contains_key(&tap.slot) || state.joined.contains_key(&tap.slot);
            if is_in_filter || state.in_round.contains(&tap.slot) || state.backlog.has_waiters(tap.slot) {
                state.note_change(tap.slot, Urgency::Urgent);
                state.retired.push(tap);
                self.shared.for_filter.notify_one();
            } else {
                state.backlog.remove(tap.slot);
                state.released.push(tap);
            }
        }
        Ok(())
    }

    fn is_short(&self) -> bool {
        let state = self.shared.lock();
        let coming = state.retired.len() + state.released.len();
        state.spares.len() < LOW_SPARES / 2 || state.spares.len() + coming < ENOUGH
    }

    fn clean_if_due(&mut self) -> Result<()> {
        let mut guard = self.shared.lock();
        let state = &mut *guard;
        let now = Instant::now();
        let is_wanted = take(&mut state.wants_cleaning);
        if !is_wanted && !needs_released(state) && now < self.cleaning_due {
            return Ok(());
        }
        self.cleaning_due = now + CLEANING_INTERVAL;
        // The cutter still needs the others' connections.
        let taps = Vec::from_iter(state.released.extract_if(.., |tap| !state.cuts.contains_key(&tap.slot)));
        drop(guard);
        self.make_spare(taps)
    }

    /// The next guest at an address inherits nothing.
    fn make_spare(&mut self, taps: Vec<Tap>) -> Result<()> {
        if taps.is_empty() {
            return Ok(());
        }
        let slots = Vec::from_iter(taps.iter().map(|tap| tap.slot));
        let addresses = BTreeSet::from_iter(slots.iter().map(|slot| slot.address()));
        for connection in self.conntrack.of_or_to_guests(&addresses)? {
            self.conntrack.forget_on_host(&connection)?;
            self.conntrack.forget_in_namespace(&connection)?;
        }
        meters::forget(self.nftables, &slots)?;
        for tap in &taps {
            tap.drain()?;
            Guest::remove(STATE_FOLDER.as_ref(), tap.slot)?;
        }
        let mut state = self.shared.lock();
        taps.into_iter().for_each(|tap| state.add_spare(tap));
        drop(state);
        self.shared.for_server.notify_one();
        Ok(())
    }
}

/// Whether the spares are running out, and there are taps to clean.
fn needs_released(state: &State) -> bool {
    state.spares.len() <= LOW_SPARES && state.released.iter().any(|tap| !state.cuts.contains_key(&tap.slot))
}
