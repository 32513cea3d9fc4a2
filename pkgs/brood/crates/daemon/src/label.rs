//! What the daemon asks a worker to remember, so that the next daemon knows what it is for.
//!
//! All of it is JSON, which earlier and later daemons read too. So a new field has a default, and unknown ones do no harm.

use crate::defaults::Defaults;
use crate::error::refuse;
use brood_api::lenient::{self, Unknown};
use brood_api::{OnTimeout, Sandbox, SandboxState};
use brood_wire::worker::Hello;
use brood_wire::zygote::Shape;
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
    /// When its timeout passes, on the host's monotonic clock, which no change of the date moves.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Duration>,
    /// While it is interrupted, its `wake` is here. So no release wakes it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub wakes_again: bool,
    /// See [`check_supported`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requires: Vec<String>,
    #[serde(skip)]
    pub unknown: Unknown,
}

/// How the warning of an interrupted sandbox begins.
const INTERRUPTED: &str = "it is back at its pause of ";

/// A later release names here each feature without which a sandbox must not run. This one has none of them.
pub fn check_supported(requires: &[String]) -> anyhow::Result<()> {
    if !requires.is_empty() {
        refuse!(Unsupported, "it needs {requires:?}, from a later release of brood");
    }
    Ok(())
}

/// The host's monotonic clock, which outlasts the daemon.
pub fn monotonic_now() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).try_into().unwrap_or_default()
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
    pub fn new(sandbox: Sandbox, purpose: Purpose, image_id: String) -> Self {
        Self {
            sandbox,
            purpose,
            key: None,
            image_id,
            timeout_ms: None,
            saved: None,
            is_public: false,
            deadline: None,
            wakes_again: false,
            requires: Vec::new(),
            unknown: Unknown::default(),
        }
    }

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
        self.deadline = ms.map(|ms| monotonic_now() + Duration::from_millis(ms));
    }

    /// For a sandbox that an earlier release left running, whose record has its timeout only as a date.
    pub fn find_deadline(&mut self) {
        let expiry = self.sandbox.expires_at.as_ref().and_then(|at| humantime::parse_rfc3339(at).ok());
        let time_left = expiry.map(|at| at.duration_since(SystemTime::now()).unwrap_or_default());
        self.deadline = self.deadline.or(time_left.map(|time| monotonic_now() + time));
    }

    /// Until its timeout passes.
    pub fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|at| at.saturating_sub(monotonic_now()))
    }

    /// The same sandbox, paused into these files at that time.
    pub fn paused(&self, saved: String, paused_at: String) -> Self {
        let sandbox = Sandbox {
            state: SandboxState::Paused,
            paused_at: Some(paused_at),
            worker_pid: None,
            address: None,
            expires_at: None,
            ..self.sandbox.clone()
        };
        Self { sandbox, saved: Some(saved), deadline: None, ..self.clone() }
    }

    /// For a paused record of a sandbox that has run on since that pause.
    pub fn interrupted(mut self, why: &str) -> Self {
        let paused_at = self.sandbox.paused_at.as_deref().unwrap_or_default();
        self.sandbox.warning = Some(format!("{INTERRUPTED}{paused_at}, because {why}"));
        self.sandbox.interrupted = true;
        self.wakes_again = std::mem::take(&mut self.sandbox.wake);
        self
    }

    /// Before its saved state is used as if it were the latest.
    pub fn check_uninterrupted(&self) -> anyhow::Result<()> {
        if self.sandbox.interrupted {
            let id = &self.sandbox.id;
            let why = self.sandbox.warning.as_deref().unwrap_or("it has crashed");
            refuse!(
                Paused,
                "the sandbox {id} was interrupted: {why}; `brood resume {id}` resumes it from there"
            );
        }
        Ok(())
    }

    pub fn clear_interruption(&mut self) {
        self.sandbox.warning.take_if(|warning| warning.starts_with(INTERRUPTED));
        self.sandbox.interrupted = false;
        self.sandbox.wake |= std::mem::take(&mut self.wakes_again);
    }

    /// A pause is the daemon's to do.
    pub fn worker_timeout(&self) -> Option<Duration> {
        self.timeout_ms.filter(|_| self.sandbox.on_timeout == OnTimeout::End).map(Duration::from_millis)
    }

    pub fn label(&self, defaults: &Defaults) -> String {
        Label::Lease(self.clone().into(), defaults.clone().into()).encode()
    }

    pub fn encode(&self) -> String {
        self.unknown.join(self).expect("a record is plain data")
    }

    pub fn decode(json: &[u8]) -> serde_json::Result<Self> {
        let (record, unknown) = Unknown::split(json)?;
        Ok(Self { unknown, ..record })
    }
}

impl Label {
    pub fn encode(&self) -> String {
        serde_json::to_string(self).expect("a label is plain data")
    }

    pub fn of(hello: &Hello) -> Option<Self> {
        lenient::from_slice(hello.label.as_ref()?.as_bytes()).ok()
    }
}
