//! How many members a pool wants, between its minimum and its maximum.
//!
//! Each miss adds one. After each shrink interval, half of those that stood unused throughout it go.

use crate::messages::Time;
use crate::settings::{TIERS, Target, Tier};
use std::time::Duration;

#[derive(Default)]
pub struct Demand {
    pub target: Target,
    /// By tier: how many it wants above the minimum, and the fewest that were ready in this interval.
    extra: [u32; 2],
    unused: [u32; 2],
    review_at: Option<Time>,
    /// With an idle timeout, the pool is empty whenever this is `None`.
    last_request: Option<Time>,
}

impl Demand {
    pub fn is_asleep(&self) -> bool {
        self.target.idle_timeout.is_some() && self.last_request.is_none()
    }

    pub fn wanted(&self, tier: Tier) -> u32 {
        let (min, max) = self.target.range(tier);
        if self.is_asleep() { 0 } else { min.saturating_add(self.extra[tier as usize]).min(max) }
    }

    /// A create arrives and finds this many members ready, by tier.
    pub fn request(&mut self, ready: [u32; 2], now: Time) {
        let was_asleep = self.is_asleep();
        self.last_request = Some(now);
        let mut grown = was_asleep && TIERS.iter().any(|tier| self.wanted(*tier) > 0);
        for tier in TIERS {
            let at = tier as usize;
            self.unused[at] = self.unused[at].min(ready[at].saturating_sub(1));
            if ready[at] > 0 {
                break;
            }
            if !grown && self.wanted(tier) < self.target.range(tier).1 {
                self.extra[at] += 1;
                grown = true;
            }
        }
    }

    /// An earlier daemon left this many members in the tier, so demand was at least that.
    pub fn inherit(&mut self, tier: Tier, members: u32, now: Time) {
        let (min, max) = self.target.range(tier);
        self.extra[tier as usize] = members.min(max).saturating_sub(min);
        self.last_request = Some(now);
    }

    pub fn review(&mut self, interval: Duration, now: Time) {
        if self.sleep_at().is_some_and(|at| at <= now) {
            self.last_request = None;
            self.extra = [0; 2];
        }
        if self.review_at.take_if(|at| *at <= now).is_some() {
            for tier in TIERS {
                let at = tier as usize;
                let min = self.target.range(tier).0;
                let unused = self.unused[at].min(self.wanted(tier));
                self.extra[at] = self.wanted(tier).saturating_sub(min).saturating_sub(unused.div_ceil(2));
            }
        }
        if self.review_at.is_none() && self.extra != [0; 2] {
            self.review_at = Some(now + interval);
            self.unused = [u32::MAX; 2];
        }
    }

    fn sleep_at(&self) -> Option<Time> {
        Some(self.last_request? + self.target.idle_timeout?)
    }

    pub fn timers(&self) -> impl Iterator<Item = Time> {
        self.review_at.into_iter().chain(self.sleep_at())
    }
}
