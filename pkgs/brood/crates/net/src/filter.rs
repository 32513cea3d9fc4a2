//! Puts policies and memberships in force, in rounds. A round takes one guest of each owner from the
//! [backlog](crate::backlog), so an owner's first change waits for two at most, however busy the others are.

use crate::guest::Guest;
use crate::layout::{STATE_FOLDER, Slot};
use crate::nftables::Nftables;
use crate::reach::DEFAULT;
use crate::rules;
use crate::state::{Cut, Shared, State};
use crate::table::{Change, Contents, Table};
use anyhow::{Context, Result};
use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

/// Guests cause changes by resolving names. Those fall due together, and no more often than this.
const PACE: Duration = Duration::from_millis(50);

pub struct Filter {
    shared: &'static Shared,
    nftables: &'static Nftables,
    table: Table,
}

impl Filter {
    /// Replaces the namespace's table in one step, with one that has the running guests' policies and
    /// memberships.
    pub fn load(shared: &'static Shared, nftables: &'static Nftables) -> Result<Self> {
        let mut state = shared.lock();
        let reaches = state.guests.iter().map(|(&slot, guest)| (slot, guest.reach()));
        state.in_force = reaches.filter(|(_, reach)| *reach != *DEFAULT).collect();
        let joined = state.networks.members().filter_map(|slot| Some((slot, state.network_of(slot)?.number)));
        state.joined = joined.collect();

        // Guests' counts are kept, unless the table is another release's or could not be loaded this way.
        let loaded = Path::new(STATE_FOLDER).join("table.nft");
        let definition = rules::definition();
        let keep_meters = std::fs::read_to_string(&loaded).is_ok_and(|it| it == definition);
        let note = |text| {
            std::fs::write(&loaded, text).with_context(|| format!("cannot write {}", loaded.display()))
        };
        note("")?;
        let table = Table::load(nftables, &contents(&state), keep_meters)?;
        note(&definition)?;
        Ok(Self { shared, nftables, table })
    }

    /// After a failure it is unknown what is in force. The next process starts again from the guests' files.
    pub fn run(mut self) -> Result<()> {
        let shared = self.shared;
        let mut last_due = Instant::now();
        loop {
            drop(shared.lock_when(&shared.for_filter, Duration::MAX, has_work));
            let pause = PACE.saturating_sub(last_due.elapsed());
            let mut state = shared.lock_when(&shared.for_filter, pause, has_due_work);
            if last_due.elapsed() >= PACE {
                state.backlog.make_all_due();
                last_due = Instant::now();
            }
            drop(state);
            self.round()?;
        }
    }

    fn round(&mut self) -> Result<()> {
        let shared = self.shared;
        let mut guard = shared.lock();
        let state = &mut *guard;
        state.in_round = state.backlog.next_round(|slot| is_blocked(state, slot)).collect();
        let mut waiters = Vec::from_iter(state.in_round.iter().flat_map(|&slot| state.backlog.remove(slot)));
        let retired = Vec::from_iter(state.retired.extract_if(.., |tap| state.in_round.contains(&tap.slot)));
        let living = state.in_round.iter().filter_map(|&slot| Some((slot, state.guests.get(&slot)?.clone())));
        let living = BTreeMap::from_iter(living);
        let mut changes = Vec::from_iter(state.in_round.iter().map(|&slot| Change {
            slot,
            old: state.in_force.get(&slot).unwrap_or(&DEFAULT).clone(),
            new: DEFAULT.clone(),
            old_network: state.joined.get(&slot).copied(),
            new_network: state.network_of(slot).map(|it| it.number),
        }));
        let to_restore = state.repair.is_some().then(|| contents(state));
        waiters.extend(state.repair.take());
        drop(guard);

        for change in &mut changes {
            if let Some(guest) = living.get(&change.slot) {
                change.new = guest.reach();
            }
        }
        let outcome = self.apply(to_restore, &changes, &living);
        if outcome.is_err() {
            waiters.into_iter().for_each(|waiter| waiter(&outcome));
            return outcome;
        }

        let cuts = changes.iter().filter_map(|it| Some((it.slot, cut(it, living.contains_key(&it.slot))?)));
        let cuts = Vec::from_iter(cuts);
        let has_cuts = !cuts.is_empty();
        let has_retired = !retired.is_empty();
        let mut state = shared.lock();
        changes.into_iter().for_each(|change| record(&mut state, change));
        state.in_round.clear();
        state.cuts.extend(cuts);
        state.released.extend(retired);
        drop(state);

        waiters.into_iter().for_each(|waiter| waiter(&outcome));
        if has_cuts {
            shared.for_cutter.notify_one();
        }
        if has_retired {
            shared.for_keeper.notify_one();
        }
        Ok(())
    }

    fn apply(
        &mut self,
        to_restore: Option<Contents>,
        changes: &[Change],
        living: &BTreeMap<Slot, Guest>,
    ) -> Result<()> {
        if let Some(contents) = to_restore {
            self.table = Table::load(self.nftables, &contents, false)?;
        }
        self.table.apply(changes)?;
        living.iter().try_for_each(|(&slot, guest)| guest.save(STATE_FOLDER.as_ref(), slot))
    }
}

/// Or a guest's next policy could save a connection from its cut, or open one that the cut then hits.
fn is_blocked(state: &State, slot: Slot) -> bool {
    state.cuts.contains_key(&slot)
}

fn has_work(state: &State) -> bool {
    state.repair.is_some() || state.backlog.slots().any(|slot| !is_blocked(state, slot))
}

fn has_due_work(state: &State) -> bool {
    state.repair.is_some() || state.backlog.next_round(|slot| is_blocked(state, slot)).next().is_some()
}

fn contents(state: &State) -> Contents {
    Contents {
        guests: state.guests.keys().copied().collect(),
        reaches: state.in_force.clone(),
        networks: state.joined.clone(),
    }
}

fn cut(change: &Change, is_living: bool) -> Option<Cut> {
    let is_tightened = is_living && !change.new.covers(&change.old);
    let has_left_network = change.old_network.is_some() && change.old_network != change.new_network;
    let tightened_to = is_tightened.then(|| change.new.clone());
    (is_tightened || has_left_network).then_some(Cut { tightened_to, has_left_network })
}

fn record(state: &mut State, Change { slot, new, new_network, .. }: Change) {
    if new == *DEFAULT {
        state.in_force.remove(&slot);
    } else {
        state.in_force.insert(slot, new);
    }
    match new_network {
        Some(number) => state.joined.insert(slot, number),
        None => state.joined.remove(&slot),
    };
}
