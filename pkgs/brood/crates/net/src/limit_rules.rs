//! The rules that count connections against guests' own limits.
//!
//! `ct count` takes its limit from the rule, and not from a map. So each limit has a rule, which all guests with that
//! limit share. It is added when the limit is first used, and stays until the table is loaded again.
//!
//! A rule has no verdict and no `meta`, since adding either makes the kernel check all rules again. So it finds the
//! limit in the connection's mark, and leaves its answer there.

use crate::elements::LIMITED;
use crate::layout::TABLE;
use crate::netlink::{attribute, nested, text};
use crate::nftables::{LIST_ITEM, Transaction, VALUE};

/// The rules are spread over this many chains by the limit's last bits, so that a connection meets few of them.
const CHAINS: u32 = 16;

/// Set in the mark of a connection that is one too many. No limit has this bit.
pub const OVER_LIMIT: u32 = 1 << 16;

const NAME: u16 = 1;
const SETTINGS: u16 = 2;
const REGISTER: u32 = 1;
/// The settings of the expression `ct`, and two of its keys.
const CT_DESTINATION: u16 = 1;
const CT_KEY: u16 = 2;
const CT_DIRECTION: u16 = 3;
const CT_SOURCE: u16 = 4;
const MARK: u32 = 3;
const SOURCE_ADDRESS: u32 = 19;

fn chain(limit: u32) -> String {
    format!("limits{}", limit % CHAINS)
}

/// The empty chains, and the rule that leads to them.
pub fn definition() -> String {
    let chains = (0..CHAINS).map(|index| format!("add chain inet {TABLE} {}\n", chain(index)));
    let branches = Vec::from_iter((0..CHAINS).map(|index| format!("{index} : goto {}", chain(index))));
    format!(
        "{}add rule inet {TABLE} own_limit ct mark & {} vmap {{ {} }}\n",
        String::from_iter(chains),
        CHAINS - 1,
        branches.join(", ")
    )
}

/// The rule, for `nft`.
pub fn script(limit: u32) -> String {
    let count = format!("add @{LIMITED} {{ ct original ip saddr ct count over {limit} }}");
    let chain = chain(limit);
    format!("add rule inet {TABLE} {chain} ct mark {limit} {count} ct mark set ct mark | {OVER_LIMIT}\n")
}

/// The same rule, for netlink.
pub fn add(transaction: &mut Transaction, limit: u32) {
    let expressions = [
        load_mark(),
        require(&limit.to_ne_bytes()),
        load_source_address(),
        require_count_over(limit),
        load_mark(),
        set_bits(OVER_LIMIT),
        store_mark(),
    ];
    transaction.append_rule(&chain(limit), &expressions);
}

fn load_mark() -> Vec<u8> {
    expression(LIST_ITEM, "ct", &[number(CT_DESTINATION, REGISTER), number(CT_KEY, MARK)])
}

fn store_mark() -> Vec<u8> {
    expression(LIST_ITEM, "ct", &[number(CT_SOURCE, REGISTER), number(CT_KEY, MARK)])
}

fn load_source_address() -> Vec<u8> {
    const ORIGINAL: u8 = 0;
    let direction = attribute(CT_DIRECTION, &[ORIGINAL]);
    expression(
        LIST_ITEM,
        "ct",
        &[number(CT_DESTINATION, REGISTER), number(CT_KEY, SOURCE_ADDRESS), direction],
    )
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

fn set_bits(bits: u32) -> Vec<u8> {
    const SOURCE: u16 = 1;
    const DESTINATION: u16 = 2;
    const LENGTH: u16 = 3;
    const AND: u16 = 4;
    const XOR: u16 = 5;
    let operand = |kind, value: u32| nested(kind, &[attribute(VALUE, &value.to_ne_bytes())]);
    let settings = [
        number(SOURCE, REGISTER),
        number(DESTINATION, REGISTER),
        number(LENGTH, 4),
        operand(AND, !bits),
        operand(XOR, bits),
    ];
    expression(LIST_ITEM, "bitwise", &settings)
}

fn expression(kind: u16, name: &str, settings: &[Vec<u8>]) -> Vec<u8> {
    nested(kind, &[text(NAME, name), nested(SETTINGS, settings)])
}

fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}
