//! Forgets guests' counts and rates in the filter, without the cost of running `nft`.

use crate::layout::TABLE;
use crate::netlink::{ACK, CREATE, NFTABLES, Netlink, attribute, message, nested, text};
use crate::rules::METERS;
use anyhow::{Context, Result};
use rustix::io::Errno;
use std::collections::BTreeSet;
use std::net::Ipv4Addr;

const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;
pub const NEW_ELEMENTS: u16 = NFTABLES << 8 | 12;
pub const DELETE_ELEMENTS: u16 = NFTABLES << 8 | 14;
pub const TABLE_NAME: u16 = 1;
pub const SET_NAME: u16 = 2;
const ELEMENTS: u16 = 3;
const ELEMENT: u16 = 1;
const KEY: u16 = 1;
const VALUE: u16 = 1;
const INET: u8 = 1;
/// Keeps a transaction within a socket's default buffer.
const MAX_ADDRESSES: usize = 512;

pub fn forget(addresses: &BTreeSet<Ipv4Addr>) -> Result<()> {
    let element = |it: &Ipv4Addr| nested(ELEMENT, &[nested(KEY, &[attribute(VALUE, &it.octets())])]);
    for elements in Vec::from_iter(addresses.iter().map(element)).chunks(MAX_ADDRESSES) {
        let mut batch = message(BATCH_BEGIN, 0, 0, NFTABLES, &[]);
        for (index, set) in METERS.into_iter().enumerate() {
            let attributes = [text(TABLE_NAME, TABLE), text(SET_NAME, set), nested(ELEMENTS, elements)];
            // Adding first makes it no error if an element is missing.
            batch.extend(message(NEW_ELEMENTS, CREATE, INET, 0, &attributes));
            let flags = if index + 1 == METERS.len() { ACK } else { 0 };
            batch.extend(message(DELETE_ELEMENTS, flags, INET, 0, &attributes));
        }
        batch.extend(message(BATCH_END, 0, 0, NFTABLES, &[]));
        // A failed batch gets several answers, so its socket is not used again.
        match Netlink::open()?.ask(&batch, |_| {}) {
            // Someone has removed the table, and it will come back with empty sets.
            Ok(()) | Err(Errno::NOENT) => {}
            Err(error) => return Err(error).context("cannot clear old guests' counts from the filter"),
        }
    }
    Ok(())
}
