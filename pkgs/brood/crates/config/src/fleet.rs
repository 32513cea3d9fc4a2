//! The fleet that a host belongs to, and the API keys that work on all of it.

use crate::values::checked;
use brood_api::Quotas;
use brood_api::{limits, name};
use serde::{Deserialize, Deserializer};
use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::time::Duration;

const MAX_HOSTS: usize = 4096;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fleet {
    /// This host's, among `hosts`.
    pub name: String,
    /// PEM files, for the sockets named `fleet`. A relative path is a systemd credential.
    pub ca: PathBuf,
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// How long a listing waits for the other hosts.
    #[serde(default = "usual_timeout", deserialize_with = "crate::values::duration")]
    pub timeout: Duration,
    /// By the name that each one's certificate has.
    #[serde(deserialize_with = "hosts")]
    pub hosts: BTreeMap<String, Host>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Host {
    /// The start of its sandboxes' ids.
    #[serde(deserialize_with = "hex::<_, 6>")]
    pub id: String,
    #[serde(deserialize_with = "address")]
    pub address: String,
}

/// An API key that the configuration declares.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeclaredKey {
    /// Of the key's text.
    #[serde(deserialize_with = "hex::<_, 64>")]
    pub sha256: String,
    #[serde(default)]
    pub admin: bool,
    #[serde(default)]
    pub quotas: Quotas,
    /// Whether it gets what an earlier key of its name left.
    #[serde(default)]
    pub take_over: bool,
}

impl Fleet {
    pub fn own_id(&self) -> &str {
        &self.hosts[&self.name].id
    }
}

fn usual_timeout() -> Duration {
    Duration::from_secs(5)
}

pub(crate) fn table<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Fleet>, D::Error> {
    checked(from, |Fleet { name, hosts, .. }: &Fleet| match hosts.contains_key(name) {
        true => Ok(()),
        false => Err(format!("fleet.name is {name:?}, which is not among fleet.hosts")),
    })
}

/// No message repeats the text, which may be a key by mistake.
fn hex<'de, D: Deserializer<'de>, const DIGITS: usize>(from: D) -> Result<String, D::Error> {
    checked(from, |text: &String| {
        let is_hex = text.len() == DIGITS && text.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'));
        is_hex.then_some(()).ok_or_else(|| format!("it must be {DIGITS} lower-case hex digits"))
    })
}

fn address<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    checked(from, |text: &String| {
        let has_port = text.contains(':') && !text.ends_with(']');
        name::registry(text).ok().filter(|_| has_port).map(drop).ok_or(format!("{text:?} is not HOST:PORT"))
    })
}

/// Takes each one's name and value.
fn unique<'a>(what: &str, pairs: impl Iterator<Item = (&'a String, &'a String)>) -> Result<(), String> {
    let mut seen = HashMap::new();
    for (name, value) in pairs {
        if let Some(other) = seen.insert(value, name) {
            return Err(format!("{other} and {name} have the same {what}"));
        }
    }
    Ok(())
}

fn hosts<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<String, Host>, D::Error> {
    let is_label = |name: &str| {
        let is_plain = name.bytes().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == b'-');
        is_plain && name.len() <= 63 && name.starts_with(char::is_alphabetic) && !name.ends_with('-')
    };
    checked(from, |hosts: &BTreeMap<String, Host>| {
        if hosts.len() > MAX_HOSTS {
            return Err(format!("a fleet has at most {MAX_HOSTS} hosts"));
        }
        if let Some(name) = hosts.keys().find(|name| !is_label(name)) {
            return Err(format!(
                "{name:?} is not a host's name: a letter, then up to 62 of a-z, 0-9 and '-'"
            ));
        }
        unique("id", hosts.iter().map(|(name, host)| (name, &host.id)))
    })
}

pub(crate) fn keys<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<String, DeclaredKey>, D::Error> {
    checked(from, |keys: &BTreeMap<String, DeclaredKey>| {
        if keys.len() > limits::MAX_KEYS {
            return Err(format!("a host has at most {} keys", limits::MAX_KEYS));
        }
        keys.keys().try_for_each(|name| limits::name("key", name))?;
        unique("sha256", keys.iter().map(|(name, key)| (name, &key.sha256)))
    })
}

#[test]
fn a_mistake_in_a_fleet_is_named() {
    let parse = |name: &str, other: &str| {
        let text = format!(
            "[fleet]\nname = '{name}'\nca = 'a'\ncertificate = 'b'\nkey = 'c'\n\
             hosts.one = {{ id = '00000a', address = '[::1]:7073' }}\n{other}"
        );
        crate::Config::parse(text.as_bytes()).map(|config| config.fleet.unwrap().own_id().to_owned())
    };
    assert_eq!(parse("one", "").unwrap(), "00000a");
    let key = |name: &str| format!("[keys.{name}]\nsha256 = '{}'\n", "0".repeat(64));
    for (name, other, cause) in [
        ("two", "", "not among fleet.hosts"),
        ("one", "hosts.two = { id = '00000a', address = 'b:1' }", "one and two have the same id"),
        ("one", "hosts.two = { id = '00000A', address = 'b:1' }", "6 lower-case hex digits"),
        ("one", "hosts.two = { id = '00000b', address = 'b' }", "not HOST:PORT"),
        ("one", "hosts.'a b' = { id = '00000b', address = 'b:1' }", "not a host's name"),
        ("one", "[keys.ci]\nsha256 = 'e2b_00'", "line 8: it must be 64"),
        ("one", &key("CI"), "not a key name"),
        ("one", &(key("a") + &key("b")), "a and b have the same sha256"),
    ] {
        let error = parse(name, other).unwrap_err();
        assert!(error.contains(cause) && !error.contains("e2b_"), "{error}");
    }
}
