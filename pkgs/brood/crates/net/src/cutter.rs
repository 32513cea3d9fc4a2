//! Ends the connections that a change has forbidden. The filter already stops their packets, and this tells a guest
//! that is only waiting for some.
//!
//! Finding them walks the kernel's whole table of connections. So it has a thread of its own, and only the next
//! change to the same guest waits for it.

use crate::conntrack::{Connection, Conntrack};
use crate::elements::{self, CONNECTED};
use crate::layout::Slot;
use crate::nftables::Nftables;
use crate::reset::Resetter;
use crate::state::{Cut, Shared};
use anyhow::Result;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// Nothing can preempt a walk, which takes milliseconds. So the reply to the change gets this long to go first.
const HEAD_START: Duration = Duration::from_millis(5);

pub struct Cutter {
    shared: &'static Shared,
    nftables: &'static Nftables,
    conntrack: Conntrack,
    resetter: Resetter,
}

impl Cutter {
    /// To be called in the namespace.
    pub fn new(shared: &'static Shared, nftables: &'static Nftables, conntrack: Conntrack) -> Result<Self> {
        Ok(Self { shared, nftables, conntrack, resetter: Resetter::open()? })
    }

    pub fn run(mut self) -> Result<()> {
        let shared = self.shared;
        loop {
            let state = shared.lock_when(&shared.for_cutter, Duration::MAX, |state| !state.cuts.is_empty());
            let cuts = state.cuts.clone();
            drop(state);
            self.tell_remaining_members(&cuts)?;
            self.end_forbidden_connections(&cuts)?;

            let mut state = shared.lock();
            state.cuts.retain(|slot, _| !cuts.contains_key(slot));
            // The remaining members should not keep connections to an address that has gone.
            state.wants_cleaning |= cuts.values().any(|it| it.has_left_network);
            drop(state);
            shared.for_filter.notify_one();
            shared.for_keeper.notify_one();
        }
    }

    /// A VM that ends closes none of its connections, so the other ends would wait for ever.
    fn tell_remaining_members(&mut self, cuts: &BTreeMap<Slot, Cut>) -> Result<()> {
        let left = cuts.iter().filter(|(_, cut)| cut.has_left_network);
        let left = BTreeSet::from_iter(left.map(|(slot, _)| slot.address()));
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

    fn end_forbidden_connections(&mut self, cuts: &BTreeMap<Slot, Cut>) -> Result<()> {
        let mut tightened = BTreeMap::new();
        for (&slot, cut) in cuts {
            let Some(reach) = &cut.tightened_to else { continue };
            // Most policies are set before the guest has opened anything.
            if self.nftables.contains(elements::of_guest(CONNECTED, slot))? {
                tightened.insert(slot.address(), reach);
            }
        }
        if tightened.is_empty() {
            return Ok(());
        }
        std::thread::sleep(HEAD_START);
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
