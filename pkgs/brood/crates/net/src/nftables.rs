//! Changes the guests' table over netlink. A run of `nft` would first read the ruleset, whose size follows the guests.

use crate::elements::Element;
use crate::layout::TABLE;
use crate::netlink::{ACK, APPEND, Attributes, CREATE, NFTABLES, Netlink, attribute, message, nested, text};
use crate::state::POISONED;
use anyhow::{Context, Result};
use rustix::io::Errno;
use std::sync::Mutex;

const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;
const NEW_RULE: u16 = NFTABLES << 8 | 6;
pub const NEW_ELEMENTS: u16 = NFTABLES << 8 | 12;
const GET_ELEMENTS: u16 = NFTABLES << 8 | 13;
pub const DELETE_ELEMENTS: u16 = NFTABLES << 8 | 14;

pub const TABLE_NAME: u16 = 1;
pub const SET_NAME: u16 = 2;
const ELEMENTS: u16 = 3;
const CHAIN_NAME: u16 = 2;
const EXPRESSIONS: u16 = 4;
pub const LIST_ITEM: u16 = 1;
const KEY: u16 = 1;
const DATA: u16 = 2;
pub const VALUE: u16 = 1;
const INET: u8 = 1;

/// For each message. An error quotes its message, and has to fit the buffer that we read into.
const MAX_ELEMENTS: usize = 512;
/// A transaction is one datagram. The largest change to one guest takes under a quarter of this.
const MAX_TRANSACTION: usize = 4 << 20;

/// Takes effect wholly or not at all.
#[derive(Default)]
pub struct Transaction {
    requests: Vec<Request>,
}

struct Request {
    kind: u16,
    flags: u16,
    attributes: Vec<Vec<u8>>,
}

impl Transaction {
    pub fn add(&mut self, elements: &[Element]) {
        self.push_elements(NEW_ELEMENTS, CREATE, elements);
    }

    /// The transaction fails if one is missing.
    pub fn delete(&mut self, elements: &[Element]) {
        let keys = Vec::from_iter(elements.iter().map(|&it| Element { value: None, ..it }));
        self.push_elements(DELETE_ELEMENTS, 0, &keys);
    }

    /// Linux has a request for this only from 6.3 on.
    pub fn delete_if_there(&mut self, elements: &[Element]) {
        self.add(elements);
        self.delete(elements);
    }

    pub fn flush(&mut self, set: &str) {
        let attributes = vec![text(TABLE_NAME, TABLE), text(SET_NAME, set)];
        self.requests.push(Request { kind: DELETE_ELEMENTS, flags: 0, attributes });
    }

    pub fn append_rule(&mut self, chain: &str, expressions: &[Vec<u8>]) {
        let attributes =
            vec![text(TABLE_NAME, TABLE), text(CHAIN_NAME, chain), nested(EXPRESSIONS, expressions)];
        self.requests.push(Request { kind: NEW_RULE, flags: CREATE | APPEND, attributes });
    }

    /// Roughly, in bytes.
    pub fn size(&self) -> usize {
        self.requests.iter().flat_map(|it| &it.attributes).map(Vec::len).sum()
    }

    fn push_elements(&mut self, kind: u16, flags: u16, elements: &[Element]) {
        for of_one_set in elements.chunk_by(|a, b| a.set == b.set) {
            for chunk in of_one_set.chunks(MAX_ELEMENTS) {
                self.requests.push(Request { kind, flags, attributes: element_list(chunk) });
            }
        }
    }

    fn encode(&self) -> Vec<u8> {
        let mut batch = message(BATCH_BEGIN, 0, 0, NFTABLES, &[]);
        for (index, Request { kind, flags, attributes }) in self.requests.iter().enumerate() {
            let ack = if index + 1 == self.requests.len() { ACK } else { 0 };
            batch.extend(message(*kind, flags | ack, INET, 0, attributes));
        }
        batch.extend(message(BATCH_END, 0, 0, NFTABLES, &[]));
        batch
    }
}

/// They are all of one set.
fn element_list(elements: &[Element]) -> Vec<Vec<u8>> {
    let items = Vec::from_iter(elements.iter().map(|element| {
        let mut parts = vec![nested(KEY, &[attribute(VALUE, &element.key.bytes())])];
        parts.extend(element.value.map(|mark| nested(DATA, &[attribute(VALUE, &mark.to_ne_bytes())])));
        nested(LIST_ITEM, &parts)
    }));
    vec![text(TABLE_NAME, TABLE), text(SET_NAME, elements[0].set), nested(ELEMENTS, &items)]
}

/// All threads share one socket, and the watcher knows their changes by its port. It is never closed, since the
/// kernel holds up all other transactions while a closed socket waits for an RCU grace period.
pub struct Nftables {
    socket: Mutex<Netlink>,
    pub port: u32,
}

impl Nftables {
    /// To be called in the namespace.
    pub fn open() -> Result<Self> {
        let socket = Netlink::open()?;
        let port = socket.bind_for_batches(MAX_TRANSACTION).context("cannot set up a socket for nftables")?;
        Ok(Self { socket: Mutex::new(socket), port })
    }

    /// `ENOENT` means that someone has removed the table, or a part of it.
    pub fn commit(&self, transaction: &Transaction) -> rustix::io::Result<()> {
        if transaction.requests.is_empty() {
            return Ok(());
        }
        let batch = transaction.encode();
        self.socket.lock().expect(POISONED).send_batch(&batch)
    }

    pub fn contains(&self, element: Element) -> Result<bool> {
        Ok(self.find(element)?.is_some())
    }

    /// The element with that key, as the kernel has it.
    pub fn find(&self, element: Element) -> Result<Option<Element>> {
        let request = message(GET_ELEMENTS, ACK, INET, 0, &element_list(&[element]));
        let mut value = None;
        let outcome =
            self.socket.lock().expect(POISONED).ask(&request, |it| value = value_in(it.attributes()));
        match outcome {
            Ok(()) => Ok(Some(Element { value, ..element })),
            Err(Errno::NOENT) => Ok(None),
            Err(error) => Err(error).with_context(|| format!("cannot look into the set {}", element.set)),
        }
    }
}

/// Of the first element in the list.
fn value_in(list: Attributes) -> Option<u32> {
    list.get(ELEMENTS)?.get(LIST_ITEM)?.get(DATA)?.array(VALUE).map(u32::from_ne_bytes)
}
