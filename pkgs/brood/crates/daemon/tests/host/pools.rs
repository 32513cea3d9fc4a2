//! The ladder, the pools' sizes, and members that break.

use crate::support::{Host, until, until_eq, until_some};
use brood_api::{Completed, Sandbox, SandboxState, Source};
use serde_json::json;
use std::collections::BTreeSet;

#[test]
fn a_run_takes_a_member_kills_it_and_the_pool_refills() {
    let host = Host::new();
    host.fill_pool("base", json!({ "hot": 4 }));
    let mut others = host.member_ids("base");
    let used = host.run("base", "hostname");
    assert!(others.remove(&used));
    until(|| !host.machine.has_worker(&used));
    let pool = host.full_pool("base");
    assert_eq!((pool.hot, pool.parked, pool.last_error), (4, 0, None));
    assert!(host.member_ids("base").is_superset(&others));
}

#[test]
fn fifty_concurrent_runs_against_a_pool_of_four_succeed() {
    let host = Host::new();
    host.fill_pool("base", json!({ "hot": 4 }));
    let runs = Vec::from_iter((0..50).map(|_| host.begin_run(json!({ "template": "base" }), "hostname")));
    let hostnames = BTreeSet::from_iter(runs.into_iter().map(|run| run.answer().output()));
    assert_eq!(hostnames.len(), 50);
    assert!(host.list().is_empty());
}

#[test]
fn a_create_takes_the_highest_rung_that_is_ready() {
    let host = Host::new();
    for (hot, parked, expected) in [(1, 1, Source::Hot), (0, 1, Source::Parked), (0, 0, Source::Restore)] {
        host.fill_pool("base", json!({ "hot": hot, "parked": parked }));
        assert_eq!(host.create_with(json!({ "template": "base" })).source, expected);
    }
    host.try_create(json!({ "template": "base", "source": "hot" }))
        .fails_with("the rung hot has nothing ready");
}

#[test]
fn a_rebuilt_template_gets_new_members_and_a_removed_one_none() {
    let host = Host::new();
    host.fill_pool("base", json!({ "hot": 1 }));
    let old = host.create("base");
    host.build("base", json!({ "env": { "VERSION": "2" } }));
    host.full_pool("base");
    assert_eq!(host.run_with(json!({ "template": "base", "source": "hot" }), "echo $VERSION"), "2");

    host.ask("DELETE /v1/templates/base").succeeds();
    assert!(host.pools().is_empty());
    until(|| host.names_in("state/snapshots").is_empty());
    assert_eq!(host.exec(&old, "echo $VERSION"), "");
    // A pause would need its root disk.
    assert_eq!(host.names_in("state/images").len(), 1);
}

#[test]
fn a_burst_grows_the_pool_to_its_maximum_and_quiet_shrinks_it() {
    let host = Host::with("shrink_interval = '1h'");
    host.fill_pool("base", json!({ "hot": 1, "max_hot": 2, "max_parked": 2 }));
    // No refill gets ready during the burst, however slowly that arrives.
    let refills = [(); 8].map(|()| host.machine.trap("Label"));
    let creates = [(); 12].map(|()| host.begin("POST /v1/sandboxes", json!({ "template": "base" })));
    assert_eq!(creates.map(|create| create.answer().status), [201; 12]);
    drop(refills);
    let grown = host.full_pool("base");
    assert_eq!((grown.hot, grown.parked, grown.min_hot, grown.why_not_full), (2, 2, 1, None));

    host.restart_with("shrink_interval = '20ms'");
    host.await_pool("base", |pool| pool.hot == 1 && pool.parked == 0);
    host.set_pool("base", json!({ "hot": 3, "max_hot": 2 })).fails_with("below its minimum");
}

#[test]
fn a_pool_scales_to_zero_and_back() {
    let host = Host::new();
    host.build("sleepy", json!({ "memory_mib": 64 }));
    host.set_pool("sleepy", json!({ "hot": 1, "idle_timeout_ms": 3_600_000 })).succeeds();
    let is_asleep = |why: &str| why.contains("scaled to zero until the next create");
    host.await_pool("sleepy", |pool| pool.why_not_full.as_deref().is_some_and(is_asleep));

    let mut events = host.events();
    assert_eq!(host.create_with(json!({ "template": "sleepy" })).source, Source::Restore);
    host.await_pool("sleepy", |pool| pool.hot == 1);
    host.set_pool("sleepy", json!({ "idle_timeout_ms": 1000 })).succeeds();
    let reaped = events.next_event("member_reaped");
    assert_eq!(reaped.template.unwrap(), "sleepy");
    assert_eq!(reaped.cause.unwrap(), "idle");
    host.await_pool("sleepy", |pool| pool.members.is_empty());
    // The one that is left has the size of `base`.
    until_eq(|| host.describe().blank_workers.len(), 1);
}

#[test]
fn a_member_is_replaced_at_its_maximum_age() {
    let host = Host::new();
    let mut events = host.events();
    host.set_pool("base", json!({ "hot": 1, "max_age_ms": 1000 })).succeeds();
    let reaped = events.next_event("member_reaped");
    assert_eq!(reaped.cause.unwrap(), "aged");
    host.set_pool("base", json!({ "max_age_ms": 0 })).succeeds();
    let members = until_some(|| Some(host.member_ids("base")).filter(|members| !members.is_empty()));
    assert!(!members.contains(&reaped.id.unwrap()));
}

