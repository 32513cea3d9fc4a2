//! What the daemon asks a worker to remember, so that the next daemon knows what it is for.
//!
//! All of it is JSON. Later daemons read what this one wrote, so a change needs a new variant or a default.

use crate::defaults::Defaults;
use brood_proto::api::{OnTimeout, Sandbox};
use brood_proto::worker::Hello;
use brood_proto::zygote::Shape;
use serde::{Deserialize, Serialize};
use std::time::{Duration, SystemTime};

#[derive(Serialize, Deserialize)]
pub enum Label {
    Member(Membership),
    /// A running sandbox's env lives here alone, never on disk.
    Lease(Box<Record>, Box<Defaults>),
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
    /// Its root disk, which it keeps from being removed.
    #[serde(default)]
    pub image_id: String,
    /// The last that it was given, which a resume starts anew.
    pub timeout_ms: Option<u64>,
    /// While it is paused, the name of its files.
    pub saved: Option<String>,
    /// Whether its previews need no token.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_public: bool,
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
    pub fn shape(&self) -> Shape {
        Shape { vcpus: self.sandbox.vcpus, memory_mib: self.sandbox.memory_mib }
    }

    pub fn writes_to_volumes(&self) -> bool {
        self.sandbox.volumes.iter().any(|mount| !mount.read_only)
    }

    /// From now.
    pub fn set_timeout(&mut self, ms: Option<u64>) {
        let expiry =
            |ms| humantime::format_rfc3339_millis(SystemTime::now() + Duration::from_millis(ms)).to_string();
        (self.timeout_ms, self.sandbox.expires_at) = (ms, ms.map(expiry));
    }

    /// A pause is the daemon's to do.
    pub fn worker_timeout(&self) -> Option<Duration> {
        self.timeout_ms.filter(|_| self.sandbox.on_timeout == OnTimeout::End).map(Duration::from_millis)
    }

    pub fn label(&self, defaults: &Defaults) -> String {
        Label::Lease(self.clone().into(), defaults.clone().into()).encode()
    }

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
