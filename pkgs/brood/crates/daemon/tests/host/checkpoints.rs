//! Checkpoints and rollbacks. `undo.rs` has undoable sandboxes.

use crate::support::{Host, Trap, mounts, until, until_eq};
use brood_api::{
    Checkpoint, CommandInfo, DiskItem, DiskKind, ErrorCode, RolledBack, Sandbox, SandboxState, Started,
};
use serde_json::{Value, json};
use std::fs;

fn write(host: &Host, id: &str, word: &str) {
    host.exec(id, &format!("write /file {word}; write /dev/shm/file {word}"));
}

#[track_caller]
fn assert_has(host: &Host, id: &str, word: &str) {
    assert_eq!(host.exec(id, "cat /file /dev/shm/file"), format!("{word} {word}"));
}

/// The sandbox has the word `kept` in its checkpoint, and `later` now. Every call to a worker belongs to the test.
fn host_with_checkpoint(mut request: Value) -> (Host, String, Checkpoint) {
    let host = Host::with("blank_workers = 0");
    request["template"] = "base".into();
    let id = host.create_with(request).id;
    write(&host, &id, "kept");
    let checkpoint = host.checkpoint(&id).json();
    write(&host, &id, "later");
    (host, id, checkpoint)
}

#[test]
fn a_rollback_goes_to_any_checkpoint_any_number_of_times() {
    let (host, id, first) = host_with_checkpoint(json!({}));
    let named = |name| host.begin_action(&id, "checkpoints", json!({ "name": name })).answer();
    let second: Checkpoint = named("second").json();
    named("second").fails_with("has a checkpoint second already");
    named("../up").fails_with("is not a checkpoint name");
    for (target, expected, word) in [
        (json!(first.id), &first, "kept"),
        (Value::Null, &second, "later"),
        (json!("second"), &second, "later"),
    ] {
        write(&host, &id, "lost");
        let outcome: RolledBack =
            host.begin_action(&id, "rollback", json!({ "checkpoint": target })).answer().json();
        assert_eq!((&outcome.checkpoint.id, outcome.sandbox.checkpoints), (&expected.id, 2));
        assert_has(&host, &id, word);
    }

    host.remove_checkpoint(&id, "second").succeeds();
    assert_eq!(host.remove_checkpoint(&id, "second").status, 404);
    host.roll_back(&id).succeeds();
    assert_has(&host, &id, "kept");
    host.remove_checkpoint(&id, &first.id).succeeds();
    host.roll_back(&id).fails_with("has no checkpoint");
}

#[test]
fn a_rollback_keeps_what_the_host_knows_of_the_sandbox_even_on_a_full_host() {
    let (host, id, _) = host_with_checkpoint(json!({ "timeout_ms": 3_600_000, "metadata": { "job": "1" } }));
    host.set_network(&id, json!({ "enabled": false })).succeeds();
    host.reload("blank_workers = 0\nmax_sandboxes = 1");
    host.machine.state().readings.memory_available_mib = 0;
    let before = host.inspect(&id);
    let mut events = host.events();

    let resuming = host.machine.trap("Lease");
    let rollback = host.begin_action(&id, "rollback", Value::Null);
    resuming.wait();
    assert_eq!(host.inspect(&id).state, SandboxState::Running);
    let command = host.begin_exec(&id, "cat /file");
    host.catch_up();
    resuming.release();

    let after = rollback.answer().json::<RolledBack>().sandbox;
    assert_eq!(command.answer().output(), "kept");
    assert_eq!((after.expires_at, after.metadata), (before.expires_at, before.metadata));
    assert!(!host.machine.policy_of(&id).unwrap().enabled);
    assert_eq!(events.next_event("sandbox_rolled_back").id.unwrap(), id);
}

#[test]
fn background_commands_come_back_and_no_number_is_given_twice() {
    let host = Host::new();
    let id = host.create("base");
    let start = || {
        let command = json!({ "argv": ["sh", "-c", "await /never"] });
        host.begin_action(&id, "commands", command).answer().json::<Started>().command
    };
    let numbers = || {
        let commands: Vec<CommandInfo> = host.get(&format!("/v1/sandboxes/{id}/commands"));
        Vec::from_iter(commands.iter().map(|it| it.command))
    };
    let kept = start();
    host.checkpoint(&id).succeeds();
    let interruptions: [&dyn Fn(); 3] = [&|| {}, &|| host.pause(&id).succeeds(), &|| {
        host.machine.kill(&id);
        host.await_state(&id, SandboxState::Paused);
    }];
    for interrupt in interruptions {
        let lost = start();
        interrupt();
        host.roll_back(&id).succeeds();
        host.restart();
        host.resume(&id).succeeds();
        assert_eq!(numbers(), [kept]);
        assert!(start() > lost);
    }
}

