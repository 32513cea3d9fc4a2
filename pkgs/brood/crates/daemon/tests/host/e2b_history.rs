//! The metrics and the logs that E2B's clients read.

use crate::support::{Client, Host, until_some};
use brood_api::SandboxState;
use brood_core::clock::epoch_ms;
use serde_json::{Value, json};

fn create(client: &Client, request: Value) -> String {
    client.send("POST /sandboxes", request).json::<Value>()["sandboxID"].as_str().unwrap().into()
}

fn metrics(client: &Client, id: &str, query: &str) -> Vec<Value> {
    client.get(&format!("/sandboxes/{id}/metrics?{query}"))
}

fn messages(client: &Client, id: &str, query: &str) -> Vec<String> {
    let answer: Value = client.get(&format!("/v2/sandboxes/{id}/logs?{query}"));
    answer["logs"].as_array().unwrap().iter().map(|entry| entry["message"].as_str().unwrap().into()).collect()
}

#[test]
fn samples_are_taken_unasked_and_are_read_without_waking_a_paused_sandbox() {
    let host = Host::new();
    let tenant = host.tenant("app");
    let of_v1 = tenant.create("base");
    let id = create(
        &tenant,
        json!({ "templateID": "base", "autoPause": true, "autoResume": { "enabled": true } }),
    );
    host.exec(&id, "write /used 7");

    // A range that has ended gets no fresh sample.
    let past = || format!("end={}", epoch_ms() / 1000 - 2);
    let has_write = |sample: &Value| sample["diskUsed"] == 7 << 20;
    let sample = until_some(|| metrics(&tenant, &id, &past()).into_iter().find(has_write));
    assert_eq!((&sample["memTotal"], &sample["memUsed"]), (&json!(1000 << 10), &json!(400 << 10)));
    assert!(metrics(&tenant, &of_v1, &past()).is_empty());
    assert!(metrics(&tenant, &id, "start=1&end=1000").is_empty());
    assert!(metrics(&tenant, &id, &format!("start={}", u64::MAX)).is_empty());

    host.exec(&id, "write /used 9");
    assert_eq!(metrics(&tenant, &id, "").last().unwrap()["diskUsed"], 9 << 20);
    tenant.pause(&id).succeeds();
    assert!(metrics(&tenant, &id, "").contains(&sample));
    assert_eq!(host.inspect(&id).state, SandboxState::Paused);
}

#[test]
fn the_metrics_of_several_are_those_of_the_keys_own_that_run() {
    let host = Host::new();
    let tenant = host.tenant("app");
    let [running, paused] = [(); 2].map(|()| tenant.create("base"));
    let foreign = host.tenant("other").create("base");
    tenant.pause(&paused).succeeds();
    let latest: Value =
        tenant.get(&format!("/sandboxes/metrics?sandbox_ids={running},{paused},{foreign},absent"));
    assert_eq!(Vec::from_iter(latest["sandboxes"].as_object().unwrap().keys()), [&running]);
    assert_eq!(latest["sandboxes"][&running]["memCache"], 100 << 10);

    let too_many = Vec::from_iter((0..101).map(|number| number.to_string())).join(",");
    assert_eq!(tenant.ask(&format!("GET /sandboxes/metrics?sandbox_ids={too_many}")).status, 400);
}

#[test]
fn a_log_tells_a_sandboxs_life_to_its_own_key() {
    let host = Host::new();
    let tenant = host.tenant("app");
    let id = create(&tenant, json!({ "templateID": "base" }));
    tenant.pause(&id).succeeds();
    tenant.resume(&id).succeeds();
    let life = ["the sandbox was created", "the sandbox was paused", "the sandbox was resumed"];
    assert_eq!(messages(&tenant, &id, ""), life);
    assert_eq!(messages(&tenant, &id, "direction=backward&limit=2"), [life[2], life[1]]);
    assert_eq!(messages(&tenant, &id, "search=paused"), [life[1]]);
    assert!(messages(&tenant, &id, "level=warn").is_empty());
    assert_eq!(host.tenant("other").ask(&format!("GET /v2/sandboxes/{id}/logs")).status, 404);

    // E2B's CLI follows the older route, from a millisecond after the last line that it has.
    let lines: Value = tenant.get(&format!("/sandboxes/{id}/logs"));
    let last = humantime::parse_rfc3339(lines["logs"][2]["timestamp"].as_str().unwrap()).unwrap();
    let start = last.duration_since(std::time::UNIX_EPOCH).unwrap().as_millis() + 1;
    tenant.set_timeout(&id, 1).succeeds();
    host.await_state(&id, SandboxState::Ended);
    let lines: Value = tenant.get(&format!("/sandboxes/{id}/logs?start={start}"));
    let line: Value = serde_json::from_str(lines["logs"][0]["line"].as_str().unwrap()).unwrap();
    let ended = "the sandbox ended: its timeout passed";
    assert_eq!(line, json!({ "level": "info", "logger": "sandbox", "message": ended }));

    host.restart();
    assert_eq!(messages(&tenant, &id, ""), [life[0], ended]);
}

#[test]
fn the_logs_of_a_keys_last_kills_stay_for_that_key_alone() {
    let host = Host::new();
    let tenant = host.tenant("app");
    let ids = [(); 17].map(|()| {
        let id = create(&tenant, json!({ "templateID": "base" }));
        tenant.ask(&format!("DELETE /sandboxes/{id}")).succeeds();
        id
    });
    let status = |client: &Client, id: &str| client.ask(&format!("GET /sandboxes/{id}/logs")).status;
    assert_eq!(messages(&tenant, &ids[1], ""), ["the sandbox was created", "the sandbox was killed"]);
    assert_eq!(status(&tenant, &ids[0]), 404);
    assert_eq!(status(&host.tenant("other"), &ids[1]), 404);
    host.ask("DELETE /v1/keys/app").succeeds();
    assert_eq!(status(&host.tenant("app"), &ids[1]), 404);
}
