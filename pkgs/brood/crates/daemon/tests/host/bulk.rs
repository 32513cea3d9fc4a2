//! What the bulk threads take off the core's thread. Each test holds them up, and sees what stands still.

use crate::support::{Client, Host};
use brood_api::Preview;
use serde_json::json;

/// It is enough to make a connection heavy.
const LARGE: usize = 2 << 20;

fn upload_route(id: &str) -> String {
    format!("PUT /v1/sandboxes/{id}/files?path=/dev/shm/large")
}

/// Has a new sandbox made and used, which takes the core's thread many turns.
fn check_that_the_core_answers(client: &Client) {
    assert_eq!(client.run("base", "echo hello"), "hello");
}

#[test]
fn a_handshake_waits_for_a_bulk_thread_and_requests_without_tls_do_not() {
    let host = Host::with_tls();
    let secret = host.create_key(json!({ "name": "app" }));
    let held = host.hold_bulk_thread();
    let secure = host.over_tls().with_key(&secret).begin("GET /v1/sandboxes", json!(null));
    check_that_the_core_answers(&host);
    check_that_the_core_answers(&host.stranger().with_key(&secret));
    assert!(!secure.is_over());
    drop(held);
    secure.answer().succeeds();
}

#[test]
fn a_large_upload_waits_for_a_bulk_thread_and_a_small_one_does_not() {
    let host = Host::new();
    let tenant = host.tenant("app");
    let [busy, quiet] = [(); 2].map(|()| tenant.create("base"));
    for client in [&tenant, &*host] {
        let held = host.hold_bulk_thread();
        let upload = client.begin_with_bytes(&upload_route(&busy), "x".repeat(LARGE));
        client.send_bytes(&upload_route(&quiet), "small").succeeds();
        check_that_the_core_answers(client);
        assert!(!upload.is_over());
        drop(held);
        upload.answer().succeeds();
    }
}

#[test]
fn a_sandbox_that_has_moved_many_bytes_has_its_previews_on_a_bulk_thread_and_can_be_removed_without_it() {
    let host = Host::new();
    let id = host.create("base");
    host.send_bytes(&upload_route(&id), "x".repeat(LARGE)).succeeds();
    let preview: Preview = host.begin_action(&id, "previews", json!({ "port": 8080 })).answer().json();
    let visitor = host.stranger().with_header("host", &format!("8080-{id}.localhost"));
    let visitor = visitor.with_header("brood-preview-token", &preview.token);
    visitor.ask("GET /").succeeds();

    let held = host.hold_bulk_thread();
    let visit = visitor.begin("GET /", json!(null));
    check_that_the_core_answers(&host);
    assert!(!visit.is_over());
    host.remove(&id).succeeds();
    assert!(visit.answer().status >= 400);
    drop(held);
}

#[test]
fn a_stop_lets_a_large_upload_over_tls_finish_and_the_next_daemon_has_its_sandbox() {
    let host = Host::with_tls();
    let tenant = host.over_tls().with_key(&host.create_key(json!({ "name": "app" })));
    let id = tenant.create("base");
    let content = "0123456789abcdef".repeat(LARGE / 16);
    let upload = tenant.begin_with_bytes(&upload_route(&id), content);
    // One socket's connections are accepted in order, so this shows that the upload's has been.
    tenant.inspect(&id);
    host.restart();
    upload.answer().succeeds();
    assert_eq!(tenant.exec(&id, "echo hello"), "hello");
}
