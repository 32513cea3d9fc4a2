//! A client that hangs up in the middle of a change. The change is made whole all the same.

use crate::support::{Host, mounts, until, until_eq};
use brood_api::SandboxState;
use serde_json::{Value, json};

/// Returns a host on which every call to a worker belongs to the request under test, and a sandbox with some data.
fn host_with_sandbox() -> (Host, String) {
    let host = Host::with("blank_workers = 0");
    let id = host.create("base");
    host.exec(&id, "write /file disk; write /dev/shm/file memory");
    (host, id)
}

/// Hangs up when the request leads to this call, and lets the worker go on once the daemon has noticed.
fn hang_up_at(host: &Host, call: &'static str, route: &str, body: Value) {
    let trap = host.machine.trap(call);
    let request = host.begin(route, body);
    trap.wait();
    request.abandon();
    trap.release();
}

#[track_caller]
fn assert_runs_with_its_data(host: &Host, id: &str) {
    assert_eq!(host.exec(id, "write /other x; cat /file /dev/shm/file"), "disk memory");
}

#[test]
fn a_dropped_pause_still_pauses() {
    let (host, id) = host_with_sandbox();
    for call in ["Save", "Console"] {
        hang_up_at(&host, call, &format!("POST /v1/sandboxes/{id}/pause"), Value::Null);
        host.await_state(&id, SandboxState::Paused);
        host.check_nothing_is_left_over();
        host.resume(&id).succeeds();
        assert_runs_with_its_data(&host, &id);
    }
}

#[test]
fn a_dropped_resume_still_resumes() {
    let (host, id) = host_with_sandbox();
    for call in ["Plug", "Load", "Lease", "Continue"] {
        host.pause(&id).succeeds();
        hang_up_at(&host, call, &format!("POST /v1/sandboxes/{id}/resume"), Value::Null);
        host.await_state(&id, SandboxState::Running);
        assert_runs_with_its_data(&host, &id);
        host.check_nothing_is_left_over();
    }
}

#[test]
fn a_dropped_fork_still_makes_all_its_children() {
    let (host, parent) = host_with_sandbox();
    for call in ["Save", "Load", "Lease"] {
        hang_up_at(&host, call, &format!("POST /v1/sandboxes/{parent}/fork"), json!({ "count": 2 }));
        until_eq(|| host.list().len(), 3);
        for id in host.list() {
            assert_runs_with_its_data(&host, &id);
            if id != parent {
                host.remove(&id).succeeds();
            }
        }
    }
}

#[test]
fn a_dropped_save_still_makes_its_template() {
    let (host, id) = host_with_sandbox();
    hang_up_at(&host, "Save", &format!("POST /v1/sandboxes/{id}/save"), json!({ "name": "saved" }));
    until_eq(|| host.template_names(), ["base", "saved"]);
    assert_runs_with_its_data(&host, &id);
    assert_runs_with_its_data(&host, &host.create("saved"));
}

#[test]
fn a_dropped_removal_still_removes_and_writes_out_the_volume() {
    let host = Host::new();
    host.create_volume("data", 16).succeeds();
    let with_volume = json!({ "template": "base", "volumes": mounts("data") });
    let id = host.create_with(with_volume.clone()).id;
    host.exec(&id, "write /v/file unsynced");
    hang_up_at(&host, "Seal", &format!("DELETE /v1/sandboxes/{id}"), Value::Null);
    until(|| host.list_all().is_empty());
    assert_eq!(host.run_with(with_volume, "cat /v/file"), "unsynced");
}

#[test]
fn a_dropped_change_of_the_timeout_reaches_both_the_worker_and_the_record() {
    let (host, id) = host_with_sandbox();
    hang_up_at(&host, "Extend", &format!("PUT /v1/sandboxes/{id}/timeout"), json!({ "timeout_ms": 1 }));
    assert!(host.await_state(&id, SandboxState::Ended).expires_at.is_some());
}

#[test]
fn a_dropped_create_leaves_nothing() {
    let host = Host::with("blank_workers = 0");
    for call in ["Plug", "Restore", "Lease"] {
        hang_up_at(&host, call, "POST /v1/sandboxes", json!({ "template": "base" }));
        host.check_nothing_is_left_over();
        assert!(host.list_all().is_empty());
    }
}
