//! Holds each owner's guests to its [share](crate::shares) of conntrack.
//!
//! nftables' own `ct count` will not do. It leaves out closed connections, whose entries stay for two minutes, and
//! it walks all that it has counted for each new one. So we count the namespace's table, of which the host's has a
//! copy, and name the guests that must wait. The filter's rate for all guests bounds what is opened meanwhile.

use crate::conntrack::{Connection, Conntrack, sysctl};
use crate::elements::{self, CROWDED};
use crate::guest::Owner;
use crate::layout::Slot;
use crate::nftables::{Nftables, Transaction};
use crate::reset::Resetter;
use crate::shares::Shares;
use crate::state::Shared;
use anyhow::Result;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_millis(250);
/// Listing a large table is dear. It is done this often, unless the total has moved by `1 / MOVE` of the table.
const RECOUNT_INTERVAL: Duration = Duration::from_secs(2);
const MOVE: usize = 128;

pub struct Census {
    shared: &'static Shared,
    nftables: &'static Nftables,
    conntrack: Conntrack,
    resetter: Resetter,
    /// The owners that had their share at the last count.
    crowded: BTreeSet<Owner>,
    counted_at: Instant,
    counted_total: usize,
    /// The guests that the filter refuses, if that is known.
    in_force: Option<BTreeSet<Slot>>,
}

impl Census {
    /// To be called in the namespace.
    pub fn new(shared: &'static Shared, nftables: &'static Nftables, conntrack: Conntrack) -> Result<Self> {
        Ok(Self {
            shared,
            nftables,
            conntrack,
            resetter: Resetter::open()?,
            crowded: BTreeSet::new(),
            counted_at: Instant::now(),
            counted_total: 0,
            in_force: None,
        })
    }

    pub fn run(mut self) -> Result<()> {
        loop {
            let excess = self.count_if_due()?;
            // First, or a connection that is cut would count as a new one with its next packet.
            self.refuse_crowded();
            self.cut(&excess)?;
            std::thread::sleep(INTERVAL);
        }
    }

    /// Returns the connections to cut.
    fn count_if_due(&mut self) -> Result<Vec<Connection>> {
        let table = sysctl("nf_conntrack_max")?;
        let total = sysctl("nf_conntrack_count")?;
        let is_unlimited = table == 0;
        if is_unlimited || total < Shares::least_to_matter(table) {
            self.set_crowded(BTreeSet::new(), 0);
            return Ok(Vec::new());
        }
        if total.abs_diff(self.counted_total) < table / MOVE && self.counted_at.elapsed() < RECOUNT_INTERVAL {
            return Ok(Vec::new());
        }

        let held = self.by_owner()?;
        let shares = Shares::new(table, &Vec::from_iter(held.values().map(Vec::len)));
        let mut crowded = BTreeSet::new();
        let mut excess = Vec::new();
        for (owner, mut connections) in held.into_iter().filter(|(_, it)| it.len() >= shares.refuse_at) {
            crowded.insert(owner);
            // Those nearest their end go: the closed ones, and then the longest idle.
            connections.sort_unstable_by_key(|it| Reverse(it.seconds_left));
            excess.extend(connections.into_iter().skip(shares.cut_to));
        }
        self.set_crowded(crowded, total);
        // The set may have gone with a flush since the last count.
        self.in_force.take_if(|guests| !guests.is_empty());
        Ok(excess)
    }

    fn set_crowded(&mut self, crowded: BTreeSet<Owner>, total: usize) {
        for owner in crowded.difference(&self.crowded) {
            let whose = owner.as_ref().map_or("no key".to_owned(), |key| format!("the key {key:?}"));
            eprintln!(
                "the sandboxes of {whose} have their share of nf_conntrack_max; refusing new connections"
            );
        }
        self.crowded = crowded;
        self.counted_total = total;
        self.counted_at = Instant::now();
    }

    /// A guest that has gone counts until it is cleaned, or a key could fill the table by replacing its guests.
    fn by_owner(&mut self) -> Result<BTreeMap<Owner, Vec<Connection>>> {
        let mut by_guest = BTreeMap::<_, Vec<_>>::new();
        for connection in self.conntrack.all()? {
            by_guest.entry(Slot::of_address(*connection.guest.ip())).or_default().push(connection);
        }
        let mut by_owner = BTreeMap::<_, Vec<_>>::new();
        for (slot, connections) in by_guest {
            let owner = slot.and_then(|slot| self.shared.lock().owner_of(slot).cloned());
            if let Some(owner) = owner {
                by_owner.entry(owner).or_default().extend(connections);
            }
        }
        Ok(by_owner)
    }

    fn refuse_crowded(&mut self) {
        let mut guests = BTreeSet::new();
        if !self.crowded.is_empty() {
            let state = self.shared.lock();
            let crowded = state.guests.iter().filter(|(_, guest)| self.crowded.contains(&guest.owner));
            guests.extend(crowded.map(|(&slot, _)| slot));
        }
        if self.in_force.as_ref() == Some(&guests) {
            return;
        }
        let mut transaction = Transaction::default();
        transaction.flush(CROWDED);
        transaction.add(&Vec::from_iter(guests.iter().map(|&slot| elements::of_guest(CROWDED, slot))));
        self.in_force = match self.nftables.commit(&transaction) {
            Ok(()) => Some(guests),
            // While the table is missing, guests are cut off. The next turn finds it repaired.
            Err(error) => {
                eprintln!("cannot tell the filter whose connections to refuse: {error:#}");
                None
            }
        };
    }

    fn cut(&mut self, connections: &[Connection]) -> Result<()> {
        for connection in connections {
            self.conntrack.forget_on_host(connection)?;
            self.conntrack.forget_in_namespace(connection)?;
            self.resetter.provoke(connection.protocol, connection.guest, connection.remote);
        }
        Ok(())
    }
}
