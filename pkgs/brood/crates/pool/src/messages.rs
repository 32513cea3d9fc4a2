//! What the caller tells the pools, and what they tell the caller.

use crate::settings::Tier;
use std::time::Duration;

/// Time since any fixed moment.
pub type Time = Duration;

/// Never reused.
pub type MemberId = u64;

#[derive(Clone, Debug)]
pub enum Event {
    Ready(MemberId),
    ProbeAnswered(MemberId),
    /// It could not start, or it died.
    Failed(MemberId, String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action<K> {
    Spawn(MemberId, K, Tier),
    Probe(MemberId),
    /// Also for a member that is still starting.
    Kill(MemberId, Reap),
}

/// Why a member goes without having been leased.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reap {
    Died,
    Unresponsive,
    Aged,
    Outdated,
    Surplus,
    Idle,
    Removed,
}

/// Why a pool has fewer members than its minimum, or than it wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortfall {
    Asleep,
    BackingOff,
    Starting(usize),
    BehindRequests,
    OutOfBudget,
}

#[derive(Default)]
pub struct Status {
    /// By tier.
    pub wanted: [u32; 2],
    pub shortfall: Option<Shortfall>,
    /// Since the last success.
    pub failures: u32,
    pub retry_at: Option<Time>,
    pub last_error: Option<String>,
}
