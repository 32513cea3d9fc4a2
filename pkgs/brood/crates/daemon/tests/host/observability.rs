//! Metrics and events.

use crate::support::{Host, until_eq};
use brood_api::Source;
use serde_json::json;

#[test]
fn metrics_follow_what_happens() {
    let host = Host::new();
    let members = host.fill_pool("base", json!({ "hot": 1, "parked": 1 })).members;
    assert_eq!(host.metrics()[r#"brood_creates_total{template="base",source="cold"}"#], 0.0);
    for rung in ["hot", "restore"] {
        host.run_with(json!({ "template": "base", "source": rung }), "true");
    }
    let mut events = host.events();
    host.machine.kill(&members.iter().find(|member| member.tier == Source::Parked).unwrap().id);
    let reaped = events.next_event("member_reaped");
    assert_eq!(reaped.cause.unwrap(), "died");
    assert!(reaped.message.contains("its worker was killed"));

    host.full_pool("base");
    let metrics = host.metrics();
    for (name, value) in [
        (r#"brood_creates_total{template="base",source="hot"}"#, 1.0),
        (r#"brood_creates_total{template="base",source="restore"}"#, 1.0),
        (r#"brood_create_seconds_count{source="restore",phase="vmm_setup"}"#, 1.0),
        (r#"brood_sandbox_ends_total{template="base",cause="exited"}"#, 2.0),
        (r#"brood_member_reaps_total{template="base",cause="died"}"#, 1.0),
        (r#"brood_pool_ready{template="base",tier="hot"}"#, 1.0),
        (r#"brood_pool_ready{template="base",tier="parked"}"#, 1.0),
    ] {
        assert_eq!(metrics[name], value, "{name}");
    }
    host.ask("DELETE /v1/templates/base").succeeds();
    until_eq(|| host.metrics().into_keys().find(|name| name.contains("\"base\"")), None);
}

#[test]
fn the_metrics_socket_serves_nothing_else() {
    let host = Host::new();
    host.set_pool("base", json!({ "hot": 4 })).succeeds();
    let metrics = host.scraper().ask("GET /metrics").text();
    assert!(metrics.contains("\nbrood_pool_minimum{template=\"base\",tier=\"hot\"} 4"));
    assert_eq!(host.scraper().ask("GET /v1/sandboxes").status, 404);
}

#[test]
fn events_tell_each_step_of_a_sandboxs_life_in_order() {
    let host = Host::new();
    let mut events = host.events();
    let id = host.create("base");
    host.pause(&id).succeeds();
    host.resume(&id).succeeds();
    host.machine.kill(&id);
    host.await_state(&id, brood_api::SandboxState::Paused);
    host.remove(&id).succeeds();
    for (kind, cause) in [
        ("sandbox_created", Some("restore")),
        ("sandbox_paused", None),
        ("sandbox_resumed", None),
        ("sandbox_interrupted", Some("killed")),
        ("sandbox_ended", Some("deleted")),
    ] {
        let event: brood_api::Event = events.next_line();
        assert_eq!((&*event.kind, event.cause.as_deref()), (kind, cause));
        assert_eq!(event.id.unwrap(), id);
    }
}
