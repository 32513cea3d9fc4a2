//! Warm pool policy, as a pure state machine: events and a clock in, actions out.
//!
//! ```text
//!  Spawn            Ready              acquire
//! ───────▶ starting ─────▶ ready ──────────────────▶ leased, and never heard of again
//!             │            ▲   │ Probe: answered in time, or else
//!      Failed │            └───┤
//!             ▼                ▼
//!        its pool backs off   Kill
//! ```
//!
//! Events only change state. All actions come from [`Pools::reconcile`], so the caller decides when
//! refills happen, such as after a reply has gone out.

mod demand;
mod messages;
mod pool;
mod settings;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

pub use messages::{Action, Event, MemberId, Reap, Shortfall, Status, Time};
pub use settings::{Policy, TIERS, Target, Tier};

use pool::{Member, Phase, Pool};
use std::collections::BTreeMap;

pub struct Pools<K> {
    policy: Policy,
    pools: BTreeMap<K, Pool>,
    doomed: Vec<(MemberId, Reap)>,
    last_id: MemberId,
    requests: usize,
    shut_down: bool,
    random: fastrand::Rng,
}

impl<K: Ord + Clone> Pools<K> {
    /// The seed is for jitter.
    pub fn new(policy: Policy, seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self {
            policy,
            pools: BTreeMap::new(),
            doomed: Vec::new(),
            last_id: 0,
            requests: 0,
            shut_down: false,
            random,
        }
    }

    /// Creates or resizes a pool, and if that changes it, ends its back-off.
    pub fn configure(&mut self, key: K, target: Target) {
        let pool = self.pools.entry(key).or_default();
        if pool.demand.target != target {
            pool.demand.target = target;
            pool.retry_at = None;
        }
    }

    pub fn set_policy(&mut self, policy: Policy) {
        self.policy = policy;
    }

    /// How many creates are starting a VM of their own. Refills give way to them, all but one.
    pub fn set_requests(&mut self, count: usize) {
        self.requests = count;
    }

    /// Replaces a pool's members one by one, without emptying it.
    pub fn roll_over(&mut self, key: &K) {
        let Some(pool) = self.pools.get_mut(key) else { return };
        self.doomed.extend(pool.remove(|member| !member.is_ready(), Reap::Outdated));
        pool.members.iter_mut().for_each(|member| member.retiring = Some(Reap::Outdated));
        pool.proven = false;
        pool.failures = 0;
        pool.retry_at = None;
    }

    /// Removes the other pools and dooms their members.
    pub fn retain(&mut self, mut keep: impl FnMut(&K) -> bool) {
        for (_, mut pool) in self.pools.extract_if(.., |key, _| !keep(key)) {
            self.doomed.extend(pool.remove(|_| true, Reap::Removed));
        }
    }

    /// Takes in a ready member that an earlier daemon made, if its pool still exists.
    pub fn adopt(&mut self, key: &K, tier: Tier, outdated: bool, born: Time, now: Time) -> Option<MemberId> {
        let pool = self.pools.get_mut(key)?;
        self.last_id += 1;
        // At once, or a daemon that keeps restarting would never probe.
        let phase = Phase::Idle { probe_at: now };
        pool.members.push(Member {
            id: self.last_id,
            tier,
            phase,
            born,
            retiring: outdated.then_some(Reap::Outdated),
        });
        pool.demand.inherit(tier, pool.ready(tier), now);
        Some(self.last_id)
    }

    /// Stops refilling and dooms what is starting. Ready members stay, for the next daemon.
    pub fn shut_down(&mut self) {
        self.shut_down = true;
        for pool in self.pools.values_mut() {
            self.doomed.extend(pool.remove(|member| !member.is_ready(), Reap::Removed));
        }
    }

    /// Once for each create, before it acquires.
    pub fn request(&mut self, key: &K, now: Time) {
        if let Some(pool) = self.pools.get_mut(key) {
            pool.demand.request(TIERS.map(|tier| pool.ready(tier)), now);
        }
    }

    /// Takes the oldest ready member out for good, preferring one that owes no answer. It never waits.
    pub fn acquire(&mut self, key: &K, tier: Tier) -> Option<MemberId> {
        let members = &mut self.pools.get_mut(key)?.members;
        let ready = members.iter().enumerate().filter(|(_, member)| member.tier == tier && member.is_ready());
        let (index, _) = ready.min_by_key(|(_, member)| matches!(member.phase, Phase::Probing { .. }))?;
        Some(members.remove(index).id)
    }

