//! Published ports: TCP ports of the host that lead to a sandbox's.

use crate::support::{Host, PATIENCE};
use brood_api::{Sandbox, SandboxState};
use serde_json::{Value, json};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};

/// Asks for a free port that leads to the guest's echo server. Each has a loopback address of its own, so nobody else
/// takes the port while a daemon restarts.
fn echo_port() -> Value {
    let [high, low] = hex::decode(brood_core::support::random_hex::<2>()).unwrap().try_into().unwrap();
    json!({ "port": 7, "host_address": Ipv4Addr::new(127, 77, high, low) })
}

fn address_of(sandbox: &Sandbox, index: usize) -> SocketAddr {
    let port = &sandbox.ports[index];
    SocketAddr::new(port.host_address.as_ref().unwrap().parse().unwrap(), port.host_port)
}

/// Returns false if the connection is closed without an answer.
fn echoes(address: SocketAddr) -> bool {
    let mut client = TcpStream::connect(address).unwrap();
    client.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut answer = [0; 4];
    client.write_all(b"ping").and_then(|()| client.read_exact(&mut answer)).is_ok() && answer == *b"ping"
}

#[test]
fn a_connection_wakes_only_a_sandbox_that_asked_for_that() {
    let host = Host::new();
    for (wake, state) in [(true, SandboxState::Running), (false, SandboxState::Paused)] {
        let sandbox = host.create_with(json!({ "template": "base", "wake": wake, "ports": [echo_port()] }));
        host.pause(&sandbox.id).succeeds();
        host.restart();
        assert_eq!(echoes(address_of(&sandbox, 0)), wake);
        assert_eq!(host.inspect(&sandbox.id).state, state);
    }
}

#[test]
fn a_port_that_was_taken_while_the_daemon_was_down_is_a_warning() {
    let host = Host::new();
    let sandbox = host.create_with(json!({ "template": "base", "ports": [echo_port(), echo_port()] }));
    let [taken, other] = [0, 1].map(|index| address_of(&sandbox, index));
    host.stop();
    let squatter = TcpListener::bind(taken).unwrap();
    host.start();
    assert!(host.inspect(&sandbox.id).warning.unwrap().contains(&format!("{taken}: the port is in use")));
    assert!(echoes(other));

    drop(squatter);
    host.restart();
    assert_eq!(host.inspect(&sandbox.id).warning, None);
    assert!(echoes(taken));
}

#[test]
fn a_fork_has_neither_the_ports_nor_the_private_network() {
    let host = Host::new();
    let network = json!({ "name": "shop", "aliases": ["web"] });
    let parent =
        host.create_with(json!({ "template": "base", "ports": [echo_port()], "private_network": network }));
    assert_eq!(json!(parent.private_network), network);
    let [child]: [Sandbox; 1] = host.fork(&parent.id).json();
    assert!(child.ports.is_empty() && child.private_network.is_none());
    host.remove(&child.id).succeeds();
    assert!(echoes(address_of(&parent, 0)));
}
