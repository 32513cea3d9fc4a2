//! A sandbox's network policy, in E2B's terms.

use crate::e2b::unknown_fields::UnknownFields;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::net::Ipv4Addr;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Egress {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deny_out: Option<Vec<String>>,
    /// These are allowed too, if a name is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns_servers: Option<Vec<Ipv4Addr>>,
}

impl Egress {
    pub fn is_empty(&self) -> bool {
        self.allow_out.iter().chain(&self.deny_out).all(Vec::is_empty)
    }
}

/// The network that a new sandbox asks for.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewNetwork {
    pub allow_public_traffic: Option<bool>,
    #[serde(flatten)]
    pub egress: Egress,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_request_host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub https_ports: Option<BTreeSet<u16>>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

/// A request to replace a sandbox's policy.
#[derive(Deserialize)]
pub struct Update {
    /// The protocol spells this one field in snake case.
    pub allow_internet_access: Option<bool>,
    #[serde(flatten)]
    pub egress: Egress,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

/// The network that a sandbox has.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NetworkDetails {
    pub allow_public_traffic: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_request_host: Option<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub https_ports: BTreeSet<u16>,
    #[serde(flatten)]
    pub egress: Egress,
}
