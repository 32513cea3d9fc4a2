//! Undoable sandboxes, which take a checkpoint before each change that their owner asks for.

use crate::support::{Host, mounts};
use brood_api::{Checkpoint, Completed, RolledBack, SandboxState, Started};
use serde_json::{Value, json};

fn undoable(host: &Host) -> String {
    host.create_with(json!({ "template": "base", "memory_mib": 64, "undoable": true })).id
}

/// Returns what was undone.
#[track_caller]
fn undo(host: &Host, id: &str) -> String {
    host.undo(id).json::<RolledBack>().checkpoint.before.unwrap()
}

/// Unlike a command, this is no step. In the image, the file holds `base`.
fn read(host: &Host, id: &str) -> String {
    host.ask(&format!("GET /v1/sandboxes/{id}/files?path=/file")).text()
}

#[test]
fn each_undo_reverts_one_command_or_write() {
    let host = Host::new();
    let id = undoable(&host);
    host.exec(&id, "write /file first");
    host.send_bytes(&format!("PUT /v1/sandboxes/{id}/files?path=/file"), "second").succeeds();
    host.begin_action(&id, "commands", json!({ "argv": ["sh", "-c", "write /file third"] }))
        .answer()
        .succeeds();
    host.begin_action(&id, "exec", json!({ "argv": [] })).answer().fails_with("no command was given");
    assert_eq!(read(&host, &id), "third");

    assert_eq!(undo(&host, &id), "sh -c write /file third");
    assert_eq!(read(&host, &id), "second");
    host.restart();
    assert_eq!(undo(&host, &id), "write /file");
    assert_eq!(read(&host, &id), "first");
    undo(&host, &id);
    assert_eq!(read(&host, &id), "base");
    host.undo(&id).fails_with("nothing left to undo");
    host.undo(&host.create("base")).fails_with("without `--undoable`");
}

#[test]
fn a_cell_and_an_upload_through_an_e2b_sdk_are_steps_too() {
    let host = Host::new();
    let tenant = host.tenant("app");
    let id = tenant.create_with(json!({ "template": "base", "undoable": true })).id;
    let connected: Value =
        tenant.send(&format!("POST /sandboxes/{id}/connect"), json!({ "timeout": 60 })).json();
    let token = connected["envdAccessToken"].as_str().unwrap();
    let envd = host.stranger().with_header("e2b-sandbox-id", &id).with_header("x-access-token", token);
    envd.send_bytes("POST /files?path=/file", "uploaded").succeeds();
    host.begin_action(&id, "code", json!({ "code": "echo" })).answer().succeeds();

    assert_eq!(undo(&host, &id), "echo");
    assert_eq!(read(&host, &id), "uploaded");
    assert_eq!(undo(&host, &id), "write /file");
    assert_eq!(read(&host, &id), "base");
}

#[test]
fn the_command_of_a_run_that_is_kept_can_be_undone() {
    let host = Host::new();
    let run = |mode: &str| {
        let command = json!({ "argv": ["sh", "-c", "write /file first"] });
        let sandbox = json!({ "template": "base", "undoable": true });
        host.send("POST /v1/run", json!({ "sandbox": sandbox, "command": command, mode: true }))
    };
    for id in [run("keep").json::<Completed>().sandbox.id, run("background").json::<Started>().sandbox.id] {
        undo(&host, &id);
        assert_eq!(read(&host, &id), "base");
    }
}

#[test]
fn a_run_and_a_writer_of_a_volume_cannot_be_undoable() {
    let host = Host::new();
    host.begin_run(json!({ "template": "base", "undoable": true }), "true").answer().fails_with("keep it");
    host.create_volume("data", 16).succeeds();
    host.try_create(json!({ "template": "base", "undoable": true, "volumes": mounts("data") }))
        .fails_with("cannot write to a volume");
}

#[test]
fn concurrent_commands_each_get_a_step_and_only_the_latest_steps_stay() {
    let host = Host::new();
    let id = undoable(&host);
    let explicit: Checkpoint = host.checkpoint(&id).json();
    let commands = Vec::from_iter((0..20).map(|number| host.begin_exec(&id, &format!("echo {number}"))));
    for (number, command) in commands.into_iter().enumerate() {
        assert_eq!(command.answer().output(), number.to_string());
    }
    assert_eq!(host.checkpoint_ids(&id).len(), 17);

    // The steps since then lead nowhere from there.
    host.roll_back(&id).succeeds();
    assert_eq!(host.checkpoint_ids(&id), [explicit.id]);
}

#[test]
fn a_command_does_not_run_without_its_step() {
    let host = Host::new();
    let id = undoable(&host);
    let trap = host.machine.trap("Save");
    let command = host.begin_exec(&id, "write /file unprotected");
    trap.wait();
    trap.refuse();
    command.answer().fails_with("nothing was started, because its undo step could not be taken");
    assert_eq!(read(&host, &id), "base");
}

#[test]
fn a_command_that_crashes_the_guest_can_be_undone() {
    let host = Host::new();
    let id = undoable(&host);
    host.exec(&id, "write /file kept");
    host.try_exec(&id, "write /file lost; panic").fails_with("panicked");
    assert!(host.await_state(&id, SandboxState::Paused).interrupted);
    assert_eq!(undo(&host, &id), "sh -c write /file lost; panic");
    assert_eq!(read(&host, &id), "kept");
}

#[test]
fn an_undo_that_is_cut_off_has_used_up_its_step_only_if_it_took_effect() {
    let host = Host::with("blank_workers = 0");
    let id = undoable(&host);
    host.exec(&id, "write /file first");
    host.exec(&id, "write /file second");
    for (call, steps, word) in [("Load", 2, "second"), ("Lease", 1, "first")] {
        let trap = host.machine.trap(call);
        let _request = host.begin_action(&id, "undo", Value::Null);
        trap.wait();
        host.crash();
        trap.lose();
        host.start();
        host.resume(&id).succeeds();
        assert_eq!((host.checkpoint_ids(&id).len(), read(&host, &id).as_str()), (steps, word));
    }
}
