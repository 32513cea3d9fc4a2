//! A daemon that dies in the middle of a change. The next one finds the sandbox wholly before it, or wholly after.

use crate::support::{Exchange, Host, mounts, until};
use brood_api::SandboxState;
use serde_json::{Value, json};

/// The calls that a worker gets in a pause, and in a resume.
const PAUSE: [&str; 2] = ["Save", "Console"];
const RESUME: [&str; 5] = ["Plug", "KeepFree", "Load", "Lease", "Continue"];
const BOOT: [&str; 5] = ["Plug", "KeepFree", "Boot", "Mount", "Lease"];

/// Whether the worker gets the last call of the daemon that dies.
#[derive(Clone, Copy, Debug)]
enum LastCall {
    Lost,
    Heard,
}

fn each_moment<const N: usize>(calls: [&'static str; N]) -> impl Iterator<Item = (&'static str, LastCall)> {
    let moments = calls.into_iter().flat_map(|call| [(call, LastCall::Lost), (call, LastCall::Heard)]);
    moments.inspect(|moment| println!("the daemon dies at {moment:?}"))
}

/// Crashes the daemon when the request leads to this call to a worker, and starts the next daemon.
fn crash_at(host: &Host, (call, last_call): (&'static str, LastCall), request: impl FnOnce() -> Exchange) {
    let trap = host.machine.trap(call);
    let _request = request();
    trap.wait();
    host.crash();
    match last_call {
        LastCall::Lost => trap.lose(),
        LastCall::Heard => trap.release(),
    }
    host.start();
}

/// With no blank workers, every call belongs to the request under test.
fn quiet_host() -> Host {
    Host::with("blank_workers = 0")
}

fn sandbox_with_volume(host: &Host) -> String {
    host.create_volume("data", 16).succeeds();
    host.create_with(json!({ "template": "base", "volumes": mounts("data") })).id
}

fn write_everywhere(host: &Host, id: &str, word: usize) {
    host.exec(id, &format!("write /file {word}; write /v/file {word}; write /dev/shm/file {word}"));
}

fn assert_has_everywhere(host: &Host, id: &str, word: usize) {
    assert_eq!(host.exec(id, "cat /file /v/file /dev/shm/file"), format!("{word} {word} {word}"));
}

#[test]
fn the_lists_of_calls_are_whole() {
    let host = quiet_host();
    let id = sandbox_with_volume(&host);
    let assert_calls = |expected: &[&str], action, body| {
        let before = host.machine.calls_to(&id).len();
        host.begin_action(&id, action, body).answer().succeeds();
        let mut calls = host.machine.calls_to(&id).split_off(before);
        // The guard of the disk sends this one too, whenever it likes.
        calls.retain(|call| call != "KeepFree");
        assert_eq!(calls, Vec::from_iter(expected.iter().copied().filter(|call| *call != "KeepFree")));
    };
    assert_calls(&PAUSE, "pause", Value::Null);
    assert_calls(&RESUME, "resume", Value::Null);
    assert_calls(&PAUSE, "pause", Value::Null);
    assert_calls(&BOOT, "resume", json!({ "boot": true }));
}

#[test]
fn a_pause_that_is_cut_off_at_any_call_leaves_the_sandbox_running() {
    let host = quiet_host();
    let id = sandbox_with_volume(&host);
    for (round, moment) in each_moment(PAUSE).enumerate() {
        write_everywhere(&host, &id, round);
        crash_at(&host, moment, || host.begin_action(&id, "pause", Value::Null));
        assert_eq!(host.inspect(&id).state, SandboxState::Running);
        assert_has_everywhere(&host, &id, round);
        host.check_nothing_is_left_over();
        // The later rounds also have an earlier pause, to which the sandbox must not go back.
        host.pause(&id).succeeds();
        host.resume(&id).succeeds();
    }
}

#[test]
fn a_pause_that_is_cut_off_before_its_worker_is_gone_leaves_the_sandbox_paused() {
    let host = quiet_host();
    let id = sandbox_with_volume(&host);
    write_everywhere(&host, &id, 1);
    host.machine.state().loses_kills = true;
    let _pause = host.begin_action(&id, "pause", Value::Null);
    host.await_state(&id, SandboxState::Paused);
    host.crash();
    host.machine.state().loses_kills = false;
    host.start();

    until(|| !host.machine.has_worker(&id));
    host.resume(&id).succeeds();
    assert_has_everywhere(&host, &id, 1);
}

#[test]
fn a_resume_that_is_cut_off_at_any_call_counts_once_its_guest_may_run() {
    let host = quiet_host();
    let id = sandbox_with_volume(&host);
    for (round, moment) in each_moment(RESUME).enumerate() {
        write_everywhere(&host, &id, round);
        host.pause(&id).succeeds();
        crash_at(&host, moment, || host.begin_action(&id, "resume", Value::Null));
        let found = host.inspect(&id);
        let expected = if moment.0 == "Continue" { SandboxState::Running } else { SandboxState::Paused };
        assert_eq!(found.state, expected);
        assert!(!found.interrupted);
        host.check_nothing_is_left_over();
        host.resume(&id).succeeds();
        assert_has_everywhere(&host, &id, round);
    }
}

#[test]
fn a_boot_that_is_cut_off_at_any_call_leaves_the_sandbox_paused_with_its_files() {
    let host = quiet_host();
    let id = sandbox_with_volume(&host);
    for (round, moment) in each_moment(BOOT).enumerate() {
        write_everywhere(&host, &id, round);
        host.pause(&id).succeeds();
        crash_at(&host, moment, || host.begin_action(&id, "resume", json!({ "boot": true })));
        assert_eq!(host.inspect(&id).state, SandboxState::Paused);
        host.resume_with(&id, json!({ "boot": true })).succeeds();
        assert_eq!(host.exec(&id, "cat /file /v/file"), format!("{round} {round}"));
    }
}

#[test]
fn a_fork_that_is_cut_off_at_any_call_leaves_no_child() {
    let host = quiet_host();
    let parent = host.create("base");
    for moment in each_moment(["Save", "Plug", "Load", "Lease"]) {
        crash_at(&host, moment, || host.begin_action(&parent, "fork", json!({ "count": 3 })));
        assert_eq!(host.list_all(), [parent.as_str()]);
        assert_eq!(host.exec(&parent, "write /file runs; cat /file"), "runs");
        host.check_nothing_is_left_over();
    }
}

#[test]
fn a_fork_that_is_cut_off_with_some_children_leased_leaves_none() {
    let host = quiet_host();
    let parent = host.create("base");
    let slow_child = host.machine.trap("Load");
    let _fork = host.begin_action(&parent, "fork", json!({ "count": 3 }));
    slow_child.wait();
    let is_leased = |id: &&String| host.machine.calls_to(id).contains(&"Lease".into());
    until(|| host.machine.workers().keys().filter(is_leased).count() == 3);
    host.crash();
    slow_child.release();
    host.start();

    assert_eq!(host.list_all(), [parent.as_str()]);
    until(|| host.machine.workers().len() == 1);
    assert_eq!(host.exec(&parent, "echo runs"), "runs");
}

#[test]
fn a_save_that_is_cut_off_leaves_no_template() {
    let host = quiet_host();
    let id = host.create("base");
    for moment in each_moment(["Save"]) {
        crash_at(&host, moment, || host.begin_action(&id, "save", json!({ "name": "saved" })));
        assert_eq!(host.template_names(), ["base"]);
        assert_eq!(host.exec(&id, "write /file runs; cat /file"), "runs");
    }
}

#[test]
fn a_create_that_is_cut_off_makes_one_sandbox_when_it_is_sent_again() {
    let host = quiet_host();
    for (round, moment) in each_moment(["Plug", "Restore", "Lease"]).enumerate() {
        let client = host.with_header("idempotency-key", &round.to_string());
        crash_at(&host, moment, || client.begin("POST /v1/sandboxes", json!({ "template": "base" })));
        let id = client.create("base");
        assert_eq!(host.exec(&id, "hostname"), id);
        assert_eq!(host.list().len(), round + 1);
        host.check_nothing_is_left_over();
    }
}