#[test]
fn a_command_that_runs_is_told_of_the_rollback_but_not_of_a_checkpoint() {
    let (host, id, _) = host_with_checkpoint(json!({}));
    let command = host.begin_exec(&id, "write /started yes; await /never");
    host.exec(&id, "await /started");
    host.checkpoint(&id).succeeds();
    assert!(!command.is_over());
    host.roll_back(&id).succeeds();
    assert_eq!(command.answer().fails_with("was rolled back").code, ErrorCode::RolledBack);
}

#[test]
fn a_paused_sandbox_stays_paused_at_the_checkpoint() {
    let (host, id, _) = host_with_checkpoint(json!({}));
    host.pause(&id).succeeds();
    host.checkpoint(&id).fails_with("is paused");
    let after = host.roll_back(&id).json::<RolledBack>().sandbox;
    assert!(after.state == SandboxState::Paused && !after.interrupted);
    host.reboot();
    host.resume(&id).succeeds();
    assert_has(&host, &id, "kept");
}

#[test]
fn a_rollback_that_cannot_be_done_changes_nothing() {
    let (host, id, checkpoint) = host_with_checkpoint(json!({}));
    host.machine.state().spawn_failure = Some(brood_core::Error::internal("no more workers"));
    host.roll_back(&id).fails_with("no more workers");
    host.machine.state().spawn_failure = None;
    fs::remove_file(host.path(&format!("state/checkpoints/{id}/{}/memory.diff-0", checkpoint.id))).unwrap();
    assert_eq!(host.roll_back(&id).fails_with("cannot be restored").code, ErrorCode::CannotRestore);
    assert_has(&host, &id, "later");
}

#[test]
fn a_rollback_that_fails_late_leaves_the_sandbox_at_the_checkpoint() {
    let (host, id, _) = host_with_checkpoint(json!({}));
    let trap = host.machine.trap("Lease");
    let rollback = host.begin_action(&id, "rollback", Value::Null);
    trap.wait();
    trap.refuse();
    rollback.answer().fails_with("it is back at the checkpoint, but");
    assert!(host.inspect(&id).interrupted);
    host.resume(&id).succeeds();
    assert_has(&host, &id, "kept");
}

#[test]
fn a_sandbox_whose_worker_hangs_is_rolled_back() {
    let (host, id, _) = host_with_checkpoint(json!({}));
    host.machine.freeze(&id);
    host.roll_back(&id).succeeds();
    assert_has(&host, &id, "kept");
}

#[test]
fn a_crash_goes_back_to_the_latest_checkpoint_pause_or_rollback() {
    let (host, id, first) = host_with_checkpoint(json!({}));
    let assert_crash_leads_to = |what: &str, word: &str| {
        let crashes: [&dyn Fn(); 2] = [&|| host.machine.kill(&id), &|| host.reboot()];
        for crash in crashes {
            write(&host, &id, "lost");
            crash();
            let warning = host.await_state(&id, SandboxState::Paused).warning.unwrap();
            assert!(warning.contains(&format!("back at its {what} of")), "{warning}");
            host.resume(&id).succeeds();
            assert_has(&host, &id, word);
        }
    };
    assert_crash_leads_to("checkpoint", "kept");
    write(&host, &id, "paused");
    host.pause(&id).succeeds();
    host.resume(&id).succeeds();
    assert_crash_leads_to("pause", "paused");
    write(&host, &id, "second");
    let second: Checkpoint = host.checkpoint(&id).json();
    assert_crash_leads_to("checkpoint", "second");
    host.begin_action(&id, "rollback", json!({ "checkpoint": first.id })).answer().succeeds();
    assert_crash_leads_to("rollback", "kept");

    write(&host, &id, "third");
    let third: Checkpoint = host.checkpoint(&id).json();
    host.remove_checkpoint(&id, &third.id).succeeds();
    assert_crash_leads_to("pause", "third");
    assert_eq!(host.checkpoint_ids(&id), [first.id, second.id]);
}

