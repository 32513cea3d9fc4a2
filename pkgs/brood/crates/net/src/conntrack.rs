//! Guests' connections, as the kernel tracks them: once in the namespace, and again on the host.

use crate::layout::Slot;
use crate::netlink::{ACK, Attributes, DUMP, Netlink, attribute, message, nested};
use anyhow::{Context, Result};
use rustix::io::Errno;
use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddrV4};

pub const TCP: u8 = 6;
const IPV4: u8 = 2;
const GET: u16 = 1 << 8 | 1;
const DELETE: u16 = 1 << 8 | 2;

const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const TIMEOUT: u16 = 7;
const FILTER: u16 = 25;
const FILTER_ORIGINAL: u16 = 1;
const BY_SOURCE: u32 = 1;
const BY_DESTINATION: u32 = 2;
const ADDRESSES: u16 = 1;
const SOURCE: u16 = 1;
const DESTINATION: u16 = 2;
const TRANSPORT: u16 = 2;
const PROTOCOL: u16 = 1;
const SOURCE_PORT: u16 = 2;
const DESTINATION_PORT: u16 = 3;

/// A ping's ports are 0.
pub struct Connection {
    pub protocol: u8,
    pub guest: SocketAddrV4,
    pub remote: SocketAddrV4,
    /// Until the kernel forgets it, if no packet comes.
    pub seconds_left: u32,
    /// The guest, as the host sees it.
    masqueraded: SocketAddrV4,
    original: Vec<u8>,
}

impl Connection {
    /// Whether it is between members of a private network. The host never sees those.
    pub fn is_private(&self) -> bool {
        Slot::of_address(*self.remote.ip()).is_some()
    }

    fn parse(entry: Attributes) -> Option<Self> {
        let end = |tuple: Attributes, address, port| {
            let port = tuple.get(TRANSPORT)?.array(port).map_or(0, u16::from_be_bytes);
            Some(SocketAddrV4::new(tuple.get(ADDRESSES)?.array::<4>(address)?.into(), port))
        };
        let original = entry.get(ORIGINAL)?;
        Some(Self {
            protocol: u8::from_be_bytes(original.get(TRANSPORT)?.array(PROTOCOL)?),
            guest: end(original, SOURCE, SOURCE_PORT)?,
            remote: end(original, DESTINATION, DESTINATION_PORT)?,
            seconds_left: entry.array(TIMEOUT).map_or(0, u32::from_be_bytes),
            masqueraded: end(entry.get(REPLY)?, DESTINATION, DESTINATION_PORT)?,
            original: original.0.to_vec(),
        })
    }
}

pub struct Conntrack {
    host: Netlink,
    namespace: Netlink,
}

impl Conntrack {
    /// To be called, and used, in the namespace.
    pub fn new(host: Netlink) -> Result<Self> {
        Ok(Self { host, namespace: Netlink::open()? })
    }

    pub fn all(&mut self) -> Result<Vec<Connection>> {
        self.list(&[], |_| true)
    }

    /// It walks the kernel's whole table, so ask for many guests at once.
    pub fn of_guests(&mut self, guests: &BTreeSet<Ipv4Addr>) -> Result<Vec<Connection>> {
        self.list(&only(guests, SOURCE, BY_SOURCE), |it| guests.contains(it.guest.ip()))
    }

    /// Also those that other members opened to them.
    pub fn of_or_to_guests(&mut self, guests: &BTreeSet<Ipv4Addr>) -> Result<Vec<Connection>> {
        let is_to = |it: &Connection| guests.contains(it.remote.ip());
        if guests.len() > 1 {
            return self.list(&[], |it| guests.contains(it.guest.ip()) || is_to(it));
        }
        let mut found = self.of_guests(guests)?;
        found.extend(self.list(&only(guests, DESTINATION, BY_DESTINATION), is_to)?);
        Ok(found)
    }

    fn list(
        &mut self,
        filter: &[Vec<u8>],
        is_wanted: impl Fn(&Connection) -> bool,
    ) -> Result<Vec<Connection>> {
        let mut found = Vec::new();
        // The kernel would lock and visit each bucket all the same.
        if sysctl("nf_conntrack_count")? == 0 {
            return Ok(found);
        }
        self.namespace
            .ask(&message(GET, DUMP, IPV4, 0, filter), |entry| {
                found.extend(Connection::parse(entry.attributes()).filter(&is_wanted));
            })
            .context("cannot list guests' connections; is the module nf_conntrack_netlink there?")?;
        Ok(found)
    }

    /// The host would otherwise keep an idle one for days. It forgets a ping by itself within seconds.
    pub fn forget_on_host(&mut self, connection: &Connection) -> Result<()> {
        let Connection { protocol, masqueraded: from, remote: to, .. } = connection;
        if to.port() == 0 || connection.is_private() {
            return Ok(());
        }
        let addresses = [attribute(SOURCE, &from.ip().octets()), attribute(DESTINATION, &to.ip().octets())];
        let transport = [
            attribute(PROTOCOL, &[*protocol]),
            attribute(SOURCE_PORT, &from.port().to_be_bytes()),
            attribute(DESTINATION_PORT, &to.port().to_be_bytes()),
        ];
        delete(&mut self.host, &[nested(ADDRESSES, &addresses), nested(TRANSPORT, &transport)])
    }

    /// This frees its port for other guests, so the host's entry has to go first.
    pub fn forget_in_namespace(&mut self, connection: &Connection) -> Result<()> {
        delete(&mut self.namespace, std::slice::from_ref(&connection.original))
    }
}

/// The limit is one for the host and the namespace. The count is that of the calling thread's.
pub fn sysctl(name: &str) -> Result<usize> {
    let path = format!("/proc/sys/net/netfilter/{name}");
    let read = || anyhow::Ok(std::fs::read_to_string(&path)?.trim().parse()?);
    read().with_context(|| format!("cannot read {path}"))
}

/// A filter for a dump. The kernel can pick out one address, but not several.
fn only(guests: &BTreeSet<Ipv4Addr>, end: u16, by: u32) -> Vec<Vec<u8>> {
    guests.first().filter(|_| guests.len() == 1).map_or_else(Vec::new, |guest| {
        vec![
            nested(ORIGINAL, &[nested(ADDRESSES, &[attribute(end, &guest.octets())])]),
            nested(FILTER, &[attribute(FILTER_ORIGINAL, &by.to_ne_bytes())]),
        ]
    })
}

fn delete(netlink: &mut Netlink, tuple: &[Vec<u8>]) -> Result<()> {
    match netlink.ask(&message(DELETE, ACK, IPV4, 0, &[nested(ORIGINAL, tuple)]), |_| {}) {
        Ok(()) | Err(Errno::NOENT) => Ok(()),
        Err(error) => Err(error).context("cannot remove a guest's connection from conntrack"),
    }
}
