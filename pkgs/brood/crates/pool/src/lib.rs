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

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

/// Time since any fixed moment.
pub type Time = Duration;
/// Never reused.
pub type MemberId = u64;

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// The most members starting at once on the host.
    pub spawn_budget: usize,
    /// The most members starting at once in one pool.
    pub spawns_per_pool: usize,
    pub probe_interval: Duration,
    pub probe_timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    Hot,
    Parked,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Target {
    pub hot: u32,
    pub parked: u32,
}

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
    Kill(MemberId),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Starting,
    Idle { probe_at: Time },
    Probing { deadline: Time },
}

struct Member {
    id: MemberId,
    tier: Tier,
    phase: Phase,
    /// It serves, but its pool wants another in its place.
    outdated: bool,
}

#[derive(Default)]
struct Pool {
    target: Target,
    /// Oldest first.
    members: Vec<Member>,
    /// Whether a member has become ready since the last failure.
    proven: bool,
    failures: u32,
    retry_at: Option<Time>,
    last_error: Option<String>,
    /// The newest member that it was allowed to spawn. The pool that has waited longest goes next.
    last_spawn: MemberId,
}

pub struct Pools<K> {
    policy: Policy,
    pools: BTreeMap<K, Pool>,
    doomed: Vec<MemberId>,
    last_id: MemberId,
    shut_down: bool,
}

impl Pool {
    fn starting(&self) -> usize {
        self.members.iter().filter(|member| member.phase == Phase::Starting).count()
    }

    /// How many more of the tier's members are `counted` than it should have.
    fn surplus(&self, tier: Tier, counted: impl Fn(&Member) -> bool) -> i64 {
        let target = if tier == Tier::Hot { self.target.hot } else { self.target.parked };
        self.members.iter().map(|member| i64::from(member.tier == tier && counted(member))).sum::<i64>()
            - i64::from(target)
    }

    /// Removes a member that is one too many. An outdated one goes only when another is ready.
    fn prune(&mut self, tier: Tier) -> Option<MemberId> {
        let mut members = self.members.iter();
        let index = if self.surplus(tier, |member| !member.outdated) > 0 {
            // The newest are those still starting, and so the cheapest to lose.
            members.rposition(|member| member.tier == tier && !member.outdated)
        } else if self.surplus(tier, |member| member.phase != Phase::Starting) > 0 {
            members.position(|member| member.tier == tier && member.outdated)
        } else {
            None
        };
        Some(self.members.remove(index?).id)
    }

    fn take_starting(&mut self) -> impl Iterator<Item = MemberId> {
        self.members.extract_if(.., |member| member.phase == Phase::Starting).map(|member| member.id)
    }

    fn fail(&mut self, error: String, now: Time) {
        self.retry_at = Some(now + FIRST_BACKOFF.saturating_mul(1 << self.failures.min(16)).min(MAX_BACKOFF));
        self.failures = self.failures.saturating_add(1);
        (self.proven, self.last_error) = (false, Some(error));
    }

    /// The tier that it may spawn into now. A new or failing pool tries one member at a time, so that
    /// a template that hangs holds little of the budget.
    fn wants(&self, policy: &Policy) -> Option<Tier> {
        let cap = if self.proven { policy.spawns_per_pool } else { 1 };
        let free = self.retry_at.is_none() && self.starting() < cap;
        [Tier::Hot, Tier::Parked]
            .into_iter()
            .find(|tier| free && self.surplus(*tier, |member| !member.outdated) < 0)
    }
}

impl<K: Ord + Clone> Pools<K> {
    pub fn new(policy: Policy) -> Self {
        Self { policy, pools: BTreeMap::new(), doomed: Vec::new(), last_id: 0, shut_down: false }
    }

    /// Creates or resizes a pool, and if that changes it, ends its back-off.
    pub fn configure(&mut self, key: K, target: Target) {
        let pool = self.pools.entry(key).or_default();
        if pool.target != target {
            (pool.target, pool.retry_at) = (target, None);
        }
    }

    pub fn set_policy(&mut self, policy: Policy) {
        self.policy = policy;
    }

    /// Replaces a pool's members one by one, without emptying it.
    pub fn roll_over(&mut self, key: &K) {
        let Some(pool) = self.pools.get_mut(key) else { return };
        self.doomed.extend(pool.take_starting());
        pool.members.iter_mut().for_each(|member| member.outdated = true);
        (pool.proven, pool.failures, pool.retry_at) = (false, 0, None);
    }