#[test]
fn a_power_cut_before_the_entry_is_made_still_leads_to_the_checkpoint() {
    let (host, id, checkpoint) = host_with_checkpoint(json!({}));
    host.stop();
    for folder in ["kept", "saved"] {
        fs::remove_dir_all(host.path(&format!("state/{folder}/{id}-{}", checkpoint.id))).unwrap();
    }
    host.machine.power_off();
    host.start();
    assert!(host.inspect(&id).interrupted);
    host.resume(&id).succeeds();
    assert_has(&host, &id, "kept");
}

#[test]
fn checkpoints_outlast_their_template_and_a_drain_and_go_with_the_sandbox() {
    let host = Host::new();
    host.build_own_image("own");
    let id = host.create("own");
    write(&host, &id, "kept");
    host.checkpoint(&id).succeeds();
    write(&host, &id, "later");
    host.ask("DELETE /v1/templates/own").succeeds();
    host.drain();
    assert_eq!(host.roll_back(&id).fails_with("draining").code, ErrorCode::Draining);
    host.reboot();
    host.await_state(&id, SandboxState::Running);

    let child = host.fork(&id).json::<Vec<Sandbox>>().remove(0);
    assert_eq!(child.checkpoints, 0);
    host.roll_back(&id).succeeds();
    assert_has(&host, &id, "kept");
    assert_has(&host, &child.id, "later");

    host.set_timeout(&id, 1).succeeds();
    assert_eq!(host.await_state(&id, SandboxState::Ended).checkpoints, 0);
    until(|| host.names_in("state/checkpoints").is_empty());
}

#[test]
fn checkpoints_come_back_with_an_unclaimed_sandbox_and_no_others_stay() {
    let (host, id, checkpoint) = host_with_checkpoint(json!({}));
    host.ask("DELETE /v1/templates/base").succeeds();
    host.pause(&id).succeeds();
    host.stop();
    fs::remove_file(host.path("state/state.db")).unwrap();
    fs::create_dir_all(host.path("state/checkpoints/removed-by-the-release/1")).unwrap();
    host.start();
    assert_eq!(host.names_in("state/checkpoints"), [id.clone()].into());

    let unclaimed: Vec<brood_api::Unclaimed> = host.get("/v1/unclaimed");
    host.ask(&format!("POST /v1/unclaimed/{}/recover", unclaimed[0].name)).succeeds();
    assert_eq!(host.checkpoint_ids(&id), [checkpoint.id]);
    host.roll_back(&id).succeeds();
    host.resume(&id).succeeds();
    assert_has(&host, &id, "kept");
}

#[test]
fn a_writer_of_a_volume_and_a_checkpoint_past_the_limit_are_refused() {
    let host = Host::new();
    host.create_volume("data", 16).succeeds();
    let writer = host.create_with(json!({ "template": "base", "volumes": mounts("data") })).id;
    host.checkpoint(&writer).fails_with("it writes to the volume data");
    host.remove(&writer).succeeds();

    let read_only = json!([{ "volume": "data", "path": "/v", "read_only": true }]);
    let reader = host.create_with(json!({ "template": "base", "memory_mib": 64, "volumes": read_only })).id;
    for _ in 0..32 {
        host.checkpoint(&reader).succeeds();
    }
    host.checkpoint(&reader).fails_with("its limit of 32 checkpoints");
    host.roll_back(&reader).succeeds();
}

#[test]
fn a_checkpoint_counts_by_the_room_that_it_adds() {
    let host = Host::with("blank_workers = 0");
    let ann = host.tenant_with(json!({ "name": "ann", "quotas": { "storage_mib": 12 } }));
    // Its memory differs from the snapshot's by this much.
    host.machine.state().guests_touch_mib = 8;
    let first = ann.create("base");
    let second = ann.create("base");
    let sizes = [(); 3].map(|()| ann.checkpoint(&first).json::<Checkpoint>().bytes);
    assert!(sizes[0] >= 8 << 20 && sizes[1] + sizes[2] < 1 << 20, "{sizes:?}");
    let items: Vec<DiskItem> = host.get("/v1/disk");
    let shown = items.iter().find(|item| item.kind == DiskKind::Checkpoints).unwrap();
    assert_eq!((&shown.name, shown.bytes), (&first, sizes.iter().sum()));

    // The next one now answers for the memory that they share.
    ann.remove_checkpoint(&first, &ann.checkpoint_ids(&first)[0]).succeeds();
    host.restart();
    assert_eq!(ann.checkpoint(&second).fails_with("quota of 12 MiB of storage").code, ErrorCode::OverQuota);
    ann.remove(&first).succeeds();
    ann.checkpoint(&second).succeeds();
    assert_eq!(host.tenant("bob").roll_back(&second).status, 404);
}

