//! The text that `nft` is given. Nothing goes into it but addresses and numbers.

use crate::forwarding::Routing;
use crate::layout::{PRIVATE_MARK, Slot, TABLE, UPLINK_ADDRESS};
use crate::reach::{DEFAULT, Reach};
use brood_api::policy::MAX_CONNECTIONS;
use brood_wire::net::GATEWAY;
use std::collections::BTreeSet;

/// Each of our transactions adds and deletes a chain of this name, by which the watcher knows it.
pub const SIGNATURE: &str = "changed_by_brood_net";
/// The sets of `guests.nft` into which a guest's traffic brings its address.
pub const METERS: [&str; 5] = ["asking", "opening", "open", "limited", "crowded"];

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
         define INTERNET = {}\n{}",
        Slot(0).address(),
        Slot(Slot::COUNT - 1).address(),
        set(&DEFAULT).expect("the default reaches something"),
        include_str!("../../../nftables/guests.nft")
    )
}

/// Puts [`definition`] in place of whatever is there.
pub fn reset(keep_meters: bool) -> String {
    let clear = clear(if keep_meters { "flush" } else { "delete" }, "inet");
    format!(
        "{clear}{}flush map inet {TABLE} policies\nflush map inet {TABLE} networks\nflush set inet {TABLE} members\n",
        definition()
    )
}

/// Gives the guest this reach, whatever it had.
pub fn policy(slot: Slot, reach: &Reach) -> String {
    let chain = format!("guest{}", slot.0);
    let address = slot.address();
    let mut script = format!(
        "add chain inet {TABLE} {chain}\nflush chain inet {TABLE} {chain}\n\
         add element inet {TABLE} policies {{ {address} : goto {chain} }}\n"
    );
    if *reach == *DEFAULT {
        return script
            + &format!(
                "delete element inet {TABLE} policies {{ {address} }}\ndelete chain inet {TABLE} {chain}\n"
            );
    }
    let mut rule = |rule: &str| script += &format!("add rule inet {TABLE} {chain} {rule}\n");
    let outside = set(reach).map(|set| format!("ct original ip daddr != {set} ")).unwrap_or_default();
    rule(&format!("{outside}meta mark != {PRIVATE_MARK} goto refuse"));
    if reach.connections < MAX_CONNECTIONS {
        let count = format!("add @limited {{ ip saddr ct count over {} }}", reach.connections);
        rule(&format!("ct status & confirmed == 0 {count} goto refuse"));
    }
    rule("goto admit");
    script
}

pub fn join(slot: Slot, network: u32) -> String {
    let address = slot.address();
    format!(
        "add element inet {TABLE} networks {{ {address} : {network} }}\n\
         add element inet {TABLE} members {{ {network} . {address} }}\n"
    )
}

pub fn leave(slot: Slot, network: u32) -> String {
    let address = slot.address();
    format!(
        "{}delete element inet {TABLE} networks {{ {address} }}\n\
         delete element inet {TABLE} members {{ {network} . {address} }}\n",
        join(slot, network)
    )
}

/// A count keeps the limit that it began with, so a new limit needs a new count.
pub fn forget_count(slot: Slot) -> String {
    let element = format!("element inet {TABLE} limited {{ {} }}", slot.address());
    format!("add {element}\ndelete {element}\n")
}

/// These guests, and no others, may open no connection.
pub fn crowded(guests: &BTreeSet<Slot>) -> String {
    let elements =
        guests.iter().map(|slot| format!("add element inet {TABLE} crowded {{ {} }}\n", slot.address()));
    format!("flush set inet {TABLE} crowded\n{}", String::from_iter(elements))
}

/// nft has no way to write an empty one.
fn set(reach: &Reach) -> Option<String> {
    let range =
        |[first, last]: [_; 2]| if first == last { format!("{first}") } else { format!("{first}-{last}") };
    let ranges = Vec::from_iter(reach.ranges().map(range));
    (!ranges.is_empty()).then(|| format!("{{ {} }}", ranges.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use brood_api::Network;
    use brood_api::policy::Policy;
    use brood_wire::net::Learned;

    fn rules(network: &Network, learned: &[Learned]) -> Vec<String> {
        let script = policy(Slot(7), &Reach::new(&Policy::parse(network).unwrap(), learned));
        assert!(script.contains("{ 198.18.0.9 : goto guest7 }"));
        script.lines().skip(3).map(|line| line.replace("add rule inet brood-net guest7 ", "")).collect()
    }

    #[test]
    fn a_policy_is_one_set_of_addresses_and_a_count() {
        let network = Network {
            allow: vec!["203.0.113.0/24".into(), "a.test".into()],
            deny: vec!["203.0.113.8/29".into()],
            connections: Some(5),
            ..Network::default()
        };
        let learned = [[198, 51, 100, 1], [10, 0, 0, 1]]
            .map(|it| Learned { name: "a.test".into(), address: it.into() });
        assert_eq!(
            rules(&network, &learned),
            [
                "ct original ip daddr != { 198.51.100.1, 203.0.113.0-203.0.113.7, 203.0.113.16-203.0.113.255 } \
                 meta mark != 1 goto refuse",
                "ct status & confirmed == 0 add @limited { ip saddr ct count over 5 } goto refuse",
                "goto admit"
            ]
        );
    }

    #[test]
    fn with_nothing_to_reach_all_but_members_are_refused() {
        let expected = ["meta mark != 1 goto refuse", "goto admit"];
        assert_eq!(rules(&Network { enabled: false, ..Network::default() }, &[]), expected);
        assert_eq!(rules(&Network { allow: vec!["a.test".into()], ..Network::default() }, &[]), expected);
    }

    #[test]
    fn the_default_leaves_no_chain() {
        let rules = rules(&Network { mbit_per_second: Some(1), ..Network::default() }, &[]);
        assert_eq!(rules.last().unwrap(), "delete chain inet brood-net guest7");
    }

    #[test]
    fn the_file_agrees_with_the_constants() {
        let definition = definition();
        assert!(definition.contains(&format!("ct count over {MAX_CONNECTIONS} ")));
        let sets = definition.lines().filter(|line| line.contains("flags dynamic"));
        assert_eq!(Vec::from_iter(sets.filter_map(|line| line.split_whitespace().nth(1))), METERS);
    }
}
