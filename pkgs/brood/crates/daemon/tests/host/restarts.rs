//! What outlives the daemon, and what the next one makes of it.

use crate::support::{Host, until, until_eq};
use brood_api::{CommandInfo, EndCause, SandboxState};
use serde_json::{Value, json};

#[test]
fn sandboxes_and_members_outlive_a_stop_and_a_crash() {
    let host = Host::new();
    let id = host.create_with(json!({ "template": "base", "env": { "TOKEN": "never-on-disk" } })).id;
    host.exec(&id, "write /dev/shm/file kept");
    host.fill_pool("base", json!({ "hot": 2, "parked": 1 }));
    let before: Value = host.get("/v1/sandboxes");
    let members = host.member_ids("base");
    for end_daemon in [Host::stop, Host::crash] {
        end_daemon(&host);
        host.start();
        assert_eq!(host.get::<Value>("/v1/sandboxes"), before);
        assert_eq!(host.exec(&id, "echo $TOKEN; cat /dev/shm/file"), "never-on-disk kept");
        assert_eq!(host.member_ids("base"), members);
    }
    assert!(!host.database_contains("never-on-disk"));
}

#[test]
fn a_sandbox_that_ends_while_the_daemon_is_away_says_so() {
    let host = Host::new();
    let id = host.create("base");
    host.stop();
    host.machine.kill(&id);
    host.start();
    assert_eq!(host.await_state(&id, SandboxState::Ended).end_reason.unwrap(), "its worker was killed");
}

#[test]
fn a_kill_that_is_lost_with_its_daemon_is_sent_by_the_next() {
    let host = Host::new();
    host.machine.state().loses_kills = true;
    let used = host.run("base", "hostname");
    until(|| !host.path(&format!("workers/{used}.sock")).exists());
    host.crash();
    assert!(host.machine.has_worker(&used));
    host.machine.state().loses_kills = false;

    host.start();
    until(|| !host.machine.has_worker(&used));
    assert_eq!(host.inspect(&used).end_cause, Some(EndCause::Exited));
}

#[test]
fn what_no_client_comes_back_for_is_killed() {
    let host = Host::new();
    let kept = host.create("base");
    let script = "echo up; await /never";
    let mut clients = [host.stream_exec(&kept, script), host.stream_run("base", script)];
    for client in &mut clients {
        client.next_output();
    }
    let commands = || host.get::<Vec<CommandInfo>>(&format!("/v1/sandboxes/{kept}/commands"));
    assert_eq!(commands().len(), 1);

    host.restart_with("reattach_timeout = '1ms'");
    until_eq(|| host.list(), [kept.as_str()]);
    until(|| commands().is_empty());
    assert_eq!(clients.map(|mut client| client.next_frame()), [None, None]);
    assert_eq!(host.inspect(&kept).state, SandboxState::Running);
}

#[test]
fn a_command_cannot_be_taken_from_its_client() {
    let host = Host::new();
    let id = host.create("base");
    let mut client = host.stream_exec(&id, "echo up; await /go; echo mine");
    client.next_output();
    for number in 0..3 {
        assert_eq!(host.ask(&format!("GET /v1/sandboxes/{id}/commands/{number}/output")).status, 404);
    }
    host.exec(&id, "write /go now");
    assert_eq!(client.next_output(), "mine");
}

#[test]
fn a_run_is_neither_killed_for_being_slow_nor_forgotten_when_it_ends_unseen() {
    let host = Host::new();
    let mut clients = [(); 2].map(|()| host.stream_run("base", "hostname; await /never"));
    let [slow, doomed] = clients.each_mut().map(|client| client.next_output());
    host.machine.freeze(&slow);
    host.stop();
    host.machine.kill(&doomed);
    host.configure("probe_timeout = '1ms'");
    host.start();

    assert_eq!(host.await_state(&doomed, SandboxState::Ended).end_cause, Some(EndCause::Killed));
    host.machine.thaw(&slow);
    assert_eq!(host.exec(&slow, "echo alive"), "alive");
}
