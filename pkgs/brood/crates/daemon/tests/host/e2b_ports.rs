//! Web requests to the ports of a sandbox that an E2B client made.

use crate::support::{Client, Host};
use brood_api::{Preview, Sandbox};
use serde_json::{Value, json};

/// Returns the sandbox's id, and all of the answer.
fn create(client: &Client, network: Value) -> (String, Value) {
    let request = json!({ "templateID": "base", "network": network });
    let made: Value = client.send("POST /sandboxes", request).json();
    (made["sandboxID"].as_str().unwrap().into(), made)
}

/// Returns a client of the guest's web server.
fn visitor(host: &Host, id: &str) -> Client {
    host.stranger().with_header("host", &format!("8080-{id}.localhost"))
}

#[test]
fn a_private_port_answers_403_and_a_preview_still_401() {
    let host = Host::new();
    let tenant = host.tenant("app");
    let (id, made) = create(&tenant, json!({ "allowPublicTraffic": false }));
    let status_with = |name, token| visitor(&host, &id).with_header(name, token).ask("GET /").status;
    assert_eq!(visitor(&host, &id).ask("GET /").status, 403);
    assert_eq!(status_with("e2b-traffic-access-token", "wrong"), 403);
    assert_eq!(status_with("e2b-traffic-access-token", made["trafficAccessToken"].as_str().unwrap()), 200);

    let preview: Preview = tenant.begin_action(&id, "previews", json!({ "port": 8080 })).answer().json();
    assert_eq!(status_with("brood-preview-token", &preview.token), 200);
    assert_eq!(status_with("brood-preview-token", "wrong"), 401);
    assert_eq!(visitor(&host, &tenant.create("base")).ask("GET /").status, 401);
    assert_eq!(visitor(&host, "unknown").ask("GET /").status, 401);
}

#[test]
fn a_mask_for_the_host_outlasts_a_restart_a_pause_a_fork_and_an_export() {
    let host = Host::new();
    let tenant = host.tenant("app");
    let (id, made) = create(&tenant, json!({ "maskRequestHost": "app.test:${PORT}" }));
    assert_eq!(made["network"]["maskRequestHost"], "app.test:${PORT}");
    let check = |id: &str| {
        let head = visitor(&host, id).with_header("x-forwarded-host", "forged").ask("GET /").text();
        assert!(head.contains("\r\nHost: app.test:8080\r\n"), "{head}");
        assert!(head.contains(&format!("\r\nX-Forwarded-Host: 8080-{id}.localhost\r\n")), "{head}");
        assert!(!head.contains("forged"), "{head}");
    };
    check(&id);
    host.restart();
    check(&id);

    tenant.pause(&id).succeeds();
    host.reboot();
    let export = host.ask(&format!("GET /v1/sandboxes/{id}/export")).body;
    let imported: Sandbox = host.send_bytes("POST /v1/imports", export).json();
    let [child]: [Sandbox; 1] = tenant.fork(&id).json();
    for id in [id, imported.id, child.id] {
        tenant.resume(&id).succeeds();
        check(&id);
    }

    let (unmasked, _) = create(&tenant, json!({ "maskRequestHost": "" }));
    let head = visitor(&host, &unmasked).ask("GET /").text();
    assert!(head.contains(&format!("\r\nHost: 8080-{unmasked}.localhost\r\n")), "{head}");
}

#[test]
fn a_mask_that_is_no_host_name_is_refused() {
    let host = Host::new();
    let tenant = host.tenant("app");
    for mask in ["a\r\nx-admin: 1", "a b", "a/b", "me@a", "bücher.test", "a:${HOME}", &"a".repeat(256)] {
        let request = json!({ "templateID": "base", "network": { "maskRequestHost": mask } });
        assert_eq!(tenant.send("POST /sandboxes", request).status, 400, "{mask:?}");
    }
    assert!(host.list_all().is_empty());
}

#[test]
fn only_a_listed_port_is_reached_over_tls() {
    let host = Host::new();
    let tenant = host.tenant("app");
    let (id, made) = create(&tenant, json!({ "httpsPorts": [7] }));
    assert_eq!(made["network"]["httpsPorts"], json!([7]));
    host.restart();
    assert_eq!(visitor(&host, &id).ask("GET /").status, 200);
    let of_echo_server = host.stranger().with_header("host", &format!("7-{id}.localhost"));
    of_echo_server.ask("GET /").fails_with("does not speak TLS");

    let too_many = json!({ "templateID": "base", "network": { "httpsPorts": Vec::from_iter(1..=129) } });
    assert_eq!(tenant.send("POST /sandboxes", too_many).status, 400);
}
