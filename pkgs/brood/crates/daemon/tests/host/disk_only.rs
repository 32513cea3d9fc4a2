//! Pauses and saved templates that keep a sandbox's disk, and not its memory.

use crate::support::{Host, mounts};
use brood_api::{Sandbox, SandboxState, Source, Template};
use serde_json::{Value, json};
use std::fs;

/// Returns a sandbox with one file on its disk and one in its memory.
fn at_work(host: &Host, request: Value) -> String {
    let id = host.create_with(request).id;
    host.exec(&id, "write /file kept; write /dev/shm/file lost");
    id
}

fn pause_disk(host: &Host, id: &str) -> Sandbox {
    host.begin_action(id, "pause-disk", Value::Null).answer().json()
}

fn has_memory(host: &Host, id: &str) -> bool {
    assert_eq!(host.exec(id, "cat /file"), "kept");
    host.try_exec(id, "cat /dev/shm/file").json::<brood_api::Completed>().exit.code == 0
}

#[test]
fn only_a_resume_boots_it_and_it_keeps_its_files_variables_and_volume() {
    let host = Host::new();
    host.create_volume("data", 16).succeeds();
    let request = json!({ "template": "base", "wake": true, "env": { "A": "b" }, "volumes": mounts("data") });
    let id = at_work(&host, request);
    host.exec(&id, "write /v/file unsynced");
    assert!(pause_disk(&host, &id).disk_only);
    let folder = host.path("state/saved").join(host.names_in("state/saved").first().unwrap());
    assert_eq!(fs::metadata(folder.join("memory")).unwrap().len(), 0);

    host.reboot();
    host.try_exec(&id, "true").fails_with("is paused");
    assert!(host.inspect(&id).disk_only);
    assert!(!host.resume(&id).json::<Sandbox>().disk_only);
    assert!(!has_memory(&host, &id));
    assert_eq!(host.exec(&id, "echo $A; cat /v/file"), "b unsynced");

    // It goes back to that pause after a crash. No memory can be stale, so it needs no `boot`.
    host.exec(&id, "write /file later; write /v/file later; sync");
    host.reboot();
    let crashed = host.await_state(&id, SandboxState::Paused);
    assert!(crashed.interrupted && crashed.disk_only);
    host.resume(&id).succeeds();
    assert_eq!(host.exec(&id, "write /dev/shm/file new; cat /file /v/file"), "kept later");

    host.pause(&id).succeeds();
    assert!(!pause_disk(&host, &id).disk_only);
    assert!(has_memory(&host, &id));
}

#[test]
fn a_timeout_can_pause_the_disk_alone_but_a_drain_never_does() {
    let host = Host::new();
    let mut request = json!({ "template": "base", "pause_disk_only": true });
    host.try_create(request.clone()).fails_with("needs a timeout that pauses");
    request["on_timeout"] = "pause".into();
    let id = at_work(&host, request.clone());
    request["wake"] = true.into();
    host.try_create(request).fails_with("use cannot wake");

    host.drain();
    host.end_drain();
    assert!(has_memory(&host, &id));
    host.restart();
    host.set_timeout(&id, 1).succeeds();
    assert!(host.await_state(&id, SandboxState::Paused).disk_only);
    host.resume_with(&id, json!({ "timeout_ms": 3_600_000 })).succeeds();
    assert!(!has_memory(&host, &id));
}

#[test]
fn each_kind_of_copy_boots_from_the_disk() {
    let host = Host::new();
    let id = at_work(&host, json!({ "template": "base" }));
    pause_disk(&host, &id);
    let [child]: [Sandbox; 1] = host.fork(&id).json();
    assert_eq!(child.source, Source::Cold);
    assert!(!has_memory(&host, &child.id));
    assert!(host.save(&id, "golden").json::<Template>().disk_only);

    let other = Host::empty("");
    other.send_bytes("POST /v1/host/restore", host.ask("GET /v1/host/backup").body).succeeds();
    let export = host.ask(&format!("GET /v1/sandboxes/{id}/export")).body;
    let imported: Sandbox = other.send_bytes("POST /v1/imports", export).json();
    for id in [id, imported.id] {
        assert!(other.inspect(&id).disk_only);
        other.resume(&id).succeeds();
        assert!(!has_memory(&other, &id));
    }
    assert!(!has_memory(&other, &other.create("golden")));
}

#[test]
fn a_template_of_the_disk_boots_its_sandboxes_and_its_pool_and_leaves_the_original_whole() {
    let host = Host::new();
    let id = at_work(&host, json!({ "template": "base" }));
    let save = |name| host.begin_action(&id, "save", json!({ "name": name, "disk_only": true })).answer();
    save("of-running").succeeds();
    host.pause(&id).succeeds();
    save("of-paused").succeeds();
    host.resume(&id).succeeds();
    assert!(has_memory(&host, &id));

    for name in ["of-running", "of-paused"] {
        let booted = host.create_with(json!({ "template": name }));
        assert_eq!((booted.source, booted.warning), (Source::Cold, None));
        assert!(!has_memory(&host, &booted.id));
    }
    host.fill_pool("of-running", json!({ "hot": 1 }));
    let member = host.create_with(json!({ "template": "of-running", "source": "hot" }));
    assert!(!has_memory(&host, &member.id));
}

#[test]
fn a_state_that_is_cut_to_nothing_does_not_pass_for_a_pause_of_the_disk() {
    let host = Host::new();
    let id = at_work(&host, json!({ "template": "base" }));
    host.pause(&id).succeeds();
    let folder = host.path("state/saved").join(host.names_in("state/saved").first().unwrap());
    fs::write(folder.join("state"), "").unwrap();
    host.restart();
    host.resume(&id).fails_with("its memory cannot be restored");
}

#[test]
fn e2b_asks_for_the_disk_alone_with_memory_false() {
    let host = Host::new();
    let tenant = host.tenant("app");
    let request = json!({ "templateID": "base", "autoPause": true, "autoPauseMemory": false });
    let made: Value = tenant.send("POST /sandboxes", request).json();
    let id = made["sandboxID"].as_str().unwrap();
    assert!(host.inspect(id).pause_disk_only);
    host.exec(id, "write /file kept; write /dev/shm/file lost");

    let post = |action, body| tenant.send(&format!("POST /sandboxes/{id}/{action}"), body).succeeds();
    post("snapshots", json!({ "name": "files", "memory": false }));
    assert!(tenant.template("files").disk_only);
    post("pause", json!({ "requireHealthyGuest": true }));
    post("connect", json!({}));
    assert!(has_memory(&host, id));
    post("pause", json!({ "memory": false }));
    post("connect", json!({}));
    assert!(!has_memory(&host, id));
}
