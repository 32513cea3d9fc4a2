//! E2B's listings of templates, and its tags.

use crate::support::{Answer, Client, Host, until_some};
use brood_api::Sandbox;
use serde_json::{Value, json};

/// Its template `root` has a user already, so a build on that runs no program that a fake guest lacks.
fn host_with_foundation() -> Host {
    let host = Host::empty("");
    let dockerfile = json!({ "text": "FROM scratch\nRUN write /file x\nUSER user" });
    host.send("POST /v1/templates", json!({ "name": "root", "dockerfile": dockerfile })).succeeds();
    host
}

/// Returns the build's last status.
fn run_build(client: &Client, request: Value, step: Value) -> Value {
    let accepted: Value = client.send("POST /v3/templates", request).json();
    let [template, id] = ["templateID", "buildID"].map(|field| accepted[field].as_str().unwrap());
    let start = json!({ "fromTemplate": "root", "steps": [step] });
    client.send(&format!("POST /v2/templates/{template}/builds/{id}"), start).succeeds();
    let status = || client.get::<Value>(&format!("/templates/{template}/builds/{id}/status"));
    until_some(|| Some(status()).filter(|status| status["status"] != "building"))
}

/// Builds a template whose sandboxes have this `$VERSION`, and returns the build's id.
#[track_caller]
fn build(client: &Client, name: &str, tags: &[&str], version: &str) -> String {
    let request = json!({ "name": name, "tags": tags, "cpuCount": 1, "memoryMB": 128 });
    let status = run_build(client, request, json!({ "type": "ENV", "args": ["VERSION", version] }));
    assert_eq!(status["status"], "ready", "{status}");
    status["buildID"].as_str().unwrap().into()
}

fn assign(client: &Client, target: &str, tags: &[&str]) -> Answer {
    client.send("POST /templates/tags", json!({ "target": target, "tags": tags }))
}

fn remove_tags(client: &Client, name: &str, tags: &[&str]) -> Answer {
    client.send("DELETE /templates/tags", json!({ "name": name, "tags": tags }))
}

/// Returns one field of each item of a listing.
fn column(client: &Client, path: &str, field: &str) -> Value {
    client.get::<Vec<Value>>(path).iter().map(|item| item[field].clone()).collect()
}

#[track_caller]
fn version_of(client: &Client, template: &str) -> String {
    let created: Value = client.send("POST /sandboxes", json!({ "templateID": template })).json();
    assert_eq!(created["templateID"], "app");
    let id = created["sandboxID"].as_str().unwrap();
    let version = client.exec(id, "echo $VERSION");
    client.remove(id).succeeds();
    version
}

#[test]
fn a_tag_keeps_its_build_across_rebuilds_restarts_and_backups() {
    let host = host_with_foundation();
    let secret = host.create_key(json!({ "name": "ann" }));
    let ann = host.stranger().with_key(&secret);
    let first = build(&ann, "app", &[], "1");
    assert_eq!(assign(&ann, "app", &["stable", "v1"]).json::<Value>()["buildID"], first);
    let second = build(&ann, "app", &[], "2");
    let third = build(&ann, "app:v3", &["next"], "3");
    assign(&ann, &format!("app:{second}"), &["stable"]).succeeds();
    let tags: Value = ann.get("/templates/app/tags");

    host.restart();
    let other = Host::empty("");
    other.send_bytes("POST /v1/host/restore", host.ask("GET /v1/host/backup").body).succeeds();
    for ann in [ann.clone(), other.stranger().with_key(&secret)] {
        assert_eq!(ann.get::<Value>("/templates/app/tags"), tags);
        assert_eq!(column(&ann, "/templates/app/builds", "buildID"), json!([third, second, first]));
        assert_eq!(
            column(&ann, "/templates/app/builds", "tags"),
            json!([["next", "v3"], ["default", "stable"], ["v1"]])
        );
        let names = ["app:v1", "app", "app:default", "app:stable", "app:next"];
        assert_eq!(names.map(|name| version_of(&ann, name)), ["1", "2", "2", "2", "3"]);
    }

    assign(&ann, "app:v1", &["default"]).succeeds();
    remove_tags(&ann, "app", &["v1", "stable", "absent"]).succeeds();
    assert_eq!(version_of(&ann, "app"), "1");
    assert_eq!(column(&ann, "/templates/app/builds", "buildID"), json!([third, first]));
    assert_eq!(ann.ask("GET /templates/aliases/app:v1").status, 404);
    ann.ask("DELETE /templates/app").succeeds();
    assert_eq!(host.template_names(), ["root"]);
}

