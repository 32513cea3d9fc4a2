//! One pool: its members, and its back-off.

use crate::demand::Demand;
use crate::messages::{MemberId, Reap, Time};
use crate::settings::{Policy, TIERS, Tier};
use std::time::Duration;

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Starting,
    Idle { probe_at: Time },
    Probing { deadline: Time },
}

pub struct Member {
    pub id: MemberId,
    pub tier: Tier,
    pub phase: Phase,
    /// When it became ready.
    pub born: Time,
    /// It serves, but its pool wants another in its place, for this reason.
    pub retiring: Option<Reap>,
}

impl Member {
    pub fn is_ready(&self) -> bool {
        self.phase != Phase::Starting
    }
}

#[derive(Default)]
pub struct Pool {
    pub demand: Demand,
    /// Oldest first.
    pub members: Vec<Member>,
    /// Whether a member has become ready since the last failure.
    pub proven: bool,
    pub failures: u32,
    pub retry_at: Option<Time>,
    pub last_error: Option<String>,
    /// The newest member that it was allowed to spawn. The pool that has waited longest goes next.
    pub last_spawn: MemberId,
}

impl Pool {
    pub fn count(&self, counted: impl Fn(&Member) -> bool) -> u32 {
        self.members.iter().map(|member| u32::from(counted(member))).sum()
    }

    pub fn ready(&self, tier: Tier) -> u32 {
        self.count(|member| member.tier == tier && member.is_ready())
    }

    pub fn starting(&self) -> usize {
        self.count(|member| !member.is_ready()) as usize
    }

    /// Those of the tier that are here to stay, ready or not.
    fn staying(&self, tier: Tier) -> u32 {
        self.count(|member| member.tier == tier && member.retiring.is_none())
    }

    pub fn remove(&mut self, doomed: impl Fn(&Member) -> bool, why: Reap) -> Vec<(MemberId, Reap)> {
        self.members.extract_if(.., |member| doomed(member)).map(|member| (member.id, why)).collect()
    }

    /// A member's successor starts at nine tenths of the maximum age, so that the pool does not empty.
    fn age_limit(&self, member: &Member) -> Option<Time> {
        let max_age = self.demand.target.max_age.filter(|_| member.is_ready())?;
        Some(member.born + if member.retiring.is_some() { max_age } else { max_age - max_age / 10 })
    }

    pub fn reap_by_age(&mut self, now: Time) -> Vec<(MemberId, Reap)> {
        let mut doomed = Vec::new();
        for index in (0..self.members.len()).rev() {
            while self.age_limit(&self.members[index]).is_some_and(|at| at <= now) {
                if self.members[index].retiring.replace(Reap::Aged).is_some() {
                    doomed.push((self.members.remove(index).id, Reap::Aged));
                    break;
                }
            }
        }
        doomed
    }

    /// Removes a member that is one too many. One that is retiring goes only when another is ready.
    pub fn prune(&mut self, tier: Tier) -> Option<(MemberId, Reap)> {
        let wanted = self.demand.wanted(tier);
        let mut members = self.members.iter().enumerate();
        let (index, member) = if self.staying(tier) > wanted {
            // Those still starting are the cheapest to lose, and after them the newest.
            let staying = members.filter(|(_, member)| member.tier == tier && member.retiring.is_none());
            staying.max_by_key(|(_, member)| !member.is_ready())?
        } else if self.ready(tier) > wanted {
            members.find(|(_, member)| member.tier == tier && member.retiring.is_some())?
        } else {
            return None;
        };
        let why = member.retiring.unwrap_or(if self.demand.is_asleep() { Reap::Idle } else { Reap::Surplus });
        Some((self.members.remove(index).id, why))
    }

    /// The wait is cut by up to a quarter, so that pools that failed together do not retry together.
    pub fn fail(&mut self, error: String, now: Time, random: &mut fastrand::Rng) {
        // Members that fail together are one failure.
        if self.retry_at.is_none_or(|at| at <= now) {
            let wait = FIRST_BACKOFF.saturating_mul(1 << self.failures.min(16)).min(MAX_BACKOFF);
            self.retry_at = Some(now + wait.mul_f64(1.0 - random.f64() / 4.0));
            self.failures = self.failures.saturating_add(1);
        }
        self.proven = false;
        self.last_error = Some(error);
    }

    /// The tier that it may spawn into now. A new or failing pool tries one member at a time, so that
    /// a template that hangs holds little of the budget.
    pub fn wants(&self, policy: &Policy) -> Option<Tier> {
        let cap = if self.proven { policy.spawns_per_pool } else { 1 };
        let free = self.retry_at.is_none() && self.starting() < cap;
        TIERS.into_iter().find(|tier| free && self.staying(*tier) < self.demand.wanted(*tier))
    }

    pub fn timers(&self) -> impl Iterator<Item = Time> {
        let probes = self.members.iter().filter_map(|member| match member.phase {
            Phase::Starting => None,
            Phase::Idle { probe_at: at } | Phase::Probing { deadline: at } => Some(at),
        });
        let ages = self.members.iter().filter_map(|member| self.age_limit(member));
        probes.chain(ages).chain(self.retry_at).chain(self.demand.timers())
    }
}
