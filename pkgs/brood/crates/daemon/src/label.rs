//! What the daemon asks a worker to remember, so that the next daemon knows what it is for.

use crate::defaults::Defaults;
use brood_proto::api::Sandbox;
use brood_proto::worker::Hello;
use serde::{Deserialize, Serialize};

/// JSON. Later daemons read what this one wrote, so a change needs a new variant or a default.
#[derive(Serialize, Deserialize)]
pub enum Label {
    Member {
        template: String,
        /// The hash of the template's spec.
        spec: String,
        /// What it was made with; see `Pools::declare`.
        edition: String,
        parked: bool,
    },
    /// A sandbox's env lives here alone, never on disk.
    Lease { sandbox: Sandbox, defaults: Defaults, keep: bool },
}

impl Label {
    pub fn encode(&self) -> String {
        serde_json::to_string(self).expect("a label is plain data")
    }

    pub fn of(hello: &Hello) -> Option<Self> {
        serde_json::from_str(hello.label.as_ref()?).ok()
    }
}
