//! The policy in a world of random faults. The world knows only what a daemon would: the actions that
//! it was given and the events that it reported.

use super::tests::{POLICY, seconds};
use super::*;
use fastrand::Rng;
use std::collections::BTreeSet;
use std::time::Duration;

const KEYS: u8 = 4;

#[derive(Clone, Copy)]
struct Vm {
    key: u8,
    tier: Tier,
    /// `None` while it starts.
    born: Option<Time>,
    probed: bool,
    hung_since: Option<Time>,
}

struct World {
    pools: Pools<u8>,
    targets: BTreeMap<u8, Target>,
    vms: BTreeMap<MemberId, Vm>,
    /// Since the daemon last started, as ids are its own.
    spent: BTreeSet<MemberId>,
    requests: usize,
    now: Time,
    random: Rng,
    leases: u32,
    reaps: Vec<Reap>,
}

impl World {
    fn count(&self, counted: impl Fn(&Vm) -> bool) -> usize {
        self.vms.values().filter(|vm| counted(vm)).count()
    }

    fn pick(&mut self, eligible: impl Fn(&Vm) -> bool) -> Option<MemberId> {
        let ids: Vec<_> = self.vms.iter().filter(|(_, vm)| eligible(vm)).map(|(id, _)| *id).collect();
        self.random.choice(ids)
    }

    fn reconcile(&mut self) {
        for action in self.pools.reconcile(self.now) {
            match action {
                Action::Spawn(id, key, tier) => {
                    let vm = Vm { key, tier, born: None, probed: false, hung_since: None };
                    assert!(!self.spent.contains(&id) && self.vms.insert(id, vm).is_none());
                    let share = POLICY.spawn_budget.saturating_sub(self.requests).max(1);
                    assert!(
                        self.count(|vm| vm.born.is_none() && self.pools.status(&vm.key).failures == 0)
                            <= share
                    );
                    assert!(self.count(|vm| vm.born.is_none()) <= POLICY.spawn_budget);
                    assert!(self.count(|vm| vm.born.is_none() && vm.key == key) <= POLICY.spawns_per_pool);
                }
                Action::Probe(id) => self.vms.get_mut(&id).unwrap().probed = true,
                Action::Kill(id, why) => {
                    assert!(
                        self.vms.remove(&id).is_some() && self.spent.insert(id),
                        "{id} was not the pool's"
                    );
                    self.reaps.extend((!self.reaps.contains(&why)).then_some(why));
                }
            }
        }
        self.check();
    }

    fn check(&self) {
        assert!(self.pools.next_wake().is_none_or(|at| at > self.now));
        for (key, target) in &self.targets {
            let reported: Vec<_> = self.pools.ready(key).map(|(id, ..)| id).collect();
            assert_eq!(reported.len(), self.count(|vm| vm.key == *key && vm.born.is_some()));
            for vm in reported.iter().map(|id| self.vms[id]) {
                assert!(target.max_age.is_none_or(|age| self.now < vm.born.unwrap() + age));
                assert!(
                    vm.hung_since
                        .is_none_or(|at| self.now < at + POLICY.probe_interval + POLICY.probe_timeout)
                );
            }
            for tier in TIERS {
                let ready = self.count(|vm| (vm.key, vm.tier) == (*key, tier) && vm.born.is_some());
                assert!(ready <= target.range(tier).1 as usize);
            }
        }
    }

    /// The daemon sleeps no longer than the policy asks.
    fn wait(&mut self, time: Duration) {
        self.now = self.pools.next_wake().into_iter().fold(self.now + time, Time::min);
    }

    /// A spawn or a probe succeeds.
    fn answer(&mut self, id: MemberId) {
        let vm = self.vms.get_mut(&id).unwrap();
        if vm.born.is_none() {
            vm.born = Some(self.now);
            self.pools.handle(Event::Ready(id), self.now);
        } else if vm.hung_since.is_none() && std::mem::take(&mut vm.probed) {
            self.pools.handle(Event::ProbeAnswered(id), self.now);
        }
    }

    fn create(&mut self, key: u8) {
        self.pools.request(&key, self.now);
        for tier in TIERS {
            let Some(id) = self.pools.acquire(&key, tier) else {
                assert_eq!(self.count(|vm| (vm.key, vm.tier) == (key, tier) && vm.born.is_some()), 0);
                continue;
            };
            assert!(self.spent.insert(id), "{id} was leased twice");
            assert!(
                self.vms.remove(&id).is_some_and(|vm| (vm.key, vm.tier) == (key, tier) && vm.born.is_some())
            );
            return self.leases += 1;
        }
    }

