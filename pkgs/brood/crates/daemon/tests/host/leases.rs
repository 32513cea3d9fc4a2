//! Timeouts, metadata, idempotency keys, and what is known of a sandbox once it is gone.

use crate::support::{Host, ids, until, until_eq};
use brood_api::{EndCause, ErrorCode, Sandbox, SandboxState, Source, stream};
use serde_json::json;
use std::collections::BTreeSet;

const HOUR_MS: u64 = 3_600_000;

#[test]
fn a_timeout_can_be_extended_and_strikes_without_a_daemon() {
    let host = Host::new();
    let [extended, expiring] =
        [(); 2].map(|()| host.create_with(json!({ "template": "base", "timeout_ms": HOUR_MS })));
    let later = host.set_timeout(&extended.id, 2 * HOUR_MS).json::<Sandbox>().expires_at;
    assert!(later > expiring.expires_at);
    // The worker hears of its new timeout only once the daemon is gone.
    let slow_worker = host.machine.trap("Extend");
    let _request =
        host.begin(&format!("PUT /v1/sandboxes/{}/timeout", expiring.id), json!({ "timeout_ms": 1 }));
    slow_worker.wait();
    host.crash();
    slow_worker.release();
    until(|| !host.machine.has_worker(&expiring.id));

    host.start();
    assert_eq!(host.inspect(&expiring.id).end_cause, Some(EndCause::TimedOut));
    assert_eq!(host.inspect(&extended.id).expires_at, later);
    assert_eq!(host.exec(&extended.id, "echo on"), "on");
    host.set_timeout(&expiring.id, HOUR_MS).fails_with("has ended: its timeout passed");
    host.set_timeout(&extended.id, 0).fails_with("must be 1 ms to 366 days");
}

#[test]
fn a_timeout_can_pause_and_use_can_wake() {
    let host = Host::new();
    let created = host.create_with(
        json!({ "template": "base", "on_timeout": "pause", "wake": true, "timeout_ms": HOUR_MS }),
    );
    let id = &created.id;
    host.exec(id, "write /dev/shm/file kept");
    host.pause(id).succeeds();
    assert_eq!(host.exec(id, "cat /dev/shm/file"), "kept");
    assert!(host.inspect(id).expires_at > created.expires_at);

    host.set_timeout(id, 300).succeeds();
    host.restart();
    host.await_state(id, SandboxState::Paused);
    host.resume_with(id, json!({ "timeout_ms": HOUR_MS })).succeeds();
    assert!(host.inspect(id).expires_at > created.expires_at);
    assert_eq!(host.exec(id, "cat /dev/shm/file"), "kept");
    host.begin_run(json!({ "template": "base", "wake": true }), "true").answer().fails_with("keep it");
}

#[test]
fn a_timeout_that_pauses_waits_for_a_request() {
    let host = Host::new();
    let request = json!({ "template": "base", "on_timeout": "pause", "wake": true, "timeout_ms": 1 });
    let id = host.create_with(request.clone()).id;
    host.await_state(&id, SandboxState::Paused);
    let mut command = host.stream_exec(&id, "echo up; await /go; echo done");
    assert_eq!(command.next_output(), "up");

    // By the time that a later timeout has paused another sandbox, this one's has passed too.
    host.await_state(&host.create_with(request).id, SandboxState::Paused);
    assert_eq!(host.inspect(&id).state, SandboxState::Running);
    host.exec(&id, "write /go now");
    assert_eq!(command.next_output(), "done");
    drop(command);
    host.await_state(&id, SandboxState::Paused);
}

#[test]
fn metadata_stays_text_and_selects_sandboxes() {
    let host = Host::new();
    let value = "a \"b\"&c=d\n\u{2603}";
    let create = |metadata| host.try_create(json!({ "template": "base", "metadata": metadata }));
    let [tagged, other] = [value, "2"].map(|job| create(json!({ "job": job })).json::<Sandbox>().id);
    host.restart();
    assert_eq!(json!(host.inspect(&tagged).metadata), json!({ "job": value }));

    let select = |entry: &str| {
        let query = form_urlencoded::Serializer::new(String::new()).append_pair("metadata", entry).finish();
        ids(&host.get::<Vec<Sandbox>>(&format!("/v1/sandboxes?{query}")))
    };
    assert_eq!(select(&format!("job={value}")), [tagged.as_str()]);
    assert_eq!(select("job"), [tagged, other]);
    assert!(select("x").is_empty());
    create(json!({ "big": "x".repeat(5000) })).fails_with("at most 64 entries and 4096 bytes");
}

#[test]
fn one_idempotency_key_makes_one_sandbox() {
    let host = Host::new();
    let once = host.with_header("idempotency-key", "once");
    let request = json!({ "template": "base" });
    let answers =
        [(); 8].map(|()| once.begin("POST /v1/sandboxes", request.clone())).map(|create| create.answer());
    let made = BTreeSet::from_iter(answers.iter().map(|answer| answer.json::<Sandbox>().id));
    let [id] = Vec::from_iter(made).try_into().unwrap();
    let mut statuses = answers.map(|answer| answer.status);
    statuses.sort();
    assert_eq!(statuses, [200, 200, 200, 200, 200, 200, 200, 201]);

    host.restart();
    assert_eq!(once.create("base"), id);
    assert_eq!(host.list(), [id.as_str()]);
    let other_request = json!({ "template": "base", "env": { "A": "1" } });
    assert_eq!(once.try_create(other_request).fails_with("idempotency key").code, ErrorCode::KeyInUse);
    host.remove(&id).succeeds();
    assert_eq!(once.try_create(request.clone()).status, 201);
    host.with_header("idempotency-key", &"k".repeat(256)).try_create(request).fails_with("1 to 255");
}

#[test]
fn a_run_with_a_key_runs_once_and_can_be_joined_after_a_crash() {
    let host = Host::new();
    let once = host.with_header("idempotency-key", "run-once");
    let script = "hostname; await /go";
    let mut first = once.stream_run("base", script);
    let id = first.next_output();
    once.try_run("base", script).fails_with("has already run");
    host.crash();
    host.start();

    let mut second = once.stream_run("base", script);
    assert_eq!(second.next_output(), id);
    let _go = host.begin_exec(&id, "write /go now");
    let (kind, exit) = second.next_frame().unwrap();
    assert_eq!(kind, stream::EXIT);
    assert!(exit.contains(r#""code":0"#), "{exit}");
    drop(second);
    host.await_state(&id, SandboxState::Ended);
    once.try_run("base", script).fails_with("which has ended: its command exited with status 0");
}

#[test]
fn a_run_whose_client_leaves_is_abandoned() {
    let host = Host::new();
    let id = host.stream_run("base", "hostname; await /never").next_output();
    assert_eq!(host.await_state(&id, SandboxState::Ended).end_cause, Some(EndCause::Abandoned));
}

#[test]
fn the_history_is_bounded_and_runs_do_not_crowd_out_kept_sandboxes() {
    let host = Host::with("history = 2");
    host.fill_pool("base", json!({ "hot": 1 }));
    let kept = host.create_with(json!({ "template": "base", "timeout_ms": 1 })).id;
    let ended = host.await_state(&kept, SandboxState::Ended);
    assert_eq!(ended.end_cause, Some(EndCause::TimedOut));
    assert_eq!(ended.source, Source::Hot);
    let [_, second, third] = [(); 3].map(|()| host.run("base", "hostname"));
    let expected = [kept, second, third];
    until_eq(|| host.list_all(), expected.clone());
    host.restart();
    assert_eq!(host.list_all(), expected);
    assert!(host.list().is_empty());
}
