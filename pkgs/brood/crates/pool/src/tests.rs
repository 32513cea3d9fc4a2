use super::*;
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use std::collections::BTreeSet;

const POLICY: Policy =
    Policy { spawn_budget: 3, spawns_per_pool: 2, probe_interval: seconds(10), probe_timeout: seconds(2) };

const fn seconds(count: u64) -> Time {
    Time::from_secs(count)
}

fn pools(hot: &[(u8, u32)]) -> Pools<u8> {
    let mut pools = Pools::new(POLICY);
    for &(key, hot) in hot {
        pools.configure(key, Target { hot, parked: 0 });
    }
    pools
}

#[test]
fn the_budget_is_shared_in_turn() {
    let spawn = |(id, key)| Action::Spawn(id, key, Tier::Hot);
    let mut pools = pools(&[(1, 9), (2, 9)]);
    assert_eq!(pools.reconcile(seconds(0)), [(1, 1), (2, 2)].map(spawn));
    pools.handle(Event::Ready(1), seconds(0));
    pools.handle(Event::Ready(2), seconds(0));
    assert_eq!(pools.reconcile(seconds(0)), [(3, 1), (4, 2), (5, 1)].map(spawn));
}

#[test]
fn a_failing_pool_backs_off_alone_and_says_why() {
    let mut pools = pools(&[(1, 1)]);
    let mut now = seconds(0);
    for (id, wait) in (1..).zip([100, 200, 400]) {
        assert_eq!(pools.reconcile(now), [Action::Spawn(id, 1, Tier::Hot)]);
        pools.handle(Event::Failed(id, "no disk".into()), now);
        assert_eq!(pools.reconcile(now), [Action::Kill(id)]);
        assert_eq!(pools.next_wake(), Some(now + Time::from_millis(wait)));
        now += Time::from_millis(wait);
    }
    assert_eq!(pools.last_error(&1), Some("no disk"));
    pools.configure(2, Target { hot: 0, parked: 1 });
    assert_eq!(pools.reconcile(now - Time::from_millis(1)), [Action::Spawn(4, 2, Tier::Parked)]);
}

#[test]
fn silence_kills_a_member_but_not_one_leased_meanwhile() {
    let mut pools = pools(&[(1, 2)]);
    pools.reconcile(seconds(0));
    assert_eq!(pools.acquire(&1, Tier::Hot), None);
    pools.handle(Event::Ready(1), seconds(0));
    pools.reconcile(seconds(0));
    pools.handle(Event::Ready(2), seconds(0));
    assert_eq!(pools.reconcile(seconds(10)), [Action::Probe(1), Action::Probe(2)]);
    assert_eq!(pools.acquire(&1, Tier::Hot), Some(1));
    assert_eq!(pools.reconcile(seconds(12)), [Action::Kill(2)]);
}

#[test]
fn shutdown_kills_refills_in_flight_and_keeps_ready_members() {
    let mut pools = pools(&[(1, 2)]);
    pools.reconcile(seconds(0));
    pools.handle(Event::Ready(1), seconds(0));
    pools.reconcile(seconds(0));
    pools.shut_down();
    pools.handle(Event::Ready(2), seconds(0));
    assert_eq!(pools.reconcile(seconds(0)), [Action::Kill(2)]);
    assert_eq!(pools.ready(&1).collect::<Vec<_>>(), [(1, Tier::Hot, false)]);
}

#[test]
fn an_outdated_member_goes_only_when_its_successor_is_ready() {
    let mut pools = pools(&[(1, 2)]);
    assert_eq!([(); 2].map(|()| pools.adopt(&1, Tier::Hot, false, seconds(0))), [Some(1), Some(2)]);
    pools.roll_over(&1);
    assert_eq!(pools.reconcile(seconds(0)), [Action::Spawn(3, 1, Tier::Hot)]);
    pools.handle(Event::Failed(3, "the new kernel panics".into()), seconds(0));
    assert_eq!(pools.reconcile(seconds(1)), [Action::Kill(3), Action::Spawn(4, 1, Tier::Hot)]);
    pools.handle(Event::Ready(4), seconds(1));
    assert_eq!(pools.reconcile(seconds(1)), [Action::Kill(1), Action::Spawn(5, 1, Tier::Hot)]);
    assert_eq!(pools.ready(&1).collect::<Vec<_>>(), [(2, Tier::Hot, true), (4, Tier::Hot, false)]);
}

/// What a driver would know from the actions alone.
#[derive(Default)]
struct World {
    starting: BTreeMap<MemberId, u8>,
    ready: BTreeSet<MemberId>,
    now: Time,
}

impl World {
    fn reconcile(&mut self, pools: &mut Pools<u8>) {
        for action in pools.reconcile(self.now) {
            match action {
                Action::Spawn(id, key, _) => assert!(self.starting.insert(id, key).is_none()),
                Action::Probe(id) => assert!(self.ready.contains(&id)),
                Action::Kill(id) => assert!(self.starting.remove(&id).is_some() || self.ready.remove(&id)),
            }
        }
        assert!(self.starting.len() <= POLICY.spawn_budget);
        assert!(
            (0..3).all(|key| self.starting.values().filter(|k| **k == key).count() <= POLICY.spawns_per_pool)
        );
        assert!(pools.next_wake().is_none_or(|at| at > self.now));
    }

    fn succeed(&mut self, pools: &mut Pools<u8>) {
        for (id, _) in std::mem::take(&mut self.starting) {
            self.ready.insert(id);
            pools.handle(Event::Ready(id), self.now);
        }
        self.ready.iter().for_each(|id| pools.handle(Event::ProbeAnswered(*id), self.now));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_member_is_leased_twice_and_pools_converge(steps in vec((0..7u8, 0..3u8, 0..4u32), 1..200)) {
        let (mut pools, mut world) = (pools(&[]), World::default());
        for (step, key, size) in steps {
            match step {
                0 => pools.configure(key, Target { hot: size, parked: 3 - size }),
                1 if size == 0 => pools.retain(|other| *other != key),
                1 if size == 1 => pools.roll_over(&key),
                2 => world.succeed(&mut pools),
                3 => pools.handle(Event::Failed(pools.last_id.saturating_sub(size.into()), "fault".into()), world.now),
                4 => world.now += seconds((size * 3).into()),
                _ => {
                    let leased = pools.acquire(&key, if size < 2 { Tier::Hot } else { Tier::Parked });
                    prop_assert!(leased.is_none_or(|id| world.ready.remove(&id)));
                }
            }
            world.reconcile(&mut pools);
        }
        for _ in 0..60 {
            world.succeed(&mut pools);
            world.now += seconds(1);
            world.reconcile(&mut pools);
        }
        prop_assert_eq!(world.ready.len(), 3 * pools.pools.len());
        prop_assert!(pools.pools.values().all(|pool| pool.surplus(Tier::Hot, |member| !member.outdated) == 0));
    }
}
