//! Between the daemon and `brood-net`, on a sequenced-packet socket. A connection carries one frame of
//! `(VERSION, Request)`, and then one `Reply`.

use serde::{Deserialize, Serialize};
use std::net::Ipv4Addr;

pub const VERSION: u32 = 1;
/// Fits two full lists of the longest names.
pub const MAX_PACKET: usize = 160 << 10;

/// Every guest's router and name server.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// Each link has just two ends, so all use the same pair, and no clone has a stale neighbour entry.
pub const GUEST_MAC: [u8; 6] = [2, 0xb0, 0x0d, 0, 0, 2];
pub const TAP_MAC: [u8; 6] = [2, 0xb0, 0x0d, 0, 0, 1];

/// How a guest is to set up its `eth0`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interface {
    pub address: Ipv4Addr,
    pub mtu: u32,
}

/// An address that a guest was given for a name. Programs keep those past any TTL, so it has none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Learned {
    pub name: String,
    pub address: Ipv4Addr,
}

/// What a guest may reach. `brood_api::Network` says what each field means.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Network {
    pub enabled: bool,
    pub allow: Vec<String>,
    pub deny: Vec<String>,
    pub mbit_per_second: Option<u32>,
    pub connections: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// A tap for the worker, under the default policy. It is taken back once its last descriptor has closed.
    Attach { id: String },
    /// Answered once the policy is in force, for open connections too. It fails if the worker has no tap.
    SetPolicy { id: String, network: Network },
    /// The addresses that the guest was given, for as many names as fit a packet.
    Names { id: String },
    /// Gives those to the guest that goes on from its saved memory. Answered like `SetPolicy`.
    Remind { id: String, names: Vec<Learned> },
    /// Makes it a member of a private network until its tap is taken back, and of no other. Answered like `SetPolicy`.
    /// `network` has the owner in it, and is only ever compared. It fails if the network is full.
    Join { id: String, network: String, aliases: Vec<String> },
    /// Counts all its connections, the earlier ones too, against that key. A worker that has ended is no failure.
    /// The first release answers `Failed`, as to any request that it does not know.
    SetOwner { id: String, owner: String },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// Descriptor: the tap. It does not block, has a 12-byte virtio header, and offloads checksums and TCP
    /// segmentation.
    Attached(Interface),
    Done,
    Failed(String),
    Names(Vec<Learned>),
    /// It would be for any other worker too.
    Refused(String),
}
