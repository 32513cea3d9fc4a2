//! How web requests from outside reach the ports of a sandbox that an E2B client made.

use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// In a mask, this stands for the port that a request is for.
const PORT_PLACEHOLDER: &str = "${PORT}";
const MAX_MASK_BYTES: usize = 255;
const MAX_HTTPS_PORTS: usize = 128;

/// It is part of a sandbox's record, so new fields need defaults.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ingress {
    /// What the guest's servers get as `Host`, in place of the name that the visitor used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host_mask: Option<String>,
    /// The ports whose servers speak TLS.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub https_ports: BTreeSet<u16>,
}

impl Ingress {
    pub fn check(&self) -> Result<(), String> {
        if self.https_ports.len() > MAX_HTTPS_PORTS || self.https_ports.contains(&0) {
            return Err(format!("up to {MAX_HTTPS_PORTS} ports can serve HTTPS, each from 1 to 65535"));
        }
        self.check_mask()
    }

    /// A mask goes into a header, so it may hold only what a host's name or address and a port are made of.
    fn check_mask(&self) -> Result<(), String> {
        let Some(mask) = &self.host_mask else { return Ok(()) };
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._:[]".contains(&byte);
        let is_plain = mask.split(PORT_PLACEHOLDER).all(|part| part.bytes().all(is_allowed));
        if !is_plain || !(1..=MAX_MASK_BYTES).contains(&mask.len()) {
            return Err(format!(
                "the mask for the host must be a name or an address in up to {MAX_MASK_BYTES} bytes of ASCII, with \
                 an optional port, such as localhost:{PORT_PLACEHOLDER}"
            ));
        }
        Ok(())
    }

    /// Returns the `Host` for a request to this port. `None` leaves the visitor's.
    pub fn masked_host(&self, port: u16) -> Option<String> {
        Some(self.host_mask.as_ref()?.replace(PORT_PLACEHOLDER, &port.to_string()))
    }
}