    fn configure(&mut self, key: u8) {
        let [hot, parked, max_hot, max_parked] = [3, 3, 6, 6].map(|most| self.random.u32(0..most));
        let [max_age, idle_timeout] =
            [(); 2].map(|()| (self.random.u8(..3) == 0).then(|| seconds(self.random.u64(10..40))));
        self.targets.insert(key, Target { hot, parked, max_hot, max_parked, max_age, idle_timeout });
        self.pools.configure(key, self.targets[&key]);
    }

    fn restart_the_daemon(&mut self) {
        self.pools = Pools::new(POLICY, self.random.u64(..));
        self.requests = 0;
        self.spent = BTreeSet::new();
        self.targets.iter().for_each(|(key, target)| self.pools.configure(*key, *target));
        for vm in std::mem::take(&mut self.vms).into_values() {
            let outdated = self.random.bool();
            let id = vm.born.and_then(|born| self.pools.adopt(&vm.key, vm.tier, outdated, born, self.now));
            let vm = Vm { probed: false, hung_since: vm.hung_since.and(Some(self.now)), ..vm };
            self.vms.extend(id.map(|id| (id, vm)));
        }
    }

    fn step(&mut self) {
        let key = self.random.u8(..KEYS);
        let now = self.now;
        match self.random.u8(..200) {
            0 => self.restart_the_daemon(),
            1 => self.pools.roll_over(&key),
            2 => {
                self.targets.remove(&key);
                self.pools.retain(|other| *other != key);
            }
            3..6 => self.configure(key),
            6..12 => {
                self.requests = self.random.usize(..5);
                self.pools.set_requests(self.requests);
            }
            12..18 => self
                .pick(|_| true)
                .into_iter()
                .for_each(|id| self.pools.handle(Event::Failed(id, "fault".into()), now)),
            18..22 => {
                let id = self.pick(|vm| vm.born.is_some() && vm.hung_since.is_none());
                id.into_iter().for_each(|id| self.vms.get_mut(&id).unwrap().hung_since = Some(now));
            }
            // News that comes after its member was leased or killed.
            22..28 => {
                let id = self.spent.last().copied().unwrap_or(0);
                let late = [Event::Ready(id), Event::ProbeAnswered(id), Event::Failed(id, "late".into())];
                self.pools.handle(self.random.choice(late).unwrap(), now);
            }
            28..50 => self.create(key),
            50..90 => {
                let time = Duration::from_millis(self.random.u64(..3000));
                self.wait(time);
            }
            _ => self.pick(|vm| vm.born.is_none() || vm.probed).into_iter().for_each(|id| self.answer(id)),
        }
        self.reconcile();
    }

    /// With no more faults or creates, every pool comes to its minimum, of sound and current members.
    fn converge(&mut self) {
        self.requests = 0;
        self.pools.set_requests(0);
        let end = self.now + seconds(400);
        while self.now < end {
            self.wait(seconds(1));
            self.reconcile();
            while let Some(id) = self.pick(|vm| vm.born.is_none() || (vm.probed && vm.hung_since.is_none())) {
                self.answer(id);
                self.reconcile();
            }
        }
        for (key, target) in &self.targets {
            let minimum = if target.idle_timeout.is_some() { [0, 0] } else { [target.hot, target.parked] };
            let found = TIERS
                .map(|tier| self.count(|vm| (vm.key, vm.tier) == (*key, tier) && vm.hung_since.is_none()));
            assert_eq!(found, minimum.map(|count| count as usize));
            assert!(self.pools.ready(key).all(|(_, _, retiring)| !retiring));
        }
    }
}

#[test]
fn through_200_000_random_steps_the_rules_hold_and_pools_converge() {
    for seed in 0..4 {
        let mut world = World {
            pools: Pools::new(POLICY, seed),
            targets: BTreeMap::new(),
            vms: BTreeMap::new(),
            spent: BTreeSet::new(),
            requests: 0,
            now: Time::ZERO,
            random: Rng::with_seed(seed),
            leases: 0,
            reaps: Vec::new(),
        };
        for _ in 0..10 {
            (0..5000).for_each(|_| world.step());
            world.converge();
        }
        assert!(world.leases > 1000 && world.reaps.len() == 7, "{} leases, {:?}", world.leases, world.reaps);
    }
}
