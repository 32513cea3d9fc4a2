//! The rules that count connections against guests' own limits.
//!
//! `ct count` takes its limit from the rule, and not from a map. So each limit has a rule, which all guests with that
//! limit share. It is added when the limit is first used, and stays until the table is loaded again.

use crate::elements::LIMITED;
use crate::layout::TABLE;
use crate::netlink::{attribute, nested, text};
use crate::nftables::{LIST_ITEM, Transaction, VALUE};

/// The rules are spread over this many chains by the limit's last bits, so that a connection meets few of them.
const CHAINS: u32 = 16;

const NAME: u16 = 1;
const SETTINGS: u16 = 2;
const VERDICT_REGISTER: u32 = 0;
const REGISTER: u32 = 1;

fn chain(limit: u32) -> String {
    format!("limits{}", limit % CHAINS)
}

/// The empty chains, and the rule that leads to them.
pub fn definition() -> String {
    let chains = (0..CHAINS).map(|index| format!("add chain inet {TABLE} {}\n", chain(index)));
    let branches = Vec::from_iter((0..CHAINS).map(|index| format!("{index} : goto {}", chain(index))));
    format!(
        "{}add rule inet {TABLE} own_limit meta mark & {} vmap {{ {} }}\n",
        String::from_iter(chains),
        CHAINS - 1,
        branches.join(", ")
    )
}

/// The rule, for `nft`.
pub fn script(limit: u32) -> String {
    let count = format!("add @{LIMITED} {{ ip saddr ct count over {limit} }}");
    format!("add rule inet {TABLE} {} meta mark {limit} {count} goto refuse\n", chain(limit))
}

/// The same rule, for netlink.
pub fn add(transaction: &mut Transaction, limit: u32) {
    const MARK: u32 = 3;
    const FAMILY: u32 = 15;
    const IPV4: u8 = 2;
    let expressions = [
        load_meta(MARK),
        require(&limit.to_ne_bytes()),
        load_meta(FAMILY),
        require(&[IPV4]),
        load_source_address(),
        require_count_over(limit),
        go_to("refuse"),
    ];
    transaction.append_rule(&chain(limit), &expressions);
}

fn load_meta(key: u32) -> Vec<u8> {
    const DESTINATION: u16 = 1;
    const KEY: u16 = 2;
    expression(LIST_ITEM, "meta", &[number(DESTINATION, REGISTER), number(KEY, key)])
}

fn load_source_address() -> Vec<u8> {
    const DESTINATION: u16 = 1;
    const BASE: u16 = 2;
    const OFFSET: u16 = 3;
    const LENGTH: u16 = 4;
    const IP_HEADER: u32 = 1;
    let settings =
        [number(DESTINATION, REGISTER), number(BASE, IP_HEADER), number(OFFSET, 12), number(LENGTH, 4)];
    expression(LIST_ITEM, "payload", &settings)
}

/// The rule goes on only if the register holds this.
fn require(value: &[u8]) -> Vec<u8> {
    const SOURCE: u16 = 1;
    const OPERATOR: u16 = 2;
    const DATA: u16 = 3;
    const EQUAL: u32 = 0;
    let data = nested(DATA, &[attribute(VALUE, value)]);
    expression(LIST_ITEM, "cmp", &[number(SOURCE, REGISTER), number(OPERATOR, EQUAL), data])
}

/// Counts the connection for the address in the register.
fn require_count_over(limit: u32) -> Vec<u8> {
    const COUNT: u16 = 1;
    const FLAGS: u16 = 2;
    const OVER: u32 = 1;
    const SET: u16 = 1;
    const OPERATION: u16 = 3;
    const KEY_SOURCE: u16 = 4;
    const FOR_EACH_ELEMENT: u16 = 7;
    const ADD: u32 = 0;
    let count = expression(FOR_EACH_ELEMENT, "connlimit", &[number(COUNT, limit), number(FLAGS, OVER)]);
    let settings = [text(SET, LIMITED), number(OPERATION, ADD), number(KEY_SOURCE, REGISTER), count];
    expression(LIST_ITEM, "dynset", &settings)
}

fn go_to(chain: &str) -> Vec<u8> {
    const DESTINATION: u16 = 1;
    const DATA: u16 = 2;
    const VERDICT: u16 = 2;
    const CODE: u16 = 1;
    const CHAIN: u16 = 2;
    const GOTO: i32 = -4;
    let verdict = nested(VERDICT, &[number(CODE, GOTO.cast_unsigned()), text(CHAIN, chain)]);
    expression(LIST_ITEM, "immediate", &[number(DESTINATION, VERDICT_REGISTER), nested(DATA, &[verdict])])
}

fn expression(kind: u16, name: &str, settings: &[Vec<u8>]) -> Vec<u8> {
    nested(kind, &[text(NAME, name), nested(SETTINGS, settings)])
}

fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}
