//! What the threads share. Nobody holds the lock while a program runs.
//!
//! ```text
//! spares ──attach──▶ guests ──closed──▶ (retired ──chain removed──▶) released ──cleaned──▶ spares
//! ```

use crate::guest::Guest;
use crate::layout::Slot;
use crate::reach::Reach;
use crate::tap::Tap;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;

/// Hears the outcome of the filter's next round.
pub type Waiter = Box<dyn FnOnce(&anyhow::Result<()>) + Send>;

#[derive(Default)]
pub struct State {
    /// The one that has rested longest is first.
    pub spares: VecDeque<Tap>,
    pub guests: BTreeMap<Slot, Guest>,
    /// What nftables has, where that is not the default.
    pub in_force: BTreeMap<Slot, Reach>,
    /// Guests whose chain or file is behind.
    pub changed: BTreeSet<Slot>,
    /// Those that the filter is working on.
    pub in_round: BTreeSet<Slot>,
    pub retired: Vec<Tap>,
    pub released: Vec<Tap>,
    pub waiters: Vec<Waiter>,
    /// The filter's next round is for more than names, so it is not held back.
    pub is_urgent: bool,
    pub table_is_damaged: bool,
    pub wants_spares: bool,
}

#[derive(Default)]
pub struct Shared {
    state: Mutex<State>,
    pub for_server: Condvar,
    pub for_keeper: Condvar,
    pub for_filter: Condvar,
}

const POISONED: &str = "a panic ends the process";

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
