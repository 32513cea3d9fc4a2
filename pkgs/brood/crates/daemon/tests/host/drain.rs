//! Draining a host.

use crate::support::{Host, until_eq};
use brood_api::{Drained, HostState, SandboxState};
use serde_json::{Value, json};

#[test]
fn a_drain_waits_then_pauses_what_it_can_and_outlasts_the_daemon() {
    let host = Host::new();
    let begin_patient_drain = || host.begin("POST /v1/host/drain", json!({ "timeout_ms": 3_600_000 }));
    // No quota keeps a drain from pausing a sandbox.
    let kept = host.tenant_with(json!({ "name": "small", "quotas": { "storage_mib": 1 } })).create("base");
    host.exec(&kept, "write /dev/shm/file before");
    let mut run = host.stream_run("base", "hostname; await /go; echo done");
    let running = run.next_output();

    let patient = begin_patient_drain();
    until_eq(|| host.describe().state, HostState::Draining);
    host.try_create(json!({ "template": "base" })).fails_with("is draining");
    host.fork(&kept).fails_with("is draining");
    host.try_build("other", json!({})).fails_with("is draining");
    assert_eq!(host.exec(&kept, "echo served"), "served");
    assert!(host.end_drain().is_empty());
    patient.answer().fails_with("was cancelled");

    let drained = host.drain();
    assert_eq!(drained.paused, [kept.as_str()]);
    assert_eq!(drained.left[0].id, running);
    assert!(drained.left[0].reason.contains("it ends with its command"));
    let patient = begin_patient_drain();
    let _go = host.begin_exec(&running, "write /go now");
    assert_eq!(run.next_output(), "done");
    drop(run);
    let drained: Drained = patient.answer().json();
    assert_eq!(drained.paused, [kept.as_str()]);
    assert!(drained.left.is_empty());

    host.restart();
    assert_eq!(host.describe().state, HostState::Draining);
    assert!(host.inspect(&kept).drained);
    host.resume(&kept).fails_with("is draining");
    assert_eq!(host.end_drain(), [kept.as_str()]);
    assert_eq!(host.exec(&kept, "cat /dev/shm/file"), "before");
    until_eq(|| host.describe().state, HostState::Ready);
}

#[test]
fn a_reboot_ends_a_drain_and_resumes_only_what_that_paused() {
    let host = Host::new();
    let [drained, paused] = [(); 2].map(|()| host.create("base"));
    host.exec(&drained, "write /dev/shm/file before");
    host.pause(&paused).succeeds();
    assert_eq!(host.drain().paused, [drained.as_str()]);

    host.reboot();
    until_eq(|| host.describe().state, HostState::Ready);
    assert_eq!(host.inspect(&drained).state, SandboxState::Running);
    assert_eq!(host.exec(&drained, "cat /dev/shm/file"), "before");
    assert_eq!(host.inspect(&paused).state, SandboxState::Paused);
}

#[test]
fn e2b_pauses_a_drained_sandbox_for_good() {
    let host = Host::new();
    let ann = host.tenant("ann");
    let created: Value = ann.send("POST /sandboxes", json!({ "templateID": "base" })).json();
    let id = created["sandboxID"].as_str().unwrap();
    assert_eq!(host.drain().paused, [id]);
    let statuses = [(); 2].map(|()| ann.send(&format!("POST /sandboxes/{id}/pause"), json!({})).status);
    assert_eq!(statuses, [204, 409]);
    assert!(host.end_drain().is_empty());
    assert_eq!(host.inspect(id).state, SandboxState::Paused);
}

#[test]
fn a_request_for_another_host_is_not_carried_out() {
    let host = Host::new();
    let admin = host.tenant_with(json!({ "name": "root", "admin": true }));
    let refusal = admin.with_header("brood-host", "far").send("POST /v1/host/drain", json!({}));
    refusal.fails_with("no gateway");
    assert_eq!(refusal.status, 400);
    until_eq(|| host.describe().state, HostState::Ready);
}