#[test]
fn tags_are_one_keys_own_and_bad_ones_change_nothing() {
    let host = host_with_foundation();
    let ann = host.tenant("ann");
    let bob = host.tenant("bob");
    let id = build(&ann, "app:v1", &[], "1");
    ann.ask("GET /templates/aliases/app").succeeds();
    assert_eq!(ann.send("POST /sandboxes", json!({ "templateID": "app" })).status, 404);

    assert_eq!(column(&bob, "/templates", "templateID"), json!(["root"]));
    for name in ["app", "app@ann", "app:v1", "app:v1@ann", "app@ann:v1", &format!("app@ann:{id}")] {
        let answers = [
            bob.ask(&format!("GET /templates/aliases/{name}")),
            bob.ask(&format!("GET /v2/templates/{name}")),
            bob.ask(&format!("GET /templates/{name}/tags")),
            bob.ask(&format!("DELETE /templates/{name}")),
            bob.send("POST /sandboxes", json!({ "templateID": name })),
            assign(&bob, name, &["mine"]),
            remove_tags(&bob, name, &["v1"]),
        ];
        assert_eq!(answers.map(|answer| answer.status), [404; 7], "{name}");
    }
    assert_eq!(assign(&bob, "root", &["mine"]).status, 403);
    for tag in ["", ":a", "app:", "a@bob", "../a", &id] {
        assert_eq!(assign(&ann, "app:v1", &["good", tag]).status, 400, "{tag}");
    }
    assert_eq!(remove_tags(&ann, "app", &["v1", "default"]).status, 400);
    assert_eq!(host.template_names(), ["app:v1@ann", "root"]);
}

#[test]
fn each_tag_of_a_snapshot_counts_as_a_template_and_in_full_as_storage() {
    let host = Host::empty("");
    host.build("base", json!({ "memory_mib": 128, "disk_mib": 128 }));
    // There is room for four snapshots.
    let ann = host.tenant_with(json!({ "name": "ann", "quotas": { "templates": 5, "storage_mib": 1100 } }));
    let id = ann.create("base");
    let snapshot = |name: &str| ann.send(&format!("POST /sandboxes/{id}/snapshots"), json!({ "name": name }));
    ann.exec(&id, "write /file one");
    snapshot("app").succeeds();
    assert_eq!(assign(&ann, "app", &["a", "b", "c", "d", "e"]).status, 429);
    assign(&ann, "app", &["a", "b"]).succeeds();
    ann.exec(&id, "write /file two");
    snapshot("app").succeeds();
    assign(&ann, "app", &["d"]).succeeds();
    for refused in [snapshot("app:c"), assign(&ann, "app", &["c"])] {
        assert!(refused.text().contains("has 1024 of its quota of 1100 MiB"), "{}", refused.text());
    }
    host.restart();
    let tagged: Sandbox = ann.create_with(json!({ "template": "app:a" }));
    assert_eq!(ann.exec(&tagged.id, "cat /file"), "one");
    ann.remove(&tagged.id).succeeds();
    remove_tags(&ann, "app", &["a", "b"]).succeeds();
    assert_eq!(snapshot("app:c").json::<Value>()["snapshotID"], "app:c");
}

#[test]
fn listings_have_pages_filters_and_builds_that_failed() {
    let host = host_with_foundation();
    let ann = host.tenant("ann");
    let ready = build(&ann, "app", &["default", "v1"], "1");
    version_of(&ann, "app:v1");
    let running = ann.create("app:v1");
    let failed = run_build(&ann, json!({ "name": "app" }), json!({ "type": "ODD" }))["buildID"].clone();

    let first_page = ann.ask("GET /v2/templates?limit=1");
    let next = format!("/v2/templates?nextToken={}", first_page.headers["x-next-token"].to_str().unwrap());
    assert_eq!(column(&ann, &next, "public"), json!([true]));
    let info: Value = ann.get("/v2/templates/app");
    assert_eq!(first_page.json::<Value>()[0]["defaultBuild"], info["defaultBuild"]);
    assert_eq!(info["defaultBuild"]["buildID"], ready);
    assert_eq!(info["buildStatus"], "error");
    assert_eq!(info["memoryMB"], 128);
    assert_eq!(info["lastSpawnedAt"], ann.inspect(&running).created_at);
    for (filter, ids) in [
        ("", json!([failed, ready])),
        ("statuses=error,building", json!([failed])),
        ("tags=v1,v2", json!([ready])),
    ] {
        assert_eq!(column(&ann, &format!("/templates/app/builds?{filter}"), "buildID"), ids);
    }
    assert_eq!(ann.ask("GET /templates/app/builds?statuses=odd").status, 400);
    ann.ask("DELETE /templates/app").succeeds();
    assert_eq!(ann.ask("GET /v2/templates/app").status, 404);
}

#[test]
fn a_snapshot_is_deleted_only_by_its_own_name() {
    let host = host_with_foundation();
    let ann = host.tenant("ann");
    let id = ann.create("root");
    for name in ["work", "work:v1"] {
        ann.send(&format!("POST /sandboxes/{id}/snapshots"), json!({ "name": name })).succeeds();
    }
    build(&ann, "work:built", &[], "1");
    ann.ask("DELETE /templates/work").succeeds();
    assert_eq!(host.template_names(), ["root", "work:built@ann", "work:v1@ann"]);
    ann.ask("DELETE /templates/work").succeeds();
    assert_eq!(ann.ask("DELETE /templates/work").status, 404);
    assert_eq!(host.template_names(), ["root", "work:v1@ann"]);
}
