//! The file calls of E2B's envd.

use crate::support::{Answer, Client, Host, until};
use serde_json::{Value, json};

const POLL: &str = "GetWatcherEvents";

/// Returns a new sandbox's id, and a client of its envd.
fn create(host: &Host) -> (String, Client) {
    let made: Value = host.tenant("app").send("POST /sandboxes", json!({ "templateID": "base" })).json();
    let id = made["sandboxID"].as_str().unwrap();
    let token = made["envdAccessToken"].as_str().unwrap();
    (id.into(), host.stranger().with_header("e2b-sandbox-id", id).with_header("x-access-token", token))
}

fn call(envd: &Client, name: &str, request: Value) -> Answer {
    envd.with_header("content-type", "application/json")
        .send(&format!("POST /filesystem.Filesystem/{name}"), request)
}

fn upload(envd: &Client, text: &'static str) -> Answer {
    envd.send_bytes("POST /files?path=/w/a", text)
}

fn stat(envd: &Client, path: &str) -> Value {
    call(envd, "Stat", json!({ "path": path })).json::<Value>()["entry"].take()
}

#[test]
fn an_upload_replaces_the_metadata_that_entries_show() {
    let host = Host::new();
    let (_, envd) = create(&host);
    let written: Value = upload(&envd.with_header("x-metadata-author", "Ann"), "one").json();
    assert_eq!(written[0]["metadata"], json!({ "author": "Ann" }));
    assert_eq!(stat(&envd, "/w/a")["metadata"], json!({ "author": "Ann" }));

    assert_eq!(upload(&envd.with_header("x-metadata-", "no key"), "refused").status, 400);
    assert_eq!(stat(&envd, "/w/a")["size"], "3");

    upload(&envd, "two").succeeds();
    assert_eq!(stat(&envd, "/w/a").get("metadata"), None);
}

#[test]
fn a_poll_waits_for_the_changes_before_it() {
    let host = Host::new();
    let (_, envd) = create(&host);
    let watch = |request| call(&envd, "CreateWatcher", request).json::<Value>();
    let plain = watch(json!({ "path": "/w", "allowNetworkMounts": true }));
    let detailed = watch(json!({ "path": "/w", "includeEntry": true }));
    assert_eq!(call(&envd, POLL, plain.clone()).json::<Value>(), json!({ "events": [] }));

    upload(&envd.with_header("x-metadata-k", "v"), "text").succeeds();
    let mut event = json!({ "name": "a", "type": "EVENT_TYPE_WRITE" });
    assert_eq!(call(&envd, POLL, plain).json::<Value>(), json!({ "events": [event] }));
    event["entry"] = stat(&envd, "/w/a");
    assert_eq!(call(&envd, POLL, detailed).json::<Value>(), json!({ "events": [event] }));
}

#[test]
fn the_released_agent_is_asked_only_what_it_knows() {
    let host = Host::new();
    let (id, envd) = create(&host);
    host.exec(&id, "write /released-agent yes");
    upload(&envd, "old").succeeds();
    for refused in [
        upload(&envd.with_header("x-metadata-k", "v"), "new"),
        call(&envd, "CreateWatcher", json!({ "path": "/w", "includeEntry": true })),
    ] {
        assert_eq!(refused.status, 501);
        assert!(refused.text().contains("earlier release"), "{}", refused.text());
    }
    assert_eq!(stat(&envd, "/w/a")["size"], "3");
    let watcher = call(&envd, "CreateWatcher", json!({ "path": "/w" })).json();
    call(&envd, POLL, watcher).succeeds();
    assert_eq!(host.exec(&id, "cat /w/a"), "old");
}

#[test]
fn a_stream_that_is_cut_short_says_whether_its_sandbox_has_ended() {
    for is_removed in [true, false] {
        let host = Host::new();
        let (id, envd) = create(&host);
        let client = envd.with_header("content-type", "application/connect+json");
        let request = &b"\0\0\0\0\x0d{\"path\":\"/w\"}"[..];
        let watching = client.begin_with_bytes("POST /filesystem.Filesystem/WatchDir", request);
        until(|| watching.is_over());
        let change = if is_removed { host.remove(&id) } else { host.pause(&id) };
        change.succeeds();
        let text = watching.answer().text();
        assert!(text.contains("was not found"), "{text}");
        assert_eq!(text.contains("sandbox was killed or reached its end of life"), is_removed, "{text}");
    }
}

#[test]
fn a_name_in_a_form_may_have_a_backslash() {
    let host = Host::new();
    let (id, envd) = create(&host);
    let part = r#"Content-Disposition: form-data; name="file"; filename="/a\\b""#;
    let client = envd.with_header("content-type", "multipart/form-data; boundary=B");
    client.send_bytes("POST /files", format!("--B\r\n{part}\r\n\r\ntext\r\n--B--\r\n")).succeeds();
    assert_eq!(host.exec(&id, r"cat /a\b"), "text");
}

#[test]
fn an_expired_url_is_refused_in_the_words_that_clients_compare() {
    let host = Host::new();
    let answer = create(&host).1.ask("GET /files?path=a&signature=v1_a&signature_expiration=1");
    assert_eq!(answer.text(), r#"{"code":401,"message":"signature is already expired"}"#);
}
