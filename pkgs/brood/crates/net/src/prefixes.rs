//! Turns a guest's lists into prefixes of a few fixed lengths, of which the longest that matches decides.
//!
//! Each length is a hash map in the filter, which all guests share. A set of ranges would take fewer elements, but
//! the kernel copies or walks all of such a set at each change.

use crate::reach::Reach;
use std::net::Ipv4Addr;

/// The lengths are the multiples of this. Each length costs a packet a lookup, and a larger step takes more prefixes.
pub const STEP: u32 = 4;
const PARTS: u32 = 1 << STEP;

#[derive(Debug)]
pub struct Prefix {
    pub first: Ipv4Addr,
    pub length: u32,
    pub is_open: bool,
}

/// The first has the length 0, so every address matches one. They leave out what names have opened or closed.
pub fn prefixes(reach: &Reach) -> Vec<Prefix> {
    let mut found = Vec::new();
    describe(reach, Block { first: 0, length: 0 }, None, &mut found);
    found
}

/// `inherited` is what the shorter prefixes say of the block.
fn describe(reach: &Reach, block: Block, inherited: Option<bool>, found: &mut Vec<Prefix>) {
    let uniform = block.is_open(reach);
    let is_open = uniform.unwrap_or_else(|| is_mostly_open(reach, block));
    if inherited != Some(is_open) {
        found.push(Prefix { first: block.first.into(), length: block.length, is_open });
    }
    if uniform.is_none() {
        for part in block.parts() {
            describe(reach, part, Some(is_open), found);
        }
    }
}

/// Either answer would be right. This one leaves fewer of the block's parts in need of a prefix.
fn is_mostly_open(reach: &Reach, block: Block) -> bool {
    let mut open = 0;
    let mut closed = 0;
    for part in block.parts() {
        match part.is_open(reach) {
            Some(true) => open += 1,
            Some(false) => closed += 1,
            None => {}
        }
    }
    open > closed
}

#[derive(Clone, Copy)]
struct Block {
    first: u32,
    length: u32,
}

impl Block {
    /// `None` if only some of it is.
    fn is_open(self, reach: &Reach) -> Option<bool> {
        let last = self.first | u32::MAX.unbounded_shr(self.length);
        reach.lists_range(self.first.into(), last.into())
    }

    fn parts(self) -> impl Iterator<Item = Self> {
        let length = self.length + STEP;
        (0..PARTS).map(move |index| Self { first: self.first | index << (Ipv4Addr::BITS - length), length })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use brood_api::Network;
    use brood_api::policy::{MAX_ENTRIES, Policy};
    use brood_tape::{Tape, property};
    use ipnet::Ipv4Net;

    fn is_open(prefixes: &[Prefix], address: Ipv4Addr) -> bool {
        let range = |it: &Prefix| Ipv4Net::new_assert(it.first, it.length.try_into().unwrap());
        let matching = prefixes.iter().filter(|it| range(it).contains(&address));
        matching.max_by_key(|it| it.length).unwrap().is_open
    }

    fn entries(tape: &mut Tape, around: u32) -> Vec<String> {
        let entry = |tape: &mut Tape| {
            let address = Ipv4Addr::from_bits(around ^ tape.number());
            format!("{address}/{}", tape.below(33))
        };
        (0..tape.below(6)).map(|_| entry(tape)).collect()
    }

    #[test]
    fn the_longest_prefix_agrees_with_the_reach_at_every_edge_of_either() {
        property(1000, |tape| {
            let around = u32::from_be_bytes(tape.array());
            let allow = entries(tape, around);
            let deny = entries(tape, around);
            let network = Network { enabled: !tape.one_in(20), allow, deny, ..Network::default() };
            let Ok(policy) = Policy::parse(&network) else { return false };
            let reach = Reach::new(&policy, &[]);
            let prefixes = prefixes(&reach);

            // Neither changes its answer between these, so they stand for all addresses.
            let mut edges = Vec::new();
            for [first, last] in reach.ranges() {
                edges.extend([first.to_bits(), last.to_bits().wrapping_add(1)]);
            }
            for Prefix { first, length, .. } in &prefixes {
                let last = first.to_bits() | u32::MAX.unbounded_shr(*length);
                edges.extend([first.to_bits(), last.wrapping_add(1)]);
            }
            for address in edges.into_iter().map(Ipv4Addr::from_bits) {
                assert_eq!(is_open(&prefixes, address), reach.contains(address), "{address}, {network:?}");
            }
            reach.contains(around.into())
        });
    }

    #[test]
    fn full_lists_of_awkward_ranges_take_a_few_prefixes_each() {
        let entry = |index: usize, length| format!("{}.{}.0.0/{length}", 11 + index % 64, index / 64 * 50);
        let allow = Vec::from_iter((0..MAX_ENTRIES).map(|index| entry(index, 17)));
        let deny = Vec::from_iter((0..MAX_ENTRIES).map(|index| entry(index, 29)));
        let policy = Policy::parse(&Network { allow, deny, ..Network::default() }).unwrap();
        let count = prefixes(&Reach::new(&policy, &[])).len();
        assert!((3000..5000).contains(&count), "{count}");
    }
}