    /// An event about a member that has been leased or doomed changes nothing.
    pub fn handle(&mut self, event: Event, now: Time) {
        let (Event::Ready(id) | Event::ProbeAnswered(id) | Event::Failed(id, _)) = event;
        let found = self.pools.values_mut().find_map(|pool| {
            let index = pool.members.iter().position(|member| member.id == id)?;
            Some((pool, index))
        });
        let Some((pool, index)) = found else { return };
        let idle = Phase::Idle { probe_at: now + self.policy.probe_interval };
        match (event, pool.members[index].phase) {
            (Event::Ready(_), Phase::Starting) => {
                pool.members[index].phase = idle;
                pool.members[index].born = now;
                pool.proven = true;
                pool.failures = 0;
                pool.retry_at = None;
                pool.last_error = None;
            }
            (Event::ProbeAnswered(_), Phase::Probing { .. }) => pool.members[index].phase = idle,
            (Event::Failed(_, error), _) => {
                pool.members.remove(index);
                pool.fail(error, now, &mut self.random);
                self.doomed.push((id, Reap::Died));
            }
            _ => {}
        }
    }

    /// Looks before it acts: probe and reap, count, prune, refill.
    pub fn reconcile(&mut self, now: Time) -> Vec<Action<K>> {
        let mut probes = Vec::new();
        for pool in self.pools.values_mut() {
            let overdue =
                |member: &Member| matches!(member.phase, Phase::Probing { deadline } if deadline <= now);
            let silent = pool.remove(overdue, Reap::Unresponsive);
            if !silent.is_empty() {
                let error =
                    format!("a member did not answer its probe within {:?}", self.policy.probe_timeout);
                pool.fail(error, now, &mut self.random);
            }
            self.doomed.extend(silent.into_iter().chain(pool.reap_by_age(now)));
            pool.demand.review(self.policy.shrink_interval, now);
            for tier in TIERS {
                self.doomed.extend(std::iter::from_fn(|| pool.prune(tier)));
            }
            for member in &mut pool.members {
                if matches!(member.phase, Phase::Idle { probe_at } if probe_at <= now) {
                    member.phase = Phase::Probing { deadline: now + self.policy.probe_timeout };
                    probes.push(Action::Probe(member.id));
                }
            }
            pool.retry_at.take_if(|at| *at <= now);
        }
        let mut actions: Vec<_> =
            self.doomed.drain(..).map(|(id, why)| Action::Kill(id, why)).chain(probes).collect();
        actions.extend(std::iter::from_fn(|| self.spawn_next(now)));
        actions
    }

    /// A failing pool's member may hang, so such members never hold the last of the budget, nor the
    /// share that creates leave to sound pools.
    fn may_spawn(&self, is_failing: bool) -> bool {
        let starting = |failing| {
            self.pools
                .values()
                .filter(|pool| (pool.failures > 0) == failing)
                .map(Pool::starting)
                .sum::<usize>()
        };
        let sound = starting(false);
        let failing = starting(true);
        let budget = self.policy.spawn_budget;
        let share = budget.saturating_sub(self.requests).max(1);
        let fits =
            if is_failing { sound + failing < share && failing + 1 < budget.max(2) } else { sound < share };
        fits && sound + failing < budget && !self.shut_down
    }

    fn spawn_next(&mut self, now: Time) -> Option<Action<K>> {
        let allowed = [false, true].map(|is_failing| self.may_spawn(is_failing));
        let eligible = self.pools.iter_mut().filter(|(_, pool)| allowed[usize::from(pool.failures > 0)]);
        let wanting = eligible.filter_map(|(key, pool)| Some((key, pool.wants(&self.policy)?, pool)));
        let (key, tier, pool) = wanting.min_by_key(|(_, _, pool)| pool.last_spawn)?;
        self.last_id += 1;
        pool.last_spawn = self.last_id;
        pool.members.push(Member {
            id: self.last_id,
            tier,
            phase: Phase::Starting,
            born: now,
            retiring: None,
        });
        Some(Action::Spawn(self.last_id, key.clone(), tier))
    }

    /// When `reconcile` next has work, if nothing else happens.
    pub fn next_wake(&self) -> Option<Time> {
        self.pools.values().flat_map(Pool::timers).min()
    }

    /// Each ready member, and whether it is being replaced.
    pub fn ready(&self, key: &K) -> impl Iterator<Item = (MemberId, Tier, bool)> {
        let members = self.pools.get(key).into_iter().flat_map(|pool| &pool.members);
        members
            .filter(|member| member.is_ready())
            .map(|member| (member.id, member.tier, member.retiring.is_some()))
    }

    pub fn status(&self, key: &K) -> Status {
        let Some(pool) = self.pools.get(key) else { return Status::default() };
        let shortfall = match pool.starting() {
            _ if pool.demand.is_asleep() => Some(Shortfall::Asleep),
            _ if TIERS.iter().all(|tier| pool.ready(*tier) >= pool.demand.wanted(*tier)) => None,
            _ if pool.retry_at.is_some() => Some(Shortfall::BackingOff),
            0 if self.requests > 0 => Some(Shortfall::BehindRequests),
            0 => Some(Shortfall::OutOfBudget),
            count => Some(Shortfall::Starting(count)),
        };
        let Pool { failures, retry_at, .. } = *pool;
        Status {
            wanted: TIERS.map(|tier| pool.demand.wanted(tier)),
            shortfall,
            failures,
            retry_at,
            last_error: pool.last_error.clone(),
        }
    }
}
