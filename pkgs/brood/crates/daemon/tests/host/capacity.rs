//! What the host admits, and whose writes wait when its disk runs short.

use crate::support::{Host, until};
use brood_api::ErrorCode;
use serde_json::json;

#[track_caller]
fn assert_create_is_refused(host: &Host, why: &str) {
    let refusal = host.try_create(json!({ "template": "base" }));
    assert_eq!(refusal.fails_with(why).code, ErrorCode::AtCapacity);
    assert_eq!(refusal.status, 429);
    assert_eq!(refusal.headers["retry-after"], "1");
}

#[test]
fn past_the_limit_a_create_is_refused() {
    let host = Host::with("max_sandboxes = 1");
    let first = host.create("base");
    host.try_run("base", "true").fails_with("limit of 1 sandboxes");
    host.remove(&first).succeeds();
    assert_eq!(host.run("base", "echo room"), "room");

    host.set_pool("base", json!({ "hot": 4 })).succeeds();
    host.set_pool("base", json!({ "hot": 1025 })).fails_with("at most 1024 members");
    assert_eq!(host.pool("base").target_hot, 4);
}

#[test]
fn past_the_memory_budget_a_create_is_refused_until_there_is_room() {
    let host = Host::with("memory_reserve_mib = 200");
    host.build("small", json!({ "memory_mib": 64 }));
    host.machine.state().readings.memory_total_mib = 1000;
    let [first, _] = [(); 2].map(|()| host.create("base"));
    host.fill_pool("base", json!({ "hot": 4 }));
    let members = host.member_ids("base");

    assert_create_is_refused(&host, "of 700 MiB are promised");
    assert_eq!(host.member_ids("base"), members);
    assert_eq!(host.run("small", "echo fits"), "fits");
    host.remove(&first).succeeds();
    host.create("base");
}

#[test]
fn memory_that_others_use_counts_too() {
    let host = Host::with("memory_overcommit = 100\nmemory_reserve_mib = 1000");
    host.machine.state().readings.memory_available_mib = 800;
    assert_create_is_refused(&host, "above its memory_reserve_mib");
    host.machine.state().readings.memory_available_mib = 1700;
    assert_eq!(host.run("base", "echo room"), "room");
}

#[test]
fn within_the_disk_reserve_nothing_new_is_made() {
    let host = Host::with("disk_reserve_mib = 1000");
    host.machine.state().readings.disk_free_mib = 999;
    assert_create_is_refused(&host, "disk is full");
    host.try_build("other", json!({})).fails_with("disk is full");
    host.set_pool("base", json!({ "hot": 1 })).succeeds();
    host.await_pool("base", |pool| {
        pool.why_not_full.as_ref().is_some_and(|why| why.contains("disk is full"))
    });
}

#[test]
fn the_room_for_a_shutdown_is_kept() {
    let host = Host::with("disk_reserve_mib = 1000");
    host.machine.state().readings.disk_free_mib = 1600;
    let kept = [(); 2].map(|()| host.create("base"));
    assert_create_is_refused(&host, "for pausing its sandboxes");
    assert_eq!(host.run("base", "echo fits"), "fits");

    assert_eq!(host.drain().paused, kept);
    // The pauses have used that room, which is no reason to leave them paused.
    host.machine.state().readings.disk_free_mib -= 512;
    assert_eq!(host.end_drain(), kept);
}

#[test]
fn a_pause_that_the_disk_has_no_room_for_leaves_the_sandbox_running() {
    let host = Host::with("disk_reserve_mib = 1000");
    let id = host.create("base");
    host.machine.state().readings.disk_free_mib = 1100;
    host.pause(&id).fails_with("disk is full");
    assert_eq!(host.exec(&id, "write /file runs; cat /file"), "runs");
}

#[test]
fn running_disks_count_in_the_quota() {
    let host = Host::new();
    let small = host.tenant_with(json!({ "name": "small", "quotas": { "storage_mib": 20 } }));
    small.create_volume("spare", 16).succeeds();
    let id = small.create("base");
    host.exec(&id, "write /used 40");
    host.machine.state().readings.disk_free_mib -= 40;
    until(|| host.inspect(&id).warning.is_some_and(|warning| warning.contains("over its quota")));
    small.ask("DELETE /v1/volumes/spare").succeeds();
    until(|| host.inspect(&id).warning.is_none());
}
