//! What a sandbox keeps when its worker or its host crashes.

use crate::support::{Host, mounts, until};
use brood_api::{EndCause, Sandbox, SandboxState};
use serde_json::json;

fn crash(host: &Host, id: &str) -> Sandbox {
    host.machine.kill(id);
    host.await_state(id, SandboxState::Paused)
}

#[test]
fn a_crash_takes_a_sandbox_back_to_its_last_pause_and_only_a_resume_brings_it_back() {
    let host = Host::new();
    let id = host.create_with(json!({ "template": "base", "wake": true })).id;
    host.exec(&id, "write /file paused; write /dev/shm/file paused");
    let paused_at = host.pause(&id).json::<Sandbox>().paused_at.unwrap();
    host.exec(&id, "write /file later; write /dev/shm/file later");
    host.set_network(&id, json!({ "enabled": false })).succeeds();

    let interrupted = crash(&host, &id);
    assert!(interrupted.interrupted);
    assert_eq!(interrupted.paused_at.unwrap(), paused_at);
    assert!(interrupted.warning.unwrap().contains("its worker was killed"));
    host.restart();
    for refused in [
        host.ask(&format!("GET /v1/sandboxes/{id}/commands")),
        host.pause(&id),
        host.fork(&id),
        host.save(&id, "saved"),
        host.ask(&format!("GET /v1/sandboxes/{id}/export")),
    ] {
        refused.fails_with(&format!("back at its pause of {paused_at}"));
    }
    host.resume(&id).succeeds();
    assert_eq!(host.exec(&id, "cat /file /dev/shm/file"), "paused paused");
    let resumed = host.inspect(&id);
    assert!(!resumed.interrupted && resumed.wake && !resumed.network.enabled);
    assert_eq!(resumed.warning, None);
    assert!(!host.machine.policy_of(&id).unwrap().enabled);

    // An end that its owner asked for is final.
    host.set_timeout(&id, 1).succeeds();
    assert_eq!(host.await_state(&id, SandboxState::Ended).end_cause, Some(EndCause::TimedOut));
    let has_files_in = |folder| host.names_in(folder).iter().any(|name| name.starts_with(&id));
    until(|| !has_files_in("state/kept") && !has_files_in("state/saved"));
}

#[test]
fn old_memory_never_runs_over_a_volume_that_has_changed() {
    let host = Host::new();
    host.create_volume("data", 16).succeeds();
    let id = host.create_with(json!({ "template": "base", "volumes": mounts("data") })).id;
    host.exec(&id, "write /file paused; write /v/file paused");
    host.pause(&id).succeeds();
    host.resume(&id).succeeds();
    // A file's time is coarse, and a fake guest is quick enough to write twice within one tick.
    let modified = || host.path("state/volumes/data.ext4").metadata().unwrap().modified().unwrap();
    let before = modified();
    until(|| {
        host.exec(&id, "write /file synced; write /v/file synced; sync").is_empty() && modified() > before
    });

    assert!(crash(&host, &id).interrupted);
    host.resume(&id).fails_with("a volume of it has changed");
    host.resume_with(&id, json!({ "boot": true })).succeeds();
    assert_eq!(host.exec(&id, "cat /file /v/file"), "paused synced");
}

#[test]
fn a_power_cut_loses_only_what_was_never_paused() {
    let host = Host::new();
    let [paused, resumed, never_paused] = [(); 3].map(|()| host.create("base"));
    for id in [&paused, &resumed] {
        host.exec(id, "write /dev/shm/file paused");
        host.pause(id).succeeds();
    }
    host.resume(&resumed).succeeds();
    host.exec(&resumed, "write /dev/shm/file later");

    host.reboot();
    assert_eq!(host.inspect(&never_paused).state, SandboxState::Lost);
    assert!(!host.inspect(&paused).interrupted);
    assert!(host.inspect(&resumed).interrupted);
    for id in [&paused, &resumed] {
        host.resume(id).succeeds();
        assert_eq!(host.exec(id, "cat /dev/shm/file"), "paused");
    }
}

#[test]
fn a_panic_is_told_to_its_command_and_is_remembered_with_the_console() {
    let host = Host::new();
    let id = host.create("base");
    host.try_exec(&id, "log last-words; panic").fails_with("the guest kernel panicked");
    host.restart();
    let ended = host.inspect(&id);
    assert_eq!(ended.end_cause, Some(EndCause::Panicked));
    assert_eq!(ended.console_tail.unwrap(), "last-words");
    assert_eq!(ended.worker_pid, None);
    host.try_exec(&id, "true").fails_with("the guest kernel panicked");
}