#[test]
fn a_key_with_no_room_left_is_refused_before_its_guest_writes_anything_out() {
    let host = Host::new();
    let ann = host.tenant_with(json!({ "name": "ann", "quotas": { "storage_mib": 16 } }));
    ann.create_volume("all", 16).succeeds();
    let id = ann.create("base");
    ann.checkpoint(&id).fails_with("quota of 16 MiB of storage");
    assert!(!host.machine.calls_to(&id).contains(&"Save".into()));
}

#[test]
fn removing_what_an_old_database_knows_keeps_the_checkpoints_of_the_unclaimed_pause() {
    let (host, id, checkpoint) = host_with_checkpoint(json!({}));
    host.pause(&id).succeeds();
    host.stop();
    let old_database = fs::read(host.path("state/state.db")).unwrap();
    host.start();
    host.resume(&id).succeeds();
    host.pause(&id).succeeds();
    crate::support::until(|| host.names_in("state/saved").len() == 1);
    host.stop();
    fs::write(host.path("state/state.db"), old_database).unwrap();
    host.start();

    let unclaimed: Vec<brood_api::Unclaimed> = host.get("/v1/unclaimed");
    host.remove(&id).succeeds();
    host.ask(&format!("POST /v1/unclaimed/{}/recover", unclaimed[0].name)).succeeds();
    assert_eq!(host.checkpoint_ids(&id), [checkpoint.id]);
}

/// The daemon dies while the trap holds its call, which the worker then hears or not.
fn crash_and_start_at(host: &Host, trap: Trap, is_heard: bool) {
    host.crash();
    if is_heard {
        trap.release()
    } else {
        trap.lose()
    }
    host.start();
}

#[test]
fn a_daemon_that_dies_in_a_checkpoint_leaves_none_and_the_guest_runs_on() {
    let (host, id, checkpoint) = host_with_checkpoint(json!({}));
    for is_heard in [false, true] {
        let trap = host.machine.trap("Save");
        let _request = host.begin_action(&id, "checkpoints", Value::Null);
        trap.wait();
        crash_and_start_at(&host, trap, is_heard);
        write(&host, &id, "runs");
        assert_eq!(host.checkpoint_ids(&id), [checkpoint.id.as_str()]);
    }
}

#[test]
fn a_daemon_that_dies_at_any_call_of_a_rollback_leaves_one_state_or_the_other() {
    let (host, id, _) = host_with_checkpoint(json!({}));
    let trial = ["Plug", "Load"].map(|call| (call, true));
    let for_good = ["Plug", "Load", "Lease", "Continue"].map(|call| (call, false));
    for ((call, is_trial), is_heard) in
        trial.into_iter().chain(for_good).flat_map(|it| [(it, false), (it, true)])
    {
        println!("the daemon dies at {call}; in the trial: {is_trial}; heard: {is_heard}");
        write(&host, &id, "later");
        let trial_load = (!is_trial).then(|| host.machine.trap("Load"));
        let first_trap = is_trial.then(|| host.machine.trap(call));
        let _request = host.begin_action(&id, "rollback", Value::Null);
        trial_load.iter().for_each(|trap| _ = trap.wait());
        let trap = first_trap.unwrap_or_else(|| host.machine.trap(call));
        drop(trial_load);
        assert_eq!(trap.wait() != id, is_trial);
        crash_and_start_at(&host, trap, is_heard);

        assert_eq!(host.inspect(&id).interrupted, !is_trial && call != "Continue");
        host.check_nothing_is_left_over();
        host.resume(&id).succeeds();
        assert_has(&host, &id, if is_trial { "later" } else { "kept" });
    }
}

#[test]
fn a_dropped_checkpoint_or_rollback_is_still_carried_out() {
    let (host, id, _) = host_with_checkpoint(json!({}));
    let hang_up_at = |call, action| {
        let trap = host.machine.trap(call);
        let request = host.begin_action(&id, action, Value::Null);
        trap.wait();
        request.abandon();
    };
    for call in ["Load", "Lease", "Continue"] {
        write(&host, &id, "later");
        hang_up_at(call, "rollback");
        assert_has(&host, &id, "kept");
    }
    hang_up_at("Save", "checkpoints");
    until_eq(|| host.checkpoint_ids(&id).len(), 2);
    write(&host, &id, "runs");
}
