//! The names of templates and volumes. One that a key makes is `NAME@KEY`, which is all that records whose it is.

use crate::error::{Error, Result};
use brood_api::limits;

pub fn owner_of(name: &str) -> Option<&str> {
    name.split_once('@').map(|(_, owner)| owner)
}

/// Checks a name with or without an owner. `what` says what it names, for the message.
pub fn check_name(what: &str, name: &str) -> Result<()> {
    let without_owner = name.rsplit_once('@').map_or(name, |(own, _)| own);
    limits::name(what, without_owner).map_err(Error::bad_request)?;
    if let Some(owner) = owner_of(name) {
        limits::name("key", owner).map_err(Error::bad_request)?;
    }
    Ok(())
}
