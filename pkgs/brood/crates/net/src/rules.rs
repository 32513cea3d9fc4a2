//! The text that `nft` is given. Nothing goes into it but addresses and numbers.

use crate::elements::{CLOSED, Element, LIMITS, MEMBERS, NAMED, NETWORKS, OPEN, PREFIXES, REACH_NUMBERS};
use crate::forwarding::Routing;
use crate::layout::{PRIVATE_MARK, Slot, TABLE, UPLINK_ADDRESS};
use crate::limit_rules::{self, OVER_LIMIT};
use crate::reach::DEFAULT;
use brood_wire::net::GATEWAY;

/// Each of our scripts adds and deletes a chain of this name, by which the watcher knows it.
pub const SIGNATURE: &str = "changed_by_brood_net";

pub fn signed(family: &str, script: &str) -> String {
    format!("{script}add chain {family} {TABLE} {SIGNATURE}\ndelete chain {family} {TABLE} {SIGNATURE}\n")
}

/// Adding first makes it no error if the table is missing.
fn clear(verb: &str, family: &str) -> String {
    format!("add table {family} {TABLE}\n{verb} table {family} {TABLE}\n")
}

pub fn host_tables(routing: &Routing) -> String {
    let netdev = clear("delete", "netdev");
    let ip = clear("delete", "ip");
    let tables = include_str!("../../../nftables/uplink.nft");
    let others = routing.rules();
    signed("ip", &format!("define UPLINK_ADDRESS = {UPLINK_ADDRESS}\n{netdev}{ip}{tables}{others}"))
}

/// The namespace's table, with every guest under the default policy.
pub fn definition() -> String {
    format!(
        "define GATEWAY = {GATEWAY}\ndefine GUESTS = {}-{}\ndefine PRIVATE = {PRIVATE_MARK}\n\
         define OPEN = {OPEN}\ndefine CLOSED = {CLOSED}\ndefine OVER_LIMIT = {OVER_LIMIT}\n\
         define INTERNET = {}\n{}{}",
        Slot(0).address(),
        Slot(Slot::COUNT - 1).address(),
        internet(),
        include_str!("../../../nftables/guests.nft"),
        limit_rules::definition()
    )
}

/// Puts [`definition`] in place of whatever is there. With the meters, it keeps the set `own_reach` too.
pub fn reset(keep_meters: bool) -> String {
    let clear = clear(if keep_meters { "flush" } else { "delete" }, "inet");
    let mut script = clear + &definition();
    for map in PREFIXES.into_iter().chain([NAMED, REACH_NUMBERS, LIMITS, NETWORKS]) {
        script += &format!("flush map inet {TABLE} {map}\n");
    }
    script += &format!("flush set inet {TABLE} {MEMBERS}\n");
    script
}

pub fn add(elements: Vec<Element>) -> String {
    change("add", elements)
}

/// They have to be there, and to have no values.
pub fn delete(elements: Vec<Element>) -> String {
    change("delete", elements)
}

fn change(verb: &str, mut elements: Vec<Element>) -> String {
    elements.sort_by_key(|it| it.set);
    let commands = elements.chunk_by(|a, b| a.set == b.set).map(|of_one_set| {
        let texts = Vec::from_iter(of_one_set.iter().map(Element::to_string));
        format!("{verb} element inet {TABLE} {} {{ {} }}\n", of_one_set[0].set, texts.join(", "))
    });
    commands.collect()
}

/// What the default policy reaches.
fn internet() -> String {
    let ranges = Vec::from_iter(DEFAULT.ranges().map(|[first, last]| format!("{first}-{last}")));
    format!("{{ {} }}", ranges.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::elements::METERS;
    use crate::prefixes::STEP;
    use brood_api::policy::MAX_CONNECTIONS;
    use std::net::Ipv4Addr;

    #[test]
    fn the_file_agrees_with_the_constants() {
        let definition = definition();
        assert!(definition.contains(&format!("ct count over {MAX_CONNECTIONS} ")));
        let sets = definition.lines().filter(|line| line.contains("flags dynamic"));
        assert_eq!(Vec::from_iter(sets.filter_map(|line| line.split_whitespace().nth(1))), METERS);
    }

    #[test]
    fn the_file_looks_up_each_length_of_prefix_and_the_longest_first() {
        let definition = definition();
        let lookups = Vec::from_iter(definition.lines().filter(|line| line.contains("@prefixes")));
        assert_eq!(lookups.len(), PREFIXES.len());
        for (lookup, length) in lookups.into_iter().zip((0..=32 / STEP).rev().map(|index| index * STEP)) {
            let mask = Ipv4Addr::from_bits(!u32::MAX.unbounded_shr(length));
            assert!(lookup.contains(&format!("& {mask}) map @prefixes{length} ")), "{lookup}");
            assert_eq!(PREFIXES[(length / STEP) as usize], format!("prefixes{length}"));
        }
    }
}
