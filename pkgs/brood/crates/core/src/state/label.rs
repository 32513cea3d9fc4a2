//! What the daemon asks a worker to remember, so that the next daemon knows what the worker is for.
//!
//! It is JSON, which earlier and later daemons read too. So a new field has a default, and unknown ones do no harm.

use super::defaults::Defaults;
use super::record::Record;
use brood_api::lenient;
use brood_wire::worker::Hello;
use serde::{Deserialize, Serialize};
use std::time::Duration;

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
    /// Stands for the kernel, agent and VMM that the member was made with.
    pub edition: String,
    pub parked: bool,
    /// When it was made, on the host's monotonic clock.
    pub born: Duration,
}

impl Label {
    pub fn encode(&self) -> String {
        serde_json::to_string(self).expect("a label is plain data")
    }

    /// Encodes a [`Label::Lease`] without copying its parts, since every create waits for this.
    pub fn encode_lease(record: &Record, defaults: &Defaults) -> String {
        #[derive(Serialize)]
        enum Borrowed<'a> {
            Lease(&'a Record, &'a Defaults),
        }
        serde_json::to_string(&Borrowed::Lease(record, defaults)).expect("a label is plain data")
    }

    pub fn of(hello: &Hello) -> Option<Self> {
        lenient::from_slice(hello.label.as_ref()?.as_bytes()).ok()
    }
}
