//! The names of templates and volumes. One that a key makes is `NAME@KEY`, which is all that records whose it is.
//!
//! A template's tag is a template of its own, named `NAME:TAG` or `NAME:TAG@KEY`. All those with one `NAME` and one
//! owner are a family.

use crate::error::{Error, Result};
use crate::refuse;
use brood_api::limits;

/// The tag that a name without one stands for. It is never part of a stored name.
pub const DEFAULT_TAG: &str = "default";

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

/// Checks a template's name, which may have a tag.
pub fn check_template_name(name: &str) -> Result<()> {
    let family = family_of(name);
    check_name("template", &family)?;
    let Some(tag) = tag_of(name) else { return Ok(()) };
    check_tag(tag)?;
    let usual = with_tag(&family, tag);
    if usual != name {
        refuse!(BadRequest, "the template {name:?} is written {usual:?}");
    }
    Ok(())
}

pub fn check_tag(tag: &str) -> Result<()> {
    limits::name("tag", tag).map_err(Error::bad_request)?;
    if is_build_id(tag) {
        refuse!(BadRequest, "the tag {tag:?} could be taken for the id of a build");
    }
    Ok(())
}

/// A build's id has the form of a UUID.
fn is_build_id(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.chars().all(|c| c == '-' || c.is_ascii_hexdigit())
}

/// Finds the tag, whether it comes before the owner or after.
pub fn tag_of(name: &str) -> Option<&str> {
    let (_, rest) = name.split_once(':')?;
    rest.split('@').next()
}

/// Drops a template's tag, and keeps its owner.
pub fn family_of(name: &str) -> String {
    match tag_of(name) {
        Some(tag) => name.replacen(&format!(":{tag}"), "", 1),
        None => name.into(),
    }
}

/// Names the template that is this tag of a family.
pub fn with_tag(family: &str, tag: &str) -> String {
    match family.split_once('@') {
        _ if tag == DEFAULT_TAG => family.into(),
        Some((short, owner)) => format!("{short}:{tag}@{owner}"),
        None => format!("{family}:{tag}"),
    }
}

#[test]
fn a_tag_is_stored_before_the_owner_and_cannot_pass_for_one() {
    for name in ["app:v1@ann", "app@ann:v1"] {
        assert_eq!(with_tag(&family_of(name), tag_of(name).unwrap()), "app:v1@ann");
    }
    assert_eq!(with_tag("app@ann", DEFAULT_TAG), "app@ann");
    for name in ["app", "app:v1.2", "app:v1@ann"] {
        assert_eq!(check_template_name(name), Ok(()));
    }
    let id = "app:00000000-0000-0000-0000-00000000000a";
    for name in [":v1", "app:", "app:a:b", "app:../a", "app:default", "app@ann:v1", "app:a@bob@ann", id] {
        assert!(check_template_name(name).is_err(), "{name}");
    }
}
