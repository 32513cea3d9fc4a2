//! Who may have a volume, and what it keeps.

use crate::support::{Host, ids, mounts};
use brood_api::{Sandbox, SandboxState, Volume};
use serde_json::{Value, json};

fn writer() -> Value {
    json!({ "template": "base", "volumes": mounts("data") })
}

fn reader() -> Value {
    json!({ "template": "base", "volumes": [{ "volume": "data", "path": "/v", "read_only": true }] })
}

#[test]
fn one_writer_or_many_readers_also_while_paused_and_across_a_restart() {
    let host = Host::new();
    host.create_volume("data", 64).succeeds();
    let id = host.create_with(writer()).id;
    host.exec(&id, "write /v/first one");
    host.fork(&id).fails_with("only one writer");
    host.save(&id, "saved").fails_with("cannot hold the volume");
    host.pause(&id).succeeds();
    host.restart();
    for refused in [host.try_create(writer()), host.try_create(reader()), host.ask("DELETE /v1/volumes/data")]
    {
        refused.fails_with(&format!("in use by {id}"));
    }
    host.resume(&id).succeeds();
    host.exec(&id, "write /v/second two");
    host.remove(&id).succeeds();

    let mut readers = ids(&[host.create_with(reader()), host.create_with(reader())]);
    readers.extend(ids(&host.fork(&readers[0]).json::<Vec<Sandbox>>()));
    host.try_create(writer()).fails_with("in use by");
    let [volume]: [Volume; 1] = host.get("/v1/volumes");
    assert_eq!(volume.size_mib, 64);
    assert_eq!(volume.sandboxes, readers);
    for id in &readers {
        assert_eq!(host.exec(id, "cat /v/first /v/second"), "one two");
        host.remove(id).succeeds();
    }
    host.ask("DELETE /v1/volumes/data").succeeds();
    assert!(host.volume_names().is_empty());
}

#[test]
fn the_next_sandbox_waits_until_the_last_worker_has_let_go_of_the_volume() {
    let host = Host::new();
    host.create_volume("data", 16).succeeds();
    let last = host.create_with(writer()).id;
    host.machine.state().loses_kills = true;
    host.remove(&last).succeeds();
    let next = host.begin("POST /v1/sandboxes", writer());
    host.catch_up();
    assert!(!next.is_over());

    host.machine.state().loses_kills = false;
    host.machine.kill(&last);
    next.answer().succeeds();
}

#[test]
fn a_vm_of_the_hosts_own_recovers_a_crashed_writers_volume_for_a_reader() {
    let host = Host::new();
    host.create_volume("data", 16).succeeds();
    let crashed = host.create_with(writer()).id;
    host.exec(&crashed, "write /v/file synced; sync; write /v/file lost");
    host.machine.kill(&crashed);
    host.await_state(&crashed, SandboxState::Ended);

    let recovery = host.machine.trap("Seal");
    let run = host.begin_run(reader(), "cat /v/file");
    recovery.wait();
    assert!(!run.is_over());
    recovery.release();
    assert_eq!(run.answer().output(), "synced");
}
