//! How the protocol names templates and volumes.

use super::errors::unsupported;
use brood_core::Result;
use brood_core::host::keys::Caller;

/// Drops the owner from the name of the caller's own template or volume, because the caller never wrote it.
pub fn short_name<'a>(caller: &Caller, name: &'a str) -> &'a str {
    match name.split_once('@') {
        Some((short, owner)) if caller.tenant() == Some(owner) => short,
        _ => name,
    }
}

/// Drops the tag from a template's name. A template has one version, which the protocol calls `default`.
pub fn untagged(name: &str) -> Result<&str> {
    match name.split_once(':') {
        None => Ok(name),
        Some((name, "default")) => Ok(name),
        Some(_) => Err(unsupported(format_args!("template tags, as in {name:?}"))),
    }
}