#[test]
fn a_death_is_seen_without_a_probe() {
    let host = Host::with("probe_interval = '1h'");
    let member = host.fill_pool("base", json!({ "hot": 1 })).members.remove(0).id;
    let mut events = host.events();
    host.machine.kill(&member);
    let reaped = events.next_event("member_reaped");
    assert_eq!(reaped.id.unwrap(), member);
    assert_eq!(reaped.cause.unwrap(), "died");
}

#[test]
fn dead_and_silent_members_are_replaced_but_a_slow_sandbox_is_spared() {
    let host = Host::with("probe_interval = '20ms'\nprobe_timeout = '200ms'");
    let slow = host.create("base");
    host.machine.freeze(&slow);
    let dead = host.fill_pool("base", json!({ "hot": 2 })).members.remove(0).id;
    host.machine.kill(&dead);
    until(|| !host.machine.has_worker(&dead));
    let probe = host.machine.trap("Probe");
    let silent = probe.wait();
    until(|| !host.machine.has_worker(&silent));
    host.restart_with("");

    assert!(host.full_pool("base").members.iter().all(|member| member.id != dead && member.id != silent));
    assert_eq!(host.inspect(&slow).state, SandboxState::Running);
    host.machine.thaw(&slow);
    assert_eq!(host.exec(&slow, "echo alive"), "alive");
}

#[test]
fn a_member_that_dies_at_its_hand_out_costs_a_create_only_the_next_rung() {
    let host = Host::new();
    host.fill_pool("base", json!({ "hot": 1 }));
    let mut events = host.events();
    let hand_out = host.machine.trap("Lease");
    let create = host.begin("POST /v1/sandboxes", json!({ "template": "base" }));
    host.machine.kill(&hand_out.wait());
    assert_eq!(create.answer().json::<Sandbox>().source, Source::Restore);
    assert_eq!(events.next_event("member_reaped").cause.unwrap(), "died");
}

#[test]
fn a_member_that_hangs_at_its_hand_out_costs_a_create_only_the_next_rung() {
    let host = Host::with("probe_interval = '1h'\nprobe_timeout = '100ms'");
    host.machine.freeze(&host.fill_pool("base", json!({ "hot": 1 })).members[0].id);
    let mut events = host.events();
    assert_eq!(host.create_with(json!({ "template": "base" })).source, Source::Restore);
    assert_eq!(events.next_event("member_reaped").cause.unwrap(), "unresponsive");
}

#[test]
fn a_hot_run_sends_its_command_with_the_lease_unless_it_has_an_idempotency_key() {
    let host = Host::new();
    let request = json!({ "sandbox": { "template": "base" }, "command": { "argv": ["sh", "-c", "hostname"] }, "keep": true });
    for (client, call) in
        [(host.with_header("a", "b"), "LeaseAndStart"), (host.with_header("idempotency-key", "k"), "Lease")]
    {
        let member = host.fill_pool("base", json!({ "hot": 1 })).members[0].id.clone();
        let completed = client.send("POST /v1/run", request.clone()).json::<Completed>();
        assert_eq!(completed.stdout.trim(), member);
        let mut leases = host.machine.calls_to(&member);
        leases.retain(|name| name.starts_with("Lease"));
        assert_eq!(leases, [call]);
    }
}

#[test]
fn the_command_of_a_member_that_hangs_or_dies_unheard_runs_on_the_next_rung() {
    for hangs in [true, false] {
        let host = Host::with("probe_interval = '1h'\nprobe_timeout = '100ms'");
        let member = host.fill_pool("base", json!({ "hot": 1 })).members[0].id.clone();
        let hand_out = host.machine.trap("LeaseAndStart");
        let run = host.begin_run(json!({ "template": "base" }), "hostname");
        assert_eq!(hand_out.wait(), member);
        if !hangs {
            host.machine.kill(&member);
        }
        let completed = run.answer().json::<Completed>();
        assert_eq!((completed.exit.code, completed.stdout.trim() == member), (0, false));
        assert!(!host.machine.has_worker(&member));
    }
}

#[test]
fn a_broken_blank_worker_costs_a_create_nothing() {
    let host = Host::with("probe_interval = '1h'\nprobe_timeout = '100ms'");
    for dies in [true, false] {
        let blank = until_some(|| host.describe().blank_workers.pop()).id;
        host.machine.freeze(&blank);
        if dies {
            host.machine.kill(&blank);
        }
        assert_eq!(host.create_with(json!({ "template": "base", "source": "restore" })).warning, None);
    }
}

#[test]
fn a_host_whose_spawns_fail_says_why_and_recovers() {
    let host = Host::with("blank_workers = 0");
    let cause = "this host has no usable KVM";
    host.machine.state().spawn_failure =
        Some(brood_core::Error::new(brood_api::ErrorCode::KvmUnusable, cause));
    let refusal = host.try_create(json!({ "template": "base" }));
    assert_eq!(refusal.fails_with(cause).code, brood_api::ErrorCode::KvmUnusable);
    assert_eq!(refusal.status, 503);
    host.try_build("other", json!({ "memory_mib": 64 })).fails_with(cause);
    host.set_pool("base", json!({ "hot": 1 })).succeeds();
    host.await_pool("base", |pool| pool.last_error.as_ref().is_some_and(|error| error.contains(cause)));

    host.machine.state().spawn_failure = None;
    host.full_pool("base");
}
