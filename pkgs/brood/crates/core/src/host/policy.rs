//! Questions about a network policy. `brood-net` enforces its filter, and the worker its bandwidth.

use crate::error::{Error, Result};
use crate::refuse;
use brood_api::Network;
use brood_api::policy::Policy;
use std::num::NonZeroU64;

/// Whether `brood-net` must hear of a change from one to the other.
pub fn filters_differ(a: &Network, b: &Network) -> bool {
    a.enabled != b.enabled || a.allow != b.allow || a.deny != b.deny || a.connections != b.connections
}

pub fn bytes_per_second(network: &Network) -> Option<NonZeroU64> {
    NonZeroU64::new(u64::from(network.mbit_per_second?) * 125_000)
}

/// Checks that a policy is well-formed. Without `is_admin`, it may open no more of the private ranges than `granted` does.
pub fn check(wanted: &Network, granted: &Network, is_admin: bool) -> Result<()> {
    let wanted = Policy::parse(wanted).map_err(Error::bad_request)?;
    let granted = Policy::parse(granted).map_err(Error::bad_request)?;
    if is_admin {
        return Ok(());
    }
    for range in wanted.private_ranges() {
        if !granted.private_ranges().any(|open| open.contains(range)) {
            refuse!(Forbidden, "{range} is a private range, which only an admin key may allow");
        }
    }
    Ok(())
}
