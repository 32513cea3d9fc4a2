//! What the daemon asks a worker to remember, so that the next daemon knows what it is for.
//!
//! All of it is JSON. Later daemons read what this one wrote, so a change needs a new variant or a default.

use crate::defaults::Defaults;
use brood_proto::api::Sandbox;
use brood_proto::worker::Hello;
use serde::{Deserialize, Serialize};
use std::time::Duration;

#[derive(Serialize, Deserialize)]
pub enum Label {
    Member(Membership),
    /// A sandbox's env lives here alone, never on disk.
    Lease(Box<Record>, Defaults),
}

#[derive(Serialize, Deserialize)]
pub struct Membership {
    pub template: String,
    /// The hash of the template's spec.
    pub spec: String,
    /// What it was made with; see `Pools::declare`.
    pub edition: String,
    pub parked: bool,
    /// On the host's monotonic clock.
    pub born: Duration,
}

/// A sandbox, as the database and its worker's lease file have it too.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub sandbox: Sandbox,
    pub purpose: Purpose,
    pub key: Option<Key>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Purpose {
    /// It outlives the request that created it, and so is in the database from the start.
    Kept,
    /// It ends with its first command's request.
    Run,
    /// It ends with a connection to its pool's socket.
    Connection,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Key {
    pub name: String,
    /// A hash of the request that came with it.
    pub request: String,
}

impl Record {
    pub fn encode(&self) -> String {
        serde_json::to_string(self).expect("a record is plain data")
    }
}

impl Label {
    pub fn encode(&self) -> String {
        serde_json::to_string(self).expect("a label is plain data")
    }

    pub fn of(hello: &Hello) -> Option<Self> {
        serde_json::from_str(hello.label.as_ref()?).ok()
    }
}
