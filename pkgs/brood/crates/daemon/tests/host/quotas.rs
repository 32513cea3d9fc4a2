//! No key uses more than its quotas, or uses up what all share.

use crate::support::{Host, Image};
use brood_api::{ErrorCode, Sandbox};
use serde_json::json;

#[test]
fn quotas_hold_for_concurrent_creates_forks_resumes_and_storage() {
    let host = Host::new();
    let quotas = json!({ "sandboxes": 2, "memory_mib": 1024, "storage_mib": 1500 });
    let ann = host.tenant_with(json!({ "name": "ann", "quotas": quotas }));
    let creates = [(); 4].map(|()| ann.begin("POST /v1/sandboxes", json!({ "template": "base" })));
    let made = creates.into_iter().map(|create| create.answer()).filter(|answer| answer.status == 201);
    let [first, second] = Vec::from_iter(made.map(|answer| answer.json::<Sandbox>().id)).try_into().unwrap();
    ann.fork(&first).fails_with("quota of 2 running sandboxes");

    ann.pause(&first).succeeds();
    for refused in [ann.pause(&second), ann.save(&second, "saved"), ann.create_volume("v", 300)] {
        refused.fails_with("quota of 1500 MiB of storage");
    }
    ann.try_create(json!({ "template": "base", "memory_mib": 1024 }))
        .fails_with("quota of 1024 MiB of memory");
    ann.create("base");
    ann.resume(&first).fails_with("quota of 2 running sandboxes");
}

#[test]
fn quotas_hold_for_builds_and_uploads() {
    let host = Host::empty("");
    let ann = host.tenant_with(json!({ "name": "ann", "quotas": { "memory_mib": 300, "storage_mib": 3 } }));
    let build = |options| ann.upload_and_build("own", Image::with_file("own").archive(), options);
    build(json!({ "memory_mib": 400 })).fails_with("quota of 300 MiB of memory");
    // The image fits, and its snapshot does not.
    host.machine.state().guests_touch_mib = 4;
    build(json!({})).fails_with("quota of 3 MiB of storage");
    assert_eq!(
        ann.send_bytes("POST /v1/uploads", vec![0; 4 << 20]).fails_with("quota").code,
        ErrorCode::OverQuota
    );
}

#[test]
fn a_key_does_not_use_up_the_volumes() {
    let host = Host::empty("");
    let ann = host.tenant("ann");
    ann.create_volume("v0", 16).succeeds();
    // Links stand in for its other creates.
    let volume = |number| host.path(&format!("state/volumes/v{number}@ann.ext4"));
    for number in 1..1024 {
        std::fs::hard_link(volume(0), volume(number)).unwrap();
    }
    ann.create_volume("more", 16).fails_with("quota of 1024 volumes");
    host.tenant("bob").create_volume("first", 16).succeeds();
}

#[test]
fn a_key_does_not_use_up_the_history() {
    let host = Host::with("history = 1");
    let ann = host.tenant("ann");
    let bob = host.tenant("bob").with_header("idempotency-key", "once");
    bob.run("base", "true");
    for _ in 0..2 {
        ann.run("base", "true");
    }
    assert_eq!(bob.try_run("base", "true").status, 409);
}
