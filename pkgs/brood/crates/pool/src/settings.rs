//! What the host and each pool are configured with.

use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// The most members starting at once on the host. Creates that start a VM come out of it.
    pub spawn_budget: usize,
    /// The most members starting at once in one pool.
    pub spawns_per_pool: usize,
    pub probe_interval: Duration,
    pub probe_timeout: Duration,
    pub shrink_interval: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    Hot,
    Parked,
}

pub const TIERS: [Tier; 2] = [Tier::Hot, Tier::Parked];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Target {
    pub hot: u32,
    pub parked: u32,
    /// A maximum below the minimum is the minimum.
    pub max_hot: u32,
    pub max_parked: u32,
    pub max_age: Option<Duration>,
    /// The pool is empty until a create, and again this long after the last.
    pub idle_timeout: Option<Duration>,
}

impl Target {
    /// The fewest and the most members of a tier.
    pub fn range(&self, tier: Tier) -> (u32, u32) {
        match tier {
            Tier::Hot => (self.hot, self.max_hot.max(self.hot)),
            Tier::Parked => (self.parked, self.max_parked.max(self.parked)),
        }
    }
}
