//! Puts policies and memberships in force, in rounds. A round is one transaction for all that has changed since
//! the last, so nobody waits for more than two, however busy another guest is.

use crate::conntrack::{Connection, Conntrack};
use crate::guest::Guest;
use crate::layout::{STATE_FOLDER, Slot};
use crate::reach::{DEFAULT, Reach};
use crate::reset::Resetter;
use crate::rules;
use crate::state::{Shared, State};
use crate::tools::nft;
use anyhow::{Context, Result};
use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::path::Path;
use std::time::{Duration, Instant};

/// Guests cause rounds by resolving names. Such a round begins no sooner than this after the one before.
const ROUND_INTERVAL: Duration = Duration::from_millis(50);

pub struct Filter {
    shared: &'static Shared,
    conntrack: Conntrack,
    resetter: Resetter,
}

struct Change {
    slot: Slot,
    /// None once it has gone.
    guest: Option<Guest>,
    old: Reach,
    new: Reach,
    /// The number of its private network.
    old_network: Option<u32>,
    new_network: Option<u32>,
}

impl Filter {
    /// Replaces the namespace's table in one step, with one that has the running guests' policies and
    /// memberships.
    pub fn load(shared: &'static Shared, conntrack: Conntrack) -> Result<Self> {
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
        nft(&rules::signed("inet", &whole_table(&state.in_force, &state.joined, keep_meters)))
            .context("cannot load the guests' filter")?;
        note(&definition)?;
        Ok(Self { shared, conntrack, resetter: Resetter::open()? })
    }

    /// After a failure it is unknown what is in force. The next process starts again from the guests' files.
    pub fn run(mut self) -> Result<()> {
        let shared = self.shared;
        let mut last = Instant::now();
        loop {
            let has_work = |state: &State| state.is_urgent || !state.changed.is_empty();
            drop(shared.lock_when(&shared.for_filter, Duration::MAX, has_work));
            let pause = ROUND_INTERVAL.saturating_sub(last.elapsed());
            drop(shared.lock_when(&shared.for_filter, pause, |state| state.is_urgent));
            last = Instant::now();
            self.round()?;
        }
    }

    fn round(&mut self) -> Result<()> {
        let mut state = self.shared.lock();
        state.is_urgent = false;
        let waiters = take(&mut state.waiters);
        let retired = take(&mut state.retired);
        state.in_round = take(&mut state.changed);
        state.in_round.extend(retired.iter().map(|tap| tap.slot));
        let mut changes = Vec::from_iter(state.in_round.iter().map(|&slot| Change {
            slot,
            guest: state.guests.get(&slot).cloned(),
            old: state.in_force.get(&slot).unwrap_or(&DEFAULT).clone(),
            new: DEFAULT.clone(),
            old_network: state.joined.get(&slot).copied(),
            new_network: state.network_of(slot).map(|it| it.number),
        }));
        let to_restore =
            take(&mut state.table_is_damaged).then(|| (state.in_force.clone(), state.joined.clone()));
        drop(state);

        for Change { guest, new, .. } in &mut changes {
            guest.iter().for_each(|guest| *new = guest.reach());
        }
        let table = to_restore.map(|(in_force, joined)| whole_table(&in_force, &joined, false));
        let outcome = apply(table.unwrap_or_default(), &changes);
        if outcome.is_ok() {
            let mut state = self.shared.lock();
            for Change { slot, new, new_network, .. } in &changes {
                if *new == *DEFAULT {
                    state.in_force.remove(slot);
                } else {
                    state.in_force.insert(*slot, new.clone());
                }
                match *new_network {
                    Some(number) => state.joined.insert(*slot, number),
                    None => state.joined.remove(slot),
                };
            }
            state.in_round.clear();
        }
        waiters.into_iter().for_each(|waiter| waiter(&outcome));
        outcome?;
        // First, because the keeper forgets the connections.
        self.tell_remaining_members(&changes)?;
        self.shared.lock().released.extend(retired);
        self.shared.for_keeper.notify_one();
        self.end_cut_connections(&changes)
    }

    /// A VM that ends closes none of its connections, so the other ends would wait for ever.
    fn tell_remaining_members(&mut self, changes: &[Change]) -> Result<()> {
        let left = changes.iter().filter(|it| it.old_network.is_some() && it.old_network != it.new_network);
        let left = BTreeSet::from_iter(left.map(|it| it.slot.address()));
        if left.is_empty() {
            return Ok(());
        }
        let connections = self.conntrack.of_or_to_guests(&left)?;
        for &Connection { protocol, guest, remote, .. } in connections.iter().filter(|it| it.is_private()) {
            for (to, from) in [(guest, remote), (remote, guest)] {
                if Slot::of_address(*to.ip()).is_some_and(|it| self.shared.lock().joined.contains_key(&it)) {
                    self.resetter.provoke(protocol, to, from);
                }
            }
        }
        Ok(())
    }

    /// The filter already stops their packets. This tells a guest that is only waiting for some.
    fn end_cut_connections(&mut self, changes: &[Change]) -> Result<()> {
        let tightened = changes.iter().filter(|it| it.guest.is_some() && !it.new.covers(&it.old));
        let tightened = BTreeMap::from_iter(tightened.map(|it| (it.slot.address(), &it.new)));
        if tightened.is_empty() {
            return Ok(());
        }
        for connection in self.conntrack.of_guests(&BTreeSet::from_iter(tightened.keys().copied()))? {
            let Connection { protocol, guest, remote, .. } = connection;
            if !connection.is_private() && !tightened[guest.ip()].contains(*remote.ip()) {
                self.resetter.provoke(protocol, guest, remote);
                self.conntrack.forget_on_host(&connection)?;
            }
        }
        Ok(())
    }
}

fn whole_table(in_force: &BTreeMap<Slot, Reach>, joined: &BTreeMap<Slot, u32>, keep_meters: bool) -> String {
    let policies = in_force.iter().map(|(&slot, reach)| rules::policy(slot, reach));
    let members = joined.iter().map(|(&slot, &network)| rules::join(slot, network));
    rules::reset(keep_meters) + &String::from_iter(policies.chain(members))
}

fn apply(mut script: String, changes: &[Change]) -> Result<()> {
    for Change { slot, old, new, .. } in changes.iter().filter(|it| it.old != it.new) {
        script += &rules::policy(*slot, new);
        if old.connections != new.connections {
            script += &rules::forget_count(*slot);
        }
    }
    for change in changes.iter().filter(|it| it.old_network != it.new_network) {
        script.extend(change.old_network.map(|network| rules::leave(change.slot, network)));
        script.extend(change.new_network.map(|network| rules::join(change.slot, network)));
    }
    if !script.is_empty() {
        nft(&rules::signed("inet", &script)).context("cannot change the guests' filter")?;
    }
    let mut living = changes.iter().filter_map(|it| Some((it.slot, it.guest.as_ref()?)));
    living.try_for_each(|(slot, guest)| guest.save(STATE_FOLDER.as_ref(), slot))
}
