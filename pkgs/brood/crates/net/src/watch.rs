//! Puts our tables back when someone else removes or changes them. Until then, guests are cut off.

use crate::elements::METERS;
use crate::forwarding::{self, Routing};
use crate::layout::TABLE;
use crate::netlink::{Message, NFTABLES, Netlink, PORT_OFFSET};
use crate::nftables::{DELETE_ELEMENTS, NEW_ELEMENTS, Nftables, SET_NAME, TABLE_NAME};
use crate::rules::{self, SIGNATURE};
use crate::state::{POISONED, Shared};
use crate::tools::nft;
use anyhow::{Context, Result, ensure};
use rustix::io::Errno;
use std::sync::Mutex;
use std::time::Duration;

const NFTABLES_GROUP: u32 = 7;
const NEW_CHAIN: u16 = NFTABLES << 8 | 3;
/// The last event of each transaction.
const NEW_GENERATION: u16 = NFTABLES << 8 | 15;
const CHAIN_NAME: u16 = 3;
/// After each repair, lest we fight at full speed with a program that removes tables which it does not know.
const PAUSE: Duration = Duration::from_millis(200);
const ROUTING_INTERVAL: Duration = Duration::from_secs(1);

pub struct Watcher {
    events: Netlink,
    transaction: Transaction,
}

#[derive(Default)]
struct Transaction {
    touches_ours: bool,
    is_signed: bool,
}

impl Transaction {
    /// Says whether the event ends a transaction in which someone else changed a table of ours.
    fn hear(&mut self, event: &Message) -> bool {
        let attributes = event.attributes();
        match event.kind {
            NEW_GENERATION => {
                let ended = std::mem::take(self);
                return ended.touches_ours && !ended.is_signed;
            }
            _ if !attributes.has_text(TABLE_NAME, TABLE) => {}
            NEW_CHAIN if attributes.has_text(CHAIN_NAME, SIGNATURE) => self.is_signed = true,
            NEW_ELEMENTS | DELETE_ELEMENTS if METERS.iter().any(|set| attributes.has_text(SET_NAME, set)) => {
            }
            _ => self.touches_ours = true,
        }
        false
    }
}

impl Watcher {
    pub fn on_host() -> Result<Self> {
        Self::listen(Netlink::open()?)
    }

    /// To be called in the namespace. It never hears our changes to elements, so they cannot overflow its queue.
    pub fn in_namespace(nftables: &Nftables) -> Result<Self> {
        let events = Netlink::open()?;
        events.ignore(PORT_OFFSET, u32::MAX, nftables.port).context("cannot filter changes to nftables")?;
        Self::listen(events)
    }

    fn listen(events: Netlink) -> Result<Self> {
        events.subscribe(NFTABLES_GROUP).context("cannot listen for changes to nftables")?;
        Ok(Self { events, transaction: Transaction::default() })
    }

    fn wait_for_damage(&mut self) -> Result<()> {
        loop {
            match self.events.receive() {
                Ok(events) => {
                    if events.filter(|event| self.transaction.hear(event)).count() > 0 {
                        return Ok(());
                    }
                }
                // Events were lost, and any of them could have been about us.
                Err(Errno::NOBUFS) => return Ok(()),
                Err(error) => return Err(error).context("cannot read changes to nftables"),
            }
        }
    }
}

/// What the host's tables were last loaded for. The lock keeps an older reading from being loaded over a newer.
static LOADED: Mutex<Option<Routing>> = Mutex::new(None);

pub fn load_host_tables() -> Result<()> {
    let mut loaded = LOADED.lock().expect(POISONED);
    let routing = Routing::of_host()?;
    nft(&rules::host_tables(&routing)).context("cannot load the tables `brood-net` on the host")?;
    *loaded = Some(routing);
    Ok(())
}

/// Docker, for one, may start after us and turn routing on.
pub fn follow_routing() -> Result<()> {
    loop {
        std::thread::sleep(ROUTING_INTERVAL);
        // Only `prepare` may write sysctls.
        ensure!(
            !forwarding::was_turned_off()?,
            "forwarding was turned off; restarting to turn it on for guests"
        );
        let routing = Some(Routing::of_host()?);
        let has_changed = *LOADED.lock().expect(POISONED) != routing;
        if has_changed {
            load_host_tables()?;
        }
    }
}

pub fn guard_host(mut watcher: Watcher) -> Result<()> {
    loop {
        watcher.wait_for_damage()?;
        // One repair serves for all the events that are queued.
        watcher = Watcher::on_host()?;
        eprintln!("the host's ruleset has changed; loading the tables `brood-net` again");
        load_host_tables()?;
        std::thread::sleep(PAUSE);
    }
}

pub fn guard_namespace(mut watcher: Watcher, shared: &Shared, nftables: &Nftables) -> Result<()> {
    let mut is_whole = true;
    loop {
        if is_whole {
            watcher.wait_for_damage()?;
        }
        eprintln!("the ruleset in the namespace `brood` has changed; loading the guests' filter again");
        let (done, repaired) = std::sync::mpsc::channel::<()>();
        shared.lock().repair = Some(Box::new(move |_| drop(done)));
        shared.for_filter.notify_one();
        // A repair with many policies overflows the queue of events, which must not cause another.
        repaired.iter().for_each(drop);
        watcher = Watcher::in_namespace(nftables)?;
        // The queue that was dropped may have told of a second flush.
        is_whole = nft(&format!("list chain inet {TABLE} forward\n")).is_ok();
        std::thread::sleep(PAUSE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::netlink::{message, messages, text};

    const DELETE_TABLE: u16 = NFTABLES << 8 | 2;

    #[test]
    fn only_another_programs_change_to_our_tables_is_damage() {
        let event = |kind, table, (attribute, name)| {
            message(kind, 0, 0, 0, &[text(TABLE_NAME, table), text(attribute, name)])
        };
        let deleted = event(DELETE_TABLE, TABLE, (9, ""));
        let signed = event(NEW_CHAIN, TABLE, (CHAIN_NAME, SIGNATURE));
        let mut transaction = Transaction::default();
        for (events, is_damage) in [
            ([deleted.clone(), signed].concat(), false),
            (deleted, true),
            (event(DELETE_TABLE, "brood", (9, "")), false),
            (event(NEW_CHAIN, TABLE, (CHAIN_NAME, "other")), true),
            (event(DELETE_ELEMENTS, TABLE, (SET_NAME, "open")), false),
            (event(DELETE_ELEMENTS, TABLE, (SET_NAME, "own_reach")), true),
        ] {
            let bytes = [events, message(NEW_GENERATION, 0, 0, 0, &[])].concat();
            assert_eq!(messages(&bytes).any(|event| transaction.hear(&event)), is_damage);
        }
    }
}
