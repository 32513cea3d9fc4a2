//! Tells the keeper which taps have been closed. A tap loses its carrier when its worker ends.
//!
//! Linux reports lost carriers once a second, and only a hundred at a time. When workers end faster than that, the
//! keeper finds the others by looking.

use crate::layout::Slot;
use crate::netlink::{Message, Netlink};
use crate::state::Shared;
use anyhow::{Context, Result};
use rustix::io::Errno;

const LINK_GROUP: u32 = 1;
/// The size of `struct ifinfomsg`, which starts each message, and the place of the link's flags in the message.
const LINK_HEADER: usize = 16;
const FLAGS_OFFSET: u32 = 24;
const HAS_CARRIER: u32 = libc::IFF_LOWER_UP.cast_unsigned();
const LINK_NAME: u16 = 3;

pub struct Closings(Netlink);

impl Closings {
    /// To be called in the namespace, before the keeper first looks at the taps.
    pub fn new() -> Result<Self> {
        let events = Netlink::open_for_links()?;
        (events.ignore(FLAGS_OFFSET, HAS_CARRIER, HAS_CARRIER).and_then(|()| events.subscribe(LINK_GROUP)))
            .context("cannot listen for changes to the taps")?;
        Ok(Self(events))
    }

    pub fn run(mut self, shared: &Shared) -> Result<()> {
        loop {
            let mut slots = match self.0.receive() {
                Ok(events) => Vec::from_iter(events.filter_map(|event| slot_of(&event))),
                // Events were lost.
                Err(Errno::NOBUFS) => Vec::from_iter((0..Slot::COUNT).map(Slot)),
                Err(error) => return Err(error).context("cannot read changes to the taps"),
            };
            let mut state = shared.lock();
            slots.retain(|slot| state.guests.contains_key(slot));
            if !slots.is_empty() {
                state.doubted.extend(slots);
                shared.for_keeper.notify_one();
            }
        }
    }
}

fn slot_of(event: &Message) -> Option<Slot> {
    Slot::of_name(event.attributes_after(LINK_HEADER).text(LINK_NAME)?)
}