    /// Removes the other pools and dooms their members.
    pub fn retain(&mut self, mut keep: impl FnMut(&K) -> bool) {
        for (_, pool) in self.pools.extract_if(.., |key, _| !keep(key)) {
            self.doomed.extend(pool.members.iter().map(|member| member.id));
        }
    }

    /// Takes in a ready member that an earlier daemon made, if its pool still exists.
    pub fn adopt(&mut self, key: &K, tier: Tier, outdated: bool, now: Time) -> Option<MemberId> {
        let pool = self.pools.get_mut(key)?;
        self.last_id += 1;
        let phase = Phase::Idle { probe_at: now + self.policy.probe_interval };
        pool.members.push(Member { id: self.last_id, tier, phase, outdated });
        Some(self.last_id)
    }

    /// Stops refilling and dooms what is starting. Ready members stay, for the next daemon.
    pub fn shut_down(&mut self) {
        self.shut_down = true;
        for pool in self.pools.values_mut() {
            self.doomed.extend(pool.take_starting());
        }
    }

    /// Takes the oldest ready member out for good, preferring one that owes no answer. It never waits.
    pub fn acquire(&mut self, key: &K, tier: Tier) -> Option<MemberId> {
        let members = &mut self.pools.get_mut(key)?.members;
        let ready = members.iter().enumerate().filter(|(_, m)| m.tier == tier && m.phase != Phase::Starting);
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
                (pool.proven, pool.failures, pool.retry_at, pool.last_error) = (true, 0, None, None);
            }
            (Event::ProbeAnswered(_), Phase::Probing { .. }) => pool.members[index].phase = idle,
            (Event::Failed(_, error), _) => {
                pool.members.remove(index);
                pool.fail(error, now);
                self.doomed.push(id);
            }
            _ => {}
        }
    }

    /// Looks before it acts: probe and reap, count, prune, refill.
    pub fn reconcile(&mut self, now: Time) -> Vec<Action<K>> {
        let mut probes = Vec::new();
        for pool in self.pools.values_mut() {
            let overdue =
                |member: &mut Member| matches!(member.phase, Phase::Probing { deadline } if deadline <= now);
            let before = self.doomed.len();
            self.doomed.extend(pool.members.extract_if(.., overdue).map(|member| member.id));
            if self.doomed.len() > before {
                pool.fail(
                    format!("a member did not answer its probe within {:?}", self.policy.probe_timeout),
                    now,
                );
            }
            for tier in [Tier::Hot, Tier::Parked] {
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
        let mut actions: Vec<_> = self.doomed.drain(..).map(Action::Kill).chain(probes).collect();
        let starting: usize = self.pools.values().map(Pool::starting).sum();
        let budget = if self.shut_down { 0 } else { self.policy.spawn_budget.saturating_sub(starting) };
        actions.extend(std::iter::from_fn(|| self.spawn_next()).take(budget));
        actions
    }

    fn spawn_next(&mut self) -> Option<Action<K>> {
        let wanting =
            self.pools.iter_mut().filter_map(|(key, pool)| Some((key, pool.wants(&self.policy)?, pool)));
        let (key, tier, pool) = wanting.min_by_key(|(_, _, pool)| pool.last_spawn)?;
        self.last_id += 1;
        pool.last_spawn = self.last_id;
        pool.members.push(Member { id: self.last_id, tier, phase: Phase::Starting, outdated: false });
        Some(Action::Spawn(self.last_id, key.clone(), tier))
    }

    /// When `reconcile` next has work, if nothing else happens.
    pub fn next_wake(&self) -> Option<Time> {
        let members = self.pools.values().flat_map(|pool| &pool.members);
        let timers = members.filter_map(|member| match member.phase {
            Phase::Starting => None,
            Phase::Idle { probe_at: at } | Phase::Probing { deadline: at } => Some(at),
        });
        timers.chain(self.pools.values().filter_map(|pool| pool.retry_at)).min()
    }

    /// Each ready member, and whether it is outdated.
    pub fn ready(&self, key: &K) -> impl Iterator<Item = (MemberId, Tier, bool)> {
        let members = self.pools.get(key).into_iter().flat_map(|pool| &pool.members);
        members
            .filter(|member| member.phase != Phase::Starting)
            .map(|member| (member.id, member.tier, member.outdated))
    }

    pub fn last_error(&self, key: &K) -> Option<&str> {
        self.pools.get(key)?.last_error.as_deref()
    }
}
