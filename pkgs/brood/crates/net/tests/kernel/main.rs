//! Tries `brood-net` against this machine's kernel. The tests take root, so only `--ignored` runs them.

mod host;
mod probe;

use brood_tape::{Tape, property};
use brood_wire::net::{Learned, Network, Request};
use host::{Guest, Host};
use ipnet::Ipv4Net;
use probe::reaches;
use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

const NEAR: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);
const FAR: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);
const PRIVATE: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);
const NAMES: [&str; 2] = ["a.test", "b.test"];

fn program() -> &'static Path {
    env!("CARGO_BIN_EXE_brood-net").as_ref()
}

fn policy(allow: &[&str], deny: &[&str]) -> Network {
    let [allow, deny] = [allow, deny].map(|list| list.iter().map(|it| it.to_string()).collect());
    Network { enabled: true, allow, deny, mbit_per_second: None, connections: None }
}

fn until(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !holds() {
        assert!(Instant::now() < deadline, "it never held");
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn address(tape: &mut Tape) -> Ipv4Addr {
    let [a, b, c, _] = tape.pick(&[NEAR, FAR, PRIVATE]).octets();
    Ipv4Addr::new(a, b, c, tape.pick(&[1, 2, 15, 16, 17, 127, 128, 254]))
}

fn entries(tape: &mut Tape) -> Vec<String> {
    let entry = |tape: &mut Tape| match tape.below(5) {
        0 => tape.pick(&NAMES).to_owned(),
        _ => format!("{}/{}", address(tape), tape.below(33)),
    };
    (0..tape.below(4)).map(|_| entry(tape)).collect()
}

fn learn_some(host: &Host, guest: &Guest, tape: &mut Tape) -> Vec<Learned> {
    let names =
        (0..tape.below(4)).map(|_| Learned { name: tape.pick(&NAMES).into(), address: address(tape) });
    let names = Vec::from_iter(names);
    host.change(&Request::Remind { id: guest.id.clone(), names: names.clone() });
    names
}

/// What docs/reference/network.md says, for the addresses that `address` gives.
fn manual_allows(network: &Network, learned: &[Learned], to: Ipv4Addr) -> bool {
    let matches = |entry: &String| match entry.parse::<Ipv4Net>() {
        Ok(range) => range.contains(&to),
        Err(_) => learned.iter().any(|it| it.name == *entry && it.address == to),
    };
    let is_allowed = if to.is_private() {
        let is_within_private =
            |entry: &&String| entry.parse::<Ipv4Net>().is_ok_and(|it| it.prefix_len() >= 8);
        network.allow.iter().filter(is_within_private).any(matches)
    } else {
        network.allow.is_empty() || network.allow.iter().any(matches)
    };
    network.enabled && is_allowed && !network.deny.iter().any(matches)
}

#[test]
#[ignore = "takes root"]
fn the_kernel_judges_as_the_manual_says_after_each_change() {
    static HOST: Mutex<Option<Host>> = Mutex::new(None);
    *HOST.lock().unwrap() = Some(Host::start(program()));
    property(200, |tape| {
        let host = HOST.lock().unwrap();
        let host = host.as_ref().unwrap();
        // The taps of the earlier cases come round again, and must bring nothing along.
        let guest = host.attach("a");
        let mut learned = learn_some(host, &guest, tape);
        let targets = [(); 8].map(|()| address(tape));
        let check = |network: &Network, learned: &[Learned]| {
            for to in targets {
                // One connection meets all the policies.
                assert_eq!(
                    reaches(&guest, 1000, to),
                    manual_allows(network, learned, to),
                    "{to}, {network:?}"
                );
            }
        };
        check(&policy(&[], &[]), &learned);
        for _ in 0..3 {
            let allow = entries(tape);
            let deny = entries(tape);
            let network = Network { enabled: !tape.one_in(10), allow, deny, ..policy(&[], &[]) };
            host.set_policy(&guest, network.clone());
            check(&network, &learned);
            learned.extend(learn_some(host, &guest, tape));
            check(&network, &learned);
        }
        reaches(&guest, 1000, targets[0])
    });
    HOST.lock().unwrap().take();
}

#[test]
#[ignore = "takes root"]
fn what_both_policies_forbid_stays_shut_while_one_replaces_the_other() {
    let host = Host::start(program());
    let guest = host.attach("a");
    // A mixture of these two would let it through.
    let policies = [policy(&["198.51.100.0/24"], &[]), policy(&[], &["203.0.113.1"])];
    host.set_policy(&guest, policies[0].clone());
    host.in_namespace(
        "nft 'add table ip spy; add chain ip spy leaving { type filter hook postrouting priority filter; }
         add rule ip spy leaving ip daddr 203.0.113.1 counter'",
    );
    std::thread::scope(|scope| {
        let changer = scope.spawn(|| {
            policies.iter().cycle().take(500).for_each(|network| host.set_policy(&guest, network.clone()));
        });
        while !changer.is_finished() {
            probe::send(&guest, 1000, NEAR);
        }
    });
    assert!(host.in_namespace("nft list table ip spy").contains("counter packets 0 "));
}

fn reach_number(host: &Host, guest: &Guest) -> String {
    let address = guest.address;
    host.in_namespace(&format!(
        "nft list map inet brood-net reach_numbers | grep -o '{address} : 0x[0-9a-f]*'"
    ))
}

#[test]
#[ignore = "takes root"]
fn names_open_and_close_addresses_without_a_new_reach() {
    let host = Host::start(program());
    let guest = host.attach("a");
    let learn = |name: &str, addresses: &[Ipv4Addr]| {
        let names = addresses.iter().map(|&address| Learned { name: name.into(), address }).collect();
        host.change(&Request::Remind { id: guest.id.clone(), names });
    };
    let reached = || [NEAR, FAR].map(|to| reaches(&guest, 1000, to));
    host.set_policy(&guest, policy(&["a.test", "198.51.100.1"], &["b.test"]));
    let number = reach_number(&host, &guest);
    assert_eq!(reached(), [false, true]);

    learn("a.test", &[NEAR]);
    assert_eq!(reached(), [true, true]);
    learn("b.test", &[FAR]);
    assert_eq!(reached(), [true, false]);
    // These push the first address out.
    let others = (0..1024).map(|index| Ipv4Addr::from_bits(Ipv4Addr::new(11, 0, 0, 0).to_bits() + index));
    learn("a.test", &Vec::from_iter(others));
    assert_eq!(reached(), [false, false]);
    assert_eq!(reach_number(&host, &guest), number);
}

#[test]
#[ignore = "takes root"]
fn a_restart_gives_a_reach_a_new_number_and_removes_a_stale_one() {
    let mut host = Host::start(program());
    let [strict, plain] = ["a", "b"].map(|id| host.attach(id));
    host.set_policy(&strict, policy(&["203.0.113.1"], &[]));
    // As if the service had been killed between a change to the table and to the guest's file.
    host.in_namespace("mkdir /run/earlier && cp /run/brood/net/tap* /run/earlier");
    host.set_policy(&plain, policy(&["203.0.113.1"], &[]));
    host.in_namespace("cp /run/earlier/* /run/brood/net");
    for _ in 0..2 {
        let number = reach_number(&host, &strict);
        host.restart(program());
        // The answer shows that the new process has loaded the table.
        host.set_policy(&plain, policy(&[], &[]));
        assert_ne!(reach_number(&host, &strict), number);
        assert_eq!([NEAR, FAR].map(|to| reaches(&strict, 1000, to)), [true, false]);
        assert!(reaches(&plain, 1000, FAR));
    }
}

#[test]
#[ignore = "takes root"]
fn a_restart_gives_no_private_network_a_number_that_any_had_before_it() {
    let mut host = Host::start(program());
    let guests = ["a", "b"].map(|id| host.attach(id));
    // A restart numbers them in the order of their taps, which is the other way round.
    for guest in guests.iter().rev() {
        host.change(&Request::Join { id: guest.id.clone(), network: guest.id.clone(), aliases: Vec::new() });
    }
    let numbers = |host: &Host| {
        let listed = host.in_namespace("nft list map inet brood-net networks | grep -o ' : 0x[0-9a-f]*'");
        BTreeSet::from_iter(listed.lines().map(String::from))
    };
    for _ in 0..2 {
        let before = numbers(&host);
        host.restart(program());
        // The answer shows that the new process has loaded the table.
        host.set_policy(&guests[0], policy(&[], &[]));
        let after = numbers(&host);
        assert_eq!(after.len(), 2);
        assert!(after.is_disjoint(&before), "{before:?} became {after:?}");
    }
}

/// How many more connections it can open, up to 10.
fn room(guest: &Guest, first_port: u16) -> usize {
    (first_port..first_port + 10).take_while(|&port| reaches(guest, port, NEAR)).count()
}

#[test]
#[ignore = "takes root"]
fn each_guest_has_its_own_limit_and_count() {
    let mut host = Host::start(program());
    let limit = |connections| Network { connections, ..policy(&[], &[]) };
    let guests = ["a", "b", "c"].map(|id| host.attach(id));
    for (guest, connections) in guests.iter().zip([1, 17, 1]) {
        host.set_policy(guest, limit(Some(connections)));
    }
    assert_eq!(guests.each_ref().map(|guest| room(guest, 1000)), [1, 10, 1]);
    host.set_policy(&guests[0], limit(Some(3)));
    host.set_policy(&guests[2], limit(None));
    assert_eq!(guests.each_ref().map(|guest| room(guest, 2000)), [3, 7, 10]);

    // The rules that `nft` loads are those that netlink added, and the counts last.
    let rules = "nft list chain inet brood-net limits3";
    let added = host.in_namespace(rules);
    host.restart(program());
    host.set_policy(&guests[2], limit(Some(3)));
    assert_eq!(host.in_namespace(rules), added);
    assert_eq!(guests.each_ref().map(|guest| room(guest, 3000)), [0, 0, 3]);
}

#[test]
#[ignore = "takes root"]
fn the_largest_policies_fit_and_come_back_after_a_flush() {
    let host = Host::start(program());
    let guest = host.attach("a");
    let ranges =
        |length| (0..255).map(move |index| format!("{}.{}.0.0/{length}", 11 + index % 64, index / 64 * 50));
    let large = |allowed: Ipv4Addr| Network {
        allow: ranges(17).chain([allowed.to_string()]).collect(),
        deny: ranges(29).collect(),
        ..policy(&[], &[])
    };
    let handle = || host.in_namespace("nft -a -t list ruleset | grep ^table || true");
    let first_handle = handle();
    for _ in 0..5 {
        host.set_policy(&guest, large(FAR));
        host.set_policy(&guest, large(NEAR));
    }
    assert_eq!(handle(), first_handle, "our own changes were taken for damage");

    host.in_namespace("nft flush ruleset");
    until(|| !handle().is_empty());
    assert_eq!([NEAR, FAR].map(|to| reaches(&guest, 1000, to)), [true, false]);
    host.set_policy(&guest, large(FAR));
    assert_eq!([NEAR, FAR].map(|to| reaches(&guest, 1000, to)), [false, true]);
}

#[test]
#[ignore = "takes root"]
fn a_closed_tap_is_noticed_unasked_and_leaves_nothing_in_the_filter() {
    let host = Host::start(program());
    let [member, other] = ["a", "b"].map(|id| host.attach(id));
    for guest in [&member, &other] {
        host.change(&Request::Join { id: guest.id.clone(), network: "x".into(), aliases: Vec::new() });
    }
    host.set_policy(&member, Network { connections: Some(5), ..policy(&["203.0.113.1"], &[]) });
    probe::send(&member, 1000, other.address);
    assert_eq!(probe::receive(&other)[12..16], member.address.octets());

    let address = member.address.to_string();
    drop(member);
    until(|| {
        let left = host.in_namespace("nft list ruleset | grep -v 'ip daddr'; cat /proc/net/nf_conntrack");
        !left.contains(&address) && !left.contains("203.0.113.1")
    });
}
