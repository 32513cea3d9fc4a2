//! `/v1` as a client without the CLI uses it.

use crate::support::{Host, described_routes, fill_in};
use brood_api::Completed;
use serde_json::{Value, json};

#[test]
fn a_kept_sandbox_takes_more_commands() {
    let host = Host::new();
    let command = json!({ "argv": ["sh", "-c", "write /file kept"] });
    let request = json!({ "sandbox": { "template": "base" }, "command": command, "keep": true });
    let id = host.send("POST /v1/run", request).json::<Completed>().sandbox.id;
    assert_eq!(host.exec(&id, "cat /file"), "kept");
    assert_eq!(host.remove(&id).status, 204);
    assert_eq!(host.ask(&format!("GET /v1/sandboxes/{id}")).status, 404);
}

#[test]
fn a_body_as_windows_saves_it() {
    let host = Host::new();
    assert_eq!(
        host.send_bytes("POST /v1/sandboxes", "\u{feff}{\r\n\"template\": \"base\"\r\n}\r\n").status,
        201
    );
}

#[test]
fn bad_requests_are_refused_by_name_and_spend_no_member() {
    let host = Host::new();
    host.fill_pool("base", json!({ "hot": 2 }));
    let members = host.member_ids("base");
    let run = |mut command: Value| {
        command.as_object_mut().unwrap().entry("argv").or_insert(json!(["true"]));
        host.send("POST /v1/run", json!({ "sandbox": { "template": "base" }, "command": command }))
    };
    let build = |image: &str| host.send("POST /v1/templates", json!({ "image": image }));
    for (answer, status, cause) in [
        (host.send_bytes("POST /v1/run", "{"), 400, "JSON is invalid"),
        (host.send_bytes("POST /v1/run", r#"{"sandbox":"#.repeat(10_000)), 400, "JSON is invalid"),
        (host.send_bytes("POST /v1/run", " ".repeat(1 << 20) + "{}"), 413, "over the limit of 1048576 bytes"),
        (host.try_create(json!({ "template": "base", "tmplate": 1 })), 400, "unknown field `tmplate`"),
        (run(json!({ "argv": ["a\0b"] })), 400, "NUL"),
        (run(json!({ "env": { "A=B": "c" } })), 400, "\"A=B\""),
        (run(json!({ "env": { "A": "x".repeat(200_000) } })), 413, "environment is over the limit"),
        (run(json!({ "timeout_ms": 0 })), 400, "timeout"),
        (run(json!({ "stdin": true })), 400, "application/vnd.brood.stream"),
        (run(json!({ "input": "!", "encoding": "base64" })), 400, "not base64"),
        (host.ask("POST /v1/sandboxes/x/commands/y/stdin"), 400, "y"),
        (build("oci:relative"), 400, "not absolute"),
        (build("oci-archive:/dev/zero"), 422, "not a file"),
        (build("upload:1"), 404, "no upload"),
        (host.ask("GET /v2"), 404, "no route GET /v2"),
        (host.ask("PUT /v1/run"), 405, "no route PUT /v1/run"),
    ] {
        answer.fails_with(cause);
        assert_eq!(answer.status, status, "{cause}");
    }
    assert_eq!(host.member_ids("base"), members);
}

#[test]
fn every_described_route_exists() {
    let host = Host::new();
    for route in described_routes() {
        let request = fill_in(&route, "x", "x");
        if request == "GET /v1/events" {
            assert_eq!(host.events().status, 200);
        } else {
            assert!(!host.ask(&request).text().contains("no route"), "{route}");
        }
    }
}
