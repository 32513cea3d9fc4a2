//! A removal in the middle of another change. It leaves nothing behind.

use crate::support::{Host, ids, mounts};
use brood_api::Sandbox;
use serde_json::{Value, json};

fn quiet_host() -> Host {
    Host::with("blank_workers = 0")
}

#[track_caller]
fn assert_is_gone_for_good(host: &Host) {
    assert!(host.list_all().is_empty());
    host.check_nothing_is_left_over();
    host.crash();
    host.start();
    assert!(host.list_all().is_empty());
}

#[test]
fn a_removal_cuts_short_a_pause_a_fork_or_a_save_whose_guest_hangs() {
    let host = quiet_host();
    for (action, body, call) in [
        ("pause", Value::Null, "Save"),
        ("pause", Value::Null, "Console"),
        ("fork", Value::Null, "Save"),
        ("save", json!({ "name": "saved" }), "Save"),
    ] {
        let id = host.create("base");
        let hang = host.machine.trap(call);
        let change = host.begin_action(&id, action, body);
        hang.wait();
        host.remove(&id).succeeds();
        change.answer().fails_with("it was deleted");
        assert_eq!(host.template_names(), ["base"]);
        assert_is_gone_for_good(&host);
    }
}

#[test]
fn a_removal_during_a_resume_leaves_nothing() {
    let host = quiet_host();
    for call in ["Plug", "Load", "Lease", "Continue"] {
        let id = host.create("base");
        host.pause(&id).succeeds();
        let hang = host.machine.trap(call);
        let resume = host.begin_action(&id, "resume", Value::Null);
        hang.wait();
        let removal = host.begin(&format!("DELETE /v1/sandboxes/{id}"), Value::Null);
        host.catch_up();
        hang.release();
        removal.answer().succeeds();
        resume.answer().succeeds();
        assert_is_gone_for_good(&host);
    }
}

#[test]
fn the_children_of_a_fork_do_not_need_a_parent_that_has_been_saved() {
    let host = quiet_host();
    let parent = host.create("base");
    host.exec(&parent, "write /dev/shm/file inherited");
    let slow_child = host.machine.trap("Load");
    let fork = host.begin_action(&parent, "fork", json!({ "count": 2 }));
    slow_child.wait();
    host.remove(&parent).succeeds();
    host.ask("DELETE /v1/templates/base").succeeds();
    slow_child.release();

    let children = ids(&fork.answer().json::<Vec<Sandbox>>());
    assert_eq!(children.len(), 2);
    for child in children {
        host.pause(&child).succeeds();
        host.resume(&child).succeeds();
        assert_eq!(host.exec(&child, "cat /dev/shm/file"), "inherited");
    }
}

#[test]
fn a_removal_lets_a_pause_write_out_the_volumes() {
    let host = quiet_host();
    host.create_volume("data", 16).succeeds();
    let with_volume = json!({ "template": "base", "volumes": mounts("data") });
    let id = host.create_with(with_volume.clone()).id;
    host.exec(&id, "write /v/file unsynced");
    let slow_save = host.machine.trap("Save");
    let pause = host.begin_action(&id, "pause", Value::Null);
    slow_save.wait();
    let removal = host.begin(&format!("DELETE /v1/sandboxes/{id}"), Value::Null);
    host.catch_up();
    assert!(!removal.is_over());
    slow_save.release();

    pause.answer().succeeds();
    removal.answer().succeeds();
    assert_is_gone_for_good(&host);
    assert_eq!(host.run_with(with_volume, "cat /v/file"), "unsynced");
}

#[test]
fn of_two_removals_one_succeeds_and_the_other_finds_nothing() {
    let host = quiet_host();
    host.create_volume("data", 16).succeeds();
    let id = host.create_with(json!({ "template": "base", "volumes": mounts("data") })).id;
    let slow_seal = host.machine.trap("Seal");
    let first = host.begin(&format!("DELETE /v1/sandboxes/{id}"), Value::Null);
    slow_seal.wait();
    let second = host.begin(&format!("DELETE /v1/sandboxes/{id}"), Value::Null);
    let pause = host.begin_action(&id, "pause", Value::Null);
    host.catch_up();
    slow_seal.release();

    first.answer().succeeds();
    second.answer().fails_with("there is no sandbox");
    pause.answer().fails_with("there is no sandbox");
    assert_is_gone_for_good(&host);
}

#[test]
fn writes_that_a_removal_loses_are_reported() {
    let host = quiet_host();
    host.create_volume("data", 16).succeeds();
    let id = host.create_with(json!({ "template": "base", "volumes": mounts("data") })).id;
    let seal = host.machine.trap("Seal");
    let removal = host.begin(&format!("DELETE /v1/sandboxes/{id}"), Value::Null);
    seal.wait();
    seal.refuse();
    removal.answer().fails_with("its last writes to its volumes are lost");
    assert_is_gone_for_good(&host);
}
