//! Private networks: who is in each, and under which aliases. The filter knows a network only by its number.

use crate::layout::Slot;
use brood_api::PrivateNetwork;
use brood_api::limits;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeSet, HashMap};

pub const MAX_MEMBERS: usize = 256;
/// Fits an owner and a name.
const MAX_NETWORK: usize = 512;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    network: String,
    /// In lower case.
    aliases: BTreeSet<String>,
}

impl Membership {
    pub fn new(network: String, aliases: Vec<String>) -> Result<Self, String> {
        if !(1..=MAX_NETWORK).contains(&network.len()) {
            return Err(format!("a private network's name, with its owner, has 1 to {MAX_NETWORK} bytes"));
        }
        // The real name has its owner in it, which a user's may not.
        let asked = PrivateNetwork { name: "any".into(), aliases };
        limits::private_network(&asked)?;
        Ok(Self { network, aliases: asked.aliases.iter().map(|it| it.to_ascii_lowercase()).collect() })
    }
}

pub struct Network {
    /// Never used twice, since the filter may still have members of a network that has ended.
    pub number: u32,
    pub members: BTreeSet<Slot>,
    aliases: HashMap<String, BTreeSet<Slot>>,
}

impl Network {
    pub fn called(&self, alias: &str) -> impl Iterator<Item = Slot> {
        self.aliases.get(alias).into_iter().flatten().copied()
    }
}

/// Those that have members.
#[derive(Default)]
pub struct Networks {
    by_name: HashMap<String, Network>,
    last_number: u32,
    /// The numbers that an earlier process has left in the filter.
    left_over: BTreeSet<u32>,
}

impl Networks {
    /// No network gets this number. A packet that carries it while the table is replaced then matches no member.
    pub fn avoid(&mut self, number: u32) {
        self.left_over.insert(number);
    }

    pub fn get(&self, membership: &Membership) -> Option<&Network> {
        self.by_name.get(&membership.network)
    }

    pub fn members(&self) -> impl Iterator<Item = Slot> {
        self.by_name.values().flat_map(|it| &it.members).copied()
    }

    pub fn add(&mut self, slot: Slot, membership: &Membership) {
        let network = self.by_name.entry(membership.network.clone()).or_insert_with(|| {
            let mut later = (self.last_number..=u32::MAX).skip(1);
            let unused = later.find(|number| !self.left_over.contains(number));
            self.last_number = unused.expect("the next process numbers them anew");
            Network { number: self.last_number, members: BTreeSet::new(), aliases: HashMap::new() }
        });
        network.members.insert(slot);
        for alias in &membership.aliases {
            network.aliases.entry(alias.clone()).or_default().insert(slot);
        }
    }

    pub fn remove(&mut self, slot: Slot, membership: &Membership) {
        let Some(network) = self.by_name.get_mut(&membership.network) else { return };
        for alias in &membership.aliases {
            if network.aliases.get_mut(alias).is_some_and(|slots| slots.remove(&slot) && slots.is_empty()) {
                network.aliases.remove(alias);
            }
        }
        network.members.remove(&slot);
        if network.members.is_empty() {
            self.by_name.remove(&membership.network);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bad_names_are_refused() {
        let is_taken =
            |network: &str, alias: &str| Membership::new(network.into(), vec![alias.into()]).is_ok();
        assert!(is_taken("ann/x", "Db_1.internal"));
        assert!(!is_taken("", "db") && !is_taken(&"x".repeat(MAX_NETWORK + 1), "db"));
        assert!(!is_taken("x", "") && !is_taken("x", "a b") && !is_taken("x", "a..b"));
    }

    #[test]
    fn a_network_ends_with_its_last_member_and_its_number_with_it() {
        let member = |alias: &str| Membership::new("x".into(), vec![alias.into(), "all".into()]).unwrap();
        let mut networks = Networks::default();
        let a = member("A");
        let b = member("b");
        networks.add(Slot(1), &a);
        networks.add(Slot(2), &b);
        let network = networks.get(&a).unwrap();
        let number = network.number;
        assert!(network.called("a").eq([Slot(1)]) && network.called("all").eq([Slot(1), Slot(2)]));
        networks.remove(Slot(1), &a);
        assert!(networks.get(&b).unwrap().called("all").eq([Slot(2)]));
        assert_eq!(networks.get(&b).unwrap().aliases.len(), 2);
        networks.remove(Slot(2), &b);
        assert!(networks.by_name.is_empty());
        networks.add(Slot(1), &a);
        assert_ne!(networks.get(&a).unwrap().number, number);
    }
}
