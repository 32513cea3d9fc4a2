//! The API on TCP: keys, and what each may see and do.

use crate::support::{Client, GeneratedKey, Host, Image, described_routes, fill_in, mounts};
use brood_api::{ApiKey, Preview};
use serde_json::{Value, json};

const FOR_ADMINS: [&str; 8] = [
    "/v1/disk",
    "/v1/gc",
    "/v1/pools",
    "/v1/keys",
    "/v1/host",
    "/v1/metrics",
    "/v1/imports",
    "/v1/unclaimed",
];

fn status_of(client: &Client) -> u16 {
    client.ask("GET /v1/sandboxes").status
}

#[test]
fn a_secret_is_shown_once_and_is_never_stored() {
    let host = Host::empty("");
    let secret = host.create_key(json!({ "name": "ann" }));
    let digits = secret.strip_prefix("e2b_").unwrap();
    assert!(digits.len() == 40 && digits.bytes().all(|digit| b"0123456789abcdef".contains(&digit)));
    assert!(host.stranger().with_key(&secret).list().is_empty());
    assert!(host.database_contains("ann") && !host.database_contains(digits));
    assert!(!host.ask("GET /v1/keys").text().contains(digits));
}

#[test]
fn every_route_refuses_a_missing_wrong_revoked_or_foreign_key() {
    let host = Host::new();
    let secret = host.create_key(json!({ "name": "ann" }));
    let ann = host.stranger().with_key(&secret);
    let mistyped = host.stranger().with_key(&secret[..secret.len() - 1]);
    let bob = host.tenant("bob");
    let revoked = host.tenant("old");
    assert_eq!(status_of(&revoked), 200);
    host.ask("DELETE /v1/keys/old").succeeds();
    ann.create_volume("own", 16).succeeds();
    ann.upload_and_build("own", Image::with_file("own").archive(), json!({})).succeeds();
    let anns = ann.create_with(json!({ "template": "base", "volumes": mounts("own") })).id;
    let local = host.create("base");

    assert!(described_routes().len() > 50);
    for route in described_routes() {
        let requests = [&anns, &local].map(|id| fill_in(&route, id, "own@ann"));
        for client in [&host.stranger(), &mistyped, &revoked] {
            assert_eq!(client.ask(&requests[0]).status, 401, "{route}");
        }
        if FOR_ADMINS.iter().any(|path| route.contains(path)) || route.ends_with("/export") {
            assert_eq!(bob.ask(&requests[0]).status, 403, "{route}");
        } else if route.contains('{') {
            for refusal in requests.map(|request| bob.ask(&request)) {
                assert_eq!(refusal.status, 404, "{route}");
                refusal.fails_with("there is no");
            }
        }
    }

    assert!(bob.list_all().is_empty() && bob.volume_names().is_empty());
    assert_eq!(bob.template_names(), ["base"]);
    let stolen_volume = json!({ "template": "base", "volumes": mounts("own@ann") });
    for request in [json!({ "template": "own" }), json!({ "template": "own@ann" }), stolen_volume] {
        assert_eq!(bob.try_create(request).status, 404);
    }
    assert_eq!(ann.list(), [anns.as_str()]);
    assert_eq!(host.inspect(&anns).owner.unwrap(), "ann");
    assert_eq!(ann.run("own", "echo mine"), "mine");
    assert_eq!(host.volume_names(), ["own@ann"]);
}

#[test]
fn only_an_admin_key_names_host_paths_opens_private_ranges_or_changes_what_is_shared() {
    let host = Host::new();
    let ann = host.tenant("ann");
    let admin = host.tenant_with(json!({ "name": "root", "admin": true }));
    let private = json!({ "allow": ["10.77.0.0/16"] });
    let id = ann.create("base");
    for (route, body) in [
        ("POST /v1/templates", json!({ "name": "shared", "image": host.image() })),
        ("DELETE /v1/templates/shared", Value::Null),
        ("PUT /v1/pools/base", json!({ "hot": 1 })),
        ("POST /v1/sandboxes", json!({ "template": "base", "network": private })),
        (&format!("PUT /v1/sandboxes/{id}/network"), private.clone()),
    ] {
        assert_eq!(ann.send(route, body.clone()).status, 403, "{route}");
        admin.send(route, body).succeeds();
    }
    assert_eq!(host.machine.policy_of(&id).unwrap().allow, ["10.77.0.0/16"]);
    ann.save(&id, "open").fails_with("only an admin key may allow");
}

#[test]
fn each_key_has_idempotency_keys_of_its_own() {
    let host = Host::new();
    for client in [host.tenant("ann"), host.tenant_with(json!({ "name": "root", "admin": true }))] {
        assert_eq!(
            client.with_header("idempotency-key", "k").try_create(json!({ "template": "base" })).status,
            201
        );
    }
}

#[test]
fn a_key_hears_only_its_own_events_and_revoking_it_cuts_its_streams_and_previews() {
    let host = Host::new();
    let bearer = format!("Bearer {}", host.create_key(json!({ "name": "ann" })));
    let ann = host.stranger().with_header("authorization", &bearer);
    let mut events = ann.events();
    host.create("base");
    let id = ann.create("base");
    assert_eq!(events.next_line::<brood_api::Event>().id.unwrap(), id);

    let preview: Preview = ann.begin_action(&id, "previews", json!({ "port": 80 })).answer().json();
    let url: hyper::Uri = preview.url.parse().unwrap();
    let visitor = host.stranger().with_header("host", url.authority().unwrap().as_str());
    let visit = || visitor.ask(&format!("GET /?{}", url.query().unwrap())).status;
    // The token is good, and nothing listens on the port.
    assert_eq!(visit(), 502);

    let mut command = ann.stream_exec(&id, "echo up; await /never");
    assert_eq!(command.next_output(), "up");
    host.ask("DELETE /v1/keys/ann").succeeds();
    assert_eq!(command.next_frame(), None);
    ann.ask("GET /v1/sandboxes").fails_with("revoked");
    let successor = host.tenant_with(json!({ "name": "ann", "take_over": true }));
    assert_eq!(visit(), 401);
    host.restart();
    assert_eq!(successor.list(), [id]);
}

#[test]
fn a_declared_key_works_until_it_is_taken_out() {
    let host = Host::empty("");
    let stored = host.create_key(json!({ "name": "ci" }));
    let [first, second] = [(); 2].map(|()| GeneratedKey::new());
    let secrets = [&stored, &first.secret, &second.secret];
    let statuses = || secrets.map(|secret| status_of(&host.stranger().with_key(secret)));

    host.restart_with(&format!("{}quotas.sandboxes = 7", first.declared_as("ci")));
    assert_eq!(statuses(), [401, 200, 401]);
    let [listed]: [ApiKey; 1] = host.get("/v1/keys");
    assert!(listed.declared);
    assert_eq!(listed.quotas.sandboxes, 7);
    host.ask("DELETE /v1/keys/ci").fails_with("is declared");
    host.reload(&second.declared_as("ci"));
    assert_eq!(statuses(), [401, 401, 200]);
    host.restart_with("");
    assert_eq!(statuses(), [200, 401, 401]);
}
