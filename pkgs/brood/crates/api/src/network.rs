//! What a sandbox may reach, and the ways in to its ports.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The protocol that a request for a port upgrades to: the connection's own bytes.
pub const PORT_UPGRADE: &str = "tcp";

/// By default a sandbox reaches the internet over IPv4, and nothing else. An entry of a list is an address, a range
/// such as `203.0.113.0/24`, a name such as `example.com`, or `*.example.com` for the names below that.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    /// Without it, nothing is reached and no name resolves.
    pub enabled: bool,
    /// Unless it is empty, only these are reached. `0.0.0.0/0` is the internet. A private range is reached only by
    /// an entry that lies within it, which takes an admin key. Up to 256.
    pub allow: Vec<String>,
    /// Never reached, whatever `allow` says. Up to 256.
    pub deny: Vec<String>,
    /// In each direction.
    pub mbit_per_second: Option<u32>,
    /// Open at once: 1 to 4096, which is the default.
    pub connections: Option<u32>,
}

impl Default for Network {
    fn default() -> Self {
        Self { enabled: true, allow: Vec::new(), deny: Vec::new(), mbit_per_second: None, connections: None }
    }
}

impl Network {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// Sandboxes of one key that give the same name reach each other, on every port.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PrivateNetwork {
    /// Up to 128 letters, digits, `-`, `_` and `.`.
    pub name: String,
    /// The host names under which its members find this sandbox. Up to 16.
    #[serde(default)]
    pub aliases: Vec<String>,
}

/// A TCP port of the host that leads to one of the sandbox's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PublishedPort {
    /// In the sandbox.
    pub port: u16,
    /// By default, or with 0, a free one, which the answer then has.
    #[serde(default)]
    pub host_port: u16,
    /// An IP address of the host. By default `0.0.0.0`.
    pub host_address: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreatePreview {
    /// The server may listen at any of the sandbox's addresses.
    pub port: u16,
    /// How long it works: up to 30 days, and by default an hour.
    pub ttl_ms: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Preview {
    /// With the token in its query.
    pub url: String,
    /// It can also go in the header `Brood-Preview-Token`.
    pub token: String,
    pub expires_at: String,
}
