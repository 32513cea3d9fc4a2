//! The names and addresses of the guests' network.

use anyhow::{Context, Result};
use brood_wire::net::GATEWAY;
use brood_wire::zygote::MAX_WORKERS;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;

pub const NAMESPACE: &str = "/run/netns/brood";
pub const STATE_FOLDER: &str = "/run/brood/net";
pub const TABLE: &str = "brood-net";

/// The ends of the veth: `brood0` on the host, and `uplink` in the namespace.
pub const HOST_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 253);
pub const UPLINK_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 254);
/// Of the taps and the veth. It fits jumbo frames, so that the host's own uplink is the narrowest link.
pub const LINK_MTU: u32 = 9216;
/// The filter puts this on a packet between members of one private network, and a routing rule looks for it.
pub const PRIVATE_MARK: u32 = 1;

/// A tap and its guest's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot(pub u32);

impl Slot {
    /// The slack is for taps that are being cleaned.
    pub const COUNT: u32 = MAX_WORKERS + 256;
    const FIRST: u32 = GATEWAY.to_bits() + 1;

    pub fn address(self) -> Ipv4Addr {
        Ipv4Addr::from_bits(Self::FIRST + self.0)
    }

    pub fn of_address(address: Ipv4Addr) -> Option<Self> {
        address.to_bits().checked_sub(Self::FIRST).filter(|&index| index < Self::COUNT).map(Self)
    }

    pub fn name(self) -> String {
        format!("tap{}", self.0)
    }

    pub fn of_name(name: &str) -> Option<Self> {
        name.strip_prefix("tap")?.parse().ok().filter(|&index| index < Self::COUNT).map(Self)
    }
}

pub fn mac(bytes: [u8; 6]) -> String {
    bytes.map(|byte| format!("{byte:02x}")).join(":")
}

/// Sockets, threads and processes that `work` makes stay in the guests' namespace.
pub fn in_namespace<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let enter = |file: &File| move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network));
    let home = File::open("/proc/thread-self/ns/net").context("cannot open the host's network namespace")?;
    File::open(NAMESPACE)
        .and_then(|file| Ok(enter(&file)?))
        .with_context(|| format!("cannot enter {NAMESPACE}; restart brood-net.service, which makes it"))?;
    let outcome = work();
    enter(&home).context("cannot return to the host's network namespace")?;
    outcome
}

/// Of the calling thread's namespace.
pub fn interfaces() -> Result<Vec<String>> {
    let table = std::fs::read("/proc/thread-self/net/dev").context("cannot list network interfaces")?;
    let table = String::from_utf8_lossy(&table);
    Ok(table.lines().filter_map(|line| Some(line.split_once(':')?.0.trim().to_owned())).collect())
}
