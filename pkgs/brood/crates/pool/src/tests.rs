use super::*;

pub const POLICY: Policy = Policy {
    spawn_budget: 3,
    spawns_per_pool: 2,
    probe_interval: seconds(10),
    probe_timeout: seconds(2),
    shrink_interval: seconds(60),
};

pub const fn seconds(count: u64) -> Time {
    Time::from_secs(count)
}

fn pools(hot: &[(u8, u32)]) -> Pools<u8> {
    let mut pools = Pools::new(POLICY, 1);
    for &(key, hot) in hot {
        pools.configure(key, Target { hot, ..Target::default() });
    }
    pools
}

/// Lets every spawn and probe succeed. Returns why members were killed.
fn settle(pools: &mut Pools<u8>, now: Time) -> Vec<Reap> {
    let mut reaps = Vec::new();
    while let actions @ [_, ..] = &pools.reconcile(now)[..] {
        for action in actions {
            match *action {
                Action::Spawn(id, ..) => pools.handle(Event::Ready(id), now),
                Action::Probe(id) => pools.handle(Event::ProbeAnswered(id), now),
                Action::Kill(_, why) => reaps.push(why),
            }
        }
    }
    reaps
}

fn create(pools: &mut Pools<u8>, now: Time) {
    pools.request(&1, now);
    pools.acquire(&1, Tier::Hot).or_else(|| pools.acquire(&1, Tier::Parked));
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
fn refills_give_way_to_requests_but_never_stop() {
    let mut pools = pools(&[(1, 1), (2, 1), (3, 1)]);
    pools.set_requests(50);
    assert_eq!(pools.reconcile(seconds(0)).len(), 1);
    assert_eq!(pools.status(&2).shortfall, Some(Shortfall::BehindRequests));
    pools.set_requests(1);
    assert_eq!(pools.reconcile(seconds(0)).len(), 1);
}

#[test]
fn a_failing_pool_backs_off_alone_with_jitter_and_says_why() {
    let mut pools = pools(&[(1, 1)]);
    let mut now = seconds(0);
    let mut shares = Vec::new();
    for (id, longest) in (1..).zip([100, 200, 400].map(Time::from_millis)) {
        assert_eq!(pools.reconcile(now), [Action::Spawn(id, 1, Tier::Hot)]);
        pools.handle(Event::Failed(id, "no disk".into()), now);
        assert_eq!(pools.reconcile(now), [Action::Kill(id, Reap::Died)]);
        shares.push((pools.next_wake().unwrap() - now).div_duration_f64(longest));
        now = pools.next_wake().unwrap();
    }
    assert!(shares.iter().all(|share| (0.75..=1.0).contains(share)) && shares[0] != shares[1]);
    let Status { shortfall, failures, last_error, .. } = pools.status(&1);
    assert_eq!((shortfall, failures, last_error), (Some(Shortfall::BackingOff), 3, Some("no disk".into())));
    pools.configure(2, Target { parked: 1, ..Target::default() });
    assert_eq!(pools.reconcile(now - Time::from_millis(1)), [Action::Spawn(4, 2, Tier::Parked)]);
}

#[test]
fn members_that_die_together_are_one_failure() {
    let mut pools = pools(&[(1, 10)]);
    settle(&mut pools, seconds(0));
    (1..=10).for_each(|id| pools.handle(Event::Failed(id, "killed".into()), seconds(1)));
    assert!(pools.next_wake() <= Some(Time::from_millis(1100)));
}

#[test]
fn templates_that_hang_cannot_starve_a_sound_one() {
    let mut pools = pools(&[(2, 1), (3, 1), (4, 1)]);
    pools.reconcile(seconds(0));
    (1..=3).for_each(|id| pools.handle(Event::Failed(id, "hung".into()), seconds(0)));
    pools.reconcile(seconds(1));
    pools.set_requests(50);
    pools.configure(1, Target { hot: 1, ..Target::default() });
    assert_eq!(pools.reconcile(seconds(2)), [Action::Spawn(6, 1, Tier::Hot)]);
}

#[test]
fn silence_kills_a_member_but_not_one_leased_meanwhile() {
    let mut pools = pools(&[(1, 2)]);
    assert_eq!(pools.acquire(&1, Tier::Hot), None);
    settle(&mut pools, seconds(0));
    assert_eq!(pools.reconcile(seconds(10)), [Action::Probe(1), Action::Probe(2)]);
    assert_eq!(pools.acquire(&1, Tier::Hot), Some(1));
    assert_eq!(pools.reconcile(seconds(12)), [Action::Kill(2, Reap::Unresponsive)]);
}

#[test]
fn shutdown_kills_refills_in_flight_and_keeps_ready_members() {
    let mut pools = pools(&[(1, 2)]);
    pools.reconcile(seconds(0));
    pools.handle(Event::Ready(1), seconds(0));
    pools.reconcile(seconds(0));
    pools.shut_down();
    pools.handle(Event::Ready(2), seconds(0));
    assert_eq!(pools.reconcile(seconds(0)), [Action::Kill(2, Reap::Removed)]);
    assert_eq!(pools.ready(&1).collect::<Vec<_>>(), [(1, Tier::Hot, false)]);
}

#[test]
fn an_outdated_member_goes_only_when_its_successor_is_ready() {
    let mut pools = pools(&[(1, 2)]);
    settle(&mut pools, seconds(0));
    pools.roll_over(&1);
    assert_eq!(pools.reconcile(seconds(0)), [Action::Spawn(3, 1, Tier::Hot)]);
    pools.handle(Event::Failed(3, "the new kernel panics".into()), seconds(0));
    assert_eq!(pools.reconcile(seconds(1)), [Action::Kill(3, Reap::Died), Action::Spawn(4, 1, Tier::Hot)]);
    pools.handle(Event::Ready(4), seconds(1));
    assert_eq!(
        pools.reconcile(seconds(1)),
        [Action::Kill(1, Reap::Outdated), Action::Spawn(5, 1, Tier::Hot)]
    );
    assert_eq!(pools.ready(&1).collect::<Vec<_>>(), [(2, Tier::Hot, true), (4, Tier::Hot, false)]);
}

#[test]
fn misses_grow_the_tiers_in_order_and_disuse_shrinks_them() {
    let mut pools = pools(&[]);
    pools.configure(1, Target { hot: 1, max_hot: 4, max_parked: 8, ..Target::default() });
    settle(&mut pools, seconds(0));
    for (burst, wanted) in [(1, [1, 0]), (3, [3, 0]), (6, [4, 2]), (99, [4, 8])] {
        (0..burst).for_each(|_| create(&mut pools, seconds(0)));
        settle(&mut pools, seconds(0));
        assert_eq!(pools.status(&1).wanted, wanted);
    }
    for (minute, burst, wanted) in
        [(1, 12, [4, 8]), (2, 0, [4, 8]), (3, 0, [2, 4]), (4, 0, [1, 2]), (5, 0, [1, 1])]
    {
        settle(&mut pools, seconds(minute * 60));
        assert_eq!(pools.status(&1).wanted, wanted, "minute {minute}");
        (0..burst).for_each(|_| create(&mut pools, seconds(minute * 60)));
    }
}

#[test]
fn a_pool_with_an_idle_timeout_fills_on_demand_and_drains() {
    let mut pools = pools(&[]);
    pools.configure(1, Target { hot: 2, idle_timeout: Some(seconds(30)), ..Target::default() });
    assert_eq!((pools.reconcile(seconds(0)), pools.status(&1).shortfall), (vec![], Some(Shortfall::Asleep)));
    create(&mut pools, seconds(5));
    assert_eq!((settle(&mut pools, seconds(34)), pools.ready(&1).count()), (vec![], 2));
    assert_eq!((settle(&mut pools, seconds(35)), pools.next_wake()), (vec![Reap::Idle; 2], None));
}

#[test]
fn an_old_member_is_replaced_beforehand_and_never_outlives_its_age() {
    let mut pools = pools(&[]);
    pools.configure(1, Target { hot: 1, max_age: Some(seconds(5)), ..Target::default() });
    settle(&mut pools, seconds(0));
    assert_eq!(pools.reconcile(Time::from_millis(4500)), [Action::Spawn(2, 1, Tier::Hot)]);
    assert_eq!(pools.ready(&1).count(), 1);
    assert_eq!(pools.reconcile(seconds(5)), [Action::Kill(1, Reap::Aged)]);
}
