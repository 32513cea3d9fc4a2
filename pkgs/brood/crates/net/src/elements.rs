//! All that the filter knows of a guest is elements in the sets and maps of `guests.nft`.

use crate::layout::Slot;
use crate::prefixes::{Prefix, STEP, prefixes};
use crate::reach::{DEFAULT, Reach};
use brood_api::policy::MAX_CONNECTIONS;
use std::fmt;
use std::net::Ipv4Addr;

/// The maps of prefixes, from the shortest length to the longest.
pub const PREFIXES: [&str; 9] = [
    "prefixes0",
    "prefixes4",
    "prefixes8",
    "prefixes12",
    "prefixes16",
    "prefixes20",
    "prefixes24",
    "prefixes28",
    "prefixes32",
];
pub const OWN_REACH: &str = "own_reach";
pub const REACH_NUMBERS: &str = "reach_numbers";
pub const NAMED: &str = "named";
pub const LIMITS: &str = "limits";
pub const NETWORKS: &str = "networks";
pub const MEMBERS: &str = "members";
pub const LIMITED: &str = "limited";
pub const CROWDED: &str = "crowded";
pub const CONNECTED: &str = "connected";
/// The sets into which a guest's traffic brings its address.
pub const METERS: [&str; 6] = ["asking", "opening", "open", LIMITED, CROWDED, CONNECTED];

/// The values of the maps of prefixes, and of `named`. Neither is the mark of a private network.
pub const OPEN: u32 = 0;
pub const CLOSED: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Element {
    pub set: &'static str,
    pub key: Key,
    /// In a map, the mark that the key leads to.
    pub value: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Key {
    Address(Ipv4Addr),
    MarkAndAddress(u32, Ipv4Addr),
}

impl Key {
    /// The kernel has marks in the host's byte order.
    pub fn bytes(self) -> Vec<u8> {
        match self {
            Self::Address(address) => address.octets().to_vec(),
            Self::MarkAndAddress(mark, address) => [mark.to_ne_bytes(), address.octets()].concat(),
        }
    }
}

/// As `nft` reads it.
impl fmt::Display for Element {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.key {
            Key::Address(address) => write!(out, "{address}")?,
            Key::MarkAndAddress(mark, address) => write!(out, "{mark} . {address}")?,
        }
        self.value.map_or(Ok(()), |value| write!(out, " : {value}"))
    }
}

pub fn of_guest(set: &'static str, slot: Slot) -> Element {
    Element { set, key: Key::Address(slot.address()), value: None }
}

/// Empty for the default's addresses. Each `revision` has prefixes of its own, so that a packet which is being judged
/// during a change cannot be let out by a mixture of two policies.
pub fn of_reach(slot: Slot, revision: u16, reach: &Reach) -> Vec<Element> {
    if reach.has_addresses_of(&DEFAULT) {
        return Vec::new();
    }
    let number = reach_number(slot, revision);
    let mut elements =
        vec![of_guest(OWN_REACH, slot), Element { value: Some(number), ..of_guest(REACH_NUMBERS, slot) }];
    for Prefix { first, length, is_open } in prefixes(reach) {
        elements.push(Element {
            set: PREFIXES[(length / STEP) as usize],
            key: Key::MarkAndAddress(number, first),
            value: Some(verdict(is_open)),
        });
    }
    elements.extend(reach.named.iter().map(|&address| of_named(slot, revision, reach, address)));
    elements.sort_by_key(|it| it.set);
    elements
}

/// For an address that a name has opened or closed.
pub fn of_named(slot: Slot, revision: u16, reach: &Reach, address: Ipv4Addr) -> Element {
    let key = Key::MarkAndAddress(reach_number(slot, revision), address);
    Element { set: NAMED, key, value: Some(verdict(reach.contains(address))) }
}

/// The upper half is never 0, so the number is neither a verdict nor the mark of a private network.
fn reach_number(slot: Slot, revision: u16) -> u32 {
    (slot.0 + 1) << u16::BITS | u32::from(revision)
}

pub fn revision_of(reach_number: u32) -> u16 {
    u16::try_from(reach_number & u32::from(u16::MAX)).expect("it is the lower half")
}

fn verdict(is_open: bool) -> u32 {
    if is_open { OPEN } else { CLOSED }
}

/// `None` for the limit that all guests have.
pub fn of_limit(slot: Slot, connections: u32) -> Option<Element> {
    (connections < MAX_CONNECTIONS).then(|| Element { value: Some(connections), ..of_guest(LIMITS, slot) })
}

pub fn of_member(slot: Slot, network: u32) -> [Element; 2] {
    [
        Element { value: Some(network), ..of_guest(NETWORKS, slot) },
        Element { set: MEMBERS, key: Key::MarkAndAddress(network, slot.address()), value: None },
    ]
}

#[cfg(test)]
mod tests {
    use super::*;
    use brood_api::Network;
    use brood_api::policy::Policy;

    fn texts(network: &Network) -> Vec<String> {
        let reach = Reach::new(&Policy::parse(network).unwrap(), &[]);
        of_reach(Slot(0), 1, &reach).iter().map(|it| format!("{} {it}", it.set)).collect()
    }

    #[test]
    fn a_range_with_a_hole_is_two_prefixes_over_a_closed_root() {
        let allow = vec!["203.0.113.0/24".into()];
        let deny = vec!["203.0.113.8".into()];
        assert_eq!(
            texts(&Network { allow, deny, ..Network::default() }),
            [
                "own_reach 198.18.0.2",
                "prefixes0 65537 . 0.0.0.0 : 2",
                "prefixes24 65537 . 203.0.113.0 : 0",
                "prefixes32 65537 . 203.0.113.8 : 2",
                "reach_numbers 198.18.0.2 : 65537"
            ]
        );
    }

    #[test]
    fn the_default_has_no_elements() {
        assert!(texts(&Network { connections: Some(5), ..Network::default() }).is_empty());
        assert_eq!(of_limit(Slot(0), MAX_CONNECTIONS), None);
    }
}
