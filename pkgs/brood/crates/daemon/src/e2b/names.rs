//! How the protocol names templates and volumes.

use brood_core::host::keys::Caller;
use brood_core::state::names::family_of;

/// Drops the owner from the name of the caller's own template or volume, because the caller never wrote it.
pub fn short_name<'a>(caller: &Caller, name: &'a str) -> &'a str {
    match name.split_once('@') {
        Some((short, owner)) if caller.tenant() == Some(owner) => short,
        _ => name,
    }
}

/// Drops the tag `default`, which is what the protocol calls a template's name without a tag.
pub fn without_default_tag(name: &str) -> &str {
    name.strip_suffix(":default").unwrap_or(name)
}

/// Returns what the protocol calls a template's id, which is the same for all its tags.
pub fn template_id(caller: &Caller, name: &str) -> String {
    family_of(short_name(caller, name))
}

/// Says whether a filter of a listing means this template. One without a tag means all the tags of its name.
pub fn is_meant_by(filter: &str, caller: &Caller, template: &str) -> bool {
    without_default_tag(filter) == short_name(caller, template) || filter == template_id(caller, template)
}
